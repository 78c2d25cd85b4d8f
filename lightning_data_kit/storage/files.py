"""Local paths and fsspec URLs, behind one small picklable class."""

import functools
import io
import json
import os
import posixpath
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import listing, watching
from lightning_data_kit.storage.addresses import Address, Connection, Entry, entry
from lightning_data_kit.storage.archives import Archive, TarFolder, ZipFolder, archive_file
from lightning_data_kit.storage.cache import atomic
from lightning_data_kit.storage.listing import is_hidden
from lightning_data_kit.storage.ranged import RangedFile, open_remote, read_whole
from lightning_data_kit.storage.remote import MissingError, RefusedError, ask, with_retries
from lightning_data_kit.storage.urls import redact, without_cache

__all__ = ["Entry", "Location", "PathLike", "is_hidden", "paths_in", "redact"]

PathLike = str | os.PathLike[str]

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))(\?.*)?$", re.IGNORECASE)


class Location(Address):
    """A file or folder, which may lie inside a zip or tar. Every listing and read of the user's data goes through it.

    Only a store's own answer counts as "not there". One that fails or refuses raises a `DataError`.
    """

    @classmethod
    def of(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a path or URL. A local path is made absolute and ignores ``storage_options``."""
        url, options = without_cache(os.fspath(path)), storage_options or {}
        if url != os.fspath(path) and "::" not in url:  # the options of a chain are by protocol
            options = options.get(url.partition("://")[0], {})
        if "://" in url:
            return cls(url, options)
        return cls(os.path.abspath(os.path.expanduser(url)))

    @classmethod
    def of_folder(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> "Location":
        """Locate a folder. A zip or tar file counts as the folder that it holds."""
        location = cls.of(path, storage_options)
        if "::" in location.url or not (archive := _ARCHIVE.search(location.url)) or os.path.isdir(location.url):
            return location
        return cls(f"{'zip' if archive[1].lower() == 'zip' else 'tar'}://::{location.url}", location.options)

    @property
    def is_worth_retrying(self) -> bool:
        """Whether a failure may be temporary. An archive retries its own requests, so what gets past it is damage."""
        return super().is_worth_retrying and not isinstance(self.connect()[0], Archive)

    @property
    def parent(self) -> "Location":
        """The folder that holds this file."""
        return self.at(posixpath.dirname(self.path().rstrip("/")))

    def info(self, name: str = "") -> Entry | None:
        """Return this file, or one below this folder, named by its whole path. ``None`` if no file is there."""
        found = self._details(name)
        return None if found is None or found["type"] == "directory" else entry(self.path(name), found)

    def is_file(self) -> bool:
        """Tell whether this is a file."""
        return self.info() is not None

    def is_folder(self) -> bool:
        """Tell whether this is a folder."""
        return (self._details("") or {}).get("type") == "directory"

    def is_open_folder(self) -> bool:
        """Tell whether a guessed place is a folder. Many stores refuse, rather than say that nothing is there."""
        try:
            return self.is_folder()
        except RefusedError:
            return False

    def files(self, name: str = "") -> list[Entry]:
        """List by name the files directly in a folder, without hidden ones. A folder that is not there has none."""
        files = listing.contents_if_any(self.below(name)).files
        return sorted(file for file in files if not is_hidden(file.name) and "/" not in file.name)

    def walk(self) -> list[Entry]:
        """List the files below this folder by name, without hidden files and folders."""
        if not self.is_folder():
            raise DataError(f"{self} is not a folder.")
        return listing.walk(self)

    def glob(self) -> list[Entry]:
        """List by whole path the files that this pattern matches, without hidden ones."""
        return listing.matches(self) if listing.is_pattern(self) else list(filter(None, [self.info()]))

    def resolved(self, names: Iterable[str]) -> list[str]:
        """Return one spelling for each of these files below this folder, by whichever folder or link it was reached."""

        @functools.cache
        def real(folder: str, slash: str) -> str:
            path = self.path(f"{folder}{slash}x").rpartition("/")[0]
            return os.path.realpath(path) if self.is_local else self.at(path).identity

        return [f"{real(folder, slash)}/{base}" for folder, slash, base in (name.rpartition("/") for name in names)]

    def read(self, name: str = "", most: int | None = None) -> bytes:
        """Return the bytes, or the first ``most``, of this file or of a file below this folder.

        Raises:
            OSError: If they cannot be read. A server is asked several times first.
        """
        if self.is_local:
            with _open_local(self.path(name)) as file:
                return file.read(-1 if most is None else most)
        try:
            place = self.below(name)
            watching.note_path(place.url)
            return read_whole(place) if most is None else bytes(ask(place, "cat_file", start=0, end=most))
        except DataError as error:
            raise OSError(str(error)) from None

    def read_json(self) -> Any:
        """Return this file's JSON, or ``None`` if it holds anything else."""
        try:
            return json.loads(self.read())
        except OSError as error:
            raise DataError(f"Could not read {self}: {redact(str(error))}") from None
        except (ValueError, RecursionError):
            return None

    def open(self, file: Entry, *, seekable: bool = True) -> AbstractContextManager[IO[bytes]]:
        """Open a listed file, named by its whole path. Unless it must be ``seekable``, HTTP needs just one request."""
        if self.is_local:
            return _open_local(file.name)
        place, fs = self.at(file.name), self.connect()[0]
        if isinstance(fs, Archive):
            return with_retries(place, lambda: fs.member(file.name))
        watching.note_path(place.url)
        return open_remote(place, file.size, seekable)

    def ranged(self, name: str) -> RangedFile | None:
        """Return a file below this folder, if parts of it can be read without the rest."""
        if isinstance(fs := self.connect()[0], Archive):
            return fs.ranged(self.path(name))
        if (found := self.info(name)) is None or not found.size:
            return None
        file = RangedFile(self.below(name), found.size, found.version)
        return file if file.serves_ranges() else None

    def write(self, name: str, content: bytes | IO[bytes]) -> None:
        """Write this file, if ``name`` is empty, or one below this folder: whole or not at all, with its folders.

        An open file is read from its start, and closed.
        """
        with io.BytesIO(content) if isinstance(content, bytes) else content as file:
            file.seek(0)
            if not self.is_local:
                ask(self.below(name), "pipe_file", file.read())
                return
            (path := Path(self.path(name))).parent.mkdir(parents=True, exist_ok=True)
            with atomic(path, private=False) as temporary, temporary.open("wb") as copy:
                shutil.copyfileobj(file, copy)

    def _details(self, name: str) -> dict[str, Any] | None:
        place = self.below(name)
        if not place.path():  # the top of an archive
            return {"type": "directory"}
        try:
            return listing.details(place)
        except MissingError:
            return None
        except RefusedError:
            if listing.is_pattern(place):  # stores answer as they like for a name with a * in it
                return None
            raise

    def new_connection(self) -> Connection:
        inner, _, outer = self.url.partition("::")
        protocol, _, path = inner.partition("://")
        if not outer or protocol not in ("tar", "zip"):
            return super().new_connection()
        url = without_cache(outer)
        archive = Location.of(url, self.options.get(url.partition("://")[0], self.options))
        file = archive_file(archive, keep_copy=url != outer)
        return (TarFolder if protocol == "tar" else ZipFolder)(file, str(archive)), path.strip("/")


def paths_in(data: Any) -> list[PathLike]:
    """Return the paths of an argument that is a path or a list of paths, and none if it is anything else."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    return items if all(isinstance(item, str | os.PathLike) for item in items) else []


def _open_local(path: str) -> IO[bytes]:
    watching.note_path(path)
    try:
        return open(path, "rb")
    except FileNotFoundError:
        if os.path.islink(path):
            raise FileNotFoundError(listing.dangling(path)) from None
        raise
