"""Follows a fit, to tell at any moment what is done and what is still to come.

After a batch Lightning steps the schedulers, calls ``on_train_batch_end``, validates, calls ``on_validation_end`` and
steps the plateau schedulers. After an epoch's last one it also calls ``on_train_epoch_end`` and steps those of the
epoch. A checkpoint can be saved anywhere in between, and Lightning does not record where.
"""

import dataclasses
import math
import traceback
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import lightning.pytorch as pl

from lightning_data_kit.engine.progress import hooks
from lightning_data_kit.engine.progress.epoch_sums import EpochSums, RunningSums
from lightning_data_kit.engine.progress.hooks import BATCH_END, EPOCH_END, VALIDATION_END
from lightning_data_kit.engine.progress.internals import FitPosition, call_stack, epoch_number, internals
from lightning_data_kit.engine.progress.monitors import save_monitors
from lightning_data_kit.engine.progress.optimizers import ManualGradients, save_schedules
from lightning_data_kit.engine.progress.packages import Callback
from lightning_data_kit.engine.progress.state import State

EPOCH_START, BATCH_START = "on_train_epoch_start", "on_train_batch_start"


@dataclass
class FitSnapshot:
    """The state of a fit beyond the data position and what Lightning saves. A checkpoint holds it as a dict."""

    place: FitPosition  # after the last batch whose gradients are not lost
    length: float | None = None  # batches in an epoch
    hook: str | None = None  # where the rest begins: BATCH_START for the schedulers, and None with the next batch
    to_call: list[str] | None = None  # the listeners that this hook had not been called on; None for all
    batch_done: bool = True  # the batch has had its validation and its plateau step
    validated: int = 0  # the batch of this epoch after which validation last ran
    logger_step: int | None = None
    monitors: State | None = None
    sums: list[State] = field(default_factory=list)
    gradients: State | None = field(default_factory=dict)  # None if some are lost
    schedules: State | None = None  # as they were before the hooks of an epoch that was ended early

    def as_dict(self) -> State:
        """Return it in a form that loads with ``weights_only=True``."""
        return {**vars(self), "place": list(self.place)}

    @classmethod
    def from_dict(cls, saved: State) -> "FitSnapshot":
        """Undo `as_dict`."""
        return cls(**{**saved, "place": FitPosition(*saved["place"])})


