"""Class masks: a class number for each pixel, of [H, W] or [H, W, C]."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import DTypeLike, NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.drawing import color, hatched
from lightning_data_kit.vision.fields.field import Field, Overlay, Primitive, Warp
from lightning_data_kit.vision.fields.planes import resampled
from lightning_data_kit.vision.resampling import Image, Size, size_of, type_to_hold, warp_mask
from lightning_data_kit.vision.stored_values import stored_values


class ClassMask(Field):
    """Each pixel takes its nearest value, so no class is invented. Padding is ``ignore_index``."""

    dtype: DTypeLike | None = None
    """The type that a batch gives its masks, if it is not their own."""

    def __init__(self, ignore_index: int) -> None:
        self.fill = ignore_index

    def decode(self, data: bytes) -> Image:
        return stored_values(data)

    def validate(self, value: Any, size: Size) -> Image:
        mask = np.ascontiguousarray(np.asarray(value))
        if mask.shape[:2] != size:
            raise DataError(f"The mask's size is {mask.shape[:2]}, but the image's is {size}.")
        return mask

    def warp(self, value: Image, warp: Warp) -> Image:
        return warp_mask(value, warp.matrix, warp.canvas, self.fill)

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """Resample planes of any resolution on their device. Scores are interpolated, and are 0 where cropped."""
        if not prediction.numel():
            return prediction.new_empty((*prediction.shape[:-2], *warp.size))
        is_score = prediction.is_floating_point()
        sampled, cropped = resampled(prediction, warp, "bilinear" if is_score else "nearest")
        fill = 0 if is_score or prediction.dtype == torch.bool else self.fill
        return sampled.masked_fill_(cropped, fill).to(prediction.dtype)

    def join(self, values: Sequence[Image]) -> Image:
        joined = values[0]
        for mask in values[1:]:
            joined = np.where(mask == self.fill, joined, mask)
        return joined

    def primitive(self, value: Any) -> Primitive:
        return "mask"

    def to_primitive(self, value: Any) -> Any:
        return value.movedim(3, 1) if value.ndim == 4 else value

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved.movedim(1, 3) if value.ndim == 4 else moved

    def pack(self, values: list[Image], canvas: Size, arena: Arena) -> Image:
        types = {mask.dtype if size_of(mask) == canvas else type_to_hold(mask.dtype, self.fill) for mask in values}
        packed = arena.empty((len(values), *canvas, *values[0].shape[2:]), np.result_type(*types))
        for mask, out in zip(values, packed, strict=True):
            if mask.shape[2:] != out.shape[2:]:
                raise DataError(f"Masks of shapes {values[0].shape} and {mask.shape} cannot be stacked.")
            height, width = size_of(mask)
            out[:height, :width] = mask
            if (height, width) != canvas:
                out[height:] = out[:height, width:] = self.fill
        return packed

    def unpack(self, packed: Image, device: torch.device, buffers: BufferPool) -> Any:
        dtype = self.dtype or packed.dtype
        if device.type != "cpu":  # the narrow type crosses to the device
            return to_device(packed, device).to(torch.from_numpy(np.empty(0, dtype)).dtype)
        masks = buffers.empty(packed.shape, dtype)
        masks[:] = packed
        return torch.from_numpy(masks)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        if value.ndim != 2:
            return
        picture = overlay.picture
        mask = cv2.resize(value.astype(np.float32), picture.size, interpolation=cv2.INTER_NEAREST_EXACT).astype(int)
        classes, codes = np.unique(mask, return_inverse=True)
        tint = np.array([color(number) for number in classes.tolist()], np.uint8)[codes]
        tint[mask == self.fill] = hatched(mask.shape)[mask == self.fill]
        picture.paste(PIL.Image.blend(picture, PIL.Image.fromarray(tint), 0.5))


class ValidMask(ClassMask):
    """Where in a batch another field has values: bool of that field's shape."""

    def __init__(self) -> None:
        super().__init__(0)

    def to_primitive(self, value: Any) -> Any:
        return value.to(torch.uint8)

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved.bool()
