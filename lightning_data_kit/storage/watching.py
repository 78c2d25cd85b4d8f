"""Note every local file and folder that some code looks at, so that a later run can tell whether any has changed.

`listing` and `Location` report here, so a reader that goes through them needs nothing of its own.
"""

import contextlib
import hashlib
import os
import stat
import time
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_TICK, _COARSE_TICK = 25_000_000, 2_000_000_000  # nanoseconds between two dates of a file; the second is FAT's
_SECOND = 1_000_000_000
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
        self.is_complete, self._on_giving_up, self._settled = True, on_giving_up, 0

    def add(self, path: str) -> None:
        """Stamp a path, and wait until any further change would give it another date."""
        if self.is_complete and path not in self.stamps:
            self.stamps[path], changed = _stamp(path)
            tick = _TICK if changed % _SECOND else _COARSE_TICK
            if changed > self._settled and (wait := min(changed + tick - time.time_ns(), tick)) > 0:
                time.sleep(wait / _SECOND)
                self._settled = changed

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
    return all(_stamp(path)[0] == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> tuple[str, int]:
    """Return what changes with a file or with a folder's contents, and the date of the last change."""
    if not path.endswith("/"):
        marks, changed = _marks([path], None)
        return f"{marks[0]} {os.path.islink(path)}", changed
    try:
        names = sorted(os.listdir(path))
        names = [name for name in names if name[0] != "." or os.path.isdir(path + name)]  # no listing has hidden files
        data = [name for name in names if not name.endswith(_WORK_FILES)]
        if os.stat in os.supports_dir_fd:  # which saves looking up the folder for each file
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, folder := os.open(path, os.O_RDONLY))
                marks, changed = _marks(data, folder)
        else:
            marks, changed = _marks([path + name for name in data], None)
    except OSError as error:
        return f"error {error.errno}", 0
    return hashlib.sha256(os.fsencode("/".join(names)) + marks.tobytes()).hexdigest(), changed


def _marks(names: list[str], folder: int | None) -> tuple["array[int]", int]:
    """Hash each file's status. ``st_ctime`` cannot be set back, so it shows an edit that kept the size and date."""
    marks, newest = array("q"), 0
    for name in names:
        try:
            status = os.stat(name, dir_fd=folder)
        except OSError as error:
            marks.append(-(error.errno or 0))
            continue
        if stat.S_ISREG(status.st_mode):
            marks.append(hash((status.st_size, status.st_mtime_ns, changed := status.st_ctime_ns, status.st_ino)))
            if changed > newest:
                newest = changed
        elif stat.S_ISFIFO(status.st_mode):  # which has other content each time
            marks.append(time.time_ns())
        else:
            marks.append(stat.S_IFMT(status.st_mode))
    return marks, newest
