"""Local paths and fsspec URLs, behind one small picklable class."""

import functools
import os
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_data_kit.errors import DataError

PathLike = str | os.PathLike[str]

_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/\s]*|[^/\s:]+:(?!\d+/|[:/])[^\s@]*)@")  # a secret key may hold a slash
_QUERY = re.compile(r"(https?://[^\s?]*(?=\?)|://[^\s?]*(?=\?[^\s'\"]*=))\?[^\s'\"]+")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))(\?.*)?$", re.IGNORECASE)
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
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

    @classmethod
    def of_folder(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a folder. A zip or tar file counts as the folder that it holds."""
        location = cls.of(path, storage_options)
        if "::" in location.url or not (archive := _ARCHIVE.search(location.url)) or os.path.isdir(location.url):
            return location
        return cls(f"{'zip' if archive[1].lower() == 'zip' else 'tar'}://::{location.url}", location.options)

    def __repr__(self) -> str:
        return redact(self.url)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    def connect(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system and the path inside it."""
        if self._connection is None or self._connection[0] != os.getpid():
            try:
                self._connection = (os.getpid(), *self._file_system())
            except (tarfile.TarError, zipfile.BadZipFile) as error:
                raise DataError(f"The archive of {self} is damaged, or not of that kind: {error}") from None
            except ImportError as error:
                extra = _EXTRAS.get(next((p for p in _EXTRAS if f"{p}://" in self.url), ""))
                advice = f'pip install "lightning_data_kit[{extra}]"' if extra else error
                raise DataError(f"Reading {self} needs another package: {advice}") from None
        return self._connection[1:]

    def _file_system(self) -> tuple[fsspec.AbstractFileSystem, str]:
        inner, _, outer = self.url.partition("::")
        protocol, _, path = inner.partition("://")
        outer_protocol = outer.partition("://")[0]
        outer_options = self.options.get(outer_protocol, self.options)
        if outer and protocol == "tar":
            from lightning_data_kit.storage.archives import TarFolder  # which reads through this class

            return TarFolder(Location.of(outer, outer_options)), path.strip("/")
        options = {outer_protocol: outer_options} if outer and protocol == "zip" else self.options
        connection: tuple[fsspec.AbstractFileSystem, str] = fsspec.url_to_fs(self.url, **options)
        return connection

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
        return not path or bool(fs.isdir(path))  # no path is the top of an archive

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
        if self.is_local:
            return sorted(_walk_local(root, "", frozenset()))
        entries = []
        for folder, folders, files in fs.walk(root, detail=True):
            for name in [name for name in folders if is_hidden(name)]:
                del folders[name]
            prefix = f"{folder[len(root) :].strip('/')}/".lstrip("/")
            entries += [entry(prefix + name, info) for name, info in files.items() if name and not is_hidden(name)]
        return sorted(entries)


def _walk_local(folder: str, prefix: str, above: frozenset[str]) -> Iterator[Entry]:
    """Yield the files below a folder, through links too, which fsspec does not follow."""
    if (real := os.path.realpath(folder)) in above:
        return
    for item in [item for item in os.scandir(folder) if not is_hidden(item.name)]:
        if item.is_dir() and os.access(item.path, os.R_OK):
            yield from _walk_local(item.path, f"{prefix}{item.name}/", above | {real})
        elif item.is_file():
            yield Entry(prefix + item.name, item.stat().st_size, str(item.stat().st_mtime))


def entry(name: str, info: dict[str, Any]) -> Entry:
    """Make an entry from fsspec's details of a file."""
    return Entry(name, info.get("size") or 0, next((str(info[key]) for key in _VERSION_KEYS if key in info), ""))


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder name is one that systems and tools leave beside the data."""
    return name.startswith(".") or name == "__MACOSX"


def redact(text: str) -> str:
    """Hide the user, password and signed query of every URL in a text."""
    return _QUERY.sub(r"\1?***", _USER_AND_PASSWORD.sub("***@", text))
