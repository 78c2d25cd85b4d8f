"""Makes Lightning's fit loop go on from a saved place, be it a checkpoint's or that of the Trainer's last fit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

import lightning.pytorch as pl
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from lightning_data_kit.engine.epochs import Epochs, Position, batch_number
from lightning_data_kit.engine.progress.catch_up import CatchUp, has_work
from lightning_data_kit.engine.progress.fit_progress import FitProgress, FitSnapshot
from lightning_data_kit.engine.progress.hooks import BATCH_END
from lightning_data_kit.engine.progress.internals import (
    FitPosition,
    check_counters,
    epoch_length,
    internals,
    set_counters,
    training_loaders,
)
from lightning_data_kit.engine.progress.monitors import callbacks_of, restore_monitors
from lightning_data_kit.engine.progress.optimizers import restore_schedules
from lightning_data_kit.errors import ResumeError


class Resumable(Protocol):
    """A training loader's link to the Trainer, as a resume sees it."""

    epochs: Epochs | None

    @property
    def saved_epoch(self) -> int:
        """The epoch of the checkpoint's position."""

    @property
    def may_give_up_epoch(self) -> bool:
        """Whether the rest of an epoch that cannot be run exactly may be skipped."""

    def resume_at(self, place: FitPosition, position: Position) -> None:
        """Take note of the position that the fit's first batch has."""


Starts = Mapping[Resumable, Position]


