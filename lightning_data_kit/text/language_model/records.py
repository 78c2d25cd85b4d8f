"""Documents that are the rows of a table, as in JSON Lines, Parquet or a Hugging Face dataset."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import inform
from lightning_data_kit.storage.tables import Table, TableData, cells
from lightning_data_kit.storage.tables.files import TableFile, suffixes
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.text.files import folder_of, text_files

_RECORDS = (".jsonl", ".ndjson", ".parquet", ".pq", ".parq", ".arrow", ".feather")
_PROSE = (".txt", ".text", ".md", ".rst", ".tex")  # a script or a checksum beside records is no data
_ROWS_AT_ONCE = 1 << 10


class TextRecords:
    """A column of text, read a block at a time. Rows without any text are no documents.

    Args:
        text: The column. By default the one called ``text``, or else the only one.
    """

    def __init__(self, table: TableData, text: str | None) -> None:
        self.table, self.text = table, text

    def __iter__(self) -> Iterator[str]:
        return (text for texts in self.blocks() for text in texts)

    def blocks(self) -> Iterator[list[str]]:
        """Yield the documents in order, some at a time."""
        empty = 0
        for block in self.table.blocks():
            column = block.column(name := self._column_of(block))
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if not (cells.is_text(kind) or pa.types.is_null(kind)):
                raise DataError(f"Column {name!r} of {self.table.origin} must hold text, not {kind}.")
            for start in range(0, len(column), _ROWS_AT_ONCE):
                rows = column[start : start + _ROWS_AT_ONCE].to_pylist()
                yield (texts := [text for text in rows if text])
                empty += len(rows) - len(texts)
        if empty:
            inform(f"Left out {empty:,} rows of {self.table.origin} that have no text in {name!r}.")

    def _column_of(self, block: Table) -> str:
        if self.text is not None or "text" in map(str.casefold, block.names):
            return self.text or "text"
        if len(block.names) > 1:
            raise DataError(f"Pass text=, the column of text: one of {', '.join(map(repr, block.names))}.")
        return block.names[0]


def documents_of(
    data: Any, text: str | None, encoding: str | None, storage_options: dict[str, Any] | None
) -> TextRecords | list[TableFile]:
    """Return the rows of a table, or else files of plain text."""
    paths = data if isinstance(data, list | tuple) else [data]
    if text is None and all(isinstance(path, str | os.PathLike) for path in paths):
        files = text_files(data, encoding, storage_options)
        plain = [file for file in files if suffixes(str(file))[0] not in (*_RECORDS, ".json")]
        has_records = any(suffixes(str(file))[0] in _RECORDS for file in files)
        if not files or (plain and not has_records):  # among source code, a .json is text too
            return files
        if prose := [file for file in plain if suffixes(str(file))[0] in _PROSE]:
            raise DataError(f"{prose[0]} is plain text, but other files hold records. Pass the files of one form.")
    data = folder_of(data, storage_options) or data
    return TextRecords(TableData(data, storage_options, ReadOptions.of(encoding, None, None)), text)