class FitProgress(Callback):
    """The Trainer's first callback, so it knows of each hook before any other can save a checkpoint in it.

    Attributes:
        fixed: What a checkpoint saved now must hold, while the loop is not running: before a resume, or after a stop.
        validated: The batch of this epoch after which validation last ran.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.reset()

    def reset(self) -> None:
        """Get ready for a new fit."""
        self.fixed: FitSnapshot | None = None
        self.sums, self.gradients = EpochSums(self.trainer), ManualGradients(self.trainer)
        self._epoch = 0
        self._hook: str | None = None  # the last one called
        self._first_batch = self.validated = self._global_step = self._logger_step = 0
        # The sums and the logger's step before this batch, and before all whose gradients are not applied yet.
        self._before_batch = RunningSums({}, []), 0
        self._before_window = self._before_batch
        self._expected: FitPosition | None = None

    def enter(self, snapshot: FitSnapshot) -> None:
        """Take up a saved fit, whose counters have just been set."""
        self.fixed, self._hook, self.validated = None, snapshot.hook, snapshot.validated
        self._epoch, self._first_batch = snapshot.place[:2]
        self._logger_step = self._loop._batches_that_stepped - snapshot.batch_done

    def expect(self, place: FitPosition) -> None:
        """Make it an error if the next batch is not at this place."""
        self._expected = place

    def place(self) -> FitPosition:
        """Return the place after the last batch whose gradients a checkpoint would not lose."""
        return self.fixed.place if self.fixed else self._places()[0]

    def snapshot(self, error: BaseException | None = None) -> FitSnapshot:
        """Return the state of the fit. Unless ``error`` has ended it, all ranks must call this together."""
        if self.fixed:
            return self.fixed
        trainer, hook = self.trainer, self._hook
        place, reached, gradients = self._places()
        frames: Any = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else call_stack()
        listener, to_call = self._rest_of_hook(frames, failed=error is not None)
        has_epoch_metrics = hook == EPOCH_END and not error
        with internals():
            if trainer.training and (has_epoch_metrics or trainer._logger_connector._first_loop_iter is not None):
                trainer.callback_metrics  # noqa: B018  (brings them up to date)
            logger_step, epochs = self._loop._batches_that_stepped, trainer.fit_loop.epoch_progress.current
            moved_on = logger_step > self._logger_step
            went_back = place.batch < reached or (hook == BATCH_START and not self._has_stepped)
            if went_back:
                sums, logger_step = self._before_window if place.batch < reached else self._before_batch
            else:
                sums = self.sums.now()
            snapshot = FitSnapshot(
                place,
                trainer.num_training_batches,
                hook,
                to_call,
                batch_done=went_back or moved_on or hook not in (BATCH_START, BATCH_END, VALIDATION_END),
                validated=self.validated,
                logger_step=logger_step,
                monitors=save_monitors(trainer, None if error else listener),
                sums=[] if has_epoch_metrics else self.sums.save(sums, together=not error),
                gradients=gradients,
            )
            if hook == EPOCH_END:
                unfinished = place.is_last and epochs.completed <= self._epoch
            else:
                unfinished = place.is_last or not snapshot.batch_done or (hook == VALIDATION_END and bool(to_call))
        return snapshot if unfinished else dataclasses.replace(snapshot, hook=None)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        epoch = epoch_number(trainer)
        self.validated *= epoch == self._epoch
        self.fixed, self._hook, self._epoch, self._first_batch = None, EPOCH_START, epoch, 0
        self.gradients.first_batch = None

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        loop = self._loop
        self.fixed, self._hook = None, BATCH_START
        self._epoch, done = epoch_number(trainer), loop.batch_progress.current.processed
        self._global_step, self._logger_step = trainer.global_step, loop._batches_that_stepped
        if self._expected:
            expected, self._expected = self._expected, None
            with internals():
                if (trainer.current_epoch, done) != expected[:2]:
                    raise KeyError(f"resumed at epoch {trainer.current_epoch}, batch {done}")
        if self._is_manual:
            self.gradients.before_batch(done)
            opens_window = self.gradients.first_batch == done
        else:
            opens_window = done % trainer.accumulate_grad_batches == 0 or done == self._first_batch
        self._before_batch = self.sums.now(), self._logger_step
        if opens_window:
            self._before_window = self._before_batch

    def on_before_backward(self, *_: Any) -> None:
        if self._is_manual:
            self.gradients.before_backward()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._hook = BATCH_END
        self.sums.add_restored()
        if self.validated and self._loop.batch_progress.current.processed <= self.validated:
            self._loop._skip_next_val = True  # this batch is being run again, and its validation has been counted

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._hook == BATCH_END:
            self._hook, self.validated = VALIDATION_END, self._loop.batch_progress.current.processed

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stops and not self._loop._num_ready_batches_reached():
            self.fixed = self.snapshot()  # Lightning ends the epoch early, which an unbroken run does not do
            self.fixed.schedules = save_schedules(trainer)
        self._hook = EPOCH_END
        self.sums.end_epoch()

    @property
    def _loop(self) -> Any:
        return self.trainer.fit_loop.epoch_loop

    @property
    def _is_manual(self) -> bool:
        return not self.trainer.lightning_module.automatic_optimization

    @property
    def _has_stepped(self) -> bool:
        """Whether the batch that has begun must not be run again."""
        progress = self._loop.batch_progress.current
        return bool(self.trainer.global_step > self._global_step or progress.ready == progress.processed)

    def _places(self) -> tuple[FitPosition, int, State | None]:
        """Return the place to resume at, the number of this epoch's batches that have run, and gradients to save."""
        trainer = self.trainer
        with internals():
            progress = self._loop.batch_progress
            done, total = progress.current.processed, progress.total.processed
            if self._hook in (None, EPOCH_START):
                epoch = epoch_number(trainer)
                batch = self._first_batch if epoch == self._epoch else 0
                return FitPosition(epoch, batch, total), batch, self.gradients.save(mid_batch=False)[1]
            mid_batch = progress.current.ready > done and not self._has_stepped
            if progress.current.ready > done and not mid_batch:
                done, total = done + 1, total + 1
            length = trainer.num_training_batches
            ended_early = progress.is_last_batch and (progress.current.started < done or length == math.inf)
        is_last = self._hook == EPOCH_END or (not mid_batch and (done >= length or ended_early))
        if is_last:
            self.gradients.first_batch = None
        back, gradients = self.gradients.save(mid_batch)
        if not (is_last or self._is_manual):
            back = max(done - done % trainer.accumulate_grad_batches, min(self._first_batch, done))
        back = done if back is None else back
        return FitPosition(self._epoch, back, total - done + back, is_last), done, gradients

    def _rest_of_hook(self, frames: list[FrameType], failed: bool) -> tuple[Any, list[str]]:
        """Return who is running the last hook, if anyone, and who is yet to. One that failed in it is to run again."""
        listener = hooks.running_listener(self.trainer, self._hook or "", frames)
        return listener, hooks.names_from(self.trainer, self._hook or "", listener)[0 if failed else 1 :]
