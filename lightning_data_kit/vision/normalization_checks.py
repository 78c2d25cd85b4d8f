"""Refuse images that are normalized twice, or otherwise for evaluation than for training."""

from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.engine.loading.transforms import Call, as_transforms
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.transforms.adapters import adapted
from lightning_data_kit.vision.transforms.traits import members


class Normalizers(NamedTuple):
    """What the arguments show of how one split's images are normalized."""

    transforms: dict[str, Any]  # by argument
    normalize: Any
    has_hooks: bool = False

    @property
    def normalizers(self) -> list[tuple[str, Any]]:
        """The transforms of any library that are called Normalize, each with the argument that holds it."""
        return [
            (argument, member)
            for argument, transforms in self.transforms.items()
            for member in members(transforms)
            if any(base.__name__ == "Normalize" for base in type(member).__mro__)
        ]

    @property
    def is_opaque(self) -> bool:
        """Whether the user's own code runs, which may normalize unseen."""
        found = as_transforms(adapted(list(self.transforms.values())), "transforms")
        return self.has_hooks or any(isinstance(transform, Call) for transform in found)

    def statistics(self, given: Normalization) -> list[float] | None:
        """Return the means and then the deviations that the images get, if known, given what ``normalize`` does."""
        own: Any = next((member for _, member in self.normalizers if type(member).__name__ == "Normalize"), None)
        if own is None and (self.normalize is not None or not self.is_opaque):
            own = given
        if getattr(own, "normalization", "standard") != "standard" or not hasattr(own, "std"):
            return None
        mean, std = np.asarray(own.mean), np.asarray(own.std)  # timm gives tensors
        if not std.size:
            return None
        count = max(mean.size, std.size)
        values = np.concatenate([np.resize(part, 3 if count == 1 else count) for part in (mean, std)])
        return list(map(float, values / 255 if values.max() > 2 else values))

    def check_once(self) -> None:
        """Refuse more than one normalization."""
        places = [argument for argument, _ in self.normalizers] + ["normalize"] * (self.normalize is not None)
        if len(places) > 1:
            raise twice(" and ".join(dict.fromkeys(places)))


def check_same(trained: list[float] | None, evaluated: list[float] | None) -> None:
    """Refuse to evaluate on other values than were trained on, where both are known."""
    if not (trained and evaluated):
        return
    first, second = np.reshape(trained, (2, -1)), np.reshape(evaluated, (2, -1))
    count = max(first.shape[1], second.shape[1])  # one value for all channels is kept as three
    expected, found = (own.take(range(count), axis=1, mode="wrap") for own in (first, second))
    if not np.allclose(expected, found, atol=0.005):
        raise DataError(
            f"Training normalizes images with mean {first[0].tolist()} and std {first[1].tolist()}, but evaluation "
            f"with {second[0].tolist()} and {second[1].tolist()}. Give eval_transforms the same, or use normalize= "
            "alone."
        )


def looks_normalized(image: Image) -> bool:
    """Tell whether an image is floating-point and too far outside 0 to 1 for noise to explain."""
    return bool(image.dtype.kind == "f" and (image.min() < -0.5 or image.max() > 2))


def twice(where: str) -> DataError:
    """Return the error for images that would be normalized twice."""
    return DataError(f"Images would be normalized twice: by {where}. Keep one of them.")


def train_eval_mismatch_error(normalized: str, other: str) -> DataError:
    """Return the error for images that are normalized in only one of training and evaluation."""
    return DataError(
        f"{normalized} normalizes the images but {other} does not, so the model would be evaluated on other values "
        "than it is trained on. Use normalize= in its place, which applies to every split."
    )
