"""Columns of data that remember which file and line each row came from."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, SupportsInt

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.errors import CellError, DataError, first_few, suggestion
from lightning_data_kit.storage.tables import amounts, cells

_LONGEST_SHOWN = 160  # characters of a cell


class Origin(Protocol):
    """A file or DataFrame. It prints as its name."""

    def where(self, row: int) -> str:
        """Name the place of one of its data rows."""
        ...


class RowSpan(NamedTuple):
    """Consecutive rows of one origin."""

    origin: Origin
    first: int
    length: int
    decimal: cells.Decimal


class Table:
    """Named columns. The cells of a text file stay text until `numbers` is asked for.

    Attributes:
        arrow: The columns as they were read.
        runs: Where the rows came from, in order.
    """

    def __init__(self, arrow: pa.Table, runs: Sequence[RowSpan]) -> None:
        self.arrow, self.runs = arrow, list(runs)
        self.names: list[str] = arrow.column_names
        self._places = {name: place for place, name in enumerate(self.names)}

    def __len__(self) -> int:
        return sum(run.length for run in self.runs)

    def find(self, name: str) -> str:
        """Return a column's real name, ignoring case and surrounding spaces."""
        return find_column(name, self._places, self.runs[0].origin)

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a column as it was read."""
        return self.arrow.column(self._places[self.find(name)])

    def text(self, name: str) -> pa.ChunkedArray:
        """Return a column as trimmed strings, with null for the empty cell."""
        return pa.chunked_array(map(cells.as_text, self.column(name).chunks), pa.string())

    def numbers(self, name: str, missing: Iterable[Any] = ()) -> NDArray[np.float64]:
        """Return a column as float64, with NaN for the empty cell, ``NA`` and the like, and the ``missing`` markers.

        Raises:
            DataError: Listing the first few cells that are not numbers.
        """
        values, unread = self.try_numbers(name, missing)
        if len(unread):
            raise self.error(name, unread, "numbers", self.number_advice(name, unread))
        return values

    def try_numbers(self, name: str, missing: Iterable[Any] = ()) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return `numbers`, with NaN for what cannot be read, and the rows where that is so."""
        column, markers = self.column(name), list(map(cells.trimmed_text, missing))
        if pa.types.is_dictionary(column.type) and len({run.decimal for run in self.runs}) > 1:
            column = self.text(name)  # or each run would be judged by the words of all
        start, values, unread = 0, [], []
        for run in self.runs:  # each has its own decimal mark
            numbers, rows = cells.as_numbers(cells.contiguous(column.slice(start, run.length)), run.decimal, markers)
            values.append(numbers)
            unread.append(rows + start)
            start += run.length
        return (values[0], unread[0]) if len(values) == 1 else (np.concatenate(values), np.concatenate(unread))

    def where(self, row: SupportsInt) -> str:
        """Name a row for a message, by its true line in its file. This reads the file again."""
        run = self.slice(int(row), 1).runs[0]
        return run.origin.where(run.first)

    def error(self, name: str, rows: Sequence[int] | NDArray[np.int64], wanted: str, advice: str = "") -> DataError:
        """Return an error that shows the first few of these cells of a column."""
        text = self.text(name)
        shown = first_few(
            (f"{self.where(row)}: {_shortened(text[int(row)].as_py() or '')!r}" for row in rows), len(rows)
        )
        return CellError(f"Column {self.find(name)!r} must hold {wanted}, but has:{shown}", advice)

    def number_advice(self, name: str, unread: NDArray[np.int64]) -> str:
        """Name the likely cause of cells that are not numbers."""
        text = cells.contiguous(self.text(name))
        if cells.looks_numeric(cell := text.take(unread[:1]))[0]:
            units, own = cells.units_of(text), cells.units_of(cell)
            if units and own != units[:1] and (own or units[0] == amounts.PERCENT):
                return mixed_units_advice([units[0], *(own or [""])])
            return "Its decimal mark or thousands separator is unclear. Pass read_options={'decimal': '.'} or ','."
        if self.runs[0].first == 0 and unread.tolist() == [0]:
            return "If that is a row of units or a second header, skip it as in read_options={'skiprows': [1]}."
        return ""

    def slice(self, start: int, length: int) -> "Table":
        """Return some consecutive rows, without a copy."""
        runs, at = [], 0
        for run in self.runs:
            first, stop = max(start - at, 0), min(start + length - at, run.length)
            if first < stop:
                runs.append(run._replace(first=run.first + first, length=stop - first))
            at += run.length
        return Table(self.arrow.slice(start, length), runs or [self.runs[0]._replace(length=0)])


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_SHOWN else f"{cell[: _LONGEST_SHOWN - 30]}…{cell[-30:]}"


def mixed_units_advice(units: Iterable[str]) -> str:
    """Say that a column has amounts that cannot be compared. The unit of a plain number is ``""``."""
    return f"It mixes {' and '.join(unit or 'plain numbers' for unit in units)}: convert them to one unit."


def joined(tables: Sequence[Table]) -> Table:
    """Put tables one below the other. A column whose types cannot be reconciled becomes text."""
    if len(tables) == 1:
        return tables[0]
    runs: list[RowSpan] = []
    for run in (run for table in tables for run in table.runs):
        if runs and runs[-1].origin is run.origin and runs[-1].first + runs[-1].length == run.first:
            runs[-1] = runs[-1]._replace(length=runs[-1].length + run.length)
        else:
            runs.append(run)
    return Table(pa.concat_tables(_reconciled(tables), promote_options="permissive"), runs)


def _reconciled(tables: Sequence[Table]) -> list[pa.Table]:
    arrows = [table.arrow for table in tables]
    schemas = {arrow.schema.remove_metadata() for arrow in arrows}
    kinds = Counter(name for name, _ in {(field.name, field.type) for schema in schemas for field in schema})
    for name in [name for name, count in kinds.items() if count > 1]:
        try:
            pa.concat_tables([a.select([name]) for a in arrows if name in a.column_names], promote_options="permissive")
        except pa.ArrowException:
            arrows = [
                arrow.set_column(table.names.index(name), name, table.text(name)) if name in table.names else arrow
                for table, arrow in zip(tables, arrows, strict=True)
            ]
    return arrows


def find_column(name: str, names: Collection[str], origin: object) -> str:
    """Return the one of ``names`` that is meant, ignoring case and surrounding spaces."""
    wanted = str(name).strip()
    if wanted in names:
        return wanted
    if len(found := [known for known in names if known.casefold() == wanted.casefold()]) == 1:
        return found[0]
    raise DataError(f"{origin} has no column {name!r}. {suggestion(wanted, names)}")
