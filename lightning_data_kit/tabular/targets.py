"""Target and weight columns: which task they are for, their classes, and their values."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.labels.classes import ClassNumbers, as_values, found_classes, given_classes, unknown_advice
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.labels.spelling import missing_markers
from lightning_data_kit.labels.tasks import Task, task_of_numbers
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.columns import Column, ColumnPart, Floats
from lightning_data_kit.tabular.kinds import kind_of
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.source import TableSource

_MOST_CLASSES = 1 << 20
_MISSING_ADVICE = "Remove the rows that have none, or give them as predict=."
_WORD_ADVICE = (
    "Fix these cells or, if the target holds classes, pass task='classification' or list them in classes=[...]."
)


@dataclass
class ClassTarget:
    """A column of labels. ``classes`` are numbers or booleans if all labels are, and otherwise text."""

    name: str
    classes: list[Any]
    label_map: dict[str, str | None]

    def __post_init__(self) -> None:
        self.label_map = {label: name or None for label, name in self.label_map.items()}  # once saved as ""

    def __str__(self) -> str:
        return f"{self.name} ({len(self.classes):,} classes: {some_of(self.classes, 6)})"

    def encode(self, part: ColumnPart) -> NDArray[np.int32]:
        """Return each row's class number, or -1 where ``label_map`` drops it."""
        labels, rows = _labels(part, LabelMap(self.label_map), self._as_written)
        codes = self._numbers(labels).astype(np.int32)
        if unknown := {labels[at] for at in np.flatnonzero(codes < 0)} - {None}:
            part.refuse(_among(labels, [""])[rows], "a label in every row", _MISSING_ADVICE)
            wrong = _among(labels, unknown)[rows]
            advice = unknown_advice(labels[at] for at in np.unique(rows[wrong]))
            part.refuse(wrong, f"one of the classes {some_of(list(map(repr, self.classes)))}", advice)
        return codes.take(rows)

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
    def _numbers(self) -> ClassNumbers:
        return ClassNumbers(self.classes)

    @functools.cached_property
    def _as_written(self) -> bool:
        """Whether 1.10 may be another class than 1.1. Numbers that are all mapped to words go by their value."""
        is_text = isinstance(self.classes[0], str)
        return is_text and (not self.label_map or bool(cells.looks_numeric(pa.array(self.classes)).any()))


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
    part.refuse(~(np.abs(values) <= np.finfo(np.float32).max), "a finite number in every row", _MISSING_ADVICE)
    return values


def weights(part: ColumnPart) -> Floats:
    """Return cells as sample weights."""
    values = part.numbers("Fix these cells, or name another column with weight=.")
    part.refuse(~(values >= 0), "a weight from 0 up in every row")
    return values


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
    columns = map(source.column, settings.targets)
    tasks = {column.name: _inferred_task(column, len(source), bool(settings.label_map)) for column in columns}
    if len(set(tasks.values())) > 1:
        raise DataError(f"The targets are for different tasks: {tasks}. Pass task= to treat them alike.")
    return next(iter(tasks.values()), "classification")


def _inferred_task(column: Column, rows: int, is_mapped: bool) -> Task:
    kind = kind_of(column)
    if found := {"date": "dates", "nested": "lists"}.get(kind):
        advice = " If each is a class, pass task='classification'." * (kind == "date")
        raise DataError(f"The target {column.name!r} must hold labels or numbers, not {found}.{advice}")
    if kind != "numeric":
        return "classification"
    parts = (part.try_numbers()[0] if is_mapped else filled_numbers(part) for part in column)
    return task_of_numbers(column.name, parts, rows, is_mapped)


def class_target(column: Column, settings: Settings) -> ClassTarget:
    """Take the given classes, or else find those of all rows, so that they are the same for every split and fold."""
    label_map = LabelMap(settings.label_map)
    names = _found_classes(column, label_map) if settings.classes is None else given_classes(settings.classes)
    return ClassTarget(column.name, as_values(names), label_map.entries)


def label_counts(column: Column) -> Counter[str]:
    """Count the rows of each label, before any ``label_map``."""
    found: Counter[str] = Counter()
    as_written = _holds_text(column)
    for part in column:
        labels, rows = part.words(as_written=as_written)
        for label, count in zip(labels.to_pylist(), np.bincount(rows).tolist(), strict=False):
            found[label] = found.get(label, 0) + count
        if len(found) > _MOST_CLASSES:
            raise DataError(f"The target {column.name!r} has over {_MOST_CLASSES:,} labels. Is it task='regression'?")
    return +found


def dropped_rows(source: TableSource, settings: Settings) -> NDArray[np.bool_]:
    """Tell for each row whether ``label_map`` drops any of its labels."""
    dropped, label_map = np.zeros(len(source), bool), LabelMap(settings.label_map)
    for column in map(source.column, settings.targets):
        as_written = _holds_text(column)
        for part in column:
            labels, rows = _labels(part, label_map, as_written)
            dropped[part.rows] |= _among(labels, [None])[rows]
    return dropped


def _found_classes(column: Column, label_map: LabelMap) -> list[str]:
    counts, is_text = label_counts(column), _holds_text(column)
    found = set(label_map.kept(counts))
    strays = [] if is_text else _words_among_numbers(found - set(label_map.entries.values()))
    if doubtful := strays or missing_markers(found):
        advice = f"{_MISSING_ADVICE} {unknown_advice(doubtful)}"
        for part in column:
            labels, rows = _labels(part, label_map, is_text)
            part.refuse(_among(labels, [""])[rows], "a label in every row", advice)
            part.refuse(_among(labels, doubtful)[rows], "a label like the others in every row", advice)
    return found_classes(found, f"The target {column.name!r}")


def _holds_text(column: Column) -> bool:
    return kind_of(column, labels=True) not in ("numeric", "empty")


def _labels(part: ColumnPart, label_map: LabelMap, as_written: bool) -> tuple[list[str | None], NDArray[np.integer]]:
    """Return the class of each distinct label of a part, and each row's number in them."""
    labels, rows = part.words(as_written=as_written)
    words = labels.to_pylist()
    return list(map(label_map, words)) if label_map else words, rows


def _among(labels: Sequence[str | None], wanted: Iterable[str | None]) -> NDArray[np.bool_]:
    return np.fromiter(map(set(wanted).__contains__, labels), bool)


def _words_among_numbers(labels: Iterable[str]) -> list[str]:
    text = pa.array(labels, pa.string())
    words: list[str] = text.filter(~(cells.matching(text, r"\d") | cells.looks_numeric(text))).to_pylist()
    return words if len(words) < len(text) else []
