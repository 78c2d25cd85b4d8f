"""Where a file is, and the file system that holds it. `files.Location` adds folders and archives."""

import os
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import watching
from lightning_data_kit.storage.remote import refusal
from lightning_data_kit.storage.stores import file_system
from lightning_data_kit.storage.urls import is_web, redact, unsigned, with_path

Connection = tuple[fsspec.AbstractFileSystem, str]
A = TypeVar("A", bound="Address")

LOCAL_VERSION = "local version"
"""Where `listing.details` adds a local file's version to what fsspec says of it."""

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_KEYS = (
    LOCAL_VERSION,
    "mtime",
    "ETag",
    "etag",
    "LastModified",
    "Last-Modified",
    "updated",
    "last_modified",
    "modify",
)


class Entry(NamedTuple):
    """A file in a listing."""

    name: str  # below the listed folder, with forward slashes
    size: int  # 0 where the store does not tell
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
    def is_worth_retrying(self) -> bool:
        """Whether a failure to read this may be temporary."""
        return not self.is_local

    @property
    def identity(self) -> str:
        """What names this place in a cache's key: its URL without a password or signature, which come and go."""
        return unsigned(self.url)

    @property
    def origin(self) -> str:
        """One spelling for this place, by whichever folder or link it was reached."""
        return os.path.realpath(self.url) if self.is_local else self.identity

    def key_of(self, file: Entry) -> tuple[Any, ...]:
        """Return what stands for a state of one of this place's files in a cache's key."""
        options = self.options, self.options.get("client_kwargs") or {}  # of which the credentials come and go
        return self.identity, *(it.get("endpoint_url") for it in options), *file

    def connect(self) -> Connection:
        """Return the file system and the path inside it."""
        if "://" in self.url:
            watching.note_url(self.url, self.options)
        if self._connection is None or self._connection[0] != os.getpid():
            try:
                self._connection = os.getpid(), self.new_connection()
            except DataError:
                raise
            except ImportError as error:
                extra = next((extra for protocol, extra in _EXTRAS.items() if f"{protocol}://" in self.url), None)
                advice = f'pip install "lightning_data_kit[{extra}]"' if extra else error
                raise DataError(f"Reading {self} needs another package: {advice}") from None
            except Exception as error:  # some file systems log in as they are made
                unusable = DataError(f"Could not open {self} ({redact(str(error))}). Check it and storage_options.")
                raise refusal(self, error) or unusable from None
        return self._connection[1]

    def path(self, name: str = "") -> str:
        """Return the path, inside the file system, of this file or of a file below this folder."""
        root = self.connect()[1]
        if not name or not root or os.path.isabs(name):
            return name or root
        return f"{root.rstrip('/')}/{name}"

    def at(self: A, path: str) -> A:
        """Return another path of the same file system, which is on the same host whatever the path."""
        if self.is_local:
            return type(self)(path or "/")
        fs, own = self.connect()
        other = type(self)(with_path(self.url, own, path), self.options)
        path = f"/{path.lstrip('/')}" if fs.root_marker else path.lstrip("/")
        other._connection = os.getpid(), (fs, path if is_web(self.url) else path.rstrip("/") or fs.root_marker)
        return other

    def below(self: A, name: str) -> A:
        """Return a file or folder below this folder, or this one for no name."""
        return self.at(self.path(name)) if name else self

    def unescaped(self, name: str) -> str:
        """Return a listed name as it is on the server's disk. A listing page spells a space as %20."""
        return unquote(name) if is_web(self.url) else name

    def new_connection(self) -> Connection:
        """Make what `connect` keeps."""
        return file_system(self.url, self.options)


def entry(name: str, info: dict[str, Any]) -> Entry:
    """Make an entry from fsspec's details of a file."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) not in (None, "", '""')), "")
    if isinstance(version, datetime):  # S3 lists fractions of a second, and leaves them out for a single file
        version = version.replace(microsecond=0)
    return Entry(name, info.get("size") or 0, str(version))
