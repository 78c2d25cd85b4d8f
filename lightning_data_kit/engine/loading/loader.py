"""The loader: follows the Trainer and the arguments, and knows where each pass begins."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, cast

import torch

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.engine.frameworks.skipping import start_after
from lightning_data_kit.engine.frameworks.stand_in import DataLoaderStandIn
from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.loading.placement import process_group_rank
from lightning_data_kit.engine.loading.producer import Producer
from lightning_data_kit.engine.named_sets import run_named
from lightning_data_kit.engine.parts.marking import keep_marks
from lightning_data_kit.engine.progress.callback import DataKitCallback
from lightning_data_kit.engine.progress.clocks import Pass
from lightning_data_kit.engine.progress.internals import calling_trainer, counted_batches, loop_setting_up
from lightning_data_kit.engine.progress.trainer_link import TrainerLink
from lightning_data_kit.engine.ranks.callback import UnevenRanks
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.shared_seed import agreeing_on, check_same_seed, own_seed
from lightning_data_kit.errors import DataError


class Loader(DataLoaderStandIn):
    """Yields one rank's model-ready batches of a split. ``len`` is the number of steps in a whole epoch.

    It is not a DataLoader, so Lightning never rebuilds it or shards it again. Inside a Trainer the epoch is the
    Trainer's. In a loop of your own each pass over the training data is the next epoch; see `set_epoch`. For a stream
    of unknown length, ``len`` raises TypeError.

    Attributes:
        module: The DataModule that made it.
        name: The name of its set in ``val_sets`` or ``test_sets``, or of its member in a `CombinedDataModule`.
        producer: What makes its batches.
        relay: What the batches of a pass and their sizes go through, once Accelerate has prepared the loader.
        was_measured: Whether ``len`` has been called.

    Example:
        >>> loader = DataModule(list(range(100)), val=None, batch_size=10, num_workers=0).loader("train")
        >>> for epoch in range(2):
        ...     for batch in loader:
        ...         pass
    """

    producer_class = Producer
    relay: Callable[[Iterable[Any]], Iterator[Any]] | None = None
    was_measured = False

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
        self.producer = self._fresh_producer()
        self._changes_seen = run.all_changes()
        run.loaders.add(self)
        self._follow()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        self._follow()
        self.was_measured = True
        if (length := self._next_epochs.length) is None:
            raise TypeError(f"The {self.split} stream's length is unknown.")
        return length

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch. Nothing is read before the first batch is asked for, as Lightning requires."""
        self._follow()
        return self._pass()

    @property
    def epoch(self) -> int:
        """The epoch of the next pass in a loop of your own, which is where a restored run goes on."""
        return self.run.clock.upcoming(self._next_epochs).epoch

    @property
    def epochs(self) -> Epochs:
        """The epochs of the latest pass."""
        return self.producer.epochs

    @property
    def skipped(self) -> dict[int, str]:
        """The samples that ``on_error="skip"`` has skipped on this rank, as a dict from id to reason."""
        return self.producer.skipped

    @property
    def maker(self) -> Run:
        """The run whose batches this loader yields, which for one with a `name` is not the DataModule's own."""
        return self.producer.run

    @property
    def assembler(self) -> Assembler:
        """What makes the batches in the workers."""
        return self.producer.assembler

    def worker_count(self) -> int:
        """Return the number of workers that a pass uses."""
        return self.producer.worker_count()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, in a loop of your own."""
        if self.split == "train":
            self.run.clock.set_epoch(self._next_epochs, epoch)

    def place(self, **parts: Any) -> None:
        """Take a rank, world size or device from whoever runs the loader, unless it was given."""
        self._given = parts | self._given
        self._follow()

    def batches_after(self, steps: int) -> Generator[Any, None, None]:
        """Yield the next pass without the first steps of its epoch, which are not read."""
        return self._pass(steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the DataModule's state. It is empty for a running Trainer's ``datamodule``, which saves its own."""
        link = self._link
        return {} if link and link.is_trainers_own else self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a `state_dict`. A Trainer's checkpoint has been restored by the time it calls this."""
        if state and not self._is_counted:
            self.module.load_state_dict(state)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Build the batch of one step, in this process."""
        return self.producer.batch_at(epoch, step)

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        self.producer.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counted_by": None, "relay": None}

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
        return self._fresh_producer().epochs if is_stale else self.epochs

    def _fresh_producer(self) -> Producer:
        """Return one for the arguments as they are now."""
        return self.producer_class(run_named(self.run, self.split, self.name), self.split, self.placement)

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
            self._renew(self._fresh_producer())
        if loop and self._counted_by and self.split == "train" and loop is loop.trainer.fit_loop:
            self._counted_by.epochs = self.epochs

    def _follow_arguments(self) -> None:
        """Take up the arguments that have been set since the last pass."""
        if not (changes := self._changes):
            return
        producer = self._fresh_producer()
        if self._counted_by and self._is_counted and "checkpoint" not in changes:
            trainer = self._counted_by.trainer
            before, now = (counted_batches(trainer, each.length) for each in (self.epochs, producer.epochs))
            only_resizes = changes <= self.maker.kind.batch_size_arguments
            if before != now and trainer.reload_dataloaders_every_n_epochs and only_resizes:
                return
            if before != now:
                raise DataError(
                    f"{', '.join(sorted(changes))} changed the {self.split} split from {before} to {now} batches, but "
                    "the Trainer has counted them already. Set it in on_train_epoch_end, and pass "
                    "reload_dataloaders_every_n_epochs=1 to the Trainer."
                )
        self._renew(producer)

    def _renew(self, producer: Producer) -> None:
        self.close()
        if (link := self._link) and self.split == "train" and self._is_counted and link.epochs:
            link.epochs = producer.epochs
        producer.skipped = self.skipped
        self.producer, self._changes_seen = producer, self.run.all_changes()

    def _pass(self, skipped_steps: int | None = None) -> Generator[Any, None, None]:
        self._follow()
        self._follow_arguments()
        link = self._link
        is_shared = link is None and self.split == "train" and self.placement.world_size > 1
        has_own_seed = self.module.seed is not None or self.run.given_seed is not None
        with agreeing_on(own_seed() if is_shared and not has_own_seed else None) as is_kept:
            if (current := self._begin(link)) is None:
                return
            if skipped_steps is not None:
                epoch, saved = current.start.epoch, self.run.saved if self.split == "train" else None
                is_epoch_known = self.split != "train" or self.run.clock.was_set or epoch > 0
                current.start = start_after(self.epochs, current.start, skipped_steps, saved, is_epoch_known)
                if current.start.epoch != epoch or skipped_steps == self.epochs.length:
                    return

            def take(batch: Any, size: int | None) -> Any:
                current.taken += 1
                if link:
                    link.work.batch_size = size
                elif is_shared and current.taken == 2:  # no peek
                    is_kept.append(True)
                    self._check_seed(current.start.epoch)
                return batch

            with contextlib.closing(self.producer.batches_from(current.start)) as batches:
                sized = _one_behind(batches, link) if link and self.epochs.length is None else batches
                # A loop's variable would keep each batch until the next was made, and the last through validation.
                yield from itertools.starmap(take, self.relay(sized) if self.relay else sized)

    def _check_seed(self, epoch: int) -> None:
        if self.module.shuffle and self.placement.world_size == process_group_rank()[1]:
            data = f"{type(self.module).__qualname__}/{self.epochs.batching.size}/{operator.length_hint(self)}"
            check_same_seed(f"{data}/{epoch}", self.run.seed)

    def _begin(self, link: TrainerLink | None) -> Pass | None:
        if link:
            UnevenRanks.join(link.trainer, self)
            if self.producer.has_parts:
                keep_marks(link.trainer.precision_plugin)
            start = link.start_of_pass(self)
            return Pass(self.epochs, start) if start else None
        if self.split != "train":
            return Pass(self.epochs, Position())
        if (trainer := calling_trainer()) and trainer.training:
            self.set_epoch(trainer.current_epoch)
        return self.run.clock.begin(self.epochs)


def _one_behind(batches: Iterable[tuple[Any, int]], link: TrainerLink) -> Iterator[tuple[Any, int | None]]:
    """Pair each batch with the size of the one before it: Lightning runs one behind a loader that has no length."""
    earlier = None
    for batch, size in batches:
        yield batch, earlier
        earlier = size
    link.work.batch_size = earlier
