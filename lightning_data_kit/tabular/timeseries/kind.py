"""The kind of data whose samples are windows of time series."""

import functools
from collections.abc import Generator, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch.utils.data import default_collate

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.dataset_dict import is_dataset_dict
from lightning_data_kit.engine.epochs import Batching, Epochs, IndexedEpochs, Position
from lightning_data_kit.engine.kept import Kept, table_columns
from lightning_data_kit.engine.kind import Context, Kind
from lightning_data_kit.engine.loading.assembler import Assembler, Job, Recipe
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.progress.state import State, differences
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.storage.tables import TableData, frames
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.assembler import RowAssembler, TableAssembler
from lightning_data_kit.tabular.derived import Derived
from lightning_data_kit.tabular.faults import Faults
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.timeseries import forecasts, summary
from lightning_data_kit.tabular.timeseries.batch import TimeSeriesBatch
from lightning_data_kit.tabular.timeseries.cuts import TimeCuts
from lightning_data_kit.tabular.timeseries.encoder import SeriesEncoder
from lightning_data_kit.tabular.timeseries.encoding import encoded_windows
from lightning_data_kit.tabular.timeseries.fitting import fitted_encoder, roles_of
from lightning_data_kit.tabular.timeseries.panel import Panel, WindowShape
from lightning_data_kit.tabular.timeseries.settings import NAMING_ARGUMENTS, SeriesSettings
from lightning_data_kit.tabular.timeseries.splits import TimeSplits
from lightning_data_kit.tabular.timeseries.windows import Windows

_WINDOW_ARGUMENTS = ("history", "horizon", "min_history", "stride", "eval_stride")


class _SameOnEveryRank(IndexedEpochs):
    """Gives every rank all of too few windows to share. Lightning does not let a rank go without a batch."""

    def jobs(self, start: Position, rank: int, assembler: Assembler) -> Generator[Job, None, None]:
        return super().jobs(start, 0, assembler)

    def job_at(self, epoch: int, step: int, rank: int) -> Job:
        return super().job_at(epoch, step, 0)


