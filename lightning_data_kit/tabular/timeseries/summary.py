"""Say what a panel holds, and what was fitted to it."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.encoder import labeled_lines
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.panel import Panel

_SERIES_NAMED = 3


def short_series(panel: Panel) -> Ids:
    """Return the series that are too short for any window."""
    return np.flatnonzero(panel.stop - panel.first < panel.shape.min_history + panel.shape.horizon)


def missing_targets(panel: Panel) -> Ids:
    """Count, for each series, the steps up to its last target that have none."""
    return panel.stop - panel.first - np.bincount(panel.series[panel.has_target], minlength=len(panel.keys))


def of_panel(panel: Panel) -> str:
    """Describe the training data."""
    timeline, short, needed = panel.timeline, short_series(panel), panel.shape.min_history + panel.shape.horizon
    is_later = panel.step_of(panel.slots) >= panel.span.stop
    empty = np.isnan(panel.targets[panel.slots[~is_later]]).sum()
    masked = {"step": len(panel) - len(panel.slots), "target value": empty}
    lines = {
        "missing": [counted(int(count), noun) for noun, count in masked.items() if count],
        "future": [f"{counted(int(is_later.sum()), 'row')} after the last target"] * bool(is_later.any()),
        "too short": [f"{_series(panel, short)} with under {needed:,} steps"] * bool(len(short)),
    }
    title = (
        f"{panel.origin}: {counted(len(panel.slots), 'row')}, {len(panel.keys):,} series, steps of {timeline.frequency}"
        f"{f' in {timeline.zone}' * bool(timeline.zone)} from {timeline.text(panel.span[0])} to "
        f"{timeline.text(panel.span[-1])}"
    )
    return _block(title, lines)


def of_encoder(encoder: SeriesEncoder, panel: Panel, training: Ids) -> str:
    """Say what each column became, given the training windows."""

    def names(field: str) -> list[str]:
        categories = [f"{column.name} ({len(column.values)})" for column in encoder.categories(field)]
        return [column.name for column in encoder.numbers(field)] + categories

    has_window = np.bincount(panel.series[training], minlength=len(panel.keys)) > 0
    has_window[short_series(panel)] = True
    late = np.flatnonzero(~has_window)
    lines = {
        "target": [name + " (scaled for each series)" * (len(encoder.center[0]) > 1) for name in encoder.targets],
        "past only": [name for name in names("past") if name not in names("future")],
        "known": names("future") + [f"calendar ({', '.join(encoder.cycles)})"] * bool(encoder.cycles),
        "static": names("static"),
        "case matters": [column.name for column in encoder.columns.categories if not column.ignores_case],
        "left out": [f"{name} ({why})" for name, why in encoder.columns.left_out.items()],
        "untrained": [f"{_series(panel, late)} with no window in the training time"] * bool(len(late)),
    }
    return _block(f"Fitted to the time before {encoder.until}", lines)


def of_forecast(encoder: SeriesEncoder, panel: Panel, ids: Ids, left_out: Mapping[str, Ids]) -> str:
    """Say which series are forecast, and which are not."""
    series = panel.series[ids]
    unseen = series[encoder.codes(panel)[series] == 0]
    padded = series[(panel.stop - panel.first)[series] < panel.shape.history]
    early = series[panel.stop[series] < panel.span.stop].astype(np.int64)
    later = np.count_nonzero(panel.step_of(panel.slots) >= panel.stop[panel.series[panel.slots]] + panel.shape.horizon)
    lines = {
        "left out": [f"{_series(panel, some)}: {cause}" for cause, some in left_out.items() if len(some)],
        "unseen": [f"{_series(panel, unseen)} with code 0 and the scale of all series"] * bool(len(unseen)),
        "ended early": [f"{_series(panel, early)}, each forecast from its own end"] * bool(len(early)),
        "padded": [f"{_series(panel, padded)} with under {panel.shape.history:,} steps"] * bool(len(padded)),
        "not forecast": [f"{counted(int(later), 'row')} beyond the horizon"] * bool(later),
    }
    return _block(f"Forecasting {counted(panel.shape.horizon, 'step')} past the end of {len(ids):,} series", lines)


def _series(panel: Panel, series: Ids) -> str:
    names = "; ".join(map(panel.name, series[:_SERIES_NAMED])) + "; ..." * (len(series) > _SERIES_NAMED)
    return f"{len(series):,} series ({names})"


def _block(title: str, lines: Mapping[str, Sequence[str]]) -> str:
    return "\n".join([title, *labeled_lines(lines)])
