"""Turn a plan's steps into batches of a table."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from lightning_data_kit.engine.assembler import Assembler, Job, Loaded, Recipe
from lightning_data_kit.engine.batch import Batch
from lightning_data_kit.engine.buffers import BufferPool
from lightning_data_kit.engine.transport import Arena
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.disk_order import DiskOrder
from lightning_data_kit.tabular.rows import Mapped, Rows

_BYTES_IN_A_JOB = 1 << 22
_ROWS_IN_A_JOB = 1 << 15
_STEPS_IN_A_JOB = 256


class TableAssembler(Assembler):
    """Gathers the rows of many steps at once. That is faster than a worker could hand them over."""

    wants_workers = False
    runs_user_code = False

    def __init__(self, recipe: Recipe, rows: Rows) -> None:
        super().__init__(recipe)
        self._rows, self._buffers = rows, BufferPool()

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        start, stop = plan.edges(0, 1)[[0, -1]].tolist()
        wanted = min(_BYTES_IN_A_JOB // self._rows.row_size, _ROWS_IN_A_JOB) * plan.world_size
        self.steps_per_job = min(max(wanted // max(stop - start, 1), 1), _STEPS_IN_A_JOB)
        jobs = super().jobs(plan, rank, epoch, key)
        return self._reading_ahead(plan.order, start, jobs) if isinstance(plan.order, DiskOrder) else jobs

    def load(self, job: Job, arena: Arena) -> Loaded:
        sizes = np.diff(job.share.offsets).tolist()
        return Loaded(self._rows.gather(job.share.ids, sizes, self._buffers), sizes, {})

    def _reading_ahead(self, order: DiskOrder, start: int, jobs: Iterator[Job]) -> Iterator[Job]:
        """Have the disk read whole blocks, one window ahead of the jobs."""
        arrays = self._rows.arrays
        mapped = {
            name: dataclasses.replace(it, scattered=True) for name, it in arrays.items() if isinstance(it, Mapped)
        }
        self._rows = dataclasses.replace(self._rows, arrays={**arrays, **mapped})
        asked = order.window_start(start)

        def read_to(position: int) -> int:
            stretches = list(order.stretches(asked, position)) if mapped else []
            if isinstance(order.ids, Mapped):
                for stretch in stretches:
                    order.ids.expect(*stretch)
            for first, last in order.ids.take(np.array(stretches, np.int64).reshape(-1, 2) - [0, 1]).tolist():
                for array in mapped.values():
                    array.expect(first, last + 1)
            return position

        asked = read_to(start + order.window)
        for job in jobs:
            asked = read_to(max(int(job.share.positions[-1]) + order.window, asked))
            yield job


class RowAssembler(Assembler):
    """Makes batches one row at a time, for per-sample transforms and a subclass's own ``collate``."""

    def __init__(self, recipe: Recipe, rows: Rows) -> None:
        super().__init__(recipe)
        self._rows = rows

    def fetch(self, index: int, job: Job) -> dict[str, torch.Tensor]:
        fields = vars(self._rows.batch(np.array([index])))
        return {name: values[0] for name, values in fields.items() if values is not None and name != "ids"}

    def gather(self, samples: Iterator[Any], job: Job, ids: list[int], arena: Arena) -> Any:
        batch = super().gather(samples, job, ids, arena)
        return batch.replace(ids=torch.tensor(ids)) if isinstance(batch, Batch) else batch


def collated(samples: list[dict[str, Any]]) -> TabularBatch:
    """Stack rows into a batch. Keys that a transform has added become attributes."""
    fields = default_collate(samples)
    return TabularBatch(torch.empty(0), fields["numeric"], fields["categorical"]).replace(**fields)
