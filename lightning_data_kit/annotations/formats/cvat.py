"""CVAT's own XML, for images or for video."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import pyarrow as pa

from lightning_data_kit.annotations import regions, run_lengths
from lightning_data_kit.annotations.contents import Annotations, Request, not_read, parsed_each
from lightning_data_kit.annotations.documents import Document, Format, below_top, images_near
from lightning_data_kit.annotations.regions import Drawings, Region
from lightning_data_kit.annotations.xml_files import parse_xml
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.split_names import refuse_mixed_splits
from lightning_data_kit.storage.tables import Table

_MOST_MIB = 512
_START = re.compile(r"<annotations>\s*<(version|meta|image|track)\b")
_SHAPES = {"box", "polygon", "polyline", "points", "ellipse", "mask", "skeleton"}
_SPLITS = {"validation": "val", "valid": "val", "val": "val", "test": "test", "testing": "test"}


class _CvatImage(NamedTuple):
    name: str
    size: list[str | None]  # width, height
    shapes: list[Element]
    subset: str = ""


def read(documents: list[Document], request: Request) -> Annotations:
    """Read the shapes of each image or frame. A project's subsets become the column ``split``."""
    top, files = below_top(documents)
    refuse_mixed_splits(top, files.values())
    images, labels = dict[str, _CvatImage](), list[Element]()
    for document in documents:
        root = parse_xml(document, _MOST_MIB)
        if root.tag != "annotations":
            raise DataError(f"{document} is not CVAT's XML like the other files. Pass those alone.")
        folder = files[document.entry.name].rpartition("/")[0]  # each task counts its frames from 0
        for image in _images(root):
            name = "/".join(filter(None, [folder, image.subset, image.name]))
            if images.setdefault(name, image) is not image:
                raise DataError(f"{document} has the image {name!r} a second time. Each must be distinct.")
        labels += root.iterfind("meta/*/labels/label")

    def parse(name: str) -> tuple[list[float | None], list[tuple[str, Region]]]:
        _, size, shapes, _ = images[name]
        numbered = [(number, shape) for number, shape in enumerate(shapes, 1) if shape.tag in _SHAPES]
        if request.in_layers:
            numbered.sort(key=lambda both: int(both[1].get("z_order", 0)))
        drawn = [(f"{where(name)} shape {number}", _region(shape, size), shape) for number, shape in numbered]
        named = [(place, it.named(own.get("label"), own.get("group_id") or None)) for place, it, own in drawn]
        return [float(side) if side else None for side in size], named

    def where(name: str) -> str:
        return f"{documents[0]} image {name!r}" if len(documents) == 1 else f"image {name!r}"

    drawings = Drawings(request)
    for name, (size, drawn) in parsed_each(images, parse, where, "CVAT").items():
        drawings.add(where(name), name, size, drawn)
    shapes = [shape for image in images.values() for shape in image.shapes]
    attributes = {it.get("name", "") for shape in shapes for it in shape.findall("attribute")}
    classes = [it for it in labels if it.find("parent") is None and it.findtext("type") not in ("tag", "points")]
    found = drawings.annotations(
        documents[0],
        names=list(dict.fromkeys(it.findtext("name", "") for it in labels if it.find("parent") is not None)),
        folder=images_near(top, "images"),
        categories={
            name: number for number, name in enumerate(dict.fromkeys(it.findtext("name", "") for it in classes), 1)
        },
        notes=not_read("shapes", {shape.tag for shape in shapes} - _SHAPES) + not_read("attributes", attributes),
    )
    splits = {name: _SPLITS.get(image.subset.casefold(), "train") for name, image in images.items()}
    if len(set(splits.values())) > 1:
        column = pa.array(map(splits.get, found.table.column("filename").to_pylist()), pa.string())
        found.table = Table(found.table.arrow.append_column("split", column), found.table.runs)
        found.notes.append("the file defines its own splits. To use them, pass split_column='split'")
    return found


def _images(root: Element) -> Iterator[_CvatImage]:
    """Yield the images, and the frames in which a track is to be seen."""
    for image in root.findall("image"):
        size = [image.get("width"), image.get("height")]
        yield _CvatImage(image.get("name", ""), size, list(image), image.get("subset", ""))
    frames = defaultdict(list)
    for track in root.findall("track"):
        for shape in track:
            if shape.get("outside") != "1" and shape.get("frame"):
                shape.attrib = track.attrib | shape.attrib
                frames[track.get("task_id"), shape.get("frame", ""), track.get("subset", "")].append(shape)
    size = [root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    for (_, frame, subset), shapes in frames.items():
        yield _CvatImage(f"frame_{frame.zfill(6)}", size, shapes, subset)


def _region(shape: Element, size: list[str | None]) -> Region:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    degrees = float(shape.get("rotation") or 0)
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return regions.rectangle(left, top, right, bottom, degrees)
    if shape.tag == "ellipse":
        x, y, a, b = numbers("cx", "cy", "rx", "ry")
        return regions.ellipse(x, y, a, b, math.radians(degrees))
    if shape.tag == "mask":
        return _mask(shape, int(size[1] or ""), int(size[0] or ""))
    if shape.tag == "skeleton":
        shown = {own.attrib["label"]: (*_points(own)[0], _visibility(own)) for own in shape.findall("points")}
        points = [point[:2] for point in shown.values() if point[2]]
        return regions.line(points or [(0, 0)])._replace(points=shown)
    if shape.tag == "points":
        points = _points(shape)
        names = [shape.attrib["label"]] if len(points) == 1 else map(str, range(len(points)))
        named = {name: (*point, _visibility(shape)) for name, point in zip(names, points, strict=True)}
        return regions.point(points[0][0], points[0][1])._replace(points=named)
    return regions.polygon(_points(shape)) if shape.tag == "polygon" else regions.line(_points(shape))


def _points(shape: Element) -> list[tuple[float, ...]]:
    return [(float(x), float(y)) for x, y in (point.split(",") for point in shape.attrib["points"].split(";"))]


def _visibility(point: Element) -> int:
    return 0 if point.get("outside") == "1" else 1 if point.get("occluded") == "1" else 2


def _mask(shape: Element, height: int, width: int) -> Region:
    """A mask is the lengths of background and object in turn, along the rows of its box."""
    left, top, across, down = (int(shape.attrib[name]) for name in ("left", "top", "width", "height"))
    lengths = np.array(shape.attrib["rle"].split(","), np.int64)
    if not run_lengths.add_up_to(lengths, across * down):
        raise DataError("a mask's run lengths do not add up to its width and height")
    window = (np.arange(len(lengths)) % 2 == 1).repeat(lengths).reshape(down, across)
    return regions.painted(run_lengths.from_window(window, left, top, height, width), height)


FORMAT = Format("CVAT XML", ".xml", lambda document: bool(_START.search(document.head)), read, is_nested=True)
