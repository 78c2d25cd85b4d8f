"""How one column becomes features: what is fitted to its training rows, and how that is applied."""

import functools
import json
import statistics
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.tabular.columns import ColumnPart, Floats
from lightning_data_kit.tabular.settings import Scale

DAY = 86_400

_LARGEST = float(np.finfo(np.float32).max)
_QUANTILES = 256
_YEAR = 365.2425 * DAY


class Moments:
    """The count, mean and spread of numbers that come in parts, and a sample of them for quantiles."""

    def __init__(self) -> None:
        self.count, self.missing, self.mean, self.squares = 0, 0, 0.0, 0.0
        self.least, self.most = np.inf, -np.inf
        self._sampled: list[Floats] = []

    def add(self, values: Floats, sampled: NDArray[np.int64] | slice) -> None:
        """Take in numbers and NaN. The sample gets those at some places."""
        self._sampled.append(values[sampled])
        if missing := int(np.count_nonzero(absent := np.isnan(values))):
            values, self.missing = values[~absent], self.missing + missing
        if len(values):
            least, most = values.min(), values.max()
            self.least, self.most = min(self.least, least), max(self.most, most)
            values = values.clip(-_LARGEST, _LARGEST) if max(-least, most) > _LARGEST else values
            mean = values.mean()
            self.merge(len(values), mean, np.square(values - mean).sum())

    def merge(self, count: int, mean: float, squares: float = 0.0) -> None:
        """Take in so many numbers with this mean and sum of squared deviations."""
        total, shift = self.count + count, mean - self.mean
        if count:
            self.squares += squares + shift**2 * self.count * count / total
            self.count, self.mean = total, self.mean + shift * count / total

    @functools.cached_property
    def sample(self) -> Floats:
        """The sampled numbers."""
        values = np.concatenate(self._sampled)
        return (values[~np.isnan(values)] if self.missing else values).clip(-_LARGEST, _LARGEST)


@dataclass
class Scaling:
    """Imputes and scales a column of numbers: by a line, or through knots to a normal distribution."""

    fill: float = 0.0
    center: float = 0.0
    spread: float = 1.0
    knots: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @classmethod
    def fitted(cls, moments: Moments, scale: Scale, imputed: bool = True) -> Self:
        """Fit to a column as it is once its missing values hold the median or, if they are masked, to the others."""
        sample = moments.sample
        fill = float(np.median(sample) if len(sample) else moments.mean)
        if scale is None or moments.least >= moments.most:
            is_flag = not imputed and moments.missing > 0  # its one value becomes 1, since a masked value is 0
            return cls(fill, fill - is_flag if scale else 0.0)
        added = round(imputed * moments.missing * len(sample) / moments.count)
        moments.merge(imputed * moments.missing, fill)
        deviation = float(np.sqrt(moments.squares / moments.count)) or 1.0
        if scale == "standard" or not len(sample):
            return cls(fill, float(moments.mean), deviation)
        sample = np.append(sample, np.full(added, fill))
        if scale == "robust":
            return cls(fill, fill, float(np.ptp(np.quantile(sample, [0.25, 0.75]))) or deviation)
        sample.sort()
        knots = np.unique(sample[np.linspace(0, len(sample) - 1, _QUANTILES).round().astype(int)])
        ranks = (np.searchsorted(sample, knots) + np.searchsorted(sample, knots, side="right")) / (2 * len(sample))
        return cls(fill, knots=knots.tolist(), scores=list(map(statistics.NormalDist().inv_cdf, ranks.tolist())))

    def filled(self, values: Floats) -> Floats:
        """Return the numbers with the missing ones imputed."""
        return np.where(absent, self.fill, values) if (absent := np.isnan(values)).any() else values

    def apply(self, values: Floats) -> Floats:
        """Return the numbers filled and scaled, and within the range of float32."""
        values = self.filled(values)
        if self.knots:
            return np.interp(values, self.knots, self.scores)
        with np.errstate(over="ignore"):
            scaled = values - self.center
            scaled /= self.spread
        return scaled.clip(-_LARGEST, _LARGEST, out=scaled)


