"""COCO JSON. Shapes that are not asked for are skipped without being built, so a large file is read in seconds."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.annotations import keypoints
from lightning_data_kit.annotations.contents import Annotations, Request, column_table, not_read, refuse_all, sentences
from lightning_data_kit.annotations.documents import Document, Format, images_near
from lightning_data_kit.annotations.formats.coco_shapes import EMPTY, keypoints_of, outlines_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.box_formats import from_corners
from lightning_data_kit.vision.shapes import Shapes

_LIST_OF_IMAGES = re.compile(r'"images"\s*:\s*\[')
_SAMPLED = 2_000  # annotations whose other fields are named in the summary
_NOTHING = msgspec.Raw()

A = TypeVar("A")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS has no other name
    width: float | None = None
    height: float | None = None


class _Plain(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An annotation that has nothing but COCO's own fields, so that none needs to be looked for."""

    image_id: int | str
    category_id: int
    bbox: Annotated[tuple[float, ...], msgspec.Meta(max_length=5)] | None = None  # a fifth number is an angle
    id: int | float | str | None = None
    iscrowd: bool | float | None = None
    area: Any = None
    num_keypoints: Any = None
    segmentation: msgspec.Raw = _NOTHING
    keypoints: msgspec.Raw = _NOTHING


class _Annotation(_Plain, forbid_unknown_fields=False):
    angle: Any = None
    rotation: Any = None
    theta: Any = None
    attributes: Any = None


class _Category(msgspec.Struct):
    id: int
    name: int | str
    supercategory: int | str | None = None
    keypoints: Any = None


class _CocoFile(msgspec.Struct, Generic[A]):
    images: list[_Image]
    annotations: list[A] | None = None
    categories: list[_Category] = []


class _Fields(msgspec.Struct):
    annotations: list[msgspec.Raw] | None = None


class _CocoContents:
    """What some files hold together. Their annotations are numbered on from file to file, and so are their images."""

    def __init__(self) -> None:
        self.boxes: list[_Plain] = []
        self.images: list[_Image] = []
        self.box_images: list[int] = []  # -1 for an image that the file does not list
        self.labels: list[Any] = []
        self.box_places: list[pa.Array] = []
        self.image_places: list[str] = []
        self.categories: dict[str, int] = {}
        self.keypoint_names: dict[str, tuple[str, ...]] = {}
        self.fields, self.parents = set[str](), set[str]()

    def add(self, document: Document, split: str) -> None:
        file = self._decoded(document)
        if file.annotations is None and split == "train":
            raise DataError(f"{document} lists images, but has no `annotations`. Pass the file that has the boxes.")
        if nameless := [image.id for image in file.images if not _name(image)]:
            raise DataError(f"Image {nameless[0]!r} of {document} has no `file_name`. Give each image one.")
        _refuse_repeats((str(image.id) for image in file.images), "image id", document)
        boxes, classes, name = file.annotations or [], _classes(file, document), str(document)
        numbers = {str(image.id): number for number, image in enumerate(file.images, len(self.images))}
        image_ids = list(map(attrgetter("image_id"), boxes))
        by_id = {key: numbers.get(str(key), -1) for key in set(image_ids)}
        self.box_images += map(by_id.__getitem__, image_ids)
        self.labels += map(classes.get, map(attrgetter("category_id"), boxes))
        self.box_places.append(_places(name, boxes))
        self.image_places += [f"{name} image {key}" for key in numbers]
        self.boxes += boxes
        self.images += file.images
        self.categories = {name: number for number, name in classes.items()} | self.categories
        for category in file.categories:
            if category.id not in classes:
                self.parents.add(str(category.name))
            elif category.keypoints and isinstance(category.keypoints, list):
                self.keypoint_names[classes[category.id]] = keypoints.distinct(category.keypoints)

    def _decoded(self, document: Document) -> _CocoFile:
        text = document.text()
        with document.parsing("COCO JSON with boxes", msgspec.MsgspecError):
            try:
                return msgspec.json.decode(text, type=_CocoFile[_Plain], strict=False)
            except msgspec.ValidationError:
                file = msgspec.json.decode(text, type=_CocoFile[_Annotation], strict=False)
                self.fields |= _other_fields(text)
                return file


