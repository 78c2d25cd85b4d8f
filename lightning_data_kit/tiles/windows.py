"""Rectangles of a scene, and the grid of tiles over one."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Matrix, Size, translation


class Window(NamedTuple):
    """A rectangle of whole pixels, in the order of torchvision's ``crop``."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def between(cls, top: int, left: int, bottom: int, right: int) -> "Window":
        """Return the rectangle with these edges, which is empty if they are the wrong way round."""
        return cls(top, left, max(bottom - top, 0), max(right - left, 0))

    @property
    def bottom(self) -> int:
        """The first row below it."""
        return self.top + self.height

    @property
    def right(self) -> int:
        """The first column beyond it."""
        return self.left + self.width

    @property
    def size(self) -> Size:
        """Its (height, width)."""
        return self.height, self.width

    @property
    def area(self) -> int:
        """Its number of pixels."""
        return self.height * self.width

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Its corners, as xyxy."""
        return self.left, self.top, self.right, self.bottom

    @property
    def translation(self) -> Matrix:
        """The matrix from the scene's pixels to its own."""
        return translation(-self.left, -self.top)

    def __and__(self, other: "Window") -> "Window":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Window.between(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Return its rows and columns in the array of a window that holds it."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def runs_within(self, runs: NDArray, height: int) -> NDArray:
        """Return what it has of a scene's (start, stop) runs, counted down its own columns."""
        columns, rows = np.divmod(runs, height)
        places = ((columns - self.left) * self.height + (rows - self.top).clip(0, self.height)).clip(0, self.area)
        inside: NDArray = places[places[:, 1] > places[:, 0]]
        return inside

    def aligned(self, step: Size, scene: Size) -> "Window":
        """Return it grown to whole blocks of a scene."""
        down, across = step
        bottom, right = (
            min(self.bottom + -self.bottom % down, scene[0]),
            min(self.right + -self.right % across, scene[1]),
        )
        return Window.between(self.top - self.top % down, self.left - self.left % across, bottom, right)

    def blocks(self, step: Size, scene: Size) -> Iterator["Window"]:
        """Yield, row by row, the blocks of a scene that it touches."""
        down, across = step
        for top in range(self.top - self.top % down, self.bottom, down):
            for left in range(self.left - self.left % across, self.right, across):
                yield Window(top, left, min(down, scene[0] - top), min(across, scene[1] - left))


class Grid:
    """The tiles that cover a region, row by row. The last of a row or a column ends at the region's edge.

    Each pixel is owned by one tile: two neighbors divide what they share in the middle.
    """

    def __init__(self, region: Window, shape: Size, stride: Size) -> None:
        self._region, self._shape = region, (min(shape[0], region.height), min(shape[1], region.width))
        self._tops, self._row_edges = _along(region.height, shape[0], stride[0])
        self._lefts, self._column_edges = _along(region.width, shape[1], stride[1])

    def __len__(self) -> int:
        return len(self._tops) * len(self._lefts)

    def window(self, number: int) -> Window:
        """Return where a tile lies in the scene."""
        row, column = divmod(number, len(self._lefts))
        return Window(self._region.top + self._tops[row], self._region.left + self._lefts[column], *self._shape)

    def owned(self, number: int) -> Window:
        """Return the pixels of the scene that a tile owns."""
        row, column = divmod(number, len(self._lefts))
        top, bottom = (self._region.top + edge for edge in self._row_edges[row : row + 2])
        left, right = (self._region.left + edge for edge in self._column_edges[column : column + 2])
        return Window.between(top, left, bottom, right)

    def overlaps(self, number: int) -> Iterator[tuple[Window, int]]:
        """Yield the parts into which other tiles' edges cut a tile, each with the number of tiles that have it."""
        row, column = divmod(number, len(self._lefts))
        top, left = self._region[:2]
        for y, height, down in _stretches(self._tops, row, self._shape[0]):
            for x, width, across in _stretches(self._lefts, column, self._shape[1]):
                yield Window(top + y, left + x, height, width), down * across


def _stretches(starts: list[int], number: int, side: int) -> list[tuple[int, int, int]]:
    """Return the start and length of each part of a tile along one axis, and how many tiles have it."""
    first = starts[number]
    near = starts[bisect.bisect_right(starts, first - side) : bisect.bisect_left(starts, first + side)]
    edges = sorted({edge for start in near for edge in (start, start + side) if first <= edge <= first + side})
    return [(a, b - a, sum(start <= a < start + side for start in near)) for a, b in itertools.pairwise(edges)]


@functools.lru_cache(4096)
def _along(length: int, side: int, stride: int) -> tuple[list[int], list[int]]:
    """Return where the tiles of one axis start, and the edges between what they own."""
    starts = [*range(0, length - side, stride), max(length - side, 0)]
    return starts, [0, *((first + side + second) // 2 for first, second in itertools.pairwise(starts)), length]
