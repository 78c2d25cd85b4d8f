"""The arguments of `TimeSeriesDataModule` that say what each column is."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import pandas as pd

from lightning_data_kit.engine.arguments import as_list, check_choice
from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.timeseries.frequency import Frequency

LinearScale = Literal["standard", "robust"] | None

NAMING_ARGUMENTS = ("time", "target", "series", "known", "static", "drop", "numeric", "categorical", "dates")

_PLAIN_ARGUMENTS = ("timezone", "calendar", "scale", "scale_per_series", "encode")
_ROLES = ("target", "time", "series", "known", "static", "drop")
_MAY_SHARE = {("time", "known"), ("series", "static")}


@dataclass(frozen=True, kw_only=True)
class SeriesSettings:
    """The checked arguments. They are plain values, so their ``repr`` is a key to the cache.

    Attributes:
        named: The columns that each argument names.
        stacked: Whether ``target`` is a list.
    """

    named: dict[str, list[str]]
    stacked: bool
    step: Frequency | None
    timezone: str | None
    calendar: bool
    scale: LinearScale
    scale_per_series: bool
    encode: str

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Gather the DataModule's arguments."""
        return cls(
            named={own: [str(name).strip() for name in as_list(arguments[own])] for own in NAMING_ARGUMENTS},
            stacked=not isinstance(arguments["target"], str | int),
            step=None if arguments["step"] is None else Frequency.parse(arguments["step"]),
            **{name: arguments[name] for name in _PLAIN_ARGUMENTS},
        )

    def arguments(self) -> dict[str, Any]:
        """Return what `of` takes, but for ``step``, which the encoder holds."""
        target = self.named["target"] if self.stacked else self.named["target"][0]
        plain = {name: getattr(self, name) for name in _PLAIN_ARGUMENTS}
        return {**self.named, **plain, "target": target, "step": None}

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, ("standard", "robust", None))
        check_choice("encode", self.encode, ("one_hot", "codes"))
        if self.scale_per_series and self.scale is None:
            raise DataError("scale_per_series=True contradicts scale=None. Leave one of them out.")
        for argument in ("time", "target"):
            if not self.named[argument]:
                raise DataError(f"{argument} must name a column, or a list of them.")
        for argument, names in self.named.items():
            if len(self.folded(argument)) < len(names):
                raise DataError(f"{argument}={names} names a column twice.")
        pairs = [*itertools.combinations(_ROLES, 2), ("target", "categorical"), ("target", "dates")]
        for first, second in pairs:
            if (first, second) not in _MAY_SHARE and (both := self.folded(first) & self.folded(second)):
                raise DataError(f"Column {min(both)!r} is in both {first} and {second}. Leave it out of one.")
        try:
            pd.Timestamp(0, tz=self.timezone)
        except (KeyError, ValueError, TypeError):
            raise DataError(f"timezone={self.timezone!r} is unknown. Pass a name like 'Europe/Berlin'.") from None

    def folded(self, *arguments: str) -> set[str]:
        """Return the columns that these arguments name, in lower case."""
        return {name.casefold() for argument in arguments for name in self.named[argument]}
