"""Columns of cells as dates and times."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.storage.tables import cells

POSIX_FIRST_YEAR = 1969
"""The first of the hundred years in which ``strptime`` puts a two-digit year."""

_GUESSES = 20
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(,?[T ] *\d{1,2}(:\d\d|\.\d\d\.\d\d).*)?$"
_YEAR_LAST = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4}|\d\d)\b"
_DATE = (
    rf"^(((1[6-9]|2[0-2])\d\d|9999)[./-]\d\d?[./-]\d\d?|[0-3]?\d[./-][0-3]?\d[./-]\d{{4}}|[0-3]?\d/[0-3]?\d/\d\d"
    rf"|[0-3]\d\.[0-3]\d\.\d\d|\d\d?[ /-]{_MONTH}[ /-](\d\d){{1,2}}|{_MONTH} \d\d?(,? \d\d|, )\d\d){_TIME}"
)
_DD, _MM = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])"
_THREE_NUMBERS = rf"^\d+[./-]\d+[./-]\d+{_TIME}"
_DATE_OR_CODE = rf"^(({_DD}-{_MM}|{_MM}-{_DD})-\d\d|\d\d[/-]{_MM}[/-](0[1-9]|[12]\d|3[01])){_TIME}"
_DATE_OR_VERSION = rf"^{_DD}\.{_MM}\.\d\d{_TIME}"
_CLOCK = r"^(?P<h>[01]?\d|2[0-4])[:.](?P<m>[0-5]\d)(?:[:.](?P<s>[0-5]\d(?:\.\d+)?))? ?(?P<half>(?i:[ap]m)?)$"
_DOTTED_CLOCK = r"^([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d$"
_OPEN_TO_DOUBT = rf"^(?P<date>\d\d?[./-]\d\d?[./-]\d+|(?:\d\d?[ /-]{_MONTH}[ /-]|{_MONTH} \d\d?, )\d\d\b)"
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
    """Tell which of a column's distinct cells are dates by their shape.

    12-03-24 may also be a code, 1.3.24 a version and 10.03.24 a time, so those go by the other cells.
    """
    found, triples = cells.matching(text, _DATE), cells.matching(text, _THREE_NUMBERS)
    if not triples.any():
        return found
    if _are_dotted_times(text.filter(triples)):
        return found & ~triples
    likely = found | cells.matching(text, _DATE_OR_CODE)
    if cells.matching(text, r"^(1[3-9]|2\d|3[01])\.").any():
        likely |= cells.matching(text, _DATE_OR_VERSION)
    return likely if np.count_nonzero(triples & ~likely) <= max(0.1 * np.count_nonzero(triples), 1) else found


def are_times(text: pa.Array) -> bool:
    """Tell whether most of a column's distinct cells are times of day, like 18:00 or 18.00.00."""
    found = cells.matching(text, _CLOCK) & cells.matching(text, r":|\..*\.") & ~looks_like_date(text)
    return bool(2 * np.count_nonzero(found) > len(text) - text.null_count)


def as_hours(text: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return times of day as hours since midnight, NaN where missing, and the rows that cannot be read."""
    text = cells.without_missing_words(cells.as_text(text))
    found = pc.extract_regex(text, _CLOCK)
    hour, minute, second = (cells.as_numbers(pc.struct_field(found, name), ".")[0] for name in "hms")
    am, pm = (cells.matching(pc.struct_field(found, "half"), f"(?i){half}") for half in "ap")
    hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
    return hour + minute / 60 + np.nan_to_num(second) / 3600, cells.unread_rows(text, found)


def ambiguous_dates(text: pa.Array) -> pa.Array:
    """Return the distinct dates, without their times, whose order or century may be in doubt."""
    found = pc.extract_regex(text.filter(cells.matching(text, _OPEN_TO_DOUBT)), _OPEN_TO_DOUBT)
    return pc.struct_field(found, "date").unique()


def two_digit_years(text: pa.Array, yearfirst: bool | None) -> list[int]:
    """Return the distinct years that are written without a century, in order."""
    found = pc.extract_regex(_year_first(text, None, yearfirst), r"^(?P<year>\d\d)-\w+\.?-\d\d?\b")
    return sorted(map(int, pc.struct_field(found, "year").drop_null().unique().to_pylist()))


def day_orders(text: pa.Array) -> set[bool | None]:
    """Return what dates that end in the year show: ``True`` for day first, ``False`` for month first, or ``None``."""
    shown = {
        True: r"^(1[3-9]|2\d|3[01])[./-]\d\d?[./-]\d\d",
        False: r"^\d\d?[./-](1[3-9]|2\d|3[01])[./-]\d\d",
        None: _YEAR_LAST,
    }
    return {order for order, pattern in shown.items() if cells.matching(text, pattern).any()}


def as_seconds(
    column: pa.Array, dayfirst: bool | None, yearfirst: bool | None = None, first_year: int | None = None
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return a column as seconds since 1970, NaN where missing, and the rows that cannot be read. Zones become UTC."""
    unread = np.empty(0, np.int64)
    if not is_date(column.type):
        text = cells.without_missing_words(cells.as_text(column))
        column = _parsed(text, dayfirst, yearfirst, first_year or POSIX_FIRST_YEAR)
        unread = cells.unread_rows(text, column)
    moments = column.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s"), unread


def _are_dotted_times(triples: pa.Array) -> bool:
    """Tell whether all cells can be times, and either are on the minute or often cannot be dates."""
    if not cells.matching(triples, _DOTTED_CLOCK).all():
        return False
    valid = cells.matching(triples, rf"^({_DD}\.{_MM}|{_MM}\.{_DD})\.") | cells.matching(triples, r"^00\.00\.00")
    return bool(cells.matching(triples, r"\.00$").all() or valid.mean() <= 0.75)


def _year_first(text: pa.Array, dayfirst: bool | None, yearfirst: bool | None) -> pa.Array:
    """Write dates as year, month and day with dashes, so that pandas has nothing to guess."""
    if yearfirst:
        text = pc.replace_substring_regex(text, r"^(\d\d)[./-](\d\d?)[./-](\d\d?)\b", r"\1-\2-\3")
    year_last = _YEAR_LAST.replace(r"|\d\d)", ")") if yearfirst else _YEAR_LAST
    text = pc.replace_substring_regex(text, year_last, r"\4-\3-\1" if dayfirst else r"\4-\1-\3")
    text = pc.replace_substring_regex(text, rf"^(\d\d?)[ /-]({_MONTH})[ /-](\d\d)\b", r"\3-\2-\1")
    return pc.replace_substring_regex(text, rf"^({_MONTH}) (\d\d?), (\d\d)($|[ ,])", r"\3-\1-\2\4")


def _with_century(text: pa.Array, first_year: int) -> pa.Array:
    century, first = divmod(first_year, 100)
    for years in ("|".join(f"{year:02}" for year in range(first, 100)), r"\d\d"):
        text = pc.replace_substring_regex(text, rf"^(({years})-\w+\.?-\d\d?\b)", rf"{century}\1")
        century += 1
    return text


def _parsed(text: pa.Array, dayfirst: bool | None, yearfirst: bool | None, first_year: int) -> pa.Array:
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:16].cast(kind)  # which fails sooner
            return text.cast(kind)
    text = _with_century(_year_first(text, dayfirst, yearfirst), first_year)
    text = pc.replace_substring_regex(text, r"([T ]\d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3")
    known = (cells.matching(text, _DATE) | cells.matching(text, _SHORT)) & ~cells.matching(text, _NO_SUCH_MONTH)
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
