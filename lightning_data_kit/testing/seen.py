"""Reduce batches to what the contract compares: each sample's id and a fingerprint of its values."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.batch import Batch

Unbatch = Callable[[Any], Sequence[Any]]


class Seen(NamedTuple):
    """One sample as a model got it. The id is -1 where the batch does not carry ids."""

    id: int
    values: str


Step = list[Seen]


def split_rows(batch: Any) -> Sequence[Any]:
    """Take a batch apart along the first dimension of each of its fields."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(split_rows, batch.values()), strict=True)]
    if isinstance(batch, Batch):
        return list(zip(*(field for field in batch if field is not None), strict=True))
    if isinstance(batch, tuple | list) and all(isinstance(f, torch.Tensor | Mapping | tuple | list) for f in batch):
        return list(zip(*map(split_rows, batch), strict=True))
    return list(batch)


def see(batch: Any, unbatch: Unbatch) -> Step:
    """Return the samples of a batch."""
    rows = unbatch(batch)
    ids = batch.ids.tolist() if isinstance(batch, Batch) else [-1] * len(rows)
    return [Seen(index, _fingerprint(row)) for index, row in zip(ids, rows, strict=True)]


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


def _fingerprint(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        content = repr((value.dtype, value.shape)).encode() + value.tobytes()
    elif isinstance(value, Mapping):
        content = repr([(key, _fingerprint(item)) for key, item in value.items()]).encode()
    else:
        content = repr([_fingerprint(item) for item in value] if isinstance(value, tuple | list) else value).encode()
    return hashlib.blake2b(content, digest_size=6).hexdigest()
