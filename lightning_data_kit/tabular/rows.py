"""Encoded rows, and the way from their numbers to batches."""

import functools
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.order.orders import Ids, spans
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.mapped import MappedArray

_CPU = torch.device("cpu")
_THREADED_FROM = 1 << 19  # bytes
_ARGUMENTS = ("ids", "numeric", "categorical", "target", "weight")
_ABSENT = itertools.repeat(None)
_FURTHER = ("target_mask", "group")


@dataclass
class Rows:
    """A table's encoded rows. Integers are held in small types, one-hot columns as codes, and tags as bits.

    Attributes:
        arrays: By the name that they have in a batch.
        one_hot: The width of each categorical column, if they are to be spread into ``numeric``.
        multi_hot: The width of each column of tags. Each begins at a whole byte of the array ``tags``.
    """

    arrays: Mapping[str, NDArray | MappedArray]
    one_hot: Sequence[int] | None
    multi_hot: Sequence[int] = ()

    @functools.cached_property
    def row_size(self) -> int:
        """About how many bytes a row takes in a batch."""
        spread = sum(self.one_hot or ()) + sum(self.multi_hot)
        return 8 + 4 * (spread + sum(math.prod(array.shape[1:]) for array in self.arrays.values()))

    def gather(self, ids: Ids, sizes: list[int]) -> "Gathered":
        """Copy these rows out, as steps of these sizes."""
        taken = {"ids": torch.from_numpy(ids)}
        for name, copier in self._copiers.items():
            rows = copier.take(ids)
            taken[name] = torch.from_numpy(self._unpacked(rows) if name == "tags" else rows)
        return Gathered(taken, sizes, self.one_hot)

    def batch(self, ids: Ids) -> TabularBatch:
        """Return these rows as one batch."""
        return self.gather(ids, [len(ids)]).unpack(_CPU, BufferPool())[0]

    def _unpacked(self, bits: NDArray[np.uint8]) -> NDArray[np.uint8]:
        columns = np.split(bits, np.cumsum([-(-width // 8) for width in self.multi_hot[:-1]], dtype=int), axis=1)
        return np.hstack([np.unpackbits(it, 1, width) for it, width in zip(columns, self.multi_hot, strict=True)])

    @functools.cached_property
    def _copiers(self) -> dict[str, "_RowCopier"]:
        return {name: _RowCopier(np.asarray(array)) for name, array in self.arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arrays, self.one_hot, self.multi_hot)


class _RowCopier:
    """Copies rows out of an array into memory that is used again, as fresh pages cost more than the copy.

    Signed integers come out as int64.
    """

    def __init__(self, array: NDArray) -> None:
        self._array, self._buffers = array, BufferPool()
        self._dtype = np.dtype(np.int64) if array.dtype.kind == "i" else array.dtype

    def take(self, ids: Ids) -> NDArray:
        """Return the rows with these numbers."""
        rows = self._buffers.empty((len(ids), *self._array.shape[1:]), self._dtype)
        if self._dtype != self._array.dtype:
            rows[...] = self._array.take(ids, axis=0, mode="clip")
        elif rows.nbytes >= _THREADED_FROM and torch.get_num_threads() > 1:  # on one thread NumPy is faster
            torch.index_select(self._tensor, 0, torch.from_numpy(ids), out=torch.from_numpy(rows))
        else:
            self._array.take(ids, axis=0, out=rows, mode="clip")
        return rows

    @functools.cached_property
    def _tensor(self) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # that a mapped array is read-only
            return torch.from_numpy(self._array)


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
        if "tags" in tensors:
            tensors["numeric"] = torch.cat([tensors["numeric"], tensors.pop("tags")], dim=1)
        if self.one_hot:
            numeric, codes = tensors["numeric"], tensors["categorical"]
            starts = to_device(np.cumsum([numeric.shape[1], *self.one_hot[:-1]]), device)
            wide = torch.nn.functional.pad(numeric, (0, sum(self.one_hot)))
            tensors |= {"numeric": wide.scatter_(1, codes + starts, 1.0), "categorical": codes[:, :0]}
        # "Unsafe" views count their changes apart, so that changing one batch in place does not upset autograd's
        # record of another. They never overlap.
        views = {name: tensor.unsafe_split_with_sizes(self.sizes) for name, tensor in tensors.items()}
        batches = list(map(TabularBatch, *[views.get(name, _ABSENT) for name in _ARGUMENTS]))
        further = {name: views[name] for name in _FURTHER if name in views}
        if "group" in views:
            further["group_bounds"] = group_bounds(self.tensors["group"].numpy(), self.sizes)
        for name, values in further.items():
            for batch, value in zip(batches, values, strict=True):
                setattr(batch, name, value)
        return batches


def group_bounds(groups: Ids, sizes: list[int]) -> tuple[torch.Tensor, ...]:
    """Return, for each step of these sizes, where its groups begin and where the last one ends."""
    edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
    starts = np.cumsum([0, *sizes])
    places = np.searchsorted(edges, starts)
    counts = np.diff(places) + 1
    bounds = edges[spans(places[:-1], counts)] - np.repeat(starts[:-1], counts)
    return torch.from_numpy(bounds).unsafe_split_with_sizes(counts.tolist())
