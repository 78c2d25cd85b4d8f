"""Read the time of each row: from whole numbers, dates, a date beside an hour, or a year beside a month."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.tabular.columns import Column, ColumnPart, Floats
from lightning_data_kit.tabular.timeseries import periods
from lightning_data_kit.tabular.timeseries.frequency import DAY, HOUR, SECOND
from lightning_data_kit.tabular.timeseries.timeline import Times
from lightning_data_kit.tabular.timeseries.zones import local_times, refuse_rows

_OFFSET = r"(\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_CALENDAR_FIELDS = ("year", "quarter", "month", "day", "hour", "minute", "second")
_YEAR, _MONTH, _DAY = r"(18|19|20|21)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_AMBIGUOUS_FORMS = {  # each with the power of ten at whose multiples its numbers jump
    "years and quarters": (rf"^{_YEAR}[1-4]$", 10),
    "years and weeks": (rf"^{_YEAR}([0-4]\d|5[0-3])$", 100),
    "years and days of the year": (rf"^{_YEAR}([0-2]\d\d|3[0-6]\d)$", 1000),
    "dates like YYMMDD": (rf"^\d\d?{_MONTH}{_DAY}$", 100),
    "dates like DDMMYYYY": (rf"^([1-9]|{_DAY}){_MONTH}{_YEAR}$", 10_000),
    "dates like MMDDYYYY": (rf"^([1-9]|{_MONTH}){_DAY}{_YEAR}$", 10_000),
}
_CELLS_TRIED = 16
_FIX = "Fix or remove these rows."


def read_times(columns: Sequence[Column], as_dates: bool, fitted: DateFormat | None) -> Times:
    """Return the times of a table.

    Args:
        as_dates: Whether numbers are dates, as Unix time is.
        fitted: How the training data writes its dates.
    """
    first, *others = columns
    names = [column.name.casefold() for column in columns]
    if others and "year" in names and set(names) <= set(_CALENDAR_FIELDS):
        return _from_fields(dict(zip(names, columns, strict=True)))
    times = _from_numbers(first) if _holds_numbers(first) and not as_dates else _from_dates(first, fitted)
    if not others:
        return times
    if len(others) > 1 or not times.are_dates or (times.local % DAY).any():
        raise DataError(
            f"time={[column.name for column in columns]} must be a column of days and then one of hours or times of "
            f"day, or columns named {', '.join(_CALENDAR_FIELDS)}. Join any others into one column."
        )
    hours = np.concatenate(list(map(_hours, others[0])))
    wanted = "an hour from 0 to 24, or a time of day, in every row"
    hours = hours[refuse_rows(others[0], ~((hours >= 0) & (hours <= 24)), wanted, _FIX)]
    return Times(times.local + np.rint(hours * HOUR / 1000).astype(np.int64) * 1000)


def joined_times(first: Times, second: Times) -> Times:
    """Return the times of two tables, one below the other."""
    if first.are_dates != second.are_dates or (first.utc is None) != (second.utc is None):
        raise DataError(
            "data and predict write their times differently: as numbers and as dates, or with and without a zone. "
            "Write them alike, or pass timezone= for those that have none."
        )
    utc = None if first.utc is None or second.utc is None else np.concatenate([first.utc, second.utc])
    zone = first.zone if first.zone == second.zone else None
    return Times(np.concatenate([first.local, second.local]), first.are_dates, utc, zone)


def _is_period(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "pandas.period"


def _holds_numbers(column: Column) -> bool:
    part = next(iter(column))
    if part.is_text:
        return bool(cells.looks_numeric(cells.as_text(part.array.dictionary[:_CELLS_TRIED]).drop_null()).all())
    return not (dates.is_date(part.array.type) or _is_period(part.array.type))


def _whole_numbers(column: Column) -> NDArray[np.int64]:
    values = np.concatenate([part.numbers(_FIX) for part in column])
    values = values[refuse_rows(column, np.isnan(values), "a time in every row", _FIX)]
    advice = "Count the steps in a unit that makes them so, or name the column in dates= if it holds Unix time."
    is_inexact = (values != np.rint(values)) | (np.abs(values) >= 2**53)
    return values[refuse_rows(column, is_inexact, "whole numbers below 2**53", advice)].astype(np.int64)


def _from_numbers(column: Column) -> Times:
    """Read whole numbers. 20240131 and 202401 are dates: as numbers they would jump at the end of a month or year."""
    numbers = _whole_numbers(column)
    codes, distinct = pd.factorize(numbers, sort=True)
    moments = _packed_dates(distinct)
    if moments is not None and not moments.hasnans:
        return Times(moments.asi8[codes])
    if len(np.unique(np.diff(distinct))) > 1:
        _refuse_packed(column.name, distinct)
    if moments is None or moments.isna().mean() >= 0.1:
        return Times(numbers, are_dates=False)
    rows = refuse_rows(column, moments.isna()[codes], f"dates like {distinct[moments.notna()][0]}", _FIX)
    return Times(moments.asi8[codes][rows])


def _packed_dates(numbers: NDArray[np.int64]) -> pd.DatetimeIndex | None:
    """Read sorted numbers as YYYYMM, or as YYYYMMDD and perhaps HH, MM and SS. NaT stands for those that are none."""
    digits = len(str(numbers[0]))
    first_year, last_year = numbers[[0, -1]] // 10 ** max(digits - 4, 0)
    if digits not in range(6, 15, 2) or not 1800 <= first_year <= last_year - (digits == 6) <= 2200:
        return None
    days, clock = np.divmod((numbers * 100 + 1 if digits == 6 else numbers) * 10 ** (14 - max(digits, 8)), 1_000_000)
    hours, minutes, seconds = clock // 10_000, clock // 100 % 100, clock % 100
    moments = pd.to_datetime(days.astype(str), format="%Y%m%d", errors="coerce")
    moments += pd.to_timedelta(3600 * hours + 60 * minutes + seconds, "s")
    return moments.as_unit("us").where((clock <= 24_00_00) & (minutes < 60) & (seconds < 60))


def _refuse_packed(name: str, numbers: NDArray[np.int64]) -> None:
    """Refuse sorted, unevenly spaced numbers that all fit a form of dates which is too ambiguous to be read."""
    text = pa.array(numbers).cast(pa.string())
    for form, (pattern, divisor) in _AMBIGUOUS_FORMS.items():
        if numbers[0] // divisor < numbers[-1] // divisor and cells.matching(text, pattern).all():
            raise DataError(
                f"Column {name!r} seems to hold {form}, from {numbers[0]} to {numbers[-1]}, which as numbers are not "
                "evenly spaced. Write them like 2024-03-01 or, if they count steps, count from 0."
            )


def _from_fields(columns: dict[str, Column]) -> Times:
    fields = {name: _field(column, periods.FIELD_NAMES.get(name, {})) for name, column in columns.items()}
    quarter = fields.pop("quarter", 1)
    moments = pd.to_datetime(pd.DataFrame({"month": 3 * quarter - 2, "day": 1} | fields), errors="coerce")
    rows = refuse_rows(columns["year"], moments.isna().to_numpy(), f"a date together with {', '.join(columns)}", _FIX)
    return Times(pd.DatetimeIndex(moments).as_unit("us").asi8[rows])


def _field(column: Column, names: dict[str, int]) -> NDArray[np.int64]:
    """Read a part of the date, which may be a word like March or Q1."""
    if not names or _holds_numbers(column):
        return _whole_numbers(column)
    found, spellings = [], names | {form.format(it): it for it in names.values() for form in ("{}", "{:02}")}
    for words, codes in (part.words() for part in column):
        found.append(np.array([spellings.get(word.lower().rstrip("."), 0) for word in words.to_pylist()])[codes])
    numbers = np.concatenate(found)
    wanted = f"numbers, or English names like {next(iter(names)).title()!r}"
    return numbers[refuse_rows(column, numbers == 0, wanted, _FIX)]


def _from_dates(column: Column, fitted: DateFormat | None) -> Times:
    parts, short_months = list(column), periods.short_months(column, fitted)
    form = short_months or column.date_format(fitted)
    moments, local = map(
        np.concatenate, zip(*(_seconds(part, form, bool(short_months)) for part in parts), strict=True)
    )
    advice = f"{_FIX} Dates are best written like 2024-03-01 18:00."
    rows = refuse_rows(column, np.isnan(moments), "a date or a whole number in every row", advice)
    moments, local = moments[rows], local[rows]
    utc = np.rint(moments * SECOND).astype(np.int64)
    zones = {getattr(part.array.type, "tz", None) for part in parts}
    if None not in zones:
        zone = str(zones.pop()) if len(zones) == 1 else "UTC"
        return Times(local_times(utc, zone), True, utc, zone)
    if (lacks_offset := np.isnan(local)).all() and len(zones) == 1:
        return Times(utc)
    rows = refuse_rows(column, lacks_offset, "a UTC offset in every row or in none", "Write all times alike.")
    utc, offsets = utc[rows], np.rint((local - moments)[rows] / 60).astype(np.int64)
    hours, minutes = divmod(abs(int(offsets[0])), 60)
    fixed = f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}"
    return Times(utc + offsets * 60 * SECOND, True, utc, None if np.ptp(offsets) else fixed)


def _seconds(part: ColumnPart, form: DateFormat, has_short_months: bool) -> tuple[Floats, Floats]:
    """Return each cell as seconds since 1970, and its local time if it is text with an offset. NaN stands for none."""
    kind, none = part.array.type, np.full(len(part.array), np.nan)
    if _is_period(kind):
        starts = pd.PeriodIndex(part.array.to_pandas()).to_timestamp()
        return dates.as_seconds(pa.array(starts), None)[0], none
    if dates.is_date(kind):
        return part.seconds(), none
    words, codes = part.words()
    words = periods.first_days(words, has_short_months)

    def parsed(text: pa.Array) -> Floats:
        return dates.as_seconds(text, form.dayfirst, form.yearfirst, form.first_year)[0][codes]

    if not (has_offset := cells.matching(words, _OFFSET)).any():
        return parsed(words), none
    return parsed(words), np.where(has_offset[codes], parsed(pc.replace_substring_regex(words, _OFFSET, r"\1")), none)


def _hours(part: ColumnPart) -> Floats:
    is_clock = pa.types.is_time(part.array.type) or (part.is_text and dates.are_times(cells.as_text(part.words()[0])))
    hours = part.hours() if is_clock else part.numbers(_FIX)
    return hours / 3600 if pa.types.is_duration(part.array.type) else hours
