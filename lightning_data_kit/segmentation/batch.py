"""The batch of a segmentation DataModule, and its packing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.vision.batch import ImageBatch, PackedImages, Packer
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import spatial_fields


class SegmentationBatch(ImageBatch):
    """Unpacks as ``images, masks``.

    Attributes:
        masks: int64 of shape [B, H, W], with ``ignore_index`` wherever the image is padding. ``None`` in prediction.
        extras: The members that ``extra_keys`` names, by key: a tensor for whole numbers, and otherwise a list.
    """

    fields = ("images", "masks")

    masks: torch.Tensor
    extras: dict[str, Any]

    def to_original(self, predictions: torch.Tensor) -> list[torch.Tensor]:
        """Return each prediction at the size of its image's file, without the padding.

        Args:
            predictions: Class numbers of shape [B, H, W], of which each pixel takes the nearest, or floating-point
                scores of shape [B, H, W] or [B, C, H, W], which are interpolated. They may cover the batch's images at
                another resolution. What a crop has cut off becomes ``ignore_index``, or a score of 0.
        """
        if predictions.ndim not in (3, 4) or len(predictions) != len(self.ids):
            raise DataError(
                f"predictions must be [B, H, W] or [B, C, H, W] with B={len(self.ids)}, not {list(predictions.shape)}."
            )
        return [self._resampled_to_original(index, own, self.ignore_index) for index, own in enumerate(predictions)]

    def _unmoved_by_torchvision(self) -> list[tuple[str, Any]]:
        return spatial_fields(self.extras, self._size, (), len(self.images))

    def _targets_for_torchvision(self) -> Any:
        return self._with_inside(self.masks)

    def _with_targets_from_torchvision(self, targets: Any, transform: Any) -> "SegmentationBatch":
        return self.replace(masks=self._ignored_outside(targets))


@dataclass
class MaskPacker(Packer):
    """Carries masks in their narrowest type, and makes them int64 on the loader's device."""

    batch_type: ClassVar[type[ImageBatch]] = SegmentationBatch

    rules: MaskRules

    def __post_init__(self) -> None:
        self.ignore_index = self.rules.ignore_index

    def pack(self, samples: Iterable[Sample], most: int, arena: Arena) -> PackedImages:
        return super().pack(self._checked(samples), most, arena)

    def _checked(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Check the masks again, as a transform or a subclass's source may have made them."""
        names = {}  # of a sample with a mask, and of one without
        for sample in samples:
            has_mask = sample.get("mask") is not None
            names[has_mask] = sample["name"]
            if len(names) > 1:
                raise DataError(f"{names[False]!r} has no mask, but {names[True]!r} has. Give it one of ignore_index.")
            try:
                checked = {**sample, "mask": self.rules.checked(sample["mask"])} if has_mask else sample
            except DataError as error:
                raise DataError(f"The mask of {sample['name']!r} cannot be used: {error}") from None
            yield checked

    def pack_targets(self, samples: list[Sample], canvas: Size, arena: Arena) -> tuple[Image | None, dict[str, Any]]:
        extras = {name: [sample.get(name) for sample in samples] for name in samples[0] if name != "mask"}
        if all(sample.get("mask") is None for sample in samples):
            return None, extras
        masks = [sample["mask"] for sample in samples]
        packed = arena.empty((len(masks), *canvas), np.result_type(*{mask.dtype for mask in masks}))
        return np.stack(masks, out=packed), extras

    def finish_targets(self, packed: PackedImages, device: torch.device, buffers: BufferPool) -> dict[str, Any]:
        masks, extras = packed.targets
        if masks is not None and device.type == "cpu":
            narrow, masks = masks, buffers.empty(masks.shape, np.int64)
            masks[:] = narrow
        for name, values in extras.items():
            if all(type(value) is int for value in values):
                extras[name] = to_device(np.array(values, np.int64), device)
        masks = None if masks is None else to_device(masks, device).long()
        return {"masks": masks, "extras": extras}
