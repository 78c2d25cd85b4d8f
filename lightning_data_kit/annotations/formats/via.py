"""The VGG Image Annotator's JSON export, its project file, and its CSV, in whose cells the same JSON stands."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_data_kit.annotations import regions
from lightning_data_kit.annotations.contents import Annotations, Dialect, Request, not_read, parsed_each
from lightning_data_kit.annotations.documents import Document, Format, images_near
from lightning_data_kit.annotations.regions import Drawings, Region
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.tables import Table

_EXPORT = re.compile(r'"(_via_img_metadata|_via_settings|shape_attributes)"\s*:|"regions"\s*:\s*(\[\s*\]|\{\s*\})')
_CLOSED = 0.1  # a line whose ends are this share of its size apart is an outline
_SHAPE = "region_shape_attributes"
_TEXT_OR_UNDEFINED = re.compile(r'("(?:\\.|[^"\\])*")|\bundefined\b')  # VIA's word for an attribute never set


class _Drawn(NamedTuple):
    """A region and its attributes, or an image without any."""

    image: str
    region: Region | None
    attributes: dict[str, list[str]]


def read_csv(table: Table, request: Request) -> Annotations:
    """Read a row for each region."""
    image = next((name for name in table.names if name.casefold().lstrip("# ") == "filename"), "filename")
    names, shapes, texts = (table.text(name).to_pylist() for name in (image, _SHAPE, "region_attributes"))

    def parse(row: int) -> _Drawn:
        attributes = _TEXT_OR_UNDEFINED.sub(lambda match: match[1] or "null", texts[row] or "{}")
        return _drawn(names[row], json.loads(shapes[row] or "{}"), json.loads(attributes))

    found = _annotations(parsed_each(range(len(table)), parse, table.where, "VIA"), table.where, table, request)
    if "file_attributes" in table.names and set(table.text("file_attributes").to_pylist()) - {None, "{}"}:
        found.notes += not_read("columns", ["file_attributes"])
    return found


def read_json(documents: list[Document], request: Request) -> Annotations:
    """Read an entry for each image. Version 1 numbers the regions in a mapping, and version 2 lists them."""
    entries: dict[str, Any] = {}
    for document in documents:
        file = document.json()
        file = file.get("_via_img_metadata", file) if isinstance(file, dict) else file
        if not isinstance(file, dict | list):
            raise DataError(f"{document} is not an export of VIA.")
        pairs = file.items() if isinstance(file, dict) else enumerate(file)
        entries |= {f"{document} image {key!r}": entry for key, entry in pairs}

    def parse(place: str) -> list[_Drawn]:
        name, own = str(entries[place]["filename"]), entries[place]["regions"]
        own = list(filter(None, own.values() if isinstance(own, dict) else own))
        return [_drawn(name, it["shape_attributes"], it["region_attributes"]) for it in own] or [_Drawn(name, None, {})]

    images = parsed_each(entries, parse, str, "VIA")
    drawn = {f"{place} region {number}": it for place, own in images.items() for number, it in enumerate(own, 1)}
    found = _annotations(drawn, str, documents[0], request)
    found.folder = images_near(documents[0].folder, "images")
    if any(entries[place].get("file_attributes") for place in images):
        found.notes += not_read("fields", ["file_attributes"])
    return found


def _annotations(drawn: dict[Any, _Drawn], where: Callable[[Any], str], origin: Any, request: Request) -> Annotations:
    attributes = [it.attributes for it in drawn.values() if it.region and it.region.kind != "point"]
    key = _class_key(attributes, request.label, origin.runs[0].origin if isinstance(origin, Table) else origin)
    images, places = defaultdict(list), dict[str, Any]()
    for place, (image, region, own) in drawn.items():
        places.setdefault(image, place)
        values = own.get(key, []) if key else list(own)
        if region and region.kind == "point":
            name = next(iter(values or [value for some in own.values() for value in some]), None)
            images[image].append((place, regions.point(region.box[0], region.box[1], name)))
        elif region:
            if len(values) > 1:
                raise DataError(f"{where(place)} gives one region the classes {values}. It must have one.")
            images[image].append((place, region.named(next(iter(values), None))))
    drawings = Drawings(request)
    for image, place in places.items():
        drawings.add(place, image, (None, None), images[image])
    found = drawings.annotations(origin, roles={} if any(attributes) else {"label": None})
    found.notes += not_read("region attributes", {name for own in attributes for name in own if key and name != key})
    return found


def _drawn(image: str, shape: dict[str, Any], attributes: dict[str, Any]) -> _Drawn:
    return _Drawn(image, _region(shape) if shape else None, {key: _value(value) for key, value in attributes.items()})


def _region(shape: dict[str, Any]) -> Region:
    if shape["name"] == "point":
        return regions.point(shape["cx"], shape["cy"])
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return regions.rectangle(x, y, x + width, y + height)
    if "all_points_x" in shape:
        points = list(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
        line = regions.line(points)
        is_closed = math.dist(points[0], points[-1]) < _CLOSED * math.dist(line.box[:2], line.box[2:])
        return line if shape["name"] == "polyline" and not is_closed else regions.polygon(points)
    if shape["name"] not in ("circle", "ellipse"):
        raise DataError(f"a region of the shape {shape['name']!r} has no 'all_points_x'")
    a, b = (shape["r"],) * 2 if shape["name"] == "circle" else (shape["rx"], shape["ry"])
    return regions.ellipse(shape["cx"], shape["cy"], a, b, shape.get("theta", 0))


def _value(value: Any) -> list[str]:
    """Return an attribute's text, or its ticked boxes."""
    if isinstance(value, dict):
        return [name for name, ticked in value.items() if ticked]
    return [] if value is None or not str(value).strip() else [str(value)]


def _class_key(attributes: list[dict[str, list[str]]], given: str | None, origin: object) -> str | None:
    """Return the attribute that holds the class, or ``None`` if all are empty and their own names are the classes."""
    keys = sorted({key for own in attributes for key, values in own.items() if values})
    if given and given not in keys:
        raise DataError(f"No region of {origin} has the attribute {given!r}. {suggestion(given, keys)}")
    likely = [given] if given else [key for key in keys if re.search("class|label|categor", key.casefold())] or keys
    if len(likely) > 1:
        raise DataError(
            f"Any of the attributes {likely} could be the class in {origin}. Name it, as in "
            f"columns={{'label': {likely[0]!r}}}."
        )
    return next(iter(likely), None)


FORMAT = Format("the JSON of VIA", ".json", lambda document: bool(_EXPORT.search(document.head)), read_json)
DIALECT = Dialect("the CSV of VIA", lambda table: _SHAPE in map(str.casefold, table.names), read_csv)
