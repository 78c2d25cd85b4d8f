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
from lightning_data_kit.tabular.columns import Column, ColumnPart, Floats, Mask
from lightning_data_kit.tabular.timeseries.frequency import DAY, HOUR, SECOND, Instants
from lightning_data_kit.tabular.timeseries.timeline import Times

_OFFSET = r"(\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_CALENDAR_FIELDS = ("year", "quarter", "month", "day", "hour", "minute", "second")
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
    return Times(times.local + np.rint(hours * HOUR / 1000).astype(np.int64) * 1000)


def in_zone(times: Times, zone: str, series: NDArray[np.integer], column: Column) -> Times:
    """Place times in a zone. Of an hour that a series has twice as the clocks go back, the first row is the earlier."""
    if not times.are_dates:
        raise DataError(f"timezone={zone!r} is for dates, but column {column.name!r} holds numbers. Name it in dates=.")
    if times.utc is not None:
        return Times(_local(times.utc, zone), True, times.utc, zone)
    index = pd.DatetimeIndex(times.local.view("M8[us]"))
    earlier, later = (
        index.tz_localize(zone, np.full(len(index), is_summer), "shift_forward").asi8 for is_summer in (True, False)
    )
    if np.ptp(times.local % DAY):  # a day exists even where its midnight does not
        skipped = _local(earlier, zone) != times.local
        _refuse(column, skipped, f"times that exist in {zone}", "The clocks skip these. Check timezone=.")
    twice = np.flatnonzero(earlier != later)
    second = twice[pd.DataFrame({"series": series[twice], "time": times.local[twice]}).duplicated().to_numpy()]
    utc = earlier.copy()
    utc[second] = later[second]
    rows = np.flatnonzero(np.isin(series, series[second]))
    if (pd.Series(utc[rows]).groupby(series[rows]).diff() < 0).any():
        advice = (
            "The clocks go back here, and only the order of the rows can tell the two hours apart. Sort each series by "
            "time, or write the times with their UTC offsets."
        )
        _refuse(column, np.isin(np.arange(len(utc)), second), "times that name one moment", advice)
    return Times(times.local, True, utc, zone)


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


def _refuse(column: Column, wrong: Mask, wanted: str, advice: str) -> None:
    if wrong.any():
        for part in column:
            part.refuse(wrong[part.rows], wanted, advice)


def _local(utc: Instants, zone: str) -> Instants:
    local: Instants = pd.DatetimeIndex(utc.view("M8[us]"), tz="UTC").tz_convert(zone).tz_localize(None).asi8
    return local


