"""Makes a new value for a constructor's argument take effect, or refuses it. A subclass's own arguments count too.

Loaders take up a change at their next pass. An argument of the library's that none of a `Kind`'s three sets lists
decides what is read and fitted, so it starts a new experiment, and is refused in the middle of a fit.
"""

import functools
import os
import weakref
from typing import Any

import lightning.pytorch as pl

from lightning_data_kit.engine import curriculum
from lightning_data_kit.engine.constructors import accepted, is_ours, own_parameters
from lightning_data_kit.engine.hyperparameters import saved_arguments
from lightning_data_kit.engine.progress.internals import call_stack
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.splits import SPLITS, argument_of
from lightning_data_kit.engine.selection.splitting import SPLIT_SETTINGS, is_separate
from lightning_data_kit.errors import DataError

_SPLIT_OF_ARGUMENT = {argument_of(split): split for split in SPLITS}
_RIVALS = {"batch_size": "global_batch_size", "global_batch_size": "batch_size"}


def follow_assignment(run: Run, name: str, value: Any) -> Any:
    """Get a run ready for an attribute that is about to be set on its DataModule, and return the value to set."""
    if _arguments_of(type(run.module).__mro__).get(name) and not _running_methods(run.module):
        value = accepted(run.module, name, value)
    _follow(run, name, value)
    run.chosen |= {name}
    return value


def _follow(run: Run, name: str, value: Any) -> None:
    module = run.module
    arguments, attributes = _arguments_of(type(module).__mro__), vars(module)
    is_fixed = (name in run.kind.fixed_arguments or name in ("val_sets", "test_sets")) and arguments[name]
    if name not in arguments or not (is_fixed or name in attributes) or _is_same(attributes.get(name, run), value):
        return
    if "read" in (callers := _running_methods(module)):
        return
    if is_fixed and not callers:
        raise DataError(f"{name} cannot be changed once a {type(module).__name__} is built. Build another.")
    if not is_fixed:
        is_training = _is_training(run.owner[0] if run.owner else run)
        _forget_what_follows(run, name, value, is_own=not arguments[name])
        if is_training:
            run.set_in_training = curriculum.noted(run.set_in_training, module, name, value)
    if name in _RIVALS and value is not None:
        setattr(module, _RIVALS[name], None)
    if "__init__" not in callers:
        run.changes += (name,)
    if not callers:
        _save_argument(run, name, value)


def _is_training(run: Run) -> bool:
    """Tell whether a fit, or a loop of the user's own, has begun to train and may go on."""
    if run.driver is None:
        return run.clock.latest is not None
    return run.driver.is_running and run.driver.stage == "fit" and run.driver.epochs is not None


def _forget_what_follows(run: Run, name: str, value: Any, is_own: bool) -> None:
    if name == "seed":
        run.given_seed = None
    if name in run.kind.loading_arguments:
        return
    is_split = name in SPLIT_SETTINGS or name in _SPLIT_OF_ARGUMENT
    leader = run.owner[0] if run.owner and run.owner[0].driver and not run.running else run  # which the Trainer ran
    is_fitting = (driver := leader.running) is not None and driver.epochs is not None and driver.stage == "fit"
    same_model = not is_split and (is_own or name in run.kind.sample_arguments)
    if is_fitting and not (is_split or same_model):
        raise DataError(f"{name} decides what is read and fitted, so it cannot be changed in the middle of a fit.")
    to_score = name == "predict" or (name in ("val", "test") and is_separate(value) and leader.driver)
    keeps_checkpoint = run.saved is not None and not (is_split and leader.driver)
    if is_fitting or (leader.training_epochs and same_model):
        run.earlier = run.splits_so_far()
    elif not (to_score or keeps_checkpoint):
        before = run.superseded
        if leader.driver and leader.driver.epochs and not before:
            before = weakref.ref(leader.driver.trainer.lightning_module), run.state()
        for each in {run, leader}:
            each.start_over()
        run.superseded = before
    run.forget_splits()
    kept = (split for split in run.sources if is_split and split != _SPLIT_OF_ARGUMENT.get(name))
    run.sources = {split: run.sources[split] for split in kept}
    run.summaries = {topic: text for topic, text in run.summaries.items() if topic in run.sources}


def _save_argument(run: Run, name: str, value: Any) -> None:
    """Put the new value in the hyperparameters, from which a checkpoint rebuilds the DataModule."""
    parameters = own_parameters(type(run.module))
    name = next(iter(parameters), name) if name == "data" else name
    if name in parameters or any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
        kept, left_out = saved_arguments(run.module, {name: value})
        run.module.hparams.pop(name, None)
        run.module.hparams.update(kept)
        run.unsaved = run.unsaved - {name} | left_out
        run.not_given_again -= {name}


def _running_methods(module: Any) -> set[str]:
    """Return the methods of a DataModule that this call is made from."""
    methods = (frame for frame in call_stack() if "self" in frame.f_code.co_varnames[:1])
    return {frame.f_code.co_name for frame in methods if frame.f_locals.get("self") is module} - {"__setattr__"}


@functools.cache
def _arguments_of(bases: tuple[Any, ...]) -> dict[str, bool]:
    """Return the arguments of a class and its bases, and whether each is the library's."""
    found: dict[str, bool] = {}
    for base in bases:
        if issubclass(base, pl.LightningDataModule) and "__init__" in vars(base):
            found |= dict.fromkeys(own_parameters(base), is_ours(base))
    return found


def _is_same(old: Any, new: Any) -> bool:
    """Tell whether a value is no change. A list or a dataset may have been changed in place."""
    return isinstance(old, str | int | float | os.PathLike | None) and type(old) is type(new) and bool(old == new)
