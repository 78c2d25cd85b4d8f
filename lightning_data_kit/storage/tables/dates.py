"""Columns of cells as dates and times."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.storage.tables import cells

_GUESSES = 20
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(,?[T ] *\d{1,2}:\d\d.*)?$"
_YEAR_LAST = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4}|\d\d)\b"
_DATE = (
    rf"^(((1[6-9]|2[0-2])\d\d|9999)[./-]\d\d?[./-]\d\d?|[0-3]?\d[./-][0-3]?\d[./-]\d{{4}}|[0-3]?\d/[0-3]?\d/\d\d"
    rf"|[0-3]\d\.[0-3]\d\.\d\d|\d\d?[ -]{_MONTH}[ -](\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}}){_TIME}"
)
_SHORT = rf"^(\d{{4}}([./-]?\d\d){{0,2}}|{_MONTH} \d{{4}}|\d{{4}}-{_MONTH}-\d\d?){_TIME}"  # dates only on request
_COUNTS = {  # a pattern for each way to count time: its day or second 0 of 1970, and the seconds in its unit
    r"^[2-5]\d{4}(\.\d+)?$": (25_569, 86_400),  # a spreadsheet's days, from 1954 to 2064
    r"^(9|1[0-8])\d{8}(\.\d+)?$": (0, 1),  # Unix time, from 1998 to 2030
    r"^(9|1[0-8])\d{11}$": (0, 0.001),
}
_NO_SUCH_MONTH = r"^\d{4}[./-]?(1[3-9]|[2-9]\d)"


def is_date(kind: pa.DataType) -> bool:
    """Tell whether an Arrow type holds dates or timestamps."""
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def looks_like_date(text: pa.Array) -> NDArray[np.bool_]:
    """Tell which cells have the shape of a date."""
    return cells.matching(text, _DATE)


def day_orders(text: pa.Array) -> set[bool | None]:
    """Return what dates that end in the year show: ``True`` for day first, ``False`` for month first, or ``None``."""
    shown = {
        True: r"^(1[3-9]|2\d|3[01])[./-]\d\d?[./-]\d\d",
        False: r"^\d\d?[./-](1[3-9]|2\d|3[01])[./-]\d\d",
        None: _YEAR_LAST,
    }
    return {order for order, pattern in shown.items() if cells.matching(text, pattern).any()}


def as_seconds(column: pa.Array, dayfirst: bool | None) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return a column as seconds since 1970, NaN for gaps, and the rows that cannot be read. Zones become UTC."""
    unread = np.empty(0, np.int64)
    if not is_date(column.type):
        text = cells.without_gap_words(cells.as_text(column))
        column = _parsed(text, dayfirst)
        unread = cells.unread_rows(text, column)
    moments = column.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s"), unread


def _year_first(text: pa.Array, dayfirst: bool | None) -> pa.Array:
    """Put a year of four digits first, so that pandas has nothing to guess."""
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\4-\3-\1" if dayfirst else r"\4-\1-\3")
    text = pc.replace_substring_regex(text, rf"^(\d\d?)[ -]({_MONTH})[ -](\d\d)\b", r"\3-\2-\1")
    for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
        text = pc.replace_substring_regex(text, rf"^(({years})-\w+-\d\d?\b)", rf"{century}\1")
    return text


def _parsed(text: pa.Array, dayfirst: bool | None) -> pa.Array:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:16].cast(kind)  # which fails sooner
            return text.cast(kind)
    text = _year_first(text, dayfirst)
    known = (looks_like_date(text) | cells.matching(text, _SHORT)) & ~cells.matching(text, _NO_SUCH_MONTH)
    left = text.to_pandas()[known]
    with warnings.catch_warnings(action="ignore"):
        usual = next(filter(None, map(pd.tseries.api.guess_datetime_format, left.iloc[:_GUESSES])), None)
    moments = np.full(len(text), "NaT", "datetime64[us]")
    for form in filter(None, [usual, "mixed"]):  # one format is much faster than finding each cell's own
        found = pd.to_datetime(left, format=form, errors="coerce", utc=True).dropna()
        moments[found.index] = found.dt.tz_localize(None).to_numpy()
        left = left.drop(found.index)
    for pattern, (origin, unit) in _COUNTS.items():
        rows = cells.matching(text, pattern) & np.isnat(moments)
        moments[rows] = np.rint((np.asarray(text.filter(rows).cast(pa.float64())) - origin) * unit).astype("M8[s]")
    return pa.array(moments, from_pandas=True)
