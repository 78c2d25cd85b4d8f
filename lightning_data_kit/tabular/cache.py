"""Folders on disk for what is made from a table that is too large to keep in memory."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import cache_folder, held

LAYOUT = 3
"""Changes with the layout or the meaning of anything in the cache."""
IN_USE_SECONDS = 24 * 3600
SHARE_OF_DISK = 0.2

_SIZES = "sizes"


class TableCache:
    """A folder for each key, made once, by one of the processes that want it, and never seen half written.

    A key is any value whose ``repr`` says all that the folder's content depends on.

    Args:
        cache: ``"auto"`` for the user's cache folder, a folder, or ``False`` for one that goes with this object.
    """

    def __init__(self, cache: bool | str | os.PathLike[str]) -> None:
        self._cache = cache

    def has(self, key: object) -> bool:
        """Tell whether a key's folder is ready."""
        with contextlib.suppress(OSError):  # a small table needs no cache
            return self._cache is not False and _is_whole(self._folder(key))
        return False

    def get(self, key: object, fill: Callable[[Path], None]) -> Path:
        """Return the folder for a key. If there is none, ``fill`` is given an empty one."""
        try:
            folder = self._folder(key)
            with FileLock(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    _prune(self._root)
                    _make(folder, fill)
                os.utime(folder)
        except OSError as error:
            raise DataError(
                f"Could not write the table to its cache: {error}. Pass cache= a writable folder with more room."
            ) from None
        return folder

    def _folder(self, key: object) -> Path:
        return self._root / hashlib.sha256(repr((LAYOUT, key)).encode()).hexdigest()[:24]

    @functools.cached_property
    def _root(self) -> Path:
        if self._cache is False:
            root = Path(tempfile.mkdtemp(prefix="lightning_data_kit-"))
            weakref.finalize(self, _remove, root, os.getpid())
            return root
        if self._cache in (True, "auto", "folder"):
            return cache_folder("tables")
        root = Path(self._cache, "lightning_data_kit-tables").expanduser().absolute()
        root.mkdir(0o700, parents=True, exist_ok=True)
        return held(root)


def _make(folder: Path, fill: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for remains in (folder, partial):  # of a machine that lost power, or a process that was killed
        shutil.rmtree(remains, ignore_errors=True)
    try:
        partial.mkdir(0o700)
        fill(partial)
        (partial / _SIZES).write_bytes(_sizes(partial))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _prune(root: Path) -> None:
    """Remove the folders that have been unused longest while all take more than their share of the disk."""
    with contextlib.suppress(OSError):  # another process is pruning too
        folders = sorted((path for path in root.iterdir() if path.is_dir()), key=os.path.getmtime)
        sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in folders]
        excess = sum(sizes) - SHARE_OF_DISK * (sum(sizes) + shutil.disk_usage(root).free)
        for folder, size in zip(folders, sizes, strict=True):
            if excess > 0 and time.time() - folder.stat().st_mtime > IN_USE_SECONDS:
                shutil.rmtree(folder.rename(folder.with_suffix(".old")))
                excess -= size


def _sizes(folder: Path) -> bytes:
    return repr(sorted((file.name, file.stat().st_size) for file in folder.iterdir() if file.name != _SIZES)).encode()


def _is_whole(folder: Path) -> bool:
    return (folder / _SIZES).exists() and (folder / _SIZES).read_bytes() == _sizes(folder)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
