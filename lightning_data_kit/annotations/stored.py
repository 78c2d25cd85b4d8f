"""Read a `BoxSource` from a store that holds both the images and their labels."""

import collections
import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.annotations import recording
from lightning_data_kit.annotations.columns import Columns
from lightning_data_kit.annotations.contents import Annotations, not_read, refuse_all, table_of
from lightning_data_kit.annotations.formats.coco_shapes import keypoints_of, outlines_of
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.records import SHAPE_FIELDS, Records
from lightning_data_kit.annotations.source import SOURCE_CLASSES, BoxSource, Provenance
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.parsed import parsed_once
from lightning_data_kit.storage.store import Catalog, Store
from lightning_data_kit.storage.tables.cells import column_of
from lightning_data_kit.vision.ragged import offsets_of
from lightning_data_kit.vision.shapes import Shapes
from lightning_data_kit.vision.sources import why_no_image

_IMAGE = "sample name"
_STORE_ROLES = ("image", "objects")
_Rotated = tuple[float, float, float, float, float]


@dataclass(repr=False)
class _ObjectPlaces:
    """Names the rows of a store's objects. Those of sample ``i`` start at ``offsets[i]``."""

    store: Store
    offsets: NDArray[np.int64]

    def __repr__(self) -> str:
        return self.store.place(0)

    def where(self, row: int) -> str:
        sample = int(self.offsets.searchsorted(row, "right")) - 1
        return f"{self.store.place(sample)} sample {sample} object {row - self.offsets[sample]}"


def read_store(store: Store, reader: Reader, need_boxes: bool, cache: Cache) -> BoxSource:
    """Return a store's images with their objects, parsed once a machine, and give the reader its summary.

    Prediction does without the objects unless their format is known.
    """

    def parse() -> tuple[Any, ...]:
        source, of_images, places = _parsed(store, own := replace(reader), need_boxes)
        rows, source.provenance = source.provenance and source.provenance[1:], None
        return source, of_images, places, rows, own.notes, own.unused, own.apply_exif

    source: BoxSource
    source, of_images, places, rows, reader.notes, reader.unused, reader.apply_exif = parsed_once(
        cache, store, (reader.key, need_boxes), parse, (*SOURCE_CLASSES, _ObjectPlaces)
    )
    source.provenance = rows and Provenance(places.where, *rows)
    source.columns = collections.ChainMap({name: it.to_pandas() for name, it in of_images.items()}, source.columns)
    return source


def _parsed(store: Store, reader: Reader, need_boxes: bool) -> tuple[BoxSource, dict[str, pa.Array], _ObjectPlaces]:
    """Return the source, the columns that have a value for each image, and the places of the objects."""
    catalog, roles = store.catalog(), reader.columns
    if catalog.metadata.get("format", recording.FORMAT) != recording.FORMAT:
        raise DataError(f"{store.place(0)} is of the format {catalog.metadata['format']!r}. Upgrade the library.")
    wanted = {name for name, target in SHAPE_FIELDS.items() if need_boxes and target in reader.targets}
    wanted |= {"segmentation"} if "rotated_box" in wanted else set()
    box_names = [str(name) for role, it in roles.items() if role not in _STORE_ROLES for name in np.ravel([it])]
    box_names = [name for name in box_names if name != roles.get("label")]
    records = Records(catalog.records, str(roles.get("objects") or "") or None, box_names, wanted)
    own = replace(reader, columns={role: it for role, it in roles.items() if role not in _STORE_ROLES})
    own.apply_exif &= catalog.metadata.get("apply_exif", True)
    if "rotated_box" in records.held:  # they are taken as they are written, and not found from angles or masks
        own.targets = [target for target in reader.targets if target != "rotated_boxes"]
    places = _ObjectPlaces(store, offsets_of(records.counts))
    source, is_readable, skipped = _images(store, catalog, records, own)
    if need_boxes and not records.has_place:
        raise DataError(
            f"The labels in {store.place(0)} have no boxes. Their fields are {[*records.of_images, *records.unread]}. "
            "Each image needs a list of objects with a 'bbox' and a 'label', or lists of 'boxes' and 'labels'. For "
            "other names pass columns={'objects': ..., 'box': ..., 'label': ...}."
        )
    if need_boxes or (records.has_place and (reader.box_format or "box_format" in catalog.metadata)):
        _add_objects(source, catalog, records, places, own, is_readable, need_boxes)
    of_images = {name: column_of(column) for name, column in records.of_images.items()}
    of_images |= {name: pa.array(column) for name, column in store.columns.items() if name not in of_images}
    reader.notes, reader.apply_exif = [*own.notes, *skipped], own.apply_exif
    reader.unused = [name for name in records.of_images if name not in recording.OWN_FIELDS]
    return source, of_images, places


