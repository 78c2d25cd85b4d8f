"""Pascal VOC: an XML file for each image."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from lightning_data_kit.annotations import regions
from lightning_data_kit.annotations.contents import CORNERS, SIZE, Annotations, Request, box_table, not_read
from lightning_data_kit.annotations.documents import Document, Format, below_top, images_near, read_each, resolve
from lightning_data_kit.annotations.xml_files import parse_xml
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.shapes import Outlines, Shapes

_MOST_MIB = 8
_ANGLES = ("angle", "rotation", "theta")
_READ = {"name", "difficult", "bndbox", "robndbox", "attributes", "object", *_ANGLES}
_NOT_PLAIN = {"robndbox", "attributes", *_ANGLES}
_ROTATED_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")


class _Box(NamedTuple):
    corners: list[str | None]
    angle: str | None = None
    has_degrees: bool = True  # about its center


class _VocFile(NamedTuple):
    filename: str
    rows: list[tuple]  # the object's number, and the cells of its row that follow the image's name
    polygons: list[Sequence]  # for each row
    fields: set[str]
    has_degrees: bool


def read(documents: list[Document], request: Request) -> Annotations:
    """Read VOC files. An image has its XML's name or, failing that, the one inside, which renaming leaves stale."""
    folder, files = below_top(documents)
    rows, polygons, other_names, fields, has_degrees = list[tuple](), list[Sequence](), {}, set[str](), True
    for document, contents in read_each(lambda document: _contents(document, request.targets), documents):
        file = files[document.entry.name]
        name = file.rpartition(".")[0]
        other_names[name] = contents.filename or name
        fields |= contents.fields
        has_degrees &= contents.has_degrees
        rows += [(f"{file} object {row[0]}", name, *row[1:]) for row in contents.rows] or [(file, name)]
        polygons += contents.polygons or [()]
    table = box_table(rows, ("filename", *SIZE, "label", *CORNERS, "difficult", "angle"), folder)
    notes = not_read("fields of the objects", fields - _READ - {"polygon"})
    if folder.at(resolve(folder, folder.path(), "../ImageSets")).is_open_folder():
        notes.append("the splits in ImageSets are not read, so all of these XML files are used")
    return Annotations(
        table,
        images_near(folder, "JPEGImages", "images"),
        other_names=other_names,
        notes=notes,
        has_degrees=has_degrees,
        shapes=Shapes(Outlines.of(polygons, [()] * len(polygons))) if any(polygons) else Shapes(),
        held={target for tag, target in (("polygon", "masks"), ("robndbox", "rotated_boxes")) if tag in fields},
    )


def _contents(document: Document, targets: Collection[str]) -> _VocFile:
    root = parse_xml(document, _MOST_MIB)
    if root.tag != "annotation":
        raise DataError(f"{document} is not Pascal VOC: it begins with <{root.tag}>, not <annotation>. Leave it out.")
    things = list(root.iter("object"))
    if not things and any(element.tag.casefold() in ("bndbox", "robndbox", "xmin") for element in root.iter()):
        raise DataError(f"{document} is not Pascal VOC: its boxes must each be in an <object>.")
    size = next(iter(root.findall("size")), Element("size"))
    width, height = size.findtext("width"), size.findtext("height")
    rows, polygons, fields, has_degrees = [], list[Sequence](), set[str](), True
    for number, thing in enumerate(things, 1):
        tags = {child.tag for child in thing}
        try:
            boxes = _boxes(thing, tags)
            outline = _polygons(thing, targets) if targets else ()
        except ValueError:
            wanted = "<robndbox> of numbers: cx, cy, w, h, angle" if "robndbox" in tags else "<polygon> of numbers"
            raise DataError(f"{document} object {number} has no {wanted}.") from None
        for box in boxes or [_Box([])]:
            if not any(box.corners):
                raise DataError(f"{document} object {number} has no <bndbox> with xmin, ymin, xmax and ymax.")
            label, difficult = thing.findtext("name"), thing.findtext("difficult")
            rows.append((number, width, height, label, *box.corners, difficult, box.angle))
            polygons.append(outline)
            has_degrees &= box.has_degrees
        fields |= tags
    return _VocFile(root.findtext("filename", "").strip(), rows, polygons, fields, has_degrees)


def _boxes(thing: Element, tags: set[str]) -> list[_Box]:
    """Return an object's boxes, and add the names of its attributes to its tags."""
    boxes = thing.findall("bndbox")
    if len(boxes) == 1 and len(boxes[0]) == 4 and tags.isdisjoint(_NOT_PLAIN):
        return [_Box(list(map(boxes[0].findtext, CORNERS)))]
    attributes = {it.findtext("name", ""): it.findtext("value") for it in thing.iterfind("attributes/attribute")}
    tags.update(attributes)
    upright = [_upright(box, thing, attributes.get("rotation")) for box in boxes]
    return upright or list(map(_rotated, thing.findall("robndbox")))


def _polygons(thing: Element, targets: Collection[str]) -> list:
    """Return an object's <polygon> of x1, y1, x2 and so on, or else the corners of its <robndbox>."""
    if outlines := thing.findall("polygon"):
        points = [[(x, f"y{x.tag[1:]}") for x in outline if x.tag.startswith("x")] for outline in outlines]
        return [
            [(float(x.text or ""), float(outline.findtext(y, ""))) for x, y in own]
            for outline, own in zip(outlines, points, strict=True)
            if own
        ]
    box = thing.find("robndbox")
    if box is None or not len(box) or "rotated_boxes" not in targets:
        return []
    if box.find("x_left_top") is not None:
        return [_corners(box)]
    corners, angle, has_degrees = _rotated(box)
    if not has_degrees:
        raise ValueError
    left, top, right, bottom = (float(corner or "") for corner in corners)
    return list(regions.rectangle(left, top, right, bottom, float(angle or 0)).polygons)


def _corners(box: Element) -> list[list[float]]:
    return [[float(box.findtext(f"{axis}_{name}", "")) for axis in "xy"] for name in _ROTATED_CORNERS]


def _upright(box: Element, thing: Element, cvat_rotation: str | None) -> _Box:
    """Read a <bndbox>. Beside a <robndbox> it is already the box around the object."""
    corners = [box.findtext(name) for name in CORNERS]
    angles = (parent.findtext(name, "") for parent in (box, thing) for name in _ANGLES)
    if thing.find("robndbox") is None and (angle := next((it for it in angles if re.search("[1-9]", it)), None)):
        return _Box(corners, angle, has_degrees=False)
    return _Box(corners, cvat_rotation)


def _rotated(box: Element) -> _Box:
    """Read a <robndbox>: four corners, or roLabelImg's center, size and radians. Over 2 pi is not radians."""
    if box.find("x_left_top") is not None:
        return _Box(list(map(str, regions.polygon(_corners(box)).box)))
    x, y, width, height, angle = (float(box.findtext(name, "")) for name in ("cx", "cy", "w", "h", "angle"))
    corners: list[str | None] = list(map(str, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)))
    return _Box(corners, str(math.degrees(angle))) if abs(angle) < 6.3 else _Box(corners, str(angle), False)


FORMAT = Format("Pascal VOC XML", ".xml", lambda document: True, read, is_nested=True)
