"""Faults that stop a run, but that a check notes and reads on from."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import watching

_noted: ContextVar[list[DataError] | None] = ContextVar("noted", default=None)


def refuse(error: DataError) -> None:
    """Raise an error, unless a check is reading. The caller then goes on without the rows at fault, and caches none."""
    if (noted := _noted.get()) is None:
        raise error from None
    watching.give_up()
    noted.append(error)


@contextlib.contextmanager
def noting() -> Iterator[list[DataError]]:
    """Collect what this thread passes to `refuse`."""
    noted: list[DataError] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
