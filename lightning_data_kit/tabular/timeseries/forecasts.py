"""Which windows lie past the end of the data, and forecasts as a table of series, time and value."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.outputs import to_numpy
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.columns import Mask
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.panel import Panel


def has_targets(table: TableSource, targets: list[str]) -> bool:
    """Tell whether a table has history of its own, and is not only future rows."""
    names = {name.casefold() for name in table.store.names}
    found = (part.try_numbers() for name in targets if name.casefold() in names for part in table.column(name))
    return any(len(unread) or not np.isnan(values).all() for values, unread in found)


def past_the_end(panel: Panel) -> tuple[Ids, dict[str, Ids]]:
    """Return the window after each series' last target, and the series that get none, by cause."""
    everyone, horizon = np.arange(len(panel.keys)), panel.shape.horizon
    ids = panel.slot_of(everyone, panel.stop)
    causes = {"no target value": panel.stop == panel.first}
    series = panel.series[panel.slots]
    is_in_horizon = (panel.slots >= ids[series]) & (panel.slots < ids[series] + horizon)
    if len(panel.tables) > 1:
        asked = np.s_[len(panel.tables[0]) :]
        causes["no row in predict within the horizon"] = ~np.isin(everyone, series[asked][is_in_horizon[asked]])
    if known := panel.settings.named["known"]:
        rows_before = np.append(0, np.cumsum(panel.has_row))
        has_any = rows_before[ids + horizon] > rows_before[ids]
        reaches_end = rows_before[panel.starts[1:]] > rows_before[ids + horizon - 1]
        causes["ended early, with no future rows"] = ~has_any & (panel.stop < panel.span.stop)
        if len(lacking := np.flatnonzero(~(has_any & reaches_end) & ~np.any(list(causes.values()), axis=0))):
            text = panel.timeline.text
            needs = (
                f"{panel.name(it)}: {text(panel.stop[it])} to {text(panel.stop[it] + horizon - 1)}" for it in lacking
            )
            raise DataError(
                f"A forecast needs the known columns {known} over the horizon, but rows are missing for:"
                f"{first_few(needs, len(lacking))}\n"
                "Add those rows with an empty target, or pass a table of them as predict=."
            )
    is_kept, left_out = np.ones(len(everyone), bool), {}
    for cause, applies in causes.items():
        left_out[cause] = np.flatnonzero(applies & is_kept)
        is_kept &= ~applies
    if not is_kept.any():
        example = panel.name(panel.series[panel.slots[-1]])
        raise DataError(
            f"None of the series in {panel.tables[-1].origin}, such as {example}, has target values just before its "
            "rows to forecast from. Check their names and times against the history."
        )
    for name in known:
        _refuse_unfilled(panel, name, is_in_horizon)
    return ids[is_kept], left_out


def _refuse_unfilled(panel: Panel, name: str, is_in_horizon: Mask) -> None:
    """Refuse a known column that has been left empty. One that mostly is, like a holiday's name, may well be so."""
    parts = panel.parts(name, in_future_rows=True)
    is_filled = np.concatenate([np.asarray(part.array.is_valid()) for part, _ in parts])
    if not is_filled[is_in_horizon].any() and is_filled[panel.has_target[panel.slots]].mean() > 0.5:
        raise DataError(
            f"Column {name!r} is in known, and most earlier rows have a value, but it is empty in all rows of the "
            "horizon. Fill it in."
        )


def refuse_placeholders(panel: Panel) -> None:
    """Refuse a table of future rows whose targets were filled with one number, and would be taken for its history."""
    values, longest = panel.targets[panel.slots], (panel.stop - panel.first).max()
    is_short = longest == panel.shape.horizon or longest < panel.shape.history
    if is_short and len(values) > 1 and (values == values[0, 0]).all():
        raise DataError(
            f"Every target of {panel.origin} in predict= is {values[0, 0]:g}, and no series has over "
            f"{counted(int(longest), 'step')}. If those are the steps to forecast, empty their targets or drop the "
            "column. If they are the history to forecast from, add earlier rows, or the horizon's with empty targets."
        )


def as_array(values: Any) -> NDArray:
    """Return a tensor, an array or a list of batches of them as one array."""
    if isinstance(values, list) and len(values) and getattr(values[0], "ndim", 0):
        return np.concatenate(list(map(as_array, values)))
    if isinstance(values, torch.Tensor):
        return to_numpy(values)
    return np.asarray(values)


def window_frame(panel: Panel, ids: Ids, steps: int) -> pd.DataFrame:
    """Return the series and time of the first steps of each window's horizon, indexed by the windows' ids."""
    frame = panel.keys.take(np.repeat(panel.series[ids], steps)).set_axis(
        pd.Index(np.repeat(ids, steps), name="window")
    )
    first, *others = panel.settings.named["time"]
    times = panel.timeline.times((panel.step_of(ids)[:, None] + np.arange(steps)).ravel())
    frame["time" if others else panel.tables[0].column(first).name] = times
    return frame


def forecast_frame(encoder: SeriesEncoder, panel: Panel, ids: Ids, codes: NDArray, output: Any) -> pd.DataFrame:
    """Return a row for each step of each window. A tensor is decoded, and a dict is the user's own form."""
    horizon = panel.shape.horizon

    def checked(values: Any) -> NDArray:
        if isinstance(values, tuple) or (array := as_array(values)).shape[:2] != (len(ids), horizon):
            got = "a tuple" if isinstance(values, tuple) else list(array.shape)
            raise DataError(
                f"Forecasts must be shaped like target, [{len(ids)}, {horizon}, ...], or be a dict of such, but got "
                f"{got}."
            )
        return array

    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        output = {name: [batch[name] for batch in output] for name in output[0]}
    if isinstance(output, Mapping):
        columns = {name: checked(values) for name, values in output.items()}
    else:
        decoded = encoder.decode(checked(output), codes)
        each = np.moveaxis(decoded, 2, 0) if encoder.stacked else [decoded]
        columns = {f"predicted_{name}": values for name, values in zip(encoder.targets, each, strict=True)}
    frame = window_frame(panel, ids, horizon)
    for name, values in columns.items():
        flat = values.reshape(len(frame), -1).T
        for number, column in enumerate(flat):
            frame[name if len(flat) == 1 else f"{name}_{number}"] = column
    return frame