def recognizes(document: Document) -> bool:
    """Tell whether JSON has a list of images, which may come after all the annotations."""
    if not document.head.startswith("{"):
        return False
    return bool(_LIST_OF_IMAGES.search(document.head) or (document.is_long and _LIST_OF_IMAGES.search(document.text())))


def read(documents: list[Document], request: Request) -> Annotations:
    """Read COCO files."""
    contents = _CocoContents()
    for document in documents:
        contents.add(document, request.split)
    names = list(map(_name, contents.images))
    _refuse_repeats(names, "image", documents[0])
    annotations = _table(contents, names, request, documents[0])
    ids = [image.id for image in contents.images]
    if len(set(ids)) == len(ids):  # files may each count from 0
        annotations.image_ids = dict(zip(names, ids, strict=True))
    else:
        annotations.notes.append("the files share image ids, so images are numbered anew, in COCO results too")
    subset = str(documents[0]).rpartition(".")[0].rpartition("_")[2]  # as in instances_val2017.json
    annotations.folder = images_near(documents[0].folder, subset, f"images/{subset}", "images")
    annotations.categories = contents.categories
    annotations.notes += not_read("fields of the annotations", contents.fields)
    annotations.notes += not_read("unused parent categories", contents.parents)
    for field, target in (("segmentation", "masks"), ("keypoints", "keypoints")):
        if any(len(raw) > 4 for raw in map(attrgetter(field), contents.boxes)):  # which is more than an empty value
            annotations.held.add(target)
    return annotations


def _table(contents: _CocoContents, names: list[str], request: Request, origin: Document) -> Annotations:
    """Make a row of each annotation, and then of each image that has none."""
    boxes, faults = contents.boxes, dict[int, str]()
    images, labels = np.array(contents.box_images, np.int64), pa.array(contents.labels, pa.string())
    stated = np.array([*((image.height, image.width) for image in contents.images), (0, 0)], np.float64)
    run_sizes = np.nan_to_num(stated).astype(np.int64)[images]
    shapes = Shapes()
    if "keypoints" in request.targets:
        shapes = keypoints_of([box.keypoints for box in boxes], contents.labels, contents.keypoint_names, faults)
    if {"masks", "rotated_boxes"}.intersection(request.targets):
        shapes = replace(shapes, masks=outlines_of([box.segmentation for box in boxes], run_sizes, faults))
    numbers, lengths = _numbers(boxes, shapes, run_sizes[:, 0], faults)
    for number in np.flatnonzero((images < 0) | np.asarray(labels.is_null(), bool)).tolist():
        box = boxes[number]
        lacking = f"image_id {box.image_id!r}" if images[number] < 0 else f"category_id {box.category_id}"
        faults[number] = f"has {lacking}, which the file does not list. Add that, or remove the annotation"
    places = pa.concat_arrays(contents.box_places)
    refuse_all([f"{places[number]} {fault}." for number, fault in sorted(faults.items())])

    kept = np.delete(np.arange(len(boxes)), list(faults))
    empty = np.setdiff1d(np.arange(len(names)), images)
    picked = pa.concat_arrays([pa.array(kept), pa.nulls(len(empty), pa.int64())])
    row_images = np.append(images[kept], empty)
    crowds = np.fromiter(map(bool, map(attrgetter("iscrowd"), boxes)), bool, len(boxes))
    angles, has_degrees = _angles(boxes, lengths)
    own = {"label": labels, **dict(zip("xywh", numbers.T, strict=True)), "iscrowd": crowds}
    columns = {
        "filename": pa.array(names, pa.string()).take(row_images),
        "image_width": pa.array(stated[row_images, 1], from_pandas=True),
        "image_height": pa.array(stated[row_images, 0], from_pandas=True),
        **{name: pc.take(column, picked) for name, column in (own | {"angle": angles}).items()},
    }
    places = pa.concat_arrays([places.take(kept), pa.array(contents.image_places, pa.string()).take(empty)])
    are_fractions = not (numbers > 1).any() and (numbers % 1 > 0).any()  # as some converters write; the data decides
    return Annotations(
        column_table(places, columns, origin),
        usual_format=None if are_fractions else "xywh",
        has_degrees=has_degrees,
        shapes=shapes[kept] if faults else shapes,
        run_sizes=run_sizes[kept],
    )


