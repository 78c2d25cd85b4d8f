"""Columns of cells as text and as numbers."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.storage.tables import amounts

Decimal = Literal[".", ",", "point", "unsure"]
"""A file's decimal mark. Where no cell shows it, 1.234 has a decimal point under ``"point"`` and is refused under
``"unsure"``."""

MISSING_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
"""What programs write for a missing number or date, in lower case."""
INFINITY = r"^[+-]?(?i:inf|infinity)$"

_NULL = pa.scalar(None, pa.string())
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_COMMAS_GROUP = r"^[^\dA-Z]*(US)?[$£¥₹₩].*,"  # $1,234 is not a dollar and a bit


def _number_pattern(mark: str) -> str:
    other = "," if mark == "." else r"\."
    lakhs = r"(,\d\d)*" if mark == "." else ""
    grouped = rf"[1-9]\d{{0,2}}{lakhs}([{other} '\x{{a0}}\x{{202f}}\x{{2009}}\x{{2019}}]\d{{3}})+"
    return rf"^[+\x{{2212}}-]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


def is_text(kind: pa.DataType) -> bool:
    """Tell whether an Arrow type holds strings."""
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def item_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type of a list's or a tensor's items, or ``None`` for any other type."""
    kind = getattr(kind, "storage_type", kind)
    return getattr(kind, "value_type", None) if pa.types.is_nested(kind) else None


def is_number(kind: pa.DataType | None) -> bool:
    """Tell whether an Arrow type holds integers or floats."""
    return kind is not None and bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def column_of(values: Any) -> pa.Array:
    """Make an Arrow column of a list or Series. Values of mixed types become text."""
    if isinstance(getattr(getattr(values, "dtype", None), "categories", None), pd.IntervalIndex):  # of pandas.cut
        values = values.cat.rename_categories(str)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):  # the last for half of a surrogate pair
        return pa.array((text and text.encode(errors="replace") for text in map(cell_text, values)), pa.string())


def cell_text(value: Any) -> str | None:
    """Write one value as a file would hold it."""
    if getattr(value, "ndim", 0) and hasattr(value, "tolist"):  # printing an array would round and shorten it
        value = value.tolist()
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if value is None or pd.isna(value) is True:
        return None
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def trimmed_text(value: Any) -> str:
    """Write one value as a cell of a text file is read."""
    return (cell_text(value) or "").strip()


