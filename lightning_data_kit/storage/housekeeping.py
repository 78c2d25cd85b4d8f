"""The kinds of file that the library caches: tell them from the user's own, and remove them when no job needs them."""

import contextlib
import functools
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

IN_USE = ".in-use"
"""The file in a kind's folder on which every job that uses the folder holds a shared lock.

Its date is the last moment at which the folder was found without a job.
"""

KEPT_DAYS = 30


class Kind(NamedTuple):
    """Files of one sort."""

    holds: str
    names: str  # a pattern, in which H is a hexadecimal digit
    in_own_folder: str | None = None  # where they lie below a folder given as ``cache=``


KINDS = {
    "decoded": Kind("decoded images", r"H{16}(-H{16})?\.ldk-cache", "."),
    "shards": Kind("parts of remote shards", r"H{32}\.shard1", "shards"),
    "unpacked": Kind("unpacked shards", r"H{32}\.tar|H{16}\.lock"),
    "tables": Kind("large tables, parsed", r"H{24}(\.(lock|partial|old))?", "lightning_data_kit-tables"),
    "text": Kind("tokenised text", r"H{32}\.tokens|(corpus|texts)-\d+-H{16}\.(npz|lock)", "."),
    "tar-indexes": Kind("indexes of shards", r"H{32}\.(arrow|lock)"),
    "shard-tables": Kind("samples of sets of shards", r"H{32}\.(arrow|lock)"),
    "image-sizes": Kind("sizes of images", r"\d+-H{16}\.(npz|lock)"),
    "image-hashes": Kind("hashes of images", r"\d+-H{16}\.(npz|lock)"),
    "masks": Kind("class counts of masks", r"(counts|white|palettes)-H{16}\.(npz|lock)"),
}
_SAFE_IN_USE = ("decoded", "shards")  # a job that loses these decodes or fetches again
_TABLE_FILES = {"cells", "sizes", "index.json", "value.json", "ids", "numeric", "categorical", "target", "weight"}


def entries(folder: Path, kind: str) -> list[Path]:
    """List the library's own files by their names, half-written ones included. A folder may hold the user's too."""
    own = KINDS[kind].names.replace("H", "[0-9a-f]")
    matches = re.compile(rf"{own}|\.({own})\.\w{{8}}").fullmatch
    paths = [path for path in folder.glob("*") if matches(path.name) and not path.is_symlink()]
    if kind == "tables":
        return [p for p in paths if (p.suffix == ".lock" if p.is_file() else _holds_only(p, _TABLE_FILES))]
    # Only in the library's own folder does so loose a name tell a tokenising that was killed.
    unfinished = [path.parent for path in folder.glob(f".{'?' * 8}/tokens") if folder.name == kind == "text"]
    return [path for path in paths if path.is_file()] + [path for path in unfinished if _holds_only(path, {"tokens"})]


@contextlib.contextmanager
def claimed(folder: Path, kind: str) -> Iterator[bool]:
    """Tell whether a folder's files can go, and keep new jobs waiting meanwhile."""
    with contextlib.ExitStack() as stack:
        is_free = kind in _SAFE_IN_USE
        if sys.platform != "win32" and not is_free:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(stack.enter_context((folder / IN_USE).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / IN_USE).touch()
                is_free = True
        yield is_free


def in_use_since(folder: Path) -> float:
    """Return a time at which none of the jobs that now hold a folder had begun to use it."""
    with contextlib.suppress(OSError):
        return (folder / IN_USE).stat().st_mtime
    return 0


def remove(entry: Path) -> None:
    """Remove one of `entries`."""
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


@functools.cache
def drop_unused(folder: Path, kind: str) -> None:
    """Remove, once in each process, what nothing has read or written for `KEPT_DAYS`."""
    oldest = time.time() - KEPT_DAYS * 24 * 3600
    with contextlib.suppress(OSError), claimed(folder, kind) as is_free:
        for entry in entries(folder, kind) if is_free else ():
            statuses = [path.stat() for path in (entry.iterdir() if entry.is_dir() else [entry])]
            if all(max(status.st_atime, status.st_mtime) < oldest for status in statuses):
                remove(entry)


def _holds_only(folder: Path, names: set[str]) -> bool:
    return not folder.is_symlink() and {path.name for path in folder.glob("*")} <= names
