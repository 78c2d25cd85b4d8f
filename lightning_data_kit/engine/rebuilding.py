"""Builds a DataModule again from the hyperparameters in a checkpoint."""

from collections.abc import Set
from typing import Any

from lightning_data_kit.engine.constructors import own_parameters
from lightning_data_kit.engine.progress.internals import instantiate
from lightning_data_kit.engine.progress.state import State, find_state
from lightning_data_kit.errors import ResumeError

_NOT_FOR_PREDICTION = frozenset(
    {
        *("val", "test", "val_sets", "test_sets", "stratify", "group_by", "order_by", "storage_options"),
        *("sampler", "batch_sampler", "train_transforms", "batch_transforms", "views"),
    }
)


def rebuilt(cls: Any, checkpoint: State, given: dict[str, Any]) -> tuple[Any, State, frozenset[str]]:
    """Return a checkpoint's DataModule, as the subclass that it was, its state, and the arguments that it lacks."""
    if (state := find_state(checkpoint)) is None:
        raise ResumeError("This checkpoint was not saved by a Trainer with a lightning_data_kit DataModule.")
    cls = _subclass_named(cls, state["class"]) or cls
    saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if state["version"] == 1 and saved.get("val") == 0.2 and state["split_settings"]["val"] != "0.2":
        saved["val"] = "auto"  # format 1 saved the default even where the dataset's own split took its place
    missing = frozenset(state["unsaved"] - given.keys())
    data = next(iter(own_parameters(cls)), "")
    require_given(missing - _NOT_FOR_PREDICTION - {data} if given.get("predict") is not None else missing)
    return instantiate(cls, checkpoint, state, {**dict.fromkeys(missing & {data}, ""), **given}), state, missing


def require_given(missing: Set[str]) -> None:
    """Refuse to go on without arguments that a checkpoint could not hold."""
    if missing:
        example = ", ".join(f"{name}=..." for name in sorted(missing))
        raise ResumeError(
            f"The checkpoint could not hold {', '.join(sorted(missing))}. Give it again, or None to go without: "
            f"load_from_checkpoint(path, {example})."
        )


def _subclass_named(base: Any, name: str) -> Any:
    """Return the class of this name among a class and its imported subclasses, the latest first, or ``None``."""
    if base.__qualname__ == name:
        return base
    return next(filter(None, (_subclass_named(child, name) for child in reversed(base.__subclasses__()))), None)
