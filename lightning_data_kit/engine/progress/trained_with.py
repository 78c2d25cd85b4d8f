"""Keeps a model from being run on other encodings than in its training, or scored on samples that it trained on."""

import contextlib
import json
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_data_kit.engine.preprocessing import warn_of_differences
from lightning_data_kit.engine.progress.state import State, differences
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.held_out import has_recorded_samples
from lightning_data_kit.engine.selection.predicting import chosen_split
from lightning_data_kit.engine.selection.splitting import is_id_list
from lightning_data_kit.errors import ResumeError, some_of
from lightning_data_kit.labels.classes import is_background
from lightning_data_kit.messages import warn
from lightning_data_kit.order.orders import listed

_ENCODINGS = {
    **dict.fromkeys(("encoder", "series"), "scales or category codes"),
    **dict.fromkeys(("vocab", "tokenizer"), "token ids"),
    "pixel_statistics": "pixel statistics",
    "columns": "target columns",
    "keypoints": "keypoints",
}


def check_against_training(states: list[State], run: Run, split: str) -> None:
    """Refuse a split that suits none of the DataModules of its kind that a model was trained with."""
    run.splits.check(split)  # the DataModule's own record gives the more exact message
    of_its_kind = [state for state in _members(states) if _is_same_kind(state, run)]
    conflicts = []
    for state in (it for it in of_its_kind if _is_same_task(it, run)):
        if (conflict := _other_encoding(state, run) or _other_split(state, run, split)) is None:
            if "preprocessing" in state and not run.saved:  # a restore has compared them
                warn_of_differences(run.kind, state["preprocessing"], {"eval_transforms"})
            return
        conflicts.append(conflict)
    if conflicts:
        raise ResumeError(
            f"This DataModule {conflicts[0]}\nWith the split settings of the training, pass the model's checkpoint as "
            "ckpt_path=, or call dm.load_state_dict(trained.state_dict()). To run the model on another file, use "
            f"{type(run.module).__name__}.load_from_checkpoint(path, test=...) or predict=. If the model suits any "
            "data, pass copy.copy(model)."
        )
    if of_its_kind:
        theirs, ours = (some_of(_classes(it), 5) for it in (of_its_kind[0]["learned"], run.fitted()))
        warn(f"The model was trained on the classes {theirs}, but its outputs will be taken for {ours}.")


def explain_size_mismatch(error: BaseException, run: Run) -> None:
    """Name the likely cause where a checkpoint's weights do not fit the model."""
    has_sizes = any(each.kind.served_as for each in run.members.values() or [run])
    if isinstance(error, RuntimeError) and "size mismatch for" in str(error) and has_sizes:
        error.add_note(
            "If the model's sizes come from the DataModule (num_classes, cardinalities, vocab_size) and the data has "
            "changed, they are no longer the checkpoint's. Build the DataModule with "
            f"{type(run.module).__name__}.load_from_checkpoint(path), passing any new data, and size the model by that."
        )


def _members(states: list[State]) -> Iterator[State]:
    for state in states:
        yield from state["members"].values() if "members" in state else [state]


def _is_same_kind(state: State, run: Run) -> bool:
    task = state.get("preprocessing", {}).get("task")
    return bool(task == run.kind.served_as if task else state["class"] == type(run.module).__qualname__)


def _is_same_task(state: State, run: Run) -> bool:
    """Tell whether the classes have anything in common but a background."""
    theirs, ours = _classes(state["learned"]), _classes(run.fitted())
    return not (theirs and ours) or theirs == ours or not all(map(is_background, set(theirs) & set(ours)))


def _classes(fitted: State) -> list[Any]:
    return list(fitted.get("classes") or ())


def _other_encoding(state: State, run: Run) -> str | None:
    if "pixel_statistics" in state["learned"]:
        run.kind.fit_all()
    theirs, ours = map(_without_counts, (state["learned"], run.fitted()))
    found = next((what for key, what in _ENCODINGS.items() if not _agree(theirs.get(key), ours.get(key))), None)
    if any(map(operator.ne, _classes(theirs), _classes(ours))):
        found = "class numbers"
    cause = "Its training data has changed, or is another fold."
    return found and f"has other {found} than the model was trained with, so the results would be wrong. {cause}"


def _without_counts(fitted: State) -> State:
    """Leave out how often a vocabulary's tokens were seen, which has no bearing on their ids."""
    return {**fitted, "vocab": {**json.loads(vocab), "counts": None}} if (vocab := fitted.get("vocab")) else fitted


def _agree(theirs: Any, ours: Any) -> bool:
    """Compare the entries that both have, since releases add some. Another order or machine may round a mean."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(_agree(theirs[key], ours[key]) for key in theirs.keys() & ours.keys() - {"version"})
    if isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        return len(theirs) == len(ours) and all(map(_agree, theirs, ours))
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours, rel_tol=1e-12, abs_tol=1e-12) or (math.isnan(theirs) and math.isnan(ours))
    return theirs is None or ours is None or bool(theirs == ours)


def _other_split(state: State, run: Run, split: str) -> str | None:
    if split == "predict" and (chosen := chosen_split(run.module)) and not chosen.name:
        split = chosen.split
    if split not in ("val", "test") or run.splits.is_separate(split) or is_id_list(getattr(run.module, split)):
        return None  # the user has said which samples to score
    if not _may_leak(state, run, split):
        return None
    changes = "".join(differences(state[key], run.splits.identity[key]) for key in ("data", "split_settings"))
    return f"has another {split} split than the model was trained with, so trained samples could be scored.{changes}"


def _may_leak(state: State, run: Run, split: str) -> bool:
    """Tell whether a split has samples that a restore of the state would keep out of it."""
    if state["data"] is run.splits.identity["data"]:  # the very splits that were trained with
        return False
    restored = run.view()
    restored.saved = restored.earlier = state
    with contextlib.suppress(ResumeError):  # for arguments that have no bearing on the splits
        restored.kind.restore(state["learned"])
    with contextlib.suppress(ResumeError):
        restored.splits.check(split)
        if restored.splits.identity["splits"].get(split) == run.splits.identity["splits"][split]:
            return False
        if (theirs := restored.splits.find(split)) is not None:
            return not np.isin(listed(run.splits[split].ids), listed(theirs.ids)).all()
    record = state.get("held_out") or {}
    if state["data"] == run.splits.identity["data"] or has_recorded_samples(run.source("train"), record):
        return True
    warn(
        "The samples that were held out from the model's training are not found in this data. If it is the same "
        f"data, edited, then its {split} split has trained samples. If it is other data, pass it as {split}=."
    )
    return False
