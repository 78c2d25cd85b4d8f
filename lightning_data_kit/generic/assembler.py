"""The work of a worker on the user's own samples, with as little as possible around their code."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.assembler import Assembler, Job, Loaded, Recipe, told
from lightning_data_kit.engine.batch import Packed
from lightning_data_kit.engine.buffers import BufferPool
from lightning_data_kit.engine.randomness import generator
from lightning_data_kit.engine.sources import describe
from lightning_data_kit.engine.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.copying import Guard, copied
from lightning_data_kit.generic.draws import Draws
from lightning_data_kit.order.hashing import derive, keyed
from lightning_data_kit.order.plan import Share


@dataclasses.dataclass
class Steps(Packed):
    """Batches that need no finishing."""

    batches: list[Any]

    def unpack(self, device: torch.device, buffers: BufferPool) -> Sequence[Any]:
        return self.batches


class SampleAssembler(Assembler):
    """Makes batches of any samples. It seeds the generators itself, and only those that are in use.

    Args:
        reads: The datasets that read the samples, or ``None`` if the samples come with the job.
    """

    runs_user_code = False

    def __init__(self, recipe: Recipe, own_collate: bool, reads: list[Any] | None) -> None:
        super().__init__(recipe)
        plain = [step for step in recipe.steps if not getattr(step, "takes_rng", True)]
        self.own_collate, self.draws = own_collate, Draws([*(reads or ()), *plain], thrifty=reads is not None)
        self._takes_rng = len(plain) < len(recipe.steps)
        self._guard = Guard()
        self._loader_process = os.getpid()

    def load(self, job: Job, arena: Arena) -> Loaded:
        with self.draws.borrowed():
            steps = self.together(job)
            if steps is None or self.recipe.steps:
                steps = [self._finished(step, ahead) for step, ahead in zip_longest(_each_step(job), steps or ())]
            sizes = list(map(len, steps))
            if self.own_collate:
                return Loaded(Steps(list(map(self._collated, _each_step(job), steps))), sizes, job.skipped)
        return Loaded(Steps(list(map(self.stacker(arena), steps))), sizes, job.skipped)  # copying may use all threads

    def stacker(self, arena: Arena) -> Stacker:
        """Return the default collation for this process."""
        return Stacker(None if os.getpid() == self._loader_process else arena)

    def together(self, job: Job) -> list[list[Any]] | None:
        """Return the samples of each step, if there is a quick way to read them that draws nothing."""
        raise NotImplementedError

    def _finished(self, job: Job, ahead: list[Any] | None) -> list[Any]:
        """Return one step's samples, transformed."""
        while True:
            with self.draws.watching() as missed:
                samples = self._transformed(job, ahead)
            if not samples:
                raise DataError(f"No sample of this batch could be read. {next(iter(job.skipped.values()))}")
            if not missed:
                return samples
            ahead = None  # a transform may have changed them

    def _transformed(self, job: Job, ahead: list[Any] | None) -> list[Any]:
        """Do the work of `Assembler._samples` in one tight loop, since a small sample takes only microseconds."""
        ids, positions, _ = job.share
        keys = keyed(job.key, positions) if self.recipe.training else keyed(0, ids)
        seed, steps, guard, samples = self.draws.seed, self.recipe.steps, self._guard, []
        rng: Any = None
        for place, (index, key) in enumerate(zip(ids.tolist(), keys.tolist(), strict=True)):
            seed(key)
            if ahead:
                read = ahead[place]
            elif found := self._fetch_or_substitute(index, key, job):
                index, read = found
            else:
                continue
            if self._takes_rng:
                rng = generator(key)
            given = copied(read) if (is_copy := guard.copies and steps) else read
            sample = given.copy() if type(given) is dict else given
            try:
                for step in steps:
                    sample = step.apply(sample, rng)
            except Exception as error:
                raise DataError(f"Could not transform {describe(self.source, index)}: {told(error)}") from error
            if is_copy:
                guard.compare(read, given)
            samples.append(sample)
        return samples

    def _collated(self, job: Job, samples: list[Any]) -> Any:
        self.draws.seed_all(derive(job.key if self.recipe.training else 0, "collate", int(job.share.positions[0])))
        return self.recipe.collate(samples)


def _each_step(job: Job) -> Iterator[Job]:
    ids, positions, offsets = job.share
    for start, stop in pairwise(offsets.tolist()):
        share = Share(ids[start:stop], positions[start:stop], np.array([0, stop - start]))
        yield Job(share, job.epoch, job.key, job.extra, job.skipped)
