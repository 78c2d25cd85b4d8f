"""Pinned memory, from which a GPU copies without the CPU.

All of it comes from torch's caching allocator, which does not hand a block out again while a queued copy may read it.
torch knows a copy's block by the tensor's storage, so an array over such memory must become a tensor by `as_tensor`.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool


class _Block:
    """What owns the memory of a `PinnedPool`'s array and of its views."""

    def __init__(self, size: int) -> None:
        self.tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.__array_interface__ = self.tensor.numpy().__array_interface__


class PinnedPool(BufferPool):
    """Hands out arrays in pinned memory."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return np.asarray(_Block(size)).view(dtype).reshape(shape) if size else np.empty(shape, dtype)


def buffers_for(device: torch.device) -> BufferPool:
    """Return the pool for batches that are bound for a device."""
    return PinnedPool() if device.type == "cuda" else BufferPool()


def as_tensor(array: NDArray) -> torch.Tensor:
    """Return a tensor over an array's memory. That of a `PinnedPool`'s array is a view of torch's own block."""
    tensor = torch.from_numpy(array)
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Block) or not array.size:
        return tensor
    start, is_unaligned = divmod(tensor.data_ptr() - owner.tensor.data_ptr(), array.itemsize)
    if is_unaligned:
        return torch.from_numpy(array.copy())
    return tensor.set_(owner.tensor.untyped_storage(), start, tensor.shape, tensor.stride())
