"""Instance masks: for each box, a mask of 0 and 1."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import each_to_host
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.drawing import color
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.field import Field, Overlay, Primitive, Warp
from lightning_data_kit.vision.fields.values import ObjectRows, as_numpy
from lightning_data_kit.vision.instances import Instances, strided
from lightning_data_kit.vision.rasterizing import Patch
from lightning_data_kit.vision.resampling import Size, scaling
from lightning_data_kit.vision.shapes import Outlines

_PIXELS_AT_ONCE = 1 << 24  # of predictions that are resampled as floats
_LEVELS = 255


class PackedMasks(NamedTuple):
    """A batch's masks as their patches, which are far smaller than the masks."""

    pixels: NDArray[np.uint8]  # of all patches, down their columns
    boxes: NDArray[np.int32]
    areas: NDArray[np.float32]  # in the image's pixels
    counts: list[int]
    size: Size


class InstanceMasks(Field):
    """A value is `Instances` or an array of ``[n, H, W]``. A batch has uint8 that is ``stride`` times smaller."""

    per_object = True

    def __init__(self, stride: int = 1) -> None:
        self.stride = stride

    def validate(self, value: Any, size: Size) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(own, list | tuple) for own in value):
            value = _outlines(value)
        if isinstance(value, Outlines):
            value = Instances.of_outlines(value, size)
        if not len(value):
            return self.blank(0, size)
        if isinstance(value, Instances):
            shape = len(value), *value.size
        else:
            value = np.stack(list(map(np.asarray, value))) if isinstance(value, list | tuple) else np.asarray(value)
            shape = value.shape
        if shape[1:] != size:
            raise DataError(f"The masks must have shape (n, {size[0]}, {size[1]}), like the image, but have {shape}.")
        return value

    def blank(self, count: int, size: Size) -> NDArray:
        return np.broadcast_to(np.uint8(0), (count, *size))

    def as_array(self, value: Any) -> NDArray:
        return np.asarray(value)

    def warp(self, value: Any, warp: Warp) -> Instances:
        return _instances(value).warped(warp.matrix, warp.size, warp.canvas)

    def bounds(self, value: Any, canvas: Size) -> NDArray:
        if not isinstance(value, torch.Tensor):
            return _instances(value).bounds()
        return boxes_around(value) * as_numpy(value.flatten(1).any(dim=1, keepdim=True)) * self.stride

    def areas(self, masks: torch.Tensor) -> torch.Tensor:
        """Return how many of the image's pixels each of a batch's masks covers."""
        return masks.count_nonzero(dim=(1, 2)).float() * self.stride**2

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """Resample masks or probabilities of any resolution on their device, to the same type."""
        warp = warp._replace(canvas=self._extent(prediction, warp.canvas))
        original = prediction.new_empty((*prediction.shape[:-2], *warp.size))
        step = max(_PIXELS_AT_ONCE // math.prod(warp.size), 1)
        for first in range(0, len(prediction), step):
            part = prediction[first : first + step]
            scores = ClassMask(0).to_original(part if part.is_floating_point() else (part != 0).float(), warp)
            original[first : first + step] = scores if part.is_floating_point() else scores >= 0.5
        return original

    def patches_in_original(self, prediction: torch.Tensor, warp: Warp) -> list[Patch]:
        """Return where masks or probabilities, of ``[n, H, W]`` or ``[n, 1, H, W]``, are over a half in the file."""
        if not len(prediction):
            return []
        if prediction.shape[1:-2] not in ((), (1,)) or prediction.ndim < 3:
            raise DataError(f"Predicted masks must have shape [n, H, W] or [n, 1, H, W], not {list(prediction.shape)}.")
        if not prediction.is_floating_point():
            prediction = prediction != 0
        elif not (prediction.min() > -0.01 and prediction.max() < 1.01):
            raise DataError("Predicted masks must be probabilities from 0 to 1. Apply a sigmoid to logits.")
        size = prediction.shape[-2], prediction.shape[-1]
        matrix = warp.inverse().matrix @ scaling(size, self._extent(prediction, warp.canvas))
        patches = []
        for mask in prediction.detach().reshape(-1, *size):
            levels = (mask.float() * _LEVELS).round_().clamp_(0, _LEVELS).byte().cpu().numpy()
            framed = Patch(cv2.copyMakeBorder(levels, 1, 1, 1, 1, cv2.BORDER_REPLICATE), -1, -1)
            moved = framed.trimmed().warped(matrix, warp.size)
            patches.append(moved._replace(pixels=(moved.pixels > _LEVELS // 2).view(np.uint8)))
        return patches

    def join(self, values: Sequence[Any]) -> Instances:
        return Instances.joined(list(map(_instances, values)))

    def covered(self, value: Any, cover: NDArray[np.bool_]) -> Instances:
        patches = _instances(value).patches()
        return Instances.of([own._replace(pixels=own.pixels & ~cover[own.region]) for own in patches], cover.shape)

    def primitive(self, value: Any) -> Primitive:
        return "masks"

    def to_primitive(self, value: Any) -> NDArray:
        return np.asarray(value) if isinstance(value, Instances) else _binary(value)

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        return moved.astype(value.dtype, copy=False) if isinstance(value, np.ndarray) else moved

    def finish(self, value: Any, canvas: Size) -> Instances:
        return _instances(value)

    def pack(self, values: list[Instances], canvas: Size, arena: Arena) -> PackedMasks:
        alike = (Instances.joined(list(run)) for _, run in itertools.groupby(values, lambda own: own.size))
        patches = [patch for masks in alike for patch in masks.patches(self.stride)]
        pixels = np.concatenate([np.empty(0, np.uint8), *(patch.pixels.ravel("F") for patch in patches)])
        boxes = np.array([patch.box for patch in patches], np.int32)
        areas = np.array([np.count_nonzero(patch.pixels) for patch in patches], np.float32) * self.stride**2
        return PackedMasks(pixels, boxes, areas, list(map(len, values)), strided(canvas, self.stride))

    def unpack(self, packed: PackedMasks, device: torch.device, buffers: BufferPool) -> ObjectRows:
        count, start = len(packed.boxes), 0
        masks = buffers.empty((1 << count.bit_length(), *packed.size), np.uint8)[:count]  # few sizes, to be reused
        for mask, (left, top, right, bottom) in zip(masks, packed.boxes.tolist(), strict=True):
            mask.fill(0)
            if area := (right - left) * (bottom - top):
                columns = packed.pixels[start : start + area].reshape(right - left, bottom - top)
                cv2.transpose(columns, dst=mask[top:bottom, left:right])
                start += area
        return ObjectRows(masks, packed.counts, packed.areas)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        picture, zoom = overlay.picture, overlay.zoom * self.stride
        pixels = np.array(picture)
        for mask, label in zip(value, overlay.labels, strict=True):
            patch = Patch(_binary(mask)).trimmed().warped(np.diag([zoom, zoom, 1.0]), (picture.height, picture.width))
            if patch.pixels.size:
                region, inside = pixels[patch.region], patch.pixels > 0
                region[inside] = region[inside] // 2 + np.array(color(label), np.uint8) // 2
                edges, _ = cv2.findContours(patch.pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
                cv2.drawContours(pixels, edges, -1, color(label), offset=(patch.left, patch.top))
        picture.paste(PIL.Image.fromarray(pixels))

    def _extent(self, masks: torch.Tensor, canvas: Size) -> Size:
        """Return what some masks cover: the canvas, or a little more if the stride does not divide it."""
        height, width = strided(canvas, self.stride)
        return (height * self.stride, width * self.stride) if masks.shape[-2:] == (height, width) else canvas


def boxes_around(masks: torch.Tensor) -> NDArray[np.int64]:
    """Return the xyxy box around each mask's pixels, or the whole canvas if it has none. Masks stay on their device."""
    columns, rows = (lines.numpy() for lines in each_to_host([masks.any(dim=axis) for axis in (1, 2)]))
    starts = [lines.argmax(axis=1) for lines in (columns, rows)]
    stops = [lines.shape[1] - lines[:, ::-1].argmax(axis=1) for lines in (columns, rows)]
    return np.column_stack([*starts, *stops])


def _outlines(objects: Sequence[Any]) -> Outlines:
    try:
        outlines = Outlines.of(objects, [()] * len(objects))
        if (outlines.polygons.values.lengths > 2).all() and np.isfinite(outlines.points).all():
            return outlines
    except (TypeError, ValueError):
        pass
    raise DataError("The masks must be an array of (n, H, W), or for each object a list of polygons [x, y, x, y, ...].")


def _binary(masks: NDArray) -> NDArray[np.uint8]:
    return (masks > 0.5 if masks.dtype.kind == "f" else masks != 0).view(np.uint8)


def _instances(value: Any) -> Instances:
    if isinstance(value, Instances):
        return value
    return Instances.of([Patch(_binary(mask)).trimmed() for mask in value], value.shape[1:])
