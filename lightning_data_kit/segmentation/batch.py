"""The batch of a segmentation DataModule."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.devices import each_to_device, to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.field import VALID
from lightning_data_kit.vision.fields.values import per_image
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.samples import Sample

_COUNTS = "mask" + VALID


class SegmentationMask(ClassMask):
    """A mask as a loss takes it. It leaves the worker in its narrowest type, and becomes int64 on the device."""

    dtype = np.int64

    def __init__(self, rules: MaskRules) -> None:
        super().__init__(rules.ignore_index)
        self._rules = rules

    def finish(self, value: Image, canvas: Size) -> Image:
        return self._rules.checked(value)  # again, as a transform or a subclass's source may have made it


class SegmentationBatch(ImageBatch):
    """Unpacks as ``images, masks``.

    Attributes:
        masks: int64 of shape [B, H, W], with ``ignore_index`` wherever the image is padding. ``None`` in prediction.
            Under another ``task`` they are float32 of shape [B, C, H, W], and 0 where ``pixel_mask`` is false.
        pixel_mask: bool of shape [B, H, W]. For float masks it is also false for ``ignore_index`` and NaN.
        extras: The members that ``extra_keys`` names, by key: a tensor for whole numbers, and otherwise a list.
            The declared ``fields`` are here too.

    Example:
        >>> images, masks = batch
        >>> loss = F.cross_entropy(model(images), masks, ignore_index=batch.ignore_index)
        >>> full_size = batch.to_original(model(images).argmax(dim=1))
    """

    fields = ("images", "masks")

    masks: torch.Tensor
    extras: dict[str, Any]
    _has_data: torch.Tensor | None = None  # `pixel_mask` by the images alone, if any has holes

    def to_original(self, predictions: Any) -> list[Any]:
        """Return each prediction at the size of its image's file, without the padding.

        Args:
            predictions: Class numbers of shape [B, H, W], of which each pixel takes the nearest, or floating-point
                scores of shape [B, H, W] or [B, C, H, W], which are interpolated. They may cover the batch's images at
                another resolution. What a crop has cut off becomes ``ignore_index``, a score of 0, or for
                regression NaN. For other fields, give a dict of them for each image. A tile is a crop of its
                scene: for just its window, use `within_windows` first.
        """
        if not isinstance(predictions, torch.Tensor):
            return super().to_original(predictions)
        if predictions.ndim not in (3, 4) or len(predictions) != len(self.ids):
            raise DataError(
                f"predictions must be [B, H, W] or [B, C, H, W] with B={len(self.ids)}, not {list(predictions.shape)}."
            )
        field = self.schema.fields["mask"]
        if self.windows is not None:
            tiles = self.within_windows()
            return [self.in_scene(field, own, index, tiles) for index, own in enumerate(predictions)]
        return [field.to_original(own, self.warp(index)) for index, own in enumerate(predictions)]

    def holes(self, index: int) -> torch.Tensor | None:
        """Return bool at the size of a sample's file, true where its image has no data, or ``None`` without any."""
        if self._has_data is None or self._has_data[index].all():
            return None
        return ClassMask(0).to_original(~self._has_data[index], self.warp(index))

    def to_transformers(self) -> dict[str, Any]:
        """Return the ``pixel_values`` and ``labels`` for Hugging Face models such as SegFormer."""
        return super().to_transformers() | ({} if self.masks is None else {"labels": self.masks})

    def pack_values(self, targets: list[Sample]) -> dict[str, list[Any]]:
        names = (name for name in targets[0] if name not in self.schema.fields)
        return {name: [target.get(name) for target in targets] for name in names}

    def with_targets(self, columns: dict[str, Any], values: Any, ids: NDArray[np.int64]) -> Self:
        masks, extras, device = columns.pop("mask", None), dict(values), self.images.device
        if isinstance(masks, list):
            names = {mask is not None: name for mask, name in zip(masks, self.names, strict=True)}
            raise DataError(f"{names[False]!r} has no mask, but {names[True]!r} has. Give it one of ignore_index.")
        for name, column in values.items():
            if all(type(value) is int for value in column):
                extras[name] = to_device(np.array(column, np.int64), device)
        counted = _as_pixel_mask(columns.pop(_COUNTS, None))
        for name, column in columns.items():
            extras[name] = column if isinstance(column, torch.Tensor) else list(per_image(column, device))
        has_data = vars(self).get("pixel_mask")  # which only holes have made by now
        return self.replace(masks=masks, extras=extras, _has_data=has_data, **counted)

    def columns(self) -> Mapping[str, Any]:
        counts = {_COUNTS: self.pixel_mask[:, None]} if _COUNTS in self.schema.fields and self.masks is not None else {}
        return {**self.extras, "mask": self.masks, **counts}

    def with_columns(self, changed: dict[str, Any]) -> Self:
        extras = {name: column for name, column in changed.items() if name not in ("mask", _COUNTS)}
        for name in self.schema.fields_in(extras):
            if isinstance(self.extras[name], list):
                extras[name] = list(each_to_device(extras[name], self.extras[name]))
        return self.replace(masks=changed["mask"], extras=self.extras | extras, **_as_pixel_mask(changed.get(_COUNTS)))


def _as_pixel_mask(counts: torch.Tensor | None) -> dict[str, torch.Tensor]:
    return {} if counts is None else {"pixel_mask": counts[:, 0]}
