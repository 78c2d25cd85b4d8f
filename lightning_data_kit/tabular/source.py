"""A table as a source of samples, whose columns can be read as numbers, dates or categories, part by part."""

import copy
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import digest
from lightning_data_kit.storage.tables import Table, TableData, cells, dates
from lightning_data_kit.storage.tables.reading import InMemory
from lightning_data_kit.storage.tables.table import find_column
from lightning_data_kit.tabular.shelf import Shelf, key_of
from lightning_data_kit.tabular.store import Store, for_columns

Floats = NDArray[np.float64]

_TRUTHS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
_GAP_ADVICE = "If such cells mark gaps, list them in missing=[...]. If the column is of another kind, say so with "


class TableSource:
    """The rows of a table. Methods that take a ``part`` go over its rows, from ``edges[part]`` to the next edge.

    Args:
        missing: Cells that count as empty.
        cache: As for `Shelf`.
        labels: Returns each row's class or value, for ``stratify=True`` and ``sampler="balanced"``.
    """

    def __init__(
        self,
        data: TableData,
        missing: Sequence[str] = (),
        cache: Any = False,
        labels: Callable[["TableSource"], Any] | None = None,
    ) -> None:
        self._data, self.missing, self._labels = data, list(missing), labels
        self.origin = data.files[0] if data.files else InMemory()
        # A file that cannot tell when it has changed is not taken from an earlier run.
        self.shelf = Shelf(cache if all(file.entry.version for file in data.files) else False)
        self.store = Store(data, self.shelf, self.missing)
        self.column_names = dict.fromkeys(self.store.names)  # in order, and quick to search
        self.edges = np.cumsum([0, *(sum(run.length for run in runs) for runs in self.store.runs)])
        self.parts = range(len(self.edges) - 1)
        self._spelled: dict[str, Store] = {}

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a row as it is held, not encoded."""
        part = int(np.searchsorted(self.edges, range(len(self))[index], side="right")) - 1
        row = index % len(self) - int(self.edges[part])
        return {name: self.array(part, name)[row].as_py() for name in self.column_names}

    @property
    def columns(self) -> Mapping[str, pd.Series]:
        """The columns, for the split arguments."""
        return _Columns(self)

    @property
    def labels(self) -> Any:
        """Each row's target."""
        return self._labels and self._labels(self)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the cells, but not with the files' names or the order of the columns."""
        names = sorted(self.column_names, key=str.casefold)
        return str(self.remembered("fingerprint", lambda: digest(for_columns(self._checksum, names, len(self)))))

    def remembered(self, key: Any, build: Callable[[], Any]) -> Any:
        """Return a plain value that takes a pass over the table. For a table on the shelf, it is built once."""
        if self.store.key is None:
            return build()

        def fill(folder: Any) -> None:
            (folder / "value.json").write_text(json.dumps(build()))

        return json.loads((self.shelf.get(key_of(self.store.key, key), fill) / "value.json").read_text())

    def with_missing(self, markers: Sequence[str]) -> "TableSource":
        """Return this source with more cells that count as empty."""
        source = copy.copy(self)
        source.missing = list(dict.fromkeys([*self.missing, *markers]))
        return source

    def find(self, name: str) -> str:
        """Return a column's real name, ignoring case and surrounding spaces."""
        return find_column(name, self.column_names, self.origin)

    def array(self, part: int, name: str) -> pa.Array:
        """Return a column as it is held."""
        return self.store.cells(part, name).arrow.column(0).chunk(0)

    def numbers(self, part: int, name: str) -> Floats:
        """Return a column as finite numbers and NaN. True and false are 1 and 0."""
        values, unread = self.try_numbers(part, name)
        if len(unread):
            table = self.store.cells(part, name)
            advice = f"{table.number_advice(name, unread)} {_GAP_ADVICE}categorical=, dates= or drop=."
            raise table.error(name, unread, "numbers", advice.strip())
        infinite = np.isinf(values)
        return np.where(infinite, np.nan, values) if infinite.any() else values

    def try_numbers(self, part: int, name: str) -> tuple[Floats, NDArray[np.int64]]:
        """Return a column as numbers, and the rows that are not."""
        table = self.store.cells(part, name)
        values, unread = table.try_numbers(name, self.missing)
        if len(unread):
            words, codes = self.words(part, name)
            truth = np.asarray(pc.index_in(words, pa.array(["False", "True"])), float)[codes]
            if np.isnan(values).all():
                return truth, unread[np.isnan(truth[unread])]
        return values, unread

    def seconds(self, part: int, name: str, dayfirst: bool | None) -> Floats:
        """Return a column of dates as seconds since 1970, and NaN."""
        column = self.array(part, name)
        if dates.is_date(column.type):
            return dates.as_seconds(column, None)[0]
        words, codes = self.words(part, name)
        seconds, unread = dates.as_seconds(words, dayfirst)
        if len(unread):
            raise self.error(part, name, np.isin(codes, unread), "dates", f"{_GAP_ADVICE}categorical= or drop=.")
        return seconds[codes]

    def dayfirst(self, name: str, default: bool | None = None) -> bool | None:
        """Tell whether a column's dates, like 03/04/2024, have the day first. ``None`` means that it has no such."""
        if self._data.options.dayfirst is not None:
            return self._data.options.dayfirst
        shown = set()
        for part in self.parts:
            if pa.types.is_dictionary((column := self.array(part, name)).type):
                shown |= dates.day_orders(column.dictionary)
        if len(orders := shown - {None}) == 1:
            return orders.pop()
        if shown and (orders or default is None):
            raise DataError(
                f"The dates in column {name!r} of {self.origin} {'are both' if orders else 'could be'} day-first "
                f"{'and' if orders else 'or'} month-first. Pass read_options={{'dayfirst': True}} or False."
            )
        return default

    def words(self, part: int, name: str, *, spelled: bool = False) -> tuple[pa.Array, NDArray[np.integer]]:
        """Return a column's distinct values as `canonical` text, the last of them empty, and each row's number in them.

        Args:
            spelled: Read the file again if the column is held as numbers whose spelling is lost.
        """
        column = self.array(part, name)
        if spelled and name in self.store.rounded and pa.types.is_floating(column.type):
            if name not in self._spelled:
                self._spelled[name] = Store(self._data, self.shelf, (), as_text=name)
            column = self._spelled[name].cells(part, name).arrow.column(0).chunk(0)
        if not pa.types.is_dictionary(column.type):
            hashable = pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64())
            column = (column if hashable else cells.as_text(column)).dictionary_encode()
        words = canonical(cells.without(cells.as_text(column.dictionary), self.missing))
        codes = np.asarray(column.indices.cast(pa.int32()).fill_null(len(words)))
        return pa.concat_arrays([words.fill_null(""), pa.array([""])]), codes

    def error(self, part: int, name: str, wrong: NDArray[np.bool_], wanted: str, advice: str) -> DataError:
        """Return an error that shows the first few wrong cells of a column, with their lines."""
        table: Table = self.store.cells(part, name)
        return table.error(name, np.flatnonzero(wrong), wanted, advice)

    def _checksum(self, name: str) -> int:
        total = 0
        for part in self.parts:
            column = self.array(part, name)
            if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
                total = zlib.crc32(cells.as_numbers(column, ".")[0].data, total)
            else:
                words, codes = self.words(part, name)
                total = zlib.crc32(codes.data, zlib.crc32(cells.characters(words).data, total))
        return total


