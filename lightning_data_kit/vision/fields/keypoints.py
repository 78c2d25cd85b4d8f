"""Keypoints: float32 pixel numbers (x, y), with an optional third value that is 0 for a point that is not visible."""

from typing import Any

import numpy as np
import PIL.ImageDraw
from numpy.typing import NDArray

from lightning_data_kit.inspection.pictures import INK
from lightning_data_kit.vision.drawing import colour
from lightning_data_kit.vision.fields.field import Field, Overlay, Warp
from lightning_data_kit.vision.resampling import Matrix, Size, on_pixel_centres


class Keypoints(Field):
    """An image's points, of [K, 2 or 3], or each object's, of [n, K, 2 or 3]. Those that leave it become invisible."""

    def warp(self, value: NDArray, warp: Warp) -> NDArray:
        if not value.size:
            return value
        if warp.keypoint_pairs and warp.mirrors:
            order = np.arange(value.shape[-2])
            for first, second in warp.keypoint_pairs:
                order[[first, second]] = second, first
            value = value[..., order, :]
        return self.from_primitive(value, move_points(value[..., :2], warp.matrix), warp.canvas)

    def is_per_object(self, value: Any, count: int) -> bool:
        return np.shape(value)[:1] == (count,) and (np.ndim(value) == 3 or not count)

    def to_primitive(self, value: NDArray) -> NDArray:
        return value[..., :2].reshape(-1, 2)

    def from_primitive(self, value: NDArray, moved: NDArray, size: Size) -> NDArray:
        points = value.copy()
        points[..., :2] = moved.reshape(points[..., :2].shape)
        return hide_outside(points, size)

    def draw(self, value: NDArray, overlay: Overlay) -> None:
        pen = PIL.ImageDraw.Draw(overlay.picture)
        for place in np.ndindex(value.shape[:-1]) if value.size else ():
            if value[place][2:].all():
                centre = (value[place][:2] + 0.5) * overlay.zoom
                pen.circle(centre.tolist(), 3, colour(place[-1] if place else 0), INK)


def move_points(points: NDArray, matrix: Matrix) -> NDArray:
    """Return pixel numbers (x, y) after a matrix."""
    steps = on_pixel_centres(matrix)
    moved: NDArray = points @ steps[:, :2].T + steps[:, 2]
    return moved


def hide_outside(points: NDArray, size: Size) -> NDArray:
    """Mark, in place, the keypoints that lie outside an image, if they have a visibility."""
    if points.shape[-1] > 2:
        inside = (points[..., :2] >= -0.5) & (points[..., :2] <= (size[1] - 0.5, size[0] - 0.5))
        points[..., 2] *= inside.all(axis=-1)
    return points
