"""The work of a worker on the user's own samples, with as little as possible around their code."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded, Recipe, error_message
from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.randomness import generator
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.draws import Draws
from lightning_data_kit.order.hashing import derive, keyed

_SKIPPED = object()


@dataclasses.dataclass
class PackedSteps(Packed, Sequence[Any]):
    """A job's batches. With ``stack``, each is made only when it is asked for, so that few are in memory at once."""

    items: list[Any]
    stack: Callable[[Any], Any] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, step: Any) -> Any:
        return self.stack(self.items[step]) if self.stack else self.items[step]

    def unpack(self, device: torch.device, buffers: BufferPool) -> Sequence[Any]:
        return self


class SampleAssembler(Assembler):
    """Makes batches of any samples. It seeds the generators itself, and only those that are in use.

    Args:
        own_collate: Whether the recipe's ``collate`` is the user's.
        datasets: Those that read the samples, or ``None`` if the samples come with the job.
    """

    runs_user_code = False

    def __init__(self, recipe: Recipe, own_collate: bool, datasets: list[Any] | None) -> None:
        super().__init__(recipe)
        plain = [step for step in recipe.steps if not getattr(step, "takes_rng", True)]
        self.own_collate = own_collate
        self.draws = Draws([*(datasets or ()), *plain], thrifty=datasets is not None)
        self._takes_rng = len(plain) < len(recipe.steps)
        self._loader_process = os.getpid()

    def load(self, job: Job, arena: Arena) -> Loaded:
        with self.draws.borrowed():
            samples = self.read_at_once(job)
            if samples is None or self.recipe.steps:
                samples = self._finished(job, samples)
            steps = _each_step(job, samples)
            sizes = list(map(len, steps))
            if self.own_collate:
                keys = _collation_keys(job, self.recipe.training)
                return Loaded(PackedSteps(list(map(self._collated, steps, keys))), sizes, job.skipped)
        return Loaded(self.stacked(steps, Stacker.samples, arena), sizes, job.skipped)  # copying may use all threads

    def stacked(self, steps: list[Any], stack: Callable[[Stacker, Any], Any], arena: Arena) -> PackedSteps:
        """Return a batch of each step: in a worker now, into its arena, and else when it is asked for."""
        if os.getpid() == self._loader_process:
            return PackedSteps(steps, functools.partial(stack, Stacker()))
        return PackedSteps([stack(Stacker(arena), step) for step in steps])

    def read_at_once(self, job: Job) -> list[Any] | None:
        """Return the job's samples, if there is a quick way to read them that draws nothing."""
        raise NotImplementedError

    def _finished(self, job: Job, read: list[Any] | None) -> list[Any]:
        """Return the job's samples, transformed. They are made again if they drew from an unseeded generator."""
        self.draws.watch()
        samples = self._transformed(job, read)
        return self._finished(job, None) if self.draws.missed_any() else samples

    def _transformed(self, job: Job, read: list[Any] | None) -> list[Any]:
        """Read and transform in one tight loop, since a small sample takes only microseconds."""
        ids, positions, _ = job.share
        keys = keyed(job.key, positions) if self.recipe.training else keyed(0, ids)
        seed, steps, copies, samples = self.draws.seed, self.recipe.steps, self.needs_copies, []
        rng: Any = None
        for place, (index, key) in enumerate(zip(ids.tolist(), keys.tolist(), strict=True)):
            seed(key)
            if read:
                sample = read[place]
            elif found := self._fetch_or_substitute(index, key, job):
                index, sample = found
            else:
                samples.append(_SKIPPED)
                continue
            if self._takes_rng:
                rng = generator(key)
            try:
                if copies:
                    sample = copied(sample)
                for step in steps:
                    sample = step.apply(sample, rng)
            except Exception as error:
                raise DataError(
                    f"Could not transform {describe(self.source, index)}: {error_message(error)}"
                ) from error
            samples.append(sample)
        return samples

    def _collated(self, samples: list[Any], key: int) -> Any:
        self.draws.seed_all(key)
        return self.recipe.collate(samples)


def _each_step(job: Job, samples: list[Any]) -> list[list[Any]]:
    steps = [samples[start:stop] for start, stop in pairwise(job.share.offsets.tolist())]
    if job.skipped:
        steps = [[sample for sample in step if sample is not _SKIPPED] for step in steps]
    if not all(steps):
        raise DataError(f"No sample of a batch could be read. {next(iter(job.skipped.values()))}")
    return steps


def _collation_keys(job: Job, training: bool) -> list[int]:
    _, positions, offsets = job.share
    return [derive(job.key if training else 0, "collate", first) for first in positions[offsets[:-1]].tolist()]
