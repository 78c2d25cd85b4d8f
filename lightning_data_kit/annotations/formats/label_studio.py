"""Label Studio's JSON export, and its CSV and JSON-MIN, which have a row for each annotation. Numbers are percent."""

import json
import math
import posixpath
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations import regions
from lightning_data_kit.annotations.contents import Annotations, Dialect, Request, not_read, parsed_each
from lightning_data_kit.annotations.documents import Document, Format, images_near
from lightning_data_kit.annotations.regions import Drawings, Region
from lightning_data_kit.annotations.run_lengths import MOST_PIXELS
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import is_image_name
from lightning_data_kit.vision.rasterizing import encode

_SHAPES = ("rectangle", "polygon", "ellipse", "brush", "keypoint")
_TASKS = re.compile(r'"(annotations|completions)"\s*:\s*\[')
_TASK_FIELDS = re.compile(r'"(result|data)"\s*:\s*[\[{]')
_OTHER_REGIONS = re.compile(r'\[\s*\{.*"(ellipselabels|brushlabels)"', re.DOTALL)
_POINTS = re.compile(r'\[\s*\{.*"keypointlabels"', re.DOTALL)
_REGIONS = re.compile(r'\[\s*\{.*"(rectanglelabels|polygonlabels)"', re.DOTALL)
_BOOKKEEPING = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "was_cancelled"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def read_table(table: Table, request: Request) -> Annotations:
    """Read each image's latest annotation. Images that nobody has labeled, or that were skipped, are left out."""
    columns = {name.casefold(): table.text(name).fill_null("").to_pylist() for name in table.names}
    image = _column(table, columns, lambda cell: is_image_name(_path(cell)), "image names", "Remove the others.")
    if request.label:
        used = [table.find(request.label).casefold()]
    else:
        pattern = _REGIONS if any(any(map(_REGIONS.match, cells)) for cells in columns.values()) else _OTHER_REGIONS
        used = [_column(table, columns, pattern.match, "regions", "Name one, as in columns={'label': ...}.")]
    if "keypoints" in request.targets:
        used += [name for name, cells in columns.items() if name not in used and any(map(_POINTS.match, cells))]
    skipped, numbers = columns.get("was_cancelled", [""] * len(table)), table.numbers("annotation_id")
    done = [row for row in range(len(table)) if numbers[row] >= 0 and skipped[row].casefold() not in ("true", "1")]
    latest = {_path(columns[image][row]): row for row in sorted(done, key=numbers.__getitem__)}

    def parse(row: int) -> list[dict[str, Any]]:
        return [value for name in used for value in json.loads(columns[name][row] or "[]")]

    drawn = parsed_each(latest.values(), lambda row: _drawn(parse(row)), table.where, "Label Studio")
    found = _annotations(latest, drawn, table, request, len(table) - len(done), len(done) - len(latest))
    found.notes += not_read("columns", columns.keys() - {image, *used} - _BOOKKEEPING)
    return found


def read_json(documents: list[Document], request: Request) -> Annotations:
    """Read tasks as `read_table` reads rows. A model's predictions are not annotations."""
    tasks, others = dict[str, Any](), set[str]()
    for document in documents:
        file = document.json()
        tasks |= {f"{document} task {n}": task for n, task in enumerate(file if isinstance(file, list) else [file], 1)}

    def finished(place: str) -> list[tuple[int, str, str, list[Any]]]:
        task = tasks[place]
        written = task.get("annotations") or task.get("completions") or []
        done = [own for own in written if not (own.get("was_cancelled") or own.get("skipped"))]
        return [(int(own.get("id") or 0), _image_of(task), place, own["result"]) for own in done]

    by_task = parsed_each(tasks, finished, str, "Label Studio")
    done = sorted((annotation for own in by_task.values() for annotation in own), key=lambda it: it[0])
    latest = {image: place for _, image, place, _ in done}
    results = {place: result for _, _, place, result in done}
    drawn = parsed_each(
        latest.values(), lambda place: _drawn(_values(results[place], request.label, others)), str, "Label Studio"
    )
    unlabeled = sum(not own for own in by_task.values())
    found = _annotations(latest, drawn, documents[0], request, unlabeled, len(done) - len(latest))
    found.folder = images_near(documents[0].folder, "images")
    found.notes += not_read("results", others)
    return found


def _annotations(
    places: Mapping[str, Any], drawn: Mapping[Any, Any], origin: Any, request: Request, unlabeled: int, earlier: int
) -> Annotations:
    drawings = Drawings(request)
    for name, place in places.items():
        if place in drawn:
            size, own = drawn[place]
            drawings.add(place, name, size, [(place, region) for region in own])
    counts = {"tasks that were not labeled": unlabeled, "earlier annotations": earlier}
    return drawings.annotations(
        origin,
        "xyxyn",
        other_names={name: _UPLOAD_PREFIX.sub("", posixpath.basename(name)) for name in places},
        notes=[f"left out {count:,} {what}" for what, count in counts.items() if count],
    )


