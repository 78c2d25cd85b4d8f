"""What a run starts from: the DataModule states in its checkpoint, or the end of the Trainer's last fit."""

from dataclasses import dataclass
from typing import Any

from lightning_data_kit.engine.progress.fit_progress import FitSnapshot
from lightning_data_kit.engine.progress.internals import FitPosition, check_counters, internals
from lightning_data_kit.engine.progress.state import FORMAT, State, find_state
from lightning_data_kit.engine.run import Run

KEY = f"{FORMAT}_run"
"""Where a checkpoint holds the `FitSnapshot`, and the states of the DataModules that are not the Trainer's own."""


class SavedRun:
    """The part of a checkpoint that is for this library.

    Attributes:
        states: Those of its DataModules, the Trainer's own first.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._own = checkpoint.get(KEY, {})
        self._loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
        self._taken: set[int] = set()
        # A weights-only checkpoint skips the callbacks, but Lightning asks the training loaders for their states.
        of_loaders = self._loop.get("state_dict", {}).get("combined_loader", [])
        others = self._own.get("states", [it for it in of_loaders if isinstance(it, dict) and find_state({"": it})])
        first = find_state(checkpoint)
        self.states: list[State] = [first, *others] if first else others

    def take(self, state: State) -> State:
        """Give a state to a DataModule, and with it any copy of that state."""
        self._taken |= {id(each) for each in self.states if _likeness(each, state) == _likeness(state, state)}
        return state

    def take_for(self, run: Run) -> State | None:
        """Return the state that a DataModule saved: of its class and not taken, the one most like it."""
        names = {cls.__qualname__ for cls in type(run.module).__mro__}
        free = [each for each in self.states if id(each) not in self._taken]
        fitting = [each for each in free if each["class"] in names]
        if len({(each["class"], repr(each["data"])) for each in self.states}) == 1 == len(fitting) or not fitting:
            found = fitting[:1]  # without a look at the training data, which prediction does not need
        else:
            identity = run.identity()
            found = [max(fitting, key=lambda each: _likeness(each, identity))]
        self._taken.update(map(id, found))
        return found[0] if found else None

    def snapshot(self) -> FitSnapshot | None:
        """Return the state of the fit, or ``None`` if no DataModule has a position in it."""
        positions = [state["position"] for state in self.states if state["position"]]
        if not positions:
            return None
        check_counters(self._loop)
        if self._own.get("fit"):
            return FitSnapshot.from_dict(self._own["fit"])
        with internals():  # a checkpoint with no more than the positions
            first = min(positions, key=lambda position: position["epoch"])
            batch, total = (self._loop["epoch_loop.batch_progress"][part]["processed"] for part in ("current", "total"))
        return FitSnapshot(
            FitPosition(first["epoch"], max(batch, 1) if first["offset"] else 0, first["batches"] or total)
        )


def _likeness(first: State, second: State) -> list[bool]:
    return [first[part] == second[part] for part in ("data", "split_settings", "splits", "order_settings")]


@dataclass
class StoppedFit:
    """A fit that ended before its epochs did, and that another ``fit`` on the same Trainer goes on with."""

    snapshot: FitSnapshot
    positions: list[tuple[State, State]]  # for each training loader, the identity of its data and its saved position
    model: Any
    global_step: int
    optimizer_settings: str | None  # as they were configured; None unless max_steps stopped it
    optimizers: list[Any]
