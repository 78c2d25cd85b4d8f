"""Find the detections in neighbouring tiles that are one object, and the box of each such object."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.fields.boxes import areas

_LEAST_SHARED = 0.5  # of the smaller of two boxes, where both tiles see them
_TOUCHING = 1  # pixels
_NEAR_AN_EDGE = 0.02  # of a tile's side


def same_objects(boxes: NDArray, labels: NDArray, tiles: NDArray, windows: NDArray) -> list[list[int]]:
    """Return the detections of each object, of which no two come from one tile.

    Two detections are compared only in what both their tiles see, so that a piece matches the whole. The best matches
    are joined first.

    Args:
        boxes: xyxy in the scene, sorted by their tiles.
        tiles: The number of each one's tile.
        windows: Each tile's xyxy.
    """
    groups = [[row] for row in range(len(boxes))]
    for _, first, second in sorted(_matches(boxes, labels, tiles, windows)):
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


def _matches(boxes: NDArray, labels: NDArray, tiles: NDArray, windows: NDArray) -> Iterator[tuple[float, int, int]]:
    """Yield each pair of detections that may be one object, after its negated IoU."""
    used, starts = np.unique(tiles, return_index=True)
    rows, windows = np.split(np.arange(len(boxes)), starts[1:]), windows[used]
    for tile, window in enumerate(windows):
        low, high = np.maximum(windows[tile + 1 :, :2], window[:2]), np.minimum(windows[tile + 1 :, 2:], window[2:])
        for later in np.flatnonzero((high >= low).all(axis=1) & (high > low).any(axis=1)).tolist():
            first, own = _seen_in(boxes, rows[tile], low[later], high[later])
            second, other = _seen_in(boxes, rows[tile + 1 + later], low[later], high[later])
            sides = np.minimum(own[:, None, 2:], other[:, 2:]) - np.maximum(own[:, None, :2], other[:, :2])
            shared, own_areas, other_areas = sides.clip(0).prod(axis=2), areas(own)[:, None], areas(other)
            is_match = shared >= _LEAST_SHARED * np.minimum(own_areas, other_areas)
            at = np.nonzero(is_match & (labels[first, None] == labels[second]))
            ratios = (shared / (own_areas + other_areas - shared))[at]
            yield from zip((-ratios).tolist(), first[at[0]].tolist(), second[at[1]].tolist(), strict=True)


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
