"""A further image of the same scene, such as a later one or a sharper one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.field import Field, Overlay, Primitive, Warp
from lightning_data_kit.vision.fields.planes import at_resolution, interpolated, resampled, resolution_ratio
from lightning_data_kit.vision.resampling import SHARP_UP_TO, Image, Size, scaled, size_of
from lightning_data_kit.vision.samples import as_image, warp_recolored, write_planes


class Reduced(NamedTuple):
    """An image that was decoded smaller than its file. It is always warped before anything else sees it."""

    image: Image
    size: Size


class SecondImage(Field):
    """Gets the geometry, color changes and normalization of the sample's ``image``, and keeps its resolution ratio."""

    is_image = True
    is_drawn_apart = True

    def validate(self, value: Any, size: Size) -> Image:
        image = as_image(value)
        resolution_ratio(size_of(image), size)
        return image

    def warp(self, value: Image | Reduced, warp: Warp) -> Image:
        image, size = value if isinstance(value, Reduced) else (value, size_of(value))
        own = at_resolution(warp, size, scaled(warp.canvas, resolution_ratio(size, warp.size)))
        return warp_recolored(image, own.size, own.matrix, own.canvas, warp.color)

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """Interpolate planes to the file's size times their own resolution ratio. What was cropped is 0."""
        ratio = resolution_ratio((prediction.shape[-2], prediction.shape[-1]), warp.canvas)
        return interpolated(prediction, at_resolution(warp, scaled(warp.size, ratio), warp.canvas), 0)

    def join(self, values: Sequence[Image]) -> Image:
        _check_one_size([size_of(value) for value in values])
        return np.atleast_3d(functools.reduce(cv2.add, values))  # each is black where the others are

    def primitive(self, value: Any) -> Primitive:
        return "image"

    def to_primitive(self, value: Any) -> Any:
        return value

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved

    def finish(self, value: Any, canvas: Size) -> tuple[Image, Size]:
        return as_image(value), canvas

    def pack(self, values: list[tuple[Image, Size]], canvas: Size, arena: Arena) -> Image:
        _check_one_size([size for _, size in values])
        first, size = values[0]
        packed = arena.empty((len(values), first.shape[2], *size), first.dtype)
        for (image, _), planes in zip(values, packed, strict=True):
            write_planes(image, planes, "a second image")
        return packed

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        planes = value[:3] if len(value) > 2 else value[[0, 0, 0]]
        if planes.min() < -0.01 or planes.max() > 1.01:
            planes = (planes - planes.min()) / (np.ptp(planes) or 1)
        pixels = (planes.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
        overlay.picture.paste(PIL.Image.fromarray(np.ascontiguousarray(pixels)).resize(overlay.picture.size))


def warp_batch(images: torch.Tensor, warp: Warp) -> torch.Tensor:
    """Move a batch's second images, on their device, as a warp has moved the first."""
    size = images.shape[-2], images.shape[-1]
    own = at_resolution(warp, size, scaled(warp.canvas, resolution_ratio(size, warp.size)))
    if (zoom := abs(np.linalg.det(own.matrix)) ** 0.5) * SHARP_UP_TO < 1:
        images = torch.nn.functional.interpolate(images, scaled(size, zoom), mode="bilinear", antialias=True)
    moved, padding = resampled(images, own.inverse(), "bilinear")
    return moved.masked_fill_(padding, 0)


def _check_one_size(sizes: list[Size]) -> None:
    if min(sizes) != max(sizes):
        raise DataError(
            f"Second images come out at {min(sizes)} and at {max(sizes)}, as their resolution ratios to their first "
            "images differ. Resize them to one ratio."
        )
