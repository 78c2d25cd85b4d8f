"""The loader: runs a plan's jobs and finishes each batch for the model."""

import contextlib
import functools
import logging
import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device

from lightning_data_kit.engine.assembler import Assembler, Job, Loaded
from lightning_data_kit.engine.batch import Batch, Packed
from lightning_data_kit.engine.buffers import BufferPool
from lightning_data_kit.engine.devices import one_ahead, pinned
from lightning_data_kit.engine.placement import Placement, auto_workers
from lightning_data_kit.engine.randomness import seeded_on
from lightning_data_kit.engine.schedule import Pass, Position
from lightning_data_kit.engine.trainer_link import calling_trainer
from lightning_data_kit.engine.transforms import flattened, returned
from lightning_data_kit.engine.workers import InProcess, Workers
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.hashing import derive

if TYPE_CHECKING:
    from lightning_data_kit.engine.datamodule import DataModule

MOST_SKIPPED = 0.05

_log = logging.getLogger("lightning_data_kit")


class Loader:
    """Yields one rank's model-ready batches of a split. ``len`` is the number of steps in a whole epoch.

    It is not a DataLoader, so Lightning never rebuilds it or shards it again. Inside a Trainer the epoch is the
    Trainer's. In a loop of your own each pass over the training data is the next epoch; see `set_epoch`.

    Attributes:
        skipped: What ``on_error="skip"`` has left out on this rank: the reason, by id.
    """

    def __init__(self, module: "DataModule", split: str, placement: Placement) -> None:
        self.split, self.placement = split, placement
        self.schedule = module._schedule(split, placement.world_size)
        self.skipped: dict[int, str] = {}
        self.given_placement: dict[str, Any] | None = None  # what the user fixed, for a loader made outside a Trainer
        self._module = module
        self._buffers = BufferPool()
        self._runners: list[InProcess | Workers] = []
        self._idle: list[InProcess | Workers] = []

    def __len__(self) -> int:
        self._follow_placement()
        return len(self.schedule)

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch. Nothing happens before the first batch is asked for, as Lightning requires."""
        self._follow_placement()
        training = self.split == "train"
        if training and self.given_placement is not None and (trainer := calling_trainer()) and trainer.training:
            self.set_epoch(trainer.current_epoch)
        current = self._module._clock.begin(self.schedule) if training else Pass(self.schedule, Position())
        link = self._module._running_link
        transforms = self._transforms_batches
        with contextlib.closing(self._epoch(current.start)) as batches:
            for batch, size in batches:
                if transforms:
                    batch = self._transformed(batch, self.schedule.after(current.start, current.taken))
                if self.placement.dtype is not torch.float32 and isinstance(batch, Batch):
                    batch = batch.cast(self.placement.dtype)
                current.taken += 1
                if link:
                    link.batch_size = size
                yield batch

    @property
    def dataset(self) -> Any:
        """The split's ids. Lightning's batch size finder reads their number."""
        return self._module._part(self.split).ids

    @property
    def epoch(self) -> int:
        """The epoch of the next pass in a loop of your own, which is where a restored run goes on."""
        return self._module._own_clock.upcoming(self.schedule).epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass in a loop of your own this epoch."""
        if self.split == "train":
            self._module._own_clock.set_epoch(self.schedule, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the DataModule's state. Inside a Trainer the DataModule saves it, so this is empty."""
        return {} if self._module._running_link else self._module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state of `state_dict`."""
        if state:
            self._module.load_state_dict(state)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Build the batch of one step, in this process."""
        batch = self._unpacked(next(InProcess(self._assembler).run([self._job_at(epoch, step)])))[0]
        if self._transforms_batches:
            return self._transformed(batch, self.schedule.after(Position(epoch), step))
        return batch

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        for runner in self._runners:
            runner.close()
        self._runners, self._idle, self._buffers = [], [], BufferPool()
        if assembler := vars(self).pop("_assembler", None):
            assembler.close()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_assembler"}
        return {**kept, "_runners": [], "_idle": [], "_buffers": BufferPool()}

    @functools.cached_property
    def _assembler(self) -> Assembler:
        """Made at the first batch, because a checkpoint may bring its own classes or encoders until then."""
        return self._module._assembler(self._module._recipe(self.split)._replace(rank=self.placement.rank))

    @property
    def _transforms_batches(self) -> bool:
        module = self._module
        return self.split == "train" and bool(flattened(module.batch_transforms) or module._overrides("augment_batch"))

    def _follow_placement(self) -> None:
        """Take up the ranks of a Trainer or a process group that has started since this loader was made."""
        if (
            self.given_placement is not None
            and (now := self._module._placement(self.given_placement)) != self.placement
        ):
            self.close()
            self.placement, self.schedule = now, self._module._schedule(self.split, now.world_size)

    def _job_at(self, epoch: int, step: int) -> Job:
        plan = self.schedule.plan(Position(epoch))
        if not 0 <= step < len(plan):
            raise IndexError(f"step={step} is outside the epoch, whose steps go from 0 to {len(plan) - 1}.")
        return Job(plan.share(step, step + 1, self.placement.rank), epoch, self._module._epoch_key(epoch))

    def _epoch(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        """Yield each untransformed batch from a position on, with its number of samples."""
        plan = self.schedule.plan(start)
        jobs = self._assembler.jobs(plan, self.placement.rank, start.epoch, self._module._epoch_key(start.epoch))
        return self._run(jobs, len(plan))

    def _run(self, jobs: Iterator[Job], steps: int) -> Generator[tuple[Any, int], None, None]:
        """Run jobs on idle workers, or on new ones while another pass is under way."""
        runner = self._idle.pop() if self._idle else self._new_runner()
        last: Iterable[tuple[Any, int]] = ()
        try:
            results = ((self._unpacked(loaded), loaded.sizes) for loaded in runner.run(jobs))
            device = self.placement.device
            for unpacked, sizes in one_ahead(results, device) if device.type == "cuda" else results:
                batches = zip(unpacked, sizes, strict=True)
                steps -= len(sizes)
                if not steps:  # Lightning never asks for the batch after the last, so finish before it
                    last = batches
                    break
                yield from batches
        except Exception:
            runner.close()
            raise
        finally:
            if runner in self._runners:
                self._idle.append(runner)
        yield from last

    def _worker_count(self) -> int:
        if self._module.num_workers != "auto":
            return self._module.num_workers
        most = auto_workers(self.placement.local_processes) if self._assembler.wants_workers else 0
        return min(most, operator.length_hint(self, most))

    def _new_runner(self) -> InProcess | Workers:
        assembler, count = self._assembler, self._worker_count()
        self._runners.append(Workers(assembler, count, self._buffers) if count else InProcess(assembler))
        return self._runners[-1]

    def _unpacked(self, loaded: Loaded) -> Sequence[Any]:
        if loaded.skipped:
            self._report(loaded.skipped)
        payload, device = loaded.payload, self.placement.device
        batches = payload.unpack(device, self._buffers) if isinstance(payload, Packed) else [payload]
        return pinned(batches) if device.type == "cuda" else batches  # a `Batch` is on the device already

    def _transformed(self, batch: Any, at: Position) -> Any:
        """Apply the batch transforms, and then the subclass's hook, on the device."""
        device = self.placement.device
        batch = move_data_to_device(batch, device)
        key = derive(self._module._epoch_key(at.epoch), "batch", at.offset, self.placement.rank)
        with seeded_on(device, key) as generator:

            def augment_batch(batch: Any) -> Any:
                return self._module.augment_batch(batch, generator)

            for step in (*flattened(self._module.batch_transforms), augment_batch):
                batch = returned(batch.transformed(step) if isinstance(batch, Batch) else step(batch), step)
        return batch

    def _report(self, skipped: dict[int, str]) -> None:
        for index in skipped.keys() - self.skipped.keys():
            _log.warning("Skipped. %s", skipped[index])
        self.skipped.update(skipped)
        if len(self.skipped) > max(MOST_SKIPPED * len(self.dataset), 1):
            raise DataError(
                f"More than {MOST_SKIPPED:.0%} of the {self.split} split cannot be read, which is past what "
                f"on_error='skip' allows:{first_few(self.skipped.values(), len(self.skipped))}"
            )
