"""Batches of texts of about one length, by number or under a budget of tokens."""

from typing import NamedTuple

import numpy as np

from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids, Order, listed, permutation, spans
from lightning_data_kit.order.plan import Batches

_BITS = 5


class Budget(NamedTuple):
    """What a global batch may hold."""

    tokens: int  # padding included
    most: int | None  # texts
    least: int  # texts, whatever their length: one for each rank


def buckets_of(lengths: Ids) -> np.ndarray:
    """Round lengths up, by at most a sixteenth, so that long texts too meet other neighbors in each epoch."""
    step = 1 << np.maximum(np.frexp(lengths)[1] - _BITS, 0)
    rounded = np.minimum(-(-lengths // step) * step, lengths.max())
    return rounded.astype(np.min_scalar_type(rounded.max()))  # NumPy sorts narrow integers in linear time


def in_turn(order: Order, lengths: np.ndarray, budget: Budget) -> Batches:
    """Cut an order into the longest runs that fit the budget."""
    ids = listed(order)
    return Batches(ids, _edges(lengths[ids].astype(np.int64), budget))


def by_length(order: Order, buckets: np.ndarray, budget: Budget, key: int) -> Batches:
    """Group a shuffled order by bucket, cut it to fit the budget, and shuffle the batches.

    The cuts depend only on how many texts each bucket holds, so every epoch has the same number of batches.
    """
    ids = listed(order)
    ids = ids[np.argsort(buckets[ids], kind="stable")[::-1]]
    edges = in_turn(ids, buckets, budget).edges
    if len(edges) > 2:  # even out a small last batch
        edges[-2] = min(edges[-2], (edges[-3] + edges[-1] + 1) // 2)
    mixed = listed(permutation(len(edges) - 1, derive(key, "batches")))
    sizes = np.diff(edges)[mixed]
    return Batches(ids[spans(edges[mixed], sizes)], np.append(0, np.cumsum(sizes)))


def _edges(lengths: Ids, budget: Budget) -> Ids:
    cuts, total = [0], len(lengths)
    while (start := cuts[-1]) < total:
        first = int(lengths[start])
        run = lengths[start : start + max(min(budget.tokens // first, budget.most or total), 1)]
        count = len(run)
        if run.max() > first:
            count = int(np.count_nonzero(np.maximum.accumulate(run) * np.arange(1, count + 1) <= budget.tokens))
        cuts.append(min(start + max(count, budget.least), total))
    # A last batch that is too small for the ranks takes what it lacks from those before it.
    edges = np.minimum(cuts, total - budget.least * np.arange(len(cuts))[::-1])[:-1]
    return np.concatenate([[0], edges[edges >= budget.least], [total]])
