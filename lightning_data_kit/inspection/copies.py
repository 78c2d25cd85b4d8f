"""Find what is equal, or nearly so, without comparing all pairs."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Places = NDArray[np.int64]

_NEIGHBORS = 3
_CHANCE = 1e-4
_AT_ONCE = 1 << 16


class Links(NamedTuple):
    """Pairs of copies, by their places in a `Pool`. They join all copies of a sample, but not each with each."""

    copies: Places
    originals: Places
    is_exact: NDArray[np.bool_]

    @classmethod
    def of(cls, exact: NDArray | None = None, near: NDArray | None = None) -> Self:
        """Join two arrays that have a row for each pair."""
        exact, near = (np.empty((0, 2), np.int64) if pairs is None else pairs for pairs in (exact, near))
        copies, originals = np.concatenate([exact, near]).T
        return cls(copies, originals, np.arange(len(copies)) < len(exact))

    def where(self, kept: NDArray) -> "Links":
        """Return some of the pairs."""
        return Links(*(field[kept] for field in self))


def equal(known: NDArray, asked: NDArray) -> Places:
    """Return for each asked hash the place of an equal known one, or -1."""
    first = np.flatnonzero(~pd.Index(known).duplicated())
    return np.append(first, -1)[pd.Index(known[first]).get_indexer(asked)]


def repeats(hashes: NDArray) -> Places:
    """Return a row for each hash that has come before: its place, and that of the first."""
    codes = pd.factorize(hashes)[0]  # which counts up in the order of first appearance
    is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    later = np.flatnonzero(~is_first)
    return np.column_stack([later, np.flatnonzero(is_first)[codes[later]]])


def others(count: int, pairs: Places) -> Places:
    """Return the places that are not the first entry of any pair."""
    return np.delete(np.arange(count), pairs[:, 0])


def close_pairs(sketches: NDArray, most_bits: int) -> Places:
    """Pair each thing with the closest earlier one and the closest later one, unless more than so many bits differ.

    A sketch is a row of unsigned integers, in which alike things share most bits. Each thing has one or several, such
    as its mirror image's. They are sorted by each column in turn, and a sketch is compared only with its neighbors.
    The time is therefore that of a few sorts, and the pairs are at most twice the things, even where all are alike.
    """
    count, variants, width = sketches.shape
    rows, none = sketches.reshape(-1, width), (most_bits + 1) * count
    best = np.full((2, count), none)  # the distance and the other's place in one number
    for column in range(width):
        order = np.argsort(rows[:, column], kind="stable")
        for start in range(0, len(order), _AT_ONCE):
            some = order[start : start + _AT_ONCE + _NEIGHBORS]
            block, owners = rows[some], some // variants
            for step in range(1, _NEIGHBORS + 1):
                distances = np.bitwise_count(block[step:] ^ block[:-step]).sum(axis=1, dtype=np.int64)
                close = np.flatnonzero((distances <= most_bits) & (owners[step:] != owners[:-step]))
                earlier, later = np.sort([owners[close], owners[close + step]], axis=0)
                np.minimum.at(best[0], later, distances[close] * count + earlier)
                np.minimum.at(best[1], earlier, distances[close] * count + later)
    found = best < none
    pairs = np.column_stack([np.nonzero(found)[1], best[found] % max(count, 1)])
    return np.unique(np.sort(pairs, axis=1)[:, ::-1], axis=0)


def beyond_chance(log_probability: NDArray, tries: int) -> NDArray[np.bool_]:
    """Tell which things are so unlikely that a match among so many others is a copy, and no coincidence."""
    unlikely: NDArray[np.bool_] = log_probability + np.log(tries) < np.log(_CHANCE)
    return unlikely
