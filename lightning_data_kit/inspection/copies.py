"""Find what two sets have in common, or nearly so, without comparing all pairs."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Matches = NDArray[np.int64]

_NEIGHBOURS = range(-3, 3)
_CHANCE = 1e-4


def equal(known: NDArray, asked: NDArray) -> Matches:
    """Return for each asked hash the place of an equal known one, or -1."""
    first = np.flatnonzero(~pd.Index(known).duplicated())
    return np.append(first, -1)[pd.Index(known[first]).get_indexer(asked)]


def nearest(known: NDArray, asked: NDArray, most_bits: int) -> Matches:
    """Return for each asked sketch the place of the closest known one, or -1 if more than so many bits differ.

    A sketch is a row of unsigned integers, in which alike things share most bits. The known ones are sorted by each
    column in turn, and a sketch is compared only with those that it falls between. The time is therefore that of a few
    sorts, even where very many are alike.
    """
    best, least = np.full(len(asked), -1), np.full(len(asked), most_bits + 1)
    for column in range(known.shape[1] if len(known) else 0):
        order = np.argsort(known[:, column])
        middle = np.searchsorted(known[order, column], asked[:, column])
        for offset in _NEIGHBOURS:
            candidates = order.take(middle + offset, mode="clip")
            distances = np.bitwise_count(known[candidates] ^ asked).sum(axis=1, dtype=int)
            best, least = np.where(distances < least, candidates, best), np.minimum(distances, least)
    return best


def beyond_chance(log_probability: NDArray, tries: int) -> NDArray[np.bool_]:
    """Tell which things are so unlikely that a match among so many others is a copy, and no coincidence."""
    unlikely: NDArray[np.bool_] = log_probability + np.log(tries) < np.log(_CHANCE)
    return unlikely
