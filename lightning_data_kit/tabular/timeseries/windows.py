"""Cut batches of windows from arrays that have a row for each step. No window is stored."""

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tabular.mapped import MappedArray
from lightning_data_kit.tabular.timeseries.batch import TimeSeriesBatch
from lightning_data_kit.tabular.timeseries.panel import WindowShape

_CPU = torch.device("cpu")


@dataclass
class Windows:
    """A panel's encoded steps, which the assemblers of tables gather from as they do from `Rows`.

    Attributes:
        arrays: By the name that they have in a batch. A slot's row is ``history`` after its number, so that the past
            of a window begins at its id. Categories are their codes plus 1, and 0 where they are missing.
        series: Each slot's series.
        starts: Each series' first slot.
        codes: Each series' code.
        one_hot: The number of codes in each column of each input, if they are to be spread.
    """

    arrays: Mapping[str, NDArray | MappedArray]
    series: NDArray[np.int32]
    starts: Ids
    codes: NDArray[np.int64]
    shape: WindowShape
    one_hot: Mapping[str, list[int]]

    @functools.cached_property
    def row_size(self) -> int:
        """About how many bytes a window takes in a batch."""
        widths = {name: math.prod(array.shape[1:]) * array.dtype.itemsize for name, array in self.arrays.items()}
        spread = sum(5 * sum(sizes) * self._length(field) for field, sizes in self.one_hot.items())
        return 16 + spread + sum(width * self._length(name) for name, width in widths.items())

    def gather(self, ids: Ids, sizes: list[int]) -> "GatheredWindows":
        """Copy these windows out, as steps of these sizes."""
        history, series = self.shape.history, self.series.take(ids)
        windows, owners = torch.from_numpy(ids), torch.from_numpy(series)
        taken = {name: runs.take(owners if name.startswith("static") else windows) for name, runs in self._runs.items()}
        lacking = history - (ids - self.starts.take(series))
        if lacking.max() > 0:  # what comes before their first step is another series
            short = np.flatnonzero(lacking > 0)
            rows, places = np.nonzero(np.arange(history) < lacking[short, None])
            for name in taken.keys() & {"past", "past_mask", "past_categorical"}:
                taken[name][short[rows], places] = 0
        taken |= {"ids": ids, "series": self.codes.take(series)}
        return GatheredWindows({name: torch.from_numpy(it) for name, it in taken.items()}, sizes, self.one_hot)

    def batch(self, ids: Ids) -> TimeSeriesBatch:
        """Return these windows as one batch."""
        return self.gather(ids, [len(ids)]).unpack(_CPU, BufferPool())[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runs"}

    @functools.cached_property
    def _runs(self) -> dict[str, "_RunCopier"]:
        found = {}
        for name, stored in self.arrays.items():
            array = np.asarray(stored)
            own = array if name.startswith("static") else array[self.shape.history :]
            steps = () if name.startswith("static") else (self._length(name),)
            is_all_true = name.endswith("_mask") and bool(own.all())
            found[name] = _RunCopier(array if name.startswith("past") else own, steps, is_all_true)
        return found

    def _length(self, name: str) -> int:
        return {"static": 1, "past": self.shape.history}.get(name.partition("_")[0], self.shape.horizon)


class _RunCopier:
    """Copies runs of consecutive rows out of an array, each with one memcpy, into memory that is used again.

    Args:
        steps: The length of a run, or ``()`` for single rows.
        is_all_true: Whether a run can be filled without a look at the array.
    """

    def __init__(self, array: NDArray, steps: tuple[int, ...], is_all_true: bool) -> None:
        self._shape, self._dtype, self._is_all_true = (*steps, *array.shape[1:]), array.dtype, is_all_true
        with warnings.catch_warnings(action="ignore"):  # that a mapped array is read-only
            flat = torch.from_numpy(array).reshape(-1)
        row, length = math.prod(array.shape[1:]), math.prod(steps)
        self._overlapping = flat.as_strided((len(array) - length + 1, length * row), (row, 1))
        self._buffers = BufferPool()

    def take(self, firsts: torch.Tensor) -> NDArray:
        """Return the runs that begin at these rows."""
        count = firsts.shape[0]
        runs = self._buffers.empty((count, *self._shape), self._dtype)
        if self._is_all_true:
            runs.fill(True)
        elif runs.size:
            torch.index_select(self._overlapping, 0, firsts, out=torch.from_numpy(runs.reshape(count, -1)))
        return runs


@dataclass
class GatheredWindows(Packed):
    """The windows of several steps. They move to the device together, and each batch is a view of them."""

    tensors: dict[str, torch.Tensor]
    sizes: list[int]
    one_hot: Mapping[str, list[int]]

    def unpack(self, device: torch.device, buffers: BufferPool) -> list[TimeSeriesBatch]:
        tensors = {name: it if device == _CPU else to_device(it, device) for name, it in self.tensors.items()}
        for name in [name for name in tensors if name.endswith("_categorical")]:
            field, codes = name.removesuffix("_categorical"), tensors.pop(name)
            if sizes := self.one_hot.get(field):
                codes = codes.index_select(-1, to_device(np.repeat(np.arange(len(sizes)), sizes), device))
                wanted = to_device(np.concatenate([np.arange(1, size + 1) for size in sizes]), device).to(codes.dtype)
                tensors[field] = torch.cat([tensors[field], (codes == wanted).float()], -1)
                tensors[f"{field}_mask"] = torch.cat([tensors[f"{field}_mask"], codes > 0], -1)
            else:
                tensors[name] = (codes.long() - 1).clamp_(min=0)
        views = zip(*map(self._split, tensors.values()), strict=True)
        return [TimeSeriesBatch(zip(tensors, step, strict=True)) for step in views]

    def _split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return each step's part. They never overlap, so autograd may count their changes apart."""
        if tensor.numel():
            return list(tensor.unsafe_split_with_sizes(self.sizes))
        empty = {size: tensor[:size] for size in set(self.sizes)}
        return [empty[size] for size in self.sizes]
