"""Call the user's own function with the part of a sample that its signature asks for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor, nn

from lightning_data_kit.engine.loading.assembler import error_message
from lightning_data_kit.engine.loading.transforms import Transform, returned
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.generators import reachable
from lightning_data_kit.vision.spatial import image_size, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.adapters import library_of
from lightning_data_kit.vision.transforms.traits import may_move

_FOR_EACH_ITEM = (
    "A function with one parameter is given only the first item of a tuple. To get the whole sample, give it a "
    "parameter for each item, as in lambda x, y: (f(x), y)."
)


class OnSample(Transform):
    """The user's own function of a sample.

    Of a tuple, a function with several required parameters, or with ``*items`` alone, gets the items. Any other gets
    the first item, as torchvision's ``transform`` does.
    """

    takes_rng = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._name = function, getattr(function, "__name__", type(function).__name__)
        self._takes_items = _takes_items(function)
        self.moves = any(map(_moves_pixels, reachable([function])))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        function = self._function
        if type(sample) is not tuple and not _has_items(sample):
            return returned(function(sample), function)
        if self._takes_items:
            return returned(function(*sample), function)
        if self.moves:
            others = spatial_fields(sample, image_size(sample[0]), getattr(sample, "_fields", [0])[:1])
            refuse_left_behind(others, self._name, _FOR_EACH_ITEM)
        try:
            result = function(sample[0])
        except Exception as error:
            raise DataError(f"{error_message(error)}\n{_FOR_EACH_ITEM}") from error
        if type(result) is not Tensor:
            self._check_views(returned(result, function), sample[0])
        if type(sample) is tuple and len(sample) == 2:  # the usual case, made quick
            return result, sample[1]
        return replaced(sample, result)

    def _check_views(self, result: Any, item: Any) -> None:
        """Refuse several results that are not views of the item, as from ``lambda s: (f(s[0]), s[1])``."""
        views = result.values() if isinstance(result, Mapping) else result if _has_items(result) else ()
        if any(_dimensions(view) < _dimensions(item) for view in views if not isinstance(view, PIL.Image.Image)):
            raise DataError(
                f"{self._name} returned a {type(result).__name__} with a member that has fewer dimensions than its "
                f"argument, as if it had taken a sample apart. {_FOR_EACH_ITEM}"
            )


def replaced(sample: Any, *first: Any) -> Any:
    """Return a tuple with other first items."""
    items = (*first, *sample[len(first) :])
    return sample._make(items) if hasattr(sample, "_make") else items


def _has_items(value: Any) -> bool:
    """Tell a tuple or list of fields from a list that is one value, such as token ids."""
    if isinstance(value, tuple):
        return bool(value)
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int | float | str)


def _dimensions(value: Any) -> int:
    """Return an array's ``ndim``. A list or a text counts as 1, and a single character as 0."""
    if isinstance(value, str):
        return int(len(value) != 1)
    return 1 if isinstance(value, bytes | list | tuple | Mapping) else getattr(value, "ndim", 0)


def _moves_pixels(value: Any) -> bool:
    """Tell an image transform that is known to move pixels from any other object."""
    if isinstance(value, Transform):
        return value.moves
    is_known = library_of(value) and callable(value) and not hasattr(value, "transforms")
    return bool(is_known and type(value).__name__ != "Lambda" and may_move(value))


def _takes_items(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):  # a built-in
        return False
    parameters = signature.parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(required) > 1 or [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL]
