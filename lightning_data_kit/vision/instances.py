"""Instance masks on their way through the transforms: they gather matrices, and are drawn once, at the end."""

import itertools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.ragged import Ragged, offsets_of
from lightning_data_kit.vision.rasterizing import NO_PIXELS, Patch, patches_of
from lightning_data_kit.vision.resampling import Matrix, Size
from lightning_data_kit.vision.shapes import Outlines

Shape = list[NDArray[np.float32]] | Patch
"""One object's polygons, or its pixels."""

_IDENTITY = np.eye(3)[None]
_SLACK = 0.01  # of a pixel, for rounding


class Instances:
    """The masks of one image's objects, not yet drawn. ``np.asarray`` gives them as uint8 of ``[n, H, W]``.

    Attributes:
        shapes: Each object as it was given.
        matrices: For each, the map from there onto the image.
        size: The image's.
        placements: The size of each image that the shapes came from, and its map onto this one.
    """

    def __init__(
        self, shapes: list[Shape], matrices: NDArray, size: Size, placements: Sequence[tuple[Size, Matrix]] = ()
    ) -> None:
        self.shapes, self.matrices, self.size, self.placements = shapes, matrices, size, placements

    @classmethod
    def of(cls, shapes: Sequence[Shape], size: Size) -> "Instances":
        """Return shapes that lie within an image."""
        return cls(list(shapes), _IDENTITY.repeat(len(shapes), axis=0), size)

    @classmethod
    def of_outlines(cls, outlines: Outlines, size: Size) -> "Instances":
        """Keep polygons as they are. Runs are drawn, as are polygons that overshoot and would spill into padding."""
        points, polygons = outlines.points, list(outlines.polygons.values)
        shapes: list[Any] = [polygons[a:b] for a, b in itertools.pairwise(outlines.polygons.offsets.tolist())]
        if len(outlines.runs.values) or not _lie_within(points, size):
            is_plain = [bool(own) and all(_lie_within(polygon, size) for polygon in own) for own in shapes]
            rows = np.flatnonzero((outlines.runs.lengths > 0) | ~np.array(is_plain, bool))
            for row, patch in zip(rows.tolist(), patches_of(outlines[rows], size), strict=True):
                shapes[row] = patch
        return cls.of(shapes, size)

    @classmethod
    def joined(cls, parts: Sequence["Instances"]) -> "Instances":
        """Put together the objects of parts of one size."""
        shapes = [shape for part in parts for shape in part.shapes]
        placements = [placement for part in parts for placement in part.placements]
        return cls(shapes, np.concatenate([part.matrices for part in parts]), parts[0].size, placements)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: Any) -> Any:
        """Return some objects, as an array's index would. A number gives one mask, drawn."""
        if not (rows := np.arange(len(self))[index]).ndim:
            return np.asarray(self[rows[None]])[0]
        return Instances([self.shapes[row] for row in rows.tolist()], self.matrices[rows], self.size, self.placements)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        masks = np.zeros((len(self), *self.size), dtype or np.uint8)
        for mask, patch in zip(masks, self.patches(), strict=True):
            mask[patch.region] = patch.pixels
        return masks

    def warped(self, matrix: Matrix, size: Size, canvas: Size) -> "Instances":
        """Return the masks on a canvas. What an earlier canvas has cut off stays cut off."""
        if not all(_lie_within(_corners(*placement), size) for placement in self.placements):
            return Instances.of(self.patches(), size).warped(matrix, size, canvas)
        return Instances(self.shapes, matrix @ self.matrices, canvas, [(size, matrix)])

    def patches(self, stride: int = 1) -> list[Patch]:
        """Draw each mask, with a pixel for each square of this side. Polygons are traced as pycocotools does."""
        size, matrices = strided(self.size, stride), self.matrices * [[1 / stride], [1 / stride], [1]]
        each = [[] if isinstance(shape, Patch) else shape for shape in self.shapes]
        polygons = list(itertools.chain.from_iterable(each))
        patches = [NO_PIXELS] * len(self)
        if polygons:
            points = Ragged(np.concatenate(polygons), offsets_of(list(map(len, polygons))))
            objects = Ragged(points, offsets_of(list(map(len, each))))
            a, b, c, d, e, f = matrices[:, :2].reshape(-1, 6).T.repeat(objects.flattened().lengths, axis=1)
            x, y = points.values.T
            moved = np.column_stack([a * x + b * y + c, d * x + e * y + f])
            patches = patches_of(Outlines.of_polygons(objects).with_points(moved), size)
        for row, shape in enumerate(self.shapes):
            if isinstance(shape, Patch):
                patches[row] = shape.warped(matrices[row], size)
        return patches

    def bounds(self) -> NDArray[np.float32]:
        """Return the xyxy box around what the image shows of each mask, or zeros."""
        boxes = [
            shape.warped(matrix, self.size).trimmed().box
            if isinstance(shape, Patch)
            else _visible_bounds(shape, matrix, self.size)
            for shape, matrix in zip(self.shapes, self.matrices, strict=True)
        ]
        return np.array(boxes, np.float32).reshape(-1, 4)


def strided(size: Size, stride: int) -> Size:
    """Return how many squares of this side cover an image."""
    return -(-size[0] // stride), -(-size[1] // stride)


def _lie_within(points: NDArray, size: Size) -> bool:
    if not len(points):
        return True
    left, top, width, height = cv2.boundingRect(points)  # quick, but in whole pixels
    if left >= 0 and top >= 0 and left + width <= size[1] and top + height <= size[0]:
        return True
    return bool(points.min() >= -_SLACK and (points - size[::-1]).max() <= _SLACK)


def _corners(size: Size, matrix: Matrix) -> NDArray:
    height, width = size
    return cv2.transform(np.array([[[0, 0], [width, 0], [0, height], [width, height]]], np.float32), matrix[:2])[0]


def _visible_bounds(polygons: list[NDArray], matrix: Matrix, size: Size) -> Sequence[float]:
    """Return the box around what an image shows of some polygons. As with boxes, a sliver at its edge is nothing."""
    (height, width), shown, is_cut = size, [], False
    for polygon in filter(len, polygons):
        moved = cv2.transform(polygon[None], matrix[:2])[0]
        inside = [(x, y) for x, y in moved.tolist() if 0 <= x <= width and 0 <= y <= height]
        shown += inside
        if len(inside) < len(moved):
            shown += _on_edges(moved, width, height)
            is_cut = True
    if not shown:
        return NO_PIXELS.box
    xs, ys = zip(*shown, strict=True)
    left, top, right, bottom = box = min(xs), min(ys), max(xs), max(ys)
    return NO_PIXELS.box if is_cut and min(right - left, bottom - top) <= 1 else box


def _on_edges(polygon: NDArray, width: int, height: int) -> list[tuple[float, float]]:
    """Return where a polygon crosses an image's edges, and the image's corners that it holds.

    For the few points of most polygons, a loop is several times faster than NumPy.
    """
    corners = itertools.product((0.0, float(width)), (0.0, float(height)))
    found = [corner for corner in corners if cv2.pointPolygonTest(polygon, corner, False) > 0]
    points = polygon.tolist()
    for (x0, y0), (x1, y1) in itertools.pairwise([points[-1], *points]):
        for x in (0, width):
            if (x0 < x) != (x1 < x) and 0 <= (y := y0 + (y1 - y0) * (x - x0) / (x1 - x0)) <= height:
                found.append((x, y))
        for y in (0, height):
            if (y0 < y) != (y1 < y) and 0 <= (x := x0 + (x1 - x0) * (y - y0) / (y1 - y0)) <= width:
                found.append((x, y))
    return found
