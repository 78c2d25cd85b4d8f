"""A table's target columns, as classes or as numbers."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables import Table

_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0*)?")
_MOST_SPARSE_CLASSES = 20
_MEND = "Mend these rows, or leave them out with skip_labels (an empty cell is '')."
_IF_CLASSES = "If they are classes, pass task='classification'."


class Targets:
    """The targets of the rows that have none of the labels to ``skip``.

    Attributes:
        names: Of the columns, of which there may be none.
        rows: Each sample's row in the table.
    """

    def __init__(self, table: Table, names: Sequence[str], skip: Sequence[Any]) -> None:
        self._table, self.names, self.rows = table, [table.find(name) for name in names], np.arange(len(table))
        skipped = {label_of(label) for label in skip}
        for name in self.names if skipped else ():
            codes, labels = self._factorized(name)
            self.rows = self.rows[np.array([label not in skipped for label in labels], bool)[codes]]

    def classes(self, ids: Ids, task: str | None) -> list[str] | None:
        """Return the sorted classes of these samples, or ``None`` if their targets are numbers."""
        if task == "regression" or len(self.names) != 1:
            return None
        codes, labels = self._factorized(name := self.names[0])
        classes = [labels[code] for code in np.unique(codes[ids]) if labels[code]]
        if task is None:
            if self._are_amounts(name, self.rows[ids], len(classes)):
                return None
            _refuse_two_spellings(name, classes)
        return sorted(classes, key=int if all(map(_WHOLE.fullmatch, classes)) else str)

    def encoded(self, ids: Ids, classes: Sequence[str] | None) -> NDArray | None:
        """Return every sample's class, or else its numbers. Those of ``ids`` must be known."""
        if not self.names:
            return None
        if classes is None:
            columns = [self._numbers(name, ids) for name in self.names]
            return np.stack(columns, 1) if len(columns) > 1 else columns[0]
        codes, labels = self._factorized(self.names[0])
        values = pd.Index(classes).get_indexer(pd.Index(labels)).astype(np.int64)[codes]
        if len(unknown := ids[values[ids] < 0]):
            wanted = f"one of the {len(classes):,} classes, {str(list(classes))[1:-1]:.200}"
            advice = f"{_MEND} For a class that the training split lacks, pass classes= or stratify=True."
            raise self._table.error(self.names[0], self.rows[unknown], wanted, advice)
        return values

    def _numbers(self, name: str, ids: Ids) -> NDArray[np.float32]:
        values = self._table.numbers(name)[self.rows].astype(np.float32)
        if len(unknown := ids[~np.isfinite(values[ids])]):
            raise self._table.error(name, self.rows[unknown], "finite numbers", _MEND)
        return values

    def _factorized(self, name: str) -> tuple[Ids, list[str]]:
        """Return each sample's code, and the distinct labels."""
        encoded = self._table.text(name).fill_null("").combine_chunks().dictionary_encode()
        codes, labels = pd.factorize(np.array([label_of(text) for text in encoded.dictionary.to_pylist()], object))
        return codes[encoded.indices.to_numpy()[self.rows]], labels.tolist()

    def _are_amounts(self, name: str, rows: Ids, distinct: int) -> bool:
        """Tell whether a column holds amounts rather than classes, or say why that is unclear."""
        values, unread = self._table.try_numbers(name)
        is_number = np.isfinite(values[rows])
        numbers, others = values[rows[is_number]], rows[~is_number]
        fractional = bool((numbers % 1).any())
        if len(numbers) and len(others) and (fractional or len(others) < len(rows) / 10 or not len(unread)):
            wanted = "a number in every row, as it does in others"
            raise self._table.error(name, others, wanted, f"{_MEND} {_IF_CLASSES}")
        if not (fractional or len(others)) and distinct > _MOST_SPARSE_CLASSES and np.ptp(numbers) >= 2 * distinct:
            raise DataError(
                f"Column {name!r} holds {distinct:,} whole numbers far apart. If they are amounts, pass "
                f"task='regression'. {_IF_CLASSES}"
            )
        return fractional


def label_of(value: Any) -> str:
    """Spell a label in one way, whether a file has 1 or 1.0, and True or TRUE."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text.title() in ("True", "False") else text


def shown_classes(classes: list[str]) -> list[Any]:
    """Return classes as the user wrote them: as numbers, if they all are."""
    return list(map(int, classes)) if all(map(_WHOLE.fullmatch, classes)) else list(classes)


def _refuse_two_spellings(name: str, classes: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in classes:
        twin = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if twin != label:
            raise DataError(f"Column {name!r} has both {twin!r} and {label!r}. Spell each label one way. {_IF_CLASSES}")
