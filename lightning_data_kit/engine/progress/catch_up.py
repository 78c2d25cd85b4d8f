"""Runs what was still to come after a checkpoint's last batch: validation, hooks and scheduler steps."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_data_kit.engine.progress import hooks
from lightning_data_kit.engine.progress.fit_progress import BATCH_START, FitProgress, FitSnapshot
from lightning_data_kit.engine.progress.hooks import BATCH_END, EPOCH_END, VALIDATION_END
from lightning_data_kit.engine.progress.monitors import has_plateau_scheduler
from lightning_data_kit.engine.progress.packages import twin_for, twins
from lightning_data_kit.messages import warn

# What code raises when the outputs that it collects during an epoch are missing.
_FROM_NO_OUTPUTS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def has_work(trainer: pl.Trainer, saved: FitSnapshot) -> bool:
    """Tell whether anything is to be made up."""
    if saved.hook == EPOCH_END and saved.to_call == []:
        return has_plateau_scheduler(trainer)
    return saved.hook is not None


class CatchUp:
    """Goes on from a snapshot as Lightning would have. The counters must be at its place."""

    def __init__(self, progress: FitProgress, saved: FitSnapshot) -> None:
        self._progress, self._saved, self._trainer = progress, saved, progress.trainer
        self._has_failed = False

    def run(self, epoch_given_up: bool) -> None:
        """Finish the batch, and its epoch if it was the last. That includes one whose other batches are not to run."""
        trainer, saved, loop = self._trainer, self._saved, self._trainer.fit_loop.epoch_loop
        if saved.hook == BATCH_START and not saved.batch_done:
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if epoch_given_up or (saved.hook == BATCH_START and saved.place.is_last):
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if saved.hook == VALIDATION_END:
            trainer.validating = True
            self._call(VALIDATION_END)
            trainer.training = True
        if not saved.batch_done:
            self._end_batch()
        if saved.place.is_last:
            self._end_epoch()

    def _end_batch(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if self._saved.hook != VALIDATION_END:
            self._progress.on_train_batch_end()
            for listener in self._listeners(BATCH_END):
                # The batch and its outputs are gone, and this is the one callback known to need neither.
                if type(listener).on_train_batch_end is twin_for(trainer, ModelCheckpoint).on_train_batch_end:
                    hooks.call_hook(trainer, BATCH_END, listener, None, None, loop.batch_idx)
        loop._skip_next_val = self._saved.validated >= self._saved.place.batch
        loop.on_advance_end(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]

    def _end_epoch(self) -> None:
        """Follow the fit loop's ``on_advance_end``."""
        trainer, loop, logging = self._trainer, self._trainer.fit_loop, self._trainer._logger_connector
        logging.epoch_end_reached()
        loop.epoch_progress.increment_processed()
        self._progress.on_train_epoch_end(trainer, trainer.lightning_module)
        self._call(EPOCH_END)
        logging.on_epoch_end()
        try:
            loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        except twin_for(trainer, MisconfigurationException) as error:
            self._give_up("A step of the plateau scheduler", error)
        loop.epoch_loop._batches_that_stepped -= 1
        logging.update_train_epoch_metrics()
        loop.epoch_loop._batches_that_stepped += 1
        loop.epoch_progress.increment_completed()

    def _listeners(self, hook_name: str) -> list[Any]:
        saved, trainer = self._saved, self._trainer
        if hook_name == saved.hook and saved.to_call is not None:
            return hooks.named(trainer, hook_name, saved.to_call)
        return hooks.listeners(trainer, hook_name)

    def _call(self, hook_name: str) -> None:
        for listener in self._listeners(hook_name):
            if isinstance(listener, twins(ProgressBar, FitProgress)):
                continue
            try:
                hooks.call_hook(self._trainer, hook_name, listener)
            except _FROM_NO_OUTPUTS as error:
                if hooks.is_monitoring(listener) and not self._has_failed and self._saved.monitors:
                    raise
                self._give_up(f"{type(listener).__name__}.{hook_name}", error)

    def _give_up(self, what: str, error: Exception) -> None:
        self._has_failed = True
        warn(
            f"{what} had not run yet when the checkpoint was saved. It is skipped, because it fails without the "
            f"outputs of that epoch's batches: {error!r}. Save them in on_save_checkpoint so that it can run."
        )
