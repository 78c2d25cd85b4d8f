"""The loader: runs a plan's jobs and finishes each batch for the model."""

import contextlib
import functools
import logging
import operator
from collections.abc import Generator, Iterable, Iterator
from typing import Any, cast

import torch

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.engine.loading.assembler import Assembler, Loaded
from lightning_data_kit.engine.loading.batch import Batch, Packed
from lightning_data_kit.engine.loading.batch_transforms import BatchTransforms
from lightning_data_kit.engine.loading.devices import one_ahead, pinned
from lightning_data_kit.engine.loading.placement import auto_workers, process_group_rank
from lightning_data_kit.engine.loading.workers import InProcess, Runners
from lightning_data_kit.engine.named_sets import run_named
from lightning_data_kit.engine.parts.layout import Layout, layout_of
from lightning_data_kit.engine.progress.callback import DataKitCallback
from lightning_data_kit.engine.progress.clocks import Pass
from lightning_data_kit.engine.progress.internals import calling_trainer, counted_batches, loop_setting_up
from lightning_data_kit.engine.progress.trainer_link import TrainerLink
from lightning_data_kit.engine.ranks.callback import UnevenRanks
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.shared_seed import agreeing_on, check_same_seed, own_seed
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.hashing import derive

MOST_SKIPPED = 0.05

_BATCH_SIZES = {"batch_size", "global_batch_size", "eval_batch_size", "max_tokens", "drop_last"}

_log = logging.getLogger("lightning_data_kit")


