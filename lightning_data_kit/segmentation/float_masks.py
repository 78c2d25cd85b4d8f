"""Masks that a batch gives as floats: a plane for each class, or values to regress on."""

import math
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.batch import SegmentationMask
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.vision.drawing import color, hatched
from lightning_data_kit.vision.fields.dense import Dense, channels_last
from lightning_data_kit.vision.fields.field import Masked, Overlay, Warp
from lightning_data_kit.vision.fields.planes import interpolated
from lightning_data_kit.vision.resampling import Image, Size, size_of


class BinaryMask(SegmentationMask):
    """Class numbers until they reach the device, where every class but 0 becomes 1."""

    has_valid_mask = True

    def planes(self, masks: torch.Tensor) -> Masked:
        """Return the bool planes of some masks, and the pixels that count."""
        counts = (masks != self.fill)[:, None]
        return Masked((masks != 0)[:, None] & counts, counts)

    def tally(self, mask: Image) -> NDArray[np.int64]:
        """Return the number of a valid mask's pixels in each plane, and last of those that count."""
        checked = self.finish(mask, size_of(mask))
        planes, counts = self.planes(torch.from_numpy(checked.astype(np.int32))[None])
        return np.array([*map(np.count_nonzero, planes[0].numpy()), int(counts.count_nonzero())])

    def unpack(self, packed: Image, device: torch.device, buffers: BufferPool) -> Masked:
        masks = to_device(packed, device)
        planes, counts = self.planes(masks if masks.dtype == torch.uint8 and 0 <= self.fill < 256 else masks.int())
        return Masked(planes.to(torch.float32, memory_format=torch.contiguous_format), counts)

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """What was cropped is 0, or false."""
        if prediction.is_floating_point():
            return interpolated(prediction, warp, 0)
        return super().to_original(prediction.bool(), warp).to(prediction.dtype)

    def to_primitive(self, value: Any) -> Any:
        return value

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        """Tint each pixel with the mean color of its classes."""
        colors = np.array([color(number) for number in range(len(value))], np.float32)
        counts = value.sum(axis=0)[..., None]
        tint = np.nan_to_num(np.tensordot(value, colors, (0, 0)) / counts.clip(1))
        is_ignored = np.isnan(counts[..., 0])
        tint[is_ignored] = hatched(is_ignored.shape)[is_ignored]
        layer = PIL.Image.fromarray(np.dstack([tint, (counts != 0) * 128]).astype(np.uint8))
        layer = layer.resize(overlay.picture.size, PIL.Image.Resampling.NEAREST)
        overlay.picture.paste(layer, mask=layer)


class MultiLabelMask(BinaryMask):
    """Class numbers of [H, W], or a plane of 0, 1 and ``ignore_index`` for each class, of [H, W, C].

    Args:
        first: The first class that has a plane in the batch.
    """

    def __init__(self, rules: MaskRules, first: int) -> None:
        super().__init__(rules)
        self._count, self._first = rules.num_classes or 0, first

    def validate(self, value: Any, size: Size) -> Image:
        mask = channels_last(value, size)
        return super().validate(mask.view(np.uint8) if mask.dtype == bool else mask, size)

    def finish(self, value: Image, canvas: Size) -> Image:
        if not self._count:
            raise DataError("task='multilabel' needs num_classes or classes.")
        if value.shape[2:] in ((), (1,)):
            return super().finish(value, canvas)
        if value.shape[2:] != (self._count,):
            raise DataError(f"it has {value.shape[2]} planes, but there are {self._count} classes.")
        return checked_planes(value, int(self.fill))

    def planes(self, masks: torch.Tensor) -> Masked:
        if masks.ndim == 4:
            counts = (masks != self.fill).all(dim=3)[:, None]
            return Masked((masks[..., self._first :] == 1).movedim(3, 1) & counts, counts)
        counts = (masks != self.fill)[:, None]
        classes = torch.arange(self._first, self._count, device=masks.device)[:, None, None]
        return Masked((masks[:, None] == classes) & counts, counts)


class RegressionTarget(Dense):
    """A pixel counts only if it has a value in every band."""

    def unpack(self, packed: Image, device: torch.device, buffers: BufferPool) -> Masked:
        values, valid = super().unpack(packed, device, buffers)
        counts = valid.all(dim=1, keepdim=True)
        return Masked(values.masked_fill_(~counts, 0), counts)


def checked_planes(planes: Image, ignore_index: int) -> Image:
    """Return planes of 0, 1 and ``ignore_index`` in a narrow type. NaN is ignored too."""
    if planes.dtype.kind == "f":
        planes = np.nan_to_num(planes, nan=ignore_index, posinf=math.inf, neginf=-math.inf)
    if (odd := (planes != 0) & (planes != 1) & (planes != ignore_index)).any():
        raise DataError(f"its planes hold {planes[odd][0]:g}, and not just 0, 1 and ignore_index={ignore_index}.")
    return planes.astype(np.uint8 if 0 <= ignore_index < 256 else np.int32, copy=False)
