"""The one cache: `Cache` says where things are kept, and `build_once` makes each once for all processes.

`housekeeping` lists the kinds of entry and removes them. An entry's name must change with all that its content depends
on, and with nothing else: name a file by `Address.key_of`, which leaves out a URL's signature.
"""

import contextlib
import functools
import getpass
import os
import secrets
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.housekeeping import KINDS, remove, use_folder
from lightning_data_kit.storage.urls import redact

Arrays = dict[str, NDArray]
T = TypeVar("T")

_NOT_FOLDERS = ("ram", "memory", "disk", "none", "false", "true", "off", "on")
_DAMAGED = (OSError, ValueError, EOFError, zipfile.BadZipFile)
_copied: set["Cache"] = set()


class Cache:
    """The ``cache`` argument, checked: ``"auto"``, ``"folder"``, a folder's path, or ``False``.

    Attributes:
        enabled: Whether anything is kept for other ranks and later runs.
        in_memory: Whether decoded images go to memory, and not to `folder`.
    """

    def __init__(self, argument: Any = "auto") -> None:
        is_path = isinstance(argument, str | os.PathLike)
        is_mistaken = isinstance(argument, str) and (argument.casefold() in _NOT_FOLDERS or "://" in argument)
        if is_mistaken or not (is_path or argument in (True, False, None)):
            raise DataError(
                f"cache={redact(repr(argument))} must be 'auto' for memory, a local folder's path, or False."
            )
        self.argument = argument
        self.enabled, self.in_memory = bool(argument), argument in ("auto", True)
        is_given = is_path and argument not in ("auto", "folder", "")
        self._given = Path(argument).expanduser().absolute() if is_given else None

    def folder(self, kind: str) -> Path:
        """Return the folder for one of `KINDS`. If the cache is off, it is a temporary one that ends with this."""
        if not self.enabled:
            return self._temporary
        if self._given is None or (below := KINDS[kind].in_own_folder) is None:
            return cache_folder(kind)
        try:
            return use_folder(self._given / below, kind)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise DataError(f"cache={str(self._given)!r} must be a folder that you can write to: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        if "_temporary" in vars(self):  # a copy may need the folder for as long as this process lives
            _copied.add(self)
        return vars(self)

    @functools.cached_property
    def _temporary(self) -> Path:
        folder, owner = Path(tempfile.mkdtemp(prefix="lightning_data_kit-")), os.getpid()
        weakref.finalize(self, lambda: remove(folder) if os.getpid() == owner else None)  # not in a fork
        return folder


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
    """Return the library's own folder for one of `KINDS`."""
    return use_folder(cache_root() / kind, kind)


@contextlib.contextmanager
def atomic(path: Path, *, private: bool = True, is_folder: bool = False) -> Iterator[Path]:
    """Yield an empty file or folder that takes the place of ``path`` if the block ends without an error."""
    temporary = path.with_name(f".{path.name[:60]}.{secrets.token_hex(4)}")
    if is_folder:
        temporary.mkdir(0o700)
    else:
        temporary.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        remove(temporary)


def build_once(path: Path, write: Callable[[Path], None], load: Callable[[Path], T], *, is_folder: bool = False) -> T:
    """Load an entry. If it is absent or damaged, one process writes it and the others wait.

    Args:
        write: Fills an empty file or folder, which nobody sees until it is whole.
        load: Raises an ``OSError`` or a ``ValueError`` unless the entry is whole.
    """
    with FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(*_DAMAGED):
            os.utime(path)  # eviction goes by the last use
            return load(path)
        for remains in (path, *path.parent.glob(f".{path.name}.*")):  # of a power cut, or of a killed process
            remove(remains)
        with atomic(path, is_folder=is_folder) as temporary:
            write(temporary)
        return load(path)


def cached_value(path: Path, build: Callable[[], T], save: Callable[[T, Path], None], load: Callable[[Path], T]) -> T:
    """Like `build_once`, for a value that fits in memory. A full disk costs only the time to build it each time."""
    built = functools.cache(build)

    def write(temporary: Path) -> None:
        save(built(), temporary)
        built.cache_clear()

    try:
        return build_once(path, write, load)
    except OSError:
        return built()


def cached_arrays(kind: str, key: str, build: Callable[[], Arrays]) -> Arrays:
    """Return a `cached_value` that is a dict of arrays, from the library's own folder."""

    def save(arrays: Arrays, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def load(path: Path) -> Arrays:
        with path.open("rb") as file:
            return dict(np.load(file))

    return cached_value(cache_folder(kind) / f"{key}.npz", build, save, load)
