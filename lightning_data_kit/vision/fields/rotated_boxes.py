"""Rotated boxes: float32 of [n, 5] in torchvision's CXCYWHR, whose degrees go counterclockwise on the screen."""

from typing import Any

import numpy as np
import PIL.ImageDraw
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.drawing import color, line_width
from lightning_data_kit.vision.fields.boxes import clip_boxes, hulls, visible_part
from lightning_data_kit.vision.fields.field import Field, Overlay, Warp
from lightning_data_kit.vision.resampling import Size

_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


class RotatedBoxes(Field):
    """One for each box. They are never clipped, and one that is stretched becomes the rectangle around the result."""

    per_object = True

    def validate(self, value: Any, size: Size) -> NDArray:
        if (layout := getattr(getattr(value, "format", None), "name", "CXCYWHR")) != "CXCYWHR":
            raise DataError(f"The rotated_boxes must be CXCYWHR, not {layout}.")
        boxes = np.asarray(value).astype(np.float32)
        if (boxes.size and boxes.shape[1:] != (5,)) or not np.isfinite(boxes).all():
            raise DataError(f"The rotated_boxes must be finite, with shape (n, 5), but have shape {boxes.shape}.")
        return boxes.reshape(-1, 5)

    def blank(self, count: int, size: Size) -> NDArray:
        return np.zeros((count, 5), np.float32)

    def warp(self, value: NDArray, warp: Warp) -> NDArray:
        return _around(corners_of(value) @ warp.matrix[:2, :2].T + warp.matrix[:2, 2], value)

    def bounds(self, value: NDArray, canvas: Size) -> NDArray:
        corners = corners_of(value).astype(np.float32)
        whole = hulls(corners)
        boxes = clip_boxes(whole, canvas)
        for row in np.flatnonzero((boxes != whole).any(axis=1)):
            boxes[row] = visible_part(corners[row], canvas)[1]
        return boxes

    def to_primitive(self, value: NDArray) -> NDArray:
        return (corners_of(value) - 0.5).reshape(-1, 2).astype(np.float32)

    def from_primitive(self, value: NDArray, moved: NDArray, size: Size) -> NDArray:
        return _around(moved.reshape(-1, 4, 2).astype(float) + 0.5, value)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        pen = PIL.ImageDraw.Draw(overlay.picture)
        for box, corners, label in zip(value, corners_of(value) * overlay.zoom, overlay.labels, strict=True):
            pen.polygon(corners.ravel().tolist(), outline=color(label), width=line_width(*box[2:4] * overlay.zoom))


def corners_of(boxes: NDArray) -> NDArray[np.float64]:
    """Return ``[n, 4, 2]``, clockwise on the screen. The first side is the width."""
    x, y, width, height, degrees = boxes.reshape(-1, 5).astype(float).T
    turn = np.exp(-1j * np.radians(degrees))[:, None]
    corners = (x + 1j * y)[:, None] + (width[:, None] * _SIGNS[:, 0] + 1j * height[:, None] * _SIGNS[:, 1]) * turn
    return np.stack([corners.real, corners.imag], axis=-1)


def _around(corners: NDArray, before: NDArray) -> NDArray[np.float32]:
    """Return the rectangle around each box's moved corners, along its longer side."""
    a, b, c, d = (corners[..., 0] + 1j * corners[..., 1]).T
    center, across, down = (a + b + c + d) / 4, (b - a + c - d) / 2, (d - a + c - b) / 2
    is_mirrored = (down * across.conj()).imag < 0
    angle = np.angle(np.where(abs(across) >= abs(down), across, down * np.where(is_mirrored, 1j, -1j)))
    # A rectangle is the same after half a turn. Like torchvision, take the one in which a flip negates the angle.
    angle += np.pi * (is_mirrored & (np.cos(angle - np.radians(before.reshape(-1, 5)[:, 4])) < 0))
    across, down = across * np.exp(-1j * angle), down * np.exp(-1j * angle)
    sides = abs(across.real) + abs(down.real), abs(across.imag) + abs(down.imag)
    degrees = 180 - (180 + np.degrees(angle).round(6)) % 360
    return np.column_stack([center.real, center.imag, *sides, degrees]).astype(np.float32)
