"""Finds how far Lightning had got in calling a hook when a checkpoint was saved, and calls the rest."""

from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.trainer import call

from lightning_data_kit.engine.progress.packages import twins

BATCH_END, VALIDATION_END, EPOCH_END = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"


def listeners(trainer: pl.Trainer, hook_name: str) -> list[Any]:
    """Return the callbacks and the LightningModule, in the order in which Lightning calls this hook on them."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    last = [callback for callback in callbacks if hook_name == EPOCH_END and is_monitoring(callback)]
    return [*(callback for callback in callbacks if callback not in last), trainer.lightning_module, *last]


def is_monitoring(listener: Any) -> bool:
    """Tell whether this is a callback that acts on logged metrics."""
    return isinstance(listener, twins(EarlyStopping, Checkpoint))


def call_hook(trainer: pl.Trainer, hook_name: str, callback: Any, *arguments: Any) -> None:
    """Call a hook on one listener, which may use ``self.log`` in it."""
    model = trainer.lightning_module
    before, model._current_fx_name = model._current_fx_name, hook_name
    try:
        getattr(callback, hook_name)(*(() if callback is model else (trainer, model)), *arguments)
    finally:
        model._current_fx_name = before


_CALLERS = {it.__code__ for it in twins(call._call_callback_hooks, call._call_lightning_module_hook, call_hook)}


def running_listener(trainer: pl.Trainer, hook_name: str, frames: Iterable[FrameType]) -> Any:
    """Return the listener that these frames have called the hook on, or ``None``."""
    for frame in frames:
        if frame.f_code in _CALLERS and frame.f_locals["hook_name"] == hook_name:
            return frame.f_locals.get("callback", trainer.lightning_module)
    return None


def names_from(trainer: pl.Trainer, hook_name: str, listener: Any) -> list[str]:
    """Name a listener and those that are called after it."""
    everyone = listeners(trainer, hook_name)
    first = next((index for index, each in enumerate(everyone) if each is listener), len(everyone))
    return [_name(each) for each in everyone[first:]]


def named(trainer: pl.Trainer, hook_name: str, names: list[str]) -> list[Any]:
    """Return those of this Trainer's listeners that `names_from` named. Of several with one name, the last count."""
    left, found = Counter(names), []
    for listener in reversed(listeners(trainer, hook_name)):
        left[_name(listener)] -= 1
        if left[_name(listener)] >= 0:
            found.append(listener)
    return found[::-1]


def _name(listener: Any) -> str:
    return listener.state_key if isinstance(listener, twins(pl.Callback)) else "LightningModule"
