"""Parquet, Arrow and JSON Lines files, and the choice of a file's format."""

import contextlib
import io
import itertools
import json
from collections.abc import Generator, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells, limits
from lightning_data_kit.storage.tables.delimited import DelimitedFile
from lightning_data_kit.storage.tables.files import TableFile
from lightning_data_kit.storage.tables.frames import no_rows
from lightning_data_kit.storage.tables.sheets import SheetFile

_CELLS_AT_ONCE = 1 << 20


class ParquetFile(TableFile):
    """A Parquet file."""

    def blocks(self) -> Generator[pa.Table, None, None]:
        with self.open() as file:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)
            schema, groups = parquet.schema_arrow, map(parquet.metadata.row_group, range(parquet.num_row_groups))
            limits.check_expansion(sum(group.total_byte_size for group in groups), file.seek(0, io.SEEK_END), self)
            batches = parquet.iter_batches(max(_CELLS_AT_ONCE // _values_in_a_row(parquet), 1024))
            for block in itertools.chain([no_rows(schema)], map(pa.table, batches)):
                block.validate(full=True)
                yield block


def _values_in_a_row(parquet: pyarrow.parquet.ParquetFile) -> int:
    """Count the cells of an average row, with each item of a list."""
    if not parquet.num_row_groups:
        return 1
    group = parquet.metadata.row_group(0)
    values = sum(group.column(place).num_values for place in range(group.num_columns))
    return int(max(values // max(group.num_rows, 1), group.num_columns, 1))


class ArrowFile(TableFile):
    """An Arrow IPC or Feather file."""

    def blocks(self) -> Generator[pa.Table, None, None]:
        with self.open() as file:
            reader = pa.ipc.open_file(file)
            yield no_rows(reader.schema)
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # Arrow trusts a file's offsets
                yield pa.table(batch)


class JsonFile(TableFile):
    """One JSON object on each line, or one array of objects. A key that an object lacks is an empty cell."""

    def blocks(self) -> Generator[pa.Table, None, None]:
        with contextlib.closing(self._records()) as records:
            if not (some := _next_records(records)):
                raise DataError(f"{self} is empty.")
            while some:
                yield self._block(some)
                some = _next_records(records)

    def where(self, row: int) -> str:
        with contextlib.closing(self._records()) as records:
            return f"{self} {next(itertools.islice(records, row, None))[0]}"

    def _block(self, records: list[dict[str, Any]]) -> pa.Table:
        keys = dict.fromkeys(itertools.chain.from_iterable(records))
        if not keys or len(keys) * len(records) > limits.MOST_CELLS:
            raise DataError(
                f"{self} is not a table: {len(records):,} of its objects have {len(keys):,} different keys."
            )
        columns = [cells.column_of([record.get(key) for record in records]) for key in keys]
        kinds = [column.type for column in columns]
        for _ in range(limits.MOST_NESTING):
            kinds = [kind.field(place).type for kind in kinds for place in range(kind.num_fields)]
        if kinds:
            raise DataError(f"{self} is nested over {limits.MOST_NESTING} levels deep, the limit.")
        return pa.table(columns, [key.encode(errors="replace").decode() for key in keys])

    def _records(self) -> Generator[tuple[str, dict[str, Any]], None, None]:
        with self.open_text() as stream:
            is_array = stream.read(1 << 12).lstrip().startswith("[")
        with self.open_text() as stream:
            for number, line in enumerate([stream.read()] if is_array else self.lines(stream), 1):
                if line.isspace():
                    continue
                try:
                    value = json.loads(line.rstrip())
                except json.JSONDecodeError as error:
                    raise DataError(f"{self} line {number + error.lineno - 1} is not JSON: {error.msg}.") from None
                except (RecursionError, ValueError):
                    raise DataError(
                        f"{self} line {number} is nested too deep, or has a number with too many digits."
                    ) from None
                listed = ((f"item {index}", item) for index, item in enumerate(value))
                for place, record in listed if is_array else [(f"line {number}", value)]:
                    if not isinstance(record, dict):
                        raise DataError(f"{self} {place} must be a JSON object with a key for each column.")
                    yield place, record


def _next_records(records: Iterable[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """Take the next objects, up to about as many cells as a block has."""
    some: list[dict[str, Any]] = []
    count = items = 0
    for _, record in records:
        if not some:
            items = sum(len(value) for value in record.values() if isinstance(value, list))
        some.append(record)
        if (count := count + len(record) + items + 1) >= _CELLS_AT_ONCE:
            break
    return some


FORMATS: dict[str, type[TableFile]] = {
    **dict.fromkeys(["csv", "tsv", "tab"], DelimitedFile),
    **dict.fromkeys(["parquet", "pq", "parq"], ParquetFile),
    **dict.fromkeys(["arrow", "feather"], ArrowFile),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JsonFile),
    **dict.fromkeys(["xlsx", "xlsm", "xlsb", "xls", "ods"], SheetFile),
}
"""The class for each suffix. A file with any other is taken for delimited text."""
