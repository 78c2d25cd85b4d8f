"""One column of a table, read part by part as numbers, dates or categories."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import amounts, cells, dates
from lightning_data_kit.storage.tables.date_formats import DateFormat, WrittenDates
from lightning_data_kit.storage.tables.table import mixed_units_advice
from lightning_data_kit.tabular.store import TableStore

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_TRUTHS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
_MOST_MARKERS = 5
_CELLS_FOR_UNIT = 64


@dataclass
class Column:
    """Iterates over its parts, of which only one need be in memory.

    Attributes:
        missing: Cells that count as empty.
    """

    store: TableStore
    name: str
    missing: Sequence[str]
    _formats: dict[DateFormat, DateFormat] = field(default_factory=dict)

    def __iter__(self) -> Iterator["ColumnPart"]:
        return (ColumnPart(self, number) for number in range(len(self.store.edges) - 1))

    def numbers(self) -> Floats:
        """Return the numbers of all parts."""
        return np.concatenate([part.numbers() for part in self])

    def date_format(self, fitted: DateFormat | None = None) -> DateFormat:
        """Return how the dates are written. What was ``fitted`` to the training data settles what they leave open."""
        if (fitted := fitted or DateFormat()) not in self._formats:
            found = [dates.ambiguous_dates(part.array.dictionary) for part in self if part.is_text]
            text, data = pa.chunked_array(found, pa.string()).unique(), self.store.data
            written = WrittenDates(text, list(self.missing), self.name, data.origin, data.options)
            self._formats[fitted] = written.format(fitted)
        return self._formats[fitted]

    @functools.cached_property
    def units(self) -> list[str]:
        """The unit that each part begins with, without repeats. Plain numbers count, as ``""``, beside percentages."""
        found: dict[str, None] = {}
        for part in self:
            own = cells.units_of(part.words()[0][:_CELLS_FOR_UNIT])[:1] if part.is_text else []
            if own or (not part.is_text and np.nan_to_num(part.try_numbers()[0]).any()):
                found[own[0] if own else ""] = None
        return [unit for unit in found if unit or amounts.PERCENT in found]


class ColumnPart:
    """Consecutive cells of a column.

    Attributes:
        column: The whole of which they are part.
        number: Which part this is, from 0.
        rows: Its rows in the whole table.
        table: The cells with the places that they came from.
        array: The cells as the store holds them.
    """

    def __init__(self, column: Column, number: int) -> None:
        self.column, self.number = column, number
        self.rows = slice(*column.store.edges[number : number + 2])
        self.table = column.store.table(number, column.name)
        self.array: pa.Array = self.table.arrow.column(0).chunk(0)
        self.is_text: bool = pa.types.is_dictionary(self.array.type)

    def numbers(self, advice: str = "") -> Floats:
        """Return the cells as finite numbers and NaN.

        Args:
            advice: What to do about cells that are not numbers, if the column is not a feature.
        """
        (values, unread), name = self.try_numbers(), self.column.name
        if len(unread):
            advice = f"{self.table.number_advice(name, unread)} {advice or self._feature_advice(unread)}"
            self._refuse_rows(unread, "numbers", advice.strip())
        if self.is_text and len(self.column.store.edges) > 2 and len(self.column.units) > 1:
            cause = mixed_units_advice(self.column.units)
            raise DataError(f"Column {name!r} of {self.column.store.data.origin} must hold numbers. {cause}")
        infinite = np.isinf(values)
        return np.where(infinite, np.nan, values) if infinite.any() else values

    def try_numbers(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the cells as numbers, and the rows that are not. Without other numbers, true and false are 1 and 0."""
        values, unread = self.table.try_numbers(self.column.name, self.column.missing)
        if len(unread) and np.isnan(values).all():
            words, codes = self.words()
            values = np.asarray(pc.index_in(words, pa.array(["False", "True"])), float)[codes]
            unread = unread[np.isnan(values[unread])]
        return values, unread

    def seconds(self, fitted: DateFormat | None = None) -> Floats:
        """Return dates as seconds since 1970, and NaN. ``fitted`` is as for `Column.date_format`."""
        if dates.is_date(self.array.type):
            return dates.as_seconds(self.array, None)[0]
        (words, codes), form = self.words(), self.column.date_format(fitted)
        return self._by_row(*dates.as_seconds(words, form.dayfirst, form.yearfirst, form.first_year), codes, "dates")

    def hours(self) -> Floats:
        """Return times of day as hours since midnight, and NaN."""
        words, codes = self.words()
        return self._by_row(*dates.as_hours(words), codes, "times of day")

    def words(self, *, as_written: bool = False) -> tuple[pa.Array, NDArray[np.integer]]:
        """Return the distinct values as `canonical` text, the last of them empty, and each row's number in them.

        Args:
            as_written: Tell 1.1 from 1.10, even if that takes reading the file again.
        """
        array, name = self.array, self.column.name
        if as_written and pa.types.is_floating(array.type):
            array = self.column.store.as_written(name).table(self.number, name).arrow.column(0).chunk(0)
        if not pa.types.is_dictionary(array.type):
            hashable = pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64())
            array = (array if hashable else cells.as_text(array)).dictionary_encode()
        words = canonical(cells.without(cells.as_text(array.dictionary), self.column.missing))
        codes = np.asarray(array.indices.cast(pa.int32()).fill_null(len(words)))
        return pa.concat_arrays([words.fill_null(""), pa.array([""])]), codes

    def refuse(self, wrong: Mask, wanted: str, advice: str = "") -> None:
        """If any cell is wrong, raise an error that shows the first few with their lines.

        A store that has `faults` notes them instead. The caller then goes on as if they were empty.
        """
        if wrong.any():
            self._refuse_rows(np.flatnonzero(wrong), wanted, advice)

    def _refuse_rows(self, rows: NDArray[np.int64], wanted: str, advice: str) -> None:
        name, first = self.column.name, self.rows.start
        if (faults := self.column.store.faults) is None:
            raise self.table.error(name, rows, wanted, advice)
        faults.note(name, wanted, rows + first, lambda new: self.table.error(name, new - first, wanted, advice))

    def _by_row(self, values: Floats, unread: NDArray[np.int64], codes: NDArray[np.integer], wanted: str) -> Floats:
        """Return each row's value, given those of the distinct cells, all of which must have been read."""
        if len(unread) and len(rows := np.flatnonzero(np.isin(codes, unread))):
            self._refuse_rows(rows, wanted, self._feature_advice(rows))
        return values[codes]

    def _feature_advice(self, unread: NDArray[np.int64]) -> str:
        name, wrong = self.column.name, self.table.text(self.column.name).take(unread).unique()
        others = f"If the column holds categories, pass categorical=[{name!r}]. To leave it out, pass drop=[{name!r}]."
        if cells.looks_numeric(wrong).all():
            return others
        markers = [*self.column.missing, *wrong.to_pylist()] if len(wrong) <= _MOST_MARKERS else "[...]"
        return f"Fix these cells or, if they mark missing values, pass missing={markers}. {others}"


def canonical(words: pa.Array) -> pa.Array:
    """Spell alike what programs spell differently: 3.0 as 3, TRUE as True, and the forms of accents and spaces."""
    if cells.characters(words).max(initial=0) > 127:
        words = pa.array(words.to_pandas().str.normalize("NFC").str.replace("\N{NO-BREAK SPACE}", " "), pa.string())
    if pc.any(pc.ends_with(words, ".0")).as_py():
        words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
    truth = pc.index_in(words, pa.array(list(_TRUTHS)))
    return words if truth.null_count == len(words) else pc.coalesce(pa.array(_TRUTHS.values()).take(truth), words)
