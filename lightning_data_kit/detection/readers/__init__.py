"""One small reader for each format of annotations. All of them give the same table of boxes."""

from dataclasses import replace
from typing import Any

from lightning_data_kit.detection.columns import RETINANET, has_no_header
from lightning_data_kit.detection.readers import coco, label_studio, vertex, via, voc, yolo
from lightning_data_kit.detection.readers.annotations import Annotations, Request
from lightning_data_kit.detection.readers.documents import find_documents
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.files import RowFile
from lightning_data_kit.storage.tables.table import joined

__all__ = ["Annotations", "Request", "read_annotations"]


def read_annotations(data: Any, request: Request) -> Annotations:
    """Read annotations in whichever format they are."""
    found = find_documents(data, request)
    if ".yaml" in found:
        if len(found[".yaml"]) > 1:
            raise DataError(f"{found['.yaml'][0]} and {found['.yaml'][1]} both describe a dataset. Pass one of them.")
        return yolo.read(found[".yaml"][0], request)
    if ".xml" in found:
        return voc.read(found[".xml"])
    return (".json" in found and coco.read(found[".json"], request)) or _read_table(data, request)


def _read_table(data: Any, request: Request) -> Annotations:
    found = TableData(data, request.storage_options, request.options)
    folders = {file.location.parent.url: file.location.parent for file in found.files}
    folder = next(iter(folders.values())) if len(folders) == 1 else None
    if found.files and request.options.column_names is None:
        texts = [file for file in found.files if isinstance(file, RowFile)]
        if texts == found.files and vertex.recognises(texts[0]):
            return vertex.read(texts, folder)
        if has_no_header(cells := found.first_row()):
            names = RETINANET[: max(len(cells), 6) if not any(cells[1:]) else len(cells)]
            return _read_table(data, replace(request, options=replace(request.options, column_names=names)))
    table = joined(list(found.blocks()))
    for tool in (via, label_studio):
        if tool.recognises(table):
            annotations: Annotations = tool.read(table, folder, request.label)
            return annotations
    return Annotations(table, folder)
