"""Create ML's JSON: a list of images, with boxes that are given by their centers, in pixels."""

import re
from typing import Any

from lightning_data_kit.annotations.contents import Annotations, Request, box_table, not_read, parsed_each
from lightning_data_kit.annotations.documents import Document, Format, images_near
from lightning_data_kit.errors import DataError

_BOXES = re.compile(r'"annotations?"\s*:\s*\[\s*\{[^\]]*"coordinates"\s*:')
_NO_BOXES = re.compile(r'\[\s*\{\s*"image(filename)?"\s*:[^{}\[]*"annotations?"\s*:\s*\[\s*\]', re.IGNORECASE)
_SIDES = ("x", "y", "width", "height")


def read(documents: list[Document], request: Request) -> Annotations:
    """Read one file for all images, or one for each as labelImg writes."""
    entries, fields = dict[str, Any](), set[str]()
    for document in documents:
        if not isinstance(file := document.json(), list):
            raise DataError(f"{document} is not Create ML's JSON like the other files. Pass those alone.")
        entries |= {f"{document} image {number}": entry for number, entry in enumerate(file, 1)}

    def parse(place: str) -> list[tuple]:
        entry = {key.lower(): value for key, value in entries[place].items()}
        image = str(entry.get("imagefilename") or entry["image"])
        objects = entry["annotation"] if "annotation" in entry else entry["annotations"]
        fields.update(key for own in objects for key in (*own, *own["coordinates"]))
        return [
            (f"{place} object {number}", image, str(own["label"]), *(float(own["coordinates"][it]) for it in _SIDES))
            for number, own in enumerate(objects, 1)
        ] or [(place, image)]

    rows = [row for own in parsed_each(entries, parse, str, "Create ML").values() for row in own]
    return Annotations(
        box_table(rows, ("filename", "label", "cx", "cy", "w", "h"), documents[0]),
        images_near(documents[0].folder, "images"),
        usual_format="cxcywh",
        notes=not_read("fields of the objects", fields - {"label", "coordinates", *_SIDES}),
    )


def _recognizes(document: Document) -> bool:
    return document.head.startswith("[") and bool(_BOXES.search(document.head) or _NO_BOXES.match(document.head))


FORMAT = Format("Create ML JSON", ".json", _recognizes, read)
