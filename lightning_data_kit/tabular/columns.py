"""One column of a table, read part by part as numbers, dates or categories."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.tabular.store import Store

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_TRUTHS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
_GAP_ADVICE = "If such cells mark gaps, list them in missing=[...]. If the column is of another kind, say so with "


@dataclass
class Column:
    """Iterates over its parts, of which only one need be in memory.

    Attributes:
        missing: Cells that count as empty.
    """

    store: Store
    name: str
    missing: Sequence[str]

    def __iter__(self) -> Iterator["ColumnPart"]:
        return (ColumnPart(self, number) for number in range(len(self.store.edges) - 1))

    def numbers(self) -> Floats:
        """Return the numbers of all parts."""
        return np.concatenate([part.numbers() for part in self])

    def dayfirst(self, default: bool | None = None) -> bool | None:
        """Tell whether dates like 03/04/2024 have the day first. ``None`` means that there are no such."""
        if (given := self.store.data.options.dayfirst) is not None:
            return given
        shown = self._day_orders
        if len(orders := shown - {None}) == 1:
            return orders.pop()
        if shown and (orders or default is None):
            doubt = "are both day-first and" if orders else "could be day-first or"
            raise DataError(
                f"The dates in column {self.name!r} of {self.store.data.origin} {doubt} month-first. "
                "Pass read_options={'dayfirst': True} or False."
            )
        return default

    @functools.cached_property
    def _day_orders(self) -> set[bool | None]:
        return {order for part in self if part.is_text for order in dates.day_orders(part.array.dictionary)}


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

    def numbers(self) -> Floats:
        """Return the cells as finite numbers and NaN."""
        values, unread = self.try_numbers()
        if len(unread):
            advice = f"{self.table.number_advice(self.column.name, unread)} {_GAP_ADVICE}categorical=, dates= or drop=."
            raise self.table.error(self.column.name, unread, "numbers", advice.strip())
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

    def seconds(self, dayfirst: bool | None = None) -> Floats:
        """Return dates as seconds since 1970, and NaN. ``dayfirst`` holds where the column does not show its order."""
        if dates.is_date(self.array.type):
            return dates.as_seconds(self.array, None)[0]
        words, codes = self.words()
        seconds, unread = dates.as_seconds(words, self.column.dayfirst(dayfirst))
        if len(unread):
            self.refuse(np.isin(codes, unread), "dates", f"{_GAP_ADVICE}categorical= or drop=.")
        return seconds[codes]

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
        """If any cell is wrong, raise an error that shows the first few with their lines."""
        if wrong.any():
            raise self.table.error(self.column.name, np.flatnonzero(wrong), wanted, advice)


def canonical(words: pa.Array) -> pa.Array:
    """Spell alike what programs spell differently: 3.0 as 3, TRUE as True, and the forms of accents and spaces."""
    if cells.characters(words).max(initial=0) > 127:
        words = pa.array(words.to_pandas().str.normalize("NFC").str.replace("\N{NO-BREAK SPACE}", " "), pa.string())
    if pc.any(pc.ends_with(words, ".0")).as_py():
        words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
    truth = pc.index_in(words, pa.array(list(_TRUTHS)))
    return words if truth.null_count == len(words) else pc.coalesce(pa.array(_TRUTHS.values()).take(truth), words)
