"""A table as a source of samples."""

import bisect
import copy
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_data_kit.engine.selection.identities import Basis
from lightning_data_kit.engine.selection.sources import LazyColumns, hash_values
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, digest, keyed
from lightning_data_kit.storage.tables import TableData, amounts, cells, dates
from lightning_data_kit.storage.tables.table import find_column
from lightning_data_kit.tabular.cache import TableCache
from lightning_data_kit.tabular.columns import Column, ColumnPart
from lightning_data_kit.tabular.faults import Faults
from lightning_data_kit.tabular.identities import row_basis, row_hashes
from lightning_data_kit.tabular.lists import number_lists
from lightning_data_kit.tabular.store import TableStore, for_columns

_BY_ITEMS = "items:"  # begins the fingerprint of a table whose long lists count by their numbers


class TableSource:
    """The rows of a table.

    Args:
        missing: Cells that count as empty.
        cache: As for `TableCache`.
        labels: Returns each row's class or value, for ``stratify=True`` and ``sampler="balanced"``.
        batch_by: The columns that say which group a row is in.
    """

    def __init__(
        self,
        data: TableData,
        missing: Sequence[str],
        cache: Any = False,
        labels: Callable[["TableSource"], Any] | None = None,
        batch_by: Sequence[str] = (),
    ) -> None:
        self._batch_by = batch_by
        self.origin, self.missing, self.find_labels = data.origin, list(missing), labels
        # A file that cannot tell when it has changed is not taken from an earlier run.
        versioned = not data.is_lazy and all(file.entry.version for file in data.files)
        self._cache = TableCache(cache if versioned else False)
        self.store = TableStore(data, self._cache, self.missing)
        self._spellings: dict[str, list[str]] = {}  # so that a wide table is not searched for each column
        for name in self.store.names:
            self._spellings.setdefault(name.casefold(), []).append(name)

    def __len__(self) -> int:
        return self.store.edges[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a row as it is held, not encoded."""
        return self.cells(index, self.store.names)

    def cells(self, index: int, names: Iterable[str]) -> dict[str, Any]:
        """Return some cells of a row."""
        part, row = self._located(index)
        return {name: self.store.table(part, name).column(name)[row].as_py() for name in names}

    @property
    def columns(self) -> Mapping[str, pd.Series]:
        """The columns, for the split arguments."""
        return LazyColumns(self.store.names, lambda name: _whole(self.column(name)))

    @property
    def labels(self) -> Any:
        """Each row's target."""
        return self.find_labels and self.find_labels(self)

    @functools.cached_property
    def groups(self) -> Any:
        """Each row's group, or ``None`` without ``batch_by``."""
        keys = []
        for column in map(self.column, self._batch_by):
            keys.append(values := _whole(column, as_ids=True))
            absent = values.isna().to_numpy()
            for part in column:
                part.refuse(absent[part.rows], "a group in every row", "batch_by needs it. Fill or remove these rows.")
        if len(keys) > 1:
            return np.sum([keyed(place, hash_values(values)) for place, values in enumerate(keys)], axis=0)
        return keys[0] if keys else None

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the cells, but not with the files' names or the order of the columns."""
        columns = map(self.column, sorted(self.store.names, key=str.casefold))
        found = self.store.kept_value("fingerprint", lambda: digest(for_columns(_checksum, columns, len(self))))
        return _BY_ITEMS * bool(self.store.long_lists) + str(found)

    def as_fingerprinted(self, saved: str) -> "TableSource":
        """Return the table as a checkpoint with this fingerprint knew it. In format 1 a long list was one cell."""
        if saved.startswith(_BY_ITEMS) or not self.store.long_lists:
            return self
        return self._with_store(TableStore(self.store.data, self._cache, self.missing, counts_items=False))

    def noting_faults(self, by_split: dict[str, Faults], split: str) -> "TableSource":
        """Return the table for a check, which reads past bad cells and notes them under its split."""
        store, by_split[split] = copy.copy(self.store), Faults(self.store.names)
        store.note_faults(by_split[split])
        return self._with_store(store)

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Know a row by its cells in today's columns, so that a column added later changes nothing."""
        left_out = {name.strip().casefold() for name in ignored}
        return row_basis([self.column(name) for name in self.store.names if name.casefold() not in left_out])

    def identities(self, basis: Basis) -> Hashes:
        """Hash each row's cells."""
        names = basis.get("columns", [])
        if gone := [name for name in names if name.casefold() not in self._spellings]:
            raise DataError(f"its rows were known by all their cells, and column {gone[0]!r} is gone")
        return row_hashes(list(map(self.column, names)), len(self), basis)

    def column(self, name: str, missing: Sequence[str] = ()) -> Column:
        """Return a column by its name in any letter case, perhaps with more cells that count as empty."""
        name = find_column(name, self._spellings.get(name.casefold()) or self.store.names, self.origin)
        return Column(self.store, name, list(dict.fromkeys([*self.missing, *missing])))

    def where(self, index: int) -> str:
        """Name a row by its file and line."""
        part, row = self._located(index)
        return self.store.table(part, next(iter(self.store.names))).where(row)

    def _with_store(self, store: TableStore) -> "TableSource":
        source = copy.copy(self)
        source.store = store
        vars(source).pop("fingerprint", None)
        return source

    def _located(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        part = bisect.bisect(self.store.edges, index) - 1
        return part, index - self.store.edges[part]


def _checksum(column: Column) -> int:
    total = 0
    for part in column:
        if column.name in column.store.long_lists and not part.is_text:
            total = zlib.crc32(number_lists(part).hashes().data, total)
        elif cells.is_number(part.array.type):
            total = zlib.crc32(cells.as_numbers(part.array, ".")[0].data, total)
        else:
            words, codes = part.words()
            total = zlib.crc32(codes.data, zlib.crc32(cells.characters(words).data, total))
    return total


def _whole(column: Column, as_ids: bool = False) -> pd.Series:
    """Return all of a column, typed alike whether it came from a file or a DataFrame. As ids, 1.1 is not 1.10."""
    parts = list(column)
    kinds = {part.array.type for part in parts} - {pa.null()}
    if len(kinds) == 1 and all(map(pa.types.is_timestamp, kinds)):
        return _series([part.array.cast(*kinds) for part in parts])
    if all(map(pa.types.is_integer, kinds)) and not column.missing and pa.uint64() not in kinds:
        return _series([part.array.cast(pa.int64()) for part in parts])
    if all(map(cells.is_number, kinds)):
        values = column.numbers()
        whole = np.array_equal(values, np.rint(values), equal_nan=True) and not (np.abs(values) >= 2**63).any()
        is_rounded = (np.abs(values) >= 2**53).any() and not any(map(pa.types.is_floating, kinds))
        if not is_rounded and (whole or not as_ids):
            return pd.Series(values).astype("Int64" if whole else float)
    return _parsed_text(column, parts)


def _parsed_text(column: Column, parts: list[ColumnPart]) -> pd.Series:
    """Parse the numbers and dates that would be out of order as text."""
    found = [part.words(as_written=True) for part in parts]
    sample = cells.without_missing_words(cells.as_text(found[0][0])).drop_null()
    is_formatted = cells.matching(sample, ",") | amounts.is_amount(sample)
    if (
        cells.looks_numeric(sample).all()
        and is_formatted.any()
        and not any(len(part.try_numbers()[1]) for part in parts)
    ):
        return pd.Series(column.numbers())
    if dates.looks_like_date(sample).all() and not cells.matching(sample, r"^\d{4}-\d\d-\d\d").all():
        return pd.Series(np.concatenate([part.seconds() for part in parts]))
    return _series([cells.as_text(words).take(codes) for words, codes in found])


def _series(arrays: list[pa.Array]) -> pd.Series:
    return pa.chunked_array(arrays).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
