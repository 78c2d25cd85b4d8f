"""Join a box table with its images into a `BoxSource`, and check the two against each other."""

import itertools
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.detection import coordinates, matching
from lightning_data_kit.detection.classes import class_name, lookalikes
from lightning_data_kit.detection.columns import Columns, ColumnsArgument, recognise
from lightning_data_kit.detection.readers import Annotations
from lightning_data_kit.detection.source import BoxSource, ImageColumns, Provenance
from lightning_data_kit.engine.loader import MOST_SKIPPED
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import Listing, files_key, scan_headers, why_unreadable

ONLY_CLASS = "object"


class Reading(NamedTuple):
    """A source, and the lines of the set-up summary."""

    source: BoxSource
    notes: list[str]


@dataclass
class Reader:
    """Reads annotations. Its attributes are the DataModule's arguments of the same names."""

    columns: ColumnsArgument = None
    box_format: str | None = None
    unlisted: str = "ignore"
    apply_exif: bool = True
    skip_unreadable: bool = False
    split_columns: Collection[object] = ()
    faults: list[str] | None = None  # for a check: collects the refusals that reading can go on from

    def labelled(
        self,
        annotations: Annotations,
        images: Location | None,
        *,
        need_boxes: bool = True,
        unclaimed: Callable[[Location, list[str]], list[str]] | None = None,
    ) -> Reading:
        """Read a table's images and boxes.

        Args:
            annotations: What a reader gave.
            images: The folder that the user gave for the images.
            need_boxes: Whether a mere list of images is an error.
            unclaimed: For training data: picks, of the images that no row names, those that no other split has.
        """
        table, images = annotations.table, annotations.images or images
        columns = recognise(
            table, self.columns if isinstance(self.columns, Mapping) else {}, self.split_columns, need_boxes
        )
        written, row_names = _distinct(table, columns.image, np.arange(len(table)), "an image's name in every row")
        own_ids = [annotations.image_ids[name] for name in written] if annotations.image_ids else []
        root, written = (images, written) if images else matching.own_folder(annotations.folder, written)
        listing = Listing(root, root.walk())
        if annotations.other_names:
            written = matching.with_other_names(listing, written, annotations.other_names)
        files = matching.matched(listing, written, lambda i: table.where(int(np.argmax(row_names == i))), self._refuse)
        if folder := matching.unwritten_folder(written, files):
            listing, files = listing.below(folder), [name.removeprefix(folder) for name in files]
        named, notes, added = set(files) - {""}, list(annotations.notes), []
        if unclaimed and not annotations.images:
            folders = {posixpath.dirname(name) for name in named}
            others = [n for n in listing.images() if n not in named and (images or posixpath.dirname(n) in folders)]
            others = unclaimed(listing.root, others) if others else []
            if self.unlisted == "background":
                added = others
            elif others:
                notes.append(f"left out {len(others):,} images that no row names (unlisted='background' keeps them)")
        source = self._images(listing.root, [listing.entries[name] for name in sorted([*named, *added])], notes)
        ids = {name: index for index, name in enumerate(source.names.tolist())}
        row_images = np.array([ids.get(name, -1) for name in files], np.int64)[row_names]
        source.columns = ImageColumns(table, row_images, source.names, columns.label)
        source.categories = {class_name(name): number for name, number in annotations.categories.items()}
        if own_ids:
            by_file = dict(zip(files, own_ids, strict=True))
            unused = itertools.count(max((own for own in own_ids if isinstance(own, int)), default=-1) + 1)
            source.image_ids = np.array([by_file[name] if name in by_file else next(unused) for name in ids])
        self._add_boxes(source, annotations, columns, row_images, notes)
        return Reading(source, notes)

    def unlabelled(self, root: Location, entries: list[Entry]) -> Reading:
        """Read images that have no table."""
        notes: list[str] = []
        return Reading(self._images(root, sorted(entries), notes), notes)

    def _refuse(self, error: DataError) -> None:
        if self.faults is None:
            raise error
        self.faults.append(str(error))

    def _images(self, root: Location, entries: list[Entry], notes: list[str]) -> BoxSource:
        """Return a source of these files, as yet without boxes."""
        headers = scan_headers(root, entries)
        if len(bad := np.flatnonzero(headers[:, 0] == 0)):
            listing = first_few((f"{entries[i].name}: {why_unreadable(root, entries[i].name)}" for i in bad), len(bad))
            if not self.skip_unreadable or len(bad) > max(MOST_SKIPPED * len(entries), 1):
                raise DataError(
                    f"{len(bad):,} images in {root} cannot be read:{listing}\nMend or remove them. on_error='skip' "
                    f"leaves out up to {MOST_SKIPPED:.0%}."
                )
            notes.append(f"skipped {len(bad):,} unreadable images:{listing}")
            entries, headers = [e for e, h in zip(entries, headers, strict=True) if h[0]], np.delete(headers, bad, 0)
        if not self.apply_exif:
            headers[:, :2] = np.where(headers[:, 2:] > 4, headers[:, 1::-1], headers[:, :2])
            headers[:, 2] = 1
        return BoxSource(
            root,
            np.array([entry.name for entry in entries], np.dtypes.StringDType()),
            headers,
            np.array([entry.size for entry in entries], np.int64),
            f"{files_key(root, entries)}-{self.apply_exif}",
            offsets=np.zeros(len(entries) + 1, np.int64),
            boxes=np.empty((0, 4), np.float32),
            codes=np.empty(0, np.int32),
            classes=np.empty(0, str),
            iscrowd=None,
            columns={},
        )

    def _add_boxes(
        self, source: BoxSource, annotations: Annotations, columns: Columns, row_images: NDArray, notes: list[str]
    ) -> None:
        table, box_format = annotations.table, annotations.box_format or self.box_format
        numbers, rows = coordinates.read_numbers(table, columns)
        numbers, rows = numbers[row_images[rows] >= 0], rows[row_images[rows] >= 0]
        images = row_images[rows]

        def where(box: int) -> str:
            return f"{table.where(rows[box])} ({source.names[images[box]]})"

        if columns.size:
            stated = np.column_stack([table.numbers(name) for name in columns.size])[rows]
            if error := _size_error(stated, source.sizes[images], np.abs(numbers).max(initial=0) <= 2, where):
                self._refuse(error)
        corners = coordinates.as_corners(numbers, source.sizes[images], columns, box_format, where, self._refuse)
        if corners.clipped:
            notes.append(f"clipped {corners.clipped:,} boxes to their images")
        if flat := corners.flat:
            notes.append(f"dropped {len(flat):,} boxes with no area:{first_few(map(where, flat), len(flat), 3)}")
        order = np.flatnonzero(corners.kept)
        order = order[np.argsort(images[order], kind="stable")]
        source.offsets = np.append(0, np.cumsum(np.bincount(images[order], minlength=len(source))))
        source.provenance = Provenance(table.where, rows[order], np.column_stack([rows, images])[flat])
        source.boxes, rows = corners.boxes[order], rows[order]
        if columns.label:
            classes, source.codes = _distinct(table, columns.label, rows, "a class in every row with a box")
            names, codes = np.unique(list(map(class_name, classes)), return_inverse=True)
            classes, source.codes = names.tolist(), codes.astype(np.int32)[source.codes]
            notes += [f"{' and '.join(map(repr, group))} count as different classes" for group in lookalikes(classes)]
        else:
            classes, source.codes = [ONLY_CLASS][: len(rows)], np.zeros(len(rows), np.int32)
        source.classes = np.array(classes, str)
        if columns.iscrowd:
            flags = pc.utf8_lower(table.text(columns.iscrowd).take(rows))
            source.iscrowd = pc.match_substring_regex(flags, r"^(1(\.0*)?|true|yes)$").fill_null(False).to_numpy()