class SeriesKind(Kind):
    """Lays a table out by series and step, fits an encoder to its training time, and cuts windows."""

    split_settings = TimeCuts
    predicts_any_batch = False
    served_as = "series"
    preprocessing_defaults = Kind.preprocessing_defaults | {
        **dict.fromkeys((*NAMING_ARGUMENTS, "history", "horizon", "min_history", "step", "timezone", "missing")),
        **dict.fromkeys(("encoding", "column_names", "read_options")),
        "calendar": False,
        "scale": "standard",
        "scale_per_series": False,
        "encode": "one_hot",
    }
    sample_arguments = Kind.sample_arguments | set(_WINDOW_ARGUMENTS)
    fixed_arguments = frozenset(
        {
            *("time", "target", "series", "known", "static", "calendar", "step", "timezone"),
            *("numeric", "categorical", "dates", "drop", "missing", "scale", "scale_per_series", "encode"),
            *("encoding", "column_names", "read_options"),
        }
    )

    def __init__(
        self, module: Any, run: Context, settings: SeriesSettings, missing: list[str], options: ReadOptions
    ) -> None:
        super().__init__(module, run)
        self._settings, self._missing, self._options = settings, missing, options
        self._derived = Derived()
        self.faults: dict[str, Faults] | None = None

    @property
    def encoder(self) -> SeriesEncoder:
        """What is fitted to the training time, or a checkpoint's."""
        return self._derived.get("encoder", SeriesEncoder.from_state, self.run.fitted()["series"])

    def check_arguments(self) -> None:
        super().check_arguments()
        module = self.module
        for name in _WINDOW_ARGUMENTS:
            value = getattr(module, name)
            check_count(name, value if name == "min_history" else value or 0)
        if (module.min_history or 0) > module.history:
            raise DataError(f"min_history={module.min_history} must be at most history={module.history}.")

    def note_faults(self) -> None:
        """Have a check's copy of the kind read past bad cells, and note them in ``faults``."""
        self.faults, self._derived, self.run.sources = {}, Derived(), {}

    def open(self, data: Any, split: str) -> Source:
        self.check_arguments()
        table = self.module.read(data)
        table = table if isinstance(table, TableSource) else self.read(table, split)
        if self.faults is not None:
            table = table.noting_faults(self.faults, split)
        if split == "predict" or not len(table):  # its steps are those of the encoder, which may yet be restored
            return table
        panel = Panel([table], self._settings, self._shape, self._settings.step)
        self.run.summarize(split, summary.of_panel(panel))
        return panel

    def read(self, data: Any, split: str) -> TableSource:
        if is_dataset_dict(data) and split == "train" and len(data) > 1:
            raise DataError(
                f"Time series are split by time, but the DatasetDict has the splits {list(data)}. Pass one of them, or "
                "join them with datasets.concatenate_datasets, and give val= and test= the times at which they start."
            )
        data = super().read(data, split)
        if isinstance(data, np.ndarray) or frames.is_pair(data):
            data = frames.exported(data).to_pandas()  # whose index may be the time
        if isinstance(data, pd.Series):
            data = data.to_frame(self._settings.named["target"][0] if data.name is None else data.name)
        if isinstance(data, pd.DataFrame):
            wanted = self._settings.folded("time", "series") - {str(name).casefold() for name in data.columns}
            if "index" in wanted and data.index.names == [None]:
                data = data.rename_axis("index")
            data = data.reset_index([name for name in data.index.names if name and str(name).casefold() in wanted])
        return TableSource(
            TableData(data, self.module.storage_options, self._options), self._missing, self.module.cache
        )

    def splits(self, earlier: State | None) -> TimeSplits:
        return TimeSplits(self.run.source, self, earlier)

    def forecast_windows(self) -> Split:
        """Return a window past the end of each series of ``predict``, or of the training data."""
        encoder, settings, predict = self.encoder, self._settings, self.module.predict
        tables = [] if predict is None or predict is True else [self.run.source("predict")]
        has_history = bool(tables) and forecasts.has_targets(tables[0], settings.named["target"])
        if not has_history:
            tables = [*self.run.source("train").tables, *tables]
        panel = Panel(tables, settings, self._shape, encoder.frequency, encoder.date_format, to_forecast=True)
        if has_history:
            forecasts.refuse_placeholders(panel)
        ids, left_out = forecasts.past_the_end(panel)
        self.run.summarize("predict", summary.of_forecast(encoder, panel, ids, left_out))
        return Split(panel, ids)

    def prepare(self, stage: str) -> None:
        """Read the tables. A Trainer's checkpoint may yet bring the times at which they are cut."""
        is_own_table = stage == "predict" and self.module.predict is not None and self.module.predict is not True
        self.run.source("predict" if is_own_table else "train")

    def setup(self, stage: str) -> None:
        self.prepare(stage)
        if not self.run.running:
            super().prepare(stage)
            self.run.fitted()

    def fit(self) -> State:
        splits = cast(TimeSplits, self.run.splits)
        panel, ids = cast(tuple[Panel, Any], splits["train"])
        encoder = fitted_encoder(panel, splits.steps["train"].stop)
        self.run.summarize("fitted", summary.of_encoder(encoder, panel, ids))
        return {"series": encoder.state()}

    def restore(self, fitted: State) -> State:
        encoder = SeriesEncoder.from_state(fitted.get("series", {}))
        saved = encoder.roles | {"list of targets": encoder.stacked}
        if changed := differences(saved, roles_of(self._settings) | {"list of targets": self._settings.stacked}):
            raise ResumeError(
                f"The checkpoint was trained on other columns.{changed}\n"
                "Use the saved ones, or load the model's weights alone."
            )
        return fitted

    def epochs(self, batching: Batching) -> Epochs:
        if batching.split == "predict" and len(self.run.splits["predict"].ids) < batching.world_size:
            return _SameOnEveryRank(alone := self.run.batching("predict", 1), functools.partial(self.order, alone))
        return super().epochs(batching)

    def assembler(self, recipe: Recipe) -> Assembler:
        if recipe.training:
            self.run.splits.find("test")  # a fault in it should not wait for the end of the fit
        rows = cast(Rows, self.windows(recipe.split))
        return (RowAssembler if recipe.transforms or recipe.own_collate else TableAssembler)(recipe, rows)

    def collate(self, samples: list[Any]) -> Any:
        return TimeSeriesBatch({"ids": torch.empty(0), **default_collate(samples)}.items())

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        ids, codes = map(forecasts.as_array, (batch.ids, batch.series))
        frame = forecasts.forecast_frame(self.encoder, self.panel("predict"), ids, codes, output)
        steps = np.tile(np.arange(self.module.horizon), len(ids))
        if self.run.splits.is_labeled("predict"):  # a backtest's windows may overlap
            frame["steps_ahead"] = steps + 1
        return Predicted(frame.set_axis(pd.MultiIndex.from_arrays([frame.index, frame.index + steps])))

    def kept(self, subset: Split, names: Sequence[str]) -> Kept:
        panel = cast(Panel, subset.source)
        columns = table_columns(panel.tables[-1].store.data.blocks(), names)  # the future rows, if there are such
        slots = panel.slots[-len(columns) :]
        return Kept(pd.Index(slots), columns)

    def order_settings(self) -> State:
        return super().order_settings() | {name: str(getattr(self.module, name)) for name in _WINDOW_ARGUMENTS}

    def preprocessing_arguments(self) -> State:
        own = {**self._settings.arguments(), **self._options.arguments(), "missing": self._missing}
        return super().preprocessing_arguments() | own

    def panel(self, split: str) -> Panel:
        """Return the panel that a split's windows are cut from."""
        return cast(Panel, self.run.splits[split].source)

    def windows(self, split: str) -> Windows:
        """Return that panel encoded."""
        labeled = self.run.splits.is_labeled(split)
        return self._derived.get(
            "train" if labeled else split, encoded_windows, self.encoder, self.panel(split), labeled
        )

    @property
    def _shape(self) -> WindowShape:
        module = self.module
        return WindowShape(int(module.history), int(module.horizon), int(module.min_history or module.history))
