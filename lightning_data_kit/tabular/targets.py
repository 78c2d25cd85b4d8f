"""Target and weight columns: which task they are for, their classes, and their values."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.columns import Column, ColumnPart, Floats, canonical
from lightning_data_kit.tabular.kinds import kind_of
from lightning_data_kit.tabular.settings import Settings, Task
from lightning_data_kit.tabular.source import TableSource

_FEW_VALUES = 20
_MOST_NUMBERED_CLASSES = 1000
_ROWS_IN_A_CLASS = 5
_MOST_CLASSES = 1 << 20
_GAP_LABELS = {*cells.GAP_WORDS, "?"} - {"none"}
_GAP_ADVICE = "Remove the rows that have none, or give them as predict=."
_WORD_ADVICE = (
    "Fix these cells or, if the target holds classes, pass task='classification' or list them in classes=[...]."
)


@dataclass
class ClassTarget:
    """A column of labels. ``classes`` are numbers or booleans if all labels are, and otherwise text."""

    name: str
    classes: list[Any]
    label_map: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name} ({len(self.classes):,} classes: {some_of(self.classes, 6)})"

    def encode(self, part: ColumnPart) -> NDArray[np.int32]:
        """Return each row's class number."""
        labels, rows = _labels(part, self.label_map, isinstance(self.classes[0], str))
        codes = np.asarray(pc.index_in(labels, self._words).fill_null(-1)).take(rows)
        if (codes < 0).any():
            advice = "Map other spellings with label_map={...}, or list all classes with classes=[...]."
            part.refuse(codes < 0, f"one of the classes {some_of(list(map(repr, self.classes)))}", advice)
        return codes

    def decode(self, values: NDArray, padded: bool) -> NDArray:
        """Return the labels of class numbers, or of rows of scores, which may be ``padded`` beyond the classes."""
        count = len(self.classes)
        if values.ndim == 2:
            if values.shape[1] < count or (values.shape[1] > count and not padded):
                raise DataError(f"decode got {values.shape[1]} scores a row for the {count} classes of {self.name!r}.")
            values = values[:, :count].argmax(axis=1)
        if values.size and (values.min() < 0 or values.max() >= count or (values % 1).any()):
            raise DataError(
                f"decode takes class numbers from 0 to {count - 1}, or a score for each class. "
                "Turn a single score or probability into a class first."
            )
        return np.array(self.classes)[values.astype(np.int64)]

    @functools.cached_property
    def _words(self) -> pa.Array:
        return pa.array(_as_words(self.classes), pa.string())


@dataclass
class ValueTarget:
    """A column of numbers to regress on, less ``center`` and over ``spread``."""

    name: str
    center: float
    spread: float

    def __str__(self) -> str:
        return f"{self.name} (regression)"

    def encode(self, part: ColumnPart) -> Floats:
        """Return what the model is to predict for each row."""
        return (filled_numbers(part) - self.center) / self.spread

    def decode(self, values: NDArray, padded: bool) -> NDArray:
        """Return values in the file's units."""
        return values.astype(np.float64) * self.spread + self.center


def filled_numbers(part: ColumnPart) -> Floats:
    """Return cells that must all be numbers."""
    values = part.numbers(_WORD_ADVICE)
    part.refuse(~(np.abs(values) <= np.finfo(np.float32).max), "a finite number in every row", _GAP_ADVICE)
    return values


def weights(part: ColumnPart) -> Floats:
    """Return cells as sample weights."""
    values = part.numbers("Fix these cells, or name another column with weight=.")
    part.refuse(~(values >= 0), "a weight from 0 up in every row")
    return values


def some_of(items: Sequence[Any], most: int = 30) -> str:
    """List the first items on one line."""
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)


def first_target(settings: Settings, source: TableSource) -> NDArray | None:
    """Return each row's class, or its value as a float, so that it counts by decile."""
    if not settings.targets:
        return None
    column = source.column(settings.targets[0])
    if task_of(source, settings) == "regression":
        return np.concatenate([part.numbers(_WORD_ADVICE) for part in column])
    return np.concatenate(list(map(class_target(column, settings).encode, column)))


def task_of(source: TableSource, settings: Settings) -> Task:
    """Return the task that is given, or else the one that all targets are for."""
    if settings.task or settings.classes is not None:
        return settings.task or "classification"
    tasks = {column.name: _inferred_task(column, len(source)) for column in map(source.column, settings.targets)}
    if len(set(tasks.values())) > 1:
        raise DataError(f"The targets are for different tasks: {tasks}. Pass task= to treat them alike.")
    return next(iter(tasks.values()), "classification")


