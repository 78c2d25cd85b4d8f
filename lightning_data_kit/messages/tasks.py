"""Progress of work that may take long."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from lightning_data_kit.messages.logs import is_informing

T = TypeVar("T")


def progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "it") -> Iterator[T]:
    """Yield the items, and show how far they have come if that takes long."""
    yield from tqdm(items, title, total, False, unit=unit, delay=1.5, disable=not is_informing())


@contextlib.contextmanager
def working(title: str, total: int | None = None, unit: str = "it") -> Iterator[Callable[[int], object]]:
    """Show that a block is at work if it takes long. It may call the yielded function with each amount done."""
    with tqdm(None, title, total, False, unit=unit, delay=1.5, disable=not is_informing()) as bar:
        yield bar.update
