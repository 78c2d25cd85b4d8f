"""Decide from a column's dates in which order they are written and in which century they lie, or ask."""

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.options import ReadOptions

_YEARS_AHEAD = 12  # as far as a due date or an expiry goes without a question
_ROOM_TO_GROW = 25  # years
_BIRTH = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)
_TRIPLE = r"^(?P<first>\d\d)[./-](?P<middle>\d\d?)[./-](?P<last>\d\d)$"


@dataclass(frozen=True)
class DateFormat:
    """How a column writes its dates. ``None`` means that no date raised the question.

    Attributes:
        dayfirst: Whether 03/04/2024 is in April.
        yearfirst: Whether 24-03-15 is in 2024.
        first_year: The first of the hundred years that a two-digit year can mean.
    """

    dayfirst: bool | None = None
    yearfirst: bool | None = None
    first_year: int | None = None


def first_year_around(earliest: int, latest: int) -> int | None:
    """Return the first of a hundred years that hold these with room on both sides, or ``None`` if none do."""
    spare = 99 - (latest - earliest)
    return latest + min(spare // 2, _ROOM_TO_GROW) - 99 if spare >= 0 and 1700 <= latest <= 2200 else None


@dataclass
class WrittenDates:
    """The `dates.ambiguous_dates` of one column.

    Attributes:
        missing: Cells that count as empty.
    """

    text: pa.Array
    missing: list[str]
    name: str
    origin: object
    options: ReadOptions

    def format(self, fitted: DateFormat) -> DateFormat:
        """Return what ``read_options`` says, or else what the dates show or was ``fitted`` to the training data."""
        text = cells.without(self.text, self.missing).drop_null()
        yearfirst = fitted.yearfirst if self.options.yearfirst is None else self.options.yearfirst
        if yearfirst is None:
            yearfirst = self._yearfirst(text)
        year_last = self.text.filter(cells.matching(self.text, r"\d{4}$")) if yearfirst else self.text
        dayfirst = self._dayfirst(year_last, fitted.dayfirst)
        first_year = self._given_first_year() or fitted.first_year
        return DateFormat(dayfirst, yearfirst, first_year or self._first_year(dates.two_digit_years(text, yearfirst)))

    def _dayfirst(self, text: pa.Array, default: bool | None) -> bool | None:
        if self.options.dayfirst is not None:
            return self.options.dayfirst
        shown = dates.day_orders(text)
        if len(orders := shown - {None}) == 1:
            return orders.pop()
        if shown and (orders or default is None):
            doubt = "are both day-first and" if orders else "could be day-first or"
            raise self._question(f"{doubt} month-first. Pass read_options={{'dayfirst': True}} or False.")
        return default

    def _yearfirst(self, text: pa.Array) -> bool | None:
        """Take the year to be last, unless the first number is no day or the last one varies as days do."""
        if not len(found := pc.extract_regex(text, _TRIPLE).drop_null()):
            return None
        first, middle, last = (np.asarray(field.cast(pa.int64())) for field in found.flatten())
        if middle.max() > 12 or last.max() > 31 or last.min() == 0:
            return False
        if first.max() > 31 or first.min() == 0:
            return True
        month_ends = first.min() >= 28
        if self.options.dayfirst is not None or month_ends or len(set(first)) >= len(set(last)):
            return False
        if last.max() >= 28 or cells.matching(text, "-").any() or (len(set(middle)) == 1 and len(set(last)) > 2):
            day = "{'dayfirst': True}" + (" or False" if first.max() <= 12 else "")
            raise self._question(
                f"could have the year last or first. If it is last, say whether the day is first with "
                f"read_options={day}. Otherwise pass read_options={{'yearfirst': True}}."
            )
        return False

    def _given_first_year(self) -> int | None:
        given = self.options.first_year
        if not isinstance(given, Mapping):
            return given
        return {str(name).strip().casefold(): year for name, year in given.items()}.get(self.name.casefold())

    def _first_year(self, years: list[int]) -> int | None:
        """Choose the century where one choice is plausible. Today's date decides only whether to ask."""
        if not years:
            return None
        today = datetime.date.today().year
        usual = [dates.POSIX_FIRST_YEAR + (year - dates.POSIX_FIRST_YEAR) % 100 for year in years]
        if min(usual) <= today and max(usual) <= today + (0 if _BIRTH.search(self.name) else _YEARS_AHEAD):
            return first_year_around(min(usual), max(usual))
        gaps = np.diff(years, prepend=years[-1] - 100)
        earliest = 1900 + years[gaps.argmax()]
        latest = earliest + 100 - int(gaps.max())
        is_one_run = len(years) > 1 and gaps.max() >= 2 * np.sort(gaps)[-2]
        if is_one_run and dates.POSIX_FIRST_YEAR <= latest <= today:
            return first_year_around(earliest, latest)
        given = dict(self.options.first_year) if isinstance(self.options.first_year, Mapping) else {}
        past, future = ({"first_year": {**given, self.name: year}} for year in (today - 99, min(*usual, today)))
        raise self._question(
            f"have two-digit years whose century is unclear: {max(usual) % 100:02} could be {max(usual) - 100} or "
            f"{max(usual)}. Give the earliest year that they can mean: read_options={past} if all are in the past, "
            f"or read_options={future}."
        )

    def _question(self, doubt: str) -> DataError:
        return DataError(
            f"The dates in column {self.name!r} of {self.origin}, such as {self.text[0].as_py()!r}, {doubt} "
            f"If they are not dates, pass categorical=[{self.name!r}]."
        )
