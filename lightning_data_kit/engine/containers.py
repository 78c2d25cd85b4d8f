"""Arguments in any sequence or mapping, such as OmegaConf's and NumPy's, as lists and dicts."""

import collections
import numbers
import operator
import sys
import types
from collections.abc import Mapping, MappingView, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

MOST_ITEMS = 10_000
"""A longer list is taken for data, which is neither looked through nor saved."""

_SPLITS = ("val", "test")
_SETS = ("val_sets", "test_sets")
_SAMPLERS = ("sampler", "batch_sampler")
_MAPS = ("label_map", "weights")
DATA_ARGUMENTS = ("data", "annotations", "shards", "masks", "predict", *_SPLITS, *_SETS)

_ARRAYS = (np.ndarray, np.generic, torch.Tensor, pd.Index, pd.Series, pd.api.extensions.ExtensionArray)

# OmegaConf takes apart a dataclass in a config, as Hydra's lists are, and refuses fields with such unions.
if TYPE_CHECKING:
    PairOrNumber = tuple[float, float] | float
    PairOrCount = tuple[int, int] | int
    Pairs = Sequence[tuple[int, int]]
else:
    PairOrNumber = PairOrCount = Pairs = Any


def plain_argument(name: str, value: Any) -> Any:
    """Return an argument with its containers as lists, tuples and dicts. One that is plain already is not copied."""
    if name in _SETS and isinstance(value := _unwrapped(value), Mapping):
        return {key: _plain_data(data) for key, data in value.items()}
    if name in DATA_ARGUMENTS:
        return _plain_data(value)
    if name in (*_SAMPLERS, "storage_options"):  # weights that may be changed in place, and objects for fsspec
        return _unwrapped(value)
    return _plain(value.to_dict() if name in _MAPS and isinstance(value, pd.Series) else value)


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `plain_argument` of each."""
    return {name: plain_argument(name, value) for name, value in arguments.items()}


def for_saving(name: str, value: Any) -> Any:
    """Return the `plain_argument`, with ids, weights and sets as lists too."""
    value = plain_argument(name, value)
    is_listed = isinstance(value, range | set | frozenset) or (isinstance(value, _ARRAYS) and value.ndim > 0)
    if not is_listed or (name in DATA_ARGUMENTS and name not in _SPLITS) or len(value) > MOST_ITEMS:
        return value
    if name in _SPLITS and getattr(value, "ndim", 1) > 1:
        return value
    items = sorted(value, key=str) if isinstance(value, set | frozenset) else _plain(value)
    return items if name not in _SPLITS or all(isinstance(item, numbers.Integral) for item in items) else value


def is_config(value: Any, kind: str = "Container") -> bool:
    """Tell whether a value is OmegaConf's, which is never imported here."""
    return isinstance(value, getattr(sys.modules.get("omegaconf"), kind, ()))


def _unwrapped(value: Any) -> Any:
    """Return the list or dict of a container that no dataset is."""
    if is_config(value):
        omegaconf = sys.modules["omegaconf"]
        objects = omegaconf.SCMode.INSTANTIATE  # a config holds a dataclass, such as an Augment, taken apart
        return omegaconf.OmegaConf.to_container(
            value, resolve=True, throw_on_missing=True, structured_config_mode=objects
        )
    if type(value) in (types.MappingProxyType, collections.ChainMap, collections.UserDict):
        return dict(value)
    if isinstance(value, MappingView) or type(value) in (collections.deque, collections.UserList):
        return list(value)
    return value


def _plain(value: Any) -> Any:
    value = _unwrapped(value)
    if isinstance(value, str | bytes) and not isinstance(value, np.generic):
        return value
    if callable(value) or hasattr(value, "_fields"):  # a transform or a named tuple, which is more than its items
        return value
    if isinstance(value, _ARRAYS):
        return value if value.dtype in (np.dtype("M8[ns]"), np.dtype("m8[ns]")) else _plain(value.tolist())
    if isinstance(value, Mapping):
        keys, items = _plain(list(value)), _plain(list(value.values()))
        is_same = type(value) is dict and all(map(operator.is_, [*keys, *items], [*value, *value.values()]))
        return value if is_same else dict(zip(keys, items, strict=True))
    if isinstance(value, Sequence):
        return _with_items(value, list(map(_plain, value)))
    return value


def _plain_data(value: Any) -> Any:
    """Unwrap files and parts, and leave datasets as they are."""
    value = _unwrapped(value)
    if isinstance(value, np.ndarray | pd.Index) and value.ndim == 1 and 0 < len(value) <= MOST_ITEMS:
        return value.tolist() if all(isinstance(item, str) for item in value) else value
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return _with_items(value, list(map(_unwrapped, value)))
    return value


def _with_items(given: Sequence[Any], items: list[Any]) -> Any:
    if type(given) in (list, tuple) and all(map(operator.is_, items, given)):
        return given
    return tuple(items) if isinstance(given, tuple) else items