def _image_of(task: dict[str, Any]) -> str:
    paths = [_path(value) for value in task["data"].values() if isinstance(value, str)]
    names = list(filter(is_image_name, paths)) or list(filter(is_image_name, [task.get("file_upload") or ""]))
    if not names:  # an address need not end like an image's name
        names = [_path(task["data"]["image"])] if "image" in task["data"] else paths
    if len(names) != 1:
        raise DataError(f"its `data` must name one image, but has {names or 'none'}")
    return names[0]


def _values(results: list[dict[str, Any]], tag: str | None, others: set[str]) -> list[dict[str, Any]]:
    """Return a task's regions as the CSV has them. A shape without a class takes it from the `labels` of its id."""
    labels = {own.get("id"): own["value"]["labels"] for own in results if own.get("type") == "labels"}
    values = []
    for own in results:
        shape = own["type"].removesuffix("labels")
        if shape in _SHAPES and (shape == "keypoint" or not tag or own.get("from_name") == tag):
            classes = own["value"].get(f"{shape}labels") or labels.get(own.get("id"))
            values.append({**own, **own["value"], f"{shape}labels": classes})
        elif shape:
            others.add(str(own.get("from_name") or own["type"]))
    return values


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


def _drawn(values: list[dict[str, Any]]) -> tuple[tuple[float | None, ...], list[Region]]:
    """Return an image's width and height, and its regions in fractions of them."""
    found = []
    for value in values:
        shape = next((shape for shape in _SHAPES if value.get(f"{shape}labels")), None)
        if not isinstance(labels := value.get(f"{shape}labels"), list) or len(labels) != 1:
            raise DataError(f"a region must be a shape with one class, but has {labels or 'none'}")
        width, height = float(value["original_width"]), float(value["original_height"])
        if shape == "keypoint":
            region = regions.point(value["x"] / 100, value["y"] / 100, str(labels[0]))
            found.append(region.named(None, value.get("parentID")))
        else:
            found.append(_region(shape, value, width, height).named(labels[0], value.get("id")))
    return (width, height) if values else (None, None), found


def _region(shape: str | None, value: dict[str, Any], width: float, height: float) -> Region:
    angle = math.radians(value.get("rotation") or 0)
    if shape == "polygon":
        return regions.polygon([(float(x) / 100, float(y) / 100) for x, y in value["points"]])
    if shape == "rectangle":  # which rotates clockwise about its first corner, in pixels
        cos, sin, aspect = math.cos(angle), math.sin(angle), (width / height if angle else 1)
        sides = [(0, 0), (value["width"], 0), (value["width"], value["height"]), (0, value["height"])]
        xs = [(value["x"] + across * cos - down * sin / aspect) / 100 for across, down in sides]
        ys = [(value["y"] + across * sin * aspect + down * cos) / 100 for across, down in sides]
        return regions.polygon(list(zip(xs, ys, strict=True)), "rotated" if angle else "rectangle")
    size = np.array([width, height])
    if shape == "brush":
        region = regions.painted(encode(_brushed(value["rle"], int(height), int(width))), int(height))
    else:
        (x, y), (a, b) = np.array([[value["x"], value["y"]], [value["radiusX"], value["radiusY"]]]) * size / 100
        region = regions.ellipse(x, y, a, b, angle)
    box = (region.box / np.tile(size, 2)).tolist()
    return region._replace(box=box, polygons=[polygon / size for polygon in region.polygons])


def _brushed(code: list[int], height: int, width: int) -> NDArray[np.bool_]:
    """Decode a brush's stream of bits, which holds RGBA pixels as runs of one value and stretches of several."""
    bits, at = format(int.from_bytes(bytes(code)), f"0{8 * len(code)}b"), 0

    def take(count: int) -> int:
        nonlocal at
        at += count
        return int(bits[at - count : at], 2)

    total, word = take(32), take(5) + 1
    if total != 4 * height * width or total > 4 * MOST_PIXELS:
        raise DataError("a brush's mask is not of the size of its image")
    length_bits = [take(4) + 1 for _ in range(4)]
    values, done = np.zeros(total, np.uint8), 0
    while done < total:
        is_run, length = take(1), take(length_bits[take(2)]) + 1
        values[done : done + length] = take(word) if is_run else [take(word) for _ in range(length)]
        done += length
    return values[3::4].reshape(height, width) > 127


def _has_tasks(document: Document) -> bool:
    start = document.head
    is_list = start.startswith("[") or ('"result"' in start and '"images"' not in start)
    return bool(is_list and _TASKS.search(start) and _TASK_FIELDS.search(start))


def _has_annotations(table: Table) -> bool:
    return {"annotation_id", "annotator", "lead_time"} <= set(map(str.casefold, table.names))


FORMAT = Format("the JSON of Label Studio", ".json", _has_tasks, read_json)
DIALECT = Dialect("the CSV of Label Studio", _has_annotations, read_table)
