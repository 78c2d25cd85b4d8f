"""Memory for finished batches, used again once nothing refers to it.

Fresh memory costs a page fault for every 4 KiB, which is more than converting an image into it.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

_POOLED_FROM = 1 << 18
_SPARES = 4
_MOST_UNFITTING = 1 << 28  # bytes of spares that are kept when none of them fits


class BufferPool:
    """Hands out arrays whose memory comes back when the last tensor or view over them is gone."""

    def __init__(self) -> None:
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_SPARES)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        """Return an uninitialised array that the caller may keep for as long as it likes."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _POOLED_FROM:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # NumPy points a view at the array that owns the memory. Going by way of torch makes every view, tensor and
        # buffer over the result hold on to `lease` itself.
        lease = memory[:size]
        weakref.finalize(lease, self._spares.append, memory).atexit = False
        return torch.from_numpy(lease).numpy().view(dtype).reshape(shape)

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._spares)):
            memory = self._spares.pop()
            if size <= len(memory) <= 2 * size:
                return memory
            self._spares.appendleft(memory)
        while sum(map(len, self._spares.copy())) > _MOST_UNFITTING:
            self._spares.popleft()
        return np.empty(size, np.uint8)
