"""Annotation files that are not tables: find them, read them within limits, and find the images that go with them."""

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_data_kit.detection.readers.annotations import Request, refuse_all
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Entry, Location, redact
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.vision.folders import is_image_name

MOST_MIB = {".json": 2048, ".xml": 8, ".yaml": 1, ".txt": 256}
"""The largest file of each kind."""


@dataclass(repr=False)
class Document:
    """A file, whose entry is named by its whole path in the location's file system."""

    location: Location
    entry: Entry
    encoding: str

    def __repr__(self) -> str:
        return redact(posixpath.basename(self.entry.name))

    @property
    def folder(self) -> Location:
        """The folder that it lies in."""
        return self.location.at(posixpath.dirname(self.entry.name))

    def read(self) -> bytes:
        """Return its bytes."""
        most = MOST_MIB.get(suffix_of(self.entry.name), MOST_MIB[".txt"])
        if self.entry.size > most << 20:
            raise DataError(f"{self} has {self.entry.size >> 20:,} MiB, and such a file may have {most:,}. Split it.")
        try:
            if self.location.is_local:
                return self.location.read(self.entry.name)
            content: bytes = self.location.connect()[0].cat_file(self.entry.name)
            return content
        except OSError as error:
            raise DataError(f"Could not read {self}: {redact(str(error))}") from None

    def text(self) -> str:
        """Return its text."""
        with self.parsing("text in that encoding. Pass its own, such as encoding='cp1252' or encoding='utf-16'"):
            return self.read().decode(self.encoding)

    @contextlib.contextmanager
    def parsing(self, kind: str, *others: type[Exception]) -> Iterator[None]:
        """Turn a parser's errors into one that names the file."""
        errors: tuple[type[Exception], ...] = (ValueError, *others)
        try:
            yield
        except DataError:
            raise
        except RecursionError:
            raise DataError(f"{self} is nested too deeply to be {kind}.") from None
        except errors as error:
            raise DataError(f"{self} is not {kind}: {str(error)[:300]}") from None


def suffix_of(name: str) -> str:
    """Return the suffix of a file that is not compressed, in its usual spelling."""
    return "".join(suffixes(name)).replace(".yml", ".yaml")


def find_documents(data: Any, request: Request) -> dict[str, list[Document]]:
    """Return the files that ``data`` names, by suffix. A folder that holds a table at its top stands for that table."""
    items = data if isinstance(data, list | tuple) else [data]
    if request.options.format or not all(isinstance(item, str | os.PathLike) for item in items):
        return {}
    found = defaultdict(list)
    for location in (Location.of(item, request.storage_options) for item in items):
        if location.is_folder():
            entries = [entry._replace(name=location.path(entry.name)) for entry in _annotation_files(location.walk())]
        else:
            entries = [file.entry for file in TableData(location, None, request.options).files]
        for entry in entries:
            found[suffix_of(entry.name)].append(Document(location, entry, request.options.encoding))
    return found


def _annotation_files(entries: list[Entry]) -> list[Entry]:
    top = [entry for entry in entries if "/" not in entry.name]
    if any(suffixes(entry.name)[0][1:] in FORMATS.keys() - {"json"} for entry in top):
        return []
    for suffix, among in ((".xml", entries), (".yaml", top), (".json", top)):
        if files := [entry for entry in among if suffix_of(entry.name) == suffix]:
            return files
    return []


def read_each(read: Callable[[Document], Any], documents: Sequence[Document]) -> list[tuple[Document, Any]]:
    """Read many small files, several at a time if they are remote, and refuse those that cannot be read."""

    def tried(document: Document) -> tuple[Document, Any]:
        try:
            return document, read(document)
        except DataError as error:
            return document, error

    results = list(concurrently(tried, documents, threads=bool(documents) and not documents[0].location.is_local))
    refuse_all([str(result) for _, result in results if isinstance(result, DataError)])
    return [(document, result) for document, result in results if not isinstance(result, DataError)]


def images_near(folder: Location, *usual: str) -> Location:
    """Return the folder of some annotations' images: their own, or one of a usual name beside theirs."""
    fs, path = folder.connect()
    if not folder.is_folder() or any(map(is_image_name, fs.ls(path, detail=False))):
        return folder
    parts = path.rstrip("/").split("/")
    last = len(parts) - 1
    apart = next((i for i in (last, last - 1) if i >= 0 and parts[i].casefold().startswith("annotation")), None)
    at = last if apart is None else apart
    beside = ["/".join([*parts[:at], name, *rest]) for rest in (parts[at + 1 :], ()) for name in usual]
    candidates = [*(f"{path}/{name}" for name in usual), *beside] if apart is None else [*beside, "/".join(parts[:at])]
    return next((folder.at(candidate) for candidate in candidates if fs.isdir(candidate)), folder)
