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
from lightning_data_kit.tabular.columns import Column, ColumnPart, Floats, Mask
from lightning_data_kit.tabular.kinds import kind_of
from lightning_data_kit.tabular.lists import list_kind
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.source import TableSource

NO_CLASS = -100
"""The class number of a missing label: the ``ignore_index`` of torch's losses."""

_MOST_CLASSES = 1 << 20
_MISSING_ADVICE = "Remove the rows that have none, give them as predict=, or pass missing_target='mask'."
_WORD_ADVICE = (
    "Fix these cells or, if the target holds classes, pass task='classification' or list them in classes=[...]."
)


@dataclass
class ClassTarget:
    """A column of labels. ``classes`` are numbers or booleans if all labels are, and otherwise text."""

    name: str
    classes: list[Any]
    label_map: dict[str, str | None]
    masked: bool = False  # whether labels may be missing

    def __post_init__(self) -> None:
        self.label_map = {label: name or None for label, name in self.label_map.items()}  # once saved as ""

    def __str__(self) -> str:
        return f"{self.name} ({len(self.classes):,} classes: {some_of(self.classes, 6)})"

    def encode(self, part: ColumnPart) -> NDArray[np.int32]:
        """Return each row's class number, `NO_CLASS` where it has none, and -1 where ``label_map`` drops it."""
        labels, rows = _labels(part, LabelMap(self.label_map), self._as_written)
        codes = self._numbers(labels).astype(np.int32)
        if self.masked:
            codes[_among(labels, [""])] = NO_CLASS
        if unknown := {labels[at] for at in np.flatnonzero(codes == -1)} - {None}:
            part.refuse(_among(labels, unknown & {""})[rows], "a label in every row", _MISSING_ADVICE)
            wrong = _among(labels, unknown)[rows]
            advice = unknown_advice([labels[at] for at in np.unique(rows[wrong])], classes=self.classes)
            part.refuse(wrong, f"one of the classes {some_of(list(map(repr, self.classes)))}", advice)
        return codes.take(rows)

    def labeled(self, part: ColumnPart) -> Mask:
        """Tell which rows have a label."""
        return self.encode(part) >= 0

    def decode(self, values: NDArray, padded: bool) -> NDArray:
        """Return the labels of class numbers, or of rows of scores, which may be ``padded`` beyond the classes."""
        count = len(self.classes)
        if values.ndim == 2:
            if values.shape[1] < count or (values.shape[1] > count and not padded):
                raise DataError(f"decode got {values.shape[1]} scores a row for the {count} classes of {self.name!r}.")
            if values.dtype.kind == "f" and np.isnan(values[:, :count]).any():
                raise DataError(f"The model's scores for {self.name!r} hold NaN, so they name no class.")
            values = values[:, :count].argmax(axis=1)
        if self.masked and (absent := values == NO_CLASS).any():
            labels = self.decode(np.where(absent, 0, values), padded).astype(object)
            labels[absent] = None
            return labels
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
    masked: bool = False  # whether values may be missing

    def __str__(self) -> str:
        return f"{self.name} (regression)"

    def encode(self, part: ColumnPart) -> Floats:
        """Return what the model is to predict for each row. A missing value is 0, as NaN would reach the gradients."""
        values = (target_numbers(part, self.masked) - self.center) / self.spread
        return np.nan_to_num(values) if self.masked else values

    def labeled(self, part: ColumnPart) -> Mask:
        """Tell which rows have a value."""
        return ~np.isnan(target_numbers(part, self.masked))

    def decode(self, values: NDArray, padded: bool) -> NDArray:
        """Return values in the file's units."""
        return values.astype(np.float64) * self.spread + self.center


Target = ClassTarget | ValueTarget


def target_numbers(part: ColumnPart, masked: bool) -> Floats:
    """Return cells that must all be numbers, or under a mask may be NaN."""
    values = part.numbers(_WORD_ADVICE)
    is_unusable = ~(np.abs(values) <= np.finfo(np.float32).max)
    part.refuse(
        is_unusable & ~np.isnan(values) if masked else is_unusable, "a finite number in every row", _MISSING_ADVICE
    )
    return np.where(is_unusable, np.nan, values)