def _inferred_task(column: Column, rows: int) -> Task:
    """Infer the task, or ask for it where whole numbers could be classes as well as amounts."""
    kind = kind_of(column)
    if found := {"date": "dates", "nested": "lists"}.get(kind):
        advice = " If each is a class, pass task='classification'." * (kind == "date")
        raise DataError(f"The target {column.name!r} must hold labels or numbers, not {found}.{advice}")
    if kind != "numeric":
        return "classification"
    distinct = np.empty(0)
    for part in column:
        distinct = np.union1d(distinct, filled_numbers(part))
        if len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any():
            return "regression"
    if len(distinct) <= 2:
        return "classification"
    numbered = distinct[0] in (0, 1) and np.ptp(distinct) + 1 == len(distinct)
    if len(distinct) <= min(_FEW_VALUES, rows * 0.8) or (numbered and rows >= _ROWS_IN_A_CLASS * len(distinct)):
        raise DataError(
            f"The target {column.name!r} holds {len(distinct)} whole numbers from {distinct[0]:g} to {distinct[-1]:g}, "
            "which could be classes or amounts. Pass task='classification' or task='regression'."
        )
    return "regression"


def class_target(column: Column, settings: Settings) -> ClassTarget:
    """Take the given classes, or else find those of all rows, so that they are the same for every split and fold."""
    label_map = dict(zip(_as_words(settings.label_map), _as_words(settings.label_map.values()), strict=True))
    if settings.classes is None:
        return ClassTarget(column.name, sorted(_typed(_found_labels(column, label_map))), label_map)
    labels = _as_words(settings.classes)
    if not labels or len(set(labels)) < len(labels):
        raise DataError(f"classes={settings.classes!r} must list each class once.")
    return ClassTarget(column.name, _typed(labels), label_map)


def _found_labels(column: Column, label_map: Mapping[str, str]) -> list[str]:
    as_text = kind_of(column, labels=True) not in ("numeric", "empty")
    found: set[str] = set()
    for part in column:
        labels, rows = _labels(part, label_map, as_text)
        found.update(labels.filter(np.bincount(rows, minlength=len(labels)) > 0).to_pylist())
        if len(found) > _MOST_CLASSES:
            raise DataError(f"The target {column.name!r} has over {_MOST_CLASSES:,} labels. Is it task='regression'?")
    if doubtful := _doubtful(found, as_text):
        advice = f"{_GAP_ADVICE} If that is a class, list the classes with classes=[...]."
        for part in column:
            labels, rows = _labels(part, label_map, as_text)
            wrong = np.asarray(pc.is_in(labels, pa.array(doubtful))).take(rows)
            part.refuse(wrong, "a label like the others in every row", advice)
    _refuse_two_spellings(column.name, found)
    return list(found)


def _labels(part: ColumnPart, label_map: Mapping[str, str], as_text: bool) -> tuple[pa.Array, NDArray[np.integer]]:
    """Return the distinct labels of a part, and each row's number in them."""
    labels, rows = part.words(as_written=as_text)
    if label_map:
        labels = pa.array([label_map.get(label, label) for label in labels.to_pylist()], pa.string())
    filled = cells.as_text(labels) if as_text else cells.without_gap_words(cells.as_text(labels))
    part.refuse(np.asarray(filled.is_null()).take(rows), "a label in every row", _GAP_ADVICE)
    return labels, rows


def _doubtful(labels: set[str], as_text: bool) -> list[str]:
    """Return a stray word among numbers, or what programs write for a gap. Among codes like DE and US, NA is none."""
    text = pa.array([] if as_text else labels, pa.string())
    words: list[str] = text.filter(~(cells.matching(text, r"\d") | cells.looks_numeric(text))).to_pylist()
    if 0 < len(words) < len(labels):
        return words
    among_codes = sum(len(label) == 2 and label.isupper() for label in labels) >= min(len(labels), 3)
    return [label for label in labels if label.casefold() in _GAP_LABELS and not (label == "NA" and among_codes)]


def _refuse_two_spellings(name: str, labels: set[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if len(label) > 1 and (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise DataError(
                f"The target {name!r} has both {other!r} and {label!r}. If they are one class, pass "
                f"label_map={{{label!r}: {other!r}}}. If not, list the classes with classes=[...]."
            )


def _as_words(values: Iterable[Any]) -> list[str]:
    """Write Python values as the words of a column are written."""
    return list(canonical(pa.array(map(cells.trimmed_text, values), pa.string())).to_pylist())


def _typed(labels: list[str]) -> list[Any]:
    """Return labels as booleans or numbers if they all are, and are spelled as such."""
    if set(labels) <= {"True", "False"}:
        return [label == "True" for label in labels]
    if not all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels):
        return labels
    numbers = [float(label) if "." in label else int(label) for label in labels]
    return numbers if _as_words(numbers) == labels else labels
