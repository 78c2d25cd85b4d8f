"""Tell from a column's cells what kind of column it is."""

import re
from collections import Counter
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.layout import UNNAMED
from lightning_data_kit.tabular.source import TableSource

Kind = Literal["numeric", "boolean", "date", "categorical", "nested", "empty"]

_STRAY_SHARE = 0.05
_FEW_WORDS = 3
_MANY_NUMBERS = 10
_DATE_SHARE = 0.6
_LOOKED_AT = 1 << 10  # distinct words of each part that are matched against patterns
_DECORATED = r"^[(+-]?[$€£¥]? ?-?\d[\d.,]*( ?[%$€£)-]| [A-Za-z°µ/²³]{1,5}|[a-z°µ/]{1,5})?$"
_ID = re.compile(rf".*id|id .+|.*identifier|(.+ )?(idx|key|pk|no|nr)|index|row( ?(no|num|number))?|{UNNAMED[:-1]} \d+")
_NO_ID = re.compile(r".*(paid|acid|humid|valid|liquid|solid|fluid|lipid|grid|covid|hybrid|\b(bid|mid|aid|kid))")


def kind_of(source: TableSource, name: str) -> Kind:
    """Infer a column's kind from all its rows.

    A column that is numbers but for a few stray cells is numeric, so that reading it fails at those cells.
    """
    if name in source.store.declared:
        return "categorical"
    rows: Counter[str] = Counter()
    words: set[str] = set()
    numbers: set[Any] = set()
    for part in source.parts:
        column = source.array(part, name)
        if pa.types.is_nested(column.type) or "binary" in str(column.type):
            return "nested"
        if dates.is_date(column.type):
            return "date"
        if pa.types.is_boolean(column.type):
            rows["boolean"] += len(column) - column.null_count
        elif pa.types.is_dictionary(column.type):
            if cells.has_padded_integer(column.dictionary):
                return "categorical"
            _tally(source, part, name, rows, words, numbers)
        elif not _holds_numbers(column.type):  # times of day, intervals, UUIDs
            return "categorical"
        else:
            rows["number"] += len(column) - column.null_count
            if len(numbers) <= _MANY_NUMBERS:
                numbers.update(column[:_LOOKED_AT].drop_null().to_pylist())
    return _verdict(rows, words, len(numbers))


def is_named_like_id(name: str) -> bool:
    """Tell whether a column's name says that it numbers the rows."""
    words = " ".join(re.findall(r"[a-z]+|\d+", name.casefold()))
    return bool(_ID.fullmatch(words) and not _NO_ID.fullmatch(words))


def _holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)  # pandas stores a period as its number
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration, pa.types.is_null)
    return any(test(kind) for test in tests)


def _tally(source: TableSource, part: int, name: str, rows: Counter[str], words: set[str], numbers: set[Any]) -> None:
    """Count a part's rows by what they look like. Note some of its words and numbers."""
    distinct, codes = source.words(part, name)
    counts = np.bincount(codes, minlength=len(distinct))
    text = cells.without(cells.as_text(distinct), (), gap_words=True)
    looked_at = np.linspace(0, len(text) - 1, min(len(text), _LOOKED_AT)).astype(int)
    text, weight = text.take(looked_at), counts[looked_at] * (counts.sum() / max(counts[looked_at].sum(), 1))
    left: NDArray[np.bool_] = np.asarray(text.is_valid())
    for look, found in (
        ("number", cells.looks_numeric(text) | cells.matching(text, r"^[+-]?(?i:inf|infinity)$")),
        ("boolean", cells.matching(text, "^(True|False)$")),
        ("date", dates.looks_like_date(text)),
        ("word", left),
    ):
        found, left = found & left, left & ~found
        rows[look] += round(weight[found].sum())
        if look in ("number", "word") and len(kept := numbers if look == "number" else words) < _LOOKED_AT:
            kept.update(text.filter(found).to_pylist())


def _verdict(rows: Counter[str], words: set[str], distinct_numbers: int) -> Kind:
    filled = rows.total()
    if not filled:
        return "empty"
    if rows["boolean"] == filled:
        return "boolean"
    if rows["date"] >= _DATE_SHARE * filled:
        return "date"
    strays = filled - rows["number"]
    if strays <= max(_STRAY_SHARE * filled, rows["number"] > 1):
        return "numeric"
    text = pa.array(words, pa.string())
    markers = len(words) <= _FEW_WORDS and (distinct_numbers > _MANY_NUMBERS or not cells.matching(text, r"\w").any())
    with_units = len(words) + distinct_numbers > 2 * _MANY_NUMBERS and cells.matching(text, _DECORATED).all()
    return "numeric" if words and ((rows["number"] and markers) or with_units) else "categorical"
