"""The batch of a table."""

import torch

from lightning_data_kit.engine.loading.batch import Batch


class TabularBatch(Batch):
    """A batch of table rows. It unpacks as ``numeric, categorical, target``.

    Attributes:
        numeric: float32 ``[B, num_numeric]``.
        categorical: int64 ``[B, len(cardinalities)]``.
        target: int64 classes or float32 values: ``[B]``, or ``[B, T]`` for a list of targets. ``None`` without a
            target, and in prediction. Targets of different tasks are all float32.
        target_mask: bool like ``target``, true where there is a label. ``None`` unless ``missing_target="mask"``.
        group: int64 ``[B]``, the number of each row's group in its table. ``None`` without ``batch_by``.
        group_bounds: int64 ``[G + 1]`` on the CPU: group ``g`` has the rows from ``group_bounds[g]`` up to
            ``group_bounds[g + 1]``. ``None`` without ``batch_by``.
        weight: float32 ``[B]``, or ``None`` without a weight column, and in prediction.
        ids: The rows' numbers in their table.

    Example:
        >>> table = pd.DataFrame({"age": range(100), "churned": ["yes", "no"] * 50})
        >>> numeric, categorical, target = TabularDataModule(table, "churned", batch_size=8).batch_at(0, 0)
        >>> numeric.shape, target.shape
        (torch.Size([8, 1]), torch.Size([8]))
    """

    fields = ("numeric", "categorical", "target")
    model_inputs = ("numeric",)
    on_host = ("group_bounds",)

    target_mask: torch.Tensor | None = None
    group: torch.Tensor | None = None
    group_bounds: torch.Tensor | None = None

    def __init__(
        self,
        ids: torch.Tensor,
        numeric: torch.Tensor,
        categorical: torch.Tensor,
        target: torch.Tensor | None = None,
        weight: torch.Tensor | None = None,
    ) -> None:
        self.numeric = numeric
        self.categorical = categorical
        self.target = target
        self.weight = weight
        self.ids = ids
