"""Turn a plan's steps into batches of a table."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import default_collate

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded, Recipe
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.mapped import MappedArray
from lightning_data_kit.tabular.orders import DiskOrder
from lightning_data_kit.tabular.rows import Rows, group_bounds

BYTES_IN_A_JOB = 1 << 23
BYTES_MAPPED = 1 << 28

_STEPS_IN_A_JOB = 256
_OF_BATCH = ("ids", "group_bounds")


class TableAssembler(Assembler):
    """Gathers the rows of many steps at once. That is faster than a worker could hand them over."""

    wants_workers = False
    runs_user_code = False

    def __init__(self, recipe: Recipe, rows: Rows) -> None:
        super().__init__(recipe)
        self._rows = rows

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        rows = BYTES_IN_A_JOB // self._rows.row_size * plan.world_size
        self.steps_per_job = min(max(rows * len(plan) // len(plan.order), 1), _STEPS_IN_A_JOB)
        return super().jobs(plan, rank, epoch, key)

    def load(self, job: Job, arena: Arena) -> Loaded:
        sizes = [stop - start for start, stop in itertools.pairwise(job.share.offsets.tolist())]
        return Loaded(self._rows.gather(job.share.ids, sizes), sizes, {})


class DiskAssembler(TableAssembler):
    """For mapped rows that memory may not hold: has the disk read ahead in whole blocks, and lets go of old ones."""

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        order, arrays = plan.order, cast(dict[str, MappedArray], self._rows.arrays)
        arrays = {name: dataclasses.replace(it, scattered=isinstance(order, DiskOrder)) for name, it in arrays.items()}
        self._rows = dataclasses.replace(self._rows, arrays=arrays)
        ids = order.ids if isinstance(order, DiskOrder) else order
        mapped = [it for it in (*arrays.values(), ids) if isinstance(it, MappedArray)]
        stride = max(BYTES_MAPPED // self._rows.row_size * len(order) // len(self.source), 1)
        asked = window = 0
        for job in super().jobs(plan, rank, epoch, key):
            first, last = job.share.positions[[0, -1]].tolist()
            previous, window = window, first // stride
            if isinstance(order, DiskOrder):
                window = order.window_start(first)
                _read_ahead(arrays.values(), order.ids, list(order.stretches(asked or window, last + order.window)))
                asked = last + order.window
            if window != previous:
                for array in mapped:
                    array.release()
            yield job


def _read_ahead(arrays: Collection[MappedArray], ids: Order, stretches: list[tuple[int, int]]) -> None:
    """Have the system start reading these stretches of the ids, and then of the rows that they name."""
    if isinstance(ids, MappedArray):
        for stretch in stretches:
            ids.read_ahead(*stretch)
    for first, last in ids.take(np.array([(start, stop - 1) for start, stop in stretches], np.int64)).tolist():
        for array in arrays:
            array.read_ahead(first, last + 1)


class RowAssembler(Assembler):
    """Makes batches one row at a time, for per-sample transforms and a subclass's own ``collate``."""

    def __init__(self, recipe: Recipe, rows: Rows) -> None:
        super().__init__(recipe)
        self._rows = rows

    def fetch(self, index: int, job: Job) -> dict[str, torch.Tensor]:
        fields = vars(self._rows.batch(np.array([index])))
        return {name: values[0] for name, values in fields.items() if values is not None and name not in _OF_BATCH}

    def gather(self, samples: Iterator[Any], job: Job, ids: list[int], arena: Arena) -> Any:
        batch = super().gather(samples, job, ids, arena)
        return batch.replace(ids=torch.tensor(ids)) if isinstance(batch, Batch) else batch


def collated(samples: list[dict[str, Any]], is_grouped: bool) -> TabularBatch:
    """Stack rows into a batch. Keys that a transform has added become attributes."""
    fields = default_collate(samples)
    if is_grouped and "group" in fields:
        (fields["group_bounds"],) = group_bounds(fields["group"].numpy(), [len(samples)])
    return TabularBatch(torch.empty(0), fields["numeric"], fields["categorical"]).replace(**fields)
