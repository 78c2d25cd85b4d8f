"""The CSV export of the VGG Image Annotator: a row for each region, whose shape and attributes are JSON."""

import json
import math
import re
from typing import Any

from lightning_data_kit.annotations.contents import (
    CORNERS,
    Annotations,
    around,
    box_table,
    not_read,
    parsed_rows,
)
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import Table

_SHAPE = "region_shape_attributes"
_TEXT_OR_UNDEFINED = re.compile(r'("(?:\\.|[^"\\])*")|\bundefined\b')  # VIA's word for an attribute never set


def recognises(table: Table) -> bool:
    """Tell whether a table is such an export."""
    return _SHAPE in map(str.casefold, table.names)


def read(table: Table, folder: Location | None, label: str | None) -> Annotations:
    """Read the regions. Any shape but a point gives the box around it."""
    image = next((name for name in table.names if name.casefold().lstrip("# ") == "filename"), "filename")
    names, shapes, texts = (table.text(name).to_pylist() for name in (image, _SHAPE, "region_attributes"))
    regions = parsed_rows(table, range(len(table)), lambda row: _region(shapes[row], texts[row]), "VIA")
    attributes = [own for box, own in regions.values() if box]
    key = _class_key(attributes, label, table)
    rows = []
    for row, (box, own) in regions.items():
        if len(values := own.get(key, []) if key else list(own)) > 1:
            raise DataError(f"{table.where(row)} gives one region the classes {values}. It must have one.")
        rows.append((row, names[row], *box, *values) if box else (row, names[row]))
    columns = ("filename", *CORNERS, *[label or "label"] * any(attributes))
    points = sum(box is None for box, _ in regions.values())
    notes = [f"left out {points:,} points"] if points else []
    notes += not_read("region attributes", {name for own in attributes for name in own if key and name != key})
    if "file_attributes" in table.names and set(table.text("file_attributes").to_pylist()) - {None, "{}"}:
        notes += not_read("columns", ["file_attributes"])
    return Annotations(box_table(rows, columns, table), folder, "xyxy", notes=notes)


def _region(shape: str | None, attributes: str | None) -> tuple[list[float] | None, dict[str, list[str]]]:
    attributes = _TEXT_OR_UNDEFINED.sub(lambda match: match[1] or "null", attributes or "{}")
    values = {key: _value(value) for key, value in json.loads(attributes).items()}
    return _box(json.loads(shape or "{}")), values


def _box(shape: dict[str, Any]) -> list[float] | None:
    """Return the corners of a shape, none for no shape, and ``None`` for a point."""
    if not shape:
        return []
    if shape["name"] == "point":
        return None
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return around([x, x + width], [y, y + height])
    if "all_points_x" in shape:
        return around(shape["all_points_x"], shape["all_points_y"])
    if shape["name"] not in ("circle", "ellipse"):
        raise DataError(f"a region of the shape {shape['name']!r} has no 'all_points_x'")
    a, b = (shape["r"],) * 2 if shape["name"] == "circle" else (shape["rx"], shape["ry"])
    cos, sin = math.cos(shape.get("theta", 0)), math.sin(shape.get("theta", 0))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return around([shape["cx"] - across, shape["cx"] + across], [shape["cy"] - down, shape["cy"] + down])


def _value(value: Any) -> list[str]:
    """Return an attribute's text, or its ticked boxes."""
    if isinstance(value, dict):
        return [name for name, ticked in value.items() if ticked]
    return [] if value is None or not str(value).strip() else [str(value)]


def _class_key(attributes: list[dict[str, list[str]]], given: str | None, table: Table) -> str | None:
    """Return the attribute that holds the class, or ``None`` if all are empty and their own names are the classes."""
    keys = sorted({key for own in attributes for key, values in own.items() if values})
    if given and given not in keys:
        raise DataError(f"No region of {table.runs[0].origin} has the attribute {given!r}. {suggestion(given, keys)}")
    likely = [given] if given else [key for key in keys if re.search("class|label|categor", key.casefold())] or keys
    if len(likely) > 1:
        raise DataError(
            f"Any of the attributes {likely} could be the class in {table.runs[0].origin}. Name it, as in "
            f"columns={{'label': {likely[0]!r}}}."
        )
    return next(iter(likely), None)
