"""The input's own columns, which `PredictionWriter` writes beside the predictions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_data_kit.engine.parts.layout import layout_of
from lightning_data_kit.engine.parts.reading import naming
from lightning_data_kit.engine.selection.sources import Split, columns_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, listed
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.table import Table, find_column


class Kept(NamedTuple):
    """Some columns, with a row for each of some distinct ids."""

    ids: pd.Index
    columns: pa.Table

    def beside(self, rows: pd.DataFrame, last: bool) -> pd.DataFrame:
        """Return rows, whose index ends in ids, `with_columns` of theirs."""
        places = self.ids.get_indexer(rows.index.get_level_values(-1))
        return with_columns(rows, self.columns.take(pa.array(places, mask=places < 0)), last)


def with_columns(rows: pd.DataFrame, columns: pa.Table, last: bool = False) -> pd.DataFrame:
    """Put columns first, where they take the names ``id`` and ``name`` from the writer's own, or last, marked."""
    taken = [name for name in ("id", "name") if name in columns.column_names and not last]
    rows = rows.rename(columns={name: f"sample_{name}" for name in taken})
    for place, name in enumerate(columns.column_names, len(rows.columns) if last else 0):
        rows.insert(
            place, f"input_{name}" if last or name in rows else name, pd.arrays.ArrowExtensionArray(columns[name])
        )
    return rows


def kept_of(subset: Split, read: Callable[[Any, Ids], pa.Table]) -> Kept:
    """Read the columns of a split's samples, each from its own part if there are parts."""
    ids = np.sort(listed(subset.ids))
    if (layout := layout_of(subset.source)) is None:
        return Kept(pd.Index(ids), read(subset.source, ids))
    tables = []
    for piece, start, stop in zip(layout.pieces, layout.edges, layout.edges[1:], strict=False):
        if len(own := ids[(start <= ids) & (ids < stop)]):
            with naming(piece.name):
                tables.append(read(piece.source, own - start))
    return Kept(pd.Index(ids), stacked(tables))


def source_columns(source: Any, names: Sequence[str], ids: Ids) -> pa.Table:
    """Return some of a source's ``columns``."""
    columns = columns_of(source)
    found = (pd.Series(columns[find_column(name, list(columns), "The data")]).iloc[ids] for name in names)
    return pa.table([cells.column_of(values) for values in found], list(names))


def table_columns(blocks: Iterable[Table], names: Sequence[str]) -> pa.Table:
    """Return columns of a table as they were read. Those of a text file are text."""
    return stacked([pa.table(list(map(block.column, names)), list(names)) for block in blocks])


def values_as_columns(samples: dict[str, list[Any]]) -> pa.Table:
    """Return the values of some fields, which may be tensors, as columns."""
    plain = ([it.tolist() if hasattr(it, "tolist") else it for it in values] for values in samples.values())
    return pa.table(list(map(_as_array, plain)), list(samples))


def _as_array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (OverflowError, pa.ArrowException):
        if not all(isinstance(value, int | float | str | None) for value in values):
            raise DataError("keep takes fields that hold numbers, text, dates or lists of those.") from None
        return pa.array([None if value is None else str(value) for value in values])


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """Put tables one below the other. A column whose types differ becomes text, so that no value is rounded."""
    columns = []
    for name in tables[0].column_names:
        chunks = [chunk for table in tables for chunk in table[name].chunks]
        chunks = [chunk.dictionary_decode() if pa.types.is_dictionary(chunk.type) else chunk for chunk in chunks]
        kinds = {chunk.type for chunk in chunks} - {pa.null()}
        kind = kinds.pop() if len(kinds) == 1 else pa.large_string()
        columns.append(pa.chunked_array([chunk.cast(kind) for chunk in chunks], kind))
    return pa.table(columns, tables[0].column_names)
