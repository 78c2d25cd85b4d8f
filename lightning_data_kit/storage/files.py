"""Local paths and fsspec URLs, behind one small picklable class."""

import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_data_kit.errors import DataError

PathLike = str | os.PathLike[str]

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
_VERSION_KEYS = ("mtime", "ETag", "etag", "LastModified", "Last-Modified", "updated", "last_modified")


class Entry(NamedTuple):
    """A file in a listing."""

    name: str  # below the listed folder, with forward slashes
    size: int
    version: str  # changes when the file does, where the file system can tell


@dataclass
class Location:
    """A file or folder. It prints without credentials, and connects anew in each process."""

    url: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    _connection: tuple[int, fsspec.AbstractFileSystem, str] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a path or URL. A local path is made absolute and ignores ``storage_options``."""
        url = os.fspath(path)
        if "://" in url:
            return cls(url, storage_options or {})
        return cls(os.path.abspath(os.path.expanduser(url)))

    def __repr__(self) -> str:
        return redact(self.url)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def connect(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system and the path inside it."""
        if self._connection is None or self._connection[0] != os.getpid():
            self._connection = (os.getpid(), *fsspec.url_to_fs(self.url, **self.options))
        return self._connection[1:]

    @property
    def parent(self) -> "Location":
        """The folder that holds this file."""
        if "://" not in self.url:
            return Location(os.path.dirname(self.url))
        inner, chained, outer = self.url.partition("::")
        protocol, _, path = inner.partition("://")
        return Location(f"{protocol}://{path.rstrip('/').rpartition('/')[0]}{chained}{outer}", self.options)

    @property
    def is_local(self) -> bool:
        """Whether this is on a file system of this machine."""
        return isinstance(self.connect()[0], LocalFileSystem)

    def is_folder(self) -> bool:
        """Tell whether this is a folder."""
        fs, path = self.connect()
        return bool(fs.isdir(path))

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

    def path(self, name: str = "") -> str:
        """Return the path, inside the file system, of this file or of a file below this folder."""
        root = self.connect()[1]
        if not name or not root or os.path.isabs(name):
            return name or root
        return f"{root.rstrip('/')}/{name}"

    def read(self, name: str = "", most: int | None = None) -> bytes:
        """Return the bytes, or the first ``most``, of this file or of a file below this folder."""
        if self.is_local:  # a fifth of the time that fsspec takes
            with open(self.path(name), "rb") as file:
                return file.read(most)
        content: bytes = self.connect()[0].cat_file(self.path(name), end=most)
        return content

    def walk(self) -> list[Entry]:
        """List the files below this folder by name, without hidden files and folders."""
        fs, root = self.connect()
        if not self.is_folder():
            raise DataError(f"{self} is not a folder.")
        entries = []
        for folder, folders, files in fs.walk(root, detail=True):
            for name in [name for name in folders if is_hidden(name)]:
                del folders[name]
            prefix = f"{folder[len(root) :].strip('/')}/".lstrip("/")
            entries += [entry(prefix + name, info) for name, info in files.items() if name and not is_hidden(name)]
        return sorted(entries)


def entry(name: str, info: dict[str, Any]) -> Entry:
    """Make an entry from fsspec's details of a file."""
    return Entry(name, info.get("size") or 0, next((str(info[key]) for key in _VERSION_KEYS if key in info), ""))


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder name is one that systems and tools leave beside the data."""
    return name.startswith(".") or name == "__MACOSX"


def redact(text: str) -> str:
    """Hide the user, password and signed query of every URL in a text."""
    return _QUERY.sub(r"\1?***", _USER_AND_PASSWORD.sub("***@", text))
