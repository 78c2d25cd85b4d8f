"""Numbers the steps of time, the same for all series, and turns those numbers back into times."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.timeseries.frequency import (
    DAY,
    Frequency,
    Instants,
    commonest,
    day_of_month,
    is_month_end,
)

StepNumbers = NDArray[np.int64]


class Times(NamedTuple):
    """The time of each row.

    Attributes:
        local: As a clock on the wall shows it, or the column's whole numbers.
        utc: ``None`` for times without a zone or an offset.
        zone: ``None`` also for offsets that vary, which name no zone.
    """

    local: Instants
    are_dates: bool = True
    utc: Instants | None = None
    zone: str | None = None


@dataclass(frozen=True)
class Timeline:
    """Evenly spaced steps.

    Attributes:
        phase: The ordinal of step 0.
        in_utc: Whether steps are even in elapsed time, as hours are, and not on the local clock, as days are.
        time_of_day: That of steps of weekdays or months.
        day: That of steps of months. A shorter month has its last.
    """

    frequency: Frequency
    phase: int
    zone: str | None
    in_utc: bool
    time_of_day: int = 0
    day: int = 1

    @classmethod
    def of(cls, times: Times, frequency: Frequency | None) -> Self:
        """Return the timeline on which most of these times lie."""
        if frequency and (frequency.unit == "number") == times.are_dates:
            held, example = ("dates", "'1h' or '1D'") if times.are_dates else ("numbers", "1")
            raise DataError(
                f"The time column holds {held}, so a step of {frequency} does not fit. Pass a step like {example}."
            )
        local, misses = cls._fitted(times.local, times.are_dates, frequency, times.zone, in_utc=False)
        if times.utc is None:
            return local
        utc, utc_misses = cls._fitted(times.utc, True, frequency, times.zone or "UTC", in_utc=True)
        is_within_days = local.frequency.length < DAY
        return utc if utc_misses < misses or (utc_misses == misses and is_within_days) else local

    @classmethod
    def _fitted(
        cls, times: Instants, are_dates: bool, frequency: Frequency | None, zone: str | None, in_utc: bool
    ) -> tuple[Self, int]:
        """Return a timeline, and the number of distinct times that lie between its steps."""
        times = np.sort(pd.unique(times))
        if frequency is None and len(times) < 2:
            raise DataError("All rows have the same time. Check that time= names the right column.")
        frequency = frequency or Frequency.infer(times, are_dates)
        timeline = cls(frequency, commonest(frequency.ordinals(times) % frequency.size), zone, in_utc)
        if frequency.unit in ("weekday", "month"):
            timeline = dataclasses.replace(timeline, time_of_day=commonest(times % DAY))
        if frequency.unit == "month":
            day = 31 if is_month_end(times).mean() > 0.5 else commonest(day_of_month(times))
            timeline = dataclasses.replace(timeline, day=day)
        return timeline, int(timeline.steps_of(times)[1].sum())

    def locate(self, times: Times) -> tuple[StepNumbers, NDArray[np.bool_]]:
        """Return each time's step, and whether it lies between two."""
        return self.steps_of(times.utc if self.in_utc and times.utc is not None else times.local)

    def times(self, steps: StepNumbers) -> pd.Index:
        """Return the times of steps, in the table's zone."""
        moments = self._moments(steps)
        if self.frequency.unit == "number":
            return pd.Index(moments)
        index = pd.DatetimeIndex(moments.view("M8[us]"))
        if self.in_utc:
            return index.tz_localize("UTC").tz_convert(self.zone)
        return index.tz_localize(self.zone, np.ones(len(index), bool), "shift_forward")

    def text(self, step: int) -> str:
        """Write a step's time, so that `first_from` reads it."""
        text = str(self.times(np.array([step], np.int64))[0])
        return text.removesuffix(" 00:00:00") if self.frequency.length >= DAY else text

    def first_from(self, time: Any, argument: str) -> int:
        """Return the first step at or after a time. One without a zone is in the table's."""
        is_number = self.frequency.unit == "number"
        try:
            moment = np.array([int(time) if is_number else self._moment_of(time)], np.int64)
        except (ValueError, TypeError, OverflowError):
            start = "a whole number, as in the time column" if is_number else "a date like '2024-03-01'"
            raise DataError(
                f"{argument}={time!r} must be a fraction below 1, or the time at which it starts: {start}. To hold out "
                "a file, list it in data beside the others, and pass its first time."
            ) from None
        step = self.steps_of(moment)[0]
        return int(step[0]) + int(self._moments(step)[0] < moment[0])

    def _moment_of(self, time: Any) -> int:
        if not (isinstance(time, str) and time[:4].isdigit()):  # 03/04/2024 could be either of two days
            raise ValueError(time)
        stamp = pd.Timestamp(time)
        if stamp.tz is None and self.in_utc:
            stamp = stamp.tz_localize(self.zone, ambiguous=True, nonexistent="shift_forward")
        if stamp.tz is not None and self.zone:
            stamp = stamp.tz_convert("UTC" if self.in_utc else self.zone)
        return int(stamp.tz_localize(None).as_unit("us").asm8.view(np.int64))

    def steps_of(self, moments: Instants) -> tuple[StepNumbers, NDArray[np.bool_]]:
        """Do what `locate` does, for moments that are in UTC if the steps are."""
        ordinals = self.frequency.ordinals(moments)
        steps = (ordinals - self.phase) // self.frequency.size
        is_between = steps * self.frequency.size + self.phase != ordinals
        if self.frequency.unit == "weekday":
            is_between |= self.frequency.beginnings(ordinals) > moments
        return steps, is_between

    def _moments(self, steps: StepNumbers) -> Instants:
        ordinals = steps * self.frequency.size + self.phase
        moments = self.frequency.beginnings(ordinals)
        if self.frequency.unit == "month":
            moments = np.minimum(moments + (self.day - 1) * DAY, self.frequency.beginnings(ordinals + 1) - DAY)
        return moments + self.time_of_day
