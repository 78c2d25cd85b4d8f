"""The objects of a table of annotations: which rows they are in, and their boxes and shapes in pixels."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations import coordinates, targets
from lightning_data_kit.annotations.angles import read_degrees
from lightning_data_kit.annotations.columns import Columns
from lightning_data_kit.annotations.contents import Annotations
from lightning_data_kit.annotations.shape_columns import shapes_in
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.shapes import Shapes


class RowImages(NamedTuple):
    """The image of each row, or -1, and each image's (height, width) and name."""

    ids: NDArray[np.int64]
    sizes: NDArray
    names: NDArray


class TableObjects:
    """Reads and checks the boxes of the rows that have an image.

    Attributes:
        rows: Each object's row.
        corners: Each one's xyxy box in pixels.
        kept: The objects that can be used.
        flat: Those that have no area.
        notes: Lines for the summary.
    """

    def __init__(
        self,
        annotations: Annotations,
        columns: Columns,
        images: RowImages,
        box_format: str | None,
        wanted: Collection[str],
    ) -> None:
        self._annotations, self._columns, self._images, self._wanted = annotations, columns, images, wanted
        self.notes: list[str] = []
        table, row_sizes = annotations.table, np.vstack([images.sizes, [0, 0]])[images.ids]
        self._shapes, self._unit = annotations.shapes, annotations.box_format
        if not self._shapes.targets():
            self._shapes = shapes_in(table, columns, row_sizes, wanted, self.notes)
        if columns.box or self._shapes.masks is None:
            numbers, rows = coordinates.read_numbers(table, columns.box)
        else:
            self._shapes = targets.in_pixels(self._shapes, row_sizes, None)
            assert self._shapes.masks is not None
            rows = np.flatnonzero(self._shapes.masks.are_drawn)
            numbers, self._unit = self._shapes.masks.bounds(row_sizes[:, 0])[rows], "xyxy"
        has_image = images.ids[rows] >= 0
        self.rows, self._sizes = rows[has_image], row_sizes[rows[has_image]]
        has_centers = (box_format or next(iter(columns.layouts), "")).startswith("cx")
        self._degrees = read_degrees(annotations, columns, self.rows, has_centers, "rotated_boxes" in wanted)
        self._boxes = coordinates.Written(numbers[has_image], self._sizes, self._where(self.rows), self._degrees)
        self._stated = self._stated_sizes()
        self._format = (
            self._unit
            or box_format
            or annotations.usual_format
            or self._boxes.find_format(columns, annotations.has_customs)
        )
        self.corners, self.kept, self.flat = self._boxes.corners(self._format, self._unit is not None)
        self.notes += self._boxes.notes + self._left_out()

    def shapes(self, kept: NDArray[np.int64], are_dropped: NDArray[np.bool_]) -> Shapes:
        """Return the wanted targets of some objects, given which of them ``label_map`` drops."""
        if not self._wanted:
            return Shapes()
        annotations, columns, rows, sizes = self._annotations, self._columns, self.rows[kept], self._sizes[kept]
        if columns.shapes and len(np.unique(rows)) < len(rows):
            raise DataError(f"Some rows have several boxes for one {next(iter(columns.shapes))}. Give each a row.")
        has_angles = any(annotations.table.column(name).null_count < len(annotations.table) for name in columns.angles)
        rotated = self._boxes.rotated_boxes(self._format)[kept]
        objects = targets.Objects(sizes, rotated, has_angles, self._where(rows), are_dropped)
        shapes = targets.in_pixels(self._shapes[rows], sizes, self._unit)
        if shapes.masks is not None and not columns.shapes and len(shapes.masks.runs.values):
            stated = self._stated[kept] if annotations.run_sizes is None else annotations.run_sizes[rows]
            targets.check_run_sizes(shapes.masks, stated, objects)
        return targets.targets_of(shapes, objects, self._wanted, annotations.table.runs[0].origin)

    def _where(self, rows: NDArray[np.int64]) -> Callable[[Any], str]:
        table, images = self._annotations.table, self._images
        return lambda at: f"{table.where(rows[at])} ({images.names[images.ids[rows[at]]]})"

    def _stated_sizes(self) -> NDArray:
        """Check the image sizes that the table gives, and return them."""
        if not (names := self._columns.size):
            return self._sizes
        stated = coordinates.numbers_in(self._annotations.table, names)[0][self.rows]
        if self._columns.size_may_be_own and self._boxes.have_sizes(stated):
            self.notes.append(f"{names[1]!r} and {names[0]!r} are the size of each box, not its image")
        else:
            self._boxes.check_sizes(stated)
        return stated

    def _left_out(self) -> list[str]:
        """Name the targets that the annotations have, and that were not asked for."""
        held = set(self._annotations.held)
        if self._degrees.any() or len(self._columns.box) == 8:
            held.add("rotated_boxes")
        if not self._columns.box and self._columns.shapes:
            held.add("masks")
        fates = {
            "masks": "masks are not read",
            "keypoints": "keypoints are not read",
            "rotated_boxes": "rotated boxes give the upright box around them",
        }
        return [f"{fates[name]} (targets=[{name!r}] reads them)" for name in sorted(held.difference(self._wanted))]
