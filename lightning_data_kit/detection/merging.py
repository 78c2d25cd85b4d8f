"""Find the detections in neighboring tiles that are one object, and the box of each such object."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.fields.boxes import areas

_LEAST_SHARED = 0.5  # of the smaller of two boxes, where both tiles see them
_TOUCHING = 1  # pixels
_NEAR_AN_EDGE = 0.02  # of a tile's side

Paint = Callable[[int, Window], NDArray[np.uint8]]
"""Returns a detection's pixels within a window of its scene."""


def same_objects(
    boxes: NDArray, labels: NDArray, tiles: NDArray, windows: NDArray, paint: Paint | None = None
) -> list[list[int]]:
    """Return the detections of each object, of which no two come from one tile.

    Two detections are compared only in what both their tiles see, so that a piece matches the whole. The best matches
    are joined first, and of equal ones those that have no rivals.

    Args:
        boxes: xyxy in the scene, sorted by their tiles.
        tiles: The number of each one's tile.
        windows: Each tile's xyxy.
        paint: If they have outlines, which are then compared in place of their boxes.
    """
    groups = [[row] for row in range(len(boxes))]
    for *_, first, second in sorted(_matches(boxes, labels, tiles, windows, paint)):
        own, other = groups[first], groups[second]
        if set(tiles[own].tolist()).isdisjoint(tiles[other].tolist()):
            own += other
            for row in other:
                groups[row] = own
    return [group for row, group in enumerate(groups) if row == min(group)]


def are_cut(boxes: NDArray, windows: NDArray, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Tell which boxes reach an edge of their tiles that is not the scene's."""
    near = np.tile(windows[:, 2:] - windows[:, :2], 2) * _NEAR_AN_EDGE + _TOUCHING
    is_inner = np.abs(windows - (0, 0, size[1], size[0])) > 0.5
    return np.asarray(((np.abs(boxes - windows) < near) & is_inner).any(axis=1))


def merged(boxes: NDArray, scores: NDArray, is_cut: NDArray[np.bool_]) -> tuple[int, NDArray]:
    """Return the detection that stands for an object, and its box: the best whole one, or else around all pieces."""
    if not is_cut.all():
        best = int(np.where(is_cut, -np.inf, scores).argmax())
        return best, boxes[best]
    return int(areas(boxes).argmax()), np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))


def _matches(
    boxes: NDArray, labels: NDArray, tiles: NDArray, windows: NDArray, paint: Paint | None
) -> Iterator[tuple[float, int, int, int]]:
    """Yield each pair of detections that may be one object, after its negated IoU and its number of equals."""
    used, starts = np.unique(tiles, return_index=True)
    rows, windows = np.split(np.arange(len(boxes)), starts[1:]), windows[used]
    for tile, window in enumerate(windows):
        low, high = np.maximum(windows[tile + 1 :, :2], window[:2]), np.minimum(windows[tile + 1 :, 2:], window[2:])
        for later in np.flatnonzero((high >= low).all(axis=1) & (high > low).any(axis=1)).tolist():
            first, own = _seen_in(boxes, rows[tile], low[later], high[later])
            second, other = _seen_in(boxes, rows[tile + 1 + later], low[later], high[later])
            if not (len(first) and len(second)):
                continue
            if paint is None:
                sides = np.minimum(own[:, None, 2:], other[:, 2:]) - np.maximum(own[:, None, :2], other[:, :2])
                shared, own_areas, other_areas = sides.clip(0).prod(axis=2), areas(own), areas(other)
            else:
                own, other = (_pixels_in(paint, some, low[later], high[later]) for some in (first, second))
                shared, own_areas, other_areas = own @ other.T, own.sum(axis=1), other.sum(axis=1)
            is_match = (shared > 0) & (shared >= _LEAST_SHARED * np.minimum(own_areas[:, None], other_areas))
            ones, others = np.nonzero(is_match & (labels[first, None] == labels[second]))
            ratios = shared[ones, others] / (own_areas[ones] + other_areas[others] - shared[ones, others])
            equals = _repeats(ones, ratios) + _repeats(others, ratios)
            columns = -ratios, equals, first[ones], second[others]
            yield from zip(*(column.tolist() for column in columns), strict=True)


def _repeats(rows: NDArray, ratios: NDArray) -> NDArray:
    _, places, counts = np.unique(rows + 1j * ratios, return_inverse=True, return_counts=True)
    return counts[places]


def _pixels_in(paint: Paint, rows: NDArray, low: NDArray, high: NDArray) -> NDArray[np.float32]:
    """Return a row of 0 and 1 for each detection: its pixels where two tiles overlap, or else along their seam."""
    is_seam = low == high
    (left, top), (right, bottom) = (low - is_seam).tolist(), (high + is_seam).tolist()
    pixels = np.array([paint(row, Window.between(top, left, bottom, right)) for row in rows.tolist()])
    pixels = pixels.max(axis=2 if is_seam[0] else 1) if is_seam.any() else pixels
    return pixels.reshape(len(rows), -1).astype(np.float32)


def _seen_in(boxes: NDArray, rows: NDArray, low: NDArray, high: NDArray) -> tuple[NDArray, NDArray]:
    """Return the rows whose boxes reach into what two tiles share, and those parts of them.

    Tiles that do not overlap share only a line. The boxes that touch it are compared along it.
    """
    own = boxes[rows]
    parts = np.clip(own, np.tile(low, 2), np.tile(high, 2))
    for axis in np.flatnonzero(low == high).tolist():
        touches = (own[:, axis] < low[axis] + _TOUCHING) & (own[:, axis + 2] > low[axis] - _TOUCHING)
        parts[:, axis + 2] += touches
    kept = areas(parts) > 0
    return rows[kept], parts[kept]