def _distinct(table: Table, column: str, rows: NDArray[np.int64], wanted: str) -> tuple[list[str], NDArray[np.int32]]:
    """Return a column's distinct values in some rows, and which of them each row has."""
    text = table.text(column).take(rows).combine_chunks()
    if text.null_count:
        raise table.error(column, np.unique(rows[text.is_null().to_numpy(zero_copy_only=False)]), wanted)
    encoded = text.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _size_error(stated: NDArray, real: NDArray, fractions: bool, where: Callable[[int], str]) -> DataError | None:
    """Return the error for boxes that were drawn on an image of another size. Fractions only mind a turn."""
    differs = (stated > 0).all(axis=1) & (np.abs(stated - real) > 1).any(axis=1)
    if fractions:
        differs &= (stated[:, 0] - stated[:, 1]) * (real[:, 0] - real[:, 1]) < 0
    if len(wrong := np.flatnonzero(differs).tolist()):
        lines = (
            f"{where(i)}: {stated[i, 1]:g}x{stated[i, 0]:g}, but the image is {real[i, 1]}x{real[i, 0]}" for i in wrong
        )
        turned = (stated[wrong] == real[wrong, ::-1]).all()
        return DataError(
            f"The table gives other image sizes than the files have:{first_few(lines, len(wrong))}\n"
            + (
                "Width and height are swapped. If the labelling tool ignored EXIF rotation, pass apply_exif=False."
                if turned
                else "If the images were resized after labelling, scale the boxes too."
            )
            + " If the sizes alone are wrong, pass columns={'image_width': None}."
        )
    return None
