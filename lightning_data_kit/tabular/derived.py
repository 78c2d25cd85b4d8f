"""Keeps what is made from a table and its fitted state for as long as those stay the same."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Derived:
    """Results by name. A pickle of it is empty."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[tuple[object, ...], Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Derived, ()

    def get(self, name: str, build: Callable[..., T], *arguments: object) -> T:
        """Return ``build(*arguments)``, which is kept under a name until an argument is another object."""
        if name not in self._kept or any(map(operator.is_not, self._kept[name][0], arguments)):
            self._kept.pop(name, None)  # so that memory need not hold both
            self._kept[name] = arguments, build(*arguments)
        return cast(T, self._kept[name][1])
