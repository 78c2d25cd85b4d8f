"""Draw polygons and runs, to the same pixels as pycocotools.

A run is a (start, stop) pair that counts an image's pixels down each column.
"""

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.ragged import Ragged, offsets_of, ranges
from lightning_data_kit.vision.shapes import Outlines

_FINE = 5  # COCO traces outlines on a grid this much finer than the pixels
_ROUNDING = 1 + 2.0**-23  # so that 10.7 in float32 is rounded like 10.7


def rasterize(outlines: Outlines, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return a mask of 0 and 1 for each object, of shape ``[n, height, width]``. Runs must be of that size."""
    masks = np.zeros((len(outlines), *size), np.uint8)
    for mask, runs in zip(masks, runs_of(outlines, size), strict=True):
        paint(mask, runs, 1)
    return masks


def runs_of(outlines: Outlines, size: tuple[int, int]) -> list[NDArray[np.int64]]:
    """Return all the runs of each object in an image of this (height, width). They may overlap."""
    traced = Ragged(_traced(outlines.polygons.values, *size), outlines.polygons.offsets).flattened()
    return [np.concatenate(both) for both in zip(traced, outlines.runs, strict=True)]


def paint(mask: NDArray, runs: NDArray, value: int) -> None:
    """Set the pixels of some runs, which may overlap and be in any order."""
    if not len(runs):
        return
    height = len(mask)
    starts, stops = runs[np.argsort(runs[:, 0], kind="stable")].T
    stops = np.maximum.accumulate(stops)
    left, right = starts[0] // height, -(-stops[-1] // height)
    edges = np.empty(2 * len(runs) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = left * height, starts, stops, right * height
    is_inside = np.arange(len(edges) - 1) % 2 == 1
    columns = is_inside.repeat(np.diff(np.maximum.accumulate(edges))).reshape(-1, height)
    np.copyto(mask[:, left:right], value, where=columns.T)


def encode(mask: NDArray) -> NDArray[np.int64]:
    """Return the runs of a mask's pixels that are not zero."""
    return np.flatnonzero(np.diff(mask.T.ravel() != 0, prepend=False, append=False)).reshape(-1, 2)


def _traced(polygons: Ragged, height: int, width: int) -> Ragged:
    """Return each polygon's runs: in every column, they lie between pairs of the places where its edges cross."""
    first = np.trunc(polygons.values.astype(np.float64) * (_FINE * _ROUNDING) + 0.5)
    following = np.arange(1, len(first) + 1)
    filled = polygons.lengths > 0
    following[polygons.offsets[1:][filled] - 1] = polygons.offsets[:-1][filled]
    second = first[following]
    # An edge crosses a column when it steps from the fine column at its centre to the next.
    starts, stops = (np.ceil((np.sort([first[:, 0], second[:, 0]], axis=0) - _FINE // 2) / _FINE)).clip(0, width)
    counts = (stops - starts).astype(np.int64)
    columns = ranges(starts.astype(np.int64), counts)
    fine_rows = _crossings(first.repeat(counts, axis=0), second.repeat(counts, axis=0), columns * _FINE + _FINE // 2)
    rows = np.ceil((fine_rows - _FINE // 2) / _FINE).clip(0, height).astype(np.int64)
    owners, pixels = polygons.repeated(np.arange(len(polygons))).repeat(counts), height * width + 1
    runs = (np.sort(owners * pixels + columns * height + rows) % pixels).reshape(-1, 2)
    has_pixels = runs[:, 1] > runs[:, 0]
    return Ragged(runs[has_pixels], offsets_of(np.bincount(owners[::2][has_pixels], minlength=len(polygons))))


def _crossings(first: NDArray, second: NDArray, x: NDArray) -> NDArray:
    """Return the upper y of the step by which each edge goes between x and x + 1, along its longer axis."""
    across, down = np.abs(second - first).T
    is_flat = across >= down
    goes_back = np.where(is_flat, first[:, 0] > second[:, 0], first[:, 1] > second[:, 1])[:, None]
    (x0, y0), (x1, y1) = np.where(goes_back, second, first).T, np.where(goes_back, first, second).T
    slope = (y1 - y0) / across
    flat = np.trunc(y0 + slope * (x - x0 + (slope < 0)) + 0.5)
    lean = (x1 - x0) / np.maximum(down, 1)
    step = np.rint((x + 0.5 - x0) / lean)
    has_crossed = (np.trunc(x0 + lean * step + 0.5) > x) == (lean > 0)
    return np.where(is_flat, flat, y0 + step - has_crossed)
