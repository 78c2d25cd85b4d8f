"""Cut samples into parts by the hashes of their names, so that order does not matter and new data moves few."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, keyed, uniform
from lightning_data_kit.order.orders import Ids

Parts = NDArray[np.int16]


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
) -> Parts:
    """Give each sample the number of a part.

    Args:
        keys: A hash for each sample. Samples are lined up by it, and the line is cut.
        shares: The share of each part, in the order of the line. A part with any share gets at least one sample.
        grouped: Whether keys repeat. Samples with one key stay together.
        labels: Classes to spread evenly over the parts. Each class reaches as many parts as it can.
        train: The part that has first claim on a class.
    """
    if not grouped and labels is None:
        ends = part_ends(len(keys), shares)
        inner = ends[ends < len(keys)]
        parts = np.zeros(len(keys), np.int16)
        for threshold in np.partition(keys, inner)[inner]:
            parts += keys >= threshold
        return parts
    _, units, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if labels is None:
        return _cut_line(sizes, shares)[units]
    held, classes = Labels(units[labels.samples], labels.classes).distinct()
    line = _interleave(held.rarest(len(sizes)), sizes, uniform(keyed(0, np.insert(classes, len(classes), 0))))
    parts = np.empty(len(sizes), np.int16)
    parts[line] = _cut_line(sizes[line], shares)
    _spread_rare(parts, held, shares, train)
    return parts[units]


def cut_in_time(times: NDArray, shares: Sequence[float]) -> Parts:
    """Give the earliest samples to part 0, the next to part 1, and so on. Samples of one time stay together."""
    _, units, sizes = np.unique(times, return_inverse=True, return_counts=True)
    return _cut_line(sizes, shares)[units]


def greatest_in_group(values: NDArray, groups: Hashes) -> NDArray:
    """Give each sample the greatest value in its group."""
    _, first, units = np.unique(groups, return_index=True, return_inverse=True)
    greatest = values[first]
    np.maximum.at(greatest, units, values)
    return greatest[units]


def join_groups(first: Hashes, second: Hashes) -> Hashes:
    """Return groups that keep together whatever either grouping keeps together."""
    keys = first
    while not np.array_equal(keys, joined := greatest_in_group(greatest_in_group(keys, second), first)):
        keys = joined
    return keys


def part_ends(count: int, shares: Sequence[float]) -> Ids:
    """Return where each part ends on a line of ``count`` places."""
    return _leave_none_empty(np.floor(np.cumsum(shares) * count + 0.5).astype(np.int64), shares, count)


def _leave_none_empty(ends: Ids, shares: Sequence[float], count: int) -> Ids:
    wanted = np.cumsum(np.asarray(shares) > 0)
    if count < wanted[-1]:
        raise DataError(
            f"The data cannot be cut into {wanted[-1]} splits: it has only {count} samples, groups or times. "
            "Add data, give val and test as separate data, or pass val=None."
        )
    spare = np.maximum.accumulate(np.clip(ends - wanted, 0, count - wanted[-1]))
    return spare + wanted


def _cut_line(sizes: Ids, shares: Sequence[float]) -> Parts:
    """Cut a line of units of these sizes. A unit goes to the part in which its middle lies."""
    middles = np.cumsum(sizes) - sizes / 2
    ends = np.searchsorted(middles, np.cumsum(shares) * sizes.sum(), side="right")
    counts = np.diff(_leave_none_empty(ends, shares, len(sizes)), prepend=0)
    return np.repeat(np.arange(len(shares), dtype=np.int16), counts)


def _interleave(strata: Ids, sizes: Ids, phases: NDArray[np.float64]) -> Ids:
    """Line up the units so that every stratum is spread evenly along the line, in its own order."""
    by_stratum = np.argsort(strata, kind="stable")
    _, first, counts = np.unique(strata[by_stratum], return_index=True, return_counts=True)
    size = sizes[by_stratum]
    before = np.cumsum(size) - size
    # A phase for each stratum keeps many small strata from all rounding the same way.
    place = before - np.repeat(before[first], counts) + phases[strata[by_stratum]] * size
    return by_stratum[np.argsort(place / np.repeat(np.add.reduceat(size, first), counts), kind="stable")]


def _spread_rare(parts: Parts, held: Labels, shares: Sequence[float], train: int) -> None:
    """Move single units, in place, to parts that lack one of their classes and from parts that can spare them."""
    if not len(held.classes):
        return
    counts = np.zeros((held.classes.max() + 1, len(shares)), np.int64)
    np.add.at(counts, (held.classes, parts[held.samples]), 1)
    sizes = np.bincount(parts, minlength=len(shares))
    by_class = np.argsort(held.classes, kind="stable")
    class_edges = np.append(0, np.cumsum(counts.sum(axis=1)))
    unit_edges = np.searchsorted(held.samples, np.arange(len(parts) + 1))
    for part in sorted(np.flatnonzero(shares), key=lambda part: (part != train, -part)):
        for lacking in np.flatnonzero((counts[:, part] == 0) & (counts.max(axis=1) > (part != train))):
            for unit in held.samples[by_class[class_edges[lacking] : class_edges[lacking + 1]]]:
                if counts[lacking, part]:
                    break
                classes, origin = held.classes[unit_edges[unit] : unit_edges[unit + 1]], parts[unit]
                if sizes[origin] > 1 and (part == train or counts[classes, origin].min() > 1):
                    parts[unit] = part
                    for moved, change in ((origin, -1), (part, 1)):
                        counts[classes, moved] += change
                        sizes[moved] += change
