"""Note every file and folder that some code looks at, so that a later run can tell whether any has changed.

`listing` and `Location` report here, so a reader that goes through them needs nothing of its own.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lightning_data_kit.storage.urls import redact

WORK_FILES = (".log", ".out", ".err", ".ckpt", ".pt", ".pth", ".py", ".ipynb")
"""A job's own files beside the data. A folder's stamp has only their names."""

WITH_FILES = "with files "
"""Starts the stamp of a folder that also changes with its files. A web page lists only their names."""

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Watch:
    """What has been looked at so far.

    Attributes:
        stamp_of: As `stamps.stamp_of`. Without it, files are not watched.
        storage_options: What every URL must be opened with, since a later run has to ask for it again.
        is_complete: Whether the `stamps` cover all that the result depends on.
    """

    on_giving_up: Callable[[], None]
    stamp_of: Callable[[str, dict[str, Any]], str | None] | None
    storage_options: dict[str, Any]
    stamps: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True

    def add(self, path: str) -> None:
        """Stamp a path or URL. What lies in an archive is covered by the archive's own stamp."""
        is_in_archive = "://" in path and "::" in path
        if self.stamp_of and self.is_complete and path not in self.stamps and not is_in_archive:
            stamp = None
            try:
                with reporting_to(None):
                    stamp = self.stamp_of(path, self.storage_options)
            finally:  # the reader may go on after a server's failure
                if stamp is None:
                    self.give_up()
                else:
                    self.stamps[path] = stamp

    def give_up(self) -> None:
        """Stop stamping."""
        if self.is_complete:
            self.is_complete = False
            self.on_giving_up()


_current: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def reporting_to(watch: Watch | None) -> Iterator[None]:
    """Send what this thread looks at to a watch, or to none."""
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)


def for_other_threads(function: Callable[[T], R]) -> Callable[[T], R]:
    """Return a function that reports to this thread's watch, in whichever thread it is called."""
    watch = _current.get()

    def reporting(item: T) -> R:
        with reporting_to(watch):
            return function(item)

    return reporting


def note_path(path: str) -> None:
    """Call before reading a file, or asking whether anything is there."""
    if watch := _current.get():
        folder, _, name = path.rpartition("/")
        is_listed = watch.stamps.get(f"{folder}/", "").startswith(WITH_FILES)
        if not is_listed or name.startswith(".") or name.endswith(WORK_FILES):
            watch.add(path if "://" in path else path.rstrip("/"))


def note_folder(path: str) -> None:
    """Call before listing a folder."""
    if watch := _current.get():
        watch.add(f"{path.removesuffix('/')}/")


def note_url(url: str, options: dict[str, Any]) -> None:
    """Call before using a URL. One with a password or a query is not watched, as it would have to be written down."""
    if not ((watch := _current.get()) and watch.stamp_of and watch.is_complete):
        return
    inner, _, outer = url.partition("::")
    is_archive = inner.startswith(("zip://", "tar://")) and "::" not in outer
    has_given_options = options is watch.storage_options or not (options or watch.storage_options)
    if is_archive and os.path.isabs(outer) and (has_given_options or not options):
        watch.add(outer)
    elif not has_given_options or redact(url) != url:
        watch.give_up()
    elif is_archive and "://" in outer and outer.partition("://")[0] not in options:
        watch.add(outer)
    elif outer:
        watch.give_up()


def give_up() -> None:
    """Say that the result rests on something that cannot be stamped, so that it must not be kept."""
    if watch := _current.get():
        watch.give_up()
