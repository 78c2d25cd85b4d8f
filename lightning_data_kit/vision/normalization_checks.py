"""Refuse images that are normalised twice, or otherwise for evaluation than for training."""

from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.engine.loading.transforms import Call, as_transforms
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.transforms.adapters import adapted
from lightning_data_kit.vision.transforms.traits import members


class Normalizers(NamedTuple):
    """What the arguments show of how one split's images are normalised."""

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
        """Whether the user's own code runs, which may normalise unseen."""
        found = as_transforms(adapted(list(self.transforms.values())), "transforms")
        return self.has_hooks or any(isinstance(transform, Call) for transform in found)

    def statistics(self) -> list[float] | None:
        """Return the three means and deviations that the images get, or ``None`` if they are unknown."""
        own: Any = next((member for _, member in self.normalizers if type(member).__name__ == "Normalize"), None)
        if own is None and (self.normalize is not None or not self.is_opaque):
            own = Normalization.of(self.normalize)
        if getattr(own, "normalization", "standard") != "standard" or np.size(getattr(own, "std", ())) not in (1, 3):
            return None
        values = np.concatenate([np.broadcast_to(np.asarray(part, float), 3) for part in (own.mean, own.std)])
        return list(map(float, values / 255 if values.max() > 2 else values))

    def check_once(self) -> None:
        """Refuse more than one normalisation."""
        places = [argument for argument, _ in self.normalizers] + ["normalize"] * (self.normalize is not None)
        if len(places) > 1:
            raise twice(" and ".join(dict.fromkeys(places)))


def check_same(trained: list[float] | None, evaluated: list[float] | None) -> None:
    """Refuse to evaluate on other values than were trained on, where both are known."""
    if trained and evaluated and not np.allclose(trained, evaluated, atol=0.005):
        raise DataError(
            f"Training normalises images with mean {trained[:3]} and std {trained[3:]}, but evaluation with "
            f"{evaluated[:3]} and {evaluated[3:]}. Give eval_transforms the same, or use normalize= alone."
        )


def looks_normalized(image: Image) -> bool:
    """Tell whether an image is floating-point and too far outside 0 to 1 for noise to explain."""
    return bool(image.dtype != np.uint8 and (image.min() < -0.5 or image.max() > 2))


def twice(where: str) -> DataError:
    """Return the error for images that would be normalised twice."""
    return DataError(f"Images would be normalised twice: by {where}. Keep one of them.")


def train_eval_mismatch_error(normalised: str, other: str) -> DataError:
    """Return the error for images that are normalised in only one of training and evaluation."""
    return DataError(
        f"{normalised} normalises the images but {other} does not, so the model would be evaluated on other values "
        "than it is trained on. Use normalize= in its place, which applies to every split."
    )