def _places(file: str, boxes: list[_Plain]) -> pa.Array:
    ids = list(map(attrgetter("id"), boxes))
    try:
        texts = pa.array(ids, pa.int64())
    except (pa.ArrowException, OverflowError):
        texts = pa.array([None if key is None else str(key) for key in ids], pa.string())
    places = sentences(f"{file} annotation ", texts)
    return (
        pc.coalesce(places, sentences(f"{file} annotations[", np.arange(len(ids)), "]"))
        if places.null_count
        else places
    )


def _numbers(boxes: list[_Plain], shapes: Shapes, heights: NDArray, faults: dict[int, str]) -> tuple[NDArray, NDArray]:
    """Return each annotation's x, y, width and height, and how many numbers its bbox has. A mask may stand for it."""
    written = [box.bbox or () for box in boxes]
    lengths = np.fromiter(map(len, written), np.int64, len(written))
    for number in np.flatnonzero(lengths != 4).tolist():
        written[number] = (*written[number], *[np.nan] * 4)[:4]
    numbers = np.fromiter(itertools.chain.from_iterable(written), np.float64, 4 * len(written)).reshape(-1, 4)
    if shapes.masks is not None and len(bare := np.flatnonzero(lengths == 0)):
        numbers[bare] = from_corners(shapes.masks[bare].bounds(heights[bare]), "xywh")
    for number in np.flatnonzero((lengths < 4) & np.isnan(numbers[:, 3])).tolist():
        faults.setdefault(number, "has no `bbox` of four numbers")
    return numbers, lengths


def _angles(boxes: list[Any], lengths: NDArray) -> tuple[pa.Array, bool]:
    """Return each box's angle, and whether all are CVAT's, in degrees about a rectangle's center."""
    if (lengths < 5).all() and _Annotation not in set(map(type, boxes)):
        return pa.nulls(len(boxes), pa.string()), True
    angles, are_cvats = list[str | None](), True
    for box in boxes:
        angle = box.bbox[4] if box.bbox and len(box.bbox) > 4 else None
        rotation = None
        if isinstance(box, _Annotation):
            angle = box.angle or box.rotation or box.theta or angle
            rotation = box.attributes.get("rotation") if isinstance(box.attributes, dict) else None
        if angle and str(angle).strip("-0."):
            rotation, are_cvats = angle, False
        elif rotation and bytes(box.segmentation) not in EMPTY:  # the bbox may be around the outline
            are_cvats = False
        angles.append(None if rotation in (None, "") else str(rotation or 0))
    return pa.array(angles, pa.string()), are_cvats


def _other_fields(text: str) -> set[str]:
    """Return the fields of the annotations that are filled and not read. A large file is sampled."""
    boxes = msgspec.json.decode(text, type=_Fields).annotations or []
    decoder, found = msgspec.json.Decoder(dict[str, msgspec.Raw]), set[str]()
    for fields in map(decoder.decode, boxes[:: len(boxes) // _SAMPLED + 1]):
        found.update(name for name, value in fields.items() if bytes(value) not in EMPTY)
        if bytes(attributes := fields.get("attributes", b"")).startswith(b"{"):
            found.update(f"attributes.{name}" for name in decoder.decode(attributes) if name != "rotation")
            found.discard("attributes")
    return found - set(_Annotation.__struct_fields__) | found & {"attributes"}


def _name(image: _Image) -> str:
    return (image.file_name or image.coco_url or "").strip()


def _classes(file: _CocoFile, document: Document) -> dict[int, str]:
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


def _refuse_repeats(values: Iterable[object], what: str, document: Document) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise DataError(f"{document} lists the {what} {repeated[0]!r} more than once. Each must be distinct.")


FORMAT = Format("COCO JSON", ".json", recognizes, read)
