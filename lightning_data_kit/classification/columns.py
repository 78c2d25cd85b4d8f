"""From a table's target columns to `Targets`: a class, several in a cell or in columns, or numbers."""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.classification.targets import ClassTargets, NumberTargets, Targets, Task
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.spelling import label_key, spelled
from lightning_data_kit.labels.tasks import task_of_numbers
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables import Table

_SEPARATORS = "|;, "
_ALSO_IN_NAMES = ", "
_PRESENT, _ABSENT = ("1", "true"), ("0", "-1", "false")


@dataclass
class TargetColumns:
    """The target columns of a table.

    Attributes:
        samples: Each row's sample, or -1 for a row that is left out. A sample may have several rows.
        class_names: For a column of class numbers, their names.
        separator: What stands between the labels in a cell, if the user has said.
        expects_classes: Whether an argument has shown that numbers are classes.
    """

    table: Table
    names: Sequence[str]
    samples: Ids
    class_names: Mapping[str, Sequence[str]]
    separator: str | None = None
    expects_classes: bool = False

    def __post_init__(self) -> None:
        self._rows = np.flatnonzero(self.samples >= 0)
        self._samples = self.samples[self._rows]
        self._firsts = np.unique(self._samples, return_index=True)[1]
        self._listed = {name: _distinct(names) for name, names in self.class_names.items()}

    def targets(self, task: Task | None) -> Targets:
        """Read the columns for a task, which by default is told from what they hold."""
        task = task or self._task()
        if task == "regression":
            return NumberTargets(np.stack([self._numbers(name) for name in self.names], 1), list(self.names))
        if len(self.names) > 1 and (task == "classification" or not self._are_words()):
            return self._from_flags(task)
        if task == "multilabel":
            return self._from_lists()
        name = self.names[0]
        codes, cells = self._cells(name)
        if any(isinstance(cell, tuple) and len(cell) != 1 for cell in cells):
            raise DataError(f"Column {name!r} holds lists of labels. Pass task='multilabel'.")
        labels = np.array([self._named(name, cell[0] if isinstance(cell, tuple) else cell) for cell in cells], object)
        self._check_repeats(
            name, labels[codes], " If an image has a row for each of its labels, pass task='multilabel'."
        )
        return ClassTargets.of(task, self._samples, labels[codes], self._listed.get(name))

    def _task(self) -> Task:
        name = self.names[0]
        if self.separator:
            return "multilabel"
        if len(self.names) > 1:
            if all(self._cells(own)[1].isin([*_PRESENT, *_ABSENT, ""]).all() for own in self.names):
                return "multilabel"
            if not self._are_words() and {self._task_of_numbers(own) for own in self.names} != {"classification"}:
                return "regression"
            raise DataError(f"The targets {list(self.names)} need task='multilabel' or task='regression'.")
        cells = self._cells(name)[1]
        if any(isinstance(cell, tuple) for cell in cells):
            return "multilabel"
        if name in self.class_names or pa.types.is_dictionary(self.table.column(name).type):
            return "classification"
        values, unread = self.table.try_numbers(name)
        if not len(unread):
            return self._task_of_numbers(name)
        if separator := next((own for own in _SEPARATORS if _seems_to_separate(own, cells)), None):
            raise DataError(
                f"Column {name!r} has cells such as {next(cell for cell in cells if separator in cell)!r}, which could "
                f"be one label or several. Pass label_separator={separator!r} or task='classification'."
            )
        if not self.expects_classes and (len(unread) < len(values) / 10 or np.nansum(values % 1)):
            advice = "Fix these rows. If they are classes, pass task='classification'."
            raise self.table.error(name, unread, "a number in every row, as it does in others", advice)
        return "classification"

    def _task_of_numbers(self, name: str) -> Task:
        if self.expects_classes and len(self.names) == 1:
            return "classification"
        return task_of_numbers(name, [self.table.numbers(name)[self._rows]], len(self._rows))

    def _are_words(self) -> bool:
        """Tell columns that each hold a label from those that hold flags or numbers."""
        columns = [(name, self._cells(name)[1]) for name in self.names]
        if any(cells.isin(_PRESENT + _ABSENT).any() for _, cells in columns):
            return False
        return all(len(self.table.try_numbers(name)[1]) or not any(cells) for name, cells in columns)

    def _cells(self, name: str) -> tuple[Ids, pd.Index]:
        """Return each row's code, and the distinct cells: as text, or as a tuple for a list."""
        column = self.table.column(name)
        if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
            raise DataError(f"Column {name!r} holds records, and not labels. Name another with target=.")
        if pa.types.is_nested(column.type):
            written = pd.Series([tuple(map(spelled, cell or ())) for cell in column.to_pylist()], dtype=object)
        else:
            written = self.table.text(name).fill_null("").to_pandas()
        codes, distinct = pd.factorize(written.iloc[self._rows])
        return codes, pd.Index([_parsed(cell) for cell in distinct], dtype=object, tupleize_cols=False)

    def _numbers(self, name: str) -> NDArray[np.float32]:
        values = self.table.numbers(name)[self._rows].astype(np.float32)
        if len(unknown := self._rows[~np.isfinite(values)]):
            raise self.table.error(name, unknown, "finite numbers", "Fix or remove these rows.")
        self._check_repeats(name, values)
        return values[self._firsts]

    def _from_flags(self, task: Task) -> ClassTargets:
        """Read a column for each class."""
        flags = np.zeros((len(self._rows), len(self.names)), bool)
        for name, own in zip(self.names, flags.T, strict=True):
            codes, cells = self._cells(name)
            # Where 0 is written too, -1 means "uncertain".
            absent = [word for word in _ABSENT if word != "-1" or "0" not in cells]
            if len(wrong := self._rows[~cells.isin([*_PRESENT, *absent])[codes]]):
                advice = "Fix these rows. For amounts or soft labels, pass task='regression'."
                raise self.table.error(name, wrong, "1 or 0 in every row", advice)
            own[:] = cells.isin(_PRESENT)[codes]
            self._check_repeats(name, own)
        if task == "classification" and len(wrong := self._rows[flags.sum(axis=1) != 1]):
            raise DataError(f"{self.table.where(wrong[0])} does not have exactly one class. Pass task='multilabel'.")
        rows, classes = np.nonzero(flags)
        return ClassTargets.of(task, self._samples[rows], np.array(self.names, object)[classes], self.names)

    def _from_lists(self) -> ClassTargets:
        """Gather each sample's labels from its cells, columns and rows."""
        parts = []
        for name in self.names:
            codes, cells = self._cells(name)
            separator = self.separator or self._usual_separator(cells)
            lists = [[self._named(name, label) for label in _labels_in(cell, separator)] for cell in cells]
            parts.append(pd.Series(lists, dtype=object).take(codes).set_axis(self._samples).explode().dropna())
        labels = pd.concat(parts)
        return ClassTargets.of("multilabel", labels.index.to_numpy(np.int64), labels, self._listed.get(self.names[0]))

    def _usual_separator(self, cells: pd.Index) -> str | None:
        """Return the first separator that occurs. Labels in rows or columns of their own may hold a space or comma."""
        are_apart = len(self.names) > 1 or len(self._firsts) < len(self._rows)
        text = "".join(cell for cell in cells if isinstance(cell, str))
        return next((own for own in _SEPARATORS if own in text and not (are_apart and own in _ALSO_IN_NAMES)), None)

    def _named(self, name: str, label: str) -> str:
        names = self._listed.get(name, ())
        return names[int(label)] if label.isdecimal() and int(label) < len(names) else label

    def _check_repeats(self, name: str, values: NDArray, advice: str = "") -> None:
        """Refuse rows that give one image different values."""
        if len(different := self._rows[values != values[self._firsts][self._samples]]):
            wanted = "the same value in all rows of an image"
            raise self.table.error(name, different, wanted, f"Keep one row for each image.{advice}")


