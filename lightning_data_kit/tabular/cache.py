"""Folders on disk for what is made from a table that is too large to keep in memory."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import Cache, build_once
from lightning_data_kit.storage.room import Room

LAYOUT = 5
"""Changes with the layout or the meaning of anything in the cache."""
IN_USE_SECONDS = 24 * 3600
SHARE_OF_DISK = 0.2

_SIZES = "sizes"


class TableCache:
    """A folder for each key, which is any value whose ``repr`` says all that the folder's content depends on."""

    def __init__(self, argument: object) -> None:
        self._cache = Cache(argument)

    def has(self, key: object) -> bool:
        """Tell whether a key's folder is ready."""
        with contextlib.suppress(OSError, ValueError):  # a small table needs no cache
            return self._cache.enabled and bool(_checked(self._folder(key)))
        return False

    def get(self, key: object, fill: Callable[[Path], None]) -> Path:
        """Return the folder for a key. If there is none, ``fill`` is given an empty one."""

        def write(folder: Path) -> None:
            if self._cache.enabled:
                Room(folder.parent, "tables", time.time() - IN_USE_SECONDS, share=SHARE_OF_DISK).free_up()
            fill(folder)
            (folder / _SIZES).write_bytes(_sizes(folder))

        try:
            return build_once(self._folder(key), write, _checked, is_folder=True)
        except OSError as error:
            raise DataError(
                f"Could not write the table to its cache: {error}. Pass cache= a writable folder with more room."
            ) from None

    def _folder(self, key: object) -> Path:
        return self._cache.folder("tables") / hashlib.sha256(repr((LAYOUT, key)).encode()).hexdigest()[:24]


def _sizes(folder: Path) -> bytes:
    return repr(sorted((file.name, file.stat().st_size) for file in folder.iterdir() if file.name != _SIZES)).encode()


def _checked(folder: Path) -> Path:
    if (folder / _SIZES).read_bytes() != _sizes(folder):
        raise OSError(f"{folder} has been cut short")
    return folder
