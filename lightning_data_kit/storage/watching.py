"""Note every local file and folder that some code looks at, so that a later run can tell whether any has changed.

`listing` and `Location` report here, so a reader that goes through them needs nothing of its own.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from lightning_data_kit.storage.versions import version_of

_WORK_FILES = (".log", ".out", ".err", ".ckpt", ".pt", ".pth", ".py", ".ipynb")  # a job's own, beside the data

Stamps = dict[str, str]
"""What is known of each path. That of a folder's contents ends in a slash."""


class Watch:
    """What has been looked at so far.

    Attributes:
        is_complete: Whether the `stamps` cover all that the result depends on.
    """

    def __init__(self, on_giving_up: Callable[[], None]) -> None:
        self.stamps: Stamps = {}
        self.is_complete, self._on_giving_up = True, on_giving_up

    def add(self, path: str) -> None:
        """Stamp a path."""
        if self.is_complete and path not in self.stamps:
            self.stamps[path] = _stamp(path)

    def give_up(self) -> None:
        """Stop stamping."""
        if self.is_complete:
            self.is_complete = False
            self._on_giving_up()


_current: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def reporting_to(watch: Watch | None) -> Iterator[None]:
    """Send what this thread looks at to a watch, or to none."""
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)


def note_path(path: str) -> None:
    """Call before reading a file, or asking whether anything is there."""
    if watch := _current.get():
        folder, _, name = path.rpartition("/")
        if name.startswith(".") or name.endswith(_WORK_FILES) or f"{folder}/" not in watch.stamps:
            watch.add(path.rstrip("/"))


def note_folder(path: str) -> None:
    """Call before listing a folder."""
    if watch := _current.get():
        watch.add(f"{path.rstrip('/')}/")


def note_url(url: str, has_options: bool) -> None:
    """Call before using a URL. Only an archive on this machine can be watched."""
    if watch := _current.get():
        inner, _, outer = url.partition("::")
        if inner.startswith(("zip://", "tar://")) and os.path.isabs(outer) and not has_options:
            watch.add(outer)
        else:
            watch.give_up()


def give_up() -> None:
    """Say that the result rests on something that cannot be stamped, so that it must not be kept."""
    if watch := _current.get():
        watch.give_up()


def are_unchanged(stamps: Stamps) -> bool:
    """Tell whether every path is as it was."""
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> str:
    """Return what changes with a file, or with a folder's contents."""
    if not path.endswith("/"):
        return f"{_state(path)} {os.path.islink(path)}"
    try:
        names = sorted(os.listdir(path))
        names = [name for name in names if name[0] != "." or os.path.isdir(path + name)]  # no listing has hidden files
        data = [name for name in names if not name.endswith(_WORK_FILES)]
        if os.stat in os.supports_dir_fd:  # which saves looking up the folder for each file
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, folder := os.open(path, os.O_RDONLY))
                states = [_state(name, folder) for name in data]
        else:
            states = [_state(path + name) for name in data]
    except OSError as error:
        return f"error {error.errno}"
    return hashlib.sha256(os.fsencode("/".join(names + states))).hexdigest()


def _state(path: str, folder: int | None = None) -> str:
    """Return a file's version, or else what is there instead."""
    try:
        status = os.stat(path, dir_fd=folder)
    except OSError as error:
        return f"error {error.errno}"
    if stat.S_ISREG(status.st_mode):
        return version_of(status)
    if stat.S_ISFIFO(status.st_mode):  # which has other content each time
        return f"pipe {time.time_ns()}"
    return f"type {stat.S_IFMT(status.st_mode)}"
