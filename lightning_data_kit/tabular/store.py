"""A table parsed once into compact parts, in memory or on a shelf, from which one column can be read at a time."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.storage.tables import Table, TableData, cells
from lightning_data_kit.storage.tables.table import Run
from lightning_data_kit.tabular.shelf import Shelf, key_of

CELLS_IN_A_PART = 1 << 22
PARTS_IN_MEMORY = 4

_THREADED_FROM = 1 << 13  # rows
_MOST_THREADS = 8

T = TypeVar("T")


def for_columns(work: Callable[[Any], T], columns: Iterable[Any], rows: int) -> list[T]:
    """Do the same work for each column, in threads where that pays. Arrow and NumPy release the GIL."""
    if rows < _THREADED_FROM:
        return list(map(work, columns))
    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        try:
            return list(pool.map(work, columns))
        finally:
            pool.shutdown(cancel_futures=True)


class Store:
    """A table's cells. Text that is all numbers is held as numbers, and other text as a dictionary.

    Args:
        missing: Markers that do not keep a column from being held as numbers.
        as_text: Hold this column alone, and as text.

    Attributes:
        names: The columns.
        runs: Where each part's rows came from.
        rounded: The columns that are held as numbers whose spelling is lost, as that of 1.10 is.
        declared: The columns whose own type says that they are categories.
        typed: The columns that did not come as text.
        key: Names the table on the shelf, or is ``None`` if it is in memory.
    """

    def __init__(self, data: TableData, shelf: Shelf, missing: Sequence[str], as_text: str | None = None) -> None:
        self.names: list[str] = []
        self.runs: list[list[Run]] = []
        self.rounded: set[str] = set()
        self.declared: set[str] = set()
        self.typed: set[str] = set()
        self.key: str | None = None
        self._parts: list[dict[str, Any]] = []  # arrays, or their spans in the file
        files = [(file.location.url, *file.entry) for file in data.files]
        key = key_of(files, data.options, missing, as_text)
        parts = self._compact_parts(data, missing, as_text)
        if not (files and shelf.has(key)):
            self._parts = list(itertools.islice(parts, PARTS_IN_MEMORY + 1 if files else None))
            if not files or len(self._parts) <= PARTS_IN_MEMORY:
                return
        self.key, self._folder = key, shelf.get(key, lambda folder: self._write(folder, parts, data))
        index = json.loads((self._folder / "index.json").read_text())
        self.names, self._parts = index["names"], index["parts"]
        self.rounded, self.declared, self.typed = map(set, index["marked"])
        self.runs = [[Run(data.files[file], *rest) for file, *rest in runs] for runs in index["runs"]]

    def cells(self, part: int, name: str) -> Table:
        """Return one column of one part."""
        held = self._parts[part].get(name)
        if held is None:
            held = pa.nulls(sum(run.length for run in self.runs[part]))
        elif self.key:
            with pa.OSFile(os.fspath(self._folder / "cells")) as file:
                held = pa.ipc.open_stream(file.read_at(held[1], held[0])).read_next_batch().column(0)
        return Table(pa.table([held], [name]), self.runs[part])

    def _compact_parts(self, data: TableData, missing: Sequence[str], as_text: str | None) -> Iterator[dict[str, Any]]:
        parts = data.parts(CELLS_IN_A_PART)
        for table in _read_ahead(parts) if data.files else parts:
            names = [name for name in table.names if as_text in (None, name)]
            self.names = list(dict.fromkeys(self.names + names))
            self.runs.append(table.runs)
            yield dict(zip(names, self._compact(table, names, missing, bool(as_text)), strict=True))

    def _compact(self, table: Table, names: list[str], missing: Sequence[str], as_text: bool) -> list[pa.Array]:
        marks = {run.decimal for run in table.runs}
        decimal = None if as_text else marks.pop() if len(marks) == 1 else "." if marks == {".", "point"} else None

        def compact(name: str) -> pa.Array:
            whole = table.column(name)
            column = whole.chunk(0) if whole.num_chunks == 1 else whole.combine_chunks()
            if pa.types.is_dictionary(column.type):
                self.declared.add(name)
            elif not cells.is_text(column.type):
                self.typed.add(name)
                return column
            text = cells.as_text(column)
            if text.null_count == len(text):
                return pa.nulls(len(text))
            if decimal and name not in self.declared and (found := _numbers(text, decimal, missing)) is not None:
                if pa.types.is_floating(found.type):
                    self.rounded.add(name)
                return found
            coded = text.dictionary_encode()
            return pa.DictionaryArray.from_arrays(_narrow(coded.indices), coded.dictionary, safe=False)

        return for_columns(compact, names, len(table))

    def _write(self, folder: Path, rest: Iterator[dict[str, Any]], data: TableData) -> None:
        spans = []
        first = (self._parts.pop(0) for _ in range(len(self._parts)))
        with pa.OSFile(os.fspath(folder / "cells"), "wb") as file:
            for part in itertools.chain(first, rest):
                spans.append({name: _append(file, column) for name, column in part.items()})
        numbers = {id(file): number for number, file in enumerate(data.files)}
        runs = [[(numbers[id(run.origin)], *run[1:]) for run in runs] for runs in self.runs]
        marked = [sorted(names) for names in (self.rounded, self.declared, self.typed)]
        index = {"names": self.names, "marked": marked, "runs": runs, "parts": spans}
        (folder / "index.json").write_text(json.dumps(index))


def _read_ahead(tables: Iterator[Table]) -> Iterator[Table]:
    """Yield each table while a thread reads the next."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, tables, None)
        while (table := coming.result()) is not None:
            coming = pool.submit(next, tables, None)
            yield table


def _append(file: pa.OSFile, column: pa.Array) -> tuple[int, int]:
    """Write a column as an Arrow stream, and return its start and size."""
    start, batch = file.tell(), pa.record_batch([column], [""])
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return start, file.tell() - start


def _numbers(text: pa.Array, decimal: cells.Decimal, missing: Sequence[str]) -> pa.Array | None:
    """Return text as integers if that loses nothing, else as floats, or ``None`` if it may be codes or words."""
    numbers = plain = cells.plain_numbers(text, decimal)
    if plain is None and cells.plain_numbers(cells.without(text[:64], missing, gap_words=True), decimal) is not None:
        numbers = cells.plain_numbers(cells.without(text, missing, gap_words=True), decimal)
    if numbers is None or numbers.null_count == len(numbers) or cells.has_padded_integer(text):
        return None
    characters = cells.characters(text)
    if plain is None or characters.max() > ord("9") or characters.min() < ord("-") or (characters == ord(".")).any():
        return numbers
    return _narrow(numbers.cast(pa.int64())) if pc.max(pc.abs(numbers)).as_py() < 2**53 else None


def _narrow(integers: pa.Array) -> pa.Array:
    least, most = (bound or 0 for bound in pc.min_max(integers).as_py().values())
    return integers.cast(pa.from_numpy_dtype(np.min_scalar_type(min(least, -most - 1))), safe=False)
