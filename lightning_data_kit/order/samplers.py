"""Orders other than a plain shuffle: weighted draws, and batches of alike samples."""

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import derive, keyed, uniform
from lightning_data_kit.order.orders import Ids, Order, Pick, listed, permutation, shuffled
from lightning_data_kit.order.splits import Labels

Weights = NDArray[np.float64]


def weighted(ids: Ids, weights: Weights, count: int, key: int) -> Order:
    """Draw ``count`` ids, with repeats, in proportion to their weights.

    The draws are evenly spaced along the shuffled weights, so each id comes its expected number of times, rounded
    up or down at random.
    """
    line = listed(permutation(len(ids), derive(key, "line")))
    line = line[weights[line] > 0]
    ends = np.cumsum(weights[line])
    marks = (np.arange(count) + uniform(keyed(key, [0]))) * (ends[-1] / count)
    return shuffled(ids[line[np.searchsorted(ends[:-1], marks, side="right")]], key)


def independent(ids: Ids, count: int, key: int) -> Order:
    """Draw ``count`` ids, each one regardless of the others."""
    return ids[keyed(key, np.arange(count)) % np.uint64(len(ids))]


def weighted_without_repeats(ids: Ids, weights: Weights, count: int, key: int) -> Order:
    """Draw ``count`` distinct ids, each next one in proportion to its weight among those left."""
    with np.errstate(divide="ignore"):
        waits = -np.log(uniform(keyed(key, ids))) / weights
    return ids[np.argsort(waits, kind="stable")[:count]]


def balanced_weights(labels: Labels, length: int) -> Weights:
    """Weigh samples so that classes are drawn equally often. A sample counts as its rarest class."""
    strata = labels.distinct()[0].rarest(length) + 1
    return 1 / np.bincount(strata)[strata]


def repeat_factors(labels: Labels, length: int, threshold: float | None) -> Weights:
    """Return how often an epoch should hold each sample: ``sqrt(threshold / share of its rarest class)``, or once.

    This is the repeat-factor sampling of LVIS. ``None`` takes the mean share of the classes as the threshold.
    """
    held = labels.distinct()[0]
    if not len(held.classes):
        return np.ones(length)
    shares = np.bincount(held.classes) / length
    factors = np.sqrt((shares.mean() if threshold is None else threshold) / shares)
    return np.append(np.maximum(factors, 1), 1)[held.rarest(length)]


def bucketed(order: Order, buckets: NDArray, size: int, key: int) -> Order:
    """Rearrange an order so that each run of ``size`` holds samples of neighboring buckets.

    Samples keep their order within a bucket, and the runs are shuffled. What does not fill a run is the end of the
    given order, so ``drop_last`` favors no bucket.

    Args:
        order: The ids to rearrange, already shuffled.
        buckets: A sortable value for each id of the source.
        size: The global batch size.
        key: Decides the order of the runs.
    """
    ids = listed(order)
    whole = len(ids) // size * size
    runs = np.argsort(buckets[ids[:whole]], kind="stable").reshape(-1, size)
    mixed = runs[listed(permutation(len(runs), derive(key, "runs")))]
    return Pick(ids, np.append(mixed, np.arange(whole, len(ids))))
