"""COCO JSON. Polygons and run lengths are skipped without being built, so a large file is read in seconds."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from lightning_data_kit.detection.readers.annotations import SIZE, Annotations, Request, box_table, refuse_all
from lightning_data_kit.detection.readers.documents import Document, images_near
from lightning_data_kit.errors import DataError

_COLUMNS = ("filename", *SIZE, "label", "x", "y", "w", "h", "iscrowd")
_LIST_OF_IMAGES = re.compile(r'"images"\s*:\s*\[')


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no other name
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    id: int | float | str | None = None
    iscrowd: bool | float | None = None


class _Category(msgspec.Struct):
    id: int
    name: int | str
    supercategory: int | str | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def read(documents: list[Document], request: Request) -> Annotations | None:
    """Read COCO files, or return ``None`` for JSON of another kind."""
    rows: list[tuple] = []
    categories: dict[str, int] = {}
    images: list[tuple[str, int | str]] = []
    for document in documents:
        text = document.text()
        if not rows and not _LIST_OF_IMAGES.search(text):
            return None
        with document.parsing("COCO JSON", msgspec.MsgspecError):
            file = msgspec.json.decode(text, type=_File, strict=False)
        classes = _classes(file, document)
        rows += _rows(file, classes, document)
        categories = {name: number for number, name in classes.items()} | categories
        images += [(_name(image), image.id) for image in file.images]
    _refuse_repeats((name for name, _ in images), "image", documents[0])
    ids = dict(images) if len({number for _, number in images}) == len(images) else {}  # files may each count from 0
    notes = ["the files share image ids, so images are numbered anew, in COCO results too"] * (len(ids) < len(images))
    subset = str(documents[0]).rpartition(".")[0].rpartition("_")[2]  # as in instances_val2017.json
    folder = images_near(documents[0].folder, subset, f"images/{subset}", "images")
    table = box_table(rows, _COLUMNS, documents[0])
    return Annotations(table, folder, request.box_format or "xywh", categories=categories, image_ids=ids, notes=notes)


def _name(image: _Image) -> str:
    return (image.file_name or image.coco_url or "").strip()


def _classes(file: _File, document: Document) -> dict[int, str]:
    """Name the categories by id, without those that only stand above others, as Roboflow's first does."""
    _refuse_repeats((category.id for category in file.categories), "category id", document)
    used = {annotation.category_id for annotation in file.annotations}
    parents = Counter(category.supercategory for category in file.categories)
    names = {
        category.id: str(category.name).strip()
        for category in sorted(file.categories, key=lambda category: category.id)
        if category.id in used or parents[category.name] == (category.supercategory == category.name)
    }
    counts = Counter(names.values())
    return {number: name if counts[name] == 1 else f"{name} ({number})" for number, name in names.items()}


def _rows(file: _File, classes: dict[int, str], document: Document) -> Iterator[tuple]:
    _refuse_repeats((str(image.id) for image in file.images), "image id", document)
    images, name = {str(image.id): (_name(image), image.width, image.height) for image in file.images}, str(document)
    faults = []
    for number, box in enumerate(file.annotations):
        place = f"{name} annotations[{number}]" if box.id is None else f"{name} annotation {box.id}"
        image, label = images.get(str(box.image_id)), classes.get(box.category_id)
        if image is None or label is None:
            lacking = f"image_id {box.image_id!r}" if image is None else f"category_id {box.category_id}"
            faults.append(f"{place} has {lacking}, which the file does not list. Add that, or remove the annotation.")
        else:
            yield place, *image, label, *box.bbox, bool(box.iscrowd)
    refuse_all(faults)
    with_boxes = {str(box.image_id) for box in file.annotations}
    yield from ((f"{name} image {key}", *image) for key, image in images.items() if key not in with_boxes)


def _refuse_repeats(values: Iterable[object], what: str, document: Document) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise DataError(f"{document} lists the {what} {repeated[0]!r} more than once. Each must be distinct.")
