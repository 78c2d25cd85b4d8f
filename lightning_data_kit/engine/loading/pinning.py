"""Pinned memory, from which a GPU copies without the CPU.

All of it comes from torch's caching allocator, which does not hand a block out again while a queued copy may read it.
torch knows a copy's block by the tensor's storage, so an array over such memory must become a tensor by `as_tensor`.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.storage.limits import free_memory

_SHARE_OF_MEMORY = 1 / 32  # for one array
_VIEWS = (np.ndarray, memoryview)


class _Block:
    """What owns the memory of a `PinnedPool`'s array and of its views."""

    def __init__(self, size: int) -> None:
        self.tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.__array_interface__ = self.tensor.numpy().__array_interface__


class PinnedPool(BufferPool):
    """Hands out arrays in pinned memory, if they `may_pin`."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return np.asarray(_Block(size)).view(dtype).reshape(shape) if size and may_pin(size) else np.empty(shape, dtype)


def may_pin(size: int) -> bool:
    """Tell whether to pin so many bytes. torch never gives pinned memory back, and keeps blocks of each size."""
    return size <= _most_pinned()


@functools.cache
def _most_pinned() -> int:
    """Return a power of two, since torch rounds each block up to one."""
    share = free_memory() * _SHARE_OF_MEMORY / max(torch.cuda.device_count(), 1)
    return 1 << max(int(share).bit_length() - 1, 20)


def buffers_for(device: torch.device) -> BufferPool:
    """Return the pool for batches that are bound for a device."""
    return PinnedPool() if device.type == "cuda" else BufferPool()


def as_tensor(array: NDArray) -> torch.Tensor:
    """Return a tensor over an array's memory. That of a `PinnedPool`'s array is a view of torch's own block."""
    tensor = torch.from_numpy(array)
    owner: Any = array
    while isinstance(owner, _VIEWS):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Block) or not array.size:
        return tensor
    start, is_unaligned = divmod(tensor.data_ptr() - owner.tensor.data_ptr(), array.itemsize)
    if is_unaligned:
        return torch.from_numpy(array.copy())
    return tensor.set_(owner.tensor.untyped_storage(), start, tensor.shape, tensor.stride())