def _images(store: Store, catalog: Catalog, records: Records, reader: Reader) -> tuple[BoxSource, NDArray, list[str]]:
    """Return the source without objects, which of its images can be read, and lines for the summary."""
    headers, values = catalog.headers, records.of_images
    names = _distinct(values.get("file_name"), str) or store.names[:]
    is_readable = headers[:, 0] > 0
    notes = reader.tolerate(is_readable, store.place(0), lambda at: f"{names[at]}: {_fault(store, at)}")
    headers[~is_readable] = 1  # they keep their ids, and the loader skips them
    source = reader.of_store(store, names, headers)
    if ids := _distinct(values.get("image_id"), int) or _distinct(values.get("image_id"), str):
        source.image_ids = np.array(ids)
    elif "image_id" in values:
        notes.append("some image ids are missing or repeated, so images are numbered anew, in COCO results too")
    if "format" in catalog.metadata:
        if "split_name" in values:
            endings = [own or name for own, name in zip(values["split_name"], names, strict=True)]
            source.endings = np.array(endings, source.names.dtype)
        if "original_height" in values:
            sizes = _sizes(records, "original_")
            source.original_sizes = np.where(sizes > 0, sizes, source.sizes).astype(np.int64)
    if records.is_flat:
        _refuse_repeated_images(store)
    return source, is_readable, notes


def _add_objects(
    source: BoxSource,
    catalog: Catalog,
    records: Records,
    places: _ObjectPlaces,
    reader: Reader,
    is_readable: NDArray,
    need_boxes: bool,
) -> None:
    images = np.repeat(np.arange(len(source)), records.counts)
    notes = not_read("fields", records.unread)
    table = table_of(_object_columns(source, catalog, records, images, notes), places, len(images))
    annotations = Annotations(table, notes=notes, roles={"image": _IMAGE}, is_users_table=True, has_customs=False)
    annotations.box_format = catalog.metadata.get("box_format")
    annotations.held = {SHAPE_FIELDS[name] for name in records.held}
    is_left_out = records.has_angles and "rotated_box" not in records.of_objects
    if not is_left_out or "segmentation" in records.held:  # of which they were made
        annotations.held.discard("rotated_boxes")
    annotations.run_sizes = source.sizes[images].astype(np.int64)
    annotations.shapes = _shapes(records, annotations, catalog.metadata, reader.targets)
    columns = reader.find_columns(annotations, need_boxes)
    annotations.categories = catalog.metadata.get("categories") or _categories(catalog, records, columns)
    reader.add_objects(source, annotations, columns, np.where(is_readable[images], images, -1), need_boxes)
    if "rotated_box" in records.of_objects and "rotated_box" in records.held and source.provenance:
        written = records.of_objects["rotated_box"]
        try:
            boxes = [msgspec.json.decode(written[row] or b"null", type=_Rotated) for row in source.provenance.rows]
        except msgspec.MsgspecError:
            raise DataError(f"Not every object in {places} has a `rotated_box` of five numbers.") from None
        source.shapes = replace(source.shapes, rotated_boxes=np.array(boxes, np.float32).reshape(-1, 5))


def _object_columns(
    source: BoxSource, catalog: Catalog, records: Records, images: NDArray, notes: list[str]
) -> dict[str, pa.Array]:
    """Return columns with a row for each object."""
    columns = {"bbox": pa.nulls(0, pa.string())} if not len(images) else {}
    for name, values in records.of_objects.items():
        if (names := catalog.class_names.get(name)) is not None:
            values = list(map(dict(enumerate(names)).get, values))
        if name not in SHAPE_FIELDS:
            columns[name] = column_of(values)
    if not records.is_flat:
        stated = _trusted(_sizes(records), source.sizes, notes)[images]
        columns |= {"image_height": pa.array(stated[:, 0]), "image_width": pa.array(stated[:, 1])}
    columns[_IMAGE] = pa.array(source.names.tolist(), pa.string()).take(images)
    return columns