def weights(part: ColumnPart) -> Floats:
    """Return cells as sample weights."""
    values = part.numbers("Fix these cells, or name another column with weight=.")
    part.refuse(~(values >= 0), "a weight from 0 up in every row")
    return values


def first_target(settings: Settings, source: TableSource) -> NDArray | None:
    """Return each row's class in the first target with classes, or else its first value, which counts by decile."""
    if not settings.targets:
        return None
    if names := class_targets(source, settings):
        column = source.column(names[0])
        return np.concatenate(list(map(class_target(column, settings).encode, column)))
    return np.concatenate([part.numbers(_WORD_ADVICE) for part in source.column(settings.targets[0])])


def class_targets(source: TableSource, settings: Settings) -> list[str]:
    """Return the targets that are given or inferred to hold classes. The others are for regression."""
    if settings.classes is not None:
        return settings.targets
    given = zip(settings.targets, settings.tasks, strict=True)
    tasks = {name: task or _inferred_task(source.column(name), len(source), settings) for name, task in given}
    return [name for name, task in tasks.items() if task == "classification"]


def _inferred_task(column: Column, rows: int, settings: Settings) -> Task:
    kind = "nested" if list_kind(column) == "vectors" else kind_of(column)
    if found := {"date": "dates", "nested": "lists"}.get(kind):
        advice = " If each is a class, pass task='classification'." * (kind == "date")
        raise DataError(f"The target {column.name!r} must hold labels or numbers, not {found}.{advice}")
    if kind != "numeric":
        return "classification"
    is_mapped = bool(settings.label_map)
    if settings.masked:
        rows = sum(int(np.count_nonzero(~np.isnan(part.try_numbers()[0]))) for part in column)
    parts = (part.try_numbers()[0] if is_mapped else target_numbers(part, settings.masked) for part in column)
    try:
        return task_of_numbers(column.name, parts, rows, is_mapped)
    except DataError as error:
        advice = f" For this target alone, pass task={{{column.name!r}: ...}}." * (len(settings.targets) > 1)
        raise DataError(f"{error}{advice}") from None


def class_target(column: Column, settings: Settings) -> ClassTarget:
    """Take the given classes, or else find those of all rows, so that they are the same for every split and fold."""
    label_map = LabelMap(settings.label_map)
    given = settings.classes
    if given is None and (listed := column.store.data.class_names.get(column.name)):
        given = list(label_map.origins(listed))
    names = _found_classes(column, label_map, settings.masked) if given is None else given_classes(given)
    if not names:
        raise DataError(f"The target {column.name!r} has no label in any row.")
    return ClassTarget(column.name, as_values(names), label_map.entries, settings.masked)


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


def dropped_rows(source: TableSource, targets: list[str], label_map: LabelMap) -> NDArray[np.bool_]:
    """Tell for each row whether the map drops its label in any of these targets."""
    dropped = np.zeros(len(source), bool)
    for column in map(source.column, targets):
        as_written = _holds_text(column)
        for part in column:
            labels, rows = _labels(part, label_map, as_written)
            dropped[part.rows] |= _among(labels, [None])[rows]
    return dropped


def _found_classes(column: Column, label_map: LabelMap, masked: bool) -> list[str]:
    counts, is_text = label_counts(column), _holds_text(column)
    found = set(label_map.kept(counts)) - ({""} if masked else set())
    strays = [] if is_text else _words_among_numbers(found - set(label_map.entries.values()))
    if doubtful := strays or missing_markers(found):
        markers = sorted(filter(None, doubtful))
        if masked:
            advice = f"If they mark missing labels, list them in missing={markers}."
        else:
            advice = _MISSING_ADVICE + f" That also needs missing={markers}." * bool(markers)
        advice += f" {unknown_advice(doubtful)}"
        for part in column:
            labels, rows = _labels(part, label_map, is_text)
            part.refuse(_among(labels, found & {""})[rows], "a label in every row", advice)
            part.refuse(_among(labels, doubtful)[rows], "a label like the others in every row", advice)
    kept = {name: counts[name] for name in found - {"", *doubtful}}
    return found_classes(kept, f"The target {column.name!r}", reads_on=column.store.faults is not None)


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
