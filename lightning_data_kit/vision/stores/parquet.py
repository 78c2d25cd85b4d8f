"""Parquet files with embedded images, local or remote.

Parquet has no cheap way to one cell. So a row group is streamed whole into the disk cache when it is first needed, all
the processes of a machine read its cells from there, and an epoch works through a few row groups at a time.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.order.hashing import derive, keyed
from lightning_data_kit.order.orders import Order, Pick, listed, permutation
from lightning_data_kit.storage.cache import build_once, cache_folder, cached_value
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.room import Room
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.tables import TableData, limits
from lightning_data_kit.storage.tables.formats import ParquetFile
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tars.copies import local_copy
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.stores.cells import CellStore, has_images, holds_files, picture_columns
from lightning_data_kit.vision.stores.request import StoreRequest

WINDOW = 1 << 30
"""About how many bytes of row groups are shuffled together. Orders depend on it."""

_SUFFIXES = (".parquet", ".pq", ".parq")
_ROWS_AT_ONCE = 16
_BYTES_AT_ONCE = 4 << 20


class _File(NamedTuple):
    """A Parquet file, the file to read in its place, and its footer."""

    given: Tar
    readable: Tar
    footer: pq.FileMetaData

    @classmethod
    def of(cls, file: Tar) -> "_File":
        readable = file if file.serves_ranges() else local_copy(file, False)
        with _reported(file), readable.open(1) as stream:
            footer = pq.read_metadata(stream)
        limits.check_expansion(sum(group.total_byte_size for group in _groups(footer)), file.size, file)
        return cls(file, readable, footer)

    def batches(self, rows: int, columns: list[str], groups: list[int] | None = None) -> Iterator[pa.RecordBatch]:
        with _reported(self.given), self.readable.open(1) as stream:
            file = pq.ParquetFile(stream, metadata=self.footer, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
            yield from file.iter_batches(rows, groups, columns, use_threads=False)
            self.readable.check_version()


class ParquetStore(CellStore):
    """The rows of some Parquet files that have the same columns."""

    def __init__(self, files: list[_File], request: StoreRequest) -> None:
        first, schema = files[0].given, files[0].footer.schema.to_arrow_schema()
        if other := next(
            (it for it in files if set(it.footer.schema.to_arrow_schema().names) != set(schema.names)), None
        ):
            raise DataError(f"{other.given} has other columns than {first}. Pass the files of one dataset.")
        self._files, self._pictures = files, picture_columns(schema, request, first)
        self._other_names = [field.name for field in schema if not holds_files(field.type)]
        self._cache, self._most_bytes = request.cache, max(request.disk_cache_gb * 2**30, 4 * WINDOW)
        groups = [(at, *each) for at, file in enumerate(files) for each in enumerate(_groups(file.footer))]
        self._groups = [(at, number) for at, number, _ in groups]
        self._edges = np.cumsum([0, *(group.num_rows for *_, group in groups)])
        self._bytes = np.array([group.total_byte_size for *_, group in groups], np.int64)
        described = json.loads((files[0].footer.metadata or {}).get(b"huggingface", "{}"))
        folder = os.path.dirname(first.location.url) if first.location.is_local else None
        key = " ".join(file.given.key for file in files)
        features = described.get("info", {}).get("features")
        super().__init__(request, key, int(self._edges[-1]), self._pictures, features, folder)

    @property
    def is_local(self) -> bool:
        return all(file.readable.location.is_local for file in self._files)

    def cell(self, index: int, role: str) -> Any:
        group = self._group_of(index)
        batch, row = divmod(int(index - self._edges[group]), _ROWS_AT_ONCE)

        def load(path: Path) -> Any:
            with pa.memory_map(str(path)) as file:
                return pa.ipc.open_file(file).get_batch(batch)[self._pictures[role]][row].as_py()

        with contextlib.suppress(OSError, ValueError):  # without the lock, which is needed only to write it
            os.utime(path := self._paths[group])
            return load(path)
        return build_once(self._paths[group], functools.partial(self._unpack, group), load)

    def other_columns(self) -> pa.Table:
        if not self._other_names:
            return pa.table({})
        files = [file for file in self._files if file.footer.num_rows]
        found = concurrently(self._other_columns_of, files, threads=not self.is_local)
        parts = progress(found, "Reading labels", len(files), "file")
        try:
            return pa.concat_tables(list(parts), promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"{self.place(0)} and the files given with it differ in a column's type: {error}") from None

    def shuffled(self, ids: Order, batch_size: int, key: int) -> Order:
        """Shuffle the row groups, cut them into even windows, and shuffle the rows of each window."""
        order = listed(permutation(len(self._groups), derive(key, "row groups")))
        total = max(int(self._bytes.sum()), 1)
        windows = np.empty(len(order), np.int64)
        windows[order] = (np.cumsum(self._bytes[order]) - self._bytes[order]) * -(-total // WINDOW) // total
        own = listed(ids)
        groups = np.searchsorted(self._edges, own, "right") - 1
        return Pick(ids, np.lexsort([keyed(key, own), windows[groups]]))

    def place(self, index: int) -> str:
        return str(self._files[self._groups[self._group_of(index)][0] if self._edges[-1] else 0].given)

    def origins(self) -> list[str]:
        return [file.given.location.origin for file in self._files]

    def _group_of(self, index: int) -> int:
        return int(self._edges.searchsorted(index, "right")) - 1

    @functools.cached_property
    def _paths(self) -> list[Path]:
        folder, keys = self._cache.folder("row-groups"), [file.given.key for file in self._files]
        return [folder / f"{derive(keys[at], number, str(self._pictures)):016x}.rows1" for at, number in self._groups]

    def _unpack(self, group: int, path: Path) -> None:
        (at, number), size = self._groups[group], int(self._bytes[group])
        room = Room(path.parent, "row-groups", time.time(), max(self._most_bytes, size))
        with room.lock():
            if not room.claim(size):
                raise DataError(
                    f"{path.parent} has no room for a row group of {self._files[at].given} ({size / 2**20:,.0f} MiB). "
                    "Pass a folder on a larger disk as cache=, or write the file with a smaller row_group_size."
                )
        batches = self._files[at].batches(_ROWS_AT_ONCE, list(self._pictures.values()), [number])
        first = next(batches)
        with pa.ipc.new_file(str(path), first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)

    def _other_columns_of(self, file: _File) -> pa.Table:
        def save(table: pa.Table, path: Path) -> None:
            pq.write_table(table, path)

        def read() -> pa.Table:
            return pa.Table.from_batches(file.batches(1 << 14, self._other_names))

        path = cache_folder("row-groups") / f"{derive(file.given.key):016x}.rows1"
        return cached_value(path, read, save, lambda path: pq.ParquetFile(path).read())


def open_parquet(request: StoreRequest) -> ParquetStore | None:
    """Open Parquet files, unless they hold no images. Beside tars they are only notes about those."""
    names = [name.lower() for name in request.file_names]
    if not any(name.endswith(_SUFFIXES) for name in names) or any(map(TAR_ENDING.search, names)):
        return None
    listed_files = TableData(request.data, request.storage_options, ReadOptions()).files
    found = [Tar(it.location.at(it.entry.name), *it.entry[1:]) for it in listed_files if isinstance(it, ParquetFile)]
    if not found:
        return None
    first = _File.of(found[0])
    may_be_a_table = request.needs_catalog or request.may_name_files
    if may_be_a_table and not has_images(first.footer.schema.to_arrow_schema(), request):
        return None
    if len({file.location.identity for file in found}) < len(found):
        raise DataError(f"{found[0]} or a file beside it is given twice, so an epoch would repeat its samples.")
    return ParquetStore([first, *concurrently(_File.of, found[1:], threads=not found[0].location.is_local)], request)


def _groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return list(map(footer.row_group, range(footer.num_row_groups)))


@contextlib.contextmanager
def _reported(file: Tar) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Could not read {file}: {error}") from None
