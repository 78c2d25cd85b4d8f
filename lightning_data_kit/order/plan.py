"""The plan: an epoch's order cut into global batches, and each rank's share of them."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, Order, Span, spans


@dataclass(frozen=True, eq=False)
class Batches:
    """An order that comes with its own cuts: global batch ``k`` is ``order[edges[k]:edges[k + 1]]``."""

    order: Order
    edges: Ids


@dataclass(frozen=True, eq=False)
class GroupedBatches(Batches):
    """An order whose cuts are those of groups, each of which goes whole to one rank. A step has ``size`` of them."""

    size: int


class Share(NamedTuple):
    """One rank's samples in some consecutive steps. Step ``i`` of them is ``ids[offsets[i]:offsets[i + 1]]``."""

    ids: Ids
    positions: Ids  # where each sample stands in the epoch's order
    offsets: Ids


class Plan:
    """The steps of one epoch, from position ``start`` on. Its size does not grow with the number of samples.

    Rank ``r`` of ``W`` takes positions ``r, r + W, ...`` of each global batch. A last batch under half the size is
    evened out with the one before it, and a batch with fewer samples than ranks merges with its neighbor, so every
    rank has the same number of steps and none is empty.

    Raises:
        DataError: If some samples are to be read, but fewer than there are ranks.
    """

    def __init__(
        self, order: Order | Batches, size: int, world_size: int = 1, *, drop_last: bool = False, start: int = 0
    ) -> None:
        self.order = order.order if isinstance(order, Batches) else order
        self.world_size = world_size
        self._start = start
        self._size = size * -(-world_size // size)
        # The first `_even` steps are all of one size. Only the edges after them are stored.
        if isinstance(order, Batches):
            self._even, edges = 0, np.append(start, order.edges[order.edges > start])
        else:
            self._even, edges = _tail(start, len(self.order), self._size, drop_last)
        if 0 < edges[-1] - start < world_size:
            raise DataError(f"{edges[-1] - start} samples cannot be shared among {world_size} ranks.")
        self._edges = _merge_short(edges, world_size) if world_size > 1 or isinstance(order, Batches) else edges

    def __len__(self) -> int:
        return self._even + len(self._edges) - 1

    def edges(self, first: int, stop: int) -> Ids:
        """Return the positions at which steps ``first`` to ``stop``, both included, begin."""
        stored = self._edges[max(first - self._even, 0) : max(stop + 1 - self._even, 0)]
        if first >= self._even:
            return stored
        begin, end = (self._start + self._size * step for step in (first, min(stop + 1, self._even)))
        return np.concatenate([np.arange(begin, end, self._size), stored])

    def share(self, first: int, stop: int, rank: int) -> Share:
        """Return what a rank reads in steps ``first`` up to ``stop``."""
        edges, world = self.edges(first, stop), self.world_size
        if world == 1:
            begin, end = int(edges[0]), int(edges[-1])
            positions, offsets = np.arange(begin, end), edges - begin
            if isinstance(self.order, np.ndarray):
                return Share(self.order[begin:end].copy(), positions, offsets)
        else:
            counts = (np.diff(edges) - rank + world - 1) // world
            offsets = np.append(0, np.cumsum(counts))
            positions = np.repeat(edges[:-1] + rank - offsets[:-1] * world, counts) + np.arange(offsets[-1]) * world
        return Share(self.order.take(positions), positions, offsets)


class GroupPlan(Plan):
    """A plan that deals whole groups as `Plan` deals samples. Its positions still count samples.

    Raises:
        DataError: If some groups are to be read, but fewer than there are ranks.
    """

    def __init__(self, groups: GroupedBatches, world_size: int, *, drop_last: bool, start: int) -> None:
        self.order, self.world_size = groups.order, world_size
        self._bounds = np.append(start, groups.edges[groups.edges > start])
        if 0 < (count := len(self._bounds) - 1) < world_size and not drop_last:
            raise DataError(f"{count} whole groups or batches cannot be shared among {world_size} ranks.")
        self._steps = Plan(Span(0, count), groups.size, world_size, drop_last=drop_last)

    def __len__(self) -> int:
        return len(self._steps)

    def edges(self, first: int, stop: int) -> Ids:
        return self._bounds[self._steps.edges(first, stop)]

    def share(self, first: int, stop: int, rank: int) -> Share:
        groups, _, offsets = self._steps.share(first, stop, rank)
        starts = self._bounds[groups]
        sizes = self._bounds[groups + 1] - starts
        positions = spans(starts, sizes)
        return Share(self.order.take(positions), positions, np.append(0, np.cumsum(sizes))[offsets])


def _tail(start: int, stop: int, size: int, drop_last: bool) -> tuple[int, Ids]:
    """Return how many whole batches come before the tail, and the tail's edges."""
    whole, rest = divmod(stop - start, size)
    if drop_last or not rest:
        return whole, np.array([start + whole * size])
    if not whole:
        return 0, np.array([start, stop])
    last_but_one = size if 2 * rest >= size else (size + rest + 1) // 2
    even = max(whole - 2, 0)  # one more whole batch joins the tail, as a neighbor to merge with
    sizes = [*[size] * (whole - 1 - even), last_but_one, size + rest - last_but_one]
    return even, np.array(list(itertools.accumulate(sizes, initial=start + even * size)))


def _merge_short(edges: Ids, least: int) -> Ids:
    """Merge each batch of fewer than ``least`` samples into the next, or into the one before at the end."""
    if (np.diff(edges) >= least).all():
        return edges
    kept = [int(edges[0])]
    for edge in edges[1:].tolist():
        if edge - kept[-1] >= least:
            kept.append(edge)
    kept[-1] = int(edges[-1])
    return np.array(kept)
