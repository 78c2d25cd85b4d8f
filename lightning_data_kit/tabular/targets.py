"""Target and weight columns: which task they are for, their classes, and their values."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.features import Reader
from lightning_data_kit.tabular.kinds import kind_of
from lightning_data_kit.tabular.source import Floats, TableSource, canonical

Task = Literal["classification", "regression"]

_FEW_VALUES = 20
_MOST_NUMBERED_CLASSES = 1000
_ROWS_IN_A_CLASS = 5
_MOST_CLASSES = 1 << 20
_GAP_LABELS = {*cells.GAP_WORDS, "?"} - {"none"}
_GAPS = "Remove the rows that have none, or give them as predict=."


@dataclass
class Target(ABC):
    """A column to predict."""

    name: str

    @abstractmethod
    def values(self, source: TableSource, part: int, name: str) -> NDArray:
        """Return what the model is to predict for each row of a part, given the column's name in that source."""

    def reader(self, source: TableSource) -> Reader:
        """Return what makes this target for a source."""
        try:
            name = source.find(self.name)
        except DataError as error:
            raise DataError(f"{error} Data without a target goes in predict=.") from None
        return lambda part: [self.values(source, part, name)]


@dataclass
class ClassTarget(Target):
    """A column of labels. ``classes`` are numbers or booleans if all labels are, and otherwise text."""

    classes: list[Any]
    label_map: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name} ({len(self.classes):,} classes: {some_of(self.classes, 6)})"

    def values(self, source: TableSource, part: int, name: str) -> NDArray[np.int32]:
        labels, rows = _labels(source, part, name, self.label_map, isinstance(self.classes[0], str))
        codes = np.asarray(pc.index_in(labels, self._labels).fill_null(-1)).take(rows)
        if (codes < 0).any():
            known = some_of(list(map(repr, self.classes)))
            advice = "Map other spellings with label_map={...}, or list all classes with classes=[...]."
            raise source.error(part, name, codes < 0, f"one of the classes {known}", advice)
        return codes

    def decode(self, codes: NDArray) -> NDArray:
        """Return the labels of class numbers."""
        if codes.size and (codes.min() < 0 or codes.max() >= len(self.classes) or (codes % 1).any()):
            raise DataError(
                f"decode takes class numbers from 0 to {len(self.classes) - 1}, or a score for each class. "
                "Turn a single score or probability into a class first."
            )
        return np.array(self.classes)[codes.astype(np.int64)]

    @functools.cached_property
    def _labels(self) -> pa.Array:
        return spelled(self.classes)


@dataclass
class ValueTarget(Target):
    """A column of numbers to regress on, less ``center`` and over ``spread``."""

    center: float
    spread: float

    def __str__(self) -> str:
        return f"{self.name} (regression)"

    def values(self, source: TableSource, part: int, name: str) -> Floats:
        return (filled_numbers(source, part, name) - self.center) / self.spread

    def decode(self, values: NDArray) -> NDArray:
        """Return values in the file's units."""
        return values.astype(np.float64) * self.spread + self.center


def filled_numbers(source: TableSource, part: int, name: str) -> Floats:
    """Return a column that must have a number in every row."""
    values = source.numbers(part, name)
    if not (held := np.abs(values) <= np.finfo(np.float32).max).all():
        raise source.error(part, name, ~held, "a finite number in every row", _GAPS)
    return values


def weight_reader(source: TableSource, column: str) -> Reader:
    """Return what makes the sample weights for a source."""
    name = source.find(column)

    def weights(part: int) -> Iterator[Floats]:
        values = source.numbers(part, name)
        if not (held := values >= 0).all():
            raise source.error(part, name, ~held, "a weight from 0 up in every row", "")
        yield values

    return weights


def some_of(items: Sequence[Any], most: int = 30) -> str:
    """List the first items on one line."""
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)


