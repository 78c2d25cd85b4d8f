"""A table parsed once into compact parts, in memory or in the cache, from which one column is read at a time."""

import itertools
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.messages import progress, working
from lightning_data_kit.storage.tables import Table, TableData, cells
from lightning_data_kit.storage.tables.table import Origin, RowSpan
from lightning_data_kit.tabular.cache import TableCache
from lightning_data_kit.tabular.faults import Faults
from lightning_data_kit.tabular.mapped import MappedArray, append

CELLS_IN_A_PART = 1 << 22
PARTS_IN_MEMORY = 4

_THREADED_FROM = 1 << 13  # rows
_MOST_THREADS = 8
_LONG_FROM = 16  # numbers in a list
_PRINTED_NUMBERS = re.compile(r"\s*(array\(|tensor\()?[\[{]+\s*(np\.\w+\()?[-+]?\.?\d")

T = TypeVar("T")
ArraySpecs = dict[str, tuple[tuple[int, ...], np.dtype]]


def for_columns(work: Callable[[Any], T], columns: Iterable[Any], rows: int) -> list[T]:
    """Do the same work for each column, in threads where that pays. Arrow and NumPy release the GIL."""
    if rows < _THREADED_FROM:
        return list(map(work, columns))
    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        return list(pool.map(work, columns))


