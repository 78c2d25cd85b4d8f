"""Pascal VOC: an XML file for each image."""

import math
import posixpath
import re
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from lightning_data_kit.annotations.contents import CORNERS, SIZE, Annotations, around, box_table, not_read
from lightning_data_kit.annotations.documents import Document, images_near, read_each, resolve
from lightning_data_kit.errors import DataError

_TOO_DEEP = "/".join("*" * 32)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([^"']+)""")
_ANGLES = ("angle", "rotation", "theta")
_READ = {"name", "difficult", "bndbox", "robndbox", "attributes", "object", *_ANGLES}
_ROTATED_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")


class _Box(NamedTuple):
    corners: list[str | None]
    angle: str | None = None
    has_degrees: bool = True  # about its centre


class _Contents(NamedTuple):
    filename: str
    size: list[str | None]
    objects: list[tuple[int, str | None, str | None, _Box]]  # the number, the class, whether it is difficult
    other_fields: set[str]


def read(documents: list[Document]) -> Annotations:
    """Read VOC files. An image has its XML's name or, failing that, the one inside, which renaming leaves stale."""
    top = posixpath.commonprefix([document.entry.name for document in documents]).rpartition("/")[0]
    rows, other_names, fields, has_degrees = list[tuple](), {}, set[str](), True
    for document, contents in read_each(_contents, documents):
        file = document.entry.name[len(top) :].lstrip("/")
        name = file.rpartition(".")[0]
        other_names[name] = contents.filename or name
        fields |= contents.other_fields
        for number, label, difficult, box in contents.objects:
            rows.append((f"{file} object {number}", name, *contents.size, label, *box.corners, difficult, box.angle))
            has_degrees &= box.has_degrees
        rows += [(file, name)] * (not contents.objects)
    folder = documents[0].location.at(top)
    table = box_table(rows, ("filename", *SIZE, "label", *CORNERS, "difficult", "angle"), folder)
    notes = not_read("fields of the objects", fields)
    if folder.at(resolve(folder, top, "../ImageSets")).is_open_folder():
        notes.append("the splits in ImageSets are not read, so all of these XML files are used")
    images = images_near(folder, "JPEGImages", "images")
    return Annotations(table, images, other_names=other_names, notes=notes, has_degrees=has_degrees)


def _contents(document: Document) -> _Contents:
    root, objects, fields = _parsed(document), [], set[str]()
    if root.tag != "annotation":
        advice = "From CVAT, export COCO or Pascal VOC." if root.tag == "annotations" else "Leave it out."
        raise DataError(f"{document} is not Pascal VOC: it begins with <{root.tag}>, not <annotation>. {advice}")
    things = list(root.iter("object"))
    if not things and any(element.tag.casefold() in ("bndbox", "robndbox", "xmin") for element in root.iter()):
        raise DataError(f"{document} is not Pascal VOC: its boxes must each be in an <object>.")
    for number, thing in enumerate(things, 1):
        attributes = {it.findtext("name", ""): it.findtext("value") for it in thing.iterfind("attributes/attribute")}
        try:
            boxes = [_upright(box, thing, attributes.get("rotation")) for box in thing.findall("bndbox")]
            boxes = boxes or list(map(_rotated, thing.findall("robndbox")))
        except ValueError:
            raise DataError(f"{document} object {number} has no <robndbox> of numbers: cx, cy, w, h, angle.") from None
        if not boxes or not all(any(box.corners) for box in boxes):
            raise DataError(f"{document} object {number} has no <bndbox> with xmin, ymin, xmax and ymax.")
        objects += [(number, thing.findtext("name"), thing.findtext("difficult"), box) for box in boxes]
        fields |= {child.tag for child in thing} - _READ | attributes.keys() - {"rotation"}
    size = [root.findtext(f"size/{name}") for name in ("width", "height")]
    return _Contents(root.findtext("filename", "").strip(), size, objects, fields)


def _upright(box: Element, thing: Element, cvat_rotation: str | None) -> _Box:
    """Read a <bndbox>. Beside a <robndbox> it is already the box around the object."""
    corners = [box.findtext(name) for name in CORNERS]
    angles = (parent.findtext(name, "") for parent in (box, thing) for name in _ANGLES)
    if thing.find("robndbox") is None and (angle := next((it for it in angles if re.search("[1-9]", it)), None)):
        return _Box(corners, angle, has_degrees=False)
    return _Box(corners, cvat_rotation)


def _rotated(box: Element) -> _Box:
    """Read a <robndbox>: four corners, or roLabelImg's centre, size and radians. More than a turn is not radians."""
    if box.find("x_left_top") is not None:
        xs, ys = ([float(box.findtext(f"{axis}_{name}", "")) for name in _ROTATED_CORNERS] for axis in "xy")
        return _Box(list(map(str, around(xs, ys))))
    x, y, width, height, angle = (float(box.findtext(name, "")) for name in ("cx", "cy", "w", "h", "angle"))
    corners: list[str | None] = list(map(str, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)))
    return _Box(corners, str(math.degrees(angle))) if abs(angle) < 6.3 else _Box(corners, str(angle), False)


def _parsed(document: Document) -> Element:
    def refuse_entities(*_: object) -> NoReturn:
        raise DataError(f"{document} declares entities, which are never expanded. Remove its <!DOCTYPE>.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entities
    content = _text(document)
    with document.parsing("well-formed XML", expat.ExpatError, LookupError):
        parser.Parse(content, True)
        root = builder.close()
        if root.find(_TOO_DEEP) is not None:
            raise RecursionError
    return root


def _text(document: Document) -> str:
    """Decode XML as it declares, unless the user knows better. expat does not know encodings such as GB2312."""
    if document.encoding != "utf-8-sig":
        return document.text()
    content = document.read()
    declared = match[1].decode("latin-1") if (match := _DECLARED.match(content)) else "utf-8-sig"
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else declared
    try:
        return content.decode(encoding)
    except (UnicodeError, LookupError):
        raise DataError(
            f"{document} is not {encoding.removesuffix('-sig')} text. Name its real encoding in its <?xml ...?> line, "
            "or pass it, such as encoding='gbk' or encoding='cp1252'."
        ) from None
