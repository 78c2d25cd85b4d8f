"""COCO JSON. Polygons and run lengths are skipped without being built, so a large file is read in seconds."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from lightning_data_kit.annotations.contents import SIZE, Annotations, Request, box_table, not_read, refuse_all
from lightning_data_kit.annotations.documents import Document, images_near
from lightning_data_kit.errors import DataError

_COLUMNS = ("filename", *SIZE, "label", "x", "y", "w", "h", "iscrowd", "angle")
_LIST_OF_IMAGES = re.compile(r'"images"\s*:\s*\[')
_EMPTY = (b"", b"[]", b"[[]]", b"{}", b"null", b'""')
_SAMPLED = 2_000  # annotations whose other fields are named in the summary


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no other name
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: Annotated[tuple[float, ...], msgspec.Meta(min_length=4, max_length=5)]  # a fifth number is an angle
    id: int | float | str | None = None
    iscrowd: bool | float | None = None
    angle: Any = None
    rotation: Any = None
    theta: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct):
    id: int
    name: int | str
    supercategory: int | str | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    categories: list[_Category] = []


class _Fields(msgspec.Struct):
    annotations: list[msgspec.Raw] | None = None


def read(documents: list[Document], request: Request) -> Annotations | None:
    """Read COCO files, or return ``None`` for JSON of another kind."""
    rows: list[tuple] = []
    categories: dict[str, int] = {}
    images: list[tuple[str, int | str]] = []
    fields: set[str] = set()
    parents: set[str] = set()
    has_degrees = True
    for document in documents:
        text = document.text()
        if not rows and not _LIST_OF_IMAGES.search(text):
            return None
        with document.parsing("COCO JSON with boxes", msgspec.MsgspecError):
            file = msgspec.json.decode(text, type=_File, strict=False)
        if file.annotations is None and request.split == "train":
            raise DataError(f"{document} lists images, but has no `annotations`. Pass the file that has the boxes.")
        if nameless := [image.id for image in file.images if not _name(image)]:
            raise DataError(f"Image {nameless[0]!r} of {document} has no `file_name`. Give each image one.")
        classes = _classes(file, document)
        parents |= {str(category.name) for category in file.categories if category.id not in classes}
        fields |= _other_fields(text)
        rotated = list(_angles(file.annotations or []))
        has_degrees &= all(is_cvats for _, _, is_cvats in rotated)
        rows += _rows(file, classes, {number: angle for number, angle, _ in rotated}, document)
        categories = {name: number for number, name in classes.items()} | categories
        images += [(_name(image), image.id) for image in file.images]
    _refuse_repeats((name for name, _ in images), "image", documents[0])
    ids = dict(images) if len({number for _, number in images}) == len(images) else {}  # files may each count from 0
    notes = ["the files share image ids, so images are numbered anew, in COCO results too"] * (len(ids) < len(images))
    subset = str(documents[0]).rpartition(".")[0].rpartition("_")[2]  # as in instances_val2017.json
    folder = images_near(documents[0].folder, subset, f"images/{subset}", "images")
    table = box_table(rows, _COLUMNS, documents[0])
    notes += not_read("fields of the annotations", fields) + not_read("unused parent categories", parents)
    numbers = np.column_stack([table.numbers(name) for name in "xywh"])
    are_fractions = not (numbers > 1).any() and (numbers % 1 > 0).any()  # as some converters write; the data decides
    usual = None if are_fractions else "xywh"
    return Annotations(
        table, folder, categories=categories, image_ids=ids, notes=notes, usual_format=usual, has_degrees=has_degrees
    )


def _angles(boxes: list[_Annotation]) -> Iterator[tuple[int, str, bool]]:
    """Yield each rotated box's number and angle, and whether that is CVAT's, in degrees about a rectangle's centre."""
    for number, box in enumerate(boxes):
        other = box.angle or box.rotation or box.theta or (len(box.bbox) > 4 and box.bbox[4])
        if other and str(other).strip("-0."):
            yield number, str(other), False
        elif isinstance(box.attributes, dict) and (rotation := box.attributes.get("rotation")):
            yield number, str(rotation), bytes(box.segmentation) in _EMPTY  # else the bbox may be around the outline


def _other_fields(text: str) -> set[str]:
    """Return the fields of the annotations that are filled and not read. A large file is sampled."""
    boxes = msgspec.json.decode(text, type=_Fields).annotations or []
    decoder, found = msgspec.json.Decoder(dict[str, msgspec.Raw]), set[str]()
    for fields in map(decoder.decode, boxes[:: len(boxes) // _SAMPLED + 1]):
        found.update(name for name, value in fields.items() if bytes(value) not in _EMPTY)
        if bytes(attributes := fields.get("attributes", b"")).startswith(b"{"):
            found.update(f"attributes.{name}" for name in decoder.decode(attributes) if name != "rotation")
            found.discard("attributes")
    return found - {"area", *_Annotation.__struct_fields__} | found & {"attributes", "segmentation"}


def _name(image: _Image) -> str:
    return (image.file_name or image.coco_url or "").strip()


def _classes(file: _File, document: Document) -> dict[int, str]:
    """Name the categories by id, without those that only stand above others, as Roboflow's first does."""
    _refuse_repeats((category.id for category in file.categories), "category id", document)
    used = {annotation.category_id for annotation in file.annotations or ()}
    parents = Counter(category.supercategory for category in file.categories)
    names = {
        category.id: str(category.name).strip()
        for category in sorted(file.categories, key=lambda category: category.id)
        if category.id in used or parents[category.name] == (category.supercategory == category.name)
    }
    counts = Counter(names.values())
    return {number: name if counts[name] == 1 else f"{name} ({number})" for number, name in names.items()}


def _rows(file: _File, classes: dict[int, str], angles: dict[int, str], document: Document) -> Iterator[tuple]:
    _refuse_repeats((str(image.id) for image in file.images), "image id", document)
    images, name = {str(image.id): (_name(image), image.width, image.height) for image in file.images}, str(document)
    faults = []
    for number, box in enumerate(file.annotations or ()):
        place = f"{name} annotations[{number}]" if box.id is None else f"{name} annotation {box.id}"
        image, label = images.get(str(box.image_id)), classes.get(box.category_id)
        if image is None or label is None:
            lacking = f"image_id {box.image_id!r}" if image is None else f"category_id {box.category_id}"
            faults.append(f"{place} has {lacking}, which the file does not list. Add that, or remove the annotation.")
        else:
            yield place, *image, label, *box.bbox[:4], bool(box.iscrowd), angles.get(number)
    refuse_all(faults)
    with_boxes = {str(box.image_id) for box in file.annotations or ()}
    yield from ((f"{name} image {key}", *image) for key, image in images.items() if key not in with_boxes)


def _refuse_repeats(values: Iterable[object], what: str, document: Document) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise DataError(f"{document} lists the {what} {repeated[0]!r} more than once. Each must be distinct.")
