"""Joins a DataModule to the Trainer that runs it, and turns the Trainer's place into a position in the data."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch.callbacks import Timer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.named_sets import sets_of
from lightning_data_kit.engine.progress.fit_progress import FitProgress
from lightning_data_kit.engine.progress.internals import (
    FitPosition,
    epoch_number,
    is_cycling,
    placement_in,
    training_loaders,
)
from lightning_data_kit.engine.progress.monitors import callbacks_of
from lightning_data_kit.engine.progress.resume import Resume
from lightning_data_kit.engine.progress.state import State, position_of, saved_position
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.splitting import is_absent
from lightning_data_kit.errors import DataError


@dataclass
class TrainerWork:
    """What the links of one Trainer share."""

    progress: FitProgress
    resume: Resume | None = None
    calls: int = 0  # of fit, validate, test and predict
    batch_size: int | None = None  # of the batch that a loader has just yielded


class TrainerLink:
    """A run's `Driver`, be its DataModule the Trainer's ``datamodule`` or only the maker of one of its loaders.

    Attributes:
        joined_in: The last of the Trainer's calls in which one of the loaders was set up.
    """

    def __init__(self, run: Run, work: TrainerWork) -> None:
        self.run, self.work = run, work
        self.trainer: Any = work.progress.trainer
        self.epochs: Epochs | None = None
        self.joined_in: int | None = None
        self._restored: State | None = None  # the position in this fit's checkpoint
        self._resumed: tuple[FitPosition, Position] | None = None  # where this fit began

    @property
    def is_trainers_own(self) -> bool:
        """Whether the DataModule is the Trainer's ``datamodule``."""
        return self.trainer.datamodule is self.run.module

    @property
    def is_in_use(self) -> bool:
        """Whether the running stage asks this DataModule for loaders. A Trainer keeps that of an earlier stage."""
        return self.trainer.fit_loop._data_source.instance is self.run.module

    @property
    def is_current(self) -> bool:
        """Whether the DataModule has a part in the Trainer's running or latest stage."""
        return self.is_trainers_own or self.joined_in == self.work.calls

    @property
    def is_running(self) -> bool:
        return self.trainer.state.status == TrainerStatus.RUNNING and self.is_current

    @property
    def stage(self) -> str:
        return str(self.trainer.state.fn.value)

    @property
    def overfits(self) -> bool:
        return bool(getattr(self.trainer, "overfit_batches", 0))

    @property
    def max_epochs(self) -> int | None:
        return None if self.trainer.max_epochs == -1 else self.trainer.max_epochs

    @property
    def needs_epoch_ends(self) -> bool:
        trainer = self.trainer
        by_shares = all(isinstance(it, float) for it in (trainer.limit_train_batches, trainer.val_check_interval))
        return trainer.max_epochs != -1 and trainer.max_steps == -1 and by_shares and not callbacks_of(trainer, Timer)

    @property
    def may_give_up_epoch(self) -> bool:
        return bool(self.run.module.on_resume_conflict == "next_epoch")

    @property
    def has_saved_position(self) -> bool:
        """Whether this fit's checkpoint says where the training loader was."""
        return self._restored is not None

    @property
    def saved_epoch(self) -> int:
        return int(self._restored["epoch"]) if self._restored else 1 << 62

    def placement(self) -> Placement:
        return placement_in(self.trainer)

    def forget_fit(self) -> None:
        """Drop what belongs to the last fit."""
        self.epochs = self._restored = self._resumed = None

    def set_up_fit(self) -> None:
        """Get the Trainer's own DataModule ready for a fit."""
        self.turn_off_absent_validation()  # only now, or Lightning warns of a step that goes unused
        self.agree_across_ranks()

    def recall_training(self, model: object) -> None:
        """Score a model with the splits and fitted state of its training, though arguments have changed since."""
        for run in (self.run, *self.run.members.values()):
            if self.stage == "fit":
                run.superseded = None
            elif run.superseded and run.superseded[0]() is model:
                state, run.superseded = run.superseded[1], None
                run.restore(state)

    def restore(self, state: State) -> None:
        """Give the DataModule a checkpoint's state."""
        self.run.restore(state)
        if self.trainer.state.fn == TrainerFn.FITTING and state["position"] is not None:
            self._restored = state["position"]
            if self.is_trainers_own:
                self.epochs = self.run.epochs("train", self.placement().world_size)

    def resume_point(self) -> Position:
        """Return where the checkpoint's run goes on, or raise if it cannot."""
        assert self.epochs is not None
        return self.run.resume_point(self.epochs)

    def continuation(self, identity: State, saved: State) -> Position | None:
        """Return the position at which the Trainer's last fit stopped, if that had the same data in the same order."""
        assert self.epochs is not None
        now, position = self.run.identity(), position_of(saved)
        if any(identity[part] != now[part] for part in ("data", "splits")):
            return None
        return position if not position.offset or self.epochs.probe(position) == saved["order"] else None

    def resume_at(self, place: FitPosition, position: Position) -> None:
        self._resumed = place, position

    def start_of_pass(self, loader: Any) -> Position | None:
        """Return where a pass over one of the loaders begins now, or ``None`` if its epoch is over before others'."""
        resume, is_training = self.work.resume, loader.split == "train"
        if is_training and self.epochs is None and self.is_trainers_own:
            self.epochs = loader.epochs
        if resume and resume.is_waiting:
            resume.plan()
        # A loader of unknown length is started before Lightning has its counters.
        epoch = epoch_number(self.trainer)
        start = resume and resume.start
        epoch = start.epoch if resume and start and resume.is_waiting else epoch
        beginning = Position(epoch) if is_training else Position()
        if not start or start.epoch != epoch or is_cycling(self.trainer, loader):
            return beginning
        if is_training and self._resumed:
            position = self._resumed[1]
            return position if position.epoch == epoch else None
        if any(each is loader for each in training_loaders(self.trainer)) and start.batch:
            position = self._after(loader.epochs, beginning, start.batch)
            return position if position.epoch == beginning.epoch else None
        return beginning

    def position(self) -> State | None:
        if self.epochs is None:
            return None
        if self.work.resume and self._resumed is None and self.work.progress.fixed and self._restored:
            return self._restored
        epoch, batch, total, is_last = self.work.progress.place()
        if self._resumed and self.work.resume and not self.work.resume.has_run:
            return saved_position(self.epochs, self._resumed[1], total)
        first, start = 0, Position(epoch)
        if self._resumed and self._resumed[0].epoch == epoch:
            first, start = self._resumed[0].batch, self._resumed[1]
        position = Position(epoch + 1) if is_last else self._after(self.epochs, start, max(batch - first, 0), epoch)
        return saved_position(self.epochs, position, total)

    def _after(self, epochs: Epochs, start: Position, steps: int, epoch: int | None = None) -> Position:
        """Return the position that some steps lead to. A CombinedLoader starts a short loader's epoch again."""
        if not steps:
            return start
        epoch = start.epoch if epoch is None else epoch
        left = epochs.steps_left(start) if start.epoch == epoch else 0
        if left is None or steps <= left:
            return epochs.after(start, steps)
        if getattr(self.trainer.fit_loop._combined_loader, "_mode", None) != "max_size_cycle":
            return Position(epoch + 1)
        whole = epochs.steps_left(Position(epoch))
        return epochs.after(Position(epoch), (steps - left) % whole if whole else steps - left)

    def turn_off_absent_validation(self) -> None:
        """Have Lightning ask for no validation loader under ``val=None``."""
        is_none = all(
            is_absent(run.module.val) and not sets_of(run, "val") for run in self.run.members.values() or [self.run]
        )
        if self.is_in_use and is_none and not overrides(self.run.module, "val_dataloader"):
            self.trainer.fit_loop.epoch_loop.val_loop._data_source.instance = self.trainer.lightning_module

    def agree_across_ranks(self) -> None:
        """Give all ranks one seed, also under ``seed_everything(seed + rank)``, and see that they have one dataset."""
        strategy, identity = self.trainer.strategy, self.run.identity()
        self.run.given_seed = None
        self.run.given_seed, first = strategy.broadcast((self.run.seed, identity))
        for member in self.run.members.values():
            if member.module.seed is not None:  # the others follow from this run's
                member.given_seed = strategy.broadcast(int(member.module.seed))
        same = (first["data"], first["splits"]) == (identity["data"], identity["splits"])
        if not strategy.reduce_boolean_decision(same):
            raise DataError(
                f"The ranks do not see the same training data and splits. Rank 0 has {first['data']}, and rank "
                f"{self.trainer.global_rank} has {identity['data']}. Give every rank all of it, in one order."
            )
