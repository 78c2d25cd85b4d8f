"""LabelMe, and the tools that follow it such as AnyLabeling: a JSON file for each image."""

import base64
import io
import math
import posixpath
import re
from typing import Any

import msgspec
import numpy as np
import PIL.Image

from lightning_data_kit.annotations import regions, run_lengths
from lightning_data_kit.annotations.contents import Annotations, Request, listed, not_read, parsed_each
from lightning_data_kit.annotations.documents import (
    Document,
    Format,
    below_top,
    images_near,
    read_each,
    refuse_several_splits,
    resolve,
)
from lightning_data_kit.annotations.regions import Drawings, Region
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location

IGNORED = "__ignore__"
"""The class of regions that no loss should count. They are painted into a mask, but are no objects."""

_OWN_FIELDS = re.compile(r'"shapes"\s*:\s*\[|"imageData"\s*:')
_READ = {"label", "points", "group_id", "shape_type", "mask", "difficult", "direction"}


class _LabelMeFile(msgspec.Struct, rename="camel"):
    """Without the copy of the image that a file may hold."""

    shapes: Any = None
    image_path: Any = None
    image_width: Any = None
    image_height: Any = None
    flags: Any = None


def read(documents: list[Document], request: Request) -> Annotations:
    """Read the files. An image has its file's name or, failing that, the one inside, which renaming leaves stale."""
    decoded = read_each(_decoded, documents)
    if not (own := [(document, file) for document, file in decoded if file.shapes is not None]):
        raise DataError(f"{documents[0]} is not a file of LabelMe that can be read: it must have `shapes`.")
    refuse_several_splits([document for document, _ in own])
    top, names = below_top([document for document, _ in own])
    files = {names[document.entry.name]: file for document, file in own}
    drawings, other_names, fields, ignored = Drawings(request), {}, set[str](), 0
    for name, (size, drawn) in parsed_each(files, lambda name: _drawn(files[name]), str, "LabelMe").items():
        file, image = files[name], name.rpartition(".")[0]
        kept = [(number, it) for number, it in enumerate(drawn, 1) if request.in_layers or it.label != IGNORED]
        ignored += len(drawn) - len(kept)
        drawings.add(name, image, size, [(f"{name} shape {number}", it) for number, it in kept])
        other_names[image] = str(file.image_path or image)
        fields.update(field for shape in file.shapes for field, value in shape.items() if _is_set(value))
        fields.update(["flags"] * _is_set(file.flags))
    notes = not_read("fields", fields - _READ)
    if ignored:
        notes.append(f"left out {ignored:,} {IGNORED} regions")
    if others := [str(document) for document, file in decoded if file.shapes is None]:
        notes.append(listed("JSON files have no `shapes`, and are not read", others))
    return drawings.annotations(top, folder=_images(top, *own[0]), other_names=other_names, notes=notes)


def _decoded(document: Document) -> _LabelMeFile:
    with document.parsing("JSON"):
        file = msgspec.json.decode(document.text(), type=_LabelMeFile | list[msgspec.Raw])
    return file if isinstance(file, _LabelMeFile) else _LabelMeFile()


def _is_set(value: Any) -> bool:
    return any(value.values()) if isinstance(value, dict) else bool(value)


def _images(top: Location, document: Document, file: _LabelMeFile) -> Location:
    """Follow the path from a file to its image, where the files lie in one folder."""
    written = posixpath.dirname(str(file.image_path or "").replace("\\", "/"))
    if written and document.folder.path() == top.path():
        folder = top.at(resolve(top, top.path(), written))
        if folder.is_open_folder():
            return folder
    return images_near(top, "images", "JPEGImages") if document.folder.path() == top.path() else top


def _drawn(file: _LabelMeFile) -> tuple[list[float | None], list[Region]]:
    size = [float(side) if side else None for side in (file.image_width, file.image_height)]
    drawn = [_region(shape, file).named(shape["label"], shape.get("group_id")) for shape in file.shapes]
    return size, [it._replace(difficult=bool(own.get("difficult"))) for it, own in zip(drawn, file.shapes, strict=True)]


def _region(shape: dict[str, Any], file: _LabelMeFile) -> Region:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "polygon":
        return regions.polygon(points)
    if kind == "rectangle":
        return regions.rectangle(*regions.line(points).box)
    if kind in ("rotation", "oriented_rectangle"):
        return regions.polygon(points, "rotated")
    if kind in ("line", "linestrip"):
        return regions.line(points)
    x, y = points[0]
    if kind in ("point", "points"):
        return regions.point(x, y, str(shape["label"]))
    if kind == "circle":
        radius = math.dist(*points)
        return regions.ellipse(x, y, radius, radius)
    if kind != "mask":
        raise DataError(f"the shape_type {kind!r} is not read")
    height, width = int(file.image_height), int(file.image_width)
    with PIL.Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as picture:
        if picture.width > width + 1 or picture.height > height + 1:
            raise DataError("a mask is larger than its image")
        window = np.asarray(picture.convert("L")) > 0
    return regions.painted(run_lengths.from_window(window, int(x), int(y), height, width), height)


def _recognizes(document: Document) -> bool:
    return document.head.startswith("{") and bool(_OWN_FIELDS.search(document.head))


FORMAT = Format("LabelMe JSON", ".json", _recognizes, read, is_nested=True)
