"""Arrays in files, whose pages a machine's processes share."""

import contextlib
import functools
import math
import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.orders import Ids

_BYTES_IN_A_WRITE = 1 << 16


@dataclass
class MappedArray:
    """A read-only array in a file. It pickles as its path.

    Attributes:
        scattered: Read no more than is asked for, by `take` or `read_ahead`.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    scattered: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: None = None, copy: None = None) -> NDArray:
        return self._array

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.shape, self.dtype, self.scattered)

    def take(self, positions: Ids, /) -> NDArray:
        """Return the rows at these positions."""
        return self._array.take(positions, axis=0)

    def read_ahead(self, first: int, stop: int) -> None:
        """Have the system start reading these rows."""
        size = self._array.strides[0]
        start = first * size // mmap.PAGESIZE * mmap.PAGESIZE
        self._advise("MADV_WILLNEED", start, stop * size - start)

    def release(self) -> None:
        """Stop counting the pages that have been read as this process's memory. The system may still keep them."""
        self._advise("MADV_DONTNEED")

    def _advise(self, advice: str, *span: int) -> None:
        if sys.platform != "win32" and all(self.shape) and hasattr(mmap, advice):
            self._map.madvise(getattr(mmap, advice), *span)

    @functools.cached_property
    def _array(self) -> NDArray:
        if self.scattered:
            self._advise("MADV_RANDOM")
        return np.frombuffer(self._map if math.prod(self.shape) else b"", self.dtype).reshape(self.shape)

    @functools.cached_property
    def _map(self) -> mmap.mmap:
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)  # in use, so not to be pruned
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def append(path: Path, array: NDArray) -> None:
    """Add rows to a file. Linux caches, and later maps, a large write in pieces far larger than a block of rows."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    with path.open("ab") as file:
        for start in range(0, len(content), _BYTES_IN_A_WRITE):
            file.write(content[start : start + _BYTES_IN_A_WRITE])
