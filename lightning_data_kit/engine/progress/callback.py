"""The callback through which a Trainer saves, restores and closes the DataModules that it runs."""

import dataclasses
import functools
import weakref
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_data_kit.engine.arguments import without_secrets
from lightning_data_kit.engine.progress.fit_progress import FitProgress, FitSnapshot
from lightning_data_kit.engine.progress.internals import (
    counters_at,
    evaluation_loaders,
    internals,
    put_first,
    starting_checkpoint,
    training_loaders,
)
from lightning_data_kit.engine.progress.model_states import remember_states, states_of
from lightning_data_kit.engine.progress.monitors import callbacks_of
from lightning_data_kit.engine.progress.optimizers import optimizer_settings, stateful_parts
from lightning_data_kit.engine.progress.packages import Callback, twin_for
from lightning_data_kit.engine.progress.requeue import Requeue
from lightning_data_kit.engine.progress.resume import Resume, Starts
from lightning_data_kit.engine.progress.saved_run import KEY, SavedRun, StoppedFit
from lightning_data_kit.engine.progress.state import FORMAT, State, find_state
from lightning_data_kit.engine.progress.trained_with import check_against_training, explain_size_mismatch
from lightning_data_kit.engine.progress.trainer_link import TrainerLink, TrainerWork
from lightning_data_kit.engine.ranks.callback import UnevenRanks
from lightning_data_kit.engine.run import Run