def canonical(words: pa.Array) -> pa.Array:
    """Spell alike what programs spell differently: 3.0 as 3, TRUE as True, and the forms of accents and spaces."""
    if cells.characters(words).max(initial=0) > 127:
        words = pa.array(words.to_pandas().str.normalize("NFC").str.replace("\N{NO-BREAK SPACE}", " "), pa.string())
    if pc.any(pc.ends_with(words, ".0")).as_py():
        words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
    truth = pc.index_in(words, pa.array(list(_TRUTHS)))
    return words if truth.null_count == len(words) else pc.coalesce(pa.array(_TRUTHS.values()).take(truth), words)


class _Columns(Mapping[str, pd.Series]):
    """Whole columns, typed alike whether they came from a file or a DataFrame."""

    def __init__(self, source: TableSource) -> None:
        self._source = source

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.column_names)

    def __len__(self) -> int:
        return len(self._source.column_names)

    def __getitem__(self, name: str) -> pd.Series:
        source = self._source
        kinds = {source.array(part, name).type for part in source.parts} - {pa.null()}
        if any(map(pa.types.is_timestamp, kinds)) and len(kinds) == 1:
            return pa.chunked_array([source.array(part, name) for part in source.parts]).to_pandas()
        if all(map(pa.types.is_integer, kinds)) and not source.missing:
            return _joined([source.array(part, name).cast(pa.int64()) for part in source.parts])
        if all(pa.types.is_floating(kind) or pa.types.is_integer(kind) for kind in kinds):
            values = np.concatenate([source.numbers(part, name) for part in source.parts])
            whole = np.array_equal(values, np.rint(values), equal_nan=True) and not (np.abs(values) >= 2**63).any()
            return pd.Series(values).astype("Int64" if whole else float)
        found = [source.words(part, name, spelled=True) for part in source.parts]
        sample = cells.without(cells.as_text(found[0][0]), (), gap_words=True).drop_null()
        if cells.looks_numeric(sample).all() and cells.matching(sample, ",").any():
            numbers = [source.try_numbers(part, name) for part in source.parts]
            if not any(len(unread) for _, unread in numbers):
                return pd.Series(np.concatenate([values for values, _ in numbers]))
        if dates.looks_like_date(sample).all() and not cells.matching(sample, r"^\d{4}-\d\d-\d\d").all():
            dayfirst = source.dayfirst(name)
            return pd.Series(np.concatenate([source.seconds(part, name, dayfirst) for part in source.parts]))
        return _joined([cells.as_text(words).take(codes) for words, codes in found])


def _joined(arrays: list[pa.Array]) -> pd.Series:
    return pa.chunked_array(arrays).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
