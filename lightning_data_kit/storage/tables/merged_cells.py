"""Give each cell of a merged range the value that the range shows."""

import bisect
from collections import Counter
from collections.abc import Sequence

from lightning_data_kit.storage.tables.layout import Row, is_worded, top_row, used_columns
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.sheet_xml import Cell


def unmerged(
    rows: list[Row], ranges: Sequence[tuple[Cell, Cell]], grid: list[list[str]], options: ReadOptions
) -> list[Row]:
    """Fill the merged ranges in place, and return the rows with a header of two levels made one.

    A row or column with nothing of its own only makes its neighbor larger, and stays empty. Titles, notes and the
    header do not spread sideways.

    Args:
        rows: Those of the sheet that are not blank or skipped.
        grid: All of its cells.
    """
    lines, used = [row.line - 1 for row in rows], sorted(used_columns(rows))
    spans: list[tuple[int, list[int]]] = []  # a place in rows, and the columns that one value covers there
    for (top, left), (bottom, right) in sorted(ranges, reverse=True):  # pandas lets those of ODS files overlap
        if top < len(grid) and left < len(grid[top]) and (value := grid[top][left]):
            columns = used[bisect.bisect(used, left) : bisect.bisect(used, right)]
            for place in range(bisect.bisect_left(lines, top), bisect.bisect(lines, bottom)):
                rows[place].cells[left] = rows[place].cells[left] or value
                if columns:
                    spans.append((place, [left, *columns]))
    header = top_row(rows, options)
    first = header + (options.column_names is None)
    dropped = None
    for upper in (header - 1, header) if options.column_names is None else ():
        groups = [columns for place, columns in spans if place == upper]
        if groups and upper + 1 < len(rows) and _names_the_columns(rows[upper + 1], rows[upper], groups):
            rows[upper + 1] = _joined_header(rows[upper], rows[upper + 1], groups)
            first, dropped = upper + 2, upper
            break
    for place, (left, *others) in spans:
        if place >= first and sum(map(bool, row := rows[place].cells)) > 1:
            for column in others:
                row[column] = row[column] or row[left]
    return [row for place, row in enumerate(rows) if place != dropped]


def _names_the_columns(lower: Row, upper: Row, groups: list[list[int]]) -> bool:
    """Tell whether a row has a name below each part of the merged cells above it, and nothing new below the others."""
    grouped = {column for columns in groups for column in columns}
    pairs = [pair for column, pair in enumerate(zip(upper.cells, lower.cells, strict=True)) if column not in grouped]
    return (
        lower.line == upper.line + 1
        and is_worded(lower.cells)
        and all(lower.cells[column] for column in grouped)
        and all(above == below or not (above and below) for above, below in pairs)
    )


def _joined_header(upper: Row, lower: Row, groups: list[list[int]]) -> Row:
    """Take the lower names, and put the group's name before those that repeat."""
    names = [below or above for above, below in zip(upper.cells, lower.cells, strict=True)]
    counts = Counter(names)
    for columns in groups:
        for column in columns:
            if counts[names[column]] > 1:
                names[column] = f"{upper.cells[columns[0]]} {names[column]}"
    return Row(lower.line, names)
