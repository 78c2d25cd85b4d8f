"""Constructor arguments as a checkpoint or a log may hold them: plain values, and no credentials."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.containers import MOST_ITEMS
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import redact


class _UnsavableError(Exception):
    pass


def savable(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the arguments that load under ``weights_only=True`` and hold no secret, and the names of the others."""
    kept, left_out = {}, set()
    for name, value in arguments.items():
        try:
            kept[name] = _plain(value, name)
        except _UnsavableError:
            left_out.add(name)
    return kept, left_out


def check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    """Refuse an argument that is none of its allowed values."""
    if value not in allowed:
        raise DataError(f"{name}={value!r} must be one of {', '.join(map(repr, allowed))}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse an argument that is neither ``None`` nor a large enough whole number."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise DataError(f"{name}={value!r} must be a whole number from {least} up.")


def shown(value: Any) -> str:
    """Describe an argument in a few words, without credentials."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if value is None or isinstance(value, str | int | float):
        return redact(repr(value))
    return str(getattr(value, "__name__", f"<{type(value).__name__}>"))


def without_secrets(value: Any, name: str = "") -> Any:
    """Return a value of a configuration with its credentials starred out."""
    if name == "storage_options" and isinstance(value, Mapping):
        return dict.fromkeys(value, "***")
    if isinstance(value, dict):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _plain(value: Any, name: Any = "") -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, np.generic):
        value = value.item()
    elif hasattr(type(value), "to_config"):
        value = value.to_config()
    if value is None or type(value) in (bool, int, float) or (type(value) is str and redact(value) == value):
        return value
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return type(value)(_plain(item) for item in value)
    if type(value) is dict and len(value) <= MOST_ITEMS and not (name == "storage_options" and value):
        return {_plain(key): _plain(item, key) for key, item in value.items()}
    raise _UnsavableError


def as_list(values: Any) -> list[Any]:
    """Return none, one or several values as a list."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]
