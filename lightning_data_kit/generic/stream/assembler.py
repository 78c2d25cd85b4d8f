"""Make batches of a stream's samples, which come with the job."""

import pickle
from typing import Any

from lightning_data_kit.engine.loading.assembler import Job, Loaded, Recipe
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.generic.assembler import SampleAssembler, split_into_steps
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.stream.levelling import Shard, gathered, pickled

_MOST_STEPS_A_JOB = 16


class StreamAssembler(SampleAssembler):
    """Makes batches of the samples that its job carries, pickled if they have crossed to a worker.

    Args:
        are_copies: Whether the samples were copied as they were read, so that transforms may change them in place.
    """

    def __init__(self, recipe: Recipe, shard: Shard, are_copies: bool) -> None:
        super().__init__(recipe, datasets=None)
        self.wants_workers = bool(recipe.transforms) or recipe.own_collate
        self.needs_copies = self.needs_copies and not are_copies
        self._shard = shard

    def worker_count(self, wanted: int) -> int:
        # Ranks of a sharded stream that read ahead by different amounts would wait for each other for ever.
        count = min(gathered(wanted, self._shard))
        only_stacks_here = not (count or self.wants_workers) and self.recipe.world_size == 1
        self.steps_per_job = _MOST_STEPS_A_JOB if only_stacks_here else 1
        return count

    def for_worker(self, job: Job) -> Job:
        return Job(job.share, job.epoch, job.key, pickled(job.extra))

    def load(self, job: Job, arena: Arena) -> Loaded:
        if self.wants_workers:
            return super().load(job, arena)
        steps = split_into_steps(job, self.read_at_once(job))  # no code of the user's runs, so nothing is seeded
        return Loaded(self.stacked(steps, Stacker.samples, arena), list(map(len, steps)), {}, job.share.ids)

    def fetch(self, index: int, job: Job) -> Any:
        return next(job.extra)

    def read_at_once(self, job: Job) -> list[Any]:
        return list(pickle.loads(job.extra) if isinstance(job.extra, bytes) else job.extra)
