"""Orders that let each rank read long runs of neighboring samples, whatever the number of ranks.

The runs are shuffled and laid end to end in a line. The line is cut into a few hundred *streams*, and each place in
the global batch draws from streams of its own. A rank takes whole places, so it takes whole streams, while every
batch mixes samples from all along the line.
"""

import numpy as np

from lightning_data_kit.order.hashing import derive, keyed
from lightning_data_kit.order.orders import Ids, Order, Pick, listed, permutation, shuffled

_FEWEST_STREAMS = 192
_MOST_STREAMS = 384  # places of a larger batch share them, which suits every number of ranks that divides this
_FEWEST_RUNS = 16  # with fewer, one rank's batch would hold too few of them


class _Streams:
    """Maps a position in the epoch to one on the line. Of each ``period`` positions, streams take one in turn.

    Args:
        lineup: The streams, in the order in which their stretches lie on the line.
    """

    def __init__(self, length: int, period: int, lineup: Ids) -> None:
        self._length, self._period = length, period
        streams = np.arange(len(lineup))
        self._turns = -((streams - period) // len(lineup))
        counts = length // period * self._turns - (streams - length % period) // len(lineup)
        self.starts = np.empty_like(counts)
        self.starts[lineup] = np.cumsum(counts[lineup]) - counts[lineup]

    def __len__(self) -> int:
        return self._length

    def take(self, positions: Ids, /) -> Ids:
        periods, rest = np.divmod(positions, self._period)
        turns, streams = np.divmod(rest, len(self.starts))
        line: Ids = self.starts[streams] + periods * self._turns[streams] + turns
        return line


class _Line:
    """The runs in a random order. Each piece that ``cuts`` leaves of a run is gone through in random strides."""

    def __init__(self, edges: Ids, cuts: Ids, key: int) -> None:
        runs = listed(permutation(len(edges) - 1, derive(key, "runs")))
        laid = np.append(0, np.cumsum(np.diff(edges)[runs]))
        pieces = np.sort(np.append(laid, cuts))
        self._edges = pieces[np.diff(pieces, prepend=-1) > 0]
        within = np.searchsorted(laid, self._edges[:-1], side="right") - 1
        self._firsts = edges[runs[within]] + self._edges[:-1] - laid[within]
        self._key = derive(key, "pieces")

    def __len__(self) -> int:
        return int(self._edges[-1])

    def take(self, positions: Ids, /) -> Ids:
        pieces = np.searchsorted(self._edges, positions, side="right") - 1
        starts = self._edges[pieces]
        lengths = self._edges[pieces + 1] - starts
        strides, shifts = (half.astype(np.int64) % lengths for half in np.divmod(keyed(self._key, pieces), 1 << 32))
        while (repeating := np.gcd(strides, lengths) > 1).any():
            strides += repeating
        taken: Ids = self._firsts[pieces] + ((positions - starts) * strides + shifts) % lengths
        return taken


def shuffled_in_runs(ids: Order, run_starts: Ids, size: int, key: int) -> Order:
    """Return the ids in a random order that keeps each run to one place of the global batch.

    Args:
        ids: The ids to order, ascending.
        run_starts: The first id of each run of the source, ascending from 0.
        size: The global batch size.
        key: Decides the order.
    """
    edges = np.append(np.searchsorted(listed(ids), run_starts), len(ids))
    edges = edges[np.diff(edges, prepend=-1) > 0]
    if len(edges) <= _FEWEST_RUNS:
        return shuffled(ids, key)
    period = size * -(-_FEWEST_STREAMS // size)
    places = np.arange(min(period, _MOST_STREAMS)) % size
    # A run that is cut in two stays with one rank if places that are equal modulo 2, 4, 8... lie side by side.
    lineup = np.lexsort([keyed(key, np.arange(len(places))), places, places % 16, places % 8, places % 4, places % 2])
    streams = _Streams(len(ids), period, lineup)
    return Pick(ids, Pick(_Line(edges, streams.starts, key), streams))


def in_stretches(ids: Order, size: int, world_size: int) -> Order:
    """Return the ids so that, in global batches of ``size``, each rank goes through one stretch of them in order."""
    return Pick(ids, _Streams(len(ids), max(size, world_size), np.arange(world_size)))
