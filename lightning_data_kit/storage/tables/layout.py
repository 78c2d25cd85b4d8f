"""Find the header among the first rows of a text file or sheet, and notice one that is repeated."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import amounts
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Table

UNNAMED = "unnamed_"
"""What the name of a column starts with if its header cell is empty."""

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")


class Row(NamedTuple):
    """A row that is not blank."""

    line: int  # from 1
    cells: list[str]  # trimmed


class TableLayout(NamedTuple):
    """Where a table stands in its file."""

    names: list[str]
    columns: list[int]  # the place of each name in a row
    first: int  # the number of rows before the data


def top_row(rows: Sequence[Row], options: ReadOptions) -> int:
    """Return the place of the header, or of the first data row of a file without one, below any title."""
    if isinstance(options.skiprows, int):
        return 0
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    notes = (width > 1 and (len(row) == 1 or (len(row) < width and row[0].startswith("#"))) for _, row in rows)
    top = next(place for place, note in enumerate(notes) if not note)
    if options.column_names is not None:
        return top
    used = len(used_columns(rows[len(rows) // 2 :]))
    for place, (_, row) in enumerate(rows[top:], top):
        filled = [cell for cell in row if cell]
        if 0 < len(filled) < used and filled[0].endswith(":") and len(filled) <= 2:  # "Exported:", and a date
            continue
        if 2 * len(filled) > used or (used == 2 and not row[0]):
            return place if is_worded(filled) else top
    return top


def find_layout(rows: Sequence[Row], options: ReadOptions, file: object) -> TableLayout:
    """Name the columns, given the first rows of a file."""
    top = top_row(rows, options)
    if (names := options.column_names) is not None:
        line, row = rows[top]
        if [cell.casefold() for cell in row[: len(names)]] == [name.casefold() for name in names]:
            top += 1
        elif len(row) < len(names) or any(row[len(names) :]):
            raise DataError(f"column_names lists {len(names)} names, but {file} line {line} has {len(row)} cells.")
        return TableLayout(list(names), list(range(len(names))), top)
    (line, header), body = rows[top], rows[top + 1 :]
    if options.skiprows is None and _is_data(header, body):
        raise DataError(
            f"{file} seems to have no header: line {line} looks like data ({', '.join(header)[:80]}). Name the "
            "columns with column_names=[...]. If it is the header, pass read_options={'skiprows': 0}."
        )
    columns = sorted(place for place in used_columns(rows[top:]) if place < len(header))
    if len(columns) > 2 and 2 * sum(not header[place] for place in columns) > len(columns):
        raise DataError(
            f"{file} line {line} names few of the columns. If it is a title, skip it with "
            f"read_options={{'skiprows': {line}}}. If there is no header, pass column_names=[...]."
        )
    return TableLayout([header[place] or f"{UNNAMED}{place + 1}" for place in columns], columns, top + 1)


def refuse_second_header(table: Table) -> None:
    """Refuse a row that repeats the names, as files that were joined end to end do."""
    rows = np.arange(len(table))
    for name, column in zip(table.names, table.arrow.columns, strict=True):
        if len(rows) and not name.startswith(UNNAMED):
            column = column if len(rows) == len(table) else column.take(rows)
            rows = rows[np.asarray(pc.equal(column, name).fill_null(False))]
    if len(rows) and sum(not name.startswith(UNNAMED) for name in table.names) > 1:
        raise DataError(f"{table.where(rows[0])} repeats the header. Remove it, or pass the files that were joined.")


def used_columns(rows: Sequence[Row]) -> set[int]:
    """Return the places at which any of the rows has a cell."""
    return {place for row in rows for place, cell in enumerate(row.cells) if cell}


def is_worded(row: Sequence[str]) -> bool:
    """Tell whether cells can be names: none is a number, unless it is a year."""
    return not any(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in row)


def _is_data(header: list[str], body: Sequence[Row]) -> bool:
    """Tell whether a would-be header has numbers over all columns of numbers, or else its columns' own words."""
    below = zip(*(row.cells for row in body if len(row.cells) >= len(header) and row.cells != header), strict=False)
    columns = [
        (cell, [value for value in column if value]) for cell, column in zip(header, below, strict=False) if cell
    ]
    over_numbers = [cell for cell, column in columns if column and all(map(_NUMBER.fullmatch, column))]
    if not over_numbers:
        found = amounts.is_amount(pa.array([cell for cell, _ in columns], pa.string()))
        below_amounts = [pa.array(column, pa.string()) for _, column in itertools.compress(columns, found) if column]
        if any(amounts.is_amount(column).all() for column in below_amounts):
            return True
        return 2 * sum(column.count(cell) > 1 for cell, column in columns) >= max(len(columns), 2)
    if not all(map(_NUMBER.fullmatch, over_numbers)):
        return False
    if len(over_numbers) > 1 and all(cell.isdecimal() for cell in over_numbers):  # 0, 1, 2 or years are names
        steps = set(np.diff(np.array(over_numbers, float)))
        numbered = len(over_numbers) > 2 or header[:2] == ["0", "1"] or all(map(_YEAR.fullmatch, over_numbers))
        return not (numbered and len(steps) == 1 and min(steps) > 0)
    return True
