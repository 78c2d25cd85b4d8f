"""Carry a worker's result to the loader through shared memory that is used again for each batch."""

import io
import math
import mmap
import os
import pickle
import sys
import uuid
import weakref
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.pinning import as_tensor
from lightning_data_kit.storage.posix import memory_file

if sys.platform == "linux":
    from multiprocessing.reduction import DupFd

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64
_SHARED_FROM = 1 << 12  # smaller arrays travel inside the pickle


class Segment:
    """Shared memory that can be sent to another process.

    On Linux it has no name, so it is not bound by the size of ``/dev/shm`` and cannot outlive its processes.
    """

    def __init__(self, size: int) -> None:
        self.token = uuid.uuid4().int
        if sys.platform == "linux":
            self._handle: Any = memory_file("lightning_data_kit")
            weakref.finalize(self, os.close, self._handle)
            os.ftruncate(self._handle, size)
            self.memory: Bytes = np.frombuffer(mmap.mmap(self._handle, size), np.uint8)
        else:
            self._handle = torch.empty(size, dtype=torch.uint8).share_memory_()
            self.memory = self._handle.numpy()

    def __getstate__(self) -> tuple[int, Any]:
        if sys.platform == "linux":
            return self.token, DupFd(self._handle)
        return self.token, self._handle

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.token, handle = state
        if isinstance(handle, torch.Tensor):
            self.memory = handle.numpy()
        else:
            with open(handle.detach(), "r+b", buffering=0) as file:
                self.memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


class Arena:
    """Scratch memory for one job. What is written here reaches the loader without a copy, and is only lent to it."""

    def __init__(self, memory: Bytes | None = None) -> None:
        self.memory = np.empty(0, np.uint8) if memory is None else memory
        self.used = 0
        self.lent: dict[int, NDArray] = {}  # by address

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray:
        """Return an uninitialized array. It must go, whole, into a `Packed` result or a tensor."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        start = self.reserve(size)
        fits = self.used <= len(self.memory)
        array = self.memory[start : start + size].view(dtype).reshape(shape) if fits else np.empty(shape, dtype)
        self.lent[array.ctypes.data] = array
        return array

    def reserve(self, size: int) -> int:
        """Set bytes aside and return where they start, which may be past the end of the memory."""
        start = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return start

    def reused(self) -> "Arena":
        """Return an empty arena, for this process, that is large enough for a job like the last."""
        return Arena(self.memory if self.used <= len(self.memory) else np.empty(2 * self.used, np.uint8))


class ArrayPlace(NamedTuple):
    """Where an array lies in a segment."""

    start: int
    size: int
    use: Literal["lent", "tensor", "array"]  # a lent one is for `Packed.unpack`, and the others may be kept


class Parcel(NamedTuple):
    """A result whose large arrays lie in a segment."""

    pickled: bytes
    spans: list[ArrayPlace]

    @property
    def size(self) -> int:
        """The result's bytes."""
        return len(self.pickled) + sum(span.size for span in self.spans)

    def arrays(self, segment: Segment | None) -> list[Bytes]:
        """Return the large arrays where they lie."""
        return [segment.memory[start : start + size] for start, size, _ in self.spans] if segment else []

    def open(self, segment: Segment | None, buffers: BufferPool) -> Any:
        """Rebuild the result. Every array that is not lent is copied out of the segment."""
        arrays = self.arrays(segment)
        for number, span in enumerate(self.spans):
            if span.use != "lent":
                shared, arrays[number] = arrays[number], buffers.empty((span.size,), np.uint8)
                arrays[number][:] = shared
        return pickle.loads(self.pickled, buffers=arrays)


def wrap(result: Any, arena: Arena, segment: Segment | None) -> tuple[Parcel, Segment | None]:
    """Pack a result that was made with an arena over ``segment``. Return it with that segment, or a larger one."""
    arrays: list[Bytes] = []

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < _SHARED_FROM:
            return small
        arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    stream = io.BytesIO()
    pickler = TensorPickler(stream, protocol=5, buffer_callback=keep_in_pickle)
    pickler.dump(result)
    lent = [array.ctypes.data in arena.lent for array in arrays]
    starts = [
        array.ctypes.data - arena.memory.ctypes.data if in_place else arena.reserve(len(array))
        for array, in_place in zip(arrays, lent, strict=True)
    ]
    moving = [not in_place for in_place in lent]
    if arrays and arena.used > len(arena.memory):
        fresh = Arena()
        starts, moving = [fresh.reserve(len(array)) for array in arrays], [True] * len(arrays)
        segment = Segment(2 * arena.used)  # pages that are never touched cost nothing
    spans = []
    for array, start, moves, is_lent in zip(arrays, starts, moving, lent, strict=True):
        if moves and segment is not None:
            segment.memory[start : start + len(array)] = array
        is_tensor = array.ctypes.data in pickler.addresses
        spans.append(ArrayPlace(start, len(array), "tensor" if is_tensor else "lent" if is_lent else "array"))
    return Parcel(stream.getvalue(), spans), segment


class TensorPickler(pickle.Pickler):
    """Pickles plain tensors as bytes, so that none holds a descriptor or a segment of its own.

    Attributes:
        addresses: Where those bytes are.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.addresses: set[int] = set()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.layout != torch.strided or obj.is_nested or obj.is_quantized:
            return NotImplemented
        if not obj.is_cpu or obj.requires_grad or not obj.numel():
            return NotImplemented
        flat = obj.resolve_conj().contiguous().as_strided((obj.numel(),), (1,))
        self.addresses.add(flat.data_ptr())
        return _tensor, (flat.view(torch.uint8).numpy(), obj.dtype, tuple(obj.shape))


def _tensor(raw: Bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(raw).view(dtype).view(shape)
