"""Cut samples into splits by the hashes of their names, so that order does not matter and new data moves few."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, uniform
from lightning_data_kit.order.orders import Ids

SplitNumbers = NDArray[np.int16]

_TENTHS = 10
_LEAST_STRATUM = 10


class Labels(NamedTuple):
    """Sample ``samples[i]`` holds class ``classes[i]``. A sample may hold any number of classes."""

    samples: Ids
    classes: NDArray[np.integer]

    def among(self, ids: Ids) -> "Labels":
        """Return the pairs of these distinct samples, which are numbered by their place in the list."""
        places = np.full(max(ids.max(initial=0), self.samples.max(initial=0)) + 1, -1)
        places[ids] = np.arange(len(ids))
        kept = places[self.samples] >= 0
        return Labels(places[self.samples[kept]], self.classes[kept])

    def distinct(self) -> tuple["Labels", NDArray[np.integer]]:
        """Return each pair once, sorted by sample and with classes numbered from 0, and the classes so numbered."""
        values, codes = np.unique(self.classes, return_inverse=True)
        pairs = np.sort(self.samples * max(len(values), 1) + codes)
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        return Labels(*np.divmod(pairs, max(len(values), 1))), values

    def rarest(self, length: int) -> Ids:
        """Return the rarest class of each sample, or -1 for none. The pairs must be distinct."""
        by_rarity = np.argsort(np.bincount(self.classes), kind="stable")
        least = np.full(length, len(by_rarity))
        np.minimum.at(least, self.samples, np.argsort(by_rarity)[self.classes])
        return np.append(by_rarity, -1)[least]


def cut_at_random(
    keys: Hashes, shares: Sequence[float], *, grouped: bool = False, labels: Labels | None = None, train: int = -1
) -> SplitNumbers:
    """Give each sample the number of a split.

    Args:
        keys: A hash for each sample. Samples are lined up by it, and the line is cut.
        shares: The share of each split, in the order of the line. A split with any share gets at least one sample.
        grouped: Whether keys repeat. Samples with one key stay together.
        labels: Classes to spread evenly over the splits. Each class reaches as many splits as it can.
        train: The split that has first claim on a class.
    """
    if not grouped and labels is None:
        ends = split_ends(len(keys), shares)
        inner = ends[ends < len(keys)]
        assigned = np.zeros(len(keys), np.int16)
        for threshold in np.partition(keys, inner)[inner]:
            assigned += keys >= threshold
        return assigned
    unit_keys, units, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    line = np.arange(len(sizes))
    if labels is not None:
        held, strata = _strata(labels, units, sizes)
        line = _interleave(strata, sizes, uniform(unit_keys))
    assigned = np.empty(len(sizes), np.int16)
    assigned[line] = _numbered(_line_ends(sizes[line], shares))
    targets = np.asarray(shares) * len(keys)
    _fill_empty(assigned, sizes, targets)
    if labels is not None:
        _spread_rare(assigned, held, sizes, targets, train)
    return assigned[units]


def cut_in_time(times: NDArray, shares: Sequence[float]) -> SplitNumbers:
    """Give the earliest samples to split 0, the next to split 1, and so on. Samples of one time stay together."""
    _, units, sizes = np.unique(times, return_inverse=True, return_counts=True)
    return _numbered(_leave_none_empty(_line_ends(sizes, shares), shares, len(sizes)))[units]


def greatest_in_group(values: NDArray, groups: Hashes) -> NDArray:
    """Give each sample the greatest value in its group."""
    _, first, units = np.unique(groups, return_index=True, return_inverse=True)
    greatest = values[first]
    np.maximum.at(greatest, units, values)
    return greatest[units]


def join_groups(first: Hashes, second: Hashes) -> Hashes:
    """Return groups that keep together whatever either grouping keeps together."""
    keys, units = np.unique(first, return_inverse=True)
    roots = components(len(keys), units, greatest_in_group(units, second))
    return greatest_in_group(keys, roots.astype(np.uint64))[units]


def components(count: int, first: Ids, second: Ids) -> Ids:
    """Return for each place the lowest that some chain of pairs leads to."""
    roots = np.arange(count)
    while (apart := roots[first] != roots[second]).any():
        first, second = first[apart], second[apart]
        low, high = np.sort([roots[first], roots[second]], axis=0)
        np.minimum.at(roots, high, low)
        while not np.array_equal(roots, higher_up := roots[roots]):
            roots = higher_up
    return roots


def split_ends(count: int, shares: Sequence[float]) -> Ids:
    """Return where each split ends on a line of ``count`` places."""
    return _leave_none_empty(np.floor(np.cumsum(shares) * count + 0.5).astype(np.int64), shares, count)


def _require_enough(count: int, shares: Sequence[float] | NDArray) -> None:
    if count < (wanted := np.count_nonzero(shares)):
        raise DataError(
            f"The data cannot be cut into {wanted} splits: it has only {count} samples, groups or times. "
            "Add data, give val and test as separate data, or pass val=None."
        )


def _leave_none_empty(ends: Ids, shares: Sequence[float], count: int) -> Ids:
    """Move the ends so that each split with a share has a place."""
    _require_enough(count, shares)
    wanted = np.cumsum(np.asarray(shares) > 0)
    spare = np.maximum.accumulate(np.clip(ends - wanted, 0, count - wanted[-1]))
    return spare + wanted


def _fill_empty(assigned: SplitNumbers, sizes: Ids, targets: NDArray) -> None:
    """Give each empty split with a share, in place, the spare unit that is nearest to its size."""
    _require_enough(len(assigned), targets)
    for split in np.flatnonzero(targets):
        if not (counts := np.bincount(assigned, minlength=len(targets)))[split]:
            assigned[np.argmin(np.where(counts[assigned] > 1, np.abs(sizes - targets[split]), np.inf))] = split


def _line_ends(sizes: Ids, shares: Sequence[float]) -> Ids:
    """Cut a line of units of these sizes. A unit goes to the split in which its middle lies."""
    return np.searchsorted(np.cumsum(sizes) - sizes / 2, np.cumsum(shares) * sizes.sum(), side="right")


def _numbered(ends: Ids) -> SplitNumbers:
    return np.repeat(np.arange(len(ends), dtype=np.int16), np.diff(ends, prepend=0))


def _strata(labels: Labels, units: Ids, sizes: Ids) -> tuple[Labels, Ids]:
    """Return the classes that each unit holds, and the stratum of alike units that it belongs to.

    A stratum is a class, the one that a unit holds most beyond chance, and the tenth of the unit that holds it. For a
    lone sample that is its rarest class.
    """
    pairs, classes = labels.distinct()
    width = max(len(classes), 1)
    codes, counts = np.unique(units[pairs.samples] * width + pairs.classes, return_counts=True)
    held = Labels(*np.divmod(codes, width))
    expected = np.bincount(pairs.classes)[held.classes] / len(units) * sizes[held.samples]
    surplus, greatest = (counts - expected) / np.sqrt(expected), np.full(len(sizes), -np.inf)
    np.maximum.at(greatest, held.samples, surplus)
    kinds = held.classes * (_TENTHS + 1) + counts * _TENTHS // sizes[held.samples]
    strata = np.full(len(sizes), -1)
    np.maximum.at(strata, held.samples, np.where(surplus == greatest[held.samples], kinds, -1))
    # Thin tenths of a class join their neighbors: a stratum of one or two units evens nothing out.
    kinds, members, counts = np.unique(strata, return_inverse=True, return_counts=True)
    before, of_class = np.cumsum(counts) - counts, kinds // (_TENTHS + 1)
    first = before[np.searchsorted(of_class, of_class)]
    return held, (first + (before - first) // _LEAST_STRATUM)[members]


def _interleave(strata: Ids, sizes: Ids, draws: NDArray[np.float64]) -> Ids:
    """Line up the units so that every stratum is spread evenly along the line, in its own order."""
    by_stratum = np.argsort(strata, kind="stable")
    _, first, counts = np.unique(strata[by_stratum], return_index=True, return_counts=True)
    size = sizes[by_stratum]
    before = np.cumsum(size) - size
    # A phase keeps many small strata from all rounding the same way, and leaves a lone unit at its own draw.
    phases = np.bincount(np.repeat(np.arange(len(first)), counts), draws[by_stratum]) % 1
    place = before - np.repeat(before[first], counts) + np.repeat(phases, counts) * size
    return by_stratum[np.argsort(place / np.repeat(np.add.reduceat(size, first), counts), kind="stable")]


def _spread_rare(assigned: SplitNumbers, held: Labels, unit_sizes: Ids, targets: NDArray, train: int) -> None:
    """Move units that fit, in place, to splits that lack one of their classes and from splits that can spare them."""
    if not len(held.classes):
        return
    counts = np.zeros((held.classes.max() + 1, len(targets)), np.int64)
    np.add.at(counts, (held.classes, assigned[held.samples]), 1)
    sizes = np.bincount(assigned, minlength=len(targets))
    usual = unit_sizes.mean()
    by_class = np.argsort(held.classes, kind="stable")
    class_edges = np.append(0, np.cumsum(counts.sum(axis=1)))
    unit_edges = np.searchsorted(held.samples, np.arange(len(assigned) + 1))
    for split in sorted(np.flatnonzero(targets), key=lambda split: (split != train, -split)):
        for lacking in np.flatnonzero((counts[:, split] == 0) & (counts.max(axis=1) > (split != train))):
            for unit in held.samples[by_class[class_edges[lacking] : class_edges[lacking + 1]]]:
                if counts[lacking, split]:
                    break
                classes, origin = held.classes[unit_edges[unit] : unit_edges[unit + 1]], assigned[unit]
                fits = unit_sizes[unit] <= max(targets[split], usual)
                if sizes[origin] > 1 and (split == train or (fits and counts[classes, origin].min() > 1)):
                    assigned[unit] = split
                    for moved, change in ((origin, -1), (split, 1)):
                        counts[classes, moved] += change
                        sizes[moved] += change
