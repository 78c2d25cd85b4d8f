"""The work of a worker: read a job's samples, transform them, and gather them into a batch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.randomness import generator, own_random_state, seed_globals
from lightning_data_kit.engine.selection.sources import Split, describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Plan, Share
from lightning_data_kit.storage.files import redact

MOST_SKIPPED = 0.05
"""The share of a split that ``on_error="skip"`` may leave out."""

SKIP_ADVICE = "\nFix or remove it, or pass on_error='skip'."

_SUBSTITUTES = 10
_STEPS_LOOKED_UP = 32  # at once, which takes little longer than one


@dataclass
class Job:
    """What a worker is to load: all that it needs to know of the run."""

    share: Share
    epoch: int
    key: int  # from which every draw of the epoch follows
    extra: Any = None  # whatever `Assembler.jobs` adds for its own `load`
    skipped: dict[int, str] = field(default_factory=dict)


class Loaded(NamedTuple):
    """A job's result."""

    payload: Any  # one batch, or a `Packed`
    sizes: list[int]  # the number of samples in each step
    skipped: dict[int, str]  # why each unreadable sample was left out, by id
    ids: Any = None  # of all steps' samples, where the batches may not know them


class Recipe(NamedTuple):
    """What an assembler is to do with one split."""

    split: str
    subset: Split
    transforms: list[Transform]
    collate: Callable[[list[Any]], Any]
    skip_errors: bool
    rank: int = 0
    world_size: int = 1
    sampled: Order | None = None  # what the user's sampler draws, which may be less than the split
    own_collate: bool = False  # whether `collate` is the user's

    @property
    def training(self) -> bool:
        """Whether this is the training split."""
        return self.split == "train"

    def spare(self, key: int) -> int:
        """Return the id of a further sample that training may see, as a substitute or to mix in."""
        ids = self.subset.ids if self.sampled is None else self.sampled
        return int(ids.take(np.array([key % len(ids)]))[0])


class Assembler:
    """Makes batches one sample at a time. It holds no position and no random state, and must pickle.

    A kind of data overrides `fetch`, `process` and `gather` for a faster way with each sample, or `load` to handle
    whole steps at once.
    """

    steps_per_job = 1
    """More than one needs a `load` that returns a `Packed` with a batch for each step."""
    wants_workers = True
    """Whether ``num_workers="auto"`` should start any."""
    runs_user_code = True
    """Whether the global generators must be seeded for each sample."""
    can_run_early = False
    """Whether a job may run before its epoch begins: nothing that the user does between epochs changes its result."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.source = recipe.subset.source
        self.needs_copies = any(it.may_write for it in recipe.transforms)
        self._takes_rng = any(it.takes_rng for it in recipe.transforms)

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        """Yield a rank's jobs. This runs in the loader's process, a few jobs ahead of the training step."""
        steps = self.steps_per_job
        at_once = max(_STEPS_LOOKED_UP // steps, 1) * steps
        for first in range(0, len(plan), at_once):
            ids, positions, offsets = plan.share(first, min(first + at_once, len(plan)), rank)
            for step in range(0, len(offsets) - 1, steps):
                edges = offsets[step : step + steps + 1]
                start, stop = edges.item(0), edges.item(-1)
                yield Job(Share(ids[start:stop], positions[start:stop], edges - start), epoch, key)

    def load(self, job: Job, arena: Arena) -> Loaded:
        """Make one job's batch."""
        ids: list[int] = []
        with as_in_a_worker() if self.runs_user_code else contextlib.nullcontext():
            payload = self.gather(self.samples(job, ids), job, ids, arena)
        return Loaded(payload, [len(ids)], job.skipped, ids)

    def samples(self, job: Job, ids: list[int]) -> Iterator[Any]:
        """Yield a job's samples, each seeded, read and transformed, and add each one's id to ``ids``."""
        for planned, key in zip(job.share.ids.tolist(), self.keys(job), strict=True):
            if found := self._fetch_or_substitute(planned, key, job):
                index, sample = found
                try:
                    sample = self.process(sample, key)
                except Exception as error:
                    raise DataError(
                        f"Could not transform {describe(self.source, index)}: {error_message(error)}"
                    ) from error
                ids.append(index)
                yield sample
        if not ids:
            raise empty_batch_error(job)

    def keys(self, job: Job) -> list[int]:
        """Return each sample's seed: by its position in the epoch for training, and by its id for evaluation."""
        if self.recipe.training:
            return [derive(job.key, position) for position in job.share.positions.tolist()]
        return [derive("evaluation", index) for index in job.share.ids.tolist()]

    def seed(self, key: int) -> None:
        """Seed the generators that the user's code may draw from, before a sample is read."""
        if self.runs_user_code:
            seed_globals(key)

    def fetch(self, index: int, job: Job) -> Any:
        """Read and decode a sample. What fails here is what ``on_error="skip"`` skips."""
        return self.source[index]

    def process(self, sample: Any, key: int) -> Any:
        """Transform a sample with the draws that follow from its key."""
        if self.needs_copies:
            sample = copied(sample)
        rng: Any = generator(key) if self._takes_rng else None
        for transform in self.recipe.transforms:
            sample = transform.apply(sample, rng)
        return sample

    def gather(self, samples: Iterator[Any], job: Job, ids: list[int], arena: Arena) -> Any:
        """Make a batch, or a `Packed`, of the samples. Each one's id is added to ``ids`` as it is taken."""
        return self.recipe.collate(list(samples))

    def worker_count(self, wanted: int) -> int:
        """Return the number of workers to start, given the number that this rank would."""
        return wanted

    def for_worker(self, job: Job) -> Job:
        """Return a job as it is to be sent to another process."""
        return job

    def close(self) -> None:
        """Release what `jobs` holds in the loader's process."""

    def _fetch_or_substitute(self, index: int, key: int, job: Job) -> tuple[int, Any] | None:
        """Seed and read a sample. Under ``on_error="skip"`` training takes a substitute, and evaluation nothing."""
        self.seed(key)
        attempt = 0
        while attempt < _SUBSTITUTES:
            try:
                return index, self.fetch(index, job)
            except Exception as error:
                message = f"Could not read {describe(self.source, index)}: {error_message(error)}"
                if not self.recipe.skip_errors:
                    raise DataError(message + SKIP_ADVICE) from error
                job.skipped[index] = message
            if not self.recipe.training:
                return None
            index = self.recipe.spare(derive(key, "substitute", attempt))
            attempt += 1
            if self.runs_user_code:
                seed_globals(key)
        raise DataError(f"{_SUBSTITUTES} samples in a row could not be read. {message}")


def empty_batch_error(job: Job) -> DataError:
    """Return the error for a batch all of whose samples were skipped."""
    return DataError(f"No sample of this batch could be read. {next(iter(job.skipped.values()))}")


@contextlib.contextmanager
def as_in_a_worker() -> Iterator[None]:
    """Run user code as a worker would: with random state of its own, and one torch thread, so that sums round alike."""
    threads = torch.get_num_threads()
    with own_random_state():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def error_message(error: Exception) -> str:
    """Return an error's text, without credentials, for use in another message."""
    return redact(str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}")
