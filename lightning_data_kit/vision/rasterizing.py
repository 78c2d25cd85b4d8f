"""Draw polygons and runs, to the same pixels as pycocotools.

A run is a (start, stop) pair that counts an image's pixels down each column.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.ragged import Ragged, offsets_of, ranges
from lightning_data_kit.vision.resampling import Matrix, Size, on_pixel_centers
from lightning_data_kit.vision.shapes import Outlines

_FINE = 5  # COCO traces outlines on a grid this much finer than the pixels
_ROUNDING = 1 + 2.0**-23  # so that 10.7 in float32 is rounded like 10.7


class Patch(NamedTuple):
    """The rectangle of a mask outside which it is zero."""

    pixels: NDArray[np.uint8]
    left: int = 0
    top: int = 0

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Where it lies, as xyxy."""
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + len(self.pixels)

    @property
    def region(self) -> tuple[slice, slice]:
        """Its rows and columns in the mask."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def trimmed(self) -> "Patch":
        """Return it without its empty margins."""
        x, y, width, height = cv2.boundingRect(self.pixels) if self.pixels.size else (0, 0, 0, 0)
        return Patch(self.pixels[y : y + height, x : x + width], self.left + x, self.top + y) if width else NO_PIXELS

    def warped(self, matrix: Matrix, canvas: Size) -> "Patch":
        """Return what a canvas shows of it. Values are interpolated and rounded, so edges stay smooth."""
        (a, b, x), (c, d, y) = matrix[:2].tolist()
        box = self.box
        if (a, b, x, c, d, y) == (1, 0, 0, 0, 1, 0) and min(box) >= 0 and box[2] <= canvas[1] and box[3] <= canvas[0]:
            return self
        corners = [(across, down) for across in box[::2] for down in box[1::2]]
        xs, ys = [a * u + b * v + x for u, v in corners], [c * u + d * v + y for u, v in corners]
        left, top = max(math.floor(min(xs)), 0), max(math.floor(min(ys)), 0)
        width, height = min(math.ceil(max(xs)), canvas[1]) - left, min(math.ceil(max(ys)), canvas[0]) - top
        if width <= 0 or height <= 0 or not self.pixels.size:
            return NO_PIXELS
        steps = on_pixel_centers([[a, b, xs[0] - left], [c, d, ys[0] - top]])
        return Patch(np.asarray(cv2.warpAffine(self.pixels, steps, (width, height))), left, top)

    def runs(self, height: int) -> NDArray[np.int64]:
        """Return its runs in a mask of this height."""
        columns = np.zeros((self.pixels.shape[1], height), np.uint8)
        columns[:, self.region[0]] = self.pixels.T
        return encode(columns.T) + self.left * height


NO_PIXELS = Patch(np.zeros((0, 0), np.uint8))


def patches_of(outlines: Outlines, size: Size) -> list[Patch]:
    """Return the pixels of `rasterize` as a tight patch for each object. The work goes by their area."""
    height = size[0]
    if len(outlines.runs.values):
        runs = Ragged.of_pairs([own[own[:, 1] > own[:, 0]] for own in runs_of(outlines, size)], np.int64)
    else:
        runs = Ragged(_traced(outlines.polygons.values, *size), outlines.polygons.offsets).flattened()
    boxes = np.nan_to_num(Outlines.of_runs(runs).bounds(np.full(len(runs), height))).astype(np.int64)
    left, top, right, bottom = boxes.T
    starts = offsets_of((right - left) * (bottom - top))
    # All patches lie in one array, each down its columns. A run goes on to another column only in a full-height one.
    first, last = runs.values.T
    skipped = runs.repeated(height - bottom + top)
    shift = runs.repeated(starts[:-1] - top - left * (bottom - top)) - first // height * skipped
    pixels = _filled(first + shift, last + shift, 0, starts[-1]).view(np.uint8)
    return [
        Patch(pixels[start : start + (x1 - x0) * (y1 - y0)].reshape(x1 - x0, y1 - y0).T, x0, y0)
        for start, (x0, y0, x1, y1) in zip(starts.tolist(), boxes.tolist(), strict=False)
    ]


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
    starts, stops = runs.T
    left, right = starts.min() // height, -(-stops.max() // height)
    columns = _filled(starts, stops, left * height, right * height).reshape(-1, height)
    np.copyto(mask[:, left:right], value, where=columns.T)


def encode(mask: NDArray) -> NDArray[np.int64]:
    """Return the runs of a mask's pixels that are not zero."""
    return np.flatnonzero(np.diff(mask.T.ravel() != 0, prepend=False, append=False)).reshape(-1, 2)


def _filled(starts: NDArray, stops: NDArray, first: int, end: int) -> NDArray[np.bool_]:
    """Tell for each pixel from ``first`` to ``end`` whether it is in any run."""
    order = np.argsort(starts, kind="stable")
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = first, starts[order], stops[order], end
    is_inside = np.zeros(len(edges) - 1, bool)
    is_inside[1::2] = True
    return is_inside.repeat(np.diff(np.maximum.accumulate(edges)))


def _traced(polygons: Ragged, height: int, width: int) -> Ragged:
    """Return each polygon's runs: in every column, they lie between pairs of the places where its edges cross."""
    first = np.trunc(polygons.values.astype(np.float64) * (_FINE * _ROUNDING) + 0.5)
    following = np.arange(1, len(first) + 1)
    filled = polygons.lengths > 0
    following[polygons.offsets[1:][filled] - 1] = polygons.offsets[:-1][filled]
    second = first[following]
    # An edge crosses a column when it steps from the fine column at its center to the next.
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