@dataclass
class NumberColumn:
    """A numeric, boolean, date or time column. Dates are years and times are hours, with their cycles beside them."""

    name: str
    kind: str
    scaling: Scaling
    gaps: bool  # whether it has a missing indicator; saved encoders hold this name
    cycles: list[str] = field(default_factory=list)
    date_format: DateFormat = field(default_factory=DateFormat)

    @property
    def suffixes(self) -> list[str]:
        """What each feature's name adds to the column's. The first is the value itself."""
        waves = [f":{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return ["", *[":missing"] * self.gaps, *waves]

    def encode(self, part: ColumnPart) -> list[NDArray]:
        """Return the features, an array for each suffix."""
        return self.features(raw_values(part, self.kind, self.date_format))

    def features(self, raw: Floats) -> list[NDArray]:
        """Do what `encode` does, given the `raw_values`."""
        features: list[NDArray] = [self.scaling.apply(years(raw) if self.kind == "date" else raw)]
        if not (self.gaps or self.cycles):
            return features
        absent = np.isnan(raw)
        if self.gaps:
            features.append(absent)
        for cycle in self.cycles:
            phase = raw / 24 if self.kind == "time" else _phase(np.where(absent, 0, raw), cycle)
            angle = (2 * np.pi * phase).astype(np.float32)
            features += [np.where(absent, np.float32(0), wave(angle)) for wave in (np.sin, np.cos)]
        return features


@dataclass
class CategoryColumn:
    """A column of categories. Value ``i`` has code ``i + 1``, and code 0 is for unseen and rare values.

    A value that is not listed takes the code of one in another letter case, unless the list tells any two values apart
    by case alone. So does the number 7, but not the text, that of ``007``: pandas drops the zeros as it reads.

    Attributes:
        unordered: The values are lists, which match whatever the order of their items.
    """

    name: str
    values: list[str]
    unordered: bool = False

    def encode(self, part: ColumnPart) -> NDArray:
        """Return each row's code."""
        words, rows = part.words(as_written=True)
        words = sorted_lists(words) if self.unordered else words
        return self.codes(words, part.column.name in part.column.store.typed).take(rows)

    def codes(self, words: pa.Array, were_numbers: bool = False) -> NDArray:
        """Return the code of each word."""
        places = pc.index_in(words, self._values)
        if places.null_count and self.ignores_case:
            places = pc.coalesce(places, pc.index_in(pc.utf8_lower(words), self.lower))
        if places.null_count and were_numbers and _distinct(self._unpadded):
            places = pc.coalesce(places, pc.index_in(words, self._unpadded))
        return np.asarray(places.fill_null(-1)) + 1

    @functools.cached_property
    def ignores_case(self) -> bool:
        """Whether no two values differ in letter case alone."""
        return _distinct(self.lower)

    @functools.cached_property
    def lower(self) -> pa.Array:
        """The values in lower case."""
        return pc.utf8_lower(self._values)

    @functools.cached_property
    def _unpadded(self) -> pa.Array:
        return pc.replace_substring_regex(self._values, r"^0+(\d+)$", r"\1")

    @functools.cached_property
    def _values(self) -> pa.Array:
        values = pa.array(self.values, pa.string())
        return sorted_lists(values) if self.unordered else values


def raw_values(part: ColumnPart, kind: str, fitted: DateFormat | None = None) -> Floats:
    """Return a `NumberColumn`'s cells: dates as seconds since 1970, times as hours, and numbers as they are."""
    return part.seconds(fitted) if kind == "date" else part.hours() if kind == "time" else part.numbers()


def sorted_lists(words: pa.Array) -> pa.Array:
    """Spell lists alike whatever their order, be they JSON or as Python prints them. Other text stays as it is."""

    def spelled(word: str) -> str:
        if not (word.startswith("[") and word.endswith("]")):
            return word
        try:
            items = json.loads(word)
        except (ValueError, RecursionError):
            items = [item.strip(" '\"") for item in word[1:-1].split(",")]
        return json.dumps(sorted(map(str, items)), ensure_ascii=False)

    return pa.array(map(spelled, words.to_pylist()), pa.string())


def _distinct(values: pa.Array) -> bool:
    return len(values.unique()) == len(values)


def years(seconds: Floats) -> Floats:
    """Turn seconds since 1970 into years, like 2011.5."""
    return 1970 + seconds / _YEAR


def seconds(years: Floats) -> Floats:
    """Undo `years`."""
    return (years - 1970) * _YEAR


def _phase(seconds: Floats, cycle: str) -> Floats:
    """Return how far through its year, month, week or day each moment is, from 0 to 1."""
    days = np.floor(seconds / DAY)
    if cycle == "day":
        return seconds / DAY - days
    if cycle == "week":
        return (days + 3) % 7 / 7  # from Monday
    day = days.astype(np.int64).astype("datetime64[D]")
    start = day.astype("datetime64[Y]" if cycle == "year" else "datetime64[M]")
    first, after = start.astype(day.dtype), (start + 1).astype(day.dtype)
    return (day - first) / (after - first)
