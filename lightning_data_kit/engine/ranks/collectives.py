"""Send tensors of any number, shape and dtype from every rank to every rank."""

from collections.abc import Iterable
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_utilities import apply_to_collection

from lightning_data_kit.engine.progress.packages import twins

T = TypeVar("T")

Group = Any
"""A process group, or ``None`` for the default one."""


class _Slot:
    """Stands for a tensor, whose bytes travel apart because pickling them is slow."""

    def __init__(self, tensor: torch.Tensor, start: int) -> None:
        self.shape, self.dtype, self.device_type = tuple(tensor.shape), tensor.dtype, tensor.device.type
        self.start, self.stop = start, start + tensor.nbytes

    def read(self, data: torch.Tensor) -> torch.Tensor:
        """Return the tensor on the CPU if it was there, and else on this rank's own device."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device_type)
        _bytes_of(tensor).copy_(data[self.start : self.stop])
        return tensor


def data_parallel_group(trainer: pl.Trainer) -> Group:
    """Return the ranks that see other samples than this one does, as its tensor-parallel peers do not."""
    strategy: Any = trainer.strategy
    has_mesh = isinstance(strategy, twins(ModelParallelStrategy))
    return strategy.device_mesh["data_parallel"].get_group() if has_mesh else None


def backend_device(group: Group, preferred: Iterable[str]) -> torch.device:
    """Return the first of these device types that the group's backend serves, else one that it does."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device(next(kind for kind in (*preferred, "cpu", *served) if kind in served))


def gather_objects(value: T, group: Group) -> list[T]:
    """Return every rank's value, which must be small and picklable."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
        dist.all_gather_object(values, value, group)
    return values


def gather_equal(tensor: torch.Tensor, group: Group) -> list[torch.Tensor]:
    """Return every rank's tensor, all of one shape."""
    with torch.inference_mode(False):
        tensors = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(tensors, tensor, group)
    return tensors


def gather_nested(value: T, group: Group) -> list[T]:
    """Return every rank's tensor, or lists and dicts of tensors and plain values. This rank's own is not copied."""
    tensors: list[torch.Tensor] = []
    size = 0

    def slot(tensor: torch.Tensor) -> _Slot:
        nonlocal size
        tensors.append(tensor)
        size = (made := _Slot(tensor, size)).stop
        return made

    outline = apply_to_collection(value, torch.Tensor, slot)
    outlines, sizes, kinds = zip(*gather_objects((outline, size, {t.device.type for t in tensors}), group), strict=True)
    device = backend_device(group, sorted(set().union(*kinds) - {"cpu"}))
    padding = torch.zeros(max(*sizes, 1) - size, dtype=torch.uint8, device=device)
    data = gather_equal(torch.cat([*(_bytes_of(tensor).to(device) for tensor in tensors), padding]), group)
    own = dist.get_rank(group)
    return [
        value if rank == own else apply_to_collection(outline, _Slot, _Slot.read, data[rank])
        for rank, outline in enumerate(outlines)
    ]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's memory, which every backend can send. Each of them lacks some dtypes."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # under two elements, a contiguous one has any stride
