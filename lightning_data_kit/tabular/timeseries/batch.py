"""The batch of forecasting windows."""

from collections.abc import Iterable

import torch

from lightning_data_kit.engine.loading.batch import Batch


class TimeSeriesBatch(Batch):
    """A batch of sliding windows. It unpacks as ``past, future, target``.

    A missing value is 0, and is ``False`` in the mask of the same shape.

    Attributes:
        past: float32 ``[B, history, num_past]``: the targets first, then all other columns that change over time.
        future: float32 ``[B, horizon, num_future]``: the ``known`` columns and the calendar.
        target: float32 ``[B, horizon]``, or ``[B, horizon, T]`` for a list of targets. ``None`` in prediction.
        static: float32 ``[B, num_static]``.
        past_mask: True where ``past`` has a value. ``future_mask``, ``target_mask`` and ``static_mask`` work alike.
        past_categorical: int64 codes under ``encode="codes"``, like ``future_categorical`` and ``static_categorical``.
            ``None`` without such columns.
        series: int64 ``[B]``, less than ``num_series``. Code 0 is for series not seen in the training period.
        ids: The window ids.

    Example:
        >>> table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "sales": range(200)})
        >>> batch = TimeSeriesDataModule(table, "day", "sales", history=28, horizon=7, batch_size=8).batch_at(0, 0)
        >>> batch.target[batch.target_mask].shape
        torch.Size([56])
    """

    fields = ("past", "future", "target")
    model_inputs = ("past", "future", "static")

    past: torch.Tensor
    future: torch.Tensor
    static: torch.Tensor
    past_mask: torch.Tensor
    future_mask: torch.Tensor
    static_mask: torch.Tensor
    series: torch.Tensor
    target: torch.Tensor | None = None
    target_mask: torch.Tensor | None = None
    past_categorical: torch.Tensor | None = None
    future_categorical: torch.Tensor | None = None
    static_categorical: torch.Tensor | None = None

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        vars(self).update(tensors)
