"""Annotation files that are not tables: read them within limits, and find the images that go with them."""

import contextlib
import functools
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_data_kit.annotations.contents import Annotations, Request, refuse_all
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.storage.files import Entry, Location, redact
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.split_names import refuse_mixed_splits
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.vision.folders import is_image_name

MOST_MIB = {".json": 2048, ".yaml": 1, ".txt": 256}
"""The largest file of each kind."""

_HEAD, _LINE = 1 << 16, 400
_PROBES_A_FOLDER, _MOST_PROBES = 4, 64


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

    @functools.cached_property
    def head(self) -> str:
        """Its start, by which formats recognize it. Only ASCII is sure to be right."""
        start = self._bytes(_HEAD if self.entry.size > _HEAD else None)[:_HEAD]
        return start.replace(b"\0", b"").decode("utf-8", "ignore").lstrip("\ufeff \t\r\n")

    @property
    def first_line(self) -> str:
        """The start of its first line that is not blank."""
        return self.head[:_LINE].replace("\r", "\n").partition("\n")[0].strip()

    @property
    def is_long(self) -> bool:
        """Whether there may be more of it than its `head`."""
        return not 0 < self.entry.size <= _HEAD

    def read(self, most_mib: int | None = None) -> bytes:
        """Return its bytes, unless there are more than a limit, which by default goes by its suffix."""
        if self.entry.size > 1 << 20:
            most = most_mib or MOST_MIB.get(suffix_of(self.entry.name), MOST_MIB[".txt"])
            if self.entry.size > most << 20:
                size = self.entry.size >> 20
                raise DataError(f"{self} has {size:,} MiB, over the limit of {most:,} MiB for its format. Split it.")
        return self._bytes(None)

    def text(self, most_mib: int | None = None) -> str:
        """Return its text."""
        try:
            return self.read(most_mib).decode(self.encoding)
        except UnicodeError as error:
            raise DataError(
                f"{self} is not text in that encoding. Pass its own, such as encoding='cp1252' or encoding='utf-16': "
                f"{error}"
            ) from None

    def json(self) -> Any:
        """Return its JSON."""
        with self.parsing("JSON"):
            return json.loads(self.text())

    def _bytes(self, most: int | None) -> bytes:
        try:
            if self.location.is_local:
                return self.location.read(self.entry.name, most)
            return self.location.at(self.entry.name).read(most=most)
        except OSError as error:
            raise DataError(f"Could not read {self}: {redact(str(error))}") from None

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


class Format(NamedTuple):
    """A format of annotation files.

    Attributes:
        name: For the list of what is read.
        is_nested: Whether its files are looked for in subfolders too.
        has_validation: Tells whether the files describe a dataset with a validation split of its own.
        includes: The suffixes of further files that it reads by itself.
    """

    name: str
    suffix: str
    recognizes: Callable[[Document], bool]
    read: Callable[[list[Document], Request], Annotations]
    is_nested: bool = False
    has_validation: Callable[[list[Document]], bool] | None = None
    includes: tuple[str, ...] = ()


def probes(documents: Sequence[Document], most: int | None = _MOST_PROBES) -> list[Document]:
    """Return a few files of each folder to tell the format by, from the top down. Empty ones tell nothing."""
    found, counts = [], Counter[str]()
    for document in [document for document in documents if document.entry.size] or documents:
        counts[folder := document.entry.name.rpartition("/")[0]] += 1
        if counts[folder] <= _PROBES_A_FOLDER:
            found.append(document)
    return sorted(found, key=lambda document: document.entry.name.count("/"))[:most]


def below_top(documents: Sequence[Document]) -> tuple[Location, dict[str, str]]:
    """Return the folder that some files share, and each one's path below it, by its whole path."""
    paths = [document.entry.name for document in documents]
    top = posixpath.commonprefix([min(paths), max(paths)]).rpartition("/")[0]
    return documents[0].location.at(top), {path: path[len(top) :].lstrip("/") for path in paths}


def refuse_several_splits(documents: Sequence[Document]) -> None:
    """Refuse files of one image each that lie in folders such as ``train`` and ``test``."""
    top, names = below_top(documents)
    refuse_mixed_splits(top, set(map(posixpath.dirname, names.values())))


def read_each(read: Callable[[Document], Any], documents: Sequence[Document]) -> list[tuple[Document, Any]]:
    """Read many small files, several at a time if they are remote, and refuse those that cannot be read."""

    def tried(document: Document) -> tuple[Document, Any]:
        try:
            return document, read(document)
        except DataError as error:
            return document, error

    found = concurrently(tried, documents, threads=bool(documents) and not documents[0].location.is_local)
    results = list(progress(found, "Reading label files", len(documents), "file"))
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
