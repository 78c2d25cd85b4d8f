"""Fit a `SeriesEncoder` to the time before a step."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.columns import Floats, Mask
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.fitting import EncoderFitter
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.frequency import DAY
from lightning_data_kit.tabular.timeseries.panel import Panel
from lightning_data_kit.tabular.timeseries.settings import LinearScale, SeriesSettings

_CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365 * DAY}
_MOST_ONE_HOT = 500
_ROUNDING = 1e-12  # a spread below this share of the center is that of a constant


def fitted_encoder(panel: Panel, until: int) -> SeriesEncoder:
    """Fit to the steps before ``until``. How the table is written follows from all rows, and nothing else does."""
    settings, timeline = panel.settings, panel.timeline
    if settings.calendar and timeline.frequency.unit == "number":
        raise DataError("calendar=True needs dates, but the time column holds numbers. If they are dates, use dates=.")
    is_trained = np.arange(len(panel)) < (panel.starts[:-1] - panel.first + until).take(panel.series)
    slots = np.flatnonzero(is_trained & panel.has_target)
    is_seen = np.bincount(panel.series[slots], minlength=len(panel.keys)) > 0
    groups = (np.cumsum(is_seen) - 1).take(panel.series[slots]) if settings.scale_per_series else None
    targets = [panel.tables[0].column(name).name for name in settings.named["target"]]
    scales = []
    for name, values in zip(targets, panel.targets[slots].T, strict=True):
        if np.isnan(values).all():
            raise DataError(f"The target {name!r} has no value before {timeline.text(until)}, where training ends.")
        scales.append(_scales(values, groups, settings.scale))
    encoder = SeriesEncoder(
        columns=_fitted_columns(panel, is_trained[panel.slots]),
        targets=targets,
        stacked=settings.stacked,
        roles=roles_of(settings),
        keys=[column[is_seen].astype(str).tolist() for _, column in panel.keys.items()],
        center=[center.tolist() for center, _ in scales],
        spread=[spread.tolist() for _, spread in scales],
        cycles=[name for name, length in _CYCLES.items() if settings.calendar and timeline.frequency.length < length],
        frequency=timeline.frequency,
        zone=timeline.zone,
        has_zone=panel.has_zone,
        date_format=panel.date_format,
        until=timeline.text(until),
    )
    for column in encoder.categories("past") if encoder.columns.one_hot else []:
        if len(column.values) > _MOST_ONE_HOT:
            raise DataError(
                f"Column {column.name!r} has {len(column.values):,} categories, too many to be one-hot at each step. "
                "Pass encode='codes' and use embeddings, or name the column in static= or drop=."
            )
    return encoder


def roles_of(settings: SeriesSettings) -> dict[str, list[str]]:
    """Return the arguments that a checkpoint's model depends on."""
    ordered = {role: [name.casefold() for name in settings.named[role]] for role in ("time", "series", "target")}
    return ordered | {role: sorted(settings.folded(role)) for role in ("known", "static")}


def _scales(values: Floats, groups: NDArray[np.int64] | None, scale: LinearScale) -> tuple[Floats, Floats]:
    """Return the center and spread over all, and then of each group. A group without one of its own takes the first."""
    if scale is None:
        return np.zeros(1), np.ones(1)
    center, spread = _statistics(values, np.zeros(len(values), np.int8), scale)
    spread = np.nan_to_num(spread, nan=1.0)
    if groups is None:
        return center, spread
    centers, spreads = _statistics(values, groups, scale)
    return np.append(center, np.nan_to_num(centers, nan=center[0])), np.append(
        spread, np.nan_to_num(spreads, nan=spread[0])
    )


def _statistics(values: Floats, groups: NDArray[np.integer], scale: LinearScale) -> tuple[Floats, Floats]:
    """Return each group's center and spread, or NaN. The groups are numbered from 0 without a gap."""
    codes = pd.Categorical.from_codes(groups, range(int(groups.max()) + 1))
    grouped = pd.Series(values).groupby(codes, observed=False)
    center, spread = grouped.mean(), grouped.std(ddof=0)
    if scale == "robust":
        middle = grouped.quantile(0.75) - grouped.quantile(0.25)
        center, spread = grouped.median(), middle.where(middle > 0, spread)
    return center.to_numpy(), spread.where(spread > _ROUNDING * center.abs()).to_numpy()


def _fitted_columns(panel: Panel, training: Mask) -> TabularEncoder:
    """Fit the other columns as a table's. Masks take the place of its missing indicators and its empty category."""
    table, settings = panel.tables[0], panel.settings
    inputs, targets = settings.folded("known", "static"), settings.folded("target")
    unused = settings.folded("time", "series") - inputs
    named = {
        kind: [name for name in settings.named[kind] if name.casefold() not in unused | targets]
        for kind in ("numeric", "categorical", "dates", "drop")
    }
    named["numeric"] += settings.named["target"]  # so that a table of nothing else has a column to learn from
    as_a_table = Settings(
        named={**named, "target": []},
        stacked=False,
        task=None,
        scale=settings.scale,
        encode=settings.encode,
        min_count=None,
        scale_target=False,
        classes=None,
        label_map={},
    )
    fitted = EncoderFitter(table, training, as_a_table, imputes=False).encoder(sorted(unused))
    for role in ("known", "static"):
        for name in (table.column(name).name for name in settings.named[role]):
            if why := fitted.left_out.get(name):
                raise DataError(
                    f"Column {name!r} is in {role}, but by its training rows it would be left out: {why}. To use it, "
                    "name it in numeric= or categorical= too."
                )
    return dataclasses.replace(
        fitted,
        numbers=[dataclasses.replace(it, gaps=False) for it in fitted.numbers if it.name.casefold() not in targets],
        categories=[dataclasses.replace(it, values=list(filter(None, it.values))) for it in fitted.categories],
        left_out={name: why for name, why in fitted.left_out.items() if name.casefold() not in unused},
    )
