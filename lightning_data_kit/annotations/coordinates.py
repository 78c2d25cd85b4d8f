"""Read a table's boxes as pixel corners: find their format from the data, and refuse those that cannot be right."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.annotations.columns import Columns
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.box_formats import BoxLayout, around_rotated, from_corners, to_corners

RowNumbers = NDArray[np.int64]

OVERSHOOT = 0.1
"""The share of an image's side by which a box may stick out and be clipped. Two pixels are always allowed."""

_MOST_MISFITS = 0.02  # a format stays a candidate with this share of impossible boxes
_FEW_SLIPS, _TIMES_MORE = 2, 4
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NO_BOX = r"(?i)^([\[\]()\s]*|no_?box|nan?|none|null)$"


class Written:
    """Boxes as a table has them.

    Args:
        numbers: Each box's four numbers.
        sizes: The (height, width) of each box's image.
        where: Names a box's line and image.
        degrees: Each box's clockwise rotation about its center. A rotated box gives the upright one around it.
    """

    def __init__(self, numbers: NDArray, sizes: NDArray, where: Callable[[Any], str], degrees: NDArray) -> None:
        self._numbers, self._sizes, self._where = numbers, sizes, where
        self._degrees, self._rotated = degrees, np.flatnonzero(degrees)
        self._radians = np.radians(degrees[self._rotated])
        self._extents = np.tile(sizes[:, ::-1], 2)
        self.notes: list[str] = []

    def have_sizes(self, stated: NDArray) -> bool:
        """Tell whether a stated (height, width) is each box's own, and so says nothing about its image."""
        numbers, sides = self._numbers, stated[:, ::-1]
        are_fractions = np.abs(numbers).max(initial=0) <= 2
        scales = (1, self._sizes[:, ::-1]) if are_fractions else (1,)
        own = [it * scale for it in (numbers[:, 2:] - numbers[:, :2], numbers[:, 2:]) for scale in scales]
        slack = np.where(sides > 2, 1.01, 0.01)  # sides may be rounded, or count both ends
        # A box that fills its image has the size of both, so those that start in its corner do not count.
        telling = (numbers[:, :2] > (0.01 if are_fractions else 1)).any(axis=1)
        fits = max(((np.abs(sides - it) <= slack).all(axis=1) & telling).sum() for it in own)
        return bool(fits > max(telling.sum() / 2, (np.abs(stated - self._sizes) <= 1).all(axis=1).sum()))

    def check_sizes(self, stated: NDArray) -> None:
        """Refuse boxes that were drawn on an image of another (height, width). Fractions only mind a rotation."""
        real = self._sizes
        differs = (stated > 0).all(axis=1) & (np.abs(stated - real) > 1).any(axis=1)
        if np.abs(self._numbers).max(initial=0) <= 2:
            differs &= (stated[:, 0] - stated[:, 1]) * (real[:, 0] - real[:, 1]) < 0
        if not len(wrong := np.flatnonzero(differs)):
            return
        listing = size_mismatches(stated, real, wrong, self._where, "scale the boxes too")
        refuse(
            DataError(
                f"The annotations give other image sizes than the files have:{listing} "
                "If the sizes alone are wrong, pass columns={'image_width': None}."
            )
        )

    def find_format(self, columns: Columns, has_customs: bool) -> str:
        """Return the one format that the header allows and in which the boxes fit their images."""
        if not len(self._numbers):
            return "xyxy"
        if columns.fractions or self._are_fractions(columns.layouts[0]):
            return self._fitting([f"{layout}n" for layout in columns.layouts])
        if len(columns.layouts) == 1:
            return columns.layouts[0]
        if not has_customs:
            return self._fitting(list(columns.layouts))
        # In pixels, x and y are a corner by custom, so a tie does not count for centers.
        found = self._fitting([layout for layout in columns.layouts if layout != "cxcywh"])
        if found == "xywh":
            self._check_not_centers()
        return found

    def corners(self, box_format: str, is_fixed: bool) -> tuple[NDArray[np.float32], RowNumbers, RowNumbers]:
        """Return the boxes as xyxy pixels within their images, which of them to keep, and which have no area.

        Args:
            box_format: What the four numbers are.
            is_fixed: Whether the file's format says so, and the argument ``box_format`` has no effect.
        """
        if (wrong := self._misfits(box_format)).any():
            unit = "n" if box_format.endswith("n") else ""
            fitting = [layout + unit for layout in get_args(BoxLayout) if not self._misfits(layout + unit).any()]
            advice = f"All would fit as box_format={fitting[0]!r}. " if fitting else ""
            advice += "Check box_format"
            if is_fixed:
                advice = f"Check that the numbers are {'fractions of the image size' if unit else 'pixels'}"
            refuse(
                DataError(
                    f"Read as {box_format}, {wrong.sum():,} of {len(wrong):,} boxes end before they start or lie far "
                    f"outside their image:{self._listed(wrong)}\n{advice}, whether the images were "
                    "resized after labeling, and whether the labeling tool ignored their EXIF rotation "
                    "(apply_exif=False)."
                )
            )
        boxes = self._in_pixels(box_format)
        corners = np.clip(boxes, 0, self._extents).astype(np.float32)
        has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        kept, flat = np.flatnonzero(has_area & ~wrong), np.flatnonzero(~has_area & ~wrong)
        if clipped := (np.abs(corners - boxes) > 0.01).any(axis=1)[kept].sum():
            self.notes.append(f"clipped {clipped:,} boxes to their images")
        if len(flat):
            listing = first_few(map(self._where, flat), len(flat), 3)
            self.notes.append(f"dropped {len(flat):,} boxes with no area:{listing}")
        return corners, kept, flat

    def rotated_boxes(self, box_format: str) -> NDArray:
        """Return the boxes in pixels and in torchvision's CXCYWHR, whose degrees go counterclockwise."""
        return np.column_stack([from_corners(self._unrotated(box_format), "cxcywh"), -self._degrees])

    def _unrotated(self, box_format: str) -> NDArray:
        boxes = to_corners(self._numbers, box_format.removesuffix("n"))
        return boxes * self._extents if box_format.endswith("n") else boxes

    def _in_pixels(self, box_format: str) -> NDArray:
        boxes = self._unrotated(box_format)
        if len(rotated := self._rotated):
            boxes = boxes.copy()
            boxes[rotated] = around_rotated(boxes[rotated], self._radians)
        return boxes

    def _misfits(self, box_format: str, overshoot: float = OVERSHOOT) -> NDArray[np.bool_]:
        boxes, slack = self._in_pixels(box_format), np.maximum(overshoot * self._extents, 2)
        points = boxes.copy()  # the corners of a rotated box reach far past its object, so its center counts
        points[self._rotated] = np.tile(from_corners(boxes[self._rotated], "cxcywh")[:, :2], 2)
        outside = ((points < -slack) | (points > self._extents + slack)).any(axis=1)
        misfits: NDArray[np.bool_] = outside | (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
        return misfits

    def _listed(self, picked: NDArray[np.bool_]) -> str:
        lines = (
            f"{self._where(i)}: {self._numbers[i].tolist()} in an image of {self._sizes[i, 1]}x{self._sizes[i, 0]}"
            for i in np.flatnonzero(picked).tolist()
        )
        return first_few(lines, picked.sum())

    def _fitting(self, formats: list[str]) -> str:
        if len(formats) == 1:
            return formats[0]
        misfits = {name: self._misfits(name, 0.01).mean() for name in formats}
        if len(fitting := [name for name in formats if misfits[name] <= _MOST_MISFITS]) > 1:
            raise DataError(
                f"The boxes fit their images as {' and as '.join(fitting)}, so the data cannot tell which is meant "
                f"({self._where(0)}: {self._numbers[0].tolist()}). Pass box_format={' or '.join(map(repr, fitting))}."
            )
        return min(formats, key=misfits.__getitem__)

    def _check_not_centers(self) -> None:
        """Ask if the boxes fit much better as centers. That could also be objects that leave at the right or below."""
        as_corners, as_centers = self._misfits("xywh", 0), self._misfits("cxcywh", 0).sum()
        if as_corners.sum() > max(_TIMES_MORE * as_centers, min(_FEW_SLIPS, _MOST_MISFITS * len(as_corners))):
            raise DataError(
                f"x and y look like the boxes' centers. As such {as_centers:,} boxes stick out of their images, but as "
                f"top-left corners {as_corners.sum():,} do:{self._listed(as_corners)}\n"
                "Pass box_format='cxcywh' for centers or 'xywh' for corners."
            )
        if as_centers <= as_corners.sum():
            self.notes.append("x and y are read as top-left corners, but would fit as centers (box_format='cxcywh')")

    def _are_fractions(self, layout: str) -> bool:
        numbers = self._numbers
        small = (np.abs(numbers) <= 1 + OVERSHOOT).all(axis=1)
        fractional = small & (numbers != np.round(numbers)).any(axis=1)
        advice = f"Pass box_format='{layout}' for pixels or '{layout}n' for fractions."
        if small.all() and not fractional.any() and numbers.any():
            raise DataError(f"All boxes are made of 0 and 1, so the data cannot tell pixels from fractions. {advice}")
        if fractional.any() and small.mean() <= 0.5:
            listing = self._listed(fractional)
            raise DataError(f"Most boxes are in pixels, but some look like fractions:{listing}\nConvert them. {advice}")
        return bool(fractional.any())


def read_numbers(table: Table, names: Sequence[str]) -> tuple[NDArray[np.float64], RowNumbers]:
    """Return every box's four numbers as written, and its row. A row may hold no box, or several in one cell."""
    if not names:
        return np.empty((0, 4)), np.empty(0, np.int64)
    if len(names) == 1:
        return _from_cells(table, names[0])
    numbers, is_read = numbers_in(table, names)
    has_box, is_number = is_read & ~np.isnan(numbers).all(axis=1), np.isfinite(numbers)
    for name, own in zip(names, is_number.T, strict=True):
        if len(empty := np.flatnonzero(has_box & ~own)):
            refuse(table.error(name, empty, "a number in every row with a box", "Leave them all empty for no box."))
    rows = np.flatnonzero(is_number.all(axis=1))
    if len(names) == 8:
        points = numbers[rows].reshape(-1, 4, 2)
        return np.hstack([points.min(axis=1), points.max(axis=1)]), rows
    return numbers[rows], rows


def numbers_in(table: Table, names: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return some columns of numbers, and for each row whether all its cells could be read."""
    columns, is_read = [], np.ones(len(table), bool)
    for name in names:
        try:
            columns.append(table.numbers(name))
        except DataError as error:
            refuse(error)
            values, unread = table.try_numbers(name)
            columns.append(values)
            is_read[unread] = False
    return np.column_stack(columns), is_read


def _from_cells(table: Table, name: str) -> tuple[NDArray[np.float64], RowNumbers]:
    """Read cells such as ``[1, 2, 3, 4]``, ``1 2 3 4;5 6 7 8`` and ``no_box``, or a DataFrame's lists."""
    column = table.column(name).combine_chunks()
    if not pa.types.is_nested(column.type):
        text = table.text(name).combine_chunks().fill_null("")
        text = pc.if_else(pc.match_substring_regex(text, _NO_BOX), None, text)
        text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\[\](),;|]", " "))
        column = pc.utf8_split_whitespace(text)
    rows = np.arange(len(column))
    while pa.types.is_nested(column.type):
        if pa.types.is_struct(column.type):
            raise DataError(f"Column {name!r} must hold lists of four numbers. Put the fields in columns of their own.")
        rows, column = rows[pc.list_parent_indices(column).to_numpy()], pc.list_flatten(column)
    unread = np.bincount(rows, minlength=len(table)) % 4 != 0
    is_number = pc.match_substring_regex(column.cast(pa.string()), f"^{_NUMBER}$").fill_null(False)
    unread[rows[~is_number.to_numpy(zero_copy_only=False)]] = True
    if wrong := np.flatnonzero(unread).tolist():
        listing = first_few((f"{table.where(row)}: {table.column(name)[row].as_py()!r}" for row in wrong), len(wrong))
        refuse(DataError(f"Column {name!r} must hold four numbers for each box, but has:{listing}"))
        column, rows = column.filter(~unread[rows]), rows[~unread[rows]]
    return column.cast(pa.float64()).to_numpy().reshape(-1, 4), rows[::4]


def size_mismatches(stated: NDArray, real: NDArray, wrong: NDArray, where: Callable[[int], str], remedy: str) -> str:
    """List the rows whose stated (height, width) is wrong, with the likely cause or the remedy for resized images."""
    lines = (
        f"{where(i)}: {stated[i, 1]:g}x{stated[i, 0]:g}, but the image is {real[i, 1]}x{real[i, 0]}" for i in wrong
    )
    advice = f"If the images were resized after labeling, {remedy}."
    if (stated[wrong] == real[wrong, ::-1]).all():
        advice = "Width and height are swapped. If the labeling tool ignored EXIF rotation, pass apply_exif=False."
    return f"{first_few(lines, len(wrong))}\n{advice}"
