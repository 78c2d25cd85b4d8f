"""The orders of an epoch that suit a small table, and one with more rows than memory may hold."""

import itertools
from collections.abc import Iterator

import numpy as np

from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids, Order, listed, permutation

BLOCKS_IN_A_WINDOW = 1024
DECK_SIZES = range(1 << 9, 1 << 18)


class Deck:
    """Shuffles a small split several times faster than `shuffled`, which would take longer than copying its rows.

    One fixed permutation is applied three times, each time after cutting the deck at a place that the key decides.
    """

    def __init__(self, ids: Order) -> None:
        self._length = len(ids)
        self._riffle = np.tile(listed(permutation(len(ids), derive("deck"))), 2)
        self._dealt = ids.take(self._riffle)

    def shuffled(self, key: int) -> Ids:
        """Return the ids in a random order that depends on the key alone."""
        key, cut = divmod(key, self._length)
        order = self._riffle[cut : cut + self._length]
        for riffle in (self._riffle, self._dealt):
            key, cut = divmod(key, self._length)
            order = riffle[cut:].take(order, mode="clip")
        return order


class DiskOrder:
    """Shuffles blocks of neighbouring rows, and then the rows within each window of so many blocks.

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
        """Yield the stretches of `ids` in the blocks that are dealt from one position to another."""
        for block in self._blocks[-(-start // self._block) : -(-stop // self._block)].tolist():
            first, last = block * self._block + self._shift, min((block + 1) * self._block, len(self)) + self._shift
            for begin, end in itertools.pairwise(sorted({first, min(max(first, len(self)), last), last})):
                yield begin % len(self), (end - 1) % len(self) + 1

    @property
    def window(self) -> int:
        """The most ids in a window."""
        return (BLOCKS_IN_A_WINDOW + 1) * self._block
