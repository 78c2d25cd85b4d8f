"""The part of `DataModule` that saves and restores it."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, Self

import lightning.pytorch as pl

from lightning_data_kit.engine.arguments import savable, shown
from lightning_data_kit.engine.progress import state as states
from lightning_data_kit.engine.progress.internals import instantiate, read_checkpoint
from lightning_data_kit.engine.progress.run import Run
from lightning_data_kit.engine.progress.schedule import OwnClock, Position, Schedule
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.progress.trainer_link import TrainerLink
from lightning_data_kit.engine.randomness import default_seed
from lightning_data_kit.engine.reading import Reading
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.errors import ResumeError

_NOT_FOR_PREDICTION = frozenset(
    {
        *("val", "test", "stratify", "group_by", "order_by", "storage_options"),
        *("sampler", "batch_sampler", "train_transforms", "batch_transforms"),
    }
)


class Checkpointing(Reading):
    """Keeps a DataModule's position, what it has learned from the training data, and its arguments."""

    seed: int | None
    on_resume_conflict: str

    def __init__(self) -> None:
        self._run = Run()
        super().__init__()
        self._saved: State | None = None
        self._learned_cache: State | None = None
        self._unsaved: set[str] = set()
        self._not_given_again: set[str] = set()
        frame = inspect.currentframe()
        while frame and (caller := frame.f_back) and caller.f_locals.get("self") is self:
            if caller.f_code.co_name != "__init__":
                break
            frame = caller  # out to the constructor that the user called
        self.save_hyperparameters(frame=frame, logger=False)
        self._changes: tuple[str, ...] = ()  # the arguments set since, and "checkpoint" for each restore

    @property
    def trainer(self) -> pl.Trainer | None:
        """The Trainer that last ran this DataModule."""
        return self._run.link.trainer if self._run.link else None

    @trainer.setter
    def trainer(self, trainer: pl.Trainer | None) -> None:
        self._run.link = None if trainer is None else TrainerLink.attach(self, trainer)  # type: ignore[arg-type]

    def state_dict(self) -> State:
        """Return the position in the run, the splits' fingerprints and what was fitted, as a few plain values."""
        return self._state()

    def load_state_dict(self, state_dict: State) -> None:
        """Take over what a run had fitted and, in a loop of your own, go on with the first batch it had not got."""
        self._restore(state_dict)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, weights_only: bool | None = None, **kwargs: Any
    ) -> Self:
        """Rebuild the DataModule of a checkpoint, as the subclass that it was.

        With ``predict=``, the training files need not exist.

        Args:
            checkpoint_path: A path, URL or open file.
            map_location: Ignored: a DataModule has no tensors on a device.
            weights_only: As for ``torch.load``.
            **kwargs: Arguments that replace the saved ones.

        Raises:
            ResumeError: If an argument that could not be saved, such as a function, a DataFrame or credentials, is
                needed and is not given again.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only)
        if (state := states.find_state(checkpoint)) is None:
            raise ResumeError("This checkpoint was not saved by a Trainer with a lightning_data_kit DataModule.")
        cls = _subclass_named(cls, state["class"]) or cls
        if (
            state["version"] == 1 and state["split_settings"]["val"] != "0.2"
        ):  # a dataset's own took the default's place
            saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
            saved.update({"val": "auto"} if saved.get("val") == 0.2 else {})
        missing = set(state["unsaved"]) - kwargs.keys()
        data = next(iter(inspect.signature(cls).parameters), "")
        require_given(missing - _NOT_FOR_PREDICTION - {data} if kwargs.get("predict") is not None else missing)
        module: Self = instantiate(cls, checkpoint, state, {**dict.fromkeys(missing & {data}, ""), **kwargs})
        module._not_given_again = missing
        module._unsaved |= missing
        module._restore(state)
        return module

    def _set_hparams(self, hp: Any) -> None:
        """Filter every call of ``save_hyperparameters``, a subclass's too."""
        if isinstance(hp, Mapping):
            hp, left_out = savable(hp)
            self._unsaved = getattr(self, "_unsaved", set()) | left_out
        super()._set_hparams(hp)

    def _learn(self) -> State:
        """Return, as plain values, what is fitted to the training data and must travel in the checkpoint."""
        return {}

    def _adopt(self, learned: State) -> None:
        """Take a checkpoint's `_learn` result in place of a fresh one, or raise if the arguments contradict it."""
        self._learned_cache = learned

    @property
    def _learned(self) -> State:
        if self._learned_cache is None:
            self._learned_cache = self._learn()
        return self._learned_cache

    def _identity(self) -> State:
        """Return the ``data``, ``splits``, ``split_settings`` and ``order_settings`` of the state."""
        settings = {name: shown(getattr(self, name)) for name in ("shuffle", "sampler", "batch_sampler")}
        return {**self._parts.identity, "order_settings": {"seed": self._seed(), **settings}}

    def _seed(self) -> int:
        if self._run.seed is not None:
            return self._run.seed
        return default_seed() if self.seed is None else int(self.seed)

    def _source(self, split: str) -> Source:
        if split != "predict":
            require_given(self._not_given_again)
        return super()._source(split)

    def _state(self) -> State:
        if self._saved is not None and "train" not in self._sources and self._run.schedule is None:
            return copy.copy(self._saved)
        return {
            "format": states.FORMAT,
            "version": states.VERSION,
            "class": type(self).__qualname__,
            "seed": self._seed(),
            "unsaved": sorted(self._unsaved),
            "learned": self._learned,
            "position": self._run.position(self._saved and self._saved["position"]),
            **self._identity(),
            **self._parts.state,
        }

    def _restore(self, state: State) -> None:
        self._saved = states.checked_format(state)
        self._adopt(state["learned"])
        self._earlier, self._changes = state, (*self._changes, "checkpoint")
        vars(self).pop("_parts", None)
        if self.seed is None:
            self._run.seed = state["seed"]
        self._run.own_clock = OwnClock(None if self._run.running_link else self._resume_point)

    def _resume_point(self, schedule: Schedule) -> Position:
        assert self._saved is not None
        self._parts.check("train")
        has_changed = self._parts.has_changed
        return states.resume_point(self._saved, self._identity(), has_changed, schedule, self.on_resume_conflict)


def _subclass_named(base: Any, name: str) -> Any:
    """Return the class of this name among a class and its imported subclasses, the latest first, or ``None``."""
    if base.__qualname__ == name:
        return base
    return next(filter(None, (_subclass_named(child, name) for child in reversed(base.__subclasses__()))), None)


def require_given(missing: set[str]) -> None:
    """Refuse to go on without arguments that a checkpoint could not hold."""
    if missing:
        example = ", ".join(f"{name}=..." for name in sorted(missing))
        raise ResumeError(
            f"The checkpoint could not hold {', '.join(sorted(missing))}. Give it again, or None to go without: "
            f"load_from_checkpoint(path, {example})."
        )
