"""Know a table's rows by their cells, however the table was saved. Checkpoints hold these hashes."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.engine.selection.identities import Basis, hash_numbers
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, derive, hash_contents, keyed
from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.storage.tables.layout import UNNAMED
from lightning_data_kit.tabular.columns import Column, ColumnPart
from lightning_data_kit.tabular.kinds import kind_of
from lightning_data_kit.tabular.lists import list_kind, number_lists

_NUMBER = r"^[+-]?(\d{1,15}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?$"
_EXACT_BELOW = 1e15  # longer numbers are known by their digits
_SAVED_INDEX = re.compile(rf"{UNNAMED}\d+|Unnamed: \d+(\.\d+)?|index|__index_level_0__")


def row_basis(columns: Sequence[Column]) -> Basis:
    """Choose the columns that rows are known by, and those of them whose cells count by value and not by spelling."""
    basis: Basis = {"columns": [], "numbers": [], "dates": {}}
    for column in columns:
        if list_kind(column) in ("vectors", "integers"):
            basis.setdefault("vectors", []).append(column.name)
        elif (kind := kind_of(column)) == "numeric":
            if _is_saved_index(column):
                continue
            basis["numbers"].append(column.name)
        elif kind == "date":
            with contextlib.suppress(DataError):  # dates of an unclear order, which the model may never read
                basis["dates"][column.name] = dataclasses.asdict(column.date_format())
        basis["columns"].append(column.name)
    return basis


def row_hashes(columns: Sequence[Column], rows: int, basis: Basis) -> Hashes:
    """Return a hash of each row, given the columns that a `row_basis` lists. Their order does not matter."""
    total, numbers = np.zeros(rows, np.uint64), set(basis.get("numbers", ()))
    for name, column in zip(basis.get("columns", ()), columns, strict=True):
        key, form = derive("column", name.casefold()), basis.get("dates", {}).get(name)
        for part in column:
            if name in basis.get("vectors", ()):
                hashes = number_lists(part).hashes()
            elif form is not None:
                hashes = _date_hashes(part, column.date_format(DateFormat(**form)))
            else:
                hashes = _amount_hashes(part) if name in numbers and part.is_text else _cell_hashes(part)
            total[part.rows] += keyed(key, hashes)
    return total


def _is_saved_index(column: Column) -> bool:
    """Tell the row numbers that pandas and R write, which are given out anew when a row is deleted."""
    if not _SAVED_INDEX.fullmatch(column.name):
        return False
    values = np.concatenate([part.try_numbers()[0] for part in column])
    return np.array_equal(values, np.rint(values)) and len(np.unique(values)) == len(values)


def _date_hashes(part: ColumnPart, form: DateFormat) -> Hashes:
    if dates.is_date(part.array.type):
        seconds = part.seconds()
        return np.where(np.isnan(seconds), np.uint64(0), keyed(2, seconds.view(np.uint64)))
    words, codes = part.words()
    seconds = dates.as_seconds(words, form.dayfirst, form.yearfirst, form.first_year)[0]
    return np.where(np.isnan(seconds), _word_hashes(words), keyed(2, seconds.view(np.uint64)))[codes]


def _amount_hashes(part: ColumnPart) -> Hashes:
    values = part.try_numbers()[0]
    return np.where(np.abs(values) < _EXACT_BELOW, hash_numbers(values), _cell_hashes(part))


def _cell_hashes(part: ColumnPart) -> Hashes:
    kind = part.array.type
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and kind.bit_width < 64):
        return hash_numbers(cells.as_numbers(part.array, ".", part.column.missing)[0])
    words, codes = part.words()
    return _word_hashes(words)[codes]


def _word_hashes(words: pa.Array) -> Hashes:
    """Hash a number by its value, whether or not a stray word has made text of its column, and a missing one as 0."""
    words = cells.without_missing_words(words).fill_null("")
    is_number, hashes = cells.matching(words, _NUMBER), np.zeros(len(words), np.uint64)
    is_word = ~is_number & (np.asarray(pc.binary_length(words)) > 0)
    hashes[is_number] = hash_numbers(np.asarray(words.filter(is_number).cast(pa.float64())))
    hashes[is_word] = hash_contents(words.filter(is_word).to_numpy(zero_copy_only=False))
    return hashes
