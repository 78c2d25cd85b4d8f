"""Memory for finished batches, used again once nothing refers to it.

Fresh memory costs a page fault for every 4 KiB, which is more than converting an image into it.
"""

import contextlib
import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

_POOLED_FROM = 1 << 18
_SPARES = 4
_MOST_UNFITTING = 1 << 28  # bytes of spares that are kept when none of them fits

_Spares = deque[NDArray[np.uint8]]
_pools: weakref.WeakValueDictionary[int, _Spares] = weakref.WeakValueDictionary()


class BufferPool:
    """Hands out arrays whose memory comes back when the last tensor or view over them is gone.

    A process's pools take each other's spares, so training and validation use the same memory in turn.
    """

    def __init__(self) -> None:
        self.clear()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
        """Return an uninitialized array that the caller may keep for as long as it likes."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _POOLED_FROM:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # NumPy points a view at the array that owns the memory. Going by way of torch makes every view, tensor and
        # buffer over the result hold on to `lease` itself.
        lease = memory[:size]
        weakref.finalize(lease, _give_back, weakref.ref(self._spares), memory).atexit = False
        return torch.from_numpy(lease).numpy().view(dtype).reshape(shape)

    def clear(self) -> None:
        """Free the spares, and each array that is in use as soon as it no longer is."""
        self._spares: _Spares = deque(maxlen=_SPARES)
        _pools[id(self._spares)] = self._spares

    def _take(self, size: int) -> NDArray[np.uint8]:
        if (memory := _fitting(self._spares, size)) is not None:
            return memory
        for spares in _all_spares():
            if (memory := _fitting(spares, size)) is not None:
                return memory
        trim_spares()
        return np.empty(size, np.uint8)


def trim_spares() -> None:
    """Free the spares of this process's pools, but for a few small ones."""
    room = _MOST_UNFITTING
    for spares in _all_spares():
        with contextlib.suppress(IndexError):  # another thread has taken them
            while (held := sum(map(len, spares.copy()))) > room:
                spares.popleft()
            room -= held


def _all_spares() -> list[_Spares]:
    return [spares for reference in _pools.valuerefs() if (spares := reference())]


def _fitting(spares: _Spares, size: int) -> NDArray[np.uint8] | None:
    with contextlib.suppress(IndexError):  # another thread has taken them
        for _ in range(len(spares)):
            memory = spares.pop()
            if size <= len(memory) <= 2 * size:
                return memory
            spares.appendleft(memory)
    return None


def _give_back(reference: weakref.ref[_Spares], memory: NDArray[np.uint8]) -> None:
    if (spares := reference()) is not None:
        spares.append(memory)