def _parsed(cell: Any) -> Any:
    """Return a cell in one spelling, and a list that was saved as text as a tuple."""
    if isinstance(cell, tuple):
        return cell
    if cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return tuple(map(spelled, ast.literal_eval(cell if "," in cell else _with_commas(cell))))
    return label_key(cell)


def _with_commas(cell: str) -> str:
    """Put commas into an array as NumPy prints it."""
    return re.sub(r"'\s+'", "', '", cell) if "'" in cell else f"[{','.join(cell[1:-1].split())}]"


def _labels_in(cell: Any, separator: str | None) -> list[str]:
    parts = cell if isinstance(cell, tuple) else cell.split(separator) if separator else [cell]
    return [label for part in parts if (label := part.strip())]


def _seems_to_separate(separator: str, cells: pd.Index) -> bool:
    """Tell whether cells look like combinations: of a few parts, of numbers, or of other cells."""
    joined = [parts for cell in cells if len(parts := _labels_in(cell, separator)) > 1]
    if not joined or separator not in _ALSO_IN_NAMES:
        return bool(joined)
    whole = set(cells)
    distinct = {part for cell in cells for part in _labels_in(cell, separator)}
    are_numbers = all(part.isdecimal() for part in distinct)
    return are_numbers or len(distinct) <= len(cells) or any(whole.issuperset(own) for own in joined)


def _distinct(names: Sequence[str]) -> list[str]:
    """Tell classes of one name apart by their numbers, as ImageNet's two cranes."""
    is_again = pd.Index(map(spelled, names)).duplicated()
    return [f"{name} ({number})" if is_again[number] else name for number, name in enumerate(names)]
