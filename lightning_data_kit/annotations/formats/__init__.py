"""One small reader for each format of annotations. All of them give the same table of boxes."""

from dataclasses import replace
from typing import Any

from lightning_data_kit.annotations.columns import KNOWN_FORMATS, has_no_header, headerless_names
from lightning_data_kit.annotations.contents import Annotations, Request, listed
from lightning_data_kit.annotations.documents import find_documents, suffix_of
from lightning_data_kit.annotations.formats import coco, label_studio, vertex, via, voc, yolo
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.files import RowFile
from lightning_data_kit.storage.tables.table import joined
from lightning_data_kit.vision.folders import is_image_name

__all__ = ["Annotations", "Request", "read_annotations"]


def read_annotations(data: Any, request: Request) -> Annotations:
    """Read annotations in whichever format they are."""
    suffix, documents, others = find_documents(data, request)
    if documents and all(is_image_name(document.entry.name) for document in documents):
        raise DataError(f"{documents[0]} is an image, whose folder belongs in images=. {KNOWN_FORMATS}")
    if suffix == ".yaml":
        if len(documents) > 1:
            raise DataError(f"{documents[0]} and {documents[1]} both describe a dataset. Pass one of them.")
        annotations = yolo.read(documents[0], request)
    elif suffix == ".xml":
        annotations = voc.read(documents)
    elif suffix == ".json" and (found := coco.read(documents, request)):
        annotations = found
    else:
        try:
            annotations = _read_table(data, request)
        except DataError as error:
            if documents and suffix != ".json":
                raise
            raise DataError(f"{error}\n{KNOWN_FORMATS}") from None
        others = [name for name in others if suffix_of(name) in (".xml", ".yaml")]  # JSON is a table here
    if others:
        annotations.notes.append(listed("files of another format than the others are not read", others))
    return annotations


def _read_table(data: Any, request: Request) -> Annotations:
    found = TableData(data, request.storage_options, request.options)
    folders = {file.location.parent.url: file.location.parent for file in found.files}
    folder = next(iter(folders.values())) if len(folders) == 1 else None
    if found.files and request.options.column_names is None:
        texts = [file for file in found.files if isinstance(file, RowFile)]
        if texts == found.files and vertex.recognises(texts[0]):
            return vertex.read(texts, folder)
        if has_no_header(cells := found.first_row()):
            names = headerless_names(cells, found.origin)
            return _read_table(data, replace(request, options=replace(request.options, column_names=names)))
    table = joined(list(found.blocks()))
    for tool in (via, label_studio):
        if tool.recognises(table):
            annotations: Annotations = tool.read(table, folder, request.label)
            return annotations
    return Annotations(table, folder, is_users_table=True)
