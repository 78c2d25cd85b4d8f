"""Copy a sample, so that neither an in-place transform nor a stream that reuses a buffer can change it."""

import copy
import dataclasses
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
from torch import Tensor

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
_LARGE = 4 << 20  # bytes


def copied(value: Any) -> Any:
    """Return a sample with copies of its tensors, arrays and images, and of the containers that hold them.

    A large array that is read-only, such as a memory map, is not copied, and nor is an object of an unknown class.
    """
    kind = type(value)
    if kind is tuple:
        if len(value) == 2:  # the usual sample, without the cost of a loop or of further calls
            item, label = value
            item = item.clone() if type(item) is Tensor and not item.requires_grad else copied(item)
            return item, label if type(label) is int else copied(label)
        return tuple([item if type(item) in _IMMUTABLE else copied(item) for item in value])
    if kind in _IMMUTABLE:
        return value
    if kind is Tensor or isinstance(value, Tensor):  # the first test is much the quicker
        return (value.detach() if value.requires_grad else value).clone()
    if isinstance(value, np.ndarray):
        return value.copy("K") if value.flags.writeable or value.nbytes < _LARGE else value
    if kind is dict:
        return {name: item if type(item) in _IMMUTABLE else copied(item) for name, item in value.items()}
    if kind is list:
        return value.copy() if _IMMUTABLE.issuperset(map(type, value)) else list(map(copied, value))
    return _copied_object(value)


def _copied_object(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, PIL.Image.Image):
        return _copied_image(value)
    if isinstance(value, set | bytearray | pd.DataFrame | pd.Series):
        return value.copy()
    if hasattr(kind, "_make"):  # a named tuple
        return value._make(map(copied, value))
    if hasattr(kind, "clone") and hasattr(kind, "to"):  # a holder of tensors, such as a graph or a TensorDict
        return value.clone()
    if isinstance(value, MutableMapping) and (isinstance(value, dict) or hasattr(kind, "__copy__")):
        value = copy.copy(value)
        for name, item in list(value.items()):
            value[name] = copied(item)
    elif dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
        value = copy.copy(value)
        for name in list(getattr(value, "__dict__", None) or getattr(kind, "__slots__", ())):
            object.__setattr__(value, name, copied(getattr(value, name)))
    return value


def _copied_image(image: PIL.Image.Image) -> PIL.Image.Image:
    if getattr(image, "is_animated", False):  # a copy would hold one frame
        return image
    duplicate = image.copy()
    vars(duplicate).update({name: getattr(image, name) for name in ("format", "filename") if hasattr(image, name)})
    return duplicate
