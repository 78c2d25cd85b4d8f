"""Remembers the DataModule states that each model in this process was trained with.

A model's ``load_from_checkpoint`` has no hook for anyone but the model, so this module wraps the function behind it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.nn.parameter import is_lazy

from lightning_data_kit.engine.progress.packages import pytorch_lightning, twins
from lightning_data_kit.engine.progress.saved_run import SavedRun
from lightning_data_kit.engine.progress.state import State

_KNOWN: weakref.WeakKeyDictionary[torch.nn.Module, tuple[list[int], list[State]]] = weakref.WeakKeyDictionary()


def remember_states(model: torch.nn.Module, states: list[State]) -> None:
    """Note what a model's present weights were trained with."""
    if states:
        _KNOWN[model] = _versions(model), states


def states_of(model: torch.nn.Module) -> list[State]:
    """Return what a model was trained with, or nothing if that is unknown or its weights have changed since."""
    versions, states = _KNOWN.get(model, (None, []))
    return states if states and versions == _versions(model) else []


def _versions(model: torch.nn.Module) -> list[int]:
    """Count the writes to each parameter, which loading other weights adds to."""
    return [it._version for it in model.parameters() if not (is_lazy(it) or it.is_inference())]


def _remembering(load_state: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_state)
    def load(cls: type, checkpoint: State, /, *args: Any, **kwargs: Any) -> Any:
        loaded = load_state(cls, checkpoint, *args, **kwargs)
        if isinstance(loaded, twins(pl.LightningModule)):
            remember_states(loaded, SavedRun(checkpoint).states)
        return loaded

    return load


for _package in (pl, pytorch_lightning):
    _package.core.saving._load_state = _remembering(_package.core.saving._load_state)
