"""Local paths and fsspec URLs, behind one small picklable class."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

import fsspec

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.addresses import Address, Connection, Entry, entry, redact
from lightning_data_kit.storage.remote import with_retries
from lightning_data_kit.storage.tars.folder import TarFolder

__all__ = ["Entry", "Location", "PathLike", "entry", "is_hidden", "redact"]

PathLike = str | os.PathLike[str]

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))(\?.*)?$", re.IGNORECASE)


class Location(Address):
    """A file or folder, which may lie inside a zip or tar."""

    @classmethod
    def of(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a path or URL. A local path is made absolute and ignores ``storage_options``."""
        url = os.fspath(path)
        if "://" in url:
            return cls(url, storage_options or {})
        return cls(os.path.abspath(os.path.expanduser(url)))

    @classmethod
    def of_folder(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a folder. A zip or tar file counts as the folder that it holds."""
        location = cls.of(path, storage_options)
        if "::" in location.url or not (archive := _ARCHIVE.search(location.url)) or os.path.isdir(location.url):
            return location
        return cls(f"{'zip' if archive[1].lower() == 'zip' else 'tar'}://::{location.url}", location.options)

    @property
    def parent(self) -> "Location":
        """The folder that holds this file."""
        if "://" not in self.url:
            return Location(os.path.dirname(self.url))
        inner, chained, outer = self.url.partition("::")
        protocol, _, path = inner.partition("://")
        return Location(f"{protocol}://{path.rstrip('/').rpartition('/')[0]}{chained}{outer}", self.options)

    def info(self, name: str = "") -> Entry | None:
        """Return this file, or one below this folder, named by its whole path. ``None`` if no file is there."""
        fs, path = self.connect()[0], self.path(name)
        return entry(path, fs.info(path)) if path and fs.isfile(path) else None

    def is_file(self, name: str = "") -> bool:
        """Tell whether this, or a name below this folder, is a file."""
        return self.info(name) is not None

    def is_folder(self, name: str = "") -> bool:
        """Tell whether this, or a name below this folder, is a folder."""
        path = self.path(name)
        return not path or bool(self.connect()[0].isdir(path))  # no path is the top of an archive

    def files(self, name: str = "") -> list[Entry]:
        """List by name the files directly in a folder, without hidden ones. A folder that is not there has none."""
        listed = self.connect()[0].ls(self.path(name), detail=True) if self.is_folder(name) else []
        found = (entry(posixpath.basename(info["name"]), info) for info in listed if info["type"] != "directory")
        return sorted(file for file in found if not is_hidden(file.name))

    def glob(self) -> list[Entry]:
        """List by whole path the files that this pattern matches, without hidden ones."""
        fs, path = self.connect()
        found = (entry(name, info) for name, info in fs.glob(path, detail=True).items() if info["type"] != "directory")
        return sorted(file for file in found if not is_hidden(posixpath.basename(file.name)))

    def write(self, name: str, content: bytes, *, append: bool = False) -> None:
        """Write this file, if ``name`` is empty, or one below this folder. Folders are made as needed."""
        fs, path = self.connect()[0], self.path(name)
        if self.is_local:
            fs.makedirs(posixpath.dirname(path), exist_ok=True)
        with fs.open(path, "ab" if append else "wb") as file:
            file.write(content)

    def remove(self, name: str = "") -> None:
        """Delete this file, or one below this folder."""
        self.connect()[0].rm_file(self.path(name))

    def at(self, path: str) -> "Location":
        """Return another path of the same file system."""
        if self.is_local:
            return Location(path or "/")
        _, chained, outer = self.url.partition("::")
        return Location(f"{self.connect()[0].unstrip_protocol(path)}{chained}{outer}", self.options)

    def resolved(self, names: Iterable[str]) -> list[str]:
        """Return one spelling for each of these files below this folder, by whichever folder or link it was reached."""
        real = functools.cache(os.path.realpath if self.is_local else lambda path: self.at(path).url)
        return [f"{real(folder)}/{base}" for folder, _, base in (self.path(name).rpartition("/") for name in names)]

    def read(self, name: str = "", most: int | None = None) -> bytes:
        """Return the bytes, or the first ``most``, of this file or of a file below this folder.

        Raises:
            OSError: If they cannot be read. A server is asked several times first.
        """
        fs, path = self.connect()[0], self.path(name)
        if self.is_local:  # a fifth of the time that fsspec takes
            with open(path, "rb") as file:
                return file.read(most)
        try:
            return with_retries(self, lambda: bytes(fs.cat_file(path, end=most)))
        except DataError as error:
            raise OSError(f"{name}: {error}" if name else str(error)) from None

    def walk(self) -> list[Entry]:
        """List the files below this folder by name, without hidden files and folders."""
        fs, root = self.connect()
        if not self.is_folder():
            raise DataError(f"{self} is not a folder.")
        if self.is_local:
            return sorted(_walk_local(root, "", frozenset()))
        entries = []
        for folder, folders, files in fs.walk(root, detail=True):
            for name in [name for name in folders if is_hidden(name)]:
                del folders[name]
            prefix = f"{folder[len(root) :].strip('/')}/".lstrip("/")
            entries += [entry(prefix + name, info) for name, info in files.items() if name and not is_hidden(name)]
        return sorted(entries)

    def _new_connection(self) -> Connection:
        inner, _, outer = self.url.partition("::")
        protocol, _, path = inner.partition("://")
        if not outer or protocol not in ("tar", "zip"):
            return super()._new_connection()
        outer_protocol = outer.partition("://")[0]
        options = self.options.get(outer_protocol, self.options)
        if protocol == "tar":
            return TarFolder(Location.of(outer, options)), path.strip("/")
        connection: Connection = fsspec.url_to_fs(self.url, **{outer_protocol: options})
        return connection


def _walk_local(folder: str, prefix: str, above: frozenset[str]) -> Iterator[Entry]:
    """Yield the files below a folder, through links too, which fsspec does not follow."""
    if (real := os.path.realpath(folder)) in above:
        return
    for item in [item for item in os.scandir(folder) if not is_hidden(item.name)]:
        if item.is_dir() and os.access(item.path, os.R_OK):
            yield from _walk_local(item.path, f"{prefix}{item.name}/", above | {real})
        elif item.is_file():
            yield Entry(prefix + item.name, item.stat().st_size, str(item.stat().st_mtime))


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder name is one that systems and tools leave beside the data."""
    return name.startswith(".") or name == "__MACOSX"
