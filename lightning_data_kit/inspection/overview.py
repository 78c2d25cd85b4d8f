"""Fill the overview's figures from samples, counts and numbers, within a fixed size."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.engine.parts.layout import layout_of
from lightning_data_kit.errors import some_of
from lightning_data_kit.inspection.figures import Bars, Figure, Gallery, Histogram, Section
from lightning_data_kit.inspection.findings import Chart, Place
from lightning_data_kit.order.orders import Ids, shuffled

T = TypeVar("T")

MOST_MEASURED = 20_000
"""The samples of a split that distributions are drawn from."""
MOST_EXAMPLES, MOST_GALLERIES = 8, 100
CANDIDATES = 3 * MOST_EXAMPLES
"""The samples of a class in a split that its examples are picked from."""
FEW_VALUES = 8

_TYPICAL = 0.6
_EXAMPLES = ((3, MOST_EXAMPLES), (14, 4), (MOST_GALLERIES, 2))  # for up to so many classes, so many of each
_MANY_CLASSES, _MOST_MEASURES = 24, 24
_BINS, _TAIL, _STRETCH = 24, 0.005, 1.5
_CHARACTERS = 280


class Reservoir(Generic[T]):
    """Keeps an even sample of all that it is given."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self.kept: list[T] = []
        self._size, self._rng, self._seen = size, rng, 0

    def add(self, item: T) -> None:
        """Keep an item, perhaps in place of another."""
        self._seen += 1
        if len(self.kept) < self._size:
            self.kept.append(item)
        elif (place := int(self._rng.random() * self._seen)) < self._size:
            self.kept[place] = item


class Glimpse:
    """What the overview keeps of a split: notes on some samples, and a few ids of each class (``None`` for any)."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self.notes = Reservoir[Mapping[str, Any]](MOST_MEASURED, self._rng)
        self.examples: dict[Any, Reservoir[int]] = {}

    @classmethod
    def of(cls, ids: Ids, labels: NDArray | None = None) -> Self:
        """Pick examples among some ids, given the class of each."""
        glimpse, order = cls(), shuffled(np.arange(len(ids)), 0).take(np.arange(len(ids)))
        own = pd.Series(np.zeros(len(ids)) if labels is None else labels[order], order)
        for place, label in own.groupby(own).head(MOST_EXAMPLES).items():
            glimpse.add(int(ids[place]), [] if labels is None else [label])
        return glimpse

    def add(self, index: int, classes: Iterable[Any], notes: Mapping[str, Any] | None = None) -> None:
        """Take in a sample."""
        if notes:
            self.notes.add(notes)
        for label in (None, *classes):
            if label not in self.examples and len(self.examples) < MOST_MEASURED:
                self.examples[label] = Reservoir(CANDIDATES, self._rng)
            if label in self.examples:
                self.examples[label].add(index)


def sampled(ids: Ids, count: int = MOST_MEASURED) -> Ids:
    """Return, in order, an even sample of some ids."""
    return ids if len(ids) <= count else np.sort(shuffled(ids, 0).take(np.arange(count)))


def sampling_note(sizes: Iterable[int], noun: str) -> str:
    """Say that distributions are of a sample, if a split is that large."""
    return f"From a random {MOST_MEASURED:,} {noun}s of each larger split." * (max(sizes) > MOST_MEASURED)


def by_name(glimpses: Mapping[str, Glimpse]) -> dict[str, dict[str, list[Any]]]:
    """Return the notes by their name, and then by split."""
    values: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {split: [] for split in glimpses})
    for split, glimpse in glimpses.items():
        for notes in glimpse.notes.kept:
            for name, value in notes.items():
                values[name][split].append(value)
    return dict(values)


def shortened(text: str) -> str:
    """Cut a text to the length of an example."""
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"


def galleries(
    names: Mapping[Any, Any],
    glimpses: Mapping[str, Glimpse],
    typicality: Mapping[str, pd.Series],
    example: Callable[[str, int, Any], Place],
    most: int,
) -> Section:
    """Show up to ``most`` typical samples of each class, given their names from the commonest on, or of any."""

    def gallery(label: Any, title: str, count: int) -> Gallery:
        candidates: list[tuple[float, str, int]] = []
        for split, glimpse in glimpses.items():
            if label in glimpse.examples:
                ids = np.random.default_rng(0).permutation(glimpse.examples[label].kept)
                candidates += zip(typicality[split].loc[ids].tolist(), itertools.repeat(split), ids.tolist())
        picked = [it for it in candidates if it[0] >= _TYPICAL] or sorted(candidates, reverse=True)
        return Gallery(title, [example(split, index, label) for _, split, index in picked[:count]])

    if not (labels := [label for label in names if any(label in it.examples for it in glimpses.values())]):
        anything = gallery(None, "", MOST_EXAMPLES)
        return Section("Examples", [anything] if anything.samples else [])
    section = Section("Examples")
    if len(labels) > MOST_GALLERIES:
        half = MOST_GALLERIES // 2
        section.note = f"The {half} most common and the {half} rarest of {len(labels):,} classes."
        labels = labels[:half] + labels[-half:]
    each = min(most, next(count for classes, count in _EXAMPLES if len(labels) <= classes))
    section.figures += (
        gallery(label, "Class " * str(names[label]).isdigit() + str(names[label]), each) for label in labels
    )
    return section


def measured(glimpses: Mapping[str, Glimpse]) -> list[Figure]:
    """Show each note on the samples: numbers as a distribution, and the commonest of words."""
    figures: list[Figure] = []
    for name, values in itertools.islice(by_name(glimpses).items(), _MOST_MEASURES):
        if any(isinstance(value, str) for own in values.values() for value in own):
            figures.append(commonest(name, {split: Counter(map(str, own)) for split, own in values.items()}))
        else:
            figures.append(distribution(name, values))
    return figures


def class_balance(chart: Chart) -> Section:
    """Show the classes from the commonest to the rarest."""
    counts = np.array(list(chart.counts.values()), np.int64)
    totals = counts.sum(axis=0)
    order = np.argsort(-totals, kind="stable")

    def bars(title: str, rows: NDArray) -> Bars:
        own = dict(zip(chart.counts, counts[:, rows].tolist(), strict=True))
        sums = dict(zip(chart.counts, counts.sum(axis=1).tolist(), strict=True))
        return Bars(title, [chart.labels[row] for row in rows], own, totals=sums)

    section = Section("Class balance", [bars(chart.title, order)])
    if len(used := totals[totals > 0]) > 1:
        ratio = number(used.max() / used.min())
        section.note = f"{len(used):,} classes occur. The most common is {ratio} times as frequent as the rarest. "
    if len(used) < len(totals):
        section.note += f"Classes without a sample: {some_of([chart.labels[row] for row in order[len(used) :]], 5)}."
    if len(used) > _MANY_CLASSES:
        section.figures.append(bars("The rarest classes", order[: len(used)][::-1][: _MANY_CLASSES // 2]))
    return section


def parts(splits: Mapping[str, tuple[Any, Ids]]) -> Section:
    """Count each part's samples, given each split's source and ids."""
    tallies = {split: Counter[str]() for split in splits}
    for split, (source, ids) in splits.items():
        if layout := layout_of(source):
            for piece, count in zip(layout.pieces, np.diff(np.searchsorted(ids, layout.edges)).tolist(), strict=True):
                tallies[split][piece.name] += count
    return Section("Parts", [commonest("Samples by part", tallies, 100)] if any(tallies.values()) else [])


def commonest(title: str, tallies: Mapping[str, Counter[str]], most: int = FEW_VALUES) -> Bars:
    """Show the commonest values, and the others as one."""
    total = sum(tallies.values(), Counter())
    labels = [label for label, _ in total.most_common(most if len(total) <= most else most - 1)]
    counts = {split: [tally[label] for label in labels] for split, tally in tallies.items()}
    if len(total) > len(labels):
        counts = {split: [*own, tallies[split].total() - sum(own)] for split, own in counts.items()}
        labels.append(f"({len(total) - len(labels):,} others)")
    return Bars(title, labels, counts)


def number(value: float) -> str:
    """Write a number briefly."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"


