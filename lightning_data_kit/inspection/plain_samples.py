"""What can be inferred about a sample of no known kind: its inputs and its class."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.content import content_digest

_LABEL_FIELDS = ("label", "cls", "target")
_ID_FIELDS = ("id", "idx", "index", "__key__", "__url__")
_MOST_FIELDS = 12


def content_hash(value: Any) -> np.uint64:
    """Hash a value's content."""
    return np.uint64(int(content_digest(value), 16))


def class_of(sample: Any) -> dict[Any, int]:
    """Count the class of a pair, or of a dict with a label, if it has one."""
    label = sample[1] if isinstance(sample, tuple | list) and len(sample) == 2 else None
    if isinstance(sample, Mapping):
        label = next((sample[name] for name in _LABEL_FIELDS if name in sample), None)
    return {label: 1} if isinstance(label := _scalar(label), numbers.Integral | str) else {}


def inputs_of(sample: Any) -> Any:
    """Return a sample without its label and its number. A pair such as (user, item) is all input."""
    if isinstance(sample, Mapping):
        return {name: value for name, value in sample.items() if name not in _LABEL_FIELDS + _ID_FIELDS} or sample
    is_pair = isinstance(sample, tuple) and len(sample) == 2
    return sample[0] if is_pair and not isinstance(_scalar(sample[0]), numbers.Integral) else sample


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def fields_of(sample: Any) -> dict[str, Any]:
    """Return the first fields of a dict, a tuple or a lone value, by name."""
    if isinstance(sample, tuple | list) and len(sample) <= _MOST_FIELDS:
        return {f"field {place}": value for place, value in enumerate(sample)}
    named = sample.items() if isinstance(sample, Mapping) else [("sample", sample)]
    return {str(name): value for name, value in itertools.islice(named, _MOST_FIELDS) if name not in _ID_FIELDS}


def measures(sample: Any) -> dict[str, float | str]:
    """Return what the overview draws of each field: a number itself, a length, or an array's shape."""
    found: dict[str, float | str] = {}
    for name, value in fields_of(sample).items():
        if isinstance(value := _scalar(value), numbers.Real):
            found[name] = float(value)
        elif isinstance(value, str | bytes | list | tuple):
            found[f"{name}: length"] = len(value)
        elif isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False):
            found[f"{name}: shape"] = str(list(value.shape))
    return found
