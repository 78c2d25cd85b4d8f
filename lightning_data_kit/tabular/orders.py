"""The orders of an epoch that suit a small table, and one with more rows than memory may hold."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids, Order, Span, listed, permutation, probe
from lightning_data_kit.tabular.columns import Mask
from lightning_data_kit.tabular.mapped import MappedArray
from lightning_data_kit.tabular.source import TableSource

SMALL_SIZES = range(1 << 9, 1 << 18)
LARGE_FROM = 1 << 28
"""The number of cells from which a table is shuffled for the disk: 1 GiB of float32."""
CELLS_IN_A_BLOCK = 1 << 16
BLOCKS_IN_A_WINDOW = 1024

_IDS_AT_ONCE = 1 << 16


def is_large(source: TableSource) -> bool:
    """Tell, from its shape alone, whether a table is shuffled for the disk."""
    return len(source) * source.store.width >= LARGE_FROM


def members(ids: Order, length: int) -> Mask:
    """Tell for each row whether it is one of these."""
    found = np.zeros(length, bool)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        found[ids.take(np.arange(start, min(start + _IDS_AT_ONCE, len(ids))))] = True
    return found


def in_file_order(source: TableSource, ids: Order) -> Order:
    """Return a split's ids in rising order. Those of a very long table come from a permutation, and are not."""

    def pieces() -> Iterator[dict[str, Ids]]:
        found = members(ids, len(source))
        for start, stop in itertools.pairwise(source.store.edges):
            yield {"ids": np.flatnonzero(found[start:stop]) + start}

    if isinstance(ids, np.ndarray | Span):
        return ids
    return source.store.kept_arrays(lambda: probe(ids), {"ids": ((len(ids),), np.dtype(np.int64))}, pieces())["ids"]


def disk_order(source: TableSource, ids: Order, key: int) -> "DiskOrder":
    """Return an epoch's order for a large table."""
    if isinstance(ids := in_file_order(source, ids), MappedArray):
        ids = dataclasses.replace(ids, scattered=True)
    return DiskOrder(ids, max(CELLS_IN_A_BLOCK // source.store.width, 1), key)


class SmallShuffle:
    """Shuffles a small split several times faster than `shuffled`, which would take longer than copying its rows.

    One fixed permutation is applied three times, each time rotated by an amount that the key decides.
    """

    def __init__(self, ids: Order) -> None:
        self._length = len(ids)
        self._fixed = np.tile(listed(permutation(len(ids), derive("deck"))), 2)
        self._fixed_ids = ids.take(self._fixed)

    def shuffled(self, key: int) -> Ids:
        """Return the ids in a random order that depends on the key alone."""
        key, cut = divmod(key, self._length)
        order = self._fixed[cut : cut + self._length]
        for table in (self._fixed, self._fixed_ids):
            key, cut = divmod(key, self._length)
            order = table[cut:].take(order, mode="clip")
        return order


class DiskOrder:
    """Shuffles blocks of neighboring rows, and then the rows within each window of so many blocks.

    The disk reads whole blocks, and only one window need be in memory. Blocks, windows and batch-mates all change
    with the key.

    Args:
        ids: In rising order.
        block: The number of ids in a block.
    """

    def __init__(self, ids: Order, block: int, key: int) -> None:
        self.ids, self._block, self._key = ids, block, key
        whole = len(ids) // block
        self._blocks = np.append(listed(permutation(whole, derive(key, "blocks"))), whole)  # the last is short
        self._shift = derive(key, "shift") % len(ids)
        windows = max(-(-whole // BLOCKS_IN_A_WINDOW), 1)
        self._edges = np.append(np.arange(windows) * whole // windows * block, len(ids))
        self._latest: tuple[int, Order] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: Ids, /) -> Ids:
        first, last = np.searchsorted(
            self._edges, [positions.min(initial=len(self)), positions.max(initial=0)], "right"
        )
        places = np.empty_like(positions)
        for window in range(first - 1, last):
            start, stop = self._edges[window : window + 2].tolist()
            inside = np.s_[:] if first == last else (positions >= start) & (positions < stop)
            if self._latest is None or self._latest[0] != window:
                self._latest = window, permutation(stop - start, derive(self._key, "window", window))
            places[inside] = self._latest[1].take(positions[inside] - start) + start
        slots = places // self._block
        places += (self._blocks.take(slots) - slots) * self._block + self._shift
        places[places >= len(self)] -= len(self)
        return self.ids.take(places)

    def window_start(self, position: int) -> int:
        """Return the position at which the window of a position begins."""
        return int(self._edges[np.searchsorted(self._edges, position, "right") - 1])

    def stretches(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the stretches of `ids` in the blocks that are read from one position to another."""
        for block in self._blocks[-(-start // self._block) : -(-stop // self._block)].tolist():
            first, last = block * self._block + self._shift, min((block + 1) * self._block, len(self)) + self._shift
            for begin, end in itertools.pairwise(sorted({first, min(max(first, len(self)), last), last})):
                yield begin % len(self), (end - 1) % len(self) + 1

    @property
    def window(self) -> int:
        """The most ids in a window."""
        return (BLOCKS_IN_A_WINDOW + 1) * self._block
