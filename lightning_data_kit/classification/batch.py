"""The batches of `ImageClassificationDataModule`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import v2

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.samples import Sample


class ClassificationBatch(ImageBatch):
    """Unpacks as ``images, labels``.

    Attributes:
        labels: Class numbers, as int64 of shape [B]. For several labels, and in training with mixup or cutmix, float32
            of shape [B, classes]. For regression float32 of shape [B], or [B, targets]. Without labels ``None``.
        targets: Whatever else a transform has added to the samples, stacked into one dict.

    Example:
        >>> images, labels = batch
        >>> loss = torch.nn.functional.cross_entropy(images.mean((2, 3)), labels)
    """

    fields = ("images", "labels")

    labels: torch.Tensor | None

    def to_transformers(self) -> dict[str, Any]:
        """Return ``pixel_values`` and, if there are any, ``labels``."""
        return super().to_transformers() | ({} if self.labels is None else {"labels": self.labels})

    def pack_values(self, targets: list[Sample]) -> Any:
        labels = [target.pop("label", None) for target in targets]
        stacked = None if labels[0] is None else np.array(labels)
        if stacked is not None and stacked.dtype.kind == "f":
            stacked = stacked.astype(np.float32, copy=False)
        return stacked, super().pack_values(targets) if any(targets) else None

    def with_targets(self, columns: dict[str, Any], values: Any, ids: NDArray[np.int64]) -> Self:
        labels, others = values
        batch = self.replace(targets={}) if others is None else super().with_targets(columns, others, ids)
        return batch.replace(labels=None if labels is None else to_device(labels, self.images.device))

    def columns(self) -> Mapping[str, Any]:
        return self.targets if self.labels is None else {**self.targets, "labels": self.labels}

    def with_columns(self, changed: dict[str, Any]) -> Self:
        others = {name: column for name, column in changed.items() if name != "labels"}
        return super().with_columns(others).replace(labels=changed.get("labels", self.labels))


class ViewsBatch(Batch):
    """A training batch under ``views``. It unpacks as ``images, labels``.

    Attributes:
        images: A list with a float32 tensor of shape [B, C, H, W] for each view, in the order of ``views``.
        labels: As in a `ClassificationBatch`.
        names: Each sample's file name or shard key.

    Example:
        >>> (first, second), labels = batch
        >>> first.shape == second.shape
        True
    """

    fields = ("images", "labels")
    on_host = ("names",)

    def __init__(self, views: Sequence[ClassificationBatch]) -> None:
        self.images = [view.images for view in views]
        self.labels, self.ids, self.names = views[0].labels, views[0].ids, views[0].names
        self._views = [view.replace(images=None, labels=None, ids=None) for view in views]

    def view(self, number: int) -> ClassificationBatch:
        """Return one view as a batch of its own, with its ``matrix`` and ``pixel_mask``."""
        return self._views[number].replace(images=self.images[number], labels=self.labels, ids=self.ids)

    def cast(self, dtype: torch.dtype) -> Self:
        return self.replace(images=[images.to(dtype) for images in self.images])

    def to_transformers(self) -> dict[str, Any]:
        """Return ``pixel_values`` and any ``labels`` of all views, one view after another."""
        if len({images.shape for images in self.images}) > 1:
            raise DataError("The views differ in size. Call batch.view(number).to_transformers() for each.")
        parts = [self.view(number).to_transformers() for number in range(len(self.images))]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def transformed(self, transform: Callable[[Any], Any]) -> Any:
        """Apply one batch transform. A torchvision v2 transform draws anew for each view."""
        if not isinstance(transform, v2.Transform | torch.nn.Sequential):
            return super().transformed(transform)
        views = [self.view(number).transformed(transform) for number in range(len(self.images))]
        if self.labels is not None and not all(torch.equal(view.labels, self.labels) for view in views):
            raise DataError(f"{type(transform).__name__} changes the labels, which all views of an image share.")
        return type(self)(views)