def _shapes(
    records: Records, annotations: Annotations, metadata: Mapping[str, Any], targets: Collection[str]
) -> Shapes:
    """Decode the keypoints and masks that are asked for."""
    written = {
        name: [raw or msgspec.Raw() for raw in records.of_objects[name]]
        for name in records.held & set(records.of_objects)
    }
    shapes, faults = Shapes(), dict[int, str]()
    if "keypoints" in written:
        names = {"": metadata["keypoint_names"]} if "keypoint_names" in metadata else {}
        shapes = keypoints_of(written["keypoints"], [""] * len(annotations.table), names, faults)
        if "keypoint_flip" in metadata:
            shapes = replace(shapes, keypoint_flip=tuple(metadata["keypoint_flip"]))
    if "segmentation" in written and {"masks", "rotated_boxes"}.intersection(targets):
        assert annotations.run_sizes is not None
        shapes = replace(shapes, masks=outlines_of(written["segmentation"], annotations.run_sizes, faults))
    refuse_all([f"{annotations.table.where(row)} {fault}." for row, fault in sorted(faults.items())])
    return shapes[np.arange(len(annotations.table))] if faults else shapes


def _categories(catalog: Catalog, records: Records, columns: Columns) -> dict[str, int]:
    """Return each class's own number: its place in a ``ClassLabel``, or the number that it is written as."""
    if columns.label is None:
        return {}
    if (names := catalog.class_names.get(columns.label)) is not None:
        return {name: number for number, name in enumerate(names)}
    labels = records.of_objects[columns.label]
    return {str(number): number for number in sorted(set(labels))} if set(map(type, labels)) == {int} else {}


def _sizes(records: Records, prefix: str = "") -> NDArray:
    """Return the (height, width) that each record states, or zeros."""
    values = records.of_images
    for first in (prefix, f"{prefix}image_"):
        with contextlib.suppress(KeyError, ValueError, TypeError):
            return np.nan_to_num(np.array([values[f"{first}height"], values[f"{first}width"]], np.float64).T)
    return np.zeros((len(records.counts), 2))


def _trusted(stated: NDArray, real: NDArray, notes: list[str]) -> NDArray:
    """Set aside a minority of stated sizes that no resizing or turning explains, as some public datasets have."""
    differs = (stated > 0).all(axis=1) & (np.abs(stated - real) > 1).any(axis=1)
    shapes = [np.log(np.maximum(sizes, 1)) @ [1, -1] for sizes in (stated, real)]
    is_slip = differs & (np.abs(np.abs(shapes[0]) - np.abs(shapes[1])) > 0.02)
    if is_slip.any() and 2 * differs.sum() < len(real):
        notes.append(f"the stated sizes of {is_slip.sum():,} images are wrong, so those of their files are used")
        stated[is_slip] = 0
    return stated


def _distinct(values: Sequence[Any] | None, kind: type) -> Sequence[Any] | None:
    """Return the values if each image has one of this type, and no two the same."""
    return values if values and set(map(type, values)) == {kind} and len(set(values)) == len(values) else None


def _fault(store: Store, index: int) -> str:
    try:
        data = store.read(index, "image")
    except OSError as error:
        return str(error)
    return "it is missing" if data is None else why_no_image(data)


def _refuse_repeated_images(store: Store) -> None:
    """With one box in each sample, an image that comes again has its other objects there."""
    sizes = np.asarray(store.sizes["image"])
    order = np.argsort(sizes, kind="stable")
    for at in np.flatnonzero(np.diff(sizes[order]) == 0)[:32].tolist():
        first, second = order[at : at + 2].tolist()
        if store.read(first, "image") == store.read(second, "image"):
            raise DataError(
                f"Samples {first} and {second} of {store.place(first)} are the same image, each with one box. Give "
                "each image once, with lists of its boxes and classes."
            )