class TableStore:
    """A table's cells, and what is made from them. Text that is all numbers is held as numbers, other text as codes.

    Args:
        missing: Markers that do not keep a column from being held as numbers.
        only: Hold this column alone, and as text.
        counts_items: Count each number of a long list as a cell, in cutting the parts.

    Attributes:
        names: The columns, in order.
        edges: The row at which each part begins, and the number of rows.
        declared: The columns whose own type says that they are categories.
        typed: The columns that did not come as text.
        long_lists: The columns that begin with a long list of numbers, and its length.
        faults: Where bad cells are noted, if they are not to be refused.
    """

    def __init__(
        self,
        data: TableData,
        cache: TableCache,
        missing: Sequence[str],
        only: str | None = None,
        counts_items: bool = True,
    ) -> None:
        self.data, self._cache, self._missing, self._only, self._counts_items = data, cache, missing, only, counts_items
        files = [file.location.key_of(file.entry) for file in data.files]
        self._key: object = (files, data.options, missing, only, counts_items)
        self.long_lists: dict[str, int] = {}
        self.faults: Faults | None = None
        self.declared: set[str] = set()
        self.typed: set[str] = set()
        self._rounded: set[str] = set()  # held as floats, which have lost the spelling of 1.10
        self._texts: dict[str, TableStore] = {}  # those of them that have been read again
        self._runs: list[list[RowSpan]] = []  # where each part's rows came from
        self._parts: list[dict[str, Any]] = []  # each part's arrays, or their spans in the cached file
        self._folder: Path | None = None
        parts, cached = self._compacted_parts(), bool(data.files) and cache.has(self._key)
        may_spill = bool(data.files) or data.is_lazy
        if not cached:
            self._parts = list(itertools.islice(parts, PARTS_IN_MEMORY + 1 if may_spill else None))
        if cached or (may_spill and len(self._parts) > PARTS_IN_MEMORY):
            self._open(cache.get(self._key, lambda folder: self._write(folder, parts)))
        self.names = dict.fromkeys(itertools.chain.from_iterable(self._parts))
        self.edges = [0, *itertools.accumulate(sum(run.length for run in runs) for runs in self._runs)]

    @property
    def on_disk(self) -> bool:
        """Whether the table is in the cache, and not in memory."""
        return self._folder is not None

    @property
    def width(self) -> int:
        """The cells in a row, with the numbers of long lists."""
        return len(self.names) + sum(self.long_lists.values())

    @property
    def has_decimal_comma(self) -> bool:
        """Whether all of its files write numbers with a decimal comma."""
        return {run.decimal for runs in self._runs for run in runs} == {","}

    def note_faults(self, faults: Faults) -> None:
        """Note bad cells from now on. What is made in spite of them is kept apart, where no run will find it."""
        self.faults, self._cache, self._key = faults, TableCache(False), uuid.uuid4().hex

    def table(self, part: int, name: str) -> Table:
        """Return one column of one part."""
        column = self._parts[part].get(name)
        if column is None:
            column = pa.nulls(self.edges[part + 1] - self.edges[part])
        elif self._folder:
            with pa.OSFile(os.fspath(self._folder / "cells")) as file:
                column = pa.ipc.open_stream(file.read_at(column[1], column[0])).read_next_batch().column(0)
        return Table(pa.table([column], [name]), self._runs[part])

    def as_written(self, name: str) -> "TableStore":
        """Return a store that has a column as it is spelled in the data, which may take reading that again."""
        if name in self._rounded and name not in self._texts:
            self._texts[name] = TableStore(self.data, self._cache, (), name, self._counts_items)
        return self._texts.get(name, self)

    def kept_value(self, key: object, build: Callable[[], Any]) -> Any:
        """Return a plain value that takes a pass over the table. For a table in the cache it is built once."""

        def fill(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(build()))

        if self._folder is None:
            return build()
        return json.loads((self._cache.get((self._key, key), fill) / "value.json").read_text())

    def kept_arrays(
        self, key: Callable[[], object], shapes: ArraySpecs, pieces: Iterable[Mapping[str, NDArray]]
    ) -> Mapping[str, NDArray | MappedArray]:
        """Join arrays from pieces of their rows. For a table in the cache they are built once, and mapped."""
        pieces = progress(pieces, "Encoding the table", unit="part")

        def fill(folder: Path) -> None:
            for piece in pieces:
                for name, rows in piece.items():
                    append(folder / name, rows)

        if self._folder:
            folder = self._cache.get((self._key, key(), shapes), fill)
            return {name: MappedArray(folder / name, *shape) for name, shape in shapes.items()}
        arrays, start = {name: np.empty(*shape) for name, shape in shapes.items()}, 0
        for piece in pieces:
            for name, rows in piece.items():
                arrays[name][start : start + len(rows)] = rows
            start += len(rows)
        return arrays

    @property
    def _origins(self) -> Sequence[Origin]:
        return self.data.files or [self.data.origin]

    def _compacted_parts(self) -> Iterator[dict[str, pa.Array]]:
        # The pool reads the next part meanwhile.
        with ThreadPoolExecutor(1) as pool, working("Reading the table", unit="row") as advance:
            tables = self.data.parts(CELLS_IN_A_PART, self._measured)
            table = next(tables, None)
            while table is not None:
                coming = pool.submit(next, tables, None)
                self._runs.append(table.runs)
                yield self._compacted(table)
                advance(table.arrow.num_rows)
                table = coming.result()

    def _measured(self, first: Table) -> int:
        """Find the long lists, and return the `width`."""
        if self._counts_items:
            lengths = zip(first.names, map(_first_length, first.arrow.columns), strict=True)
            self.long_lists = {name: length for name, length in lengths if length >= _LONG_FROM}
        return len(first.names) + sum(self.long_lists.values())

    def _compacted(self, table: Table) -> dict[str, pa.Array]:
        marks = {run.decimal for run in table.runs}
        decimal = marks.pop() if len(marks) == 1 else "." if marks == {".", "point"} else None

        def compact(name: str) -> pa.Array:
            column = cells.contiguous(table.column(name))
            if pa.types.is_dictionary(column.type):
                self.declared.add(name)
            elif not cells.is_text(column.type):
                self.typed.add(name)
                return column
            text = cells.as_text(column)
            if text.null_count == len(text):
                return pa.nulls(len(text))
            may_be_numbers = not self._only and name not in self.declared
            if may_be_numbers and decimal and (numbers := _numbers(text, decimal, self._missing)) is not None:
                if not pa.types.is_floating(numbers.type):
                    return numbers
                if not self.data.is_lazy:  # which cannot be read again for the spelling
                    self._rounded.add(name)
                    return numbers
            coded = text.dictionary_encode()
            return pa.DictionaryArray.from_arrays(_narrow(coded.indices), coded.dictionary, safe=False)

        names = [name for name in table.names if self._only in (None, name)]
        return dict(zip(names, for_columns(compact, names, len(table)), strict=True))

    def _write(self, folder: Path, rest: Iterator[dict[str, pa.Array]]) -> None:
        first = (self._parts.pop(0) for _ in range(len(self._parts)))  # so that each is freed once it is written
        with pa.OSFile(os.fspath(folder / "cells"), "wb") as file:
            spans = [{name: _written(file, part[name]) for name in part} for part in itertools.chain(first, rest)]
        numbers = {id(file): number for number, file in enumerate(self._origins)}
        runs = [[(numbers[id(run.origin)], *run[1:]) for run in runs] for runs in self._runs]
        marked = [sorted(names) for names in (self._rounded, self.declared, self.typed)]
        index = {"marked": marked, "runs": runs, "parts": spans, "long_lists": self.long_lists}
        (folder / "index.json").write_text(json.dumps(index))

    def _open(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self._folder, self._parts, self.long_lists = folder, index["parts"], index["long_lists"]
        self._rounded, self.declared, self.typed = map(set, index["marked"])
        self._runs = [[RowSpan(self._origins[file], *rest) for file, *rest in runs] for runs in index["runs"]]


def _first_length(column: pa.ChunkedArray) -> int:
    """Return the length of the first filled cell if that is a list of numbers, typed or printed, and else 0."""
    if column.null_count == len(column) or not (
        cells.is_text(column.type) or cells.is_number(cells.item_type(column.type))
    ):
        return 0
    cell = (column if column[0].is_valid else column.drop_null())[0].as_py()
    if isinstance(cell, str):
        return len(cell.replace(",", " ").strip("[ ]").split()) if _PRINTED_NUMBERS.match(cell) else 0
    return len(cell)


def _written(file: pa.OSFile, column: pa.Array) -> tuple[int, int]:
    """Write a column as an Arrow stream, and return its start and size."""
    start, batch = file.tell(), pa.record_batch([column], [""])
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return start, file.tell() - start


def _numbers(text: pa.Array, decimal: cells.Decimal, missing: Sequence[str]) -> pa.Array | None:
    """Return text as integers if that loses nothing, else as floats, or ``None`` if it may be codes or words."""

    def filled(text: pa.Array) -> pa.Array:
        return cells.without_missing_words(cells.without(text, missing))

    numbers = plain = cells.plain_numbers(text, decimal)
    if plain is None and cells.plain_numbers(filled(text[:64]), decimal) is not None:
        numbers = cells.plain_numbers(filled(text), decimal)
    if numbers is None or numbers.null_count == len(numbers) or cells.has_padded_integer(text):
        return None
    characters = cells.characters(text)
    if plain is None or characters.max() > ord("9") or characters.min() < ord("-") or (characters == ord(".")).any():
        return numbers
    return _narrow(numbers.cast(pa.int64())) if pc.max(pc.abs(numbers)).as_py() < 2**53 else None


def _narrow(integers: pa.Array) -> pa.Array:
    least, most = (bound or 0 for bound in pc.min_max(integers).as_py().values())
    return integers.cast(pa.from_numpy_dtype(np.min_scalar_type(min(least, -most - 1))), safe=False)
