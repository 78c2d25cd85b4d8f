"""Keypoints: float32 pixel numbers (x, y), with an optional third value that is 0 for a point that is not visible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.ImageDraw
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection.pictures import INK
from lightning_data_kit.vision.drawing import CROWD, color
from lightning_data_kit.vision.fields.field import Field, Overlay, Warp
from lightning_data_kit.vision.resampling import Matrix, Size, on_pixel_centers


class Keypoints(Field):
    """An image's points, of [K, 2 or 3], or each object's, of [n, K, 2 or 3]. Those that leave it become invisible."""

    def warp(self, value: NDArray, warp: Warp) -> NDArray:
        if not value.size:
            return value
        if warp.keypoint_pairs and warp.mirrors:
            value = _swapped(value, warp.keypoint_pairs)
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
        radius = 2 if value.ndim == 3 and len(value) > CROWD else 3
        for place in np.ndindex(value.shape[:-1]) if value.size else ():
            if value[place][2:].all():
                center = (value[place][:2] + 0.5) * overlay.zoom
                pen.circle(center.tolist(), radius, color(place[-1] if place else 0), INK)


class ObjectKeypoints(Keypoints):
    """COCO's keypoints: ``[n, K, 3]``, in which a point that is not labeled stays three zeros.

    Args:
        count: K.
        pairs: Those that trade places in a mirror image. With ``None`` that is not known, and mirroring is refused.
    """

    per_object = True

    def __init__(self, count: int, pairs: Sequence[tuple[int, int]] | None) -> None:
        self.count, self.pairs = count, pairs

    def validate(self, value: Any, size: Size) -> NDArray:
        points = np.asarray(value).astype(np.float32)
        if points.shape[:1] == (0,):
            return self.blank(0, size)
        if points.shape[1:] not in ((self.count, 2), (self.count, 3)):
            raise DataError(f"The keypoints must have shape (n, {self.count}, 3), but have shape {points.shape}.")
        if points.shape[2] == 2:
            points = np.dstack([points, np.float32(2) * points.any(axis=2)])
        points[~np.isfinite(points).all(axis=2)] = 0
        return within(points, size)

    def blank(self, count: int, size: Size) -> NDArray:
        return np.zeros((count, self.count, 3), np.float32)

    def warp(self, value: NDArray, warp: Warp) -> NDArray:
        if warp.mirrors and not warp.keypoint_pairs:
            value = self._mirrored(value)
        return super().warp(value, warp)

    def after_library(self, value: NDArray, mirrors: bool, padding: NDArray[np.bool_] | None) -> NDArray:
        points = self._mirrored(value) if mirrors else value.copy()
        if padding is not None:  # a point that a crop has cut off may be padded back in
            points[_lie_on(points, padding), 2] = 0
        return points

    def _mirrored(self, value: NDArray) -> NDArray:
        if self.pairs is None:
            raise DataError(
                "A flip must swap left and right keypoints, but the annotations have neither a flip_idx nor names such "
                "as left_eye and right_eye. Pass the DataModule keypoint_pairs=[(1, 2), ...], or keypoint_pairs=[] if "
                "none trade places."
            )
        return _swapped(value, self.pairs)

    def covered(self, value: NDArray, cover: NDArray[np.bool_]) -> NDArray:
        points = value.copy()
        points[_lie_on(value, cover) & (value[..., 2] == 2), 2] = 1  # labeled, but hidden
        return points

    def from_primitive(self, value: NDArray, moved: NDArray, size: Size) -> NDArray:
        points = super().from_primitive(value, moved, size)
        points[~value.any(axis=-1)] = 0
        return points


def within(points: NDArray, size: Size) -> NDArray:
    """Return keypoints with those outside an image hidden. Tools that count from its corner may put one on its edge."""
    points, sides = points.copy(), np.array(size[::-1], np.float32)
    np.minimum(points[..., :2], sides - 0.51, out=points[..., :2], where=points[..., :2] <= sides)
    return hide_outside(points, size)


def _lie_on(points: NDArray, pixels: NDArray[np.bool_]) -> NDArray[np.bool_]:
    x, y = (np.rint(points[..., axis]).astype(int).clip(0, pixels.shape[1 - axis] - 1) for axis in (0, 1))
    return np.asarray(pixels[y, x])


def _swapped(points: NDArray, pairs: Sequence[tuple[int, int]]) -> NDArray:
    order = list(range(points.shape[-2]))
    for first, second in pairs:
        order[first], order[second] = second, first
    return points[..., order, :]


def move_points(points: NDArray, matrix: Matrix) -> NDArray:
    """Return pixel numbers (x, y) after a matrix."""
    steps = on_pixel_centers(matrix)
    moved: NDArray = points @ steps[:, :2].T + steps[:, 2]
    return moved


def hide_outside(points: NDArray, size: Size) -> NDArray:
    """Mark, in place, the keypoints that lie outside an image, if they have a visibility."""
    if points.shape[-1] > 2:
        inside = (points[..., :2] >= -0.5) & (points[..., :2] <= (size[1] - 0.5, size[0] - 0.5))
        points[..., 2] *= inside.all(axis=-1)
    return points