class DataKitCallback(Callback):
    """Serves every DataModule that a Trainer runs. The first of them adds it, so users never do."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer, self.progress = trainer, FitProgress(trainer)
        self.work, self._requeue = TrainerWork(self.progress), Requeue(trainer)
        self._links: list[weakref.ref[TrainerLink]] = []  # a wrapper may make a new DataModule for each epoch
        self._saved: SavedRun | None = None
        self._stopped: StoppedFit | None = None
        self._optimizer_settings: str | None = None
        self._has_trained = False
        self._model_states: list[State] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_links": [], "work": dataclasses.replace(self.work, resume=None), "_stopped": None}

    @classmethod
    def of(cls, trainer: pl.Trainer) -> "DataKitCallback":
        """Return a Trainer's callback, put ahead of the user's."""
        own: DataKitCallback = next(iter(callbacks_of(trainer, cls)), None) or cls(trainer)
        put_first(trainer, [own.progress, own])
        return own

    @classmethod
    def attach(cls, run: Run, trainer: pl.Trainer) -> TrainerLink:
        """Link a DataModule to a Trainer that is about to run it."""
        if not callbacks_of(trainer, UnevenRanks):
            put_first(trainer, [UnevenRanks()])
        link = cls.of(trainer).link_to(run)
        validates = twin_for(trainer, is_overridden)("validation_step", trainer.lightning_module)
        if trainer.state.fn == TrainerFn.FITTING and not validates:
            link.turn_off_absent_validation()  # now, or Lightning warns of a loader that goes unused
        return link

    @classmethod
    def join(cls, run: Run, trainer: pl.Trainer, is_sharded: bool) -> TrainerLink:
        """Link a DataModule whose loader a Trainer is setting up, and restore it from that Trainer's checkpoint."""
        if isinstance(link := run.driver, TrainerLink) and link.trainer is trainer and link.is_current:
            # A callback that came during a Tuner's trial is dropped with the trial's own.
            is_served = link.work.progress in callbacks_of(trainer, FitProgress)
            if is_served or link.is_trainers_own:
                return link
        callback = cls.of(trainer)
        link = run.driver = callback.link_to(run)
        link.joined_in = callback.work.calls
        if trainer.state.fn == TrainerFn.FITTING and is_sharded:
            link.agree_across_ranks()
        if state := callback.saved_run().take_for(run):
            link.restore(state)
        return link

    @property
    def links(self) -> list[TrainerLink]:
        """The links of the DataModules that this Trainer has run, and no other has since."""
        return [link for each in self._links if (link := each()) and link.run.driver is link]

    def link_to(self, run: Run) -> TrainerLink:
        """Return the link to a run, and serve it from now on."""
        link = next((each for each in self.links if each.run is run), None) or TrainerLink(run, self.work)
        self._links = [weakref.ref(each) for each in dict.fromkeys([*self.links, link])]
        return link

    def saved_run(self) -> SavedRun:
        """Return what the running stage starts from, and get a fit ready to go on from there."""
        if self._saved is None:
            checkpoint = starting_checkpoint(self.trainer)
            self._saved = SavedRun(checkpoint)
            if checkpoint and self.trainer.state.fn == TrainerFn.FITTING:
                self._stopped = None
                self._resume_from(self._saved.snapshot(), self._starts_in_checkpoint)
        return self._saved

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.work.calls, self._saved = self.work.calls + 1, None
        self._model_states = states_of(pl_module)  # before DDP's broadcast, which looks like loading other weights
        if stage == TrainerFn.FITTING:
            self._set_up_fit()
        if self._own_link is None:
            return
        self._own_link.recall_training(pl_module)
        with internals():
            connector = trainer._checkpoint_connector
            # No hook is called for every checkpoint: weights-only ones skip the callbacks.
            restore = functools.partial(self._restore, type(connector).restore_datamodule)
            connector.restore_datamodule = restore  # type: ignore[method-assign]
        self._hide_secrets_in_saved_config()
        if stage == TrainerFn.FITTING:
            self._own_link.set_up_fit()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        settings, stopped = optimizer_settings(trainer), self._stopped
        self._optimizer_settings = settings
        if stopped and stopped.optimizer_settings != settings:  # the user has configured others, which start afresh
            stopped.optimizers, stopped.snapshot.schedules = [], None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        stopped, self._stopped, self._has_trained = self._stopped, None, True
        if self._optimizer_settings is None:  # this callback came with a loader, after the fit had started
            self._optimizer_settings = optimizer_settings(trainer)
        if stopped and self.work.resume and self.work.resume.start:
            for new, old in zip(stateful_parts(trainer), stopped.optimizers, strict=False):
                new.load_state_dict(old.state_dict())
        self._requeue.listen()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._requeue.answer()
        self._tell_batch_size()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._requeue.answer_in_validation()
        self._tell_batch_size()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = self._own_link
        if own and find_state(checkpoint) is None:  # a subclass's state_dict does not call ours
            checkpoint[FORMAT] = own.run.state()
        others = [link for link in self.links if link is not own and (link.is_current or link.epochs is not None)]
        checkpoint[KEY] = {"states": [link.run.state() for link in others]}
        if self._has_trained or self.progress.fixed:
            checkpoint[KEY]["fit"] = self.progress.snapshot().as_dict()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_fit(None)
        self._requeue.answer()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self._has_trained:
            self._end_fit(exception)
        if link := self._own_link:
            explain_size_mismatch(exception, link.run)
        if (results := trainer._results) is not None:
            results.batch = None  # or it lasts until the Trainer's cycles are collected, for each run of a sweep
        self.teardown()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._has_trained:
            remember_states(pl_module, [link.run.state() for link in self._training_links()])

    def teardown(self, *_: Any, **__: Any) -> None:
        self._saved = None
        self.progress.gradients.close()
        if self.work.resume:
            self.work.resume.cancel()
        for link in self.links:
            if link.is_current:
                link.run.close()

    def _tell_batch_size(self, *_: Any, **__: Any) -> None:
        """Spare Lightning its guess, which warns or goes wrong when targets differ in length."""
        if self.work.batch_size is not None and (results := self.trainer._results) is not None:
            results.batch_size, self.work.batch_size = float(self.work.batch_size), None  # type: ignore[assignment]

    def _count_in_floats(self, *_: Any, **__: Any) -> None:
        """Keep a synced mean exact. Lightning averages the ranks' sample counts, and truncates integer ones."""
        if self.trainer.world_size > 1:
            for metric in (self.trainer._results or {}).values():
                count = getattr(metric, "cumulated_batch_size", None)
                if count is not None and not count.is_floating_point():
                    metric.cumulated_batch_size = count.float()

    def _check_model(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            return
        if trainer.ckpt_path:  # the weights and the DataModules' states have come from one file
            remember_states(pl_module, [link.run.saved for link in self.links if link.is_current and link.run.saved])
            return
        remember_states(pl_module, self._model_states)
        for loader in evaluation_loaders(trainer):
            if isinstance(run := getattr(loader, "maker", None), Run):
                check_against_training(states_of(pl_module), run, loader.split)

    on_validation_start = on_test_start = on_predict_start = _check_model
    on_test_batch_start = _tell_batch_size
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _count_in_floats

    @property
    def _own_link(self) -> TrainerLink | None:
        return next((link for link in self.links if link.is_trainers_own), None)

    def _training_links(self) -> list[TrainerLink]:
        """Return the links of the training loaders, which the user's own iterable may hide."""
        links = {link.run: link for link in self.links if link.is_current and link.epochs is not None}
        loaders = [each for each in training_loaders(self.trainer) if getattr(each, "split", None) == "train"]
        found = [links[run] for each in loaders if isinstance(run := getattr(each, "run", None), Run) and run in links]
        return list(dict.fromkeys(found or links.values()))

    def _set_up_fit(self) -> None:
        trainer, stopped = self.trainer, self._stopped
        if self._has_trained and callbacks_of(trainer, GradientAccumulationScheduler):
            trainer.accumulate_grad_batches = 1  # or it takes its own last value for the user's, and refuses
        self.work.resume, self._has_trained = None, False
        self.progress.reset()
        for link in self.links:
            link.forget_fit()
        if stopped and stopped.model is trainer.lightning_module and stopped.global_step == trainer.global_step:
            self._resume_from(stopped.snapshot, functools.partial(self._starts_after, stopped))
        else:
            self._stopped = None

    def _end_fit(self, error: BaseException | None) -> None:
        trainer = self.trainer
        self.progress.fixed = snapshot = self.progress.snapshot(error)
        by_max_steps = 0 <= trainer.max_steps <= trainer.global_step
        if by_max_steps or error or not snapshot.place.is_last:
            monitors = snapshot.monitors and {**snapshot.monitors, "stopped_by": []}  # the user asks for more
            self._stopped = StoppedFit(
                dataclasses.replace(snapshot, monitors=monitors),
                [(link.run.identity(), link.position() or {}) for link in self._training_links()],
                trainer.lightning_module,
                trainer.global_step,
                self._optimizer_settings if by_max_steps else None,
                stateful_parts(trainer) if by_max_steps else [],
            )

    def _resume_from(self, snapshot: FitSnapshot | None, find_starts: Any) -> None:
        if self.work.resume:
            self.work.resume.cancel()
        self.progress.fixed = None
        self.work.resume = (
            None
            if snapshot is None
            else Resume(self.progress, snapshot, find_starts, from_checkpoint=self._stopped is None)
        )

    def _starts_in_checkpoint(self) -> Starts:
        return {link: link.resume_point() for link in self._training_links() if link.has_saved_position}

    def _starts_after(self, stopped: StoppedFit) -> Starts:
        """Return where the loaders go on after the last fit, or nothing unless all have its data in its order."""
        links = self._training_links()
        starts = {link: link.continuation(*saved) for link, saved in zip(links, stopped.positions, strict=False)}
        found: Starts = {link: position for link, position in starts.items() if position is not None}
        return found if len(found) == len(links) == len(stopped.positions) else {}

    def _restore(self, restore_datamodule: Any) -> None:
        trainer, link = self.trainer, self._own_link
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        if link and checkpoint:
            is_first = self._saved is None and checkpoint is starting_checkpoint(trainer)  # a Tuner restores its own
            saved = self.saved_run() if is_first else SavedRun(checkpoint)
            if state := find_state(checkpoint) or saved.take_for(link.run):
                if link.is_in_use:
                    saved.take(state)
                link.restore(state)  # also when a subclass's load_state_dict does not call ours
                if state is find_state(checkpoint) and checkpoint.get(FORMAT) is not state:
                    checkpoint.setdefault(type(link.run.module).__qualname__, state)
                if is_first:  # under FSDP, estimated_stepping_batches has counted the batches before the restore
                    trainer.fit_loop._combined_loader = None
                elif trainer.state.fn == TrainerFn.FITTING and (snapshot := saved.snapshot()):
                    checkpoint["loops"]["fit_loop"].update(counters_at(snapshot.place))
        restore_datamodule(trainer._checkpoint_connector)

    def _hide_secrets_in_saved_config(self) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__):
                callback.config = config = callback.config.clone()
                for key in [key for key in config.keys() if key.startswith("data.")]:  # noqa: SIM118
                    config[key] = without_secrets(config[key], key.rpartition(".")[2])
