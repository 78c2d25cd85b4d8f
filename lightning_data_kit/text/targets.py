"""A table's target columns, as classes or as numbers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.labels.classes import ClassNumbers, found_classes, unknown_advice
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.labels.spelling import label_key, missing_markers
from lightning_data_kit.labels.tasks import task_of_numbers
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.storage.tables.frames import with_class_names
from lightning_data_kit.text.files import Documents

_FIX = "Fix these rows, or leave them out with skip_labels (an empty cell is '')."


def with_names(table: Table, target: str, skip: Sequence[Any], names: list[str]) -> tuple[Table, list[Any]]:
    """Return a table with names in place of its target's class numbers, and the labels to skip by those names too."""
    by_number = {"-1": "", **{str(number): name for number, name in enumerate(names)}}
    by_number |= {label_key(name): name for name in names}
    named = Table(with_class_names(table.arrow, {table.find(target): names}), table.runs)
    return named, [by_number.get(label_key(label), label) for label in skip]


class Targets:
    """The targets of the rows that have none of the labels to ``skip``.

    Attributes:
        names: Of the columns, of which there may be none.
        rows: Each sample's row in the table.
        are_classes: Whether they are so by their origin, as folders and categories are, even if they are numbers.
        listed: The classes in order, if the data lists them.
    """

    def __init__(self, table: Table, names: Sequence[str], skip: Sequence[Any], label_map: LabelMap) -> None:
        self.label_map = label_map
        self.listed: list[str] = []
        self.table, self.names, self.rows = table, [table.find(name) for name in names], np.arange(len(table))
        are_categories = any(pa.types.is_dictionary(table.column(name).type) for name in self.names)
        self.are_classes = isinstance(table, Documents) or are_categories
        skipped = {label_key(label) for label in skip}
        for name in self.names if skipped else ():
            codes, labels = self._factorized(name, mapped=False)
            self.rows = self.rows[np.array([label not in skipped for label in labels], bool)[codes]]

    def label_counts(self) -> dict[str, int]:
        """Count the samples of each label, before the map."""
        codes, labels = self._factorized(self.names[0], mapped=False)
        return {label: count for label, count in zip(labels, np.bincount(codes).tolist(), strict=False) if count}

    def labels(self) -> NDArray:
        """Return each sample's class, or ``None`` where the map drops it."""
        codes, labels = self._factorized(self.names[0])
        return np.array(labels, object)[codes]

    def classes(self, ids: Ids, task: str | None) -> list[str] | None:
        """Return the sorted classes of these samples, or ``None`` if their targets are numbers."""
        if task == "regression" or len(self.names) != 1:
            return None
        if self.listed:
            return list(map(label_key, self.label_map.origins(self.listed)))
        codes, labels = self._factorized(name := self.names[0])
        if task is None and self._task(name) == "regression":
            return None
        found = Counter[str]()
        for code, count in zip(*np.unique(codes[ids], return_counts=True), strict=True):
            found[labels[code]] += int(count)
        if markers := missing_markers(found):
            rows = self.rows[ids[np.isin(labels, markers)[codes[ids]]]]
            raise self.table.error(name, rows, "a label in every row", f"{_FIX} {unknown_advice(markers)}")
        return found_classes(found, f"Column {name!r}")

    def encoded(self, ids: Ids, classes: Sequence[str] | None) -> NDArray | None:
        """Return every sample's class, or else its numbers. Those of ``ids`` must be known."""
        if not self.names:
            return None
        if classes is None:
            columns = [self._numbers(name, ids) for name in self.names]
            return np.stack(columns, 1) if len(columns) > 1 else columns[0]
        by_number = {str(number): label_key(name) for number, name in enumerate(self.listed)}
        if not self.label_map and set(classes) <= by_number.keys() and not set(classes) <= set(by_number.values()):
            classes = [by_number[number] for number in classes]  # fitted to the same classes without their names
        codes, labels = self._factorized(self.names[0])
        values = ClassNumbers(classes)(labels)[codes]
        if len(unknown := ids[values[ids] < 0]):
            wanted = f"one of the {len(classes):,} classes, {str(list(classes))[1:-1]:.200}"
            advice = unknown_advice([labels[code] for code in np.unique(codes[unknown])], classes=classes)
            advice += " stratify=True puts every class in the training split."
            raise self.table.error(self.names[0], self.rows[unknown], wanted, advice)
        return values

    def _numbers(self, name: str, ids: Ids) -> NDArray[np.float32]:
        values = self.table.numbers(name)[self.rows].astype(np.float32)
        if len(unknown := ids[~np.isfinite(values[ids])]):
            raise self.table.error(name, self.rows[unknown], "finite numbers", _FIX)
        return values

    def _factorized(self, name: str, mapped: bool = True) -> tuple[Ids, list[Any]]:
        """Return each sample's code, and the distinct labels or, if they are ``mapped``, the class of each."""
        encoded = self.table.text(name).fill_null("").combine_chunks().dictionary_encode()
        codes, labels = pd.factorize(np.array([label_key(text) for text in encoded.dictionary.to_pylist()], object))
        if mapped and self.label_map:
            labels = np.array([name and label_key(name) for name in map(self.label_map, labels)], object)
        return codes[encoded.indices.to_numpy()[self.rows]], labels.tolist()

    def _task(self, name: str) -> str:
        """Infer the task from all rows, so that it is the same in every fold. Folders and categories are classes."""
        if self.are_classes:
            return "classification"
        values, unread = self.table.try_numbers(name)
        is_number = np.isfinite(values[self.rows])
        numbers, others = values[self.rows[is_number]], self.rows[~is_number]
        if self.label_map or not len(others):
            return task_of_numbers(name, [numbers], len(numbers), bool(self.label_map))
        if len(numbers) and ((numbers % 1).any() or len(others) < len(self.rows) / 10 or not len(unread)):
            advice = f"{_FIX} If they are classes, pass task='classification'."
            raise self.table.error(name, others, "a number in every row, as it does in others", advice)
        return "classification"
