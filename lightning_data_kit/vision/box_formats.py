"""The ways to write a box as four numbers."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

BoxLayout = Literal["xyxy", "xywh", "cxcywh"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn"]
"""A layout, in pixels or, with a final n, in fractions of the image's size."""


def to_corners(boxes: NDArray, layout: str) -> NDArray:
    """Return boxes of shape (n, 4) as xyxy, in the same units."""
    if layout == "xyxy":
        return boxes
    start = boxes[:, :2] - boxes[:, 2:] / 2 if layout == "cxcywh" else boxes[:, :2]
    return np.hstack([start, start + boxes[:, 2:]])


def from_corners(boxes: NDArray, layout: str) -> NDArray:
    """Return xyxy boxes in another layout, in the same units."""
    if layout == "xyxy":
        return boxes
    start = (boxes[:, :2] + boxes[:, 2:]) / 2 if layout == "cxcywh" else boxes[:, :2]
    return np.hstack([start, boxes[:, 2:] - boxes[:, :2]])


def around_rotated(boxes: NDArray, radians: NDArray) -> NDArray:
    """Return the upright boxes around xyxy boxes that are each rotated about their center, in either direction."""
    centers, sides = np.hsplit(from_corners(boxes, "cxcywh"), 2)
    cos, sin = np.abs(np.cos(radians))[:, None], np.abs(np.sin(radians))[:, None]
    return to_corners(np.hstack([centers, sides * cos + sides[:, ::-1] * sin]), "cxcywh")
