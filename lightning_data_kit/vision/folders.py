"""A folder of image files: find the one that a name means, and scan their sizes."""

import functools
import io
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import working
from lightning_data_kit.order.hashing import digest, hash_names
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.storage.files import Entry, Location, paths_in
from lightning_data_kit.storage.listing import DANGLING
from lightning_data_kit.storage.ranged import RangedFile
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.vision.headers import IMAGE_SUFFIXES, Header, read_header

_SCAN_FORMAT = 4
_HEAD, _READ_WHOLE_UP_TO = 1 << 16, 1 << 18
_HEADER_COMES_FIRST = (b"\xff\xd8", b"\x89P", b"BM", b"\x93NUMPY")


def is_image_name(name: str) -> bool:
    """Tell whether a file's name ends like an image's."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_image_or_array(name: str) -> bool:
    """Tell whether a file that is named as an image can be one."""
    return is_image_name(name) or name.lower().endswith(".npy")


def images_among(files: Collection[Entry]) -> list[Entry]:
    """Return the images among some files. Arrays count only where there are no others: else they are targets."""
    return [file for file in files if is_image_name(file.name)] or [it for it in files if is_image_or_array(it.name)]


class Listing:
    """The files below a folder."""

    def __init__(self, root: Location, entries: Iterable[Entry]) -> None:
        self.root = root
        self.entries = {entry.name: entry for entry in entries}

    def below(self, folder: str) -> "Listing":
        """Return the listing of a subfolder, given with its final slash."""
        inside = (e._replace(name=e.name[len(folder) :]) for e in self.entries.values() if e.name.startswith(folder))
        return Listing(self.root.below(folder[:-1]), inside)

    def images(self) -> list[str]:
        """Return the names of the image files."""
        return [file.name for file in images_among(self.entries.values())]

    def matches(self, written: str) -> list[str]:
        """Return the files that a name may mean, of which there should be one.

        The name may use backslashes, lack its extension, differ in letter case, lack the folders in front of the file's
        name, or have more of them, as a path from another machine does. The closest kind of match wins.
        """
        if written in self.entries:
            return [written]
        name = posixpath.normpath(written.replace("\\", "/"))
        path = _folded(self.root.unescaped(name))
        found = (
            self._by_path.get(path)
            or self._by_ending.get(path)
            or next(filter(None, map(self._by_path.get, _endings(path))), [])
        )
        if len(found) < 2:
            return found
        base, bases = posixpath.basename(name), list(map(posixpath.basename, found))
        distances = [(not own.startswith(base), own != base) for own in bases]
        least = min(distances)
        return [own for own, distance in zip(found, distances, strict=True) if distance == least]

    @functools.cached_property
    def _by_path(self) -> dict[str, list[str]]:
        """The files by their paths in one letter case, and images also without their extensions."""
        index, images = defaultdict(list), set(self.images())
        for name in self.entries:
            index[path := _folded(self.root.unescaped(name))].append(name)
            if name in images:
                index[path.rpartition(".")[0]].append(name)
        return index

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path, names in self._by_path.items():
            for ending in _endings(path):
                index[ending].extend(names)
        return index


def find_images(data: Any, storage_options: dict[str, Any] | None) -> tuple[Location, list[Entry]] | None:
    """Return the images of a folder, a glob, a file or a list of those, or ``None`` if they name anything else."""
    if not (items := paths_in(data)):
        return None
    found: dict[str, Entry] = {}
    locations = [Location.of_folder(item, storage_options) for item in items]
    for location in locations:
        if is_folder := location.is_folder():
            files = [file._replace(name=location.path(file.name)) for file in location.walk()]
        else:
            files = [file] if (file := location.info()) else location.glob()
        if not (images := {file.name: file for file in images_among(files)}):
            if any(not is_folder or file.name.lower().endswith((".txt", ".xml", ".json")) for file in files):
                return None
            raise DataError(f"There are no images at {location}.")
        found |= images
    if other := next((it for it in locations if it.at("").url != location.at("").url), None):
        raise DataError(f"{other} and {location} differ in their server, archive or signature. Pass one of them.")
    is_one_folder = len(items) == 1 and is_folder
    top = location.path() if is_one_folder else os.path.commonprefix(list(found)).rpartition("/")[0]  # noqa: RUF071
    return location.at(top), [file._replace(name=name[len(top) :].lstrip("/")) for name, file in found.items()]


def files_key(root: Location, entries: Sequence[Entry]) -> str:
    """Return a key that changes when any of these files does."""

    def state(file: Entry) -> str:
        known = file if file.version else root.info(file.name) or file  # a listing page gives only names
        return f"{file.name}|{known.size}|{known.version}"

    states = concurrently(state, entries, threads=not all(file.version for file in entries))
    return digest(hash_names([root.identity]), hash_names(list(states)))


def scan_headers(root: Location, entries: Sequence[Entry], key: str | None = None) -> NDArray[np.int32]:
    """Return each file's `Header` as a row, or zeros if it is no image. The scan runs once and is cached.

    Args:
        key: Their `files_key`, if it is known.
    """

    def read(entry: Entry, most: int | None = None) -> bytes:
        try:
            return root.read(entry.name, most)
        except OSError as error:  # which says nothing of the image, so it must not be cached
            raise DataError(f"Could not read {entry.name}: {error}") from None

    def head(entry: Entry) -> bytes:
        return b"" if entry.version == DANGLING else read(entry, _HEAD if entry.size > _HEAD else None)

    def header(entry: Entry, start: bytes) -> Header:
        if entry.size <= _HEAD or start.startswith(_HEADER_COMES_FIRST):
            try:
                return read_header(io.BytesIO(start))
            except DataError:
                pass
        if entry.size > _READ_WHOLE_UP_TO and (file := root.ranged(entry.name)):
            return header_of_file(file)
        whole = start if entry.size <= _HEAD else read(entry)
        try:
            return read_header(io.BytesIO(whole))
        except DataError:
            return Header(0, 0, 0)

    def scan() -> Arrays:
        rows = []
        with working("Reading image sizes", len(entries), "image") as advance:
            for first in range(0, len(entries), 1024):
                some = entries[first : first + 1024]
                rows += list(map(header, some, concurrently(head, some, threads=not root.is_local)))
                advance(len(some))
        return {"headers": np.array(rows, np.int32).reshape(-1, 3)}

    return cached_arrays("image-sizes", f"{_SCAN_FORMAT}-{key or files_key(root, entries)}", scan)["headers"]


def header_of_file(file: RangedFile) -> Header:
    """Return an image's header, or zeros if it is none, and read little else."""
    try:
        with file.open(_HEAD) as stream:
            return read_header(stream)
    except DataError:
        file.read(0, 1)  # a server's fault says nothing of the image, and is raised here
        return Header(0, 0, 0)


def why_unreadable(root: Location, name: str) -> str:
    """Say what is wrong with a file that the scan found to be no image."""
    try:
        read_header(io.BytesIO(root.read(name)))
    except (DataError, OSError) as error:
        return str(error)
    return "it changed during the scan"


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip("/")


def _endings(path: str) -> list[str]:
    """Return a path without its first folder, without its first two, and so on."""
    return [path[place + 1 :] for place, character in enumerate(path) if character == "/"]
