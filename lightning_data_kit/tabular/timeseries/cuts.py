"""The split arguments of time series: where in time training, validation and test lie."""

import datetime
import numbers
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd

from lightning_data_kit.engine.arguments import check_count, shown
from lightning_data_kit.engine.selection.splitting import is_absent, is_fraction
from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.timeseries.panel import Panel

_NOT_BY_TIME = ("stratify", "group_by", "order_by", "split_column", "val_sets", "test_sets")


def as_plain(start: Any) -> Any:
    """Return a date as text, which a checkpoint can hold, and anything else as it is."""
    return str(pd.Timestamp(start)) if isinstance(start, datetime.date | np.datetime64) else start


@dataclass(frozen=True)
class TimeCuts:
    """The arguments that decide the splits. ``val`` and ``test`` are a share, a first time or ``None``."""

    val: Any
    test: Any
    gap: int
    folds: int | None
    fold: int

    @classmethod
    def of(cls, module: Any) -> Self:
        """Return a DataModule's."""
        for name in _NOT_BY_TIME:
            if getattr(module, name):
                raise DataError(f"Time series are split by time, the same for all series. Leave {name} out.")
        if module.fold is not None and module.folds is None:
            raise DataError(f"fold={module.fold} needs folds, the number of them.")
        val, test = (None if is_absent(value) else as_plain(value) for value in (module.val, module.test))
        return cls(val, test, module.gap or 0, module.folds, module.fold or 0)

    def __post_init__(self) -> None:
        check_count("gap", self.gap, least=0)
        check_count("folds", self.folds, least=2)
        for name, value in (("val", self.val), ("test", self.test)):
            if not (value is None or isinstance(value, str | numbers.Integral) or _is_share(value)):
                raise DataError(
                    f"{name}={shown(value)} must be a fraction below 1, the time at which it starts, or None. To hold "
                    "out a table, join it to data, and pass its first time."
                )
        if sum(filter(_is_share, (self.val, self.test))) >= 1:
            raise DataError(f"val={self.val} and test={self.test} leave nothing to train on.")
        if self.folds and (self.val is None or self.fold not in range(self.folds)):
            raise DataError(
                f"folds={self.folds} needs a val period to divide, and fold={self.fold} must be from 0 to "
                f"{self.folds - 1}."
            )

    def described(self) -> dict[str, str]:
        """Return the settings as text."""
        return {field.name: str(getattr(self, field.name)) for field in fields(self)}

    def held_out(self, panel: Panel) -> dict[str, range]:
        """Return the steps of validation and of test, where there are such."""
        found, stop = {}, panel.span.stop
        for split, value in (("test", self.test), ("val", self.val)):
            if value is not None:
                is_share = _is_share(value)
                start = stop - round(value * len(panel.span)) if is_share else panel.timeline.first_from(value, split)
                found[split], stop = range(start, stop), min(start, stop)
        if self.folds:
            steps = found["val"]
            start, stop = (steps.start + len(steps) * fold // self.folds for fold in (self.fold, self.fold + 1))
            found["val"] = range(start, stop)
        return found


def _is_share(value: Any) -> bool:
    return is_fraction(value) and 0 < value < 1
