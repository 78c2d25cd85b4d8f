"""Sequences of sample ids that can be read at any position without being stored."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import derive, digest, keyed

Ids = NDArray[np.int64]

_SORTED_UP_TO = 1 << 12
_ROUNDS = 3
_PROBES = 1 << 12


class Order(Protocol):
    """A sequence of ids. A plain int64 array is one."""

    def __len__(self) -> int: ...

    def take(self, positions: Ids, /) -> Ids:
        """Return the ids at these positions."""
        ...


@dataclass(frozen=True)
class Span:
    """The ids ``start, start + 1, ...`` up to ``stop``."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def take(self, positions: Ids, /) -> Ids:
        return positions + self.start


@dataclass(frozen=True, eq=False)
class Pick:
    """The members of ``ids`` at the positions that ``which`` lists."""

    ids: Order
    which: Order

    def __len__(self) -> int:
        return len(self.which)

    def take(self, positions: Ids, /) -> Ids:
        return self.ids.take(self.which.take(positions))


class _Feistel:
    """A permutation of ``range(length)`` in memory that grows with the square root of the length.

    A position is a cell of a nearly square grid. Each round moves it along its row and then along its column, by
    amounts that are looked up in random tables. The few cells past the end are moved again until they land inside.
    """

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._bits = length.bit_length() // 2
        columns = 1 << self._bits
        self._rows = -(-length // columns)
        self._rounds = [
            (
                (keyed(derive(key, "across", i), np.arange(self._rows)) % np.uint64(columns)).astype(np.int64),
                (keyed(derive(key, "down", i), np.arange(columns)) % np.uint64(self._rows)).astype(np.int64),
            )
            for i in range(_ROUNDS)
        ]

    def __len__(self) -> int:
        return self._length

    def take(self, positions: Ids, /) -> Ids:
        row, column = positions >> self._bits, positions & ((1 << self._bits) - 1)
        unsigned = row.view(np.uint64)
        for across, down in self._rounds:
            column ^= across.take(row)
            row += down.take(column)
            np.minimum(unsigned, unsigned - np.uint64(self._rows), out=unsigned)  # modulo, without dividing
        row <<= self._bits
        row |= column
        if len(outside := np.flatnonzero(row >= self._length)):
            row[outside] = self.take(row[outside])
        return row


def permutation(length: int, key: int) -> Order:
    """Return ``range(length)`` in a random order that depends on the key alone."""
    if length <= _SORTED_UP_TO:
        return np.argsort(keyed(key, np.arange(length)))
    return _Feistel(length, key)


def shuffled(ids: Order, key: int) -> Order:
    """Return the ids in a random order that depends on the key alone."""
    return Pick(ids, permutation(len(ids), key))


def listed(order: Order) -> Ids:
    """Return a whole order as a new array."""
    return order.take(np.arange(len(order)))


def spans(starts: Ids, lengths: Ids) -> Ids:
    """Return ``start, start + 1, ...`` for each of these runs, end to end."""
    return np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def probe(order: Order) -> str:
    """Fingerprint an order. One that is not stored is sampled at a few thousand positions."""
    if isinstance(order, np.ndarray):
        return digest(order)
    return digest([len(order)], order.take(np.arange(0, len(order), len(order) // _PROBES + 1)))
