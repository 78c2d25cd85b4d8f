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
    try:
        return _folder_stamp(path) if path.endswith("/") else _file_stamp(os.stat(path))
    except OSError as error:
        return f"error {error.errno} {os.path.islink(path)}", 0


def _file_stamp(status: os.stat_result) -> tuple[str, int]:
    """No program can set ``st_ctime`` back, so it shows an edit that has kept the size and the other date."""
    if stat.S_ISDIR(status.st_mode):
        return "folder", 0
    if not stat.S_ISREG(status.st_mode):  # a pipe has other content each time
        return os.urandom(8).hex(), 0
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}", status.st_ctime_ns


def _folder_stamp(path: str) -> tuple[str, int]:
    state, newest = hashlib.sha256(), 0
    with contextlib.ExitStack() as stack:
        descriptor = None
        if os.stat in os.supports_dir_fd:  # which saves looking up the folder for each file
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        for name in sorted(os.listdir(path)):
            try:
                stamp, changed = _file_stamp(os.stat(name if descriptor else path + name, dir_fd=descriptor))
            except OSError as error:
                stamp, changed = f"error {error.errno}", 0
            if name.endswith(_WORK_FILES) and stamp != "folder":
                stamp, changed = "", 0
            if name[0] != "." or stamp == "folder":  # no listing shows hidden files
                state.update(f"{name}/{stamp}/".encode(errors="surrogatepass"))
                newest = changed if changed > newest else newest
    return state.hexdigest(), newest
