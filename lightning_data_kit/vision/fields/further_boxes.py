"""Boxes beside a sample's objects, such as a region of interest or the visible part of each object."""

from typing import Any

import numpy as np
import PIL.ImageDraw
from numpy.typing import NDArray

from lightning_data_kit.vision.fields.boxes import Boxes, clip_boxes, hulls, move_corners, shorter_sides
from lightning_data_kit.vision.fields.field import Overlay, Primitive
from lightning_data_kit.vision.resampling import Size


class FurtherBoxes(Boxes):
    """xyxy boxes that drop no object: one that leaves the image becomes zeros, as a batch's padding is."""

    per_object = False
    is_padded = True

    def is_per_object(self, value: Any, count: int) -> bool:
        return len(value) == count

    def primitive(self, value: Any) -> Primitive:
        return "points"

    def to_primitive(self, value: NDArray) -> NDArray:
        return move_corners(value, np.eye(3)).reshape(-1, 2) - 0.5

    def from_primitive(self, value: NDArray, moved: NDArray, size: Size) -> NDArray:
        boxes = clip_boxes(hulls(moved.reshape(-1, 4, 2) + 0.5), size)
        return np.where(shorter_sides(value)[:, None] * shorter_sides(boxes)[:, None] > 0, boxes, 0).astype(np.float32)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        for box in value[shorter_sides(value) > 0] * overlay.zoom:
            PIL.ImageDraw.Draw(overlay.picture).rectangle(box.tolist(), outline="white")
