"""The ``normalize`` argument: turn carried pixels into model inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
import torch

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image, recolored

NormalizeArgument = Literal["imagenet", "fit"] | Sequence[Sequence[float] | float] | None

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def is_fitted(argument: Any) -> bool:
    """Tell whether a ``normalize`` argument asks for the training split's own mean and deviation."""
    return isinstance(argument, str) and argument.casefold() == "fit"


@dataclass(frozen=True)
class Normalization:
    """A mean and a standard deviation, for all channels or for each, of values from 0 to 1."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, argument: Any) -> "Normalization":
        """Check a ``normalize`` argument other than ``"fit"``."""
        if argument is None:
            return cls()
        try:
            pair = _IMAGENET if isinstance(argument, str) and argument.casefold() == "imagenet" else argument
            mean, std = (np.array(values, float, ndmin=1) for values in pair)
            if mean.ndim == std.ndim == 1 and (std > 0).all() and (np.abs(mean) <= 1).all():
                return cls(tuple(mean.tolist()), tuple(std.tolist()))
        except (TypeError, ValueError):
            pass
        raise DataError(f"normalize={argument!r} must be 'imagenet', 'fit', or a (mean, std) for values from 0 to 1.")

    def apply(self, planes: Image, device: torch.device, buffers: BufferPool, white: Sequence[float]) -> torch.Tensor:
        """Return new float32 images from planes of shape [B, C, H, W]. Those of uint16 run from 0 to ``white``."""
        channels = planes.shape[1]
        factors, offsets = self._terms(channels, planes.dtype, white)
        if device.type != "cpu":
            factor, offset = to_device(np.array([factors, offsets], np.float32), device)[..., None, None]
            values = to_device(planes, device)  # torch has few kernels for uint16
            return torch.addcmul(offset, values.float() if planes.dtype == np.uint16 else values, factor)
        images = buffers.empty(planes.shape, np.float32)
        sources, targets = (array.reshape(len(planes), channels, -1).swapaxes(0, 1) for array in (planes, images))
        for source, target, factor, offset in zip(sources, targets, factors.tolist(), offsets.tolist(), strict=True):
            cv2.addWeighted(source, factor, source, 0, offset, dst=target, dtype=cv2.CV_32F)  # all in one pass
        return torch.from_numpy(images)

    def undo(self, images: torch.Tensor) -> torch.Tensor:
        """Return images as values from 0 to 1 again."""
        mean, std = self._like(images)
        return images * std + mean

    def redo(self, images: torch.Tensor) -> torch.Tensor:
        """Return values from 0 to 1 as normalized images."""
        mean, std = self._like(images)
        return (images - mean).div_(std)

    def _like(self, images: torch.Tensor) -> torch.Tensor:
        """Return the mean and the deviation on the images' device."""
        terms = torch.from_numpy(np.array(np.broadcast_arrays(self.mean, self.std)))
        return to_device(terms.to(torch.promote_types(images.dtype, torch.float16)), images.device)[..., None, None]

    def on_image(self, image: Image) -> Image:
        """Return one uint8 or float32 image, with the channels last, as normalized float32."""
        factors, offsets = self._terms(image.shape[2], image.dtype)
        return recolored(image.astype(np.float32), np.column_stack([np.diag(factors), offsets]))

    def to_stored(self, values: Image, dtype: np.dtype) -> Image:
        """Return what normalized values, with the channels last, were in an image of uint8 or float32."""
        factors, offsets = self._terms(values.shape[-1], dtype)
        stored: Image = (values - offsets) / factors
        return stored

    def _terms(self, channels: int, dtype: np.dtype, white: Sequence[float] = ()) -> tuple[Image, Image]:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise DataError(f"normalize must have one value, or one for each of the images' {channels} channels.")
        factors = np.broadcast_to(1 / np.array(self.std), channels)
        offsets = -np.array(self.mean) * factors
        if dtype.kind == "u":
            factors = factors / (255 if dtype == np.uint8 else np.array(white))
        return factors, offsets
