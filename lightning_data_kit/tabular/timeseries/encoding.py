"""Encode a panel once, a row for each step, as the arrays that windows are cut from."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn
from lightning_data_kit.tabular.store import ArraySpecs
from lightning_data_kit.tabular.timeseries.encoder import INPUTS, SeriesEncoder
from lightning_data_kit.tabular.timeseries.panel import Panel
from lightning_data_kit.tabular.timeseries.windows import Windows

Features = NDArray[np.float32]
"""NaN where a value is missing."""

_LARGEST = float(np.finfo(np.float32).max)


def encoded_windows(encoder: SeriesEncoder, panel: Panel, labeled: bool) -> Windows:
    """Encode a panel, once for all the ranks of a machine if its table is large."""
    encoder.check_fits(panel)
    codes, shapes = encoder.codes(panel), _shapes(encoder, panel)

    def key() -> object:
        return encoder.state(), panel.settings, panel.shape, panel.fingerprint

    arrays = panel.tables[0].store.kept_arrays(key, shapes, _arrays(encoder, panel, codes, shapes))
    sizes = {field: [len(column.values) + 1 for column in encoder.categories(field)] for field in INPUTS}
    kept = {name: array for name, array in arrays.items() if labeled or not name.startswith("target")}
    return Windows(kept, panel.series, panel.starts, codes, panel.shape, sizes if encoder.columns.one_hot else {})


def _shapes(encoder: SeriesEncoder, panel: Panel) -> ArraySpecs:
    steps = panel.shape.history + len(panel)
    floats: dict[str, tuple[int, ...]] = {"target": (steps, len(encoder.targets)) if encoder.stacked else (steps,)}
    shapes: ArraySpecs = {}
    for field in INPUTS:
        rows = len(panel.keys) if field == "static" else steps
        floats[field] = (rows, len(encoder.number_names(field)))
        if columns := encoder.categories(field):
            most = max(len(column.values) for column in columns) + 2
            shapes[f"{field}_categorical"] = ((rows, len(columns)), np.min_scalar_type(-most))
    for field, shape in floats.items():
        shapes |= {field: (shape, np.dtype(np.float32)), f"{field}_mask": (shape, np.dtype(bool))}
    return shapes


def _arrays(encoder: SeriesEncoder, panel: Panel, codes: NDArray, shapes: ArraySpecs) -> Iterator[dict[str, NDArray]]:
    """Yield all arrays as one piece. Those with a row for each step begin with ``history`` empty ones."""
    history, count = panel.shape.history, len(encoder.targets)
    past = np.full(shapes["past"][0], np.nan, np.float32)
    center, spread = (each.take(panel.series, axis=0) for each in encoder.scales(codes))
    past[history:, :count] = ((panel.targets - center) / spread).clip(-_LARGEST, _LARGEST)
    known = encoder.roles["known"]
    for place, (_, values) in enumerate(_by_row(panel, encoder.numbers("past"), known), count):
        past[history:, place][panel.slots] = values
    for place, wave in enumerate(_calendar(encoder, panel), past.shape[1] - 2 * len(encoder.cycles)):
        past[history:, place] = wave
    categories = np.full((len(past), len(encoder.categories("past"))), np.nan, np.float32)
    for place, (_, values) in enumerate(_by_row(panel, encoder.categories("past"), known)):
        categories[history:, place][panel.slots] = values
    features = {
        "past": past,
        "target": past[:, :count] if encoder.stacked else past[:, 0],
        "future": past[:, past.shape[1] - len(encoder.number_names("future")) :],
        "static": _by_series(panel, encoder.numbers("static")),
        "past_categorical": categories,
        "future_categorical": categories[:, categories.shape[1] - len(encoder.categories("future")) :],
        "static_categorical": _by_series(panel, encoder.categories("static")),
    }
    arrays = {}
    for name in features.keys() & shapes.keys():
        mask = ~np.isnan(features[name])
        arrays[name] = np.where(mask, features[name], np.float32(0)).astype(shapes[name][1], copy=False)
        if f"{name}_mask" in shapes:
            arrays[f"{name}_mask"] = mask
    yield arrays


def _by_row(
    panel: Panel, columns: list[NumberColumn] | list[CategoryColumn], known: list[str]
) -> Iterator[tuple[str, Features]]:
    """Yield each feature of some columns, with the name of its column. A category is its code plus 1."""
    for column in columns:
        width = len(column.suffixes) if isinstance(column, NumberColumn) else 1
        features = np.full((width, len(panel.slots)), np.nan, np.float32)
        if isinstance(column, NumberColumn):
            column = dataclasses.replace(column, gaps=True)
        else:
            column = dataclasses.replace(column, values=[*column.values, ""])
        for part, rows in panel.parts(column.name, in_future_rows=column.name.casefold() in known):
            if isinstance(column, NumberColumn):
                value, is_missing, *waves = column.encode(part)
                features[:, rows] = np.where(is_missing, np.nan, [value, *waves])
            else:
                codes = column.encode(part)
                features[:, rows] = np.where(codes == len(column.values), np.nan, codes + 1)
        yield from ((column.name, feature) for feature in features)


def _by_series(panel: Panel, columns: list[NumberColumn] | list[CategoryColumn]) -> Features:
    """Return the features of static columns, which a series may leave empty in any of its rows."""
    found = []
    for name, values in _by_row(panel, columns, []):
        rows = np.flatnonzero(~np.isnan(values) & panel.usable_rows())
        series = panel.series[panel.slots[rows]]
        found.append(own := np.full(len(panel.keys), np.nan, np.float32))
        own[series] = values[rows]
        if len(changed := np.flatnonzero(own[series] != values[rows])):
            one = series[changed[0]]
            other = rows[(series == one) & (values[rows] == own[one])][0]
            panel.refuse(
                name,
                rows[changed],
                "one value for each series",
                f"Column {name!r} is in static, but it changes within {panel.name(one)}: see "
                f"{panel.where(rows[changed[0]])} and {panel.where(other)}. Fix it, or take it out of static.",
            )
    return np.array(found, np.float32).reshape(len(found), len(panel.keys)).T


def _calendar(encoder: SeriesEncoder, panel: Panel) -> Iterator[Features]:
    """Yield the sine and cosine of each slot's place in each cycle, by the clock that the model was trained with."""
    if not encoder.cycles:
        return
    places, steps = pd.factorize(panel.step_of(np.arange(len(panel))))
    times = panel.timeline.times(steps)
    if panel.timeline.in_utc and encoder.zone:
        times = times.tz_convert(encoder.zone)
    day = (times.hour + times.minute / 60 + times.second / 3600) / 24
    year = (times.day_of_year - 1 + day) / (365 + times.is_leap_year)
    phases = {"day": day, "week": (times.day_of_week + day) / 7, "year": year}
    for cycle in encoder.cycles:
        for wave in (np.sin, np.cos):
            yield wave(2 * np.pi * np.asarray(phases[cycle])).astype(np.float32)[places]
