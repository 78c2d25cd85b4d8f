"""Keeps a model from being run on inputs or classes that are numbered otherwise than in its training."""

import weakref
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.run import Run
from lightning_data_kit.errors import ResumeError

_ENCODINGS = {"encoder": "scales or category codes", "series": "scales or category codes", "vocab": "token ids"}

_FITS: weakref.WeakKeyDictionary[Any, tuple[list[int], dict[str, State]]] = weakref.WeakKeyDictionary()


def remember_fit(model: Any, run: Run) -> None:
    """Note what a model has been trained with."""
    _FITS[model] = _writes(model), {name: each.fitted() for name, each in _served(run).items()}


def check_against_fit(model: Any, run: Run) -> None:
    """Refuse a DataModule that has fitted something else, unless it or the model has been restored since."""
    writes, trained = _FITS.get(model, (None, {}))
    if not trained or writes != _writes(model):
        return
    for name, each in _served(run).items():
        if name in trained and each.saved is None and (what := _difference(trained[name], each.fitted())):
            raise ResumeError(
                f"This DataModule has other {what} than the one that the model was fitted with, so the results would "
                "be wrong. It has other training data, or is another fold. Give it that one's, with ckpt_path= or "
                "with dm.load_state_dict(trained.state_dict()), or use that one after `trained.predict = new_data`. "
                "If the model suits any data, pass copy.copy(model)."
            )


def explain_size_mismatch(error: BaseException, run: Run) -> None:
    """Name the likely cause where a checkpoint's weights do not fit the model."""
    if isinstance(error, RuntimeError) and "size mismatch for" in str(error) and _served(run):
        error.add_note(
            "If the model's sizes come from the DataModule (num_classes, cardinalities, vocab_size) and the data has "
            "changed, they are no longer the checkpoint's. Build the DataModule with "
            f"{type(run.module).__name__}.load_from_checkpoint(path), passing any new data, and size the model by that."
        )


def _served(run: Run) -> dict[str, Run]:
    """Return the runs whose batches the library encodes, by their name as a member and their task."""
    runs = run.members or {"": run}
    return {f"{name}/{each.kind.served_as}": each for name, each in runs.items() if each.kind.served_as}


def _writes(model: Any) -> list[int]:
    """Count the changes to each parameter, which loading other weights adds to."""
    return [it._version for it in model.parameters() if not (is_lazy(it) or it.is_inference())]


def _difference(trained: State, now: State) -> str | None:
    for key, what in _ENCODINGS.items():
        if trained.get(key) != now.get(key):
            return what
    theirs, ours = (list(fitted.get("classes") or ()) for fitted in (trained, now))
    is_renumbered = set(ours) <= set(theirs) and ours != theirs[: len(ours)]  # new classes mean another task
    return "class numbers" if is_renumbered else None
