"""The kinds of file that the library caches: tell them from the user's own, and remove them when no job needs them."""

import contextlib
import functools
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_data_kit.storage.posix import fcntl

IN_USE = ".in-use"
"""The file in a kind's folder on which every job that uses the folder holds a shared lock.

Its date is the last moment at which the folder was found without a job.
"""

KEPT_DAYS = 30


class CacheKind(NamedTuple):
    """Files of one sort."""

    holds: str
    names: str  # a pattern, in which H is a hexadecimal digit
    in_own_folder: str | None = None  # where they lie below a folder given as ``cache=``


class Usage(NamedTuple):
    """When an entry was last read or written, and what it takes."""

    last_used: float
    size: int
    on_disk: int  # less than the size for a file with holes
    path: Path


KINDS = {
    "decoded": CacheKind("decoded images", r"H{16}(-H{16})?\.ldk-cache", "."),
    "shards": CacheKind("parts of remote shards", r"H{32}\.shard1", "shards"),
    "row-groups": CacheKind("row groups of Parquet images", r"H{16}\.(rows1|lock)", "row-groups"),
    "unpacked": CacheKind("unpacked shards", r"H{32}\.(tar|lock)|H{16}\.lock"),
    "tables": CacheKind("large tables, parsed", r"H{24}(\.(lock|partial|old))?", "lightning_data_kit-tables"),
    "text": CacheKind("tokenized text", r"H{32}\.tokens|(corpus|texts)-\d+-H{16}\.(npz|lock)", "."),
    "tar-indexes": CacheKind("indexes of shards", r"H{32}\.(arrow|lock)"),
    "shard-tables": CacheKind("samples of sets of shards", r"H{32}\.(arrow|lock)"),
    "datasets": CacheKind("parsed annotations and folders", r"H{32}\.(arrays|lock)"),
    "image-sizes": CacheKind("sizes of images", r"\d+-H{16}\.(npz|lock)"),
    "pixel-statistics": CacheKind("means and deviations of images", r"H{16}\.(npz|lock)"),
    "image-hashes": CacheKind("hashes of images", r"\d+-H{16}\.(npz|lock)"),
    "masks": CacheKind("class counts of masks", r"(counts|white|palettes|objects)-H{16}\.(npz|lock)"),
}
_SAFE_IN_USE = ("decoded", "shards", "datasets")  # a job that loses these decodes, fetches or parses again
_TABLE_FILES = {
    *("cells", "sizes", "index.json", "value.json", "ids", "numeric", "categorical", "tags", "weight", "group"),
    *(name + ending for name in ("target", "past", "future", "static") for ending in ("", "_mask", "_categorical")),
}


def entries(folder: Path, kind: str) -> list[Path]:
    """List the library's own files by their names, half-written ones included. A folder may hold the user's too."""
    own = KINDS[kind].names.replace("H", "[0-9a-f]")
    matches = re.compile(rf"{own}|\.({own})\.\w{{8}}").fullmatch
    paths = [path for path in folder.glob("*") if matches(path.name) and not path.is_symlink()]
    if kind == "tables":
        return [p for p in paths if (p.suffix == ".lock" if p.is_file() else _holds_only(p, _TABLE_FILES))]
    # Only in the library's own folder does so loose a name tell a tokenizing that was killed.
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


def usages(paths: Iterable[Path]) -> list[Usage]:
    """Measure those of some `entries` that are still there."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            files = [file.stat() for file in (path.iterdir() if path.is_dir() else [path])]
            last_used = max([path.stat().st_mtime, *(max(file.st_atime, file.st_mtime) for file in files)])
            on_disk = sum(min(file.st_size, 512 * getattr(file, "st_blocks", file.st_size)) for file in files)
            found.append(Usage(last_used, sum(file.st_size for file in files), on_disk, path))
    return found


def remove(entry: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def evict(found: Iterable[Usage], unused_since: float, wanted: float = math.inf) -> int:
    """Remove entries that are unused since a time, oldest first, until ``wanted`` bytes are freed. Return the bytes."""
    freed = 0
    for entry in sorted(found):
        if entry.last_used < unused_since and freed < wanted:
            remove(entry.path)
            freed += entry.size
    return freed


def drop_outdated(path: Path, kind: str) -> None:
    """Remove an entry's earlier versions: those whose names begin with the same 16 digits, which name the data."""
    for other in entries(path.parent, kind):
        if (name := other.name.lstrip(".")).startswith(path.name[:16]) and not name.startswith(path.stem):
            remove(other)


def use_folder(folder: Path, kind: str) -> Path:
    """Make a kind's folder and return it. ``ldk cache clear`` spares it until this process and its forks have ended."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _tidy_and_hold(folder, kind)
    return folder


@functools.cache
def _tidy_and_hold(folder: Path, kind: str) -> None:
    with contextlib.suppress(OSError), claimed(folder, kind) as is_free:
        if is_free:
            evict(usages(entries(folder, kind)), time.time() - KEPT_DAYS * 24 * 3600)
    if sys.platform != "win32" and kind not in _SAFE_IN_USE:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(os.open(folder / IN_USE, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def _holds_only(folder: Path, names: set[str]) -> bool:
    return not folder.is_symlink() and {path.name for path in folder.glob("*")} <= names
