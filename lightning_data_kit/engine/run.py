"""The one object that owns a DataModule's sources, seed, fitted state and position."""

import copy
import dataclasses
import functools
import weakref
from collections import Counter
from typing import Any, cast

from lightning_data_kit.engine import saving
from lightning_data_kit.engine.epochs import Batching, Epochs, Position
from lightning_data_kit.engine.kind import Kind, overrides
from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.loading.batch_transforms import BatchTransforms
from lightning_data_kit.engine.loading.placement import Placement, process_group_placement
from lightning_data_kit.engine.loading.transforms import flattened
from lightning_data_kit.engine.named_sets import read_set
from lightning_data_kit.engine.opening import open_source
from lightning_data_kit.engine.parts.part import parts_in
from lightning_data_kit.engine.parts.splits import PartSplits
from lightning_data_kit.engine.progress import state as states
from lightning_data_kit.engine.progress.clocks import Driver, OwnClock
from lightning_data_kit.engine.progress.internals import calling_trainer, placement_in
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.randomness import default_seed, epoch_key
from lightning_data_kit.engine.rebuilding import require_given
from lightning_data_kit.engine.recipes import recipe_of
from lightning_data_kit.engine.selection.predicting import PredictingOn, chosen_split
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.engine.wording import printable_lines
from lightning_data_kit.messages import inform, working
from lightning_data_kit.order.hashing import derive

DEFAULT_BATCH_SIZE = 32


