"""Find series that are short or mostly missing, and known columns that leak the target. Plot windows."""

from typing import Any, cast

import numpy as np
import PIL.Image

from lightning_data_kit.inspection import Finding, Links, Place, Pool, Survey
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.order.orders import Ids, shuffled
from lightning_data_kit.tabular import giveaways
from lightning_data_kit.tabular.inspector import CellInspector
from lightning_data_kit.tabular.timeseries import summary
from lightning_data_kit.tabular.timeseries.batch import TimeSeriesBatch
from lightning_data_kit.tabular.timeseries.forecasts import as_array
from lightning_data_kit.tabular.timeseries.kind import SeriesKind
from lightning_data_kit.tabular.timeseries.overview import series_sections
from lightning_data_kit.tabular.timeseries.panel import Panel
from lightning_data_kit.tabular.timeseries.plots import MOST_PLOTS, Plot, plotted

_STEPS_TRIED = 20_000
_MOST_NAMED = 12


class SeriesInspector(CellInspector):
    """Checks and draws time series."""

    noun, has_groups = "window", False

    def survey(self, split: str) -> Survey:
        self.run.assembler(split)  # which reads every cell
        return Survey(split, self.ids(split))

    def examine(self, surveys: list[Survey]) -> None:
        panel, encoder = self._kind.panel(surveys[0].split), self._kind.encoder
        needed = panel.shape.min_history + panel.shape.horizon
        advice = "Shorten history or horizon, or pass min_history= to pad short histories."
        self._warn(
            "short_series", "train", summary.short_series(panel), f"under {needed:,} steps, so no window", advice
        )
        sparse = np.flatnonzero(2 * summary.missing_targets(panel) > panel.stop - panel.first)
        advice = "Missing steps are masked. If they mean 0, as days without a sale do, add their rows. Or resample."
        self._warn("sparse_series", "train", sparse, "no target at most steps", advice)
        for survey in surveys:
            series = np.unique(panel.series[survey.ids])
            advice = "They get code 0 and the scale of all series. Check that none has been renamed."
            unseen = series[encoder.codes(panel)[series] == 0]
            self._warn("unseen_series", survey.split, unseen, "no target in the training time", advice)
        self._find_giveaways(panel, surveys[0])

    def links(self, pool: Pool) -> Links:
        """Find none: the splits share no time, and a series that repeats itself is no leak."""
        return Links.of()

    def sections(self, surveys: list[Survey]) -> list[Section]:
        windows = {survey.split: survey.ids for survey in surveys}
        return series_sections(self._kind.panel(surveys[0].split), self._kind.encoder.targets, windows)

    def draw(self, batch: Any) -> PIL.Image.Image:
        encoder = self._kind.encoder
        if not isinstance(batch, TimeSeriesBatch) or batch.past.shape != batch.past_mask.shape:
            return super().draw(batch)
        panel = self._kind.panel("predict") if batch.target is None else self.run.source("train")
        count, plots = len(encoder.targets), []
        shown = min(max(MOST_PLOTS // count, 1), len(batch.ids))
        for row in np.linspace(0, len(batch.ids) - 1, shown, dtype=int).tolist():  # neighbors are nearly the same
            index = int(batch.ids[row])
            past = np.where(as_array(batch.past_mask[row]), as_array(batch.past[row]), np.nan)[:, :count]
            future = np.full((panel.shape.horizon, count), np.nan)
            if batch.target is not None and batch.target_mask is not None:
                future = np.where(as_array(batch.target_mask[row]), as_array(batch.target[row]), np.nan)
            center, spread = encoder.scales(as_array(batch.series[row : row + 1]))
            values, window = np.concatenate([past, future.reshape(-1, count)]) * spread + center, panel[index]
            for name, own in zip(encoder.targets, values.T, strict=True):
                series = f" of {window['series']}" * bool(encoder.keys)
                plots.append(Plot(f"{name}{series}, horizon from {window['time']}", own, len(past)))
        return plotted(plots)

    @property
    def _kind(self) -> SeriesKind:
        return cast(SeriesKind, self.run.kind)

    def _warn(self, kind: str, split: str, series: Ids, what: str, advice: str) -> None:
        if len(series):
            places = [Place(self.run.source("train").name(one)) for one in series[:_MOST_NAMED]]
            text = f"{len(series):,} series {'has' if len(series) == 1 else 'have'} {what}"
            self.report.findings.append(Finding(kind, "warning", split, text, advice, len(series), places))

    def _find_giveaways(self, panel: Panel, survey: Survey) -> None:
        encoder, arrays = self._kind.encoder, self._kind.windows(survey.split).arrays
        slots = shuffled(survey.ids, 0).take(np.arange(min(len(survey.ids), _STEPS_TRIED)))
        rows = slots + panel.shape.history
        columns = {it.name + suffix: it.name for it in encoder.numbers("future") for suffix in it.suffixes}
        numbers = dict(zip(columns, np.asarray(arrays["future"])[rows].T, strict=False))
        categories = {
            column.name: np.asarray(arrays["future_categorical"])[rows, place]
            for place, column in enumerate(encoder.categories("future"))
        }
        for target, values in zip(encoder.targets, panel.targets[slots].T, strict=True):
            kept = ~np.isnan(values)
            inputs = ({name: own[kept] for name, own in each.items()} for each in (numbers, categories))
            if names := giveaways.found(next(inputs), next(inputs), values[kept]):
                advice = "Remove from known= the columns that are not known in advance. They stay in past."
                self.warn_of_giveaway(survey.split, target, (columns.get(it, it) for it in names), advice)
