"""The work of a worker on a stream's samples, which come with the job."""

import pickle
from typing import Any

from lightning_data_kit.engine.loading.assembler import Job, Loaded, Recipe
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.generic.assembler import SampleAssembler
from lightning_data_kit.generic.collation import Stacker


class StreamAssembler(SampleAssembler):
    """Makes a batch of the samples that its job carries, pickled if they have crossed to a worker."""

    def __init__(self, recipe: Recipe, own_collate: bool) -> None:
        super().__init__(recipe, own_collate, datasets=None)
        self.wants_workers = bool(recipe.steps) or own_collate

    def load(self, job: Job, arena: Arena) -> Loaded:
        if self.wants_workers:
            return super().load(job, arena)
        samples = self.read_at_once(job)  # no code of the user's runs, so there is nothing to seed
        return Loaded(self.stacked([samples], Stacker.samples, arena), [len(samples)], {})

    def read_at_once(self, job: Job) -> list[Any]:
        return list(pickle.loads(job.extra) if isinstance(job.extra, bytes) else job.extra)
