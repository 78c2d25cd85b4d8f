"""Dense values, such as depths or heights: float32 of [H, W] or [H, W, C], and NaN where there is none."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.drawing import hatched
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.field import Masked, Overlay, Warp
from lightning_data_kit.vision.fields.planes import interpolated, resolution_ratio
from lightning_data_kit.vision.no_data import with_nan
from lightning_data_kit.vision.resampling import Image, Size, size_of
from lightning_data_kit.vision.stored_values import stored_values


class Dense(ClassMask):
    """A field with numbers for each pixel, such as a depth map. It is resampled by nearest neighbor.

    In a batch it is float32 of [B, C, H, W], with 0 for padding, NaN, infinity and ``no_data``.

    Args:
        no_data: A value that marks pixels without one, such as 0 in a depth map.

    Example:
        >>> fields = {"depth": Dense(no_data=0)}
    """

    has_valid_mask = True
    is_drawn_apart = True

    def __init__(self, no_data: float | None = None) -> None:
        self.fill, self.no_data = math.nan, no_data

    def to_config(self) -> Any:
        """Return the plain form that checkpoints hold. A subclass has none."""
        config = {"class_path": "lightning_data_kit.Dense", "init_args": {"no_data": self.no_data}}
        return config if type(self) is Dense else self

    def decode(self, data: bytes) -> Image:
        return stored_values(data, no_data_as_nan=True)

    def validate(self, value: Any, size: Size) -> Image:
        values = channels_last(value, size)
        if values.dtype.kind not in "biuf" or values.ndim not in (2, 3) or not values.size:
            raise DataError(f"it is {values.dtype} {list(values.shape)}, and not numbers for each pixel")
        values = with_nan(values, self.no_data)
        if resolution_ratio(size_of(values), size) != 1:
            values = cv2.resize(values, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return values[..., 0] if values.shape[2:] == (1,) else values

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """Interpolate planes of any resolution, without their padding. What was cropped is NaN."""
        return interpolated(prediction, warp, math.nan)

    def join(self, values: Sequence[Image]) -> Image:
        joined: Image = values[0]
        for own in values[1:]:
            joined = np.fmax(joined, own)  # at most one of them is a number
        return joined

    def to_primitive(self, value: Any) -> Any:
        return value

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved

    def unpack(self, packed: Image, device: torch.device, buffers: BufferPool) -> Any:
        planes = to_device(packed, device).reshape(*packed.shape[:3], -1).movedim(3, 1).contiguous()
        return Masked(planes.nan_to_num(0, 0, 0), planes.isfinite())

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        picture = overlay.picture
        plane = cv2.resize(value[0].astype(np.float32), picture.size, interpolation=cv2.INTER_NEAREST_EXACT)
        missing = np.isnan(plane)
        low, high = (0, 0) if missing.all() else np.percentile(plane[~missing], (1, 99))
        levels = np.interp(np.nan_to_num(plane), (low, high), (0, 255)).astype(np.uint8)
        tint = cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[..., ::-1].copy()
        tint[missing] = hatched(plane.shape)[missing]
        picture.paste(PIL.Image.blend(picture, PIL.Image.fromarray(tint), 0.75))


def channels_last(value: Any, size: Size) -> NDArray:
    """Return planes as an array of [H, W] or [H, W, C]. The image's size tells the axes, or else the type does."""
    values = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if values.ndim != 3:
        return values
    fits_first, fits_last = values.shape[1:] == size, values.shape[:2] == size
    if fits_first != fits_last:
        is_first = fits_first
    else:
        is_first = isinstance(value, torch.Tensor) or len(values) < values.shape[2]
    return values.transpose(1, 2, 0) if is_first else values
