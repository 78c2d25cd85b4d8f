"""The CSV export of Label Studio: a row for each annotation of an image, whose regions are JSON, in percent."""

import json
import math
import posixpath
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from lightning_data_kit.annotations.contents import (
    CORNERS,
    SIZE,
    Annotations,
    around,
    box_table,
    not_read,
    parsed_rows,
)
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import is_image_name

_REGIONS = re.compile(r'\[\s*\{.*"(rectanglelabels|polygonlabels)"', re.DOTALL)
_BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "was_cancelled"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def recognises(table: Table) -> bool:
    """Tell whether a table is such an export."""
    return {"annotation_id", "annotator", "lead_time"} <= set(map(str.casefold, table.names))


def read(table: Table, folder: Location | None, label: str | None) -> Annotations:
    """Read each image's latest annotation. Images that nobody has labelled, or that were skipped, are left out."""
    columns = {name.casefold(): table.text(name).fill_null("").to_pylist() for name in table.names}
    image = _column(table, columns, lambda cell: is_image_name(_path(cell)), "image names", "Remove the others.")
    advice = "Name one, as in columns={'label': ...}."
    region = table.find(label).casefold() if label else _column(table, columns, _REGIONS.match, "regions", advice)
    images, regions = columns[image], columns[region]
    skipped, numbers = columns.get("was_cancelled", [""] * len(table)), table.numbers("annotation_id")
    done = [row for row in range(len(table)) if numbers[row] >= 0 and skipped[row].casefold() not in ("true", "1")]
    latest = {_path(images[row]): row for row in sorted(done, key=numbers.__getitem__)}
    boxes = parsed_rows(
        table, latest.values(), lambda row: list(map(_cells, json.loads(regions[row] or "[]"))), "Label Studio"
    )
    rows = [(row, name, *cells) for name, row in latest.items() if row in boxes for cells in boxes[row] or [()]]
    counts = {"rows that were not labelled": len(table) - len(done), "earlier annotations": len(done) - len(latest)}
    return Annotations(
        box_table(rows, ("filename", label or "label", *SIZE, *CORNERS), table),
        folder,
        "xyxyn",
        other_names={name: _UPLOAD_PREFIX.sub("", posixpath.basename(name)) for name in latest},
        notes=[f"left out {count:,} {what}" for what, count in counts.items() if count]
        + not_read("columns", columns.keys() - {image, region} - _BOOKKEEPING),
    )


def _column(table: Table, columns: dict[str, list[str]], fits: Any, what: str, if_several: str) -> str:
    """Find a column by its cells, as each project names its own."""
    found = [name for name, cells in columns.items() if any(map(fits, cells))]
    if len(found) != 1:
        advice = if_several if found else "Export an image project with RectangleLabels or PolygonLabels."
        raise DataError(
            f"{table.runs[0].origin} is from Label Studio, and must have one column of {what}, but has "
            f"{found or 'none'}. {advice}"
        )
    return found[0]


def _path(cell: str) -> str:
    """Return the file that an address means. Local storage has it in the query."""
    try:
        address = urlsplit(cell)
    except ValueError:
        return cell
    return parse_qs(address.query).get("d", [unquote(address.path)])[0].lstrip("/")


def _cells(region: dict[str, Any]) -> list[Any]:
    labels = region.get("rectanglelabels") or region.get("polygonlabels")
    if not isinstance(labels, list) or len(labels) != 1:
        raise DataError(f"a region must be a rectangle or a polygon with one class, but has {labels or 'none'}")
    width, height = float(region["original_width"]), float(region["original_height"])
    if "points" in region:
        xs, ys = zip(*region["points"], strict=True)
    else:  # a rectangle turns clockwise about its first corner, in pixels
        angle = math.radians(region.get("rotation") or 0)
        cos, sin, aspect = math.cos(angle), math.sin(angle), (width / height if angle else 1)
        sides = [(across, down) for across in (0, region["width"]) for down in (0, region["height"])]
        xs = tuple(region["x"] + across * cos - down * sin / aspect for across, down in sides)
        ys = tuple(region["y"] + across * sin * aspect + down * cos for across, down in sides)
    return [str(labels[0]), width, height, *(percent / 100 for percent in around(xs, ys))]