def task_of(source: TableSource, name: str) -> Task:
    """Infer the task, or ask for it where whole numbers could be classes as well as amounts."""
    kind = kind_of(source, name)
    if kind in ("date", "nested"):
        raise DataError(
            f"The target {name!r} must hold labels or numbers, not {'dates' if kind == 'date' else 'lists'}."
        )
    if kind != "numeric":
        return "classification"
    distinct = np.empty(0)
    for part in source.parts:
        distinct = np.union1d(distinct, filled_numbers(source, part, name))
        if len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any():
            return "regression"
    if len(distinct) <= 2:
        return "classification"
    numbered = distinct[0] in (0, 1) and np.ptp(distinct) + 1 == len(distinct)
    few = len(distinct) <= min(_FEW_VALUES, len(source) * 0.8)
    if few or (numbered and len(source) >= _ROWS_IN_A_CLASS * len(distinct)):
        raise DataError(
            f"The target {name!r} holds {len(distinct)} whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which "
            "could be classes or amounts. Pass task='classification' or task='regression'."
        )
    return "regression"


def class_target(
    source: TableSource, name: str, given: Sequence[Any] | None, label_map: Mapping[Any, Any]
) -> ClassTarget:
    """Find the classes of all rows of a table, in order, so that they are the same for every split and fold."""
    renamed = dict(zip(spelled(label_map).to_pylist(), spelled(label_map.values()).to_pylist(), strict=True))
    if given is not None:
        labels = spelled(given).to_pylist()
        if not labels or len(set(labels)) < len(labels):
            raise DataError(f"classes={list(given)!r} must list each class once.")
        return ClassTarget(name, _typed(labels) or labels, renamed)
    as_text = kind_of(source, name) not in ("numeric", "empty")
    found: set[str] = set()
    for part in source.parts:
        labels, rows = _labels(source, part, name, renamed, as_text)
        found.update(labels.filter(np.bincount(rows, minlength=len(labels)) > 0).to_pylist())
        if len(found) > _MOST_CLASSES:
            raise DataError(f"The target {name!r} has over {_MOST_CLASSES:,} labels. Is it task='regression'?")
    if doubtful := _doubtful(found, as_text):
        for part in source.parts:
            labels, rows = _labels(source, part, name, renamed, as_text)
            if (wrong := np.asarray(pc.is_in(labels, pa.array(doubtful))).take(rows)).any():
                advice = f"{_GAPS} If that is a class, list the classes with classes=[...]."
                raise source.error(part, name, wrong, "a label like the others in every row", advice)
    spellings: dict[str, str] = {}
    for label in sorted(found):
        if len(label) > 1 and (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise DataError(
                f"The target {name!r} has both {other!r} and {label!r}. If they are one class, pass "
                f"label_map={{{label!r}: {other!r}}}. If not, list the classes with classes=[...]."
            )
    return ClassTarget(name, sorted(_typed(list(found)) or found), renamed)


def _doubtful(labels: set[str], as_text: bool) -> list[str]:
    """Return a stray word among numbers, or what programs write for a gap. Among codes like DE and US, NA is none."""
    words = [] if as_text else [label for label in labels if not re.search(r"\d", label)]
    if 0 < len(words) < len(labels):
        return words
    among_codes = sum(len(label) == 2 and label.isupper() for label in labels) >= min(len(labels), 3)
    return [label for label in labels if label.casefold() in _GAP_LABELS and not (label == "NA" and among_codes)]


def spelled(values: Any) -> pa.Array:
    """Write Python values as the words of a column are written."""
    return canonical(pa.array([(cells.cell_text(value) or "").strip() for value in values], pa.string()))


def _labels(
    source: TableSource, part: int, name: str, label_map: dict[str, str], as_text: bool
) -> tuple[pa.Array, NDArray[np.integer]]:
    """Return the distinct labels of a part, and each row's number in them."""
    labels, rows = source.words(part, name, spelled=as_text)
    if label_map:
        labels = pa.array([label_map.get(label, label) for label in labels.to_pylist()], pa.string())
    gaps = np.asarray(cells.without(cells.as_text(labels), (), gap_words=not as_text).is_null()).take(rows)
    if gaps.any():
        raise source.error(part, name, gaps, "a label in every row", _GAPS)
    return labels, rows


def _typed(labels: list[str]) -> list[Any] | None:
    """Return labels as booleans or numbers, if they all are and are spelled as such."""
    if set(labels) <= {"True", "False"}:
        return [label == "True" for label in labels]
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels):
        return None
    numbers = [float(label) if "." in label else int(label) for label in labels]
    return numbers if spelled(numbers).to_pylist() == labels else None
