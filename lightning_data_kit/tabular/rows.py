"""Encoded rows, in memory or mapped from disk, and the way from their numbers to batches."""

import contextlib
import functools
import itertools
import math
import mmap
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.batch import Packed
from lightning_data_kit.engine.buffers import BufferPool
from lightning_data_kit.engine.devices import to_device
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.shelf import key_of
from lightning_data_kit.tabular.source import TableSource

Layout = dict[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and type of one row of each array."""

_BYTES_IN_A_WRITE = 1 << 16
_CPU = torch.device("cpu")
_ARGUMENTS = ("ids", "numeric", "categorical", "target", "weight")


@dataclass
class Mapped:
    """An array in a file, whose pages a machine's processes share. It pickles as its path."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    scattered: bool = False
    """Read no more than is asked for, here or by `expect`."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_map", "array")}

    @functools.cached_property
    def _map(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)  # in use, so not to be pruned
        if self.scattered and hasattr(mmap, "MADV_RANDOM"):
            mapped.madvise(mmap.MADV_RANDOM)
        return mapped

    @functools.cached_property
    def array(self) -> NDArray:
        """The rows, read-only."""
        return np.frombuffer(self._map if math.prod(self.shape) else b"", self.dtype).reshape(self.shape)

    def take(self, positions: Ids, /) -> NDArray:
        """Return the rows at these positions."""
        return self.array.take(positions, axis=0)

    def release(self) -> None:
        """Stop counting the pages that have been read as this process's memory. The system may still keep them."""
        if "_map" in vars(self) and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def expect(self, first: int, stop: int) -> None:
        """Have the system start reading these rows."""
        if self.array.size and hasattr(mmap, "MADV_WILLNEED"):
            size = self.array.strides[0]
            start = first * size // mmap.PAGESIZE * mmap.PAGESIZE
            self._map.madvise(mmap.MADV_WILLNEED, start, stop * size - start)


def append(path: Path, array: NDArray) -> None:
    """Add rows to a file. Linux caches, and later maps, a large write in pieces far larger than a block of rows."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    with path.open("ab") as file:
        for start in range(0, len(content), _BYTES_IN_A_WRITE):
            file.write(content[start : start + _BYTES_IN_A_WRITE])


@dataclass
class Rows:
    """A table's encoded rows. Integers are held in small types, and one-hot columns as codes.

    Attributes:
        arrays: By the name that they have in a batch.
        one_hot: The width of each categorical column, if they are to be spread into ``numeric``.
    """

    arrays: Mapping[str, NDArray | Mapped]
    one_hot: Sequence[int] | None

    @classmethod
    def of(
        cls,
        source: TableSource,
        layout: Layout,
        parts: Iterable[Mapping[str, NDArray]],
        encoding: Callable[[], Any],
        one_hot: Sequence[int] | None,
    ) -> Self:
        """Gather a source's parts, whose arrays have the rows on the last axis, where the source itself is kept."""
        shapes = {name: ((len(source), *shape), kind) for name, (shape, kind) in layout.items()}
        if source.store.key is None:
            arrays = {name: np.empty(*shape) for name, shape in shapes.items()}
            for start, stop, part in zip(source.edges[:-1], source.edges[1:], parts, strict=True):
                for name, array in arrays.items():
                    array[start:stop] = part[name].T
            return cls(arrays, one_hot)

        def fill(folder: Path) -> None:
            for part in parts:
                for name, array in part.items():
                    append(folder / name, array.T)

        folder = source.shelf.get(key_of(source.store.key, layout, encoding()), fill)
        return cls({name: Mapped(folder / name, *shape) for name, shape in shapes.items()}, one_hot)

    @property
    def mapped(self) -> dict[str, Mapped]:
        """The arrays if they are on disk, or else none."""
        return {name: array for name, array in self.arrays.items() if isinstance(array, Mapped)}

    @functools.cached_property
    def row_size(self) -> int:
        """About how many bytes a row takes in a batch."""
        return 8 + 4 * (sum(self.one_hot or ()) + sum(math.prod(array.shape[1:]) for array in self.arrays.values()))

    def gather(self, ids: Ids, sizes: list[int], buffers: BufferPool) -> "Gathered":
        """Copy these rows out, as steps of these sizes."""
        taken = {"ids": torch.from_numpy(ids)}
        for name, array, tensor in self._opened:
            shape = (len(ids), *array.shape[1:])
            if name == "numeric":  # NumPy is faster for narrow rows, and torch, with its threads, for wide ones
                out = torch.from_numpy(buffers.empty(shape, np.float32))
                taken[name] = torch.index_select(tensor, 0, taken["ids"], out=out)
            elif array.dtype == np.float32:
                taken[name] = torch.from_numpy(array.take(ids, axis=0, mode="clip"))
            else:
                out = torch.from_numpy(buffers.empty(shape, np.int64))
                taken[name] = out.copy_(torch.from_numpy(array.take(ids, axis=0, mode="clip")))
        return Gathered(taken, sizes, self.one_hot)

    @functools.cached_property
    def _opened(self) -> list[tuple[str, NDArray, torch.Tensor]]:
        arrays = {name: held.array if isinstance(held, Mapped) else held for name, held in self.arrays.items()}
        with warnings.catch_warnings(action="ignore"):  # that a mapped array is read-only
            return [(name, array, torch.from_numpy(array)) for name, array in arrays.items()]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arrays, self.one_hot)

    def batch(self, ids: Ids) -> TabularBatch:
        """Return these rows as one batch."""
        buffers = BufferPool()
        return self.gather(ids, [len(ids)], buffers).unpack(_CPU, buffers)[0]


@dataclass
class Gathered(Packed):
    """The rows of several steps. They move to the device together, and each batch is a view of them."""

    tensors: dict[str, torch.Tensor]
    sizes: list[int]
    one_hot: Sequence[int] | None

    def unpack(self, device: torch.device, buffers: BufferPool) -> list[TabularBatch]:
        tensors = self.tensors
        if device != _CPU:
            tensors = {name: to_device(tensor, device) for name, tensor in tensors.items()}
        if self.one_hot:
            numeric, codes = tensors["numeric"], tensors["categorical"]
            starts = to_device(np.cumsum([numeric.shape[1], *self.one_hot[:-1]]), device)
            wide = torch.nn.functional.pad(numeric, (0, sum(self.one_hot)))
            tensors |= {"numeric": wide.scatter_(1, codes + starts, 1.0), "categorical": codes[:, :0]}
        # "Unsafe" views count their changes apart, so that changing one batch in place does not upset autograd's
        # record of another. They never overlap.
        views = {name: tensor.unsafe_split_with_sizes(self.sizes) for name, tensor in tensors.items()}
        return list(map(TabularBatch, *(views.get(name, itertools.repeat(None)) for name in _ARGUMENTS)))
