"""The overview of time series: some series over time, and how their targets and lengths spread."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_data_kit.inspection.figures import Lines, Section
from lightning_data_kit.inspection.overview import distribution, sampled, sampling_note
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.timeseries.panel import Panel

_MOST_PLOTS, _MOST_POINTS = 12, 300


def series_sections(panel: Panel, targets: Sequence[str], windows: Mapping[str, Ids]) -> list[Section]:
    """Show a panel, given each split's windows in order."""
    count, shown = len(panel.keys), list(enumerate(targets))[:_MOST_PLOTS]
    chosen = sampled(np.arange(count), _MOST_PLOTS // len(shown)).tolist()
    plots = Section("Series", [_lines(panel, series, *target, windows) for series in chosen for target in shown])
    plots.note = f"A random {len(chosen)} of {count:,} series. " * (len(chosen) < count)
    plots.note += f"The first {len(shown)} of {len(targets):,} targets." * (len(shown) < len(targets))
    slots = {split: sampled(ids) for split, ids in windows.items()}
    spread = Section(
        "Targets",
        [distribution(name, {split: panel.targets[own, at] for split, own in slots.items()}) for at, name in shown],
        f"At the first step of each window's horizon. {sampling_note(map(len, windows.values()), 'window')}",
    )
    if count > 1:
        each = {split: np.bincount(panel.series[ids], minlength=count) for split, ids in windows.items()}
        spread.figures.append(distribution("Windows per series", each))
    return [plots, spread]


def _lines(panel: Panel, series: int, target: int, name: str, windows: Mapping[str, Ids]) -> Lines:
    """Plot a series. Each step has the color of the split whose windows began last before it."""
    start, stop = panel.starts[series : series + 2].tolist()
    values, step = panel.targets[start:stop, target], -(-(stop - start) // _MOST_POINTS)
    firsts = np.arange(0, len(values), step)
    sums, counts = (np.add.reduceat(own, firsts, dtype=float) for own in (np.nan_to_num(values), ~np.isnan(values)))
    means = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
    owners = np.zeros(len(firsts), int)
    for number, ids in enumerate(windows.values()):
        if len(own := ids[slice(*np.searchsorted(ids, [start, stop]))]):
            owners[(own[0] - start) // step :] = number
    following = np.append(owners[1:], owners[-1])  # each line starts where the one before it ends
    lines = {
        split: np.where((owners == number) | (following == number), means, np.nan).tolist()
        for number, split in enumerate(windows)
    }
    title = f"{name} of {panel.name(series)}" if len(panel.keys) > 1 else name
    ticks = [str(panel.time_of(slot)).removesuffix(" 00:00:00") for slot in (start, stop - 1)]
    return Lines(title, ticks, lines, f"Each point is the mean of {step:,} steps." * (step > 1))
