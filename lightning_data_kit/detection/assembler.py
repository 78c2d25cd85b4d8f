"""What a worker does to an image with boxes before its transforms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.labels.classes import ClassNumbers
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.resampling import size_of
from lightning_data_kit.vision.samples import Sample


class NumberLabels:
    """Numbers each sample's labels before its transforms see them."""

    def __init__(self, classes: list[str] | None) -> None:
        self._numbers = None if classes is None else ClassNumbers(classes)
        self._classes = classes or []

    def __call__(self, sample: Sample) -> Sample:
        if sample.get("boxes") is None:
            return {**sample, "boxes": np.empty((0, 4), np.float32), "labels": np.empty(0, np.int64)}
        if "labels" not in sample:
            raise DataError("A sample with boxes needs labels: class names, or their numbers.")
        labels, numbers, count = sample["labels"], self._numbers, len(self._classes)
        if len(labels) and labels.dtype.kind not in "iuf":
            if numbers is None:
                raise DataError("The labels are names, so pass classes=, or give the source a `classes` attribute.")
            names, labels = labels, numbers(labels.tolist())
            if unknown := names[labels < 0].tolist():
                raise DataError(f"{unknown[0]!r} is not a class. {suggestion(str(unknown[0]), self._classes)}")
        elif len(labels) and count and not 0 <= labels.min() <= labels.max() < count:
            raise DataError(f"Its labels {labels.tolist()} must be numbers of the {count} classes, from 0.")
        return {**sample, "labels": np.array(labels, np.int64) if len(labels) else np.empty(0, np.int64)}


@dataclass
class RequireTargets:
    """Gives a sample without objects empty ``targets``, and refuses one whose objects lack any that is required."""

    first: Callable[[Sample], Sample]
    targets: Mapping[str, Field]
    are_required: bool

    def __call__(self, sample: Sample) -> Sample:
        sample = self.first(sample)
        if not len(sample["boxes"]):
            return sample | {name: field.blank(0, size_of(sample["image"])) for name, field in self.targets.items()}
        for name in self.targets if self.are_required else ():
            if sample.get(name) is None:
                raise DataError(f"targets has {name!r}, so a sample with boxes needs {name!r} too.")
        return sample
