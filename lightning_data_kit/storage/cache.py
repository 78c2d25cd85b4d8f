"""The user's cache folder: results of slow scans, each built once and never seen half written."""

import contextlib
import functools
import getpass
import os
import secrets
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from lightning_data_kit.storage.housekeeping import IN_USE, drop_unused

if sys.platform != "win32":
    import fcntl

Arrays = dict[str, NDArray]


def cache_root() -> Path:
    """Return the library's folder, which is private to the user.

    It is ``LDK_CACHE_DIR`` if that is set. Else it lies below the user's cache folder, or the temporary folder where
    the home folder is read-only.
    """
    root = Path(os.environ.get("LDK_CACHE_DIR") or platformdirs.user_cache_dir("lightning_data_kit"))
    with contextlib.suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        root = Path(tempfile.gettempdir(), f"lightning_data_kit-{getpass.getuser()}")
        root.mkdir(0o700, exist_ok=True)
        if hasattr(os, "getuid") and root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user. Set LDK_CACHE_DIR to a folder of your own.")
    return root


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of cached file. ``ldk cache`` lists the kinds."""
    (folder := cache_root() / kind).mkdir(0o700, exist_ok=True)
    drop_unused(folder, kind)
    return folder if kind == "decoded" else held(folder)  # decoded files are kept open, so they outlive their names


@functools.cache
def held(folder: Path) -> Path:
    """Return a folder, which ``ldk cache clear`` now leaves alone until this process and its forks have ended."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(os.open(folder / IN_USE, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)
    return folder


@contextlib.contextmanager
def atomic(path: Path, *, private: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes the place of ``path`` if the block ends without an error."""
    temporary = path.with_name(f".{path.name[:60]}.{secrets.token_hex(4)}")
    temporary.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def cached_arrays(kind: str, key: str, build: Callable[[], Arrays]) -> Arrays:
    """Return what ``build`` returned for this key before. Of several processes, one builds and the others wait.

    The key must change with the inputs and with the layout of the result. A damaged file or a full disk costs only
    the time to build again.
    """
    path = cache_folder(kind) / f"{key}.npz"
    with FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
            return dict(np.load(file))
        arrays = build()
        with contextlib.suppress(OSError), atomic(path) as temporary, temporary.open("wb") as out:
            np.savez(out, allow_pickle=False, **arrays)
        return arrays