def distribution(
    title: str, values: Mapping[str, Sequence[float] | NDArray], spell: Callable[[float], str] = number
) -> Bars | Histogram:
    """Show numbers by split: a bar for each if there are few, and else a histogram. NaN is a missing value."""
    arrays = {split: np.asarray(own, float) for split, own in values.items()}
    known = {split: own[np.isfinite(own)].clip(-1e300, 1e300) for split, own in arrays.items()}
    gaps = [
        f"{share(1 - len(known[split]) / len(own))} of {split}"
        for split, own in arrays.items()
        if len(known[split]) < len(own)
    ]
    missing = f"Missing in {', '.join(gaps)}." if gaps else ""
    pooled = np.sort(np.concatenate(list(known.values())))
    distinct = pooled[np.diff(pooled, prepend=-np.inf) > 0]
    if len(distinct) <= FEW_VALUES:
        counts = {split: [int((own == it).sum()) for it in distinct] for split, own in known.items()}
        return Bars(title, _spelled(distinct, spell), counts, missing)
    edges = _edges(pooled, _BINS if len(pooled) > _BINS**2 else _BINS // 2)
    counts = {
        split: np.bincount(edges[1:-1].searchsorted(own, "right"), minlength=len(edges) - 1).tolist()
        for split, own in known.items()
    }
    digits = int(np.clip(3 - np.log10(np.ptp(edges)), 0, 300))
    ticks = _spelled(np.linspace(edges[0], edges[-1], 3).round(digits), spell)
    least, most = _spelled(pooled[[0, -1]], spell)
    ticks[0], ticks[-1] = "≤ " * bool(pooled[0] < edges[0]) + ticks[0], "≥ " * bool(pooled[-1] > edges[-1]) + ticks[-1]
    return Histogram(title, ticks, counts, f"{least} to {most}, median {spell(pooled[len(pooled) // 2])}. {missing}")


def share(fraction: float) -> str:
    """Write a share, so that none and all mean just that."""
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.1 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def _spelled(values: NDArray, spell: Callable[[float], str]) -> list[str]:
    """Write different numbers differently."""
    words = list(map(spell, values.tolist()))
    return [f"{it:.12g}" for it in values] if spell is number and len(set(words)) < len(words) else words


def _edges(ordered: NDArray, bins: int) -> NDArray:
    """Return even bins, which no outlier stretches, and which hold equally many integers."""
    tail = int(_TAIL * len(ordered))
    low, high = ordered[[tail, -1 - tail]]
    if low == high or ordered[-1] - ordered[0] < _STRETCH * (high - low):
        low, high = ordered[[0, -1]]
    if max(-low, high) < 2**52 and (ordered == ordered.round()).all():
        step = np.ceil((high - low + 1) / bins)
        return low + step * np.arange(2 * np.ceil((high - low + 1) / step / 2) + 1)
    return np.linspace(low, high, bins + 1)
