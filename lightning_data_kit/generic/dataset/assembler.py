"""Read a map-style dataset in whole batches where that gives the same samples."""

import contextlib
import functools
import time
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from lightning_data_kit.engine.loading.assembler import Job, Loaded, Recipe
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.generic.assembler import SampleAssembler
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.dataset.source import DatasetSource, unwrapped
from lightning_data_kit.order.plan import Plan

_SECONDS_A_JOB = 0.01
_MOST_STEPS_A_JOB = 32


class DatasetAssembler(SampleAssembler):
    """Reads a step's samples in one go, unless reading draws random numbers."""

    source: DatasetSource

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, recipe.subset.source.draws.owners)  # type: ignore[attr-defined]
        self._base, self._ids_in_base = unwrapped(self.source.dataset)
        self._has_getitems = _reads_batches(self._base)
        self._is_deterministic = not self.source.draws.has_own_generators
        self._is_tensors = type(self._base) is TensorDataset and not (recipe.transforms or recipe.own_collate)
        self.wants_workers = not self._is_tensors

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        """Yield jobs of several steps where they are quick. Ranks that wait for each other do better without bursts."""
        first = 0
        while first < len(plan):
            stop = min(first + (self.steps_per_job if first and plan.world_size == 1 else 1), len(plan))
            yield Job(plan.share(first, stop, rank), epoch, key)
            first = stop

    def worker_count(self, wanted: int) -> int:
        return 0 if wanted and self.source.uses_cuda else wanted

    def load(self, job: Job, arena: Arena) -> Loaded:
        started = time.perf_counter()
        loaded = self._rows(job, arena) if self._is_tensors else super().load(job, arena)
        fitting = int(_SECONDS_A_JOB * len(loaded.sizes) / (time.perf_counter() - started))
        self.steps_per_job = min(max(fitting, 1), _MOST_STEPS_A_JOB)  # on a worker's own copy this has no effect
        return loaded

    def fetch(self, index: int, job: Job) -> Any:
        return self.source.dataset[index] if job.extra is None else next(job.extra)

    def read_at_once(self, job: Job) -> list[Any] | None:
        # Otherwise each sample is transformed as it is read, so that only one is held at its full size.
        one_by_one = (self.draws.needs_seeding or self.recipe.transforms) and not self._has_getitems
        if one_by_one or not self._is_deterministic:
            return None
        base, steps = self._base, [ids.tolist() for ids in self._in_base(job)]
        self.draws.watch()
        with contextlib.suppress(Exception):  # reading one by one will name the sample, or skip it
            read = [base.__getitems__(ids) if self._has_getitems else [base[index] for index in ids] for ids in steps]
            fits = all(isinstance(got, list) and len(got) == len(ids) for got, ids in zip(read, steps, strict=True))
            self._is_deterministic = fits and not self.draws.drew_any()
            return list(chain.from_iterable(read)) if self._is_deterministic else None
        return None

    def _rows(self, job: Job, arena: Arena) -> Loaded:
        steps = [ids % len(self._base) for ids in self._in_base(job)]
        stack = functools.partial(Stacker.rows, tensors=self._base.tensors)
        return Loaded(self.stacked(steps, stack, arena), list(map(len, steps)), {}, job.share.ids)

    def _in_base(self, job: Job) -> list[np.ndarray]:
        ids = job.share.ids if self._ids_in_base is None else self._ids_in_base[job.share.ids]
        return [ids[start:stop] for start, stop in pairwise(job.share.offsets.tolist())]


def _reads_batches(dataset: Any) -> bool:
    """Tell whether there is a ``__getitems__`` that does not bypass a subclass's own ``__getitem__``."""
    defined = (vars(base).keys() & {"__getitem__", "__getitems__"} for base in type(dataset).__mro__)
    return "__getitems__" in next(filter(None, defined), ())
