"""Tables that are objects of other libraries, of which only pandas and Arrow are imported here."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells

_CELLS_AT_ONCE = 1 << 20
_FEWEST_ROWS = 1024


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Tell whether a value is of one of these classes of a module, without importing that."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def is_lazy(data: Any) -> bool:
    """Tell whether a table is one that `lazy_blocks` reads."""
    return (
        is_instance(data, "polars", "LazyFrame")
        or is_instance(data, "pyarrow.dataset", "Dataset", "Scanner")
        or is_instance(data, "datasets", "Dataset")
    )


def lazy_blocks(data: Any) -> Iterator[pa.Table]:
    """Yield the rows in order, a few megabytes at a time, in at least one block."""
    if is_instance(data, "polars", "LazyFrame"):
        yield from _polars_blocks(data)
    elif is_instance(data, "datasets", "Dataset"):
        rows, names = hugging_face_rows(data), class_names(data)
        step = _rows_at_once(len(data.features))
        yield from (with_class_names(rows[start : start + step], names) for start in range(0, len(data) or 1, step))
    else:
        if is_instance(data, "pyarrow.dataset", "Dataset"):
            data = data.scanner(batch_size=_rows_at_once(len(data.schema)), batch_readahead=1, fragment_readahead=1)
        yield no_rows(data.projected_schema)
        yield from map(pa.table, data.to_batches())


def no_rows(schema: pa.Schema) -> pa.Table:
    """Do what ``empty_table`` does, which fails on a column of tensors."""
    return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def exported(data: Any) -> pa.Table:
    """Return a table that is in memory as Arrow's."""
    if is_pair(data):
        return _side_by_side(*data)
    if isinstance(data, pd.DataFrame):
        return pa.table([cells.column_of(column) for _, column in data.items()], list(map(str, data.columns)))
    if is_instance(data, "polars", "DataFrame"):
        return data.to_arrow()  # whose strings, unlike those of its stream, all of Arrow's functions take
    if isinstance(data, np.ndarray) or is_instance(data, "torch", "Tensor"):
        return _features(data)
    if isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        try:
            return pa.table(data)
        except (pa.ArrowException, TypeError) as error:
            raise DataError(
                f"Could not make a table of this {type(data).__name__}: {error}. Pass a DataFrame."
            ) from None
    raise DataError(
        "A table must be a DataFrame, an Arrow table, an array, a pair (X, y), or a path, glob, folder or URL, not "
        f"{type(data).__name__}."
    )


def is_pair(data: Any) -> bool:
    """Tell whether data is scikit-learn's ``(X, y)``."""
    return type(data) is tuple and len(data) == 2 and all(hasattr(it, "shape") or type(it) is list for it in data)


def targets_of(data: Any) -> str | list[str] | None:
    """Return the name of the column that the ``y`` of a pair becomes, or those of several."""
    return _target_names(data[1]) if is_pair(data) else None


def target_columns(values: Any) -> pa.Table:
    """Return a ``y`` as a table."""
    table, names = exported(values if hasattr(values, "columns") else _frame(values)), _target_names(values)
    return table.rename_columns([names] if isinstance(names, str) else names)


def hugging_face_rows(dataset: Any) -> Any:
    """Return a Hugging Face dataset whose slices are Arrow tables."""
    if dataset.format["type"] == "custom":
        raise DataError(
            "The dataset has a transform from set_transform or with_transform, which would not be run. Pass "
            "dataset.with_format(None), and give the transform as train_transforms or eval_transforms."
        )
    return dataset.with_format("arrow")


def class_names(data: Any) -> dict[str, list[str]]:
    """Return the names that each ``ClassLabel`` column of a Hugging Face dataset lists."""
    features = data.features if is_instance(data, "datasets", "Dataset") else {}
    return {column: list(feature.names) for column, feature in features.items() if hasattr(feature, "int2str")}


def with_class_names(arrow: pa.Table, names: Mapping[str, list[str]]) -> pa.Table:
    """Return a table with categories in place of these columns' class numbers. A withheld one, -1, is empty."""
    for column, own in names.items():
        numbers = cells.contiguous(arrow.column(column))
        named = pa.DictionaryArray.from_arrays(pc.if_else(pc.less(numbers, 0), None, numbers), own)
        arrow = arrow.set_column(arrow.column_names.index(column), column, named)
    return arrow


def _rows_at_once(columns: int) -> int:
    return min(max(_CELLS_AT_ONCE // max(columns, 1), _FEWEST_ROWS), 16 * _FEWEST_ROWS)  # a cell may be a long text


def _polars_blocks(frame: Any) -> Iterator[pa.Table]:
    try:
        empty = frame.clear().collect().to_arrow()
        yield empty
        yield from (block.to_arrow() for block in frame.collect_batches(chunk_size=_rows_at_once(empty.num_columns)))
    except sys.modules["polars"].exceptions.PolarsError as error:
        raise DataError(f"Could not collect the LazyFrame: {error}") from None


def _features(values: Any) -> pa.Table:
    """Return an ``X``. Columns without names are ``x0``, ``x1`` and so on, as in scikit-learn."""
    if hasattr(values, "columns"):
        return exported(values)
    if hasattr(values, "toarray"):
        raise DataError("X is a sparse matrix. Pass X.toarray().")
    frame = _frame(values)
    return exported(frame.rename(columns=lambda name: name if isinstance(name, str) and name else f"x{name or 0}"))


def _frame(values: Any) -> pd.DataFrame:
    if not isinstance(values, list | pd.Series | pd.DataFrame):
        values = np.asarray(values)
        if not 0 < values.ndim < 3:
            raise DataError(f"An array of shape {values.shape} is not a table. For such samples use DatasetDataModule.")
    return pd.DataFrame(values).infer_objects()


def _side_by_side(features: Any, targets: Any) -> pa.Table:
    table, added = _features(features), target_columns(targets)
    if len(added) != len(table):
        raise DataError(f"X has {len(table):,} rows, but y has {len(added):,}.")
    for name, column in zip(added.column_names, added.columns, strict=True):
        if name in table.column_names:
            raise DataError(f"X has a column {name!r}, which is also the name of y. Drop it, or rename one.")
        table = table.append_column(name, column)
    return table


def _target_names(values: Any) -> str | list[str]:
    if hasattr(values, "columns"):
        return list(map(str, values.columns))
    if len(shape := np.shape(values[:1])) > 1 and shape[1] > 1:
        return [f"y{place}" for place in range(shape[1])]
    return name if isinstance(name := getattr(values, "name", None), str) and name else "y"
