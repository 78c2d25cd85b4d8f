"""An endless order that goes on from epoch to epoch."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any


class Cursor:
    """Keeps an order open between the stretches that are read of it. A copy starts closed."""

    def __init__(self) -> None:
        self._open: tuple[Any, int, Iterator[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, ()

    def between(self, start: int, stop: int, name: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Yield a stretch of the order that ``name`` stands for, from its beginning again only if there is need."""
        kept, self._open = self._open, None
        _, position, order = kept if kept and kept[0] == name and kept[1] <= start else (name, 0, begin())
        try:
            for item in islice(order, stop - position):
                position += 1
                if position > start:
                    yield item
        except GeneratorExit:  # an epoch that was cut short
            pass
        self._open = name, position, order
