"""The DataModule for forecasting."""

from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.selection.splitting import DEFAULT_VAL, checked_ids, is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.timeseries.checks import SeriesInspector
from lightning_data_kit.tabular.timeseries.cuts import as_plain
from lightning_data_kit.tabular.timeseries.encoder import INPUTS
from lightning_data_kit.tabular.timeseries.forecasts import as_array, forecast_frame, window_frame
from lightning_data_kit.tabular.timeseries.kind import SeriesKind
from lightning_data_kit.tabular.timeseries.settings import LinearScale, SeriesSettings


class TimeSeriesDataModule(DataModule):
    """Sliding windows of ``past, future, target`` from a table with a row for each series and time, in any order.

    A batch is a `TimeSeriesBatch`. Every column reaches ``past``, and only the ``known`` ones reach ``future``.
    Prediction forecasts past the end of each series: those of ``data``, or of ``predict``, which may be a table with
    history of its own or only the future rows. Transforms and `collate` get dicts of a window's tensors.

    Args:
        data: A DataFrame, an Arrow table, or a file, glob, folder or URL of CSV, TSV, Parquet, JSON Lines or xlsx.
        time: The column of dates or whole numbers; a date and an hour column; or columns named year, month and so on.
        target: The column to forecast, or a list of them.
        series: The column or columns that tell series apart. ``None`` for a single series.
        history: The steps that a window looks back.
        horizon: The steps that it forecasts.
        known: Columns whose future values are known in advance, such as holidays and planned prices.
        static: Columns that are constant within a series.
        calendar: Add the sine and cosine of the place in the day, week and year to ``past`` and ``future``.
        val: The latest share of the time before ``test``, or the time at which validation starts, or ``None``.
        test: The latest share of time, or the time at which the test starts.
        gap: Steps that are left out between the training targets and the held-out ones.
        folds: Cut the validation time into so many consecutive folds. Each trains on all the time before it.
        fold: Which fold that is, from 0.
        stride: The steps from one training window to the next.
        eval_stride: The same for validation and test. ``horizon`` scores each target once.
        min_history: The steps that a series must have before a window's horizon. The rest of ``history`` is masked.
        step: The distance between steps, if it is not to be inferred: a number, or text like ``"15min"``, ``"1D"``,
            ``"B"`` or ``"1M"``.
        timezone: The zone of local times, such as ``"Europe/Berlin"``, so that clock changes are followed.
        scale: How numbers are scaled: by mean and deviation, by median and interquartile range, or not at all.
        scale_per_series: Scale each series' targets by its own training values.
        encode: Categories become one-hot features, or codes in ``past_categorical`` and its like.
        numeric: Columns that are numbers, whatever they look like. The others are still inferred.
        categorical: Columns that are categories.
        dates: Columns that are dates, such as a time column of Unix time.
        drop: Columns to leave out.
        missing: Cells that count as empty, such as ``"?"`` or ``-999``.
        encoding: Of text files. UTF-8 by default.
        column_names: The columns' names, for files without a header.
        read_options: As for `TabularDataModule`.

    Example:
        >>> table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "sales": range(200)})
        >>> dm = TimeSeriesDataModule(table, "day", "sales", history=28, horizon=7, batch_size=8)
        >>> past, future, target = next(iter(dm.train_dataloader()))
        >>> past.shape, target.shape
        (torch.Size([8, 28, 1]), torch.Size([8, 7]))
    """

    _kind: SeriesKind

    def __init__(
        self,
        data: Any,
        time: str | list[str],
        target: str | list[str],
        series: str | list[str] | None = None,
        *,
        history: int,
        horizon: int,
        known: Sequence[str] = (),
        static: Sequence[str] = (),
        calendar: bool = False,
        val: Any = DEFAULT_VAL,
        test: Any = None,
        gap: int = 0,
        folds: int | None = None,
        fold: int | None = None,
        stride: int = 1,
        eval_stride: int = 1,
        min_history: int | None = None,
        step: int | str | None = None,
        timezone: str | None = None,
        scale: LinearScale = "standard",
        scale_per_series: bool = False,
        encode: Literal["one_hot", "codes"] = "one_hot",
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        dates: list[str] | None = None,
        drop: list[str] | None = None,
        missing: list[str | float] | str | float | None = None,
        encoding: str | None = None,
        column_names: list[str] | None = None,
        read_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("val_sets") or kwargs.get("test_sets"):
            raise DataError(
                "Time series are split by time, so they take no val_sets or test_sets. To score some series or dates "
                "apart, group the rows of dm.forecasts(output, 'val', batch.ids), or use folds=."
            )
        val, test = as_plain(val), as_plain(test)  # before the arguments are saved
        super().__init__(data, **kwargs)
        self.val, self.test = DEFAULT_VAL if is_auto(val) else val, test
        self.gap, self.folds, self.fold = gap, folds, fold
        self.history, self.horizon, self.min_history = history, horizon, min_history
        self.stride, self.eval_stride = stride, eval_stride
        roles = {"time": time, "target": target, "series": series, "known": known, "static": static, "drop": drop}
        named = roles | {"numeric": numeric, "categorical": categorical, "dates": dates}
        scaling = {"scale": scale, "scale_per_series": scale_per_series, "encode": encode}
        settings = SeriesSettings.of(named | scaling | {"step": step, "timezone": timezone, "calendar": calendar})
        missing_cells = list(map(cells.trimmed_text, as_list(missing)))
        options = ReadOptions.of(encoding, column_names, read_options)
        self._compose(SeriesKind, SeriesInspector, settings=settings, missing=missing_cells, options=options)

    @property
    def feature_names(self) -> dict[str, list[str]]:
        """For ``"past"``, ``"future"`` and ``"static"``, the name of each feature."""
        return {field: self._kind.encoder.names(field) for field in INPUTS}

    @property
    def num_past(self) -> int:
        """The number of features in ``past``."""
        return len(self.feature_names["past"])

    @property
    def num_future(self) -> int:
        """The number of features in ``future``."""
        return len(self.feature_names["future"])

    @property
    def num_static(self) -> int:
        """The number of features in ``static``."""
        return len(self.feature_names["static"])

    @property
    def num_series(self) -> int:
        """The number of codes in ``batch.series``, with 0 for unseen series: the size of their embedding table."""
        return self._kind.encoder.num_series

    @property
    def cardinalities(self) -> dict[str, dict[str, int]]:
        """For ``"past"``, ``"future"`` and ``"static"``, the number of codes in each categorical column, in order."""
        encoder = self._kind.encoder
        return {field: {it.name: len(it.values) + 1 for it in encoder.categories(field)} for field in INPUTS}

    def windows(self, split: str = "train") -> pd.DataFrame:
        """Return the series of each of a split's windows and the first time of its horizon, indexed by its id."""
        return window_frame(self._kind.panel(split), self.indices(split), 1)

    def decode(self, values: Any, series: Any = None) -> NDArray:
        """Return targets or forecasts in the file's units. Under ``scale_per_series``, pass ``batch.series`` too."""
        return self._kind.encoder.decode(as_array(values), None if series is None else as_array(series))

    def forecasts(self, predictions: Any, split: str = "predict", ids: Any = None) -> pd.DataFrame:
        """Return a row for each step of each window, with its series, its time and the values in the file's units.

        Args:
            predictions: A tensor shaped like ``target``, perhaps with an axis of quantiles after; a dict of such,
                which is not decoded; or a list of either.
            split: The split that they are for.
            ids: Their windows, as in ``batch.ids``. By default all, in the order of evaluation on one rank.
        """
        panel, encoder = self._kind.panel(split), self._kind.encoder
        ids = self.indices(split) if ids is None else checked_ids(as_array(ids), len(panel), "ids")
        return forecast_frame(encoder, panel, ids, encoder.codes(panel)[panel.series[ids]], predictions)
