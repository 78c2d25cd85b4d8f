"""Make batches of the user's own samples, with as little overhead as possible around their code."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded, Recipe, empty_batch_error
from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.draws import Draws
from lightning_data_kit.order.hashing import derive, keyed


@dataclasses.dataclass
class PackedSteps(Packed):
    """A job's batches, or with ``stack`` what they are to be made of."""

    items: list[Any]
    stack: Callable[[Stacker, Any], Any] | None = None

    def unpack(self, device: torch.device, buffers: BufferPool) -> Iterable[Any]:
        """Make each batch only when it is asked for, so that few are in memory at once."""
        return map(functools.partial(self.stack, Stacker(buffers)), self.items) if self.stack else self.items


class SampleAssembler(Assembler):
    """Makes the batches of one or more steps from samples of any form.

    Args:
        datasets: Those that read the samples, or ``None`` if the samples come with the job.
    """

    runs_user_code = False  # `draws` does the seeding

    def __init__(self, recipe: Recipe, datasets: list[Any] | None) -> None:
        super().__init__(recipe)
        functions = [transform for transform in recipe.transforms if not transform.takes_rng]
        self.draws = Draws([*(datasets or ()), *functions], can_reread=datasets is not None)
        self.seed = self.draws.seed  # type: ignore[method-assign]
        self._loader_process = os.getpid()

    def load(self, job: Job, arena: Arena) -> Loaded:
        with self.draws.isolated():
            samples, ids = self.read_at_once(job), job.share.ids
            if samples is None or self.recipe.transforms:
                samples, ids = self._seeded_samples(job, samples)
            steps = split_into_steps(job, samples)
            sizes = list(map(len, steps))
            if self.recipe.own_collate:
                return Loaded(PackedSteps(self._collated(job, steps)), sizes, job.skipped, ids)
        batches = self.stacked(steps, Stacker.samples, arena)  # copying may use all threads
        return Loaded(batches, sizes, job.skipped, ids)

    def keys(self, job: Job) -> list[int]:
        ids, positions, _ = job.share
        keys: list[int] = (keyed(job.key, positions) if self.recipe.training else keyed(0, ids)).tolist()
        return keys

    def read_at_once(self, job: Job) -> list[Any] | None:
        """Return the job's samples, if there is a quick way to read them that draws no random numbers."""
        raise NotImplementedError

    def stacked(self, steps: list[Any], stack: Callable[[Stacker, Any], Any], arena: Arena) -> PackedSteps:
        """Return a batch of each step: in a worker now, into its arena, and else when it is asked for."""
        if os.getpid() == self._loader_process:
            return PackedSteps(steps, stack)
        return PackedSteps([stack(Stacker(arena), step) for step in steps])

    def _seeded_samples(self, job: Job, read: list[Any] | None) -> tuple[list[Any], Any]:
        """Return the job's transformed samples and their ids, made again if they drew from an unseeded generator."""
        job.skipped.clear()
        self.draws.watch()
        ids: list[int] = []
        samples = list(self.samples(dataclasses.replace(job, extra=iter(read) if read else None), ids))
        return self._seeded_samples(job, None) if self.draws.missed_any() else (samples, ids)

    def _collated(self, job: Job, steps: list[list[Any]]) -> list[Any]:
        _, positions, offsets = job.share
        batches = []
        for samples, first in zip(steps, positions[offsets[:-1]].tolist(), strict=True):
            self.draws.seed_all(derive(job.key if self.recipe.training else 0, "collate", first))
            batches.append(self.recipe.collate(samples))
        return batches


def split_into_steps(job: Job, samples: list[Any]) -> list[list[Any]]:
    """Cut a job's samples, less those that evaluation skipped, into its steps."""
    ids, _, offsets = job.share
    if len(samples) < len(ids):
        offsets = np.searchsorted(np.flatnonzero(~np.isin(ids, list(job.skipped))), offsets)
    steps = [samples[start:stop] for start, stop in pairwise(offsets.tolist())]
    if not all(steps):
        raise empty_batch_error(job)
    return steps
