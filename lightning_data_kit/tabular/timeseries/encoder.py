"""What is fitted to the training time: the columns' encoding, the series' codes, and the targets' scale."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.tabular.columns import Floats
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn
from lightning_data_kit.tabular.timeseries.frequency import Frequency
from lightning_data_kit.tabular.timeseries.panel import Panel

FORMAT = "lightning_data_kit.TimeSeriesEncoder"
VERSION = 1

INPUTS = ("past", "future", "static")


@dataclass(repr=False)
class SeriesEncoder:
    """The fitted state of a `TimeSeriesDataModule`.

    Attributes:
        columns: Encodes all columns but the targets.
        roles: The columns of ``time``, ``series``, ``target``, ``known`` and ``static``, in lower case.
        keys: For each column of ``series``, the name of each series that has a target in the training time.
        center: For each target, the center over all series and then, if they are scaled apart, that of each.
        spread: The same for the spread.
        cycles: Those of the calendar.
        zone: That of the calendar's hours.
        until: The first time that nothing was fitted to.
    """

    columns: TabularEncoder
    targets: list[str]
    stacked: bool
    roles: dict[str, list[str]]
    keys: list[list[str]]
    center: list[list[float]]
    spread: list[list[float]]
    cycles: list[str]
    frequency: Frequency
    zone: str | None
    has_zone: bool
    date_format: DateFormat
    until: str

    def state(self) -> State:
        """Return the encoder as plain values."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        state |= {name: dataclasses.asdict(state[name]) for name in ("frequency", "date_format")}
        return {"format": FORMAT, "version": VERSION, **state, "columns": self.columns.state()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild an encoder from `state`."""
        if state.get("format") != FORMAT:
            raise ResumeError("This checkpoint was not saved with a TimeSeriesDataModule.")
        if state["version"] > VERSION:
            raise ResumeError(
                f"The time series state has format version {state['version']}. Upgrade lightning_data_kit."
            )
        fields = {field.name: state[field.name] for field in dataclasses.fields(cls)}
        fields["columns"] = TabularEncoder.from_state(state["columns"])
        fields["frequency"] = Frequency(**state["frequency"])
        fields["date_format"] = DateFormat(**state["date_format"])
        return cls(**fields)

    @property
    def num_series(self) -> int:
        """The number of codes, with 0 for unseen series."""
        return 1 + (len(self.keys[0]) if self.keys else 1)

    def numbers(self, field: str) -> list[NumberColumn]:
        """Return the columns of numbers in one of `INPUTS`. Those of ``future`` are the last of ``past``."""
        return self._among(self.columns.numbers, field)

    def categories(self, field: str) -> list[CategoryColumn]:
        """Return the same for columns of categories."""
        return self._among(self.columns.categories, field)

    def number_names(self, field: str) -> list[str]:
        """Name the features of one of `INPUTS` that are not one-hot."""
        names = [column.name + suffix for column in self.numbers(field) for suffix in column.suffixes]
        waves = [f"{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return self.targets * (field == "past") + names + waves * (field != "static")

    def names(self, field: str) -> list[str]:
        """Name each feature of one of `INPUTS`."""
        columns = self.categories(field) if self.columns.one_hot else []
        one_hot = [f"{column.name}={value}" for column in columns for value in ("<other>", *column.values)]
        return self.number_names(field) + one_hot

    def codes(self, panel: Panel) -> NDArray[np.int64]:
        """Return the code of each of a panel's series."""
        if not self.keys:
            return np.ones(1, np.int64)
        names = (column.astype(str) for _, column in panel.keys.items())
        own = pd.MultiIndex.from_arrays(list(map(_respelled, names, self.keys)))
        return np.asarray(pd.MultiIndex.from_arrays(self.keys).get_indexer(own) + 1, np.int64)

    def scales(self, codes: NDArray[np.integer]) -> tuple[Floats, Floats]:
        """Return the targets' center and spread, ``[len(codes), T]``, for the series of these codes."""
        center, spread = self._scales
        return center.take(codes, axis=0, mode="clip"), spread.take(codes, axis=0, mode="clip")

    def decode(self, values: NDArray, codes: NDArray[np.integer] | None) -> Floats:
        """Return values that are shaped like ``target``, perhaps with further axes, in the file's units."""
        if self.stacked and values.shape[2:3] != (len(self.targets),):
            raise DataError(
                f"Forecasts need the {len(self.targets)} targets on the third axis, but got {values.shape}."
            )
        if codes is None and len(self.center[0]) > 1:
            raise DataError("Each series has its own scale, so pass their codes too: decode(values, batch.series).")
        if codes is not None and len(codes) != len(values):
            raise DataError(f"There are forecasts for {len(values):,} windows, but {len(codes):,} windows are named.")
        center, spread = self.scales(np.zeros(1, np.int64) if codes is None else codes)
        shape = (len(center), 1, len(self.targets), *[1] * values.ndim)[: values.ndim]
        return values * spread.reshape(shape) + center.reshape(shape)

    def check_fits(self, panel: Panel) -> None:
        """Refuse a panel whose steps mean something else than those that the model knows."""
        if (frequency := panel.timeline.frequency) != self.frequency:
            raise ResumeError(
                f"The model was trained on steps of {self.frequency}, but {panel.origin} has steps of {frequency}. "
                "Resample the table, pass the earlier step=, or load the model's weights alone."
            )
        if self.has_zone and not panel.has_zone:
            raise ResumeError(
                f"The model was trained on times with a zone, but those of {panel.origin} have none. Say which they "
                "are in, as in timezone='UTC'."
            )

    @functools.cached_property
    def _scales(self) -> tuple[Floats, Floats]:
        return np.array(self.center).T.copy(), np.array(self.spread).T.copy()

    def _among(self, columns: list[Any], field: str) -> list[Any]:
        known, static = (
            [it for it in columns if it.name.casefold() in self.roles[role]] for role in ("known", "static")
        )
        others = [it for it in columns if it.name.casefold() not in self.roles["known"] + self.roles["static"]]
        return {"past": others + known, "future": known, "static": static}[field]


def _respelled(names: pd.Series, trained: list[str]) -> pd.Series:
    """Give new names the spelling of trained ones that are gone, and differ only by letter case or leading zeros."""
    own, known = pa.array(names, pa.string()), pa.array(trained, pa.string())
    gone = known.filter(pc.invert(pc.is_in(known, own))).unique().to_pylist()
    if not gone:
        return names
    new = own.filter(pc.invert(pc.is_in(own, known))).unique()
    codes = CategoryColumn(str(names.name), gone).codes(new, were_numbers=True)
    spellings = {name: gone[code - 1] for name, code in zip(new.to_pylist(), codes, strict=True) if code}
    return names.map(spellings).fillna(names) if spellings else names
