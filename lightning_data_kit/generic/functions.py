"""Give the user's own function the part of a tuple that it was written for."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform, returned
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.draws import Draws
from lightning_data_kit.generic.generators import reachable
from lightning_data_kit.vision.spatial import image_size, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.adapters import library_of
from lightning_data_kit.vision.transforms.traits import may_move

_FOR_EACH_ITEM = "It is given only the first item. Give it a parameter for each item, as in lambda image, target: ..."


class OnSample(Transform):
    """The user's own function of a sample.

    Of a tuple, a function with several required parameters gets the items. One with a single parameter gets the first
    item, as torchvision's ``transform`` does, unless it fails on that or takes the tuple apart itself.
    """

    takes_rng = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._form: str | None = "items" if _required_parameters(function) > 1 else None
        self.moves = any(map(_moves_pixels, reachable([function])))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        function, form = self._function, self._form
        if type(sample) is not tuple and not _is_pair(sample):
            return returned(function(sample), function)
        if form is None:
            form = self._form = self._form_for(sample)
        if form in ("items", "whole"):
            return returned(function(*sample) if form == "items" else function(sample), function)
        if self.moves:
            others = spatial_fields(sample, image_size(sample[0]), getattr(sample, "_fields", [0])[:1])
            refuse_left_behind(others, getattr(function, "__name__", type(function).__name__), _FOR_EACH_ITEM)
        result = returned(function(sample[0]), function)
        if form == "first" and isinstance(result, tuple):
            raise DataError(
                f"It is unclear whether {function} is for a sample or for its first item. Give it a parameter for "
                "each item of the sample."
            )
        return (result, *sample[1:]) if type(sample) is tuple else replaced(sample, result)

    def _form_for(self, sample: Any) -> str | None:
        """Return what the function is to be given, or ``None`` if it leaves this sample alone either way."""
        first = copied(sample[0])
        result = self._trial(first)
        if result is None:
            return "whole" if self._trial(copied(sample)) is not None else None
        if result is not first and not _has_fields(result):
            return "first"
        watched = _watched(copied(sample))
        whole = self._trial(watched)
        if watched.taken_apart and whole is not None:
            return "whole"
        return None if result is first and whole is watched else "views"  # such as two crops, or a tokeniser's dict

    def _trial(self, value: Any) -> Any:
        """Return what the function makes of a value, with the draws that the real call will have, or ``None``."""
        with Draws([self._function]).borrowed():
            try:
                return self._function(value)
            except Exception:
                return None


class _Watched:
    """Notes whether a tuple or a list is indexed or unpacked. torchvision's transforms do not look into a subclass."""

    taken_apart = False

    def __getitem__(self, index: Any) -> Any:
        self.taken_apart |= not isinstance(index, slice)
        return super().__getitem__(index)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        self.taken_apart = True
        return super().__iter__()  # type: ignore[misc]


class _WatchedTuple(_Watched, tuple): ...


class _WatchedList(_Watched, list): ...


def _watched(sample: Any) -> _Watched:
    return _WatchedList(sample) if isinstance(sample, list) else _WatchedTuple(sample)


def replaced(sample: Any, *first: Any) -> Any:
    """Return a tuple with other first items."""
    items = (*first, *sample[len(first) :])
    return sample._make(items) if hasattr(sample, "_make") else items


def _is_pair(sample: Any) -> bool:
    """Tell a tuple of fields from a list that is one value, such as token ids."""
    if isinstance(sample, tuple):
        return bool(sample)
    return isinstance(sample, list) and bool(sample) and not isinstance(sample[0], int | float | str)


def _has_fields(value: Any) -> bool:
    return _is_pair(value) or isinstance(value, Mapping)


def _moves_pixels(value: Any) -> bool:
    """Tell an image transform that is known to move pixels from any other object."""
    if isinstance(value, Transform):
        return value.moves
    is_known = library_of(value) and callable(value) and not hasattr(value, "transforms")
    return bool(is_known and type(value).__name__ != "Lambda" and may_move(value))


def _required_parameters(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):  # a built-in
        return 1
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.parameters.values())
