"""Folders and patterns, listed whole or not at all. fsspec's ``walk``, ``glob`` and ``isdir`` hide failures."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import watching
from lightning_data_kit.storage.addresses import LOCAL_VERSION, Address, Entry, entry
from lightning_data_kit.storage.remote import MissingError, RefusedError, ask, concurrently, with_retries
from lightning_data_kit.storage.urls import is_web
from lightning_data_kit.storage.versions import version_of

DANGLING = "dangling link"
"""The version of a link to nothing. It is listed like a file, so that whatever wants that file names it."""

_SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z\d]*$", re.IGNORECASE)


class FolderContents(NamedTuple):
    """What a folder holds, hidden names too."""

    files: list[Entry]
    folders: list[str]


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder name is one that systems and tools leave beside the data."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def details(place: Address) -> dict[str, Any]:
    """Return what the store says now of a file or folder.

    Raises:
        MissingError: If the store answers that nothing is there.
    """
    fs, path = place.connect()
    watching.note_path(path if place.is_local else place.url)
    fs.invalidate_cache(path)
    try:
        found: dict[str, Any] = ask(place, "info")
    except MissingError:
        if place.is_local and os.path.islink(path):
            raise DataError(dangling(path)) from None
        raise
    except RefusedError:
        # S3 gives no reason for refusing HEAD, and refuses it for a prefix that it would list.
        if place.is_local or is_web(place.url) or not any(contents(place)):
            raise
        return {"type": "directory"}
    if place.is_local and found["type"] != "directory":
        found[LOCAL_VERSION] = with_retries(place, lambda: version_of(os.stat(path)))
    return found


def contents(folder: Address) -> FolderContents:
    """List one folder as it is now."""
    fs, path = folder.connect()
    watching.note_folder(path if folder.is_local else folder.url)
    if folder.is_local:
        return with_retries(folder, lambda: _local_contents(path))
    fs.invalidate_cache(path)
    found, top = FolderContents([], []), f"{path.strip('/')}/".lstrip("/")
    for info in ask(folder, "ls", detail=True):
        if not (name := info["name"].strip("/")).startswith(top) or name == "":  # the folder's own marker
            continue
        if info["type"] == "directory":
            found.folders.append(name[len(top) :])
        else:
            found.files.append(entry(name[len(top) :], info))
    return found


def contents_if_any(folder: Address) -> FolderContents:
    """List a folder that need not be there."""
    try:
        return contents(folder)
    except MissingError:
        return FolderContents([], [])


def walk(root: Address) -> list[Entry]:
    """List the files below a folder by name, through links too, without hidden files and folders."""
    files: list[Entry] = []
    level: list[tuple[str, frozenset[str]]] = [("", frozenset())]  # each folder, and the real ones above it
    while level:
        folders = [root.below(prefix.rstrip("/")) for prefix, _ in level]
        listed, deeper = concurrently(contents, folders, not root.is_local), []
        for (prefix, above), folder, found in zip(level, folders, listed, strict=True):
            if (real := os.path.realpath(folder.url) if root.is_local else folder.url) not in above:
                shown = [file for file in found.files if not is_hidden(file.name)]
                _refuse_lost_folders(folder, shown)
                files += [file._replace(name=prefix + file.name) for file in shown]
                deeper += [(f"{prefix}{name}/", above | {real}) for name in found.folders if not is_hidden(name)]
        level = deeper
    return sorted(files)


def is_pattern(place: Address) -> bool:
    """Tell whether a path has wildcards."""
    if (has_wildcards := glob.has_magic(place.path())) and "://" not in place.url:
        watching.note_path(place.url)
    return has_wildcards and not os.path.exists(place.url)


def matches(pattern: Address) -> list[Entry]:
    """List by whole path the files that fit a pattern, without hidden ones. ``**`` stands for any folders."""
    parts = pattern.path().split("/")
    first = next((place for place, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    top = pattern.at("/".join(parts[:first]))
    entered = frozenset([os.path.realpath(top.url)] if top.is_local else [])
    found = set(_matches(top, parts[first:], contents_if_any(top), entered))
    return sorted(file for file in found if not is_hidden(posixpath.basename(file.name)))


def dangling(path: str) -> str:
    """Name a local link to nothing."""
    return f"{path} is a link to {os.readlink(path)}, which does not exist. Restore that, or remove the link."


def _matches(folder: Address, parts: list[str], found: FolderContents, entered: frozenset[str]) -> Iterator[Entry]:
    part, rest = parts[0], parts[1:]

    def fits(name: str) -> bool:
        if is_hidden(name) and not is_hidden(part):  # .ipynb_checkpoints holds copies of the data
            return False
        return name == part or fnmatch.fnmatchcase(folder.unescaped(name), folder.unescaped(part))

    files = [file for file in found.files if fits(file.name) and not is_hidden(file.name)]
    if part == "**" or rest:
        _refuse_lost_folders(folder, files)
    if not rest:
        yield from (file._replace(name=folder.path(file.name)) for file in files if "/" not in file.name)
    elif part == "**":
        yield from _matches(folder, rest, found, entered)
    if part == "**" or rest:
        names = [name for name in found.folders if fits(name)]
        inner = [it for it in map(folder.below, names) if not (glob.has_magic(part) and _leads_back(it, entered))]
        for one, held in zip(inner, concurrently(contents, inner, not folder.is_local), strict=True):
            also = [os.path.realpath(one.url)] if os.path.islink(one.url) else []
            yield from _matches(one, parts if part == "**" else rest, held, entered.union(also))


def _leads_back(folder: Address, entered: frozenset[str]) -> bool:
    """Tell whether a folder is a link, such as ``latest``, to a place that is being searched anyway."""
    if not os.path.islink(folder.url):
        return False
    real = os.path.join(os.path.realpath(folder.url), "")
    return any(real.startswith(os.path.join(other, "")) or other.startswith(real) for other in entered)


def _refuse_lost_folders(folder: Address, files: list[Entry]) -> None:
    """Refuse a link to nothing that may have been a folder, since nobody can tell what it held."""
    for file in files:
        if file.version == DANGLING and not _FILE_SUFFIX.search(file.name):
            path = folder.path(file.name)
            raise DataError(dangling(path) if folder.is_local else f"In {folder}, {path!r} is a link to nothing.")


def _local_contents(path: str) -> FolderContents:
    found = FolderContents([], [])
    with os.scandir(path) as items:
        for item in items:
            if item.is_symlink() and not os.path.exists(item):
                found.files.append(Entry(item.name, 0, DANGLING))
            elif item.is_dir():
                found.folders.append(item.name)
            elif item.is_file():
                found.files.append(Entry(item.name, item.stat().st_size, version_of(item.stat())))
    return found
