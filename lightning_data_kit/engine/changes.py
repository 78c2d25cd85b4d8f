"""The part of `DataModule` that makes a new value for an argument take effect, or refuses it."""

import copy
import functools
import inspect
import os
from typing import Any, ClassVar

from lightning_data_kit.engine.arguments import savable
from lightning_data_kit.engine.checkpointing import Checkpointing
from lightning_data_kit.engine.reading import SPLIT_SETTINGS
from lightning_data_kit.engine.selection.splitting import is_separate
from lightning_data_kit.errors import DataError

_SPLIT_OF_ARGUMENT = {"data": "train", "val": "val", "test": "test", "predict": "predict"}
_RIVALS = {"batch_size": "global_batch_size", "global_batch_size": "batch_size"}


class Changing(Checkpointing):
    """Follows assignments to the constructor's arguments, a subclass's own included.

    Loaders take up a change at their next pass. An argument of the library's that none of these sets lists decides
    what is read and fitted, so it starts a new experiment, and is refused in the middle of a fit.

    Attributes:
        _loading_arguments: Those that only decide how batches are made.
        _sample_arguments: Those with which the data is read again, for the same model. A subclass's own are such.
        _fixed_arguments: Those that only the constructor takes.
    """

    _loading_arguments: ClassVar[frozenset[str]] = frozenset()
    _sample_arguments: ClassVar[frozenset[str]] = frozenset()
    _fixed_arguments: ClassVar[frozenset[str]] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        arguments, attributes = _arguments_of(type(self).__mro__), vars(self)
        is_fixed = name in self._fixed_arguments and arguments[name]
        is_change = name in arguments and (is_fixed or name in attributes) and "_changes" in attributes
        if not is_change or _is_same(attributes.get(name, self), value) or "read" in (callers := self._own_callers()):
            super().__setattr__(name, value)
            return
        if is_fixed and not callers:
            raise DataError(f"{name} cannot be changed once a {type(self).__name__} is built. Build another.")
        if not is_fixed:
            self._forget_what_follows(name, value, is_own=not arguments[name])
        super().__setattr__(name, value)
        if name in _RIVALS and value is not None:
            setattr(self, _RIVALS[name], None)
        if "__init__" not in callers:
            self._changes += (name,)
        if not callers:
            self._save_argument(name, value)

    def _forget_what_follows(self, name: str, value: Any, is_own: bool) -> None:
        if name == "seed":
            self._run.seed = None
        if name in self._loading_arguments:
            return
        link, is_split = self._run.running_link, name in SPLIT_SETTINGS or name in _SPLIT_OF_ARGUMENT
        is_fitting = link is not None and link.schedule is not None and link.trainer.state.fn == "fit"
        same_model = not is_split and (is_own or name in self._sample_arguments)
        if is_fitting and not (is_split or same_model):
            raise DataError(f"{name} decides what is read and fitted, so it cannot be changed in the middle of a fit.")
        to_score = name == "predict" or (name in ("val", "test") and is_separate(value) and self._run.link)
        if is_fitting or (self._run.schedule is not None and same_model):
            self._earlier = self._parts.state
        elif is_split and not to_score and (self._saved is None or self._run.link):
            self._saved = self._earlier = self._learned_cache = None
        elif not is_split and self._saved is None:
            self._earlier = self._learned_cache = None
        vars(self).pop("_parts", None)
        kept = (split for split in self._sources if is_split and split != _SPLIT_OF_ARGUMENT.get(name))
        self._sources = {split: self._sources[split] for split in kept}

    def _save_argument(self, name: str, value: Any) -> None:
        """Put the new value in the hyperparameters, from which a checkpoint rebuilds the DataModule."""
        parameters = inspect.signature(type(self)).parameters
        name = next(iter(parameters), name) if name == "data" else name
        if name in parameters or any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
            kept, left_out = savable({name: value})
            self._hparams = copy.copy(self.hparams)  # which copies of this DataModule share
            self._hparams.pop(name, None)
            self._hparams.update(kept)
            self._unsaved = self._unsaved - {name} | left_out
            self._not_given_again = self._not_given_again - {name}

    def _own_callers(self) -> set[str]:
        """Return the methods of this DataModule that are running."""
        frame, names = inspect.currentframe(), set()
        while frame := frame and frame.f_back:
            if "self" in frame.f_code.co_varnames[:1] and frame.f_locals.get("self") is self:
                names.add(frame.f_code.co_name)
        return names - {"__setattr__"}


@functools.cache
def _arguments_of(bases: tuple[Any, ...]) -> dict[str, bool]:
    """Return the arguments of a class and its bases, and whether each is the library's."""
    found: dict[str, bool] = {}
    for base in bases:
        if issubclass(base, Changing) and "__init__" in vars(base):
            is_ours = base.__module__.startswith("lightning_data_kit.")
            found |= dict.fromkeys(list(inspect.signature(base.__init__).parameters)[1:], is_ours)
    return found


def _is_same(old: Any, new: Any) -> bool:
    """Tell whether a value is no change. A list or a dataset may have been changed in place."""
    return isinstance(old, str | int | float | os.PathLike | None) and type(old) is type(new) and bool(old == new)
