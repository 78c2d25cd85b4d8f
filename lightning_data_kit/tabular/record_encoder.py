"""Encode a few rows that come as dicts, in array operations whose number does not grow with the columns."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.storage.tables import Table, TableData, cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import RowSpan
from lightning_data_kit.tabular import plain_cells
from lightning_data_kit.tabular.columns import ColumnPart, Floats
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn, Scaling, raw_values
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.source import TableSource

Record = Mapping[Any, Any]

_REMEMBERED_LAYOUTS = 256


class _Scalings(Scaling):
    """The scalings of several columns, for values that have those columns on their last axis."""

    def __init__(self, each: Sequence[Scaling]) -> None:
        lines: Any = np.array([(it.fill, it.center, it.spread) for it in each], float).T.copy()
        super().__init__(*lines)
        self._curves = [(at, np.array(it.knots), np.array(it.scores)) for at, it in enumerate(each) if it.knots]

    def apply(self, values: Floats) -> Floats:
        scaled = super().apply(values)
        filled = self.filled(values) if self._curves else values
        for at, knots, scores in self._curves:
            scaled[:, at] = np.interp(filled[:, at], knots, scores)
        return scaled


class _Block:
    """Columns of one kind, encoded together as one column that has every feature that any of them has."""

    def __init__(self, kind: str, columns: list[NumberColumn], places: Mapping[tuple[str, str], int]) -> None:
        self.columns = columns
        cycles = list(dict.fromkeys(cycle for column in columns for cycle in column.cycles))
        self._joint = NumberColumn("", kind, _Scalings([column.scaling for column in columns]), True, cycles)
        starts = {suffix: number * len(columns) for number, suffix in enumerate(self._joint.suffixes)}
        pairs = [(starts[it] + at, places[own.name, it]) for at, own in enumerate(columns) for it in own.suffixes]
        self._taken, self._places = np.array(pairs).T.copy()

    def write(self, raw: Floats, numeric: NDArray[np.float32]) -> None:
        """Put the features of the columns' values in their places."""
        numeric[:, self._places] = np.concatenate(self._joint.features(raw), axis=1)[:, self._taken]


@dataclasses.dataclass
class _Records:
    """The origin of some cells, for messages."""

    rows: Sequence[int]

    def __repr__(self) -> str:
        return "The list of rows"

    def where(self, row: int) -> str:
        return f"row {self.rows[row]}"


class RecordEncoder:
    """Gives what `TabularEncoder.rows` does for the same rows in a file. A key that a row lacks is an empty cell.

    `plain_cells` reads the usual cells. Any other is left to the code that reads tables.

    Attributes:
        names: The columns that it uses.
    """

    def __init__(self, encoder: TabularEncoder, options: ReadOptions) -> None:
        self._encoder, self._options = encoder, options
        places = {feature: place for place, feature in enumerate(encoder.number_features)}
        kinds = {kind: [it for it in encoder.numbers if it.kind == kind] for kind in ("date", "time")}
        kinds["numeric"] = [it for it in encoder.numbers if it.kind not in kinds]
        self._blocks = [_Block(kind, columns, places) for kind, columns in kinds.items() if columns]
        self._columns: list[Any] = [*(it for block in self._blocks for it in block.columns), *encoder.categories]
        self._readers: list[Callable[[Any], float | None]] = [
            plain_cells.reader(column, encoder.missing, options) for column in self._columns
        ]
        self.names = [column.name for column in (*self._columns, *encoder.vectors, *encoder.tags)]
        self._width, self._one_hot = len(places), encoder.category_sizes if encoder.one_hot else None
        self._keys = functools.lru_cache(_REMEMBERED_LAYOUTS)(self._matched_keys)

    def rows(self, records: Sequence[Record]) -> Rows:
        """Encode rows without their targets."""
        if self._encoder.vectors or self._encoder.tags:
            return self._encoder.rows(self._source(self.table(records)), labeled=False)
        given = [list(map(record.get, self._keys(tuple(record)))) for record in records]
        read = [[reader(cell) for reader, cell in zip(self._readers, row, strict=True)] for row in given]
        if any(None in row for row in read):
            self._read_unusual(given, read)
        values, start = np.array(read, float), 0
        numeric = np.empty((len(records), self._width), np.float32)
        for block in self._blocks:
            block.write(values[:, start : (start := start + len(block.columns))], numeric)
        return Rows({"numeric": numeric, "categorical": values[:, start:].astype(np.int64)}, self._one_hot)

    def table(self, records: Sequence[Record], further: Sequence[str] = ()) -> Table:
        """Return the encoder's columns of some rows, and those further ones."""
        further = tuple(name for name in further if name not in self.names)
        given = [map(record.get, self._keys(tuple(record), further)) for record in records]
        columns = dict(zip([*self.names, *further], zip(*given, strict=True), strict=True))
        return self._table(columns, range(len(records)))

    def _read_unusual(self, given: list[list[Any]], read: list[list[Any]]) -> None:
        for at, column in enumerate(self._columns):
            by_type: dict[type, list[int]] = {}  # a number is not read as its text is, under a decimal comma
            for row in range(len(read)):
                if read[row][at] is None:
                    by_type.setdefault(type(given[row][at]), []).append(row)
            for rows in by_type.values():
                source = self._source(self._table({column.name: [given[row][at] for row in rows]}, rows))
                values = np.concatenate([_read(column, part) for part in source.column(column.name)])
                for row, value in zip(rows, values.tolist(), strict=True):
                    read[row][at] = value

    def _table(self, columns: Mapping[str, Sequence[Any]], rows: Sequence[int]) -> Table:
        arrow = pa.table({name: cells.column_of(list(values)) for name, values in columns.items()})
        return Table(arrow, [RowSpan(_Records(rows), 0, len(rows), self._options.decimal or "point")])

    def _source(self, table: Table) -> TableSource:
        return TableSource(TableData(table, None, self._options), self._encoder.missing)

    def _matched_keys(self, keys: tuple[Any, ...], further: tuple[str, ...] = ()) -> list[Any]:
        """Return the key of each column, in any letter case, or its own name if the row lacks it."""
        names = [*self.names, *further]
        others = set(keys) - set(names)
        folded = {str(key).strip().casefold(): key for key in others}
        found = [name if name in keys else folded.get(name.casefold(), name) for name in names]
        if not set(found) & set(keys):
            raise DataError(f"A row has the keys {some_of(list(map(str, keys)))}, and none of {some_of(names)}.")
        alike = {_letters(key): key for key in others - set(found) - self._encoder.left_out.keys()}
        for name in set(found) - set(keys):
            if _letters(name) in alike:
                raise DataError(f"A row has {alike[_letters(name)]!r}, but the column is called {name!r}.")
        return found


def _read(column: NumberColumn | CategoryColumn, part: ColumnPart) -> NDArray:
    if isinstance(column, NumberColumn):
        return raw_values(part, column.kind, column.date_format)
    return column.encode(part)


def _letters(key: Any) -> str:
    return re.sub(r"[\W_]", "", str(key).casefold())
