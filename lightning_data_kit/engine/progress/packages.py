"""Lightning comes as two packages with the same code, ``lightning.pytorch`` and ``pytorch_lightning``.

Neither knows the other's classes. The library names those of the first, and finds their twins here.
"""

import functools
import importlib
import logging
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch as pl

from lightning_data_kit.messages.logs import keeping_loggers, passes_lightning_levels

with keeping_loggers():
    import pytorch_lightning

for _package in (pl, pytorch_lightning):  # both write to one of these
    logging.getLogger(f"{_package.__name__}.utilities.rank_zero").addFilter(passes_lightning_levels)

T = TypeVar("T")


@functools.cache
def twins(*originals: Any) -> tuple[Any, ...]:
    """Return classes or functions, and after them the same of ``pytorch_lightning`` for those that are Lightning's."""
    return *originals, *(_twin(it) for it in originals if it.__module__.startswith("lightning."))


def _twin(original: Any) -> Any:
    home = original.__module__.replace("lightning.pytorch", "pytorch_lightning")
    return getattr(importlib.import_module(home.replace("lightning.fabric", "lightning_fabric")), original.__name__)


def twin_for(trainer: object, original: T) -> T:
    """Return one of Lightning's classes or functions as the package of a Trainer, or of its class, has it."""
    trainer_class = trainer if isinstance(trainer, type) else type(trainer)
    twin: T = twins(original)[issubclass(trainer_class, pytorch_lightning.Trainer)]
    return twin


if TYPE_CHECKING:  # to a type checker, one base's annotations would contradict the other's
    _Twin = Any
else:
    _Twin = pytorch_lightning.Callback


class Callback(pl.Callback, _Twin):
    """A callback for the Trainer of either package."""
