"""Joins a DataModule to the Trainer that runs it, and turns the Trainer's place into a position in the data."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_data_kit.engine.progress.callback import DataKitCallback
from lightning_data_kit.engine.progress.internals import Place, internals, is_cycling, placement_in, training_loaders
from lightning_data_kit.engine.progress.monitors import callbacks_of
from lightning_data_kit.engine.progress.schedule import Position, Schedule
from lightning_data_kit.engine.progress.state import State, saved_position
from lightning_data_kit.engine.ranks.callback import UnevenRanks
from lightning_data_kit.engine.selection.splitting import is_absent
from lightning_data_kit.errors import DataError

if TYPE_CHECKING:
    from lightning_data_kit.datamodule import DataModule


class TrainerLink:
    """Stands for a DataModule in a Trainer, be it the Trainer's ``datamodule`` or only the maker of one of its loaders.

    Attributes:
        schedule: That of the training loader, once there is one.
    """

    def __init__(self, module: "DataModule", callback: DataKitCallback) -> None:
        self.module, self.callback, self.trainer = module, callback, callback.trainer
        self.schedule: Schedule | None = None
        self._stage: int | None = None  # the last of the Trainer's in which one of the loaders was set up
        self._restored: State | None = None  # the position in this fit's checkpoint
        self._resumed: tuple[Place, Position] | None = None  # where this fit began
        callback.add(self)

    @classmethod
    def attach(cls, module: "DataModule", trainer: pl.Trainer) -> "TrainerLink":
        """Link a DataModule to a Trainer that is about to run it."""
        if not callbacks_of(trainer, UnevenRanks):
            trainer.callbacks = [UnevenRanks(), *trainer.callbacks]  # type: ignore[attr-defined]
        link = cls._between(module, trainer)
        if trainer.state.fn == TrainerFn.FITTING and not is_overridden("validation_step", trainer.lightning_module):
            link._turn_off_absent_validation()  # now, or Lightning warns of a loader that goes unused
        return link

    @classmethod
    def _between(cls, module: "DataModule", trainer: pl.Trainer) -> "TrainerLink":
        callback = DataKitCallback.of(trainer)
        return next((each for each in callback.links if each.module is module), None) or cls(module, callback)

    @classmethod
    def join(cls, module: "DataModule", trainer: pl.Trainer, is_sharded: bool) -> None:
        """Link a DataModule whose loader a Trainer is setting up, and restore it from that Trainer's checkpoint."""
        if (link := module._run.link) and link.trainer is trainer and link.is_current:
            return
        link = module._run.link = cls._between(module, trainer)
        link._stage = link.callback.stage
        if trainer.state.fn == TrainerFn.FITTING and is_sharded:
            link._agree_across_ranks()
        if state := link.callback.saved_run().take_for(module):
            link.restore(state)

    @property
    def is_trainers_own(self) -> bool:
        """Whether the DataModule is the Trainer's ``datamodule``."""
        return self.trainer.datamodule is self.module  # type: ignore[attr-defined]

    @property
    def is_in_use(self) -> bool:
        """Whether the running stage asks this DataModule for loaders. A Trainer keeps that of an earlier stage."""
        return self.trainer.fit_loop._data_source.instance is self.module

    @property
    def is_current(self) -> bool:
        """Whether the DataModule has a part in the Trainer's running or latest stage."""
        return self.is_trainers_own or self._stage == self.callback.stage

    @property
    def is_running(self) -> bool:
        """Whether the Trainer is inside fit, validate, test or predict with this DataModule."""
        return self.trainer.state.status == TrainerStatus.RUNNING and self.is_current

    @property
    def overfits(self) -> bool:
        """Whether every epoch is to repeat the first one's batches."""
        return bool(getattr(self.trainer, "overfit_batches", 0))

    @property
    def has_saved_position(self) -> bool:
        """Whether this fit's checkpoint says where the training loader was."""
        return self._restored is not None

    @property
    def saved_epoch(self) -> int:
        """The epoch of that position."""
        return int(self._restored["epoch"]) if self._restored else 1 << 62

    def forget_fit(self) -> None:
        """Drop what belongs to the last fit."""
        self.schedule = self._restored = self._resumed = None

    def set_up_fit(self) -> None:
        """Get the Trainer's own DataModule ready for a fit."""
        self._turn_off_absent_validation()  # only now, or Lightning warns of a step that goes unused
        self._agree_across_ranks()

    def restore(self, state: State) -> None:
        """Give the DataModule a checkpoint's state."""
        self.module._restore(state)
        if self.trainer.state.fn == TrainerFn.FITTING and state["position"] is not None:
            self._restored = state["position"]
            if self.is_trainers_own:
                self.schedule = self.module._schedule("train", placement_in(self.trainer).world_size)

    def resume_point(self) -> Position:
        """Return where the checkpoint's run goes on, or raise if it cannot."""
        assert self.schedule is not None
        return self.module._resume_point(self.schedule)

    def continuation(self, identity: State, saved: State) -> Position | None:
        """Return the position at which the Trainer's last fit stopped, if that had the same data in the same order."""
        assert self.schedule is not None
        now, position = self.module._identity(), Position(saved["epoch"], saved["offset"], saved["layout"])
        if any(identity[part] != now[part] for part in ("data", "splits")):
            return None
        return position if not position.offset or self.schedule.probe(position) == saved["order"] else None

    def resume_at(self, place: Place, position: Position) -> None:
        """Take note of the position that the fit's first batch has."""
        self._resumed = place, position

    def start_of_pass(self, loader: Any) -> Position | None:
        """Return where a pass over one of the loaders begins now, or ``None`` if its epoch is over before others'."""
        resume, is_training = self.callback.resume, loader.split == "train"
        if is_training and self.schedule is None and self.is_trainers_own:
            self.schedule = loader.schedule
        if resume and resume.is_waiting:
            resume.plan()
        # A loader of unknown length is started before Lightning has its counters.
        with internals():
            epoch = self.trainer.fit_loop.epoch_progress.current.processed
        start = resume and resume.start
        epoch = start.epoch if resume and start and resume.is_waiting else epoch
        beginning = Position(epoch) if is_training else Position()
        if not start or start.epoch != epoch or is_cycling(self.trainer, loader):
            return beginning
        if is_training and self._resumed:
            position = self._resumed[1]
            return position if position.epoch == epoch else None
        if any(each is loader for each in training_loaders(self.trainer)) and start.batch:
            position = self._after(loader.schedule, beginning, start.batch)
            return position if position.epoch == beginning.epoch else None
        return beginning

    def position(self) -> State | None:
        """Return the position after the last batch whose gradients the optimiser has applied."""
        if self.schedule is None:
            return None
        if self.callback.resume and self._resumed is None and self.callback.progress.fixed and self._restored:
            return self._restored
        epoch, batch, total, is_last = self.callback.progress.place()
        if self._resumed and self.callback.resume and not self.callback.resume.has_run:
            return saved_position(self.schedule, self._resumed[1], total)
        first, start = 0, Position(epoch)
        if self._resumed and self._resumed[0].epoch == epoch:
            first, start = self._resumed[0].batch, self._resumed[1]
        position = Position(epoch + 1) if is_last else self._after(self.schedule, start, max(batch - first, 0), epoch)
        return saved_position(self.schedule, position, total)

    def _after(self, schedule: Schedule, start: Position, steps: int, epoch: int | None = None) -> Position:
        """Return the position that some steps lead to. A CombinedLoader starts a short loader's epoch again."""
        epoch = start.epoch if epoch is None else epoch
        left = len(schedule.plan(start)) if start.epoch == epoch else 0
        if steps <= left:
            return schedule.after(start, steps)
        if getattr(self.trainer.fit_loop._combined_loader, "_mode", None) != "max_size_cycle":
            return Position(epoch + 1)
        return schedule.after(Position(epoch), (steps - left) % len(schedule.plan(Position(epoch))))

    def _turn_off_absent_validation(self) -> None:
        if self.is_in_use and is_absent(self.module.val) and not self.module._overrides("val_dataloader"):
            self.trainer.fit_loop.epoch_loop.val_loop._data_source.instance = self.trainer.lightning_module

    def _agree_across_ranks(self) -> None:
        """Give all ranks one seed, also under ``seed_everything(seed + rank)``, and see that they have one dataset."""
        strategy, identity = self.trainer.strategy, self.module._identity()
        self.module._run.seed = None
        self.module._run.seed, first = strategy.broadcast((self.module._seed(), identity))
        same = (first["data"], first["splits"]) == (identity["data"], identity["splits"])
        if not strategy.reduce_boolean_decision(same):
            raise DataError(
                f"The ranks do not see the same training data and splits. Rank 0 has {first['data']}, and rank "
                f"{self.trainer.global_rank} has {identity['data']}. Give every rank all of it, in one order."
            )
