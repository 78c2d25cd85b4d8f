"""A table's rows laid out by series and step, as a source of windows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.tabular.columns import Column, ColumnPart, Mask
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.timeseries.frequency import DAY, Frequency, commonest
from lightning_data_kit.tabular.timeseries.settings import SeriesSettings
from lightning_data_kit.tabular.timeseries.timeline import StepNumbers, Timeline, Times
from lightning_data_kit.tabular.timeseries.times import joined_times, read_times
from lightning_data_kit.tabular.timeseries.zones import in_zone

_MOST_STEPS_FOR_A_ROW, _FEW_STEPS = 50, 10_000
_TARGET_ADVICE = "A target must be numbers. Fix these cells or, if they mark missing values, list them in missing=."


class WindowShape(NamedTuple):
    """How many steps a window has."""

    history: int
    horizon: int
    min_history: int


class Panel:
    """Has a slot for each step of each series, from its first row to its last, one series after another.

    A window's id is the slot of the first step of its horizon.

    Args:
        tables: One, or for prediction the history and then a table of future rows.
        frequency: The step, or ``None`` to infer it.
        date_format: How the training data writes its dates.
        to_forecast: Give each series slots for the horizon after its last target.

    Attributes:
        keys: The series' names, in order: a row for each, and a column for each of ``series``.
        first: Each series' first step.
        stop: The step after each series' last target, or its first if it has none.
        starts: Each series' first slot, and the number of slots.
        slots: Each row's slot.
        has_row: Whether a slot has one.
        series: Each slot's series.
        targets: Each slot's targets in the file's units, and NaN.
        has_target: Whether a slot has any.
    """

    def __init__(
        self,
        tables: Sequence[TableSource],
        settings: SeriesSettings,
        shape: WindowShape,
        frequency: Frequency | None,
        date_format: DateFormat | None = None,
        to_forecast: bool = False,
    ) -> None:
        self.tables, self.settings, self.shape, self.origin = tables, settings, shape, tables[0].origin
        series, self.keys = self._read_series()
        times = self._read_times(series, date_format)
        self.timeline, self.has_zone = Timeline.of(times, frequency), times.utc is not None
        steps, is_between = self.timeline.locate(times)
        self._refuse_between(is_between)
        targets = self._read_targets()
        if not (is_usable := self.usable_rows()).all():  # in a check, which lays the others over the first good row
            for values in (series, steps, targets):
                values[~is_usable] = values[is_usable.argmax()]
        is_filled = ~np.isnan(targets).all(axis=1)
        self.first, ends = np.full(len(self.keys), steps.max()), np.full(len(self.keys), steps.min())
        np.minimum.at(self.first, series, steps)
        np.maximum.at(ends, series, steps + 1)
        self.stop = self.first.copy()
        np.maximum.at(self.stop, series[is_filled], steps[is_filled] + 1)
        self._refuse_sparse(series, steps, ends - self.first)
        lengths = (np.maximum(ends, self.stop + shape.horizon) if to_forecast else ends) - self.first
        self.starts = np.append(0, np.cumsum(lengths))
        self.series = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        self.slots = self.slot_of(series, steps)
        self.has_row = np.zeros(len(self), bool)
        self.has_row[self.slots] = True
        self._refuse_repeats()
        if frequency is None:
            self._refuse_staggered()
        self.targets = np.full((len(self), targets.shape[1]), np.nan)
        self.targets[self.slots] = targets
        self.has_target = ~np.isnan(self.targets).all(axis=1)

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a window's targets in the file's units, with NaN where they are missing."""
        series = self.series[index]
        slots = np.arange(index - self.shape.history, index + self.shape.horizon)
        is_inside = (slots >= self.starts[series]) & (slots < self.starts[series + 1])
        values = np.where(is_inside[:, None], self.targets.take(slots, axis=0, mode="clip"), np.nan)
        past, target = np.split(values if self.settings.stacked else values[:, 0], [self.shape.history])
        return {"series": self.name(series), "time": self.time_of(index), "past": past, "target": target}

    @property
    def labels(self) -> NDArray[np.int32]:
        """What ``sampler="balanced"`` evens out: the series."""
        return self.series

    @property
    def fingerprint(self) -> str:
        """Changes with the tables' cells."""
        return "+".join(table.fingerprint for table in self.tables)

    @functools.cached_property
    def span(self) -> range:
        """The steps from the first target of any series to the last."""
        filled = np.flatnonzero(self.stop > self.first)
        slots = np.flatnonzero(self.has_target)
        return range(self.step_of(slots[slots.searchsorted(self.starts[filled])]).min(), self.stop[filled].max())

    def slot_of(self, series: NDArray[np.integer], steps: StepNumbers) -> Ids:
        """Return the slot of a step of each of some series."""
        return (self.starts[:-1] - self.first).take(series) + steps

    def step_of(self, slots: Ids) -> StepNumbers:
        """Return the step of each slot."""
        return (self.first - self.starts[:-1]).take(self.series.take(slots)) + slots

    def time_of(self, slot: int | np.integer) -> str:
        """Write a slot's time."""
        return self.timeline.text(self.step_of(np.array([slot]))[0])

    def windows(self, steps: range, stride: int, anchor: int) -> Ids:
        """Return the windows whose horizon lies within some steps, and starts a multiple of ``stride`` from ``anchor``.

        Each has a target in its history and one in its horizon.
        """
        history, horizon, min_history = self.shape
        earliest = np.maximum(self.first + min_history, steps.start)
        earliest += (anchor - earliest) % stride
        counts = np.maximum((np.minimum(self.stop, steps.stop) - horizon - earliest) // stride + 1, 0)
        first_ids = self.slot_of(np.arange(len(counts)), earliest)
        ids = np.repeat(first_ids - (np.cumsum(counts) - counts) * stride, counts) + np.arange(counts.sum()) * stride
        if self.has_target.all():
            return ids
        before = np.append(0, np.cumsum(self.has_target))
        first_slots = np.maximum(ids - history, np.repeat(self.starts[:-1], counts))
        return ids[(before[first_slots] < before[ids]) & (before[ids] < before[ids + horizon])]

    def parts(self, name: str, in_future_rows: bool = False) -> Iterator[tuple[ColumnPart, slice]]:
        """Yield a column's parts with their rows. A table of future rows is read only if it has to have the column."""
        offset = 0
        for table in self.tables if in_future_rows else self.tables[:1]:
            for part in table.column(name):
                yield part, slice(offset + part.rows.start, offset + part.rows.stop)
            offset += len(table)

    def name(self, series: int | np.integer) -> str:
        """Name a series by its keys, or by its table if that has only one."""
        keys = ", ".join(f"{name}={column.iloc[series]}" for name, column in self.keys.items())
        return keys or str(self.origin)

    def where(self, row: int | np.integer) -> str:
        """Name a row by its file and line."""
        history = len(self.tables[0])
        return self.tables[0].where(int(row)) if row < history else self.tables[1].where(int(row - history))

    def usable_rows(self) -> Mask:
        """Tell which rows have a series and a time. Only a check reads past any others."""
        is_usable = np.ones(sum(map(len, self.tables)), bool)
        for table, offset in zip(self.tables, (0, len(self.tables[0])), strict=False):
            for name, _, rows in table.store.faults or ():
                if name.casefold() in self.settings.folded("time", "series"):
                    is_usable[rows + offset] = False
        return is_usable

    def refuse(self, name: str, rows: Ids, wanted: str, message: str) -> None:
        """Raise an error about some cells of a column or, in a check, note them."""
        for table, offset in zip(self.tables, (0, len(self.tables[0])), strict=False):
            if table.store.faults is None:
                raise DataError(message)
            if len(own := rows[(rows >= offset) & (rows < offset + len(table))] - offset):
                table.store.faults.note(table.column(name).name, wanted, own, lambda _: DataError(message))

    def _columns(self, table: TableSource, argument: str) -> list[Column]:
        """Return the columns of times or series, in which no ``missing`` marker counts: 0 may be an hour or a store."""
        return [Column(table.store, table.column(name).name, []) for name in self.settings.named[argument]]

    def _read_series(self) -> tuple[NDArray[np.int64], pd.DataFrame]:
        series, keys = np.zeros(sum(map(len, self.tables)), np.int64), pd.DataFrame(index=range(1))
        for columns in zip(*(self._columns(table, "series") for table in self.tables), strict=True):
            values, codes = _sorted_values([part for column in columns for part in column])
            series, pairs = pd.factorize(series * len(values) + codes, sort=True)
            keys = keys.take(pairs // len(values)).reset_index(drop=True)
            keys[columns[0].name] = values.take(pairs % len(values)).to_pandas()
        return series, keys

    def _read_times(self, series: NDArray[np.int64], date_format: DateFormat | None) -> Times:
        found, zone = [], self.settings.timezone
        for table, own in zip(self.tables, np.split(series, [len(self.tables[0])]), strict=False):
            columns = self._columns(table, "time")
            times = read_times(columns, columns[0].name.casefold() in self.settings.folded("dates"), date_format)
            found.append(in_zone(times, zone, own, columns[0]) if zone else times)
            date_format = columns[0].date_format(date_format)
        self.date_format = date_format or DateFormat()
        return functools.reduce(joined_times, found)

    def _read_targets(self) -> NDArray[np.float64]:
        names = self.settings.named["target"]
        targets = np.full((sum(map(len, self.tables)), len(names)), np.nan)
        for place, name in enumerate(names):
            for part, rows in self.parts(name):
                targets[rows, place] = part.numbers(_TARGET_ADVICE)
            if np.isnan(targets[:, place]).all():
                raise DataError(f"The target {name!r} of {self.origin} has no value in any row.")
        return targets

    def _refuse_between(self, is_between: Mask) -> None:
        if len(rows := np.flatnonzero(is_between & self.usable_rows())):
            self.refuse(
                self.settings.named["time"][0],
                rows,
                "whole steps",
                f"Most times are whole steps of {self.timeline.frequency} apart, but these lie in between:"
                f"{first_few(map(self.where, rows), len(rows))}\n"
                "Fix or round these times, resample the table, or pass a step= that all of them fit.",
            )

    def _refuse_sparse(self, series: NDArray[np.int64], steps: StepNumbers, lengths: StepNumbers) -> None:
        if lengths.sum(dtype=float) > max(_MOST_STEPS_FOR_A_ROW * len(steps), _FEW_STEPS):
            rows = np.flatnonzero(series == lengths.argmax())
            rows = rows[steps[rows].argsort()]
            before, after = rows[np.diff(steps[rows]).argmax() + np.arange(2)]
            raise DataError(
                f"{len(steps):,} rows are spread over {lengths.sum(dtype=float):,.0f} steps of "
                f"{self.timeline.frequency}, so nearly all steps are missing. There is no row between "
                f"{self.timeline.text(steps[before])} ({self.where(before)}) and {self.timeline.text(steps[after])} "
                f"({self.where(after)}). Fix a wrong time, resample the table, or make each stretch a series."
            )

    def _refuse_repeats(self) -> None:
        if len(self.slots) == np.count_nonzero(self.has_row):
            return
        rows = np.flatnonzero(self.usable_rows())
        if not len(extra := rows[pd.Index(slots := self.slots[rows]).duplicated()]):
            return

        def lines(slot: np.integer) -> str:
            places = " and ".join(map(self.where, rows[slots == slot][:2]))
            series = f" of {self.name(self.series[slot])}" if self.settings.named["series"] else ""
            return f"{self.time_of(slot)}{series}: {places}"

        repeated = np.unique(self.slots[extra])
        advice = "Remove or add up the repeats."
        if 10 * len(extra) > len(self.slots):
            advice += (
                " If the table holds several series, name all the columns that tell them apart in series=. If another "
                "column has the hour, pass both, as in time=['date', 'hour']."
            )
        elif self.timeline.frequency.unit == "microsecond" and self.timeline.frequency.size < DAY and not self.has_zone:
            advice += " If the clocks go back there, pass the zone, as in timezone='Europe/Berlin'."
        self.refuse(
            self.settings.named["time"][0],
            extra,
            "distinct times",
            f"A series can have one row for each step of {self.timeline.frequency}, but these times are repeated:"
            f"{first_few(map(lines, repeated), len(repeated))}\n{advice}",
        )

    def _refuse_staggered(self) -> None:
        """Refuse an inferred step that only the series together have, as weekly ones on different days do."""
        if 4 * len(self.slots) > 3 * len(self):
            return
        slots = np.flatnonzero(self.has_row)
        if (usual := commonest(np.diff(slots)[np.diff(self.series[slots]) == 0])) > 1:
            raise DataError(
                f"The times of all series together have a step of {self.timeline.frequency}, but the rows of one "
                f"series are most often {usual:,} such steps apart. Move the series to the same times or, if the steps "
                "between are really missing, pass step=."
            )


def _sorted_values(parts: list[ColumnPart]) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return a column's distinct values, as integers if all are, and each row's number in them."""
    found = [part.words(as_written=True) for part in parts]
    for part, (words, codes) in zip(parts, found, strict=True):
        part.refuse(np.asarray(pc.equal(words, ""))[codes], "the series' name in every row", "Fix or remove them.")
    text = pa.concat_arrays([words for words, _ in found]).unique()
    if not len(text := text.filter(pc.not_equal(text, ""))):
        raise DataError(f"Column {parts[0].column.name!r} names no series in any row.")
    values = text.cast(pa.int64()) if cells.matching(text, r"^(0|-?[1-9]\d{0,17})$").all() else text
    order = pc.sort_indices(values)
    text = text.take(order)
    numbers = [np.asarray(pc.index_in(words, text).fill_null(0), np.int64)[codes] for words, codes in found]
    return values.take(order), np.concatenate(numbers)
