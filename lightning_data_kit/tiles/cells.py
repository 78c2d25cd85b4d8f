"""Keep a scene's decoded pixels in square cells, whatever the shape of its file's blocks."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import derive
from lightning_data_kit.storage.cache import Cache, cache_root
from lightning_data_kit.storage.posix import fcntl
from lightning_data_kit.storage.records import RecordFile
from lightning_data_kit.tiles.layers import Layer
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.resampling import Image

_SIDE = 256
_CELL = _SIDE, _SIDE

_Slices = tuple[slice, slice]


@dataclass
class _Numbering:
    """The cells of all layers, as `DecodeCache` takes a source."""

    cache_key: str
    cache_slot: str
    pixel_format: Any
    count: int

    def __len__(self) -> int:
        return self.count


class CellCache:
    """Serves windows from cells in the decode cache, and decodes only the blocks under cells that are not there.

    Args:
        source: The scenes.
        sizes: The (height, width) of each.
        layers: Describes each of a scene's layers.
        held: As for `DecodeCache.open`.
        is_read_once: Whether to keep only what takes far more decoding than a window shows.
    """

    def __init__(
        self, cache: Cache, source: Any, sizes: NDArray, layers: list[str], held: dict[str, Any], is_read_once: bool
    ) -> None:
        rows, self._columns = (-(-sizes.astype(np.int64) // _SIDE)).T
        self._starts = np.append(0, np.cumsum(rows * self._columns))
        self._key, self._is_read_once = getattr(source, "cache_key", ""), is_read_once
        slot, pixel_format = getattr(source, "cache_slot", self._key), getattr(source, "pixel_format", None)
        numbering = _Numbering(self._key, slot, pixel_format, int(self._starts[-1]) * len(layers))
        found = DecodeCache.open(cache, numbering, f"cells of {_SIDE} {layers}", held)
        self._records: RecordFile | None = None if found is None else found.records

    def read(self, layer: Layer, window: Window, scene: int, number: int) -> list[Image]:
        """Return what ``layer.read`` does, given the layer's scene and its number there."""
        if self._records is None or (self._is_read_once and not layer.is_coarse):
            return layer.read(window)
        first = int(self._starts[-1]) * number + int(self._starts[scene])
        cells = _LayerCells(self._records, layer, first, int(self._columns[scene]))
        joined, lacking = _Joined(window), []
        for cell in window.blocks(_CELL, layer.size):
            if not cells.paste(cell, joined):
                lacking.append(cell)
        if lacking:
            with _only_decoder(derive(self._key, first)) if layer.is_one_block else contextlib.nullcontext():
                cells.complete(lacking, joined)
        return joined.arrays


class _Joined:
    """A window's arrays. Each cell is pasted as it comes, while the CPU's cache still has it."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self.arrays: list[Image] = []

    def places(self, cell: Window) -> tuple[_Slices, _Slices]:
        """Return where the pixels that a cell has of the window lie in that cell, and in the window."""
        (top, left, height, width), (y, x, down, across) = self._window, cell
        first, last = max(top, y), min(top + height, y + down)
        start, stop = max(left, x), min(left + width, x + across)
        return np.s_[first - y : last - y, start - x : stop - x], np.s_[
            first - top : last - top, start - left : stop - left
        ]

    def paste(self, arrays: list[Image], source: _Slices, target: _Slices) -> None:
        if not self.arrays:
            self.arrays = [np.empty((*self._window.size, *array.shape[2:]), array.dtype) for array in arrays]
        for out, array in zip(self.arrays, arrays, strict=True):
            out[target] = array if array.shape[:2] == (1, 1) else array[source]


@dataclass
class _LayerCells:
    records: RecordFile
    layer: Layer
    first: int
    columns: int

    def paste(self, cell: Window, joined: _Joined) -> bool:
        """Paste a cell, and tell whether it was kept."""
        source, target = joined.places(cell)
        if arrays := self.records.get(self._number(cell), source[0]):
            joined.paste(arrays, source, target)
        return bool(arrays)

    def complete(self, wanted: list[Window], joined: _Joined) -> None:
        """Paste cells that were lacking, a row at a time, so that a wide scene's strips take little memory."""
        left = set(wanted)
        for _, row in itertools.groupby(wanted, lambda cell: cell.top):
            lacking = [cell for cell in row if cell in left and not self.paste(cell, joined)]  # another's, by now
            if lacking:
                first, last = lacking[0], lacking[-1]
                for cell, arrays in self._decoded(Window.between(first.top, first.left, last.bottom, last.right)):
                    if cell in left:
                        left.remove(cell)
                        joined.paste(arrays, *joined.places(cell))

    def _decoded(self, window: Window) -> Iterator[tuple[Window, list[Image]]]:
        """Decode the blocks under a window, and keep and yield all the cells that they fill."""
        area = window.aligned(self.layer.block_size, self.layer.size)
        arrays = self.layer.read(area)
        for cell in area.blocks(_CELL, self.layer.size):
            if cell & area != cell:
                continue
            parts = [array[cell.within(area)] for array in arrays]
            if self._number(cell) not in self.records:
                self.records.put(self._number(cell), list(map(_shrunk, parts)))
            yield cell, parts

    def _number(self, cell: Window) -> int:
        return self.first + cell.top // _SIDE * self.columns + cell.left // _SIDE


def _shrunk(array: Image) -> Image:
    """Return a cell of one value, as a sparse scene and a mask have many, as a single pixel."""
    is_plain = (array[0] == array[-1, -1]).all() and (array == array[0]).all()
    return array[:1, :1] if is_plain else array


@contextlib.contextmanager
def _only_decoder(key: int) -> Iterator[None]:
    """Have a machine's other processes wait for a file that this one decodes. Each file locks a byte of its own."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(stack.enter_context(open(cache_root() / "scenes.lock", "ab")), fcntl.LOCK_EX, 1, key >> 34)
        yield
