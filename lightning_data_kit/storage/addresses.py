"""Where a file is, and the file system that holds it. `files.Location` adds folders and archives."""

import os
import re
import zipfile
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_data_kit.errors import DataError

Connection = tuple[fsspec.AbstractFileSystem, str]

_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/\s]*|[^/\s:]+:(?!\d+/|[:/])[^\s@]*)@")  # a secret key may hold a slash
_QUERY = re.compile(r"(https?://[^\s?]*(?=\?)|://[^\s?]*(?=\?[^\s'\"]*=))\?[^\s'\"]+")
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_KEYS = ("mtime", "ETag", "etag", "LastModified", "Last-Modified", "updated", "last_modified")


class Entry(NamedTuple):
    """A file in a listing."""

    name: str  # below the listed folder, with forward slashes
    size: int
    version: str  # changes when the file does, where the file system can tell


@dataclass
class Address:
    """An absolute path or an fsspec URL. It prints without credentials, and connects anew in each process."""

    url: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    _connection: tuple[int, Connection] | None = field(default=None, init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        return redact(self.url)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    @property
    def is_local(self) -> bool:
        """Whether this is on a file system of this machine."""
        return "://" not in self.url or isinstance(self.connect()[0], LocalFileSystem)

    @property
    def identity(self) -> str:
        """What names this place in a cache's key."""
        return self.url

    def connect(self) -> Connection:
        """Return the file system and the path inside it."""
        if self._connection is None or self._connection[0] != os.getpid():
            try:
                self._connection = os.getpid(), self._new_connection()
            except zipfile.BadZipFile as error:
                raise DataError(f"The archive of {self} is damaged, or not of that kind: {error}") from None
            except ImportError as error:
                extra = next((extra for protocol, extra in _EXTRAS.items() if f"{protocol}://" in self.url), None)
                advice = f'pip install "lightning_data_kit[{extra}]"' if extra else error
                raise DataError(f"Reading {self} needs another package: {advice}") from None
        return self._connection[1]

    def path(self, name: str = "") -> str:
        """Return the path, inside the file system, of this file or of a file below this folder."""
        root = self.connect()[1]
        if not name or not root or os.path.isabs(name) or "://" in name:
            return name or root
        return f"{root.rstrip('/')}/{name}"

    def key_of(self, file: Entry) -> tuple[str, str, int, str]:
        """Return what stands for a state of one of this place's files in a cache's key. It has no signature."""
        return self.identity, *file

    def _new_connection(self) -> Connection:
        connection: Connection = fsspec.url_to_fs(self.url, **self.options)
        return connection


def entry(name: str, info: dict[str, Any]) -> Entry:
    """Make an entry from fsspec's details of a file."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) not in (None, "", '""')), "")
    if isinstance(version, datetime):  # S3 lists fractions of a second, and leaves them out for a single file
        version = version.replace(microsecond=0)
    return Entry(name, info.get("size") or 0, str(version))


def redact(text: str) -> str:
    """Hide the user, password and signed query of every URL in a text."""
    return _QUERY.sub(r"\1?***", _USER_AND_PASSWORD.sub("***@", text))
