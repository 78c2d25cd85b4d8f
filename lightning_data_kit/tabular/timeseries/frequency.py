"""The distance between a series' steps: a number, a duration, a day of the working week, or months."""

import calendar
import numbers
import re
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError

Instants = NDArray[np.int64]
"""Microseconds since 1970, or the whole numbers of a time column that holds no dates."""

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

_BUSINESS_DAYS = "1111100"
_DURATIONS = {  # by pandas' name
    "W": ("week", 7 * DAY),
    "D": ("day", DAY),
    "h": ("hour", HOUR),
    "min": ("minute", 60 * SECOND),
    "s": ("second", SECOND),
    "ms": ("millisecond", 1000),
    "us": ("microsecond", 1),
}
_MONTHS = {"Y": ("year", 12), "Q": ("quarter", 3), "M": ("month", 1)}


@dataclass(frozen=True)
class Frequency:
    """So many of a unit.

    Attributes:
        weekmask: For the unit ``"weekday"``, a 1 for each day that counts, from Monday.
    """

    unit: Literal["number", "microsecond", "weekday", "month"]
    size: int = 1
    weekmask: str = ""

    @classmethod
    def parse(cls, step: int | str) -> Self:
        """Read the ``step`` argument."""
        if isinstance(step, numbers.Integral) and step > 0:
            return cls("number", int(step))
        if match := re.fullmatch(r"([1-9]\d*)? ?(?:([YQM])[SE]?|(B|W|[Dd]|[Hh]|min|s|ms|us))", str(step)):
            count, months, other = int(match[1] or 1), match[2], match[3]
            if months:
                return cls("month", count * _MONTHS[months][1])
            if other == "B":
                return cls("weekday", count, _BUSINESS_DAYS)
            return cls("microsecond", count * _DURATIONS[{"d": "D", "H": "h"}.get(other, other)][1])
        raise DataError(
            f"step={step!r} must be a whole number, or text like '15min', '1h', '1D', 'B' (business days), '1W', '1M' "
            "(months), '1Q' or '1Y'."
        )

    @classmethod
    def infer(cls, times: Instants, are_dates: bool) -> Self:
        """Take the commonest distance between some distinct, sorted times."""
        distances = np.diff(times)
        usual = commonest(distances)
        if not are_dates:
            return cls("number", usual)
        is_even = not (distances % usual).any()
        if usual >= 28 * DAY:
            keeps_its_day = len(np.unique(day_of_month(times))) == 1 or is_month_end(times).all()
            if keeps_its_day or not is_even:
                return cls("month", max(commonest(np.diff(cls("month").ordinals(times))), 1))
        if usual < 7 * DAY and not (distances % DAY).any() and (usual == DAY or not is_even):
            seen = np.bincount((times // DAY + 3) % 7, minlength=7) > 0
            weekmask = "".join(map(str, seen.astype(int)))
            days_needed = 7 if weekmask == _BUSINESS_DAYS else 21  # to rule out that they are missing by chance
            if not seen.all() and times[-1] - times[0] >= days_needed * DAY:
                return cls("weekday", 1, weekmask)
        return cls("microsecond", usual)

    @property
    def length(self) -> int:
        """About how many microseconds a step takes."""
        return self.size * {"weekday": DAY, "month": 31 * DAY}.get(self.unit, 1)

    def ordinals(self, times: Instants) -> NDArray[np.int64]:
        """Return how many units after 1970 each time lies."""
        if self.unit == "month":
            return times.view("M8[us]").astype("M8[M]").view(np.int64)
        if self.unit == "weekday":
            weeks, weekday = np.divmod(times // DAY + 3, 7)
            return weeks * len(self._weekdays) + np.searchsorted(self._weekdays, np.arange(7))[weekday]
        return times

    def beginnings(self, ordinals: NDArray[np.int64]) -> Instants:
        """Return the time at which each of these units begins."""
        if self.unit == "month":
            return ordinals.view("M8[M]").astype("M8[us]").view(np.int64)
        if self.unit == "weekday":
            weeks, place = np.divmod(ordinals, len(self._weekdays))
            return (weeks * 7 + self._weekdays[place] - 3) * DAY
        return ordinals

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:,}"
        if self.unit == "weekday":
            days = ", ".join(calendar.day_abbr[day] for day in self._weekdays)
            if self.weekmask == _BUSINESS_DAYS:
                return counted(self.size, "business day")
            return f"{counted(self.size, 'day')} (on {days})"
        units = (_MONTHS if self.unit == "month" else _DURATIONS).values()
        return next(counted(self.size // size, name) for name, size in units if self.size % size == 0)

    @property
    def _weekdays(self) -> NDArray[np.int64]:
        return np.flatnonzero([mark == "1" for mark in self.weekmask])


def commonest(values: NDArray[np.int64]) -> int:
    """Return the most frequent value, or the least of those that tie."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def day_of_month(times: Instants) -> NDArray[np.int64]:
    """Return each time's day, from 1."""
    months = Frequency("month")
    return (times - months.beginnings(months.ordinals(times))) // DAY + 1


def is_month_end(times: Instants) -> NDArray[np.bool_]:
    """Tell which times lie on the last day of a month."""
    return day_of_month(times + DAY) == 1