def _is_period(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "pandas.period"


def _holds_numbers(column: Column) -> bool:
    part = next(iter(column))
    if part.is_text:
        return bool(cells.looks_numeric(cells.as_text(part.array.dictionary[:_CELLS_TRIED]).drop_null()).all())
    return not (dates.is_date(part.array.type) or _is_period(part.array.type))


def _whole_numbers(column: Column) -> NDArray[np.int64]:
    values = np.concatenate([part.numbers(_FIX) for part in column])
    _refuse(column, np.isnan(values), "a time in every row", _FIX)
    advice = "Count the steps in a unit that makes them so, or name the column in dates= if it holds Unix time."
    _refuse(column, (values != np.rint(values)) | (np.abs(values) >= 2**53), "whole numbers below 2**53", advice)
    return values.astype(np.int64)


def _from_numbers(column: Column) -> Times:
    """Read whole numbers. 20240131 and 202401 are dates: as numbers they would jump at the end of a month or year."""
    numbers = _whole_numbers(column)
    least, most = numbers.min(), numbers.max()
    has_days = least >= 1800_01_01 and most <= 2200_12_31
    has_years = least >= 1800_01 and most <= 2200_53 and least // 100 < most // 100
    if not (has_days or has_years):
        return Times(numbers, are_dates=False)
    codes, distinct = pd.factorize(numbers)
    days = pd.to_datetime((distinct if has_days else distinct * 100 + 1).astype(str), format="%Y%m%d", errors="coerce")
    if not days.hasnans:
        return Times(days.as_unit("us").asi8[codes])
    if has_years and ((distinct % 100) <= 53).all():
        raise DataError(
            f"Column {column.name!r} seems to hold years and weeks, from {least} to {most}, which jump at each new "
            "year. Write a date for each week, or number the weeks on from 0."
        )
    if has_days and days.isna().mean() < 0.1:
        _refuse(column, days.isna()[codes], "dates like 20240131", _FIX)
    return Times(numbers, are_dates=False)


def _from_fields(columns: dict[str, Column]) -> Times:
    fields = {name: _whole_numbers(column) for name, column in columns.items()}
    quarter = fields.pop("quarter", 1)
    moments = pd.to_datetime(pd.DataFrame({"month": 3 * quarter - 2, "day": 1} | fields), errors="coerce")
    _refuse(columns["year"], moments.isna().to_numpy(), f"a date together with {', '.join(columns)}", _FIX)
    return Times(pd.DatetimeIndex(moments).as_unit("us").asi8)


def _from_dates(column: Column, fitted: DateFormat | None) -> Times:
    parts = list(column)
    moments, local = map(np.concatenate, zip(*(_seconds(part, fitted) for part in parts), strict=True))
    advice = f"{_FIX} Dates are best written like 2024-03-01 18:00."
    _refuse(column, np.isnan(moments), "a date or a whole number in every row", advice)
    utc = np.rint(moments * SECOND).astype(np.int64)
    zones = {getattr(part.array.type, "tz", None) for part in parts}
    if None not in zones:
        zone = str(zones.pop()) if len(zones) == 1 else "UTC"
        return Times(_local(utc, zone), True, utc, zone)
    if (lacks_offset := np.isnan(local)).all() and len(zones) == 1:
        return Times(utc)
    _refuse(column, lacks_offset, "a UTC offset in every row or in none", "Write all times alike.")
    offsets = np.rint((local - moments) / 60).astype(np.int64)
    hours, minutes = divmod(abs(int(offsets[0])), 60)
    fixed = f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}"
    return Times(utc + offsets * 60 * SECOND, True, utc, None if np.ptp(offsets) else fixed)


def _seconds(part: ColumnPart, fitted: DateFormat | None) -> tuple[Floats, Floats]:
    """Return each cell as seconds since 1970, and its local time if it is text with an offset. NaN stands for none."""
    kind, none = part.array.type, np.full(len(part.array), np.nan)
    if _is_period(kind):
        starts = pd.PeriodIndex(part.array.to_pandas()).to_timestamp()
        return dates.as_seconds(pa.array(starts), None)[0], none
    if dates.is_date(kind):
        return part.seconds(), none
    (words, codes), form = part.words(), part.column.date_format(fitted)

    def parsed(text: pa.Array) -> Floats:
        return dates.as_seconds(text, form.dayfirst, form.yearfirst, form.first_year)[0][codes]

    if pc.any(pc.match_substring(words, "Q")).as_py():
        for quarter in range(4):
            pattern = rf"^(?:(\d{{4}})[ /-]?Q{quarter + 1}|Q{quarter + 1}[ /-](\d{{4}}))$"
            words = pc.replace_substring_regex(words, pattern, rf"\1\2-{3 * quarter + 1:02}-01")
    if not (has_offset := cells.matching(words, _OFFSET)).any():
        return parsed(words), none
    return parsed(words), np.where(has_offset[codes], parsed(pc.replace_substring_regex(words, _OFFSET, r"\1")), none)


def _hours(part: ColumnPart) -> Floats:
    is_clock = pa.types.is_time(part.array.type) or (part.is_text and dates.are_times(cells.as_text(part.words()[0])))
    hours = part.hours() if is_clock else part.numbers(_FIX)
    if pa.types.is_duration(part.array.type):
        hours = hours / 3600
    part.refuse(~((hours >= 0) & (hours <= 24)), "an hour from 0 to 24, or a time of day, in every row", _FIX)
    return hours
