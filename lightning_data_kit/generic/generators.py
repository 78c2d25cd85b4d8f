"""Find the random generators that the user's code keeps for itself, which seeding the global ones does not reach."""

import contextlib
import functools
import random
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ENTRY_POINTS = ("__getitem__", "__iter__", "__next__", "__call__", "forward")
_DEEPEST = 6  # references, from the nearest dataset
_MOST_ITEMS = 64  # a longer list is data


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Return these datasets or functions and what they use: attributes, closures, and the globals that they name."""
    found: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> None:
        if id(value) not in found:
            found[id(value)] = value
            depth = _DEEPEST if Dataset in type(value).__mro__ else depth
            for inner in _used_by(value) if depth else ():
                visit(inner, depth - 1)

    for root in roots:
        visit(root, _DEEPEST)
    return list(found.values())


def is_generator(value: Any) -> bool:
    """Tell whether this is a generator that can be seeded, other than the global ones."""
    is_global = value is torch.default_generator or value is np.random.random.__self__  # type: ignore[attr-defined]
    return isinstance(value, _KINDS) and not (is_global or isinstance(value, random.SystemRandom))


def is_seedable(value: Any) -> bool:
    """Tell whether this is a generator or an albumentations transform."""
    return is_generator(value) or hasattr(type(value), "set_random_state")


def reseed(value: Any, key: int) -> None:
    """Seed a generator or an albumentations transform in place."""
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(key).state
    elif isinstance(value, torch.Generator):
        value.manual_seed(key)
    elif isinstance(value, np.random.RandomState | random.Random):
        value.seed(key >> 32)
    else:
        value.set_random_state(np.random.default_rng(key), random.Random(key))


def state_of(generator: Any) -> Any:
    """Return a generator's state."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def swap_state(generator: Any, state: Any) -> Any:
    """Put a generator in a state, and return the one that it had."""
    before = state_of(generator)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
    return before


def _used_by(value: Any) -> list[Any]:
    if isinstance(value, type | ModuleType) or is_seedable(value):
        return []
    if type(value) in (list, tuple, dict):
        return [] if len(value) > _MOST_ITEMS else list(value.values() if type(value) is dict else value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        codes = [value.__code__, *(inner for inner in value.__code__.co_consts if hasattr(inner, "co_names"))]
        used = [value.__globals__.get(name) for code in codes for name in code.co_names]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                used.append(cell.cell_contents)
        return [*used, *(value.__defaults__ or ())]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(type(value), name, None) for name in _ENTRY_POINTS)]
