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
    """Loads time series as sliding windows of ``past, future, target``.

    The table has one row per series and time, in any order. A batch is a `TimeSeriesBatch`. All time-varying columns
    are in ``past``, and only the ``known`` ones are in ``future``. Splits are by time.

    Prediction forecasts beyond the end of each series. ``predict`` can be a table with its own history, or one with
    only the future rows. Transforms and `collate` receive dicts of one window's tensors.

    Args:
        data: A DataFrame, an Arrow table, or a file, glob, folder or URL of CSV, TSV, Parquet, JSON Lines or xlsx.
        time: A column of dates or integers, a date column and an hour column, or columns named year, month and so on.
        target: The column to forecast, or a list of them.
        series: The column or columns that identify a series. ``None`` for a single series.
        history: The number of input steps in a window.
        horizon: The number of steps to forecast.
        known: Columns whose future values are known in advance, such as holidays and planned prices.
        static: Columns that are constant within a series.
        calendar: Add the sine and cosine of the position in the day, week and year to ``past`` and ``future``.
        val: The fraction of the time range to validate on, just before ``test``. Or the start time of validation, or
            ``None``.
        test: The fraction at the end of the time range to test on, or the start time of the test split.
        gap: Steps that are left out between the training targets and the held-out ones.
        folds: Divide the validation period into this many consecutive folds. Each trains on all the time before it.
        fold: The index of the fold to use, from 0.
        stride: The steps from one training window to the next.
        eval_stride: The stride for validation and test. Set it to ``horizon`` to score each target once.
        min_history: The fewest steps that a series must have before a window's horizon. The rest of ``history`` is
            masked.
        step: The frequency, as a number or a string such as ``"15min"``, ``"1D"``, ``"B"`` or ``"1M"``. Inferred by
            default.
        timezone: The time zone of local times, such as ``"Europe/Berlin"``, to account for daylight saving time.
        scale: ``"standard"`` uses the mean and standard deviation, and ``"robust"`` the median and interquartile range.
            ``None`` turns scaling off.
        scale_per_series: Scale each series' targets by its own training values.
        encode: ``"one_hot"`` makes categories one-hot features. ``"codes"`` puts integer codes in ``past_categorical``,
            ``future_categorical`` and ``static_categorical``.
        numeric: Columns to treat as numbers. The types of other columns are still inferred.
        categorical: Columns to treat as categories.
        dates: Columns to treat as dates, such as a time column in Unix time.
        drop: Columns to leave out.
        missing: Extra markers of a missing value, such as ``"?"`` or ``-999``.
        encoding: The encoding of text files. UTF-8 by default.
        column_names: Column names for files without a header.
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
        """Return a DataFrame of a split's windows, indexed by id, with each one's series and first forecast time."""
        return window_frame(self._kind.panel(split), self.indices(split), 1)

    def decode(self, values: Any, series: Any = None) -> NDArray:
        """Return targets or forecasts in the file's units. Under ``scale_per_series``, pass ``batch.series`` too."""
        return self._kind.encoder.decode(as_array(values), None if series is None else as_array(series))

    def forecasts(self, predictions: Any, split: str = "predict", ids: Any = None) -> pd.DataFrame:
        """Return the forecasts as a DataFrame in the file's units, with one row per window and step.

        Args:
            predictions: A tensor shaped like ``target``, optionally with a last axis of quantiles. Or a dict of such
                tensors, which stay scaled. Or a list of either.
            split: The split that the predictions are for.
            ids: The window ids, as in ``batch.ids``. By default all windows, in the order of evaluation on one rank.
        """
        panel, encoder = self._kind.panel(split), self._kind.encoder
        ids = self.indices(split) if ids is None else checked_ids(as_array(ids), len(panel), "ids")
        return forecast_frame(encoder, panel, ids, encoder.codes(panel)[panel.series[ids]], predictions)
