"""A table of predictions as the bytes of a file."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".json", ".jsonl")


def encoded(rows: pd.DataFrame, suffix: str) -> bytes:
    """Return the file. The input's own columns, which have Arrow's types, lose no digit."""
    if suffix in (".csv", ".tsv"):
        return as_text(rows, "," if suffix == ".csv" else "\t").encode()
    own = [name for name, dtype in rows.dtypes.items() if isinstance(dtype, pd.ArrowDtype)]
    if suffix == ".parquet":
        file, table = pa.BufferOutputStream(), pa.Table.from_pandas(rows, preserve_index=False)
        pyarrow.parquet.write_table(table.replace_schema_metadata() if own else table, file)
        return bytes(file.getvalue())
    if not own:
        return str(rows.to_json(orient="records", lines=suffix == ".jsonl", double_precision=15)).encode()
    kept = _with_objects(rows[own]).to_dict("records")
    predicted = json.loads(rows.drop(columns=own).to_json(orient="records", double_precision=15))
    lines = [json.dumps(first | rest, default=str) for first, rest in zip(kept, predicted, strict=True)]
    return ("".join(f"{line}\n" for line in lines) if suffix == ".jsonl" else f"[{','.join(lines)}]").encode()


def as_text(rows: pd.DataFrame, separator: str = ",") -> str:
    """Return a table as CSV or TSV."""
    return str(_with_objects(rows).to_csv(sep=separator, index=False))


def _with_objects(rows: pd.DataFrame) -> pd.DataFrame:
    """Give Arrow's columns Python's values, as pandas would write integers beside missing values as floats."""
    rows = rows.reset_index(drop=True)
    for name, dtype in rows.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype):
            values = pa.array(rows[name]).to_pylist()
            rows[name] = pd.Series([value if value == value else None for value in values], dtype=object)  # NaN
    return rows
