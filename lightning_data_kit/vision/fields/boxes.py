"""Upright boxes: float32 of [n, 4], xyxy in pixels. They are a sample's objects."""

import functools
from collections import Counter
from typing import Any

import cv2
import numpy as np
import PIL.ImageDraw
from numpy.typing import NDArray
from torchvision import tv_tensors

from lightning_data_kit.engine.wording import printable
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection.pictures import INK, PAPER, font
from lightning_data_kit.vision.drawing import CROWD, color, line_width
from lightning_data_kit.vision.fields.field import Field, Overlay, Primitive, Warp
from lightning_data_kit.vision.resampling import Matrix, Size

_LUMA = 0.3, 0.59, 0.11
_CORNERS = [0, 1, 2, 1, 2, 3, 0, 3]
_MOST_NAMED = 3  # boxes of a class in one picture; further names would hide a dense scene
_NAMES_COVER = 0.06  # of the picture, at most


class Boxes(Field):
    """Boxes are clipped to the image. One that is left without an area is dropped, with its object's other rows."""

    per_object = True

    def validate(self, value: Any, size: Size) -> NDArray:
        if isinstance(value, tv_tensors.BoundingBoxes) and (layout := value.format.name) != "XYXY":
            raise DataError(f"The boxes must be XYXY, not {layout}. Use v2.functional.convert_bounding_box_format.")
        boxes = np.asarray(value).astype(np.float32)
        if (boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4)) or not np.isfinite(boxes).all():
            raise DataError(f"The boxes must be finite, with shape (n, 4), but have shape {boxes.shape}.")
        return clip_boxes(boxes.reshape(-1, 4), size)

    def warp(self, value: NDArray, warp: Warp) -> NDArray:
        if not len(value):
            return value
        if warp.min_visibility is None:
            return clip_boxes(hulls(move_corners(value, warp.matrix)), warp.canvas)
        (a, b, x), (c, d, y), _ = warp.matrix.tolist()
        if b or c:
            corners = move_corners(value, warp.matrix).astype(np.float32)
            whole = hulls(corners)
        else:
            factors, offsets = np.array([[a, d, a, d], [x, y, x, y]], np.float32)
            ends = [2 * (a < 0), 1 + 2 * (d < 0), 2 * (a > 0), 1 + 2 * (d > 0)]  # a flip swaps them
            whole = value.take(ends, axis=1) * factors + offsets
        boxes = clip_boxes(whole, warp.canvas)
        too_little = shorter_sides(boxes) <= 1
        if not (b or c or warp.min_visibility or np.count_nonzero(too_little)):
            return boxes
        cut = (np.abs(boxes - whole) > 0.01).any(axis=1)
        if b or c or warp.min_visibility:
            visible = areas(boxes)
            for row in np.flatnonzero(cut) if b or c else ():  # a clipped hull can be far larger than what is left
                visible[row], boxes[row] = visible_part(corners[row], warp.canvas)
            too_little = shorter_sides(boxes) <= 1
            too_little |= visible < warp.min_visibility * abs(a * d - b * c) * areas(value)
        boxes[cut & too_little] = 0
        return boxes

    def primitive(self, value: Any) -> Primitive:
        return "boxes"

    def to_primitive(self, value: NDArray) -> NDArray:
        return value

    def from_primitive(self, value: NDArray, moved: NDArray, size: Size) -> NDArray:
        return clip_boxes(moved, size)

    def finish(self, value: Any, canvas: Size) -> NDArray:
        return np.asarray(value, np.float32).reshape(-1, 4)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        """Outline every box. Name those whose names cover no other, and in a crowd only one of each class."""
        pen, face = PIL.ImageDraw.Draw(overlay.picture), font()
        boxes, is_crowd = (value * overlay.zoom).tolist(), len(value) > CROWD
        for box in boxes if is_crowd else ():  # a thin line needs a dark edge to show on a light ground
            pen.rectangle(np.add(box, (-1, -1, 1, 1)).tolist(), None, INK)
        for (left, top, right, bottom), label in zip(boxes, overlay.labels, strict=True):
            width = 1 if is_crowd else line_width(right - left, bottom - top)
            pen.rectangle((left, top, right, bottom), None, color(label), width)
        named, taken = Counter[str](), np.empty((0, 4))
        room = _NAMES_COVER * overlay.picture.width * overlay.picture.height
        for box, label, name in zip(boxes, overlay.labels, map(printable, overlay.names), strict=True):
            key, most = (str(label), 1) if is_crowd else (name, _MOST_NAMED)  # names with scores all differ
            if named[key] >= most:
                continue
            corner = max(min(box[0] + 1, overlay.picture.width - face.getlength(name)), 0), max(box[1] - 13, 0)
            tag = pen.textbbox(corner, name, face)
            if areas(taken).sum() < room and not ((taken[:, :2] < tag[2:]) & (taken[:, 2:] > tag[:2])).all(1).any():
                named[key], taken = named[key] + 1, np.vstack([taken, tag])
                pen.rectangle(tag, color(label))
                pen.text(corner, name, (0, 0, 0) if np.dot(color(label), _LUMA) > 110 else PAPER, face)


def move_corners(boxes: NDArray, matrix: Matrix) -> NDArray:
    """Return the four corners of each box after a matrix."""
    return (boxes[:, _CORNERS].reshape(-1, 2) @ matrix[:2, :2].T + matrix[:2, 2]).reshape(-1, 4, 2)


def hulls(corners: NDArray) -> NDArray:
    """Return the box around each set of points."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def clip_boxes(boxes: NDArray, size: Size) -> NDArray:
    """Return the part of each box that lies in an image."""
    clipped: NDArray = np.minimum(np.maximum(boxes, 0), _far_corner(*size))
    return clipped


def areas(boxes: NDArray) -> NDArray:
    """Return each box's width times its height."""
    products: NDArray = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return products


def shorter_sides(boxes: NDArray) -> NDArray:
    """Return the lesser of each box's width and height."""
    sides: NDArray = np.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
    return sides


@functools.lru_cache(64)
def _far_corner(height: int, width: int) -> NDArray:
    return np.array([width, height, width, height], np.float32)


def visible_part(corners: NDArray, size: Size) -> tuple[float, NDArray]:
    """Return the area of a rotated box that lies in an image, and the upright box around that."""
    frame = np.array([0, 0, size[1], size[0]], np.float32)[_CORNERS].reshape(4, 2)
    area, outline = cv2.intersectConvexConvex(corners, frame)
    return area, clip_boxes(hulls(outline.reshape(1, -1, 2)), size) if area > 0 else np.zeros(4)
