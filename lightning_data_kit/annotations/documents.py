"""Annotation files that are not tables: find them, read them within limits, and find the images that go with them."""

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_data_kit.annotations.contents import Request, refuse_all
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Entry, Location, redact
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.vision.folders import is_image_name

MOST_MIB = {".json": 2048, ".xml": 8, ".yaml": 1, ".txt": 256}
"""The largest file of each kind."""

# Which format is read where there are several.
_FOLDER_ORDER = ("", ".xml", ".yaml", ".json")
_PATTERN_ORDER = (".yaml", ".xml", ".json", "")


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
            return self.location.at(self.entry.name).read()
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


class Found(NamedTuple):
    """The annotation files of one format, and the names of those beside them. Tables have the suffix ""."""

    suffix: str
    documents: list[Document]
    others: list[str]


def find_documents(data: Any, request: Request) -> Found:
    """Return the files that ``data`` names. A folder that holds a table at its top stands for that table."""
    items = data if isinstance(data, list | tuple) else [data]
    if request.options.format or not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return Found("", [], [])
    found = [_documents_at(Location.of(item, request.storage_options), request) for item in items]
    suffix = next(suffix for suffix in _PATTERN_ORDER if any(own.suffix == suffix for own in found))
    documents = [document for own in found if own.suffix == suffix for document in own.documents]
    others = [str(document) for own in found if own.suffix != suffix for document in own.documents]
    return Found(suffix, documents, others + [name for own in found for name in own.others])


def _documents_at(location: Location, request: Request) -> Found:
    """Choose one format among the files of a folder or a pattern. Only XML is looked for in subfolders."""
    if is_folder := location.is_folder():
        entries = [it for it in location.walk() if "/" not in it.name or suffix_of(it.name) == ".xml"]
        entries = [entry._replace(name=location.path(entry.name)) for entry in entries]
    else:
        files = TableData(location, None, request.options).files
        location, entries = files[0].location, [file.entry for file in files]  # which differs for an archive
    found = defaultdict(list)
    for entry in entries:
        suffix = suffix_of(entry.name)
        if suffix in _PATTERN_ORDER[:-1]:
            found[suffix].append(Document(location, entry, request.options.encoding))
        elif suffixes(entry.name)[0][1:] in FORMATS.keys() - {"json"} or (len(entries) == 1 and not is_folder):
            found[""].append(Document(location, entry, request.options.encoding))
    suffix = next((suffix for suffix in (_FOLDER_ORDER if is_folder else _PATTERN_ORDER) if suffix in found), "")
    return Found(suffix, found.pop(suffix, []), [str(other) for others in found.values() for other in others])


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


def resolve(folder: Location, base: str, path: str) -> str:
    """Join paths of a folder's file system. Neither ``..`` nor a leading slash leaves the bucket."""
    root = "" if "::" in folder.url else base.partition("/")[0]
    inside = posixpath.normpath(posixpath.join("/", base[len(root) :], path)).lstrip("/")
    return f"{root}/{inside}".removesuffix("/" * bool(root)) if root or base.startswith("/") else inside


def images_near(folder: Location, *usual: str) -> Location:
    """Return the folder of some annotations' images: their own, or one of a usual name beside theirs."""
    if not folder.is_open_folder() or any(is_image_name(file.name) for file in folder.files()):
        return folder
    path = folder.path().rstrip("/")
    parts = path.split("/")
    apart = next((up for up in (1, 2) if up <= len(parts) and parts[-up].casefold().startswith("annotation")), None)
    above, below = "../" * (apart or 1), [parts[-1]] if apart == 2 else []
    beside = [above + "/".join([name, *rest]) for rest in (below, ()) for name in usual if name]
    candidates = (resolve(folder, path, name) for name in ([*beside, above] if apart else [*usual, *beside]))
    return next((near for near in map(folder.at, candidates) if near.is_open_folder()), folder)
