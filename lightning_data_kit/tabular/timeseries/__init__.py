"""Windows of one time series or very many, for forecasting."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.tabular.timeseries.batch import TimeSeriesBatch
    from lightning_data_kit.tabular.timeseries.datamodule import TimeSeriesDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["TimeSeriesBatch", "TimeSeriesDataModule"]
