"""Reduce batches to what the contract compares: each sample's id and a fingerprint of its values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.classification import ViewsBatch
from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.parts.marking import unmarked

Make = Callable[..., DataModule]
Unbatch = Callable[[Any], Sequence[Any]]

_COLUMN = torch.Tensor | np.ndarray | Mapping | tuple | list


class Seen(NamedTuple):
    """One sample as a model got it. The id is -1 where the batch does not carry ids."""

    id: int
    values: str


Step = list[Seen]
Steps = dict[str, list[Step]]  # by split


def split_rows(batch: Any) -> Sequence[Any]:
    """Take a batch apart along the first dimension of each of its fields."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(split_rows, batch.values()), strict=True)]
    if isinstance(batch, ViewsBatch):
        return list(zip(*(split_rows(batch.view(number)) for number in range(len(batch.images))), strict=True))
    if isinstance(batch, Batch):
        fields = (split_rows(field) if isinstance(field, Mapping) else field for field in batch if field is not None)
        return list(zip(*(field for field in fields if len(field)), strict=True))
    if isinstance(batch, tuple | list) and all(isinstance(field, _COLUMN) for field in batch):
        return list(zip(*map(split_rows, batch), strict=True))
    return list(batch)


def see(batch: Any, unbatch: Unbatch) -> Step:
    """Return the samples of a batch."""
    rows = unbatch(unmarked(batch))
    ids = batch.ids.tolist() if isinstance(batch, Batch) else [-1] * len(rows)
    return [Seen(index, content_digest(row)) for index, row in zip(ids, rows, strict=True)]


def joined(ranks: Sequence[Sequence[Step]]) -> list[Step]:
    """Return the global batches that the ranks' steps make up, each sorted."""
    require(len({len(steps) for steps in ranks}) == 1, f"Level: ranks took {[len(steps) for steps in ranks]} steps.")
    require(all(step for steps in ranks for step in steps), "Level: a rank got an empty batch.")
    return [pooled(shares) for shares in zip(*ranks, strict=True)]


def pooled(steps: Iterable[Step]) -> Step:
    """Return the samples of all these steps, sorted."""
    return sorted(sample for step in steps for sample in step)


def require(holds: Any, message: str) -> None:
    """Fail with the broken guarantee, also under ``python -O``."""
    if not holds:
        raise AssertionError(message)
