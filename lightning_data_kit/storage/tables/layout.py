"""Find the header among the first rows of a text file or sheet, and notice rows that are not data."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Table

UNNAMED = "unnamed_"
"""What the name of a column starts with if its header cell is empty."""

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)


class Row(NamedTuple):
    """A row that is not blank."""

    line: int  # from 1
    cells: list[str]  # trimmed


class Layout(NamedTuple):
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
    used = len(_used(rows[len(rows) // 2 :]))
    for place, (_, row) in enumerate(rows[top:], top):
        filled = [cell for cell in row if cell]
        if 2 * len(filled) > used or (used == 2 and not row[0]):
            worded = not any(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in filled)
            return place if worded else top
    return top


def find_layout(rows: Sequence[Row], options: ReadOptions, file: object) -> Layout:
    """Name the columns, given the first rows of a file."""
    top = top_row(rows, options)
    if (names := options.column_names) is not None:
        line, row = rows[top]
        if [cell.casefold() for cell in row[: len(names)]] == [name.casefold() for name in names]:
            top += 1
        elif len(row) < len(names) or any(row[len(names) :]):
            raise DataError(f"column_names lists {len(names)} names, but {file} line {line} has {len(row)} cells.")
        return Layout(list(names), list(range(len(names))), top)
    (line, header), body = rows[top], rows[top + 1 :]
    if options.skiprows is None and _is_data(header, body):
        raise DataError(
            f"{file} seems to have no header: line {line} looks like data ({', '.join(header)[:80]}). Name the "
            "columns with column_names=[...]. If it is the header, pass read_options={'skiprows': 0}."
        )
    columns = sorted(place for place in _used(rows[top:]) if place < len(header))
    if len(columns) > 2 and 2 * sum(not header[place] for place in columns) > len(columns):
        raise DataError(
            f"{file} line {line} names few of the columns. If it is a title, skip it with "
            f"read_options={{'skiprows': {line}}}. If there is no header, pass column_names=[...]."
        )
    return Layout([header[place] or f"{UNNAMED}{place + 1}" for place in columns], columns, top + 1)


def refuse_totals(table: Table) -> None:
    """Refuse a last row that is a word like "Total" and numbers, or whose numbers are the sums of their columns."""
    if len(table) < 2:
        return
    last = table.slice(len(table) - 1, 1)
    filled = {name: cell for name, cell in last.arrow.to_pylist()[0].items() if cell}
    numbers = list(itertools.compress(filled, cells.looks_numeric(pa.array(filled.values(), pa.string()))))
    if not numbers:
        return
    (name, label), *others = filled.items()
    named = _TOTAL.fullmatch(label) and len(numbers) == len(others) and table.text(name).to_pylist().count(label) == 1
    telling = len(numbers) > 1 or len(filled) < len(table.names)  # one sum in a full row may be chance
    if named or (telling and all(_ends_in_its_sum(table.try_numbers(name)[0]) for name in numbers)):
        raise DataError(
            f"{last.where(0)} looks like a totals row: it begins with {label!r}. Leave it out with "
            "read_options={'skipfooter': 1}, or keep it with 0."
        )


def refuse_second_header(table: Table) -> None:
    """Refuse a row that repeats the names, as files that were joined end to end do."""
    rows = np.arange(len(table))
    for name, column in zip(table.names, table.arrow.columns, strict=True):
        if len(rows) and not name.startswith(UNNAMED):
            column = column if len(rows) == len(table) else column.take(rows)
            rows = rows[np.asarray(pc.equal(column, name).fill_null(False))]
    if len(rows) and sum(not name.startswith(UNNAMED) for name in table.names) > 1:
        raise DataError(f"{table.where(rows[0])} repeats the header. Remove it, or pass the files that were joined.")


def _ends_in_its_sum(values: NDArray[np.float64]) -> bool:
    above = values[:-1][np.isfinite(values[:-1])]
    return bool(np.count_nonzero(above) > 3 and values[-1] and np.isclose(above.sum(), values[-1], 1e-4, 0))


def _used(rows: Sequence[Row]) -> set[int]:
    return {place for row in rows for place, cell in enumerate(row.cells) if cell}


def _is_data(header: list[str], body: Sequence[Row]) -> bool:
    """Tell whether a would-be header has numbers over all columns of numbers, or else its columns' own words."""
    below = zip(*(row.cells for row in body if len(row.cells) >= len(header) and row.cells != header), strict=False)
    columns = [
        (cell, [value for value in column if value]) for cell, column in zip(header, below, strict=False) if cell
    ]
    over_numbers = [cell for cell, column in columns if column and all(map(_NUMBER.fullmatch, column))]
    if not over_numbers:
        return 2 * sum(column.count(cell) > 1 for cell, column in columns) >= max(len(columns), 2)
    if not all(map(_NUMBER.fullmatch, over_numbers)):
        return False
    if len(over_numbers) > 1 and all(cell.isdecimal() for cell in over_numbers):  # 0, 1, 2 or years are names
        steps = set(np.diff(np.array(over_numbers, float)))
        numbered = len(over_numbers) > 2 or header[:2] == ["0", "1"] or all(map(_YEAR.fullmatch, over_numbers))
        return not (numbered and len(steps) == 1 and min(steps) > 0)
    return True
