"""What changes with a file or with a folder's contents, on a disk or at a URL. A folder's path ends in a slash."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Mapping
from typing import Any

from lightning_data_kit.storage import listing
from lightning_data_kit.storage.addresses import Address, entry
from lightning_data_kit.storage.remote import MissingError, RefusedError, concurrently
from lightning_data_kit.storage.versions import version_of
from lightning_data_kit.storage.watching import WITH_FILES, WORK_FILES


def stamp_of(path: str, storage_options: dict[str, Any]) -> str | None:
    """Return the stamp of a path or URL, or ``None`` if a change would not show.

    Raises:
        DataError: If a server fails.
    """
    if "://" not in path:
        return _local_folder(path) if path.endswith("/") else f"{_local_file(path)} {os.path.islink(path)}"
    try:
        return (_remote_folder if path.endswith("/") else _remote_file)(Address(path, storage_options))
    except MissingError:
        return "missing"
    except RefusedError:
        return None


def are_unchanged(stamps: Mapping[str, str], storage_options: dict[str, Any]) -> bool:
    """Tell whether every path and URL is as it was."""
    has_urls = any("://" in path for path in stamps)
    return all(concurrently(lambda path: stamp_of(path, storage_options) == stamps[path], stamps, has_urls))


def _remote_file(place: Address) -> str | None:
    if (found := listing.details(place))["type"] == "directory":
        return "folder"
    _, size, version = entry("", found)
    return f"{size} {version}" if version else None


def _remote_folder(place: Address) -> str:
    files, folders = listing.contents(place)
    states = [file.name if file.name.endswith(WORK_FILES) else repr(file) for file in sorted(files)]
    return WITH_FILES * all(file.version for file in files) + _digest([*states, "", *sorted(folders)])


def _local_folder(path: str) -> str:
    try:
        names = sorted(os.listdir(path))
        names = [name for name in names if name[0] != "." or os.path.isdir(path + name)]  # no listing has hidden files
        data = [name for name in names if not name.endswith(WORK_FILES)]
        if os.stat in os.supports_dir_fd:  # which saves looking up the folder for each file
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, folder := os.open(path, os.O_RDONLY))
                states = [_local_file(name, folder) for name in data]
        else:
            states = [_local_file(path + name) for name in data]
    except OSError as error:
        return f"error {error.errno}"
    return WITH_FILES + _digest(names + states)


def _local_file(path: str, folder: int | None = None) -> str:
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


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()
