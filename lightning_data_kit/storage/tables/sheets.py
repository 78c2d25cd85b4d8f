"""One sheet of a workbook, as its user sees it."""

import datetime
import functools
import itertools
import zipfile
from collections.abc import Generator
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from lightning_data_kit.errors import DataError, first_few, suggestion
from lightning_data_kit.storage.tables import cells, footers, limits, sheet_xml
from lightning_data_kit.storage.tables.files import RowFile
from lightning_data_kit.storage.tables.layout import Row, used_columns
from lightning_data_kit.storage.tables.merged_cells import unmerged
from lightning_data_kit.storage.tables.sheet_xml import Cell

_DAMAGED = (CalamineError, ElementTree.ParseError, KeyError, StopIteration)


class _Sheet(NamedTuple):
    rows: list[Row]
    has_fractions: bool  # stored as numbers
    uncalculated: dict[Cell, str]


class SheetFile(RowFile):
    """One sheet of a workbook: by default the first visible one that has more than one column."""

    @functools.cached_property
    def decimal(self) -> cells.Decimal:
        return "." if self._sheet.has_fractions else self._shown_decimal("point")

    @property
    def rows_set_apart(self) -> int:
        """The number of data rows below the last blank row, or 0 if the data has none."""
        lines = [row.line for row in self._sheet.rows[self.layout.first :]]
        skipped = self.options.skipped_lines
        steps = enumerate(itertools.pairwise(reversed(lines)), 1)
        return next((count for count, (line, above) in steps if set(range(above + 1, line)) - skipped), 0)

    def rows(self) -> Generator[Row, None, None]:
        yield from self._sheet.rows

    def blocks(self) -> Generator[pa.Table, None, None]:
        body = self._sheet.rows[self.layout.first :]
        kept = body[: max(len(body) - (self.options.skipfooter or 0), 0)]
        if self.options.empty_formulas is None:
            self._refuse_uncalculated({row.line for row in kept})
        if self.options.skiprows is None or isinstance(self.options.skiprows, int):
            footers.refuse_subtotals(kept, self.options, self)
        yield from super().blocks()

    def _refuse_uncalculated(self, lines: set[int]) -> None:
        if names := [name for (row, _), name in self._sheet.uncalculated.items() if row + 1 in lines]:
            raise DataError(
                f"{self} has formulas that were never calculated:{first_few(names, len(names))}\nOpen and save it in "
                "Excel or LibreOffice, or pass read_options={'empty_formulas': True} to read them as missing values."
            )

    @functools.cached_property
    def _sheet(self) -> _Sheet:
        with self.open() as file:
            try:
                values, merged, uncalculated = self._read(file)
            except _DAMAGED as error:
                cause = "a part of it is missing" if isinstance(error, KeyError | StopIteration) else error
                raise DataError(f"Could not read {self} as a workbook: {cause}") from None
        grid, skipped = [list(map(_text, row)) for row in values], self.options.skipped_lines
        for row, column in uncalculated if self.options.empty_formulas else ():
            if row < len(grid) and column < len(grid[row]):
                grid[row][column] = ""
        rows = [Row(line, row) for line, row in enumerate(grid, 1) if line not in skipped and any(row)]
        if footer := self.options.skipfooter:  # a note beside the table must not add a column
            used = used_columns(rows[:-footer])
            for _, texts in rows[-footer:] if used else ():
                texts[:] = [cell if column in used else "" for column, cell in enumerate(texts)]
        has_fractions = any(isinstance(value, float) and value % 1 for row in values for value in row)
        return _Sheet(
            unmerged(rows, merged, grid, self.options) if rows and merged else rows, has_fractions, uncalculated
        )

    def _read(self, file: IO[bytes]) -> tuple[list[list[Any]], list[tuple[Cell, Cell]], dict[Cell, str]]:
        """Return the sheet's values, merged ranges and uncalculated formulas."""
        if zipped := zipfile.is_zipfile(file):
            limits.check_workbook(file, self)
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        name = self._sheet_name(book)
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except MergedCellsNotSupported:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            merged = list(sheet_xml.ods_merged_ranges(zipfile.ZipFile(file), name))
        uncalculated = sheet_xml.uncalculated_formulas(zipfile.ZipFile(file), name) if zipped else {}
        return sheet.to_python(skip_empty_area=False), merged, uncalculated

    def _sheet_name(self, book: CalamineWorkbook) -> str:
        names, wanted = book.sheet_names, self.options.sheet_name
        if wanted is None:
            visible = [it.name for it in book.sheets_metadata if it.visible == SheetVisibleEnum.Visible]
            wide = (name for name in visible if book.get_sheet_by_name(name, load_merged_cells=False).width > 1)
            wanted = visible[0] if len(visible) == 1 else next(wide, visible[0] if visible else 0)
        if (name := dict(enumerate(names)).get(wanted, wanted)) not in names:  # type: ignore[arg-type]
            raise DataError(f"{self} has no sheet {wanted!r}. {suggestion(str(wanted), names)}")
        return str(name)


def _text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime.date) else cells.trimmed_text(value)
