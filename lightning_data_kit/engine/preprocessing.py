"""The record, in a checkpoint, of how evaluation turns an input into a batch.

It has the ``task``, the ``arguments`` that decide such a batch, and under ``needs`` the names of the arguments and
hooks that also do, but are no plain values.
"""

from collections.abc import Set
from typing import Any

from lightning_data_kit.engine.arguments import savable
from lightning_data_kit.engine.kind import Kind
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.messages import warn

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_FROM_THE_DATA = ("reads_files", "full_16_bits", "decimal")
_CHECKED_ELSEWHERE = {"eval_transforms", "normalize"}


def recorded(kind: Kind) -> State:
    """Return the state's entry, if the kind can be served."""
    if kind.served_as is None:
        return {}
    arguments, unsaved = savable(kind.preprocessing_arguments())
    if arguments.get("eval_transforms"):  # a description of transforms is code to import
        unsaved.add("eval_transforms")
        del arguments["eval_transforms"]
    hooks = [*kind.own_hooks(), *(hook for hook in TRANSFER_HOOKS if _is_replaced(kind.module, hook))]
    return {"preprocessing": {"task": kind.served_as, "arguments": arguments, "needs": sorted({*unsaved, *hooks})}}


def preprocessing_state(run: Any) -> State:
    """Return a run's state with a record of its arguments as they are now. A restored one needs no training data."""
    state: State = run.state()
    if "train" in run.sources or not (record := recorded(run.kind).get("preprocessing")):
        return state
    saved = state.get("preprocessing", {}).get("arguments", {})
    record["arguments"] |= {name: saved[name] for name in _FROM_THE_DATA if name in saved}
    return state | {"preprocessing": record, "learned": run.fitted()}


def take_over(run: Any, state: State, hparams: State) -> None:
    """Give a checkpoint's sizes to an untrained DataModule that was given none. Warn of other differences.

    Args:
        hparams: The checkpoint's hyperparameters, which stand in for the record that an older state lacks.
    """
    kind = run.kind
    record = state.get("preprocessing") or {"task": kind.served_as, "arguments": hparams.get("init_args", hparams)}
    if record["task"] != kind.served_as:
        return
    saved, theirs, ours = _differing(kind, record, _CHECKED_ELSEWHERE)
    if saved and run.training_epochs is None and saved.keys() <= kind.loading_arguments - run.chosen:
        warn(f"Using the checkpoint's {theirs} in place of {ours}. To keep that, pass it to the DataModule.")
        vars(run.module).update(saved)
        run.module.hparams.update({name: value for name, value in saved.items() if name in run.module.hparams})
    else:
        warn_of_differences(kind, record, _CHECKED_ELSEWHERE)


def warn_of_differences(kind: Kind, record: State, ignored: Set[str]) -> None:
    """Warn if evaluation batches are made otherwise than a record says."""
    saved, theirs, ours = _differing(kind, record, ignored)
    if saved:
        warn(
            f"The checkpoint was trained with {theirs}, but this DataModule evaluates with {ours}. Unless that is on "
            "purpose, pass the checkpoint's, or build the DataModule with load_from_checkpoint(path)."
        )


def _differing(kind: Kind, record: State, ignored: Set[str]) -> tuple[State, str, str]:
    """Return the record's arguments that differ from the kind's, and both sides as text."""
    now = savable(kind.preprocessing_arguments())[0]
    compared = now.keys() & {*kind.loading_arguments, *kind.sample_arguments, "normalize"} - ignored
    saved = {
        name: value
        for name, value in record["arguments"].items()
        if name in compared and _listed(now[name]) != _listed(value)
    }
    theirs, ours = (", ".join(f"{name}={values.get(name)!r}" for name in saved) for values in (saved, now))
    return saved, theirs, ours


def _is_replaced(module: Any, hook: str) -> bool:
    home = getattr(getattr(module, hook), "__module__", None) or ""
    return home.partition(".")[0] not in ("lightning", "pytorch_lightning", "lightning_data_kit")


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