class Resume:
    """Takes over the start of the fit loop, and hands it back at the place where the saved run goes on.

    Args:
        saved: The state of the saved run.
        find_starts: Returns where each training loader goes on, or nothing if they have no saved position.

    Attributes:
        start: The place of the first batch to train on, once `plan` has found it.
        has_run: Whether the loop has started.
    """

    def __init__(
        self, progress: FitProgress, saved: FitSnapshot, find_starts: Callable[[], Starts], from_checkpoint: bool
    ) -> None:
        self._from_checkpoint = from_checkpoint
        self._progress, self._trainer, self._saved, self._find_starts = progress, progress.trainer, saved, find_starts
        self._loop = cast(Any, self._trainer.fit_loop)
        self._is_planned = self._gives_up_epoch = self.has_run = False
        self.start: FitPosition | None = None
        check_counters(self._loop.state_dict())
        progress.fixed = saved
        # Lightning has no hook between restoring its counters and deciding from them whether to run at all.
        self._loop.resume = self
        self._loop.__class__ = _resuming(self._loop.__class__)

    @property
    def is_waiting(self) -> bool:
        """Whether the loop has yet to start. A Tuner's trial, which runs it without the callbacks, does not count."""
        return vars(self._loop).get("resume") is self and self._progress in callbacks_of(self._trainer, FitProgress)

    def cancel(self) -> None:
        """Give the loop back to Lightning."""
        vars(self._loop.epoch_loop).pop("on_run_start", None)
        if vars(self._loop).pop("resume", None):
            self._loop.__class__ = type(self._loop).__base__

    def plan(self) -> None:
        """Find where to start, as soon as Lightning has set up the loaders."""
        if self._is_planned or (length := epoch_length(self._trainer)) is None:
            return
        self._is_planned, saved, starts = True, self._saved, self._find_starts()
        if not starts:
            self._progress.fixed = None
            self.cancel()
            return
        epoch, batch, total, is_last = saved.place
        same_length = saved.length in (None, length)
        if saved.gradients is None:
            _give_up_or_refuse(starts, "gradients were being accumulated that it could not hold")
        if not is_last and (batch or any(position != Position(epoch) for position in starts.values())):
            found = self._batch_number(starts, same_length)
            self._gives_up_epoch = is_last = found >= length or saved.gradients is None
            batch = batch if is_last else int(found)
        if is_last and length != math.inf and (self._gives_up_epoch or not same_length):
            batch = int(length)
        if self._gives_up_epoch or batch != saved.place.batch or not same_length:
            saved = dataclasses.replace(saved, validated=batch * (saved.validated >= saved.place.batch))
        if self._gives_up_epoch:
            saved = dataclasses.replace(saved, hook=saved.hook or BATCH_END, to_call=saved.to_call or [])
            saved.batch_done = bool(saved.validated) and saved.batch_done
        self._saved = dataclasses.replace(saved, place=FitPosition(epoch, batch, total, is_last))
        self.start = FitPosition(epoch + 1, 0, total) if is_last else FitPosition(epoch, batch, total)
        for link, position in starts.items():
            link.resume_at(self.start, Position(epoch + 1) if is_last else position)

    def _batch_number(self, starts: Starts, same_length: bool) -> float:
        """Return the number that the next batch has now, which is infinite if the epoch is not to go on."""
        epoch, batch = self._saved.place[:2]
        if len(training_loaders(self._trainer)) == 1:
            link, position = next(iter(starts.items()))
            assert link.epochs is not None
            return math.inf if position.epoch > epoch else batch_number(link.epochs, position)
        if not same_length:
            _give_up_or_refuse(starts, "its combined training loaders had another number of batches")
        given_up = any(position.epoch > max(epoch, link.saved_epoch) for link, position in starts.items())
        return math.inf if given_up or not same_length else batch

    def before_setup(self) -> None:
        """Show ``train_dataloader`` the epoch that it is asked for."""
        epoch, _, total, is_last = self._saved.place
        if self._from_checkpoint:
            set_counters(self._trainer, FitPosition(epoch + 1, 0, total) if is_last else self._saved.place)

    def must_run(self) -> bool:
        """Put the loop at the start, and tell whether it has to run even if no batch is left."""
        self.plan()
        if self.start is None:
            return False
        set_counters(self._trainer, self.start)
        return has_work(self._trainer, self._saved)

    def run(self) -> None:
        """Make up what the saved run had left, and leave the loop as it would be between two batches."""
        trainer, loop, saved, progress = self._trainer, self._loop, self._saved, self._progress
        assert self.start is not None
        self.cancel()
        self.has_run = True
        with internals():
            set_counters(trainer, saved.place)
            loop.epoch_loop.restarting = False
            if saved.logger_step is not None:
                loop.epoch_loop._batches_that_stepped = saved.logger_step
            if saved.monitors:
                restore_monitors(trainer, saved.monitors)
        if saved.schedules:
            restore_schedules(trainer, saved.schedules)
        if saved.place.batch:  # Lightning does not start such an epoch again, and these two set themselves up then
            for callback in callbacks_of(trainer, GradientAccumulationScheduler, StochasticWeightAveraging):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        progress.enter(saved)
        progress.sums.restore(saved.sums)
        progress.gradients.restore(saved.gradients or {})
        if saved.hook is not None:
            CatchUp(progress, saved).run(self._gives_up_epoch)
        with internals():
            set_counters(trainer, self.start)
            progress.enter(FitSnapshot(self.start, validated=0 if saved.place.is_last else progress.validated))
            progress.expect(self.start)
            if every := loop.trainer.reload_dataloaders_every_n_epochs:  # reload when the saved run would have
                loop._last_train_dl_reload_epoch = saved.place.epoch - saved.place.epoch % every
            # Restarting keeps the counters and the open loaders, but later makes Lightning skip a plateau step.
            loop._restarting = loop.epoch_loop.restarting = True
            loop.update_restart_stage()
            loop._restarting = False
            loop.epoch_loop.on_run_start = functools.partial(_start_epoch, loop.epoch_loop)


def _give_up_or_refuse(starts: Starts, cause: str) -> None:
    if not all(link.may_give_up_epoch for link in starts):
        raise ResumeError(
            f"The run cannot go on exactly, because when the checkpoint was saved {cause}.\nResume from another "
            "checkpoint, or pass on_resume_conflict='next_epoch' to go on with the next epoch."
        )


def _start_epoch(loop: Any, fetcher: Any) -> None:
    del loop.on_run_start
    loop.on_run_start(fetcher)
    loop.restarting = False


@functools.cache
def _resuming(base: type[pl.loops._FitLoop]) -> type:
    class ResumingFitLoop(base):  # type: ignore[misc, valid-type]
        resume: Resume

        def run(self) -> None:
            if self.resume.is_waiting:
                self.resume.before_setup()
            base.run(self)

        @property
        def skip(self) -> bool:
            return not (self.resume.is_waiting and self.resume.must_run()) and base.skip.fget(self)  # type: ignore[attr-defined]

        def on_run_start(self) -> None:
            resume = self.resume
            base.on_run_start(self)
            if resume.is_waiting:
                resume.run()

    return ResumingFitLoop