class Run:
    """Asks a `Kind` for each thing when it is first needed, and keeps it. Loaders and Trainers depend on this.

    A copy or a pickle leaves out the Trainer, the loaders and the position.

    Attributes:
        sources: Those that have been read, by split. Splits that are cut from the training data have none.
        opening: The split whose source is being opened. The public hook ``read`` takes only the data, and may
            hand it on in a thread.
        set_name: In the copy that reads one of ``val_sets`` or ``test_sets``, its name.
        summaries: What was read and fitted, by topic.
        saved: The state that was restored last.
        earlier: The state whose splits the model has been trained with.
        superseded: The model that a Trainer had fitted when a new experiment began, and the state that goes with it.
        members: The runs of the DataModules that this one is combined of, by name.
        owner: The run that this one is a member of, and its name there.
        given_seed: That of a checkpoint or of rank 0, in place of the argument.
        changes: The arguments that have been set since construction, and ``"checkpoint"`` for each restore.
        chosen: The arguments that have been passed or set, if only to their defaults.
        set_in_training: The record of those that have been set since training began, for the checkpoint.
        unsaved: The arguments that the hyperparameters cannot hold.
        not_given_again: Those that a checkpoint lacked, and without which only prediction can run.
        driver: The Trainer that ran the DataModule last.
        clock: Counts the epochs while no Trainer does.
        shared: What the loaders share until they are closed, such as a decode cache.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.kind = Kind(module, self)
        self.sources: dict[str, Source] = {}
        self.opening = "train"
        self.set_name: str | None = None
        self.summaries: dict[str, str] = {}
        self.saved: State | None = None
        self.earlier: State | None = None
        self.members: dict[str, Run] = {}
        self.given_seed: int | None = None
        self.changes: tuple[str, ...] = ()
        self.chosen: frozenset[str] = frozenset()
        self.set_in_training: State = {}
        self.unsaved: frozenset[str] = frozenset()
        self.not_given_again: frozenset[str] = frozenset()
        self.superseded: tuple[weakref.ref[Any], State] | None = None
        self._fitted: State | None = None
        self._stand_still()

    def __getstate__(self) -> State:
        running = ("splits", "driver", "superseded", "owner", "clock", "loaders", "shared")
        kept = {name: value for name, value in vars(self).items() if name not in running}
        return {**kept, "sources": dict(self.sources), "_fitted": copy.copy(self._fitted)}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        self._stand_still()

    def copy_for(self, module: Any) -> "Run":
        """Return the run of a DataModule's copy, which shares what has been read."""
        run, kind = copy.copy(self), copy.copy(self.kind)
        run.module, run.kind, kind.module, kind.run = module, kind, module, run
        return run

    def adopt(self, members: dict[str, "Run"]) -> None:
        """Make other runs this one's members, which take their seeds from it."""
        self.members = members
        for name, member in members.items():
            member.owner = self, name

    def view(self, **arguments: Any) -> "Run":
        """Return the run of a copy that has other arguments, and keeps all that has been read and fitted."""
        vars(module := copy.copy(self.module)).update(arguments)
        return run_of(module)

    def all_changes(self) -> Counter[str]:
        """Count the `changes`, the members' too."""
        return Counter(name for run in (self, *self.members.values()) for name in run.changes)

    # The data.

    def source(self, split: str) -> Any:
        """Return the source of ``"train"``, or of a split that is separate data."""
        if split == "predict" and (chosen := chosen_split(self.module)):
            if chosen.name:
                return read_set(self, *chosen).source(chosen.split)
            split = chosen.split if self.splits.is_separate(chosen.split) else "train"
        if split != "predict":
            require_given(self.not_given_again)
        if split not in self.sources:
            open_source(self, split)
        return self.sources[split]

    @functools.cached_property
    def splits(self) -> Splits:
        """Finds the samples of each split."""
        parts = parts_in(self.module.data, self.kind.takes_part_dicts)
        splits = PartSplits(self, parts, self.earlier) if parts else self.kind.splits(self.earlier)
        if (chosen := chosen_split(self.module)) is None:
            return splits
        holder = functools.cache(lambda: read_set(self, *chosen).splits if chosen.name else splits)
        return cast(Splits, PredictingOn(splits, chosen, holder))

    def fitted(self) -> State:
        """Return the classes, encoder or vocabulary: a checkpoint's, or else fitted now."""
        if self._fitted is None:
            with working("Scanning the training data"):
                self._fitted = self.kind.fit()
        return self._fitted

    def summarize(self, topic: str, text: str) -> None:
        """Log what was read or fitted, and keep it for ``print``."""
        self.summaries = {**self.summaries, topic: printable_lines(text)}
        inform(self.summaries[topic])

    def splits_so_far(self) -> State:
        """Return what later splits are to follow. Weighted parts go on from the position."""
        return self.splits.state | ({"position": saving.position_in(self)} if self.splits.mixture is not None else {})

    def forget_splits(self) -> None:
        """Have the splits cut again."""
        vars(self).pop("splits", None)

    def start_over(self) -> None:
        """Begin a new experiment, which owes nothing to a checkpoint or to earlier splits."""
        self.saved = self.earlier = self._fitted = self.superseded = None
        self.set_in_training = {}
        self.forget_splits()

    # What a loader asks for.

    @property
    def seed(self) -> int:
        """Decides order and augmentation."""
        if self.given_seed is not None:
            return self.given_seed
        if self.owner and self.module.seed is None:  # not the owner's itself, or members of one size would pair up
            return derive(self.owner[0].seed, self.owner[1]) >> 33
        return default_seed() if self.module.seed is None else int(self.module.seed)

    @property
    def overfits(self) -> bool:
        """Whether every epoch repeats the first, as under ``Trainer(overfit_batches=)``."""
        return (driver := self.running) is not None and driver.overfits

    def epoch_key(self, epoch: int) -> int:
        """Return the key from which an epoch's order and draws follow."""
        return epoch_key(self.seed, 0 if self.overfits else epoch)

    def batching(self, split: str, world_size: int) -> Batching:
        """Return how a split is cut into steps on so many ranks."""
        module = self.module
        if split != "train" and module.eval_batch_size:
            size = module.eval_batch_size * world_size
        else:
            size = module.global_batch_size or (module.batch_size or DEFAULT_BATCH_SIZE) * world_size
        return Batching(split, int(size), world_size, module.drop_last and split == "train", self.epoch_key)

    def epochs(self, split: str, world_size: int) -> Epochs:
        """Return the epochs of a split, under the arguments as they are now."""
        if set(self.changes) - {"checkpoint"}:
            self.kind.check_arguments()
        self.splits.require(split)
        return self.kind.epochs(self.batching(split, world_size))

    def assembler(self, split: str, rank: int = 0, world_size: int = 1) -> Assembler:
        """Return what makes a split's batches. Hooks run on a copy of the DataModule."""
        if not self.splits.is_separate(split):
            self.splits.check(split)
            self.splits.report_changes()
        self.fitted()  # before the copy, so that no worker has to fit
        return self.kind.assembler(recipe_of(self, split, rank, world_size))

    def batch_transforms(self, split: str) -> BatchTransforms | None:
        """Return what is done to each batch of a split on its device, if anything."""
        transforms = flattened(self.module.batch_transforms)
        has_any = split == "train" and (transforms or overrides(self.module, "augment_batch"))
        return BatchTransforms(transforms, self.module.augment_batch, self.kind.transforms) if has_any else None

    # Who runs it.

    @property
    def running(self) -> Driver | None:
        """The `driver`, while it is inside fit, validate, test or predict."""
        return self.driver if self.driver and self.driver.is_running else None

    @property
    def training_epochs(self) -> Epochs | None:
        """Those of the training loader, once there is one."""
        if self.driver and self.driver.epochs:
            return self.driver.epochs
        return self.clock.latest.epochs if self.clock.latest else None

    def placement(self, **given: Any) -> Placement:
        """Return where a loader runs now: what is given, else the running Trainer's, else the process group's."""
        if driver := self.running:
            found = driver.placement()
        elif trainer := calling_trainer():
            found = placement_in(trainer)
        else:  # after a Trainer has finished, its process group lives on, but a loop on one rank wants all the data
            found = Placement() if self.driver else process_group_placement()
        return dataclasses.replace(found, **given) if given else found

    def close(self) -> None:
        """Stop all workers, and free what the loaders share."""
        for loader in list(self.loaders):
            loader.close()
        self.shared.clear()
        for member in self.members.values():
            member.close()

    # Checkpoints.

    def identity(self) -> State:
        """Return the ``data``, ``splits``, ``split_settings`` and ``order_settings`` of the state."""
        return {**self.splits.identity, "order_settings": {"seed": self.seed, **self.kind.order_settings()}}

    def state(self) -> State:
        """Return all that a checkpoint holds."""
        return saving.state_of(self)

    def restore(self, state: State) -> None:
        """Take over a saved state."""
        saving.take_up_arguments(self, state)
        self.saved, self.set_in_training = state, state.get("set_in_training", {})
        self._fitted = self.kind.restore(state["learned"])
        self.earlier, self.changes = state, (*self.changes, "checkpoint")
        self.forget_splits()
        if self.module.seed is None:
            self.given_seed = state["seed"]
        self.clock = OwnClock(None if self.running else self.resume_point)

    def resume_point(self, epochs: Epochs) -> Position:
        """Return where the restored run goes on, or raise if it cannot."""
        assert self.saved is not None
        self.splits.check("train")
        on_conflict = self.module.on_resume_conflict
        return states.resume_point(self.saved, self.identity(), self.splits.has_changed, epochs, on_conflict)

    def _stand_still(self) -> None:
        self.driver: Driver | None = None
        self.superseded = None
        self.owner: tuple[Run, str] | None = None
        self.clock = OwnClock()
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.shared: dict[str, Any] = {}


def run_of(module: Any) -> Run:
    """Return a DataModule's run. That is no public attribute, so that subclasses are free to use the name."""
    run: Run = vars(module)["_run"]
    return run
