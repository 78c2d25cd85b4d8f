"""What a DataModule saves in a checkpoint, and whether a saved state fits today's data and settings.

Format 2 is a dict of plain values:

- ``format``, ``version``: mark the dict, so that it is found under any class name.
- ``class``: its name; ``seed``; ``unsaved``: the arguments that the hyperparameters lack.
- ``learned``: classes, encoders, vocabularies.
- ``data``: the training source's length and fingerprint.
- ``splits``: the length and fingerprint of each split cut from that source; ``split_settings`` shows their cause.
- ``held_out``: what finds the held-out samples in changed data, or ``None``; ``probes``: digests of some samples of a
  source that has no fingerprint to go by. Format 1 lacks these two, and is otherwise the same.
- ``parts``: for a list of `Part`s, the entries from ``data`` to ``probes`` of each, by name.
- ``preprocessing``: how evaluation makes a batch, as ``engine/preprocessing.py`` describes. Older states lack it.
- ``set_in_training``: the arguments that were set after training began, if any were.
- ``position``: ``None`` before training, else a `Position`, the batches run so far, and in the middle of an epoch a
  fingerprint of its order; ``order_settings`` shows that order's cause.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.errors import DataError, ResumeError

FORMAT = "lightning_data_kit"
VERSION = 2

State = dict[str, Any]


def find_state(checkpoint: Mapping[str, Any]) -> State | None:
    """Return a checkpoint's DataModule state, whatever the class was called."""
    return next((item for item in checkpoint.values() if isinstance(item, dict) and item.get("format") == FORMAT), None)


def checked_format(state: State) -> State:
    """Return a state as it is, unless this release cannot read it."""
    if state.get("format") != FORMAT:
        raise ResumeError("This is not the state of a lightning_data_kit DataModule.")
    if state["version"] > VERSION:
        raise ResumeError(
            f"The state has format version {state['version']}, but this release reads up to {VERSION}. "
            "Upgrade lightning_data_kit."
        )
    return state


def saved_position(epochs: Epochs, position: Position, batches: int | None = None) -> State:
    """Return a position as the state holds it."""
    return {**dataclasses.asdict(position), "batches": batches, "order": position.offset and epochs.probe(position)}


def position_of(saved: State) -> Position:
    """Return the position that `saved_position` was given, also from a state that has been through JSON."""
    return Position(saved["epoch"], saved["offset"], _tuples(saved["layout"]))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def resume_point(saved: State, current: State, has_changed: bool, epochs: Epochs, on_conflict: str) -> Position:
    """Return where a saved run goes on under today's settings, given whether the data ``has_changed``."""
    if saved["position"] is None:
        return Position()
    position = position_of(saved["position"])
    if not position.offset:
        return position
    changed = has_changed and f"the data has changed since.{differences(saved['data'], current['data'])}"
    if conflict := changed or _conflict(saved, current, epochs, position):
        if on_conflict == "next_epoch":
            return Position(position.epoch + 1)
        raise ResumeError(
            f"The checkpoint was saved {position.offset:,} samples into epoch {position.epoch}, but {conflict}\n"
            "Restore what changed, resume from a checkpoint at the end of an epoch, or pass "
            "on_resume_conflict='next_epoch' to skip the rest of this epoch."
        )
    return Position(position.epoch + 1) if epochs.steps_left(position) == 0 else position


def _conflict(saved: State, current: State, epochs: Epochs, position: Position) -> str | None:
    """Say why the rest of an epoch cannot be run."""
    if (order := epochs.probe(position)) != saved["position"]["order"]:
        return "that epoch now has another order." + differences(
            {**saved["order_settings"], "order": saved["position"]["order"]},
            {**current["order_settings"], "order": order},
        )
    try:
        left = epochs.steps_left(position)
    except DataError:
        return f"fewer samples are left in it than the {epochs.batching.world_size} ranks that must each get one."
    if left is not None and epochs.length is not None and left > epochs.length:
        return f"its remaining {left} batches are more than the {epochs.length} of an epoch at today's batch size."
    return None


def differences(saved: State, current: State, suffix: str = "") -> str:
    """List the values that differ, one to an indented line."""
    return "".join(
        f"\n  {name}{suffix}: saved {saved.get(name)}, now {value}"
        for name, value in current.items()
        if saved.get(name) != value
    )
