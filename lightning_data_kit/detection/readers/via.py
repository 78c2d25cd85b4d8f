"""The CSV export of the VGG Image Annotator: a row for each region, whose shape and attributes are JSON."""

import json
import math
import re
from typing import Any

from lightning_data_kit.detection.readers.annotations import CORNERS, Annotations, around, box_table, reading_cell
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import Table

_SHAPE = "region_shape_attributes"


def recognises(table: Table) -> bool:
    """Tell whether a table is such an export."""
    return _SHAPE in map(str.casefold, table.names)


def read(table: Table, folder: Location | None, label: str | None) -> Annotations:
    """Read the regions. Any shape but a point gives the box around it."""
    image = next((name for name in table.names if name.casefold().lstrip("# ") == "filename"), "filename")
    cells = zip(*(table.text(name).to_pylist() for name in (image, _SHAPE, "region_attributes")), strict=True)
    regions, points = [], 0
    for row, (name, shape, attributes) in enumerate(cells):
        with reading_cell(table, row, "VIA"):
            shape, attributes = json.loads(shape or "{}"), json.loads(attributes or "{}")
            points += (is_point := shape.get("name") == "point")
            box = _box(shape) if shape and not is_point else []
            regions.append((row, name, box, {key: _value(value) for key, value in attributes.items()}))
    attributes = [own for _, _, box, own in regions if box]
    key = _class_key(attributes, label, table)
    rows = []
    for row, name, box, own in regions:
        if len(values := own.get(key, []) if key else list(own)) > 1:
            raise DataError(f"{table.where(row)} gives one region the classes {values}. It must have one.")
        rows.append((row, name, *box, *values) if box else (row, name))
    columns = ("filename", *CORNERS, *[label or "label"] * any(attributes))
    return Annotations(
        box_table(rows, columns, table), folder, "xyxy", notes=[f"left out {points:,} points"] * bool(points)
    )


def _box(shape: dict[str, Any]) -> list[float]:
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return around([x, x + width], [y, y + height])
    if "all_points_x" in shape:
        return around(shape["all_points_x"], shape["all_points_y"])
    a, b = (shape["r"],) * 2 if shape["name"] == "circle" else (shape["rx"], shape["ry"])
    cos, sin = math.cos(shape.get("theta", 0)), math.sin(shape.get("theta", 0))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return [shape["cx"] - across, shape["cy"] - down, shape["cx"] + across, shape["cy"] + down]


def _value(value: Any) -> list[str]:
    """Return an attribute's text, or its ticked boxes."""
    if isinstance(value, dict):
        return [name for name, ticked in value.items() if ticked]
    return [] if value is None or not str(value).strip() else [str(value)]


def _class_key(attributes: list[dict[str, list[str]]], given: str | None, table: Table) -> str | None:
    """Return the attribute that holds the class, or ``None`` if all are empty and their own names are the classes."""
    keys = sorted({key for own in attributes for key, values in own.items() if values})
    if given is not None and given not in keys:
        raise DataError(f"No region of {table.runs[0].origin} has the attribute {given!r}. {suggestion(given, keys)}")
    likely = [given] if given else [key for key in keys if re.search("class|label|categor", key.casefold())] or keys
    if len(likely) > 1:
        raise DataError(
            f"Any of the attributes {likely} could be the class in {table.runs[0].origin}. Name it, as in "
            f"columns={{'label': {likely[0]!r}}}."
        )
    return next(iter(likely), None)
