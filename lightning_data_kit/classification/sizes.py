"""Keep the default ``image_size`` from undoing the size that the user's own transforms give."""

from typing import Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.resizing import checked_size
from lightning_data_kit.vision.transforms.traits import members

DEFAULT_SIDE = 224

_GIVE_A_SIZE = ("RandomResizedCrop", "RandomCrop", "CenterCrop", "Resize")


def check_default_size(transforms: Any, image_size: Any, advice: str) -> None:
    """Refuse transforms that end at another size than the default, given which argument would keep theirs."""
    default = DEFAULT_SIDE, DEFAULT_SIDE
    if checked_size("image_size", image_size) == default and (size := _last_size(transforms)) not in (None, default):
        raise DataError(
            f"The transforms give images of {size}, which would then be resized to {DEFAULT_SIDE}. Pass "
            f"{advice.format(size)}, or end them with a resize to {default}."
        )


def _last_size(transforms: Any) -> tuple[int, ...] | None:
    """Return the (height, width) that the last crop or resize of either library gives, if that is known."""
    size = None
    for member in members(transforms):
        if (name := type(member).__name__) in _GIVE_A_SIZE:
            own = getattr(member, "size", None) or (getattr(member, "height", 0), getattr(member, "width", 0))
            size = tuple(own) if isinstance(own, list | tuple) and len(own) == 2 and all(own) else None
        elif "Pad" in name or (isinstance(member, Augment) and member.draws.resamples):
            size = None
    return size
