"""Place local times in a zone, across clock changes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.columns import Column, Mask
from lightning_data_kit.tabular.timeseries.frequency import DAY, Instants
from lightning_data_kit.tabular.timeseries.timeline import Times

_SKIPPED_ADVICE = "The clocks skip these. Check timezone=, or leave it out if the times ignore summer time."
_UNORDERED_ADVICE = (
    "The clocks go back here, and only the order of the rows can tell the two hours apart. Sort each series by time, "
    "or write the times with their UTC offsets."
)


def in_zone(times: Times, zone: str, series: NDArray[np.integer], column: Column) -> Times:
    """Place times in a zone. Of an hour that a series has twice as the clocks go back, the first row is the earlier.

    Meters name an hour by its end: in New York they skip 03:00 and repeat 02:00, where clocks skip 02:00 and repeat
    01:00. Times are read in that way if fewer of them are then impossible.
    """
    if not times.are_dates:
        raise DataError(f"timezone={zone!r} is for dates, but column {column.name!r} holds numbers. Name it in dates=.")
    if times.utc is not None:
        return Times(local_times(times.utc, zone), True, times.utc, zone)
    placed = _placed(times.local, zone, series)
    if placed.faults:
        placed = min(placed, _placed(times.local, zone, series, as_ends=True), key=lambda it: it.faults)
    refuse_rows(column, placed.skipped, f"times that exist in {zone}", _SKIPPED_ADVICE)
    refuse_rows(column, placed.unordered, "times that name one moment", _UNORDERED_ADVICE)
    return Times(times.local, True, placed.utc, zone)


class _Placed(NamedTuple):
    """Local times in UTC, the rows that the clocks skip or that need an order, and the number of impossible rows."""

    utc: Instants
    skipped: Mask
    unordered: Mask
    faults: int


def _placed(local: Instants, zone: str, series: NDArray[np.integer], as_ends: bool = False) -> _Placed:
    local = local - as_ends  # an interval's last microsecond
    index = pd.DatetimeIndex(local.view("M8[us]"))
    earlier, later = (
        index.tz_localize(zone, np.full(len(index), is_summer), "shift_forward").asi8 for is_summer in (True, False)
    )
    has_hours = bool(np.ptp(local % DAY))  # a day exists even where its midnight does not
    skipped = (local_times(earlier, zone) != local) & has_hours
    days = pd.unique(local // DAY)
    midnights = (pd.DatetimeIndex(((days + later_by) * DAY).view("M8[us]")) for later_by in (0, 1))
    starts, ends = (it.tz_localize(zone, np.ones(len(days), bool), "shift_forward").asi8 for it in midnights)
    rows = np.flatnonzero(np.isin(local // DAY, days[ends - starts > DAY]))  # of days on which the clocks go back
    near = pd.DataFrame({"series": series[rows], "time": local[rows], "day": local[rows] // DAY}, rows)
    second = rows[near.duplicated().to_numpy()]
    utc = earlier.copy()
    utc[second] = later[second]
    keys = [near["series"], near["day"]]
    goes_back = (pd.Series(utc[rows], rows).groupby(keys).diff() < 0).groupby(keys).transform("any")
    unordered = np.zeros(len(local), bool)
    unordered[second] = goes_back[second].to_numpy(bool) & (earlier != later)[second]
    repeats = np.count_nonzero((earlier == later)[second])
    return _Placed(utc + as_ends, skipped, unordered, int(skipped.sum() + repeats))


def local_times(utc: Instants, zone: str) -> Instants:
    """Return what a zone's clocks show at these moments."""
    local: Instants = pd.DatetimeIndex(utc.view("M8[us]"), tz="UTC").tz_convert(zone).tz_localize(None).asi8
    return local


def refuse_rows(column: Column, wrong: Mask, wanted: str, advice: str) -> Ids | slice:
    """Raise an error that shows the first wrong cells of a whole column, if there are any.

    Returns:
        The row to take each row's time from. For a check, which reads on, the first good row replaces the wrong ones.
    """
    if not wrong.any():
        return np.s_[:]
    for part in column:
        part.refuse(wrong[part.rows], wanted, advice)
    if wrong.all():
        raise DataError(f"No row of column {column.name!r} has a usable time.")
    return np.where(wrong, wrong.argmin(), np.arange(len(wrong)))
