"""Pascal VOC: an XML file for each image."""

import posixpath
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from lightning_data_kit.detection.readers.annotations import CORNERS, SIZE, Annotations, box_table
from lightning_data_kit.detection.readers.documents import Document, images_near, read_each
from lightning_data_kit.errors import DataError

_TOO_DEEP = "/".join("*" * 32)


def read(documents: list[Document]) -> Annotations:
    """Read VOC files. An image has its XML's name or, failing that, the one inside, which renaming leaves stale."""
    top = posixpath.commonprefix([document.entry.name for document in documents]).rpartition("/")[0]
    rows, other_names = [], {}
    for document, (inside, size, objects) in read_each(_contents, documents):
        file = document.entry.name[len(top) :].lstrip("/")
        name = file.rpartition(".")[0]
        other_names[name] = inside or name
        numbered = [(f"{file} object {number}", name, *size, *cells) for number, cells in enumerate(objects, 1)]
        rows += numbered or [(file, name)]
    folder = documents[0].location.at(top)
    table = box_table(rows, ("filename", *SIZE, "label", *CORNERS, "difficult"), folder)
    return Annotations(table, images_near(folder, "JPEGImages", "images"), other_names=other_names)


def _contents(document: Document) -> tuple[str | None, list[str | None], list[list[str | None]]]:
    root, objects = _parsed(document), []
    if root.tag != "annotation":
        raise DataError(f"{document} is not Pascal VOC: it begins with <{root.tag}>, not <annotation>.")
    for number, thing in enumerate(root.findall("object"), 1):
        box = thing.find("bndbox")
        corners = [] if box is None else [box.findtext(name) for name in CORNERS]
        if not any(corners):
            raise DataError(f"{document} object {number} has no <bndbox> with xmin, ymin, xmax and ymax.")
        objects.append([thing.findtext("name"), *corners, thing.findtext("difficult")])
    return (root.findtext("filename") or "").strip(), [root.findtext(f"size/{n}") for n in ("width", "height")], objects


def _parsed(document: Document) -> Element:
    def refuse_entities(*_: object) -> NoReturn:
        raise DataError(f"{document} declares entities, which are never expanded. Remove its <!DOCTYPE>.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entities
    with document.parsing("well-formed XML", expat.ExpatError, LookupError):
        # XML names its own encoding, unless the user knows better.
        parser.Parse(document.read() if document.encoding == "utf-8-sig" else document.text(), True)
        root = builder.close()
        if root.find(_TOO_DEEP) is not None:
            raise RecursionError
    return root
