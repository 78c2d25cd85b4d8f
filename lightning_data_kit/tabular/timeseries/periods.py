"""Quarters, months and weeks as statistics offices and spreadsheets write them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.date_formats import DateFormat, WrittenDates
from lightning_data_kit.tabular.columns import Column
from lightning_data_kit.tabular.timeseries.frequency import commonest

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {word: number for number, name in enumerate(_MONTHS, 1) for word in (name, name[:3])} | {"sept": 9}
_MONTH = f"(?i:{'|'.join(_MONTH_NUMBERS)})"
_SHORT_MONTH = rf"^({_MONTH})[ -](\d\d)$"
_WEEK = r"^(\d{4})-?W(\d\d)$"
_FIRST_DAYS = {
    **{rf"^(?:(\d{{4}})[ /-]?Q{n + 1}|Q{n + 1}[ /-](\d{{4}}))$": rf"\1\2-{3 * n + 1:02}-01" for n in range(4)},
    r"^(\d{4}) ?M(\d\d?)$": r"\1-\2-01",
    r"^(\d\d?)[./-](\d{4})$": r"\2-\1-01",
    rf"^(?:(\d{{4}})[ /-]({_MONTH})|({_MONTH})[/-](\d{{4}}))$": r"\2\3 \1\4",
}

FIELD_NAMES = {"month": _MONTH_NUMBERS, "quarter": {f"q{number}": number for number in range(1, 5)}}
"""For a column beside a year, the number of each word in lower case."""


def first_days(words: pa.Array, has_short_months: bool) -> pa.Array:
    """Write each period as the date on which it begins. Other text stays as it is."""
    if cells.matching(words, r"^(\d+[./-]\d+[./-]\d.*)?$").all():
        return words
    for pattern, day in _FIRST_DAYS.items():
        words = pc.replace_substring_regex(words, pattern, day)
    if has_short_months:
        words = _with_a_day(words)
    if cells.matching(words, _WEEK).any():
        mondays = pc.replace_substring_regex(words, _WEEK, r"\1-W\2-1").to_pandas()
        days = pd.to_datetime(mondays, format="%G-W%V-%u", errors="coerce").dt.strftime("%Y-%m-%d")
        words = pc.coalesce(pa.array(days, pa.string()), words)
    return words


def short_months(column: Column, fitted: DateFormat | None) -> DateFormat | None:
    """Return the format of a column of months like ``Mar-24``, or ``None`` if it has none or they may be days."""
    found = (part.array.dictionary for part in column if part.is_text)
    text = pa.chunked_array([it.filter(cells.matching(it, _SHORT_MONTH)) for it in found], pa.string()).unique()
    if not len(text):
        return None
    written = text.to_pylist()
    years = np.array([int(cell[-2:]) for cell in written])
    months = np.array([_MONTH_NUMBERS[cell[:-3].lower()] for cell in written])
    if len(distances := np.diff(np.unique(12 * years + months))) and years.min() >= 1 and years.max() <= 31:
        usual = commonest(distances)
        if np.ptp(years) == 30 or usual >= 12 or (distances != usual).mean() > 0.1:
            return None
    data = column.store.data
    return WrittenDates(_with_a_day(text), [], column.name, data.origin, data.options).format(fitted or DateFormat())


def _with_a_day(words: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(words, _SHORT_MONTH, r"01-\1-\2")
