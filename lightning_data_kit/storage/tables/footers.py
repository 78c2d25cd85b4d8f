"""Notice the rows of a report that are not data: notes below the table, totals and subtotals."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.layout import Row
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Table

_MOST_ROWS = 30  # in a footer
_ROWS_COMPARED = 200
_MOST_MISSES = 5  # labels with "total" above no sum, after which the word is taken for data
_SUM = "totals?|totale|totaal|sum|summe|gesamt"
_TOTAL = re.compile(rf"((grand|sub)[ -]?)?({_SUM}|gesamtergebnis|average|mean)\W*", re.IGNORECASE)
_SUBTOTAL = re.compile(rf"\b((sub|zwischen)[ -]?)?({_SUM}|ergebnis)\b", re.IGNORECASE)
_NOTE = re.compile(
    r"((data )?sources?|(foot)?notes?|quelle|fuente|fonte|remarks?|legend)( \d)? ?[:.].*"
    r"|([*†‡©¹²³]+|\(?\d\)|\[\d\]) ?\w.*",
    re.IGNORECASE | re.DOTALL,
)


def is_marked_as_note(cell: str) -> bool:
    """Tell whether a cell begins as footnotes do."""
    return bool(_NOTE.fullmatch(cell))


def refuse_footer(table: Table, set_apart: int) -> None:
    """Refuse notes and totals at the end of a file, and say how many rows they take.

    Args:
        set_apart: The number of rows below the last blank row, if that is known.
    """
    notes = count = _notes_at_end(table, set_apart)
    while count < _MOST_ROWS and _ends_in_totals(table.slice(0, len(table) - count)):
        count += 1
    if count:
        first = table.slice(len(table) - count, 1)
        what = "a note below the table" if count == notes else "a totals row"
        them = "it" if count == 1 else "it and the rows below"
        raise DataError(
            f"{first.where(0)} looks like {what}: it begins with {next(iter(_filled(first).values()))[:80]!r}. "
            f"Leave {them} out with read_options={{'skipfooter': {count}}}, or keep {them} with 0."
        )


def refuse_subtotals(rows: Sequence[Row], options: ReadOptions, file: object) -> None:
    """Refuse rows within the table that have a label like "North Total" and the sum of the rows above."""
    found: list[Row] = []
    start = misses = 0
    for place, row in enumerate(rows):
        if misses < _MOST_MISSES and (label := next(filter(_SUBTOTAL.search, row.cells), "")):
            # A full row for "Total", beside those for "Male" and "Female", is data.
            stands_out = label.casefold() != "total" or row.cells.count("") > rows[place - 1].cells.count("")
            is_grand_total = bool(found) and start == place
            if is_grand_total or (stands_out and place - start > (not found) and _sums_up(row, rows[start:place])):
                found.append(row)
                start = place + 1
            else:
                misses += 1
    if len(found) > 1:
        above = sorted(line - 1 for line in options.skipped_lines)
        raise DataError(
            f"{file} line {found[0].line} looks like a subtotal, as do {len(found) - 1} more. Leave them out with "
            f"read_options={{'skiprows': {above + [row.line - 1 for row in found]}}}, or keep them with {above}."
        )


def _filled(row: Table) -> dict[str, str]:
    return {name: cell for name, cell in row.arrow.to_pylist()[0].items() if cell}


def _notes_at_end(table: Table, set_apart: int) -> int:
    """Count the last rows from the first note on. All have a cell or two, in a table that is wider."""
    sparse: list[dict[str, str]] = []
    for place in range(len(table) - 1, max(len(table) - 1 - _MOST_ROWS, 0), -1):
        filled = _filled(table.slice(place, 1))
        is_label = next(iter(filled.values()), "").endswith(":")
        if not 0 < len(filled) <= min(len(table.names) - 1 + is_label, 2) or len(table.names) == 1:
            break
        sparse.insert(0, filled)
    for count, filled in zip(range(len(sparse), 0, -1), sparse, strict=True):
        name, text = next(iter(filled.items()))
        above = table.slice(max(len(table) - count - _ROWS_COMPARED, 0), min(_ROWS_COMPARED, len(table) - count))
        others = above.text(name).drop_null().to_pylist()
        usual_width = sum(column.null_count < len(above) / 2 for column in above.arrow.columns)
        is_usual = usual_width <= len(filled) and not text.endswith(":")
        if is_usual or text in others or _TOTAL.fullmatch(text):
            continue
        is_prose = len(filled) == 1 and len(text.split()) > max((len(it.split()) for it in others), default=1) + 1
        is_apart = count == set_apart and not cells.looks_numeric(pa.array(filled.values(), pa.string())).any()
        if is_prose or is_apart or (is_marked_as_note(text) and not any(map(is_marked_as_note, others))):
            return count
    return 0


def _ends_in_totals(table: Table) -> bool:
    """Tell whether the last row is a word like "Total" and numbers, or its numbers are the sums of their columns."""
    if len(table) < 2:
        return False
    filled = _filled(table.slice(len(table) - 1, 1))
    numbers = list(itertools.compress(filled, cells.looks_numeric(pa.array(filled.values(), pa.string()))))
    if not numbers:
        return False
    name, label = next(iter(filled.items()))
    labeled = len(numbers) + list(filled.values()).count(label) == len(filled)  # a merged label fills several cells
    if _TOTAL.fullmatch(label) and labeled and table.text(name).to_pylist().count(label) == 1:
        return True
    telling = len(numbers) > 1 or len(filled) < len(table.names)  # one sum in a full row may be chance
    return telling and all(_ends_in_its_sum(table.try_numbers(name)[0], 4) for name in numbers)


def _sums_up(total: Row, rows: Sequence[Row]) -> bool:
    columns = zip(*(row.cells for row in (*rows, total)), strict=True)
    return any(_ends_in_its_sum(cells.as_numbers(pa.array(column), ".")[0], 1) for column in columns if column[-1])


def _ends_in_its_sum(values: NDArray[np.float64], least_terms: int) -> bool:
    above = values[:-1][np.isfinite(values[:-1])]
    return bool(np.count_nonzero(above) >= least_terms and values[-1] and np.isclose(above.sum(), values[-1], 1e-4, 0))