def contiguous(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, without a copy if it is one already."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def matching(text: Any, pattern: str) -> NDArray[np.bool_]:
    """Tell which cells match a regular expression."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def characters(text: pa.Array) -> NDArray[np.uint8]:
    """Return the bytes of all cells of a string array, without a copy."""
    _, offsets, data = text.buffers()
    if data is None or not len(text):
        return np.empty(0, np.uint8)
    start, stop = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]]
    return np.frombuffer(data, np.uint8)[start:stop]


def as_text(column: pa.Array) -> pa.Array:
    """Return a column as trimmed strings, with null for the empty cell. A whole float has no point."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.dictionary).take(column.indices)
    if pa.types.is_nested(kind):
        return pa.array(map(cell_text, column.to_pylist()), pa.string())
    if pa.types.is_floating(kind):
        values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (values == np.rint(values)) & (np.abs(values) < 2**63)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(whole, integers, pc.if_else(np.isnan(values), _NULL, column.cast(pa.string())))
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        text = pa.array(map(cell_text, column.to_pylist()), pa.string())
    if characters(text).view(np.int8).min(initial=127) <= ord(" "):  # a space, or a byte that is not ASCII
        text = pc.utf8_trim_whitespace(text)
    lengths = pc.binary_length(text)
    return pc.if_else(pc.equal(lengths, 0), _NULL, text) if pc.min(lengths).as_py() == 0 else text


def without(text: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Empty the cells that hold one of these markers."""
    return pc.if_else(pc.is_in(text, pa.array(markers, pa.string())), _NULL, text) if markers else text


def without_missing_words(text: pa.Array) -> pa.Array:
    """Empty the cells that hold one of `MISSING_WORDS`."""
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS)), _NULL, text)


def unread_rows(text: pa.Array, parsed: pa.Array) -> NDArray[np.int64]:
    """Return the rows that have text and no value."""
    if parsed.null_count == text.null_count:
        return np.empty(0, np.int64)
    return np.flatnonzero(np.asarray(pc.and_(parsed.is_null(), text.is_valid())))


def marks_shown(text: pa.Array) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Tell which cells are numbers only with a decimal point, and which only with a decimal comma.

    Amounts count where no plain number shows a mark.
    """
    point, comma = (matching(text, _number_pattern(mark)) for mark in ".,")
    if (point == comma).all() and (found := amounts.split(text)):
        point, comma = (matching(found.numbers, _number_pattern(mark)) for mark in ".,")
    return point & ~comma, comma & ~point


def looks_numeric(text: pa.Array) -> NDArray[np.bool_]:
    """Tell which cells are numbers or amounts under either decimal mark."""
    found = amounts.split(text)
    return matching(found.numbers if found else text, f"{_number_pattern('.')}|{_number_pattern(',')}")


def units_of(text: pa.Array) -> list[str]:
    """Return the currencies and percent signs among the cells, the most frequent first."""
    found = amounts.split(text)
    return _ranked(found.units) if found else []


def plain_numbers(text: pa.Array, decimal: Decimal) -> pa.Array | None:
    """Return the cells as float64 if each is empty or a number without grouping. This is the fast way."""
    if decimal in (",", "unsure") and (characters(text) == ord(".")).any():
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        for part in (text[:16], text):  # a cast goes on to the end after a failure, and slowly
            numbers = (pc.replace_substring(part, ",", ".") if decimal == "," else part).cast(pa.float64())
        return numbers
    return None


def as_numbers(
    column: pa.Array, decimal: Decimal, missing: Sequence[str] = ()
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return a column as float64 with NaN where missing, and the rows that cannot be read."""
    unread = np.empty(0, np.int64)
    if pa.types.is_dictionary(column.type):
        distinct, bad = as_numbers(column.dictionary, decimal, missing)
        codes = np.asarray(column.indices.cast(pa.int32()).fill_null(len(distinct)))
        return np.append(distinct, np.nan)[codes], np.flatnonzero(np.isin(codes, bad))
    kind = column.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        numbers = column.cast(pa.float64(), safe=False)
    elif pa.types.is_duration(kind):
        numbers = pa.array(column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    else:
        text, decimal = without(as_text(column), missing), decimal if is_text(kind) else "."
        if (numbers := plain_numbers(text, decimal)) is None:
            text = without_missing_words(text)
            numbers = plain_numbers(text, decimal) or _written_numbers(text, decimal)
        unread = unread_rows(text, numbers)
    values = numbers.to_numpy(zero_copy_only=False)
    if missing:
        marked = pd.to_numeric(pd.Series(missing), errors="coerce").dropna()
        values = np.where(np.isin(values, marked), np.nan, values)
    return values, unread


def _written_numbers(text: pa.Array, decimal: Decimal) -> pa.Array:
    """Read amounts, and numbers with grouped digits or a decimal comma. What cannot be read becomes null.

    So does a cell in another currency than most, and a plain number among percentages, where 5 may mean 5% or 500%.
    """
    if not (found := amounts.split(text)):
        return _grouped_numbers(text, decimal)
    unit = next(iter(_ranked(found.units)), "")
    points, commas = map(np.count_nonzero, marks_shown(found.numbers))
    if 2 * max(points, commas) > np.count_nonzero(matching(found.numbers, "[.,]")) and not min(points, commas):
        decimal = "." if points else ","  # a program that formats money need not write it like the other columns
    elif decimal not in (".", ",") and not (points or commas) and unit not in ("", amounts.PERCENT):
        decimal = "." if matching(text, _COMMAS_GROUP).any() else "unsure"
    numbers = _grouped_numbers(found.numbers, decimal)
    alike = pc.equal(found.units, unit)
    if unit == amounts.PERCENT:
        return pc.if_else(pc.or_(alike, pc.equal(numbers, 0)), pc.divide(numbers, 100), None)
    return pc.if_else(pc.or_(alike, pc.equal(found.units, "")), numbers, None)


def _ranked(units: pa.Array) -> list[str]:
    counted = sorted(units.value_counts().to_pylist(), key=lambda it: -it["counts"])
    return [it["values"] for it in counted if it["values"]]


def _grouped_numbers(text: pa.Array, decimal: Decimal) -> pa.Array:
    """Read numbers with grouped digits or a decimal comma. What cannot be read, or can in two ways, becomes null."""
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    if decimal not in (".", ","):
        points, commas = map(np.count_nonzero, marks_shown(text))
        decimal = "," if commas > points else "." if points else decimal
    mark = "," if decimal == "," else "."
    readable = matching(text, f"{_number_pattern(mark)}|{INFINITY}")
    if decimal != mark:
        readable &= ~matching(text, _EITHER if decimal == "unsure" else _EITHER.replace("[.,]", ","))
    bare = pc.replace_substring_regex(pc.if_else(readable, text, _NULL), rf"[^\w{mark}+-]", "")
    return pc.replace_substring(bare, mark, ".").cast(pa.float64())


def has_padded_integer(text: pa.Array) -> bool:
    """Tell whether any cell is digits with a leading zero, like 007."""
    offsets = np.frombuffer(text.buffers()[1], np.int32)[text.offset : text.offset + len(text) + 1]
    if not len(data := characters(text)):
        return False
    starts = offsets[:-1] - offsets[0]
    rows = np.flatnonzero(data.take(starts, mode="clip") == ord("0"))
    rows = rows[(data.take(starts[rows] + 1, mode="clip") >= ord("0")) & (offsets[rows + 1] - offsets[rows] > 1)]
    return bool(len(rows) and matching(text.take(rows), r"^0\d+$").any())
