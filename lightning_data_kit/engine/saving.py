"""What a run puts in a checkpoint, and the arguments that it takes from one."""

import copy
from typing import Any, cast

from lightning_data_kit.engine import curriculum, preprocessing
from lightning_data_kit.engine.progress import state as states
from lightning_data_kit.engine.progress.internals import starting_checkpoint
from lightning_data_kit.engine.progress.state import State


def state_of(run: Any) -> State:
    """Return all that a checkpoint holds. A restored run that has read nothing hands on what it was given."""
    if run.saved is not None and "train" not in run.sources and run.training_epochs is None:
        return cast(State, copy.copy(run.saved))
    position = position_in(run)
    return {
        "format": states.FORMAT,
        "version": states.VERSION,
        "class": type(run.module).__qualname__,
        "seed": run.seed,
        "unsaved": sorted(run.unsaved),
        "learned": run.fitted(),
        "position": position,
        **run.identity(),
        **run.splits.state,
        **run.kind.extra_state(position),
        **preprocessing.recorded(run.kind),
        **({"set_in_training": run.set_in_training} if run.set_in_training else {}),
    }


def position_in(run: Any) -> State | None:
    """Return the place to resume at, which is the restored one until something has been run."""
    latest = run.clock.latest
    if run.driver and (run.driver.is_running or run.driver.epochs or latest is None):
        return cast(State | None, run.driver.position())
    if latest is None:
        return cast(State | None, run.saved and run.saved["position"])
    return states.saved_position(latest.epochs, latest.epochs.after(latest.start, latest.taken))


def take_up_arguments(run: Any, state: State) -> None:
    """Set what a saved run had set, to go on training, or else the sizes that it was evaluated at."""
    changed = states.checked_format(state).get("set_in_training", {})
    driver = (run.owner[0] if run.owner else run).running
    if driver is None or driver.stage == "fit":
        curriculum.take_up(changed, run.set_in_training, run.module)
        return
    is_older = "preprocessing" not in state and not run.owner
    hparams = starting_checkpoint(driver.trainer).get("datamodule_hyper_parameters", {}) if is_older else {}
    preprocessing.take_over(run, state, hparams)