class Loader:
    """Yields one rank's model-ready batches of a split. ``len`` is the number of steps in a whole epoch.

    It is not a DataLoader, so Lightning never rebuilds it or shards it again. Inside a Trainer the epoch is the
    Trainer's. In a loop of your own each pass over the training data is the next epoch; see `set_epoch`. For a stream
    of unknown length, ``len`` raises TypeError.

    Attributes:
        module: The DataModule that made it.
        name: That of its set in ``val_sets`` or ``test_sets``, or of its member in a `CombinedDataModule`.
        skipped: What ``on_error="skip"`` has left out on this rank: the reason, by id.

    Example:
        >>> loader = DataModule(list(range(100)), val=None, batch_size=10, num_workers=0).loader("train")
        >>> for epoch in range(2):
        ...     for batch in loader:
        ...         pass
    """

    def __init__(self, run: Run, split: str, given: dict[str, Any], name: str | None = None) -> None:
        """Take the parts of the placement that are ``given``. The rest follow whoever runs the loader."""
        self.run, self.module, self.split, self.name = run, run.module, split, name
        self._given = {part: value for part, value in given.items() if value is not None}
        if "device" in self._given:
            self._given["device"] = torch.device(self._given["device"])
        self._counted_by: TrainerLink | None = None  # the link to a Trainer that has asked for this loader
        self._join_trainer()
        self._made_by_a_trainer = (link := self._link) is not None and link.is_trainers_own
        self.placement = run.placement(**self._given)
        self.epochs = self._fresh_epochs()
        self._changes_seen = run.all_changes()
        self.skipped: dict[int, str] = {}
        self._runners = Runners()
        run.loaders.add(self)
        self._follow()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        self._follow()
        if (length := self._next_epochs.length) is None:
            raise TypeError(f"The {self.split} stream's length is unknown.")
        return length

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch. Nothing is read before the first batch is asked for, as Lightning requires."""
        self._follow()
        return self._pass()

    @property
    def dataset(self) -> Any:
        """The split's ids. Lightning's batch size finder reads their number."""
        if not self.maker.kind.has_random_access:
            raise AttributeError("dataset")
        return self.maker.splits[self.split].ids

    @property
    def epoch(self) -> int:
        """The epoch of the next pass in a loop of your own, which is where a restored run goes on."""
        return self.run.clock.upcoming(self._next_epochs).epoch

    @functools.cached_property
    def maker(self) -> Run:
        """The run whose batches this loader yields, which for one with a `name` is not the DataModule's own."""
        return run_named(self.run, self.split, self.name)

    @functools.cached_property
    def assembler(self) -> Assembler:
        """What makes the batches. It is made late, as a checkpoint may bring its own classes until the first batch."""
        return self.maker.assembler(self.split, self.placement.rank, self.placement.world_size)

    def worker_count(self) -> int:
        """Return the number of workers that a pass uses."""
        if (wanted := self.maker.module.num_workers) == "auto":
            most = auto_workers(self.placement.local_processes) if self.assembler.wants_workers else 0
            wanted = min(most, operator.length_hint(self, most))
        return self.assembler.worker_count(int(wanted))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass in a loop of your own this epoch."""
        if self.split == "train":
            self.run.clock.set_epoch(self._next_epochs, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the DataModule's state. It is empty for a running Trainer's ``datamodule``, which saves its own."""
        link = self._link
        return {} if link and link.is_trainers_own else self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state of `state_dict`. A Trainer's checkpoint has been restored by the time it calls this."""
        if state and not self._is_counted:
            self.module.load_state_dict(state)

    def batches_from(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        """Yield each batch from a position to the end of its epoch, with its number of samples. No clock moves."""
        transforms, dtype = self.maker.batch_transforms(self.split), self.placement.dtype
        is_finished = not transforms and dtype is torch.float32
        return self._epoch(start) if is_finished else self._finished(start, transforms, dtype)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Build the batch of one step, in this process."""
        (loaded,) = InProcess(self.assembler).run([self.epochs.job_at(epoch, step, self.placement.rank)])
        (batch,) = self.unpacked(loaded)
        if transforms := self.maker.batch_transforms(self.split):
            return self.transformed(batch, transforms, self.epochs.after(Position(epoch), step))
        return batch

    def unpacked(self, loaded: Loaded) -> Iterable[Any]:
        """Return the batches of a job's result, pinned or on the device."""
        if loaded.skipped:
            self._report(loaded.skipped)
        payload, device = loaded.payload, self.placement.device
        batches = payload.unpack(device, self._runners.buffers) if isinstance(payload, Packed) else [payload]
        if layout := self._layout:
            batches = [layout.marked(batch) for batch in batches]
        return map(pinned, batches) if device.type == "cuda" else batches  # a `Batch` is on the device already

    def transformed(self, batch: Any, transforms: BatchTransforms, at: Position) -> Any:
        """Return a batch after the batch transforms, with the draws of its position."""
        key = derive(self.maker.epoch_key(at.epoch), "batch", at.offset, self.placement.rank)
        return transforms.apply(batch, self.placement.device, key)

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        self._runners.close()
        if assembler := vars(self).pop("assembler", None):
            assembler.close()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "assembler"}
        return {**kept, "_runners": Runners(), "_counted_by": None}

    @functools.cached_property
    def _layout(self) -> Layout | None:
        run = self.maker
        if not run.kind.takes_parts:
            return None
        return layout_of(run.source(self.split if run.splits.is_separate(self.split) else "train"))

    @property
    def _link(self) -> TrainerLink | None:
        return cast(TrainerLink | None, self.run.running)

    @property
    def _changes(self) -> set[str]:
        """The arguments that have been set since the epochs were made, and ``"checkpoint"`` after a restore."""
        return set(self.run.all_changes() - self._changes_seen)

    @property
    def _is_counted(self) -> bool:
        return self._counted_by is not None and self._counted_by is self._link

    @property
    def _next_epochs(self) -> Epochs:
        """Those of the next pass. One that is under way keeps its own."""
        is_stale = self._changes and not self._is_counted
        return self._fresh_epochs() if is_stale else self.epochs

    def _fresh_epochs(self) -> Epochs:
        """Return the epochs under the arguments as they are now."""
        return run_named(self.run, self.split, self.name).epochs(self.split, self.placement.world_size)

    def _join_trainer(self) -> Any:
        """Link the DataModule to a Trainer that is setting up its loaders, and return the loop that does so."""
        if loop := loop_setting_up():
            is_sharded = self._given.get("world_size") != 1
            self._counted_by = DataKitCallback.join(self.run, loop.trainer, is_sharded)
        return loop

    def _follow(self) -> None:
        """Take up the Trainer or the process group that has started since this loader was made."""
        loop = self._join_trainer()
        now = self.placement if self._made_by_a_trainer else self.run.placement(**self._given)
        if now != self.placement or (loop and self._changes):
            self.placement = now
            self._renew(self._fresh_epochs())
        if loop and self._counted_by and self.split == "train" and loop is loop.trainer.fit_loop:
            self._counted_by.epochs = self.epochs

    def _follow_arguments(self) -> None:
        """Take up the arguments that have been set since the last pass."""
        if not (changes := self._changes):
            return
        epochs = self._fresh_epochs()
        if self._counted_by and self._is_counted and "checkpoint" not in changes:
            trainer = self._counted_by.trainer
            before, now = (counted_batches(trainer, each.length) for each in (self.epochs, epochs))
            if before != now and trainer.reload_dataloaders_every_n_epochs and changes <= _BATCH_SIZES:
                return
            if before != now:
                raise DataError(
                    f"{', '.join(sorted(changes))} changed the {self.split} split from {before} to {now} batches, but "
                    "the Trainer has counted them already. Set it in on_train_epoch_end, and pass "
                    "reload_dataloaders_every_n_epochs=1 to the Trainer."
                )
        self._renew(epochs)

    def _renew(self, epochs: Epochs) -> None:
        self.close()
        vars(self).pop("maker", None)
        vars(self).pop("_layout", None)
        if (link := self._link) and self.split == "train" and self._is_counted and link.epochs:
            link.epochs = epochs
        self.epochs, self._changes_seen = epochs, self.run.all_changes()

    def _pass(self) -> Generator[Any, None, None]:
        self._follow()
        self._follow_arguments()
        link = self._link
        is_shared = link is None and self.split == "train" and self.placement.world_size > 1
        has_own_seed = self.module.seed is not None or self.run.given_seed is not None
        with agreeing_on(own_seed() if is_shared and not has_own_seed else None) as is_kept:
            if (current := self._begin(link)) is None:
                return
            with contextlib.closing(self.batches_from(current.start)) as batches:
                sized = _one_behind(batches, link) if link and self.epochs.length is None else batches
                for batch, size in sized:
                    current.taken += 1
                    if link:
                        link.work.batch_size = size
                    elif is_shared and current.taken == 2:  # no peek
                        is_kept.append(True)
                        self._check_seed(current.start.epoch)
                    yield batch

    def _check_seed(self, epoch: int) -> None:
        if self.module.shuffle and self.placement.world_size == process_group_rank()[1]:
            data = f"{type(self.module).__qualname__}/{self.epochs.batching.size}/{operator.length_hint(self)}"
            check_same_seed(f"{data}/{epoch}", self.run.seed)

    def _begin(self, link: TrainerLink | None) -> Pass | None:
        if link:
            UnevenRanks.join(link.trainer, self)
            start = link.start_of_pass(self)
            return Pass(self.epochs, start) if start else None
        if self.split != "train":
            return Pass(self.epochs, Position())
        if (trainer := calling_trainer()) and trainer.training:
            self.set_epoch(trainer.current_epoch)
        return self.run.clock.begin(self.epochs)

    def _finished(
        self, start: Position, transforms: BatchTransforms | None, dtype: torch.dtype
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield what `_epoch` does, after the batch transforms and in the Trainer's precision."""
        with contextlib.closing(self._epoch(start)) as batches:
            for step, (batch, size) in enumerate(batches):
                if transforms:
                    batch = self.transformed(batch, transforms, self.epochs.after(start, step))
                yield batch.cast(dtype) if dtype is not torch.float32 and isinstance(batch, Batch) else batch, size

    def _epoch(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        """Yield each untransformed batch from a position on, with its number of samples."""
        steps = -1 if self.epochs.length is None else self.epochs.steps_left(start) or -1
        jobs = self.epochs.jobs(start, self.placement.rank, self.assembler)
        last: Iterable[tuple[Any, int]] = ()
        # Closed, or idle workers would keep a stream open after a loop is left early.
        with contextlib.closing(jobs), self._runners.borrowed(self.assembler, self.worker_count) as runner:
            results = ((self.unpacked(loaded), loaded.sizes) for loaded in runner.run(jobs))
            device = self.placement.device
            for unpacked, sizes in one_ahead(results, device) if device.type == "cuda" else results:
                batches = zip(unpacked, sizes, strict=True)
                steps -= len(sizes)
                if not steps:  # Lightning never asks for the batch after the last, so finish before it
                    last = batches
                    break
                yield from batches
        yield from last

    def _report(self, skipped: dict[int, str]) -> None:
        for index in skipped.keys() - self.skipped.keys():
            _log.warning("Skipped. %s", skipped[index])
        self.skipped.update(skipped)
        if len(self.skipped) > max(MOST_SKIPPED * len(self.dataset), 1):
            raise DataError(
                f"More than {MOST_SKIPPED:.0%} of the {self.split} split cannot be read, which is past what "
                f"on_error='skip' allows:{first_few(self.skipped.values(), len(self.skipped))}"
            )


def _one_behind(batches: Iterable[tuple[Any, int]], link: TrainerLink) -> Iterator[tuple[Any, int | None]]:
    """Pair each batch with the size of the one before it: Lightning runs one behind a loader that has no length."""
    earlier = None
    for batch, size in batches:
        yield batch, earlier
        earlier = size
    link.work.batch_size = earlier
