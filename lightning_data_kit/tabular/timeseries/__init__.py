"""Windows of one time series or very many, for forecasting."""

from lightning_data_kit.tabular.timeseries.batch import TimeSeriesBatch
from lightning_data_kit.tabular.timeseries.datamodule import TimeSeriesDataModule

__all__ = ["TimeSeriesBatch", "TimeSeriesDataModule"]
