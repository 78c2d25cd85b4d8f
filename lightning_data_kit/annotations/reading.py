"""Join annotations with their images into a `BoxSource`, and check the two against each other."""

import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.annotations import matching
from lightning_data_kit.annotations.columns import Columns, recognize
from lightning_data_kit.annotations.contents import Annotations, listed, not_read
from lightning_data_kit.annotations.finding import KNOWN_FORMATS
from lightning_data_kit.annotations.objects import RowImages, TableObjects
from lightning_data_kit.annotations.source import BoxSource, ImageColumns, Provenance
from lightning_data_kit.engine.loading.assembler import MOST_SKIPPED
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.labels.classes import misspelled, sorted_classes
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.labels.spelling import lookalikes, spelled
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import Listing, scan_headers, why_unreadable
from lightning_data_kit.vision.headers import unturned
from lightning_data_kit.vision.stores.folders import Folders

ONLY_CLASS = "object"

Unclaimed = Callable[[Location, list[str]], list[str]]
"""Picks, of the images that no row of the training data names, those that no other split has."""


@dataclass
class Reader:
    """Reads one split. Its attributes are the DataModule's arguments of the same names, and lines for the summary."""

    columns: Mapping[str, object]
    box_format: str | None
    unlisted: str
    apply_exif: bool
    on_error: str
    split_columns: Collection[object]
    targets: Collection[str] = ()
    label_map: LabelMap = field(default_factory=LabelMap)  # which the caller applies
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # the columns that have no role

    @property
    def key(self) -> str:
        """Changes with any argument that affects reading."""
        names = [name for name in self.split_columns if not callable(name)]  # a function prints as its address
        return repr(replace(self, split_columns=names))

    def labeled(
        self, annotations: Annotations, images: Location | None, need_boxes: bool, unclaimed: Unclaimed | None
    ) -> BoxSource:
        """Read a table's images and boxes.

        Args:
            annotations: What a reader gave.
            images: The folder that the user gave for the images.
            need_boxes: Whether a mere list of images is an error.
            unclaimed: For training data.
        """
        table, columns = annotations.table, self.find_columns(annotations, need_boxes)
        _filled(table, columns.image, np.arange(len(table)), "an image's name in every row")
        written, row_names = _distinct(table.text(columns.image))
        listing, files, is_common = matching.find_files(
            annotations, images, written, lambda name: table.where(int(np.argmax(row_names == name)))
        )
        names = set(files) - {""}
        if unclaimed and not annotations.images:
            names.update(self._unlisted(listing, names, images is not None, unclaimed))
        source = self.unlabeled(listing.root, [listing.entries[name] for name in names])
        ids = {name: index for index, name in enumerate(source.names.tolist())}
        endings = matching.split_names(list(ids), dict(zip(files, written, strict=True)), is_common)
        source.endings = None if endings == list(ids) else np.array(endings, source.names.dtype)
        row_images = np.array([*(ids.get(name, -1) for name in files), -1], np.int64)[row_names]
        if annotations.image_ids:
            own = {file: annotations.image_ids[name] for file, name in zip(files, written, strict=True)}
            unused = itertools.count(max((it for it in own.values() if isinstance(it, int)), default=-1) + 1)
            source.image_ids = np.array([own[name] if name in own else next(unused) for name in ids])
        self.add_objects(source, annotations, columns, row_images, need_boxes)
        return source

    def find_columns(self, annotations: Annotations, need_boxes: bool) -> Columns:
        """Find each role's column, and start the summary."""
        self.notes = list(annotations.notes)
        roles, targets = {**annotations.roles, **self.columns}, self.targets if need_boxes else ()
        advice = KNOWN_FORMATS if need_boxes else None
        columns = recognize(annotations.table, roles, self.split_columns, targets, advice)
        self.unused = columns.unused
        if annotations.is_users_table and need_boxes:
            self.notes += not_read("columns", columns.unused)
        return columns

    def add_objects(
        self, source: BoxSource, annotations: Annotations, columns: Columns, row_images: NDArray, need_boxes: bool
    ) -> None:
        """Give a source the objects of a table, given the id of each row's image, or -1."""
        source.columns = ImageColumns(annotations.table.arrow, row_images, source.names, columns.label)
        source.categories = {_class_name(name): number for name, number in annotations.categories.items()}
        images, targets = RowImages(row_images, source.sizes, source.names), self.targets if need_boxes else ()
        objects = TableObjects(annotations, columns, images, self.box_format, targets)
        kept = self._add_boxes(source, annotations.table, columns, row_images, objects)
        self._add_classes(source, annotations.table, columns, objects.rows[kept])
        is_dropped = np.array([self.label_map(name) is None for name in source.classes.tolist()], bool)
        source.shapes = objects.shapes(kept, is_dropped[source.codes])

    def unlabeled(self, root: Location, entries: list[Entry]) -> BoxSource:
        """Return a source of these files, without boxes."""
        store = Folders({"image": (root, entries := sorted(entries))})
        headers = scan_headers(root, entries, store.key)
        is_readable = headers[:, 0] > 0
        self.notes += self.tolerate(
            is_readable, root, lambda at: f"{entries[at].name}: {why_unreadable(root, entries[at].name)}"
        )
        if not is_readable.all():
            entries, headers = list(itertools.compress(entries, is_readable)), headers[is_readable]
            store = Folders({"image": (root, entries)})
        return self.of_store(store, [entry.name for entry in entries], headers)

    def tolerate(self, is_readable: NDArray[np.bool_], place: object, fault: Callable[[int], str]) -> list[str]:
        """Refuse unreadable images, or return a line for the summary if so few may be skipped."""
        if not len(bad := np.flatnonzero(~is_readable)):
            return []
        listing = first_few(map(fault, bad.tolist()), len(bad))
        if self.on_error != "skip" or len(bad) > max(MOST_SKIPPED * len(is_readable), 1):
            raise DataError(
                f"{len(bad):,} images in {place} cannot be read:{listing}\nFix or remove them. on_error='skip' "
                f"leaves out up to {MOST_SKIPPED:.0%}."
            )
        return [f"skipped {len(bad):,} unreadable images:{listing}"]

    def of_store(self, store: Store, names: Sequence[str], headers: NDArray[np.int32]) -> BoxSource:
        """Return a source of a store's images, without boxes."""
        headers = headers if self.apply_exif else unturned(headers)
        texts = np.array(names, np.dtypes.StringDType())
        return BoxSource(store, texts, headers, f"{store.key}-{self.apply_exif}", np.zeros(len(names) + 1, np.int64))

    def summary(self, source: BoxSource, noun: str = "boxes") -> str:
        """Say what was read, and what was fixed or left out."""
        counts, classes = f"{len(source):,} images", sorted_classes(source.classes)
        if classes:
            counts += f", {len(source.boxes):,} {noun} of {', '.join(classes[:8])}{', ...' if classes[8:] else ''}"
        return "\n- ".join([counts, *self.notes])

    def _unlisted(self, listing: Listing, named: set[str], anywhere: bool, unclaimed: Unclaimed) -> list[str]:
        """Return the images without rows that are to be trained on: anywhere in the listing, or beside the others."""
        folders = set(map(posixpath.dirname, named))
        others = [n for n in listing.images() if n not in named and (anywhere or posixpath.dirname(n) in folders)]
        others = unclaimed(listing.root, others) if others else []
        if self.unlisted == "background" or not others:
            return others
        what = "images that the annotations do not list (unlisted='background' keeps them)"
        self.notes.append(f"left out {listed(what, others)}")
        return []

    def _add_boxes(
        self, source: BoxSource, table: Table, columns: Columns, row_images: NDArray, objects: TableObjects
    ) -> NDArray[np.int64]:
        """Give a source its boxes, and return which of the objects each is."""
        rows, kept, images = objects.rows, objects.kept, row_images[objects.rows]
        self.notes += objects.notes
        if columns.label:
            boxless = np.asarray(table.text(columns.label).is_valid(), bool) & (row_images >= 0)
            boxless[rows] = False
            if columns.box and boxless.any():
                names = set(table.text(columns.label).filter(boxless).to_pylist())
                self.notes += not_read(f"classes of {boxless.sum():,} rows without a box", names)
            kept = kept[_filled(table, columns.label, rows[kept], "a class in every row with a box")]
        kept = kept[np.argsort(images[kept], kind="stable")]
        source.boxes = objects.corners[kept]
        source.offsets = np.append(0, np.cumsum(np.bincount(images[kept], minlength=len(source))))
        source.provenance = Provenance(table.where, rows[kept], np.column_stack([rows, images])[objects.flat])
        return kept

    def _add_classes(self, source: BoxSource, table: Table, columns: Columns, rows: NDArray[np.int64]) -> None:
        if columns.label:
            written, codes = _distinct(table.text(columns.label).take(rows))
            source.classes, spellings = np.unique(np.array(list(map(_class_name, written)), str), return_inverse=True)
            source.codes = spellings.astype(np.int32)[codes]
            for group in lookalikes(source.classes.tolist()):
                if misspelled(group) != [group]:  # those are merged, listed or refused
                    self.notes.append(f"{' and '.join(map(repr, group))} count as different classes")
        elif len(rows):
            source.classes, source.codes = np.array([ONLY_CLASS]), np.zeros(len(rows), np.int32)
        if columns.iscrowd:
            source.iscrowd = _flags(table, columns.iscrowd, rows)
        if columns.difficult and (difficult := _flags(table, columns.difficult, rows)).any():
            source.iscrowd = difficult if source.iscrowd is None else difficult | source.iscrowd
            self.notes.append(f"{difficult.sum():,} difficult objects have iscrowd=1, so that mAP ignores them")


def _class_name(written: str) -> str:
    """A file with decimal commas may write 1 as 1,0."""
    return re.sub(r"^(-?\d+),0$", r"\1", spelled(written))


def _filled(table: Table, column: str, rows: NDArray[np.int64], wanted: str) -> NDArray[np.bool_]:
    """Tell which of some rows have a value in a column, and refuse the others."""
    filled = np.asarray(table.text(column).is_valid(), bool)[rows]
    if not filled.all():
        refuse(table.error(column, np.unique(rows[~filled]), wanted))
    return filled


def _distinct(text: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """Return a column's distinct values, and which of them each row has, or -1 for an empty cell."""
    encoded = text.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()


def _flags(table: Table, column: str, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    is_set = pc.match_substring_regex(table.text(column).take(rows), r"^(1([.,]0*)?|true|yes)$", ignore_case=True)
    return np.asarray(is_set.fill_null(False), bool)
