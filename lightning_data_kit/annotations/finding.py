"""Find the annotation files that an argument names, tell their format, and read them."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_data_kit.annotations import vertex
from lightning_data_kit.annotations.columns import has_no_header, headerless_names
from lightning_data_kit.annotations.contents import Annotations, Request, listed
from lightning_data_kit.annotations.documents import Document, Format, probes, suffix_of
from lightning_data_kit.annotations.formats import DIALECTS, FORMATS
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Entry, Location, paths_in
from lightning_data_kit.storage.parsed import parsed_once
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables import formats as tables
from lightning_data_kit.storage.tables.files import RowFile, suffixes
from lightning_data_kit.storage.tables.table import joined
from lightning_data_kit.vision.folders import is_image_name

_NAMES = [
    "a table with a row for each object",
    *(it.name for it in FORMATS),
    *(it.name for it in DIALECTS),
    vertex.NAME,
    "WebDataset shards with a .json of boxes for each image",
    "Parquet or a Hugging Face dataset with embedded images",
]
KNOWN_FORMATS = "Annotations must be one of these:" + "".join(f"\n  {name}" for name in _NAMES)

_TABLE = ""
_SUFFIXES = list(dict.fromkeys(it.suffix for it in FORMATS))
# Which files are read where there are several kinds.
_FOLDER_ORDER = list(dict.fromkeys([_TABLE, ".xml", ".yaml", ".json", *_SUFFIXES]))
_PATTERN_ORDER = list(dict.fromkeys([".yaml", ".xml", ".json", _TABLE, *_SUFFIXES]))


class _Found(NamedTuple):
    """The files of one format, which is ``None`` for a table, and the names of other annotation files beside them."""

    format: Format | None
    documents: list[Document]
    others: list[str]


def read_annotations(data: Any, request: Request) -> Annotations:
    """Read annotations in whichever format they are."""
    found, documents, others = _find(data, request)
    if found:
        annotations = found.read(documents, request)
    elif documents and all(is_image_name(document.entry.name) for document in documents):
        raise DataError(f"{documents[0]} is an image, not annotations. Pass its folder as images=. {KNOWN_FORMATS}")
    else:
        try:
            annotations = _read_table(data, request)
        except DataError as error:
            if documents and _is_table(documents[0].entry.name):
                raise
            unknown = f"{documents[0]} is in no known format. As a table: " if documents else ""
            raise DataError(f"{unknown}{error}\n{KNOWN_FORMATS}") from None
        others = [name for name in others if suffix_of(name) != ".json"]  # which is a table here
    if others:
        annotations.notes.append(listed("files of another format than the others are not read", others))
    return annotations


def is_annotation_name(name: str) -> bool:
    """Tell whether a file's name ends like a table's or like that of another format."""
    return suffixes(name)[0][1:] in tables.FORMATS or suffix_of(name) in _SUFFIXES


def has_format(data: Any, request: Request) -> bool:
    """Tell whether ``data`` names annotation files other than tables."""
    try:
        return _find(data, request).format is not None
    except DataError:
        return False


def has_validation(data: Any, storage_options: dict[str, Any] | None, cache: Cache) -> bool:
    """Tell whether annotations describe a dataset that has validation images of its own."""
    if not isinstance(data, str | os.PathLike) or not data:
        return False
    if (suffix := suffix_of(os.fspath(data)))[1:] in tables.FORMATS:
        return False

    def look() -> bool:
        found, documents, _ = _find(data, Request(storage_options=storage_options))
        return bool(found and found.has_validation and found.has_validation(documents))

    try:
        return parsed_once(cache, data, "has_validation", look) if os.path.isdir(data) else look()
    except (DataError, OSError):
        # Reading reports the fault, unless only predictions are wanted. A server may be back by then, and its
        # failure must not have chosen other validation images.
        return suffix in (".yaml", ".data") and "://" in os.fspath(data)


def _find(data: Any, request: Request) -> _Found:
    if request.options.format or not (items := paths_in(data)):
        return _Found(None, [], [])
    found = [_find_at(Location.of(item, request.storage_options), request) for item in items]
    chosen = min((own.format for own in found), key=lambda it: _PATTERN_ORDER.index(it.suffix if it else _TABLE))
    documents = [document for own in found if own.format is chosen for document in own.documents]
    others = [str(document) for own in found if own.format is not chosen for document in own.documents]
    return _Found(chosen, documents, others + [name for own in found for name in own.others])


def _find_at(location: Location, request: Request) -> _Found:
    """Look at a folder, a file or a pattern. An archive that holds no table is a folder."""
    if location.is_folder():
        return _in_folder(location, request)
    archive = Location.of_folder(location.url, location.options)
    is_archive = archive.url != location.url and suffixes(location.url)[0][1:] not in tables.FORMATS
    if is_archive and location.is_file() and not any(_is_table(file.name) for file in archive.walk()):
        found = _in_folder(archive, request)
        if found.format:
            return found
    files = TableData(location, None, request.options).files
    location, entries = files[0].location, [file.entry for file in files]  # which differs for an archive
    found = _chosen(location, entries, None, request)
    if not found.documents and len(entries) == 1:
        return _Found(None, [Document(location, entries[0], request.options.encoding)], [])
    return found


def _in_folder(folder: Location, request: Request) -> _Found:
    """A table at the top of a folder stands for it. Only some formats are looked for in subfolders."""
    nested = tuple(it.suffix for it in FORMATS if it.is_nested)
    top = folder.path("x")[:-1]
    entries = [
        Entry(top + name, size, version)
        for name, size, version in folder.walk()
        if "/" not in name or name.partition("?")[0].lower().endswith(nested)
    ]
    return _chosen(folder, entries, top, request)


def _chosen(location: Location, entries: list[Entry], top: str | None, request: Request) -> _Found:
    """Choose one format among some files. ``top`` is what the paths start with, if they are those of a folder."""
    by_suffix = defaultdict(list)
    for entry in entries:
        if (suffix := suffix_of(entry.name)) in _SUFFIXES or _is_table(entry.name):
            by_suffix[suffix if suffix in _SUFFIXES else _TABLE].append(
                Document(location, entry, request.options.encoding)
            )
    order = _PATTERN_ORDER if top is None else _FOLDER_ORDER
    kinds = [_recognized(suffix, by_suffix[suffix], top) for suffix in order if suffix in by_suffix]
    if not (known := [kind for kind in kinds if kind.format or _are_tables(kind.documents)]):
        return _Found(None, by_suffix[".json"], [])
    first = known[0]
    used = first.format.includes if first.format else ()
    others = [it for kind in known[1:] for it in kind.documents if suffix_of(it.entry.name) not in used]
    others += [
        it for kind in kinds if kind not in known for it in kind.documents if suffix_of(it.entry.name) == ".json"
    ]
    return first._replace(others=first.others + list(map(str, others)))


def _are_tables(documents: list[Document]) -> bool:
    name = documents[0].entry.name if documents else ""
    return _is_table(name) or (suffix_of(name) == ".json" and documents[0].head.startswith("["))


def _recognized(suffix: str, documents: list[Document], top: str | None) -> _Found:
    def is_at_top(document: Document) -> bool:
        return top is None or "/" not in document.entry.name[len(top) :]

    for document in probes(documents):
        for found in FORMATS:
            if found.suffix == suffix and (found.is_nested or is_at_top(document)) and found.recognizes(document):
                own = [it for it in documents if found.is_nested or is_at_top(it)]
                return _Found(found, own, [str(it) for it in documents if not (found.is_nested or is_at_top(it))])
    return _Found(None, list(filter(is_at_top, documents)), [])


def _is_table(name: str) -> bool:
    return suffixes(name)[0][1:] in tables.FORMATS.keys() - {"json"}


def _read_table(data: Any, request: Request) -> Annotations:
    found = TableData(data, request.storage_options, request.options)
    folders = {file.location.parent.url: file.location.parent for file in found.files}
    folder = next(iter(folders.values())) if len(folders) == 1 else None
    if found.files and request.options.column_names is None:
        texts = [file for file in found.files if isinstance(file, RowFile)]
        if texts == found.files and vertex.recognizes(texts[0]):
            return vertex.read(texts, folder)
        if has_no_header(cells := found.first_row()):
            names = headerless_names(cells, found.origin)
            return _read_table(data, replace(request, options=replace(request.options, column_names=names)))
    table = joined(list(found.blocks()))
    dialect = next((dialect for dialect in DIALECTS if dialect.recognizes(table)), None)
    return replace(dialect.read(table, request) if dialect else Annotations(table, is_users_table=True), folder=folder)
