"""Read a table's boxes as pixel corners: find their format from the data, and refuse those that cannot be right."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.detection.columns import Columns
from lightning_data_kit.detection.formats import to_corners
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.tables import Table

Rows = NDArray[np.int64]

OVERSHOOT = 0.1
"""The share of an image's side by which a box may stick out and be clipped. Two pixels are always allowed."""

_MOST_MISFITS = 0.02  # a format stays a candidate with this share of impossible boxes
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NO_BOX = r"(?i)^([\[\]()\s]*|no_?box|nan?|none|null)$"


class Corners(NamedTuple):
    """Boxes in pixels, clipped to their images."""

    boxes: NDArray[np.float32]
    kept: NDArray[np.bool_]
    flat: list[int]  # those that are left out for having no area
    clipped: int
    box_format: str


def read_numbers(table: Table, columns: Columns) -> tuple[NDArray[np.float64], Rows]:
    """Return every box's four numbers as written, and its row. A row may hold no box, or several in one cell."""
    if not columns.box:
        return np.empty((0, 4)), np.empty(0, np.int64)
    if len(columns.box) == 1:
        return _from_cells(table, columns.box[0])
    numbers = np.column_stack([table.numbers(name) for name in columns.box])
    empty = np.isnan(numbers).all(axis=1)
    for name, values in zip(columns.box, numbers.T, strict=True):
        if len(gaps := np.flatnonzero(~np.isfinite(values) & ~empty)):
            raise table.error(name, gaps, "a number in every row with a box", "Leave all four empty for no box.")
    rows = np.flatnonzero(~empty)
    return numbers[rows], rows


def as_corners(
    numbers: NDArray,
    sizes: NDArray,
    columns: Columns,
    box_format: str | None,
    where: Callable[[int], str],
    refuse: Callable[[DataError], None],
) -> Corners:
    """Turn boxes as written into pixel corners.

    Args:
        numbers: Each box's four numbers.
        sizes: The (height, width) of each box's image.
        columns: What the header says of the format.
        box_format: The user's word on it.
        where: Names a box's line and image.
        refuse: Is told of boxes that cannot be right. If it returns, they are left out.
    """
    extents = np.tile(sizes[:, ::-1], 2)
    box_format = box_format or _find_format(numbers, extents, columns, where)
    boxes = _in_pixels(numbers, extents, box_format)
    if len(wrong := np.flatnonzero(_misfits(boxes, extents)).tolist()):
        listing = (f"{where(i)}: {numbers[i].tolist()} in an image of {extents[i, 0]}x{extents[i, 1]}" for i in wrong)
        others = [name + box_format[-1].strip("yh") for name in ("xyxy", "xywh", "cxcywh")]
        fitting = [name for name in others if not _misfits(_in_pixels(numbers, extents, name), extents).any()]
        error = DataError(
            f"Read as {box_format}, {len(wrong):,} of {len(boxes):,} boxes end before they start or lie far outside "
            f"their image:{first_few(listing, len(wrong))}\n"
            + (f"All would fit as box_format={fitting[0]!r}. " if fitting else "")
            + "Check box_format, whether the images were resized after labelling, and whether the labelling tool "
            "ignored their EXIF rotation (apply_exif=False)."
        )
        refuse(error)
    clipped = np.clip(boxes, 0, extents)
    moved = (np.abs(clipped - boxes) > 0.01).any(axis=1)
    corners = clipped.astype(np.float32)
    kept = (corners[:, 2:] > corners[:, :2]).all(axis=1)
    flat = np.setdiff1d(np.flatnonzero(~kept), np.array(wrong, int)).tolist()
    kept[wrong] = False
    return Corners(corners, kept, flat, int((moved & kept).sum()), box_format)


def _from_cells(table: Table, name: str) -> tuple[NDArray[np.float64], Rows]:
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
    if unread.any():
        wrong = np.flatnonzero(unread).tolist()
        listing = (f"{table.where(row)}: {table.column(name)[row].as_py()!r}" for row in wrong)
        raise DataError(
            f"Column {name!r} must hold four numbers for each box, but has:{first_few(listing, len(wrong))}"
        )
    return column.cast(pa.float64()).to_numpy().reshape(-1, 4), rows[::4]


def _in_pixels(numbers: NDArray, extents: NDArray, box_format: str) -> NDArray:
    boxes = to_corners(numbers, box_format.removesuffix("n"))
    return boxes * extents if box_format.endswith("n") else boxes


def _misfits(boxes: NDArray, extents: NDArray, overshoot: float = OVERSHOOT) -> NDArray[np.bool_]:
    slack = np.maximum(overshoot * extents, 2)
    outside = ((boxes < -slack) | (boxes > extents + slack)).any(axis=1)
    misfits: NDArray[np.bool_] = outside | (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    return misfits


def _find_format(numbers: NDArray, extents: NDArray, columns: Columns, where: Callable[[int], str]) -> str:
    if not len(numbers):
        return "xyxy"
    fractions = columns.fractions or _are_fractions(numbers, columns, where)
    # Centres are written in pixels so rarely that only a header or the user can say so.
    layouts = [name for name in columns.layouts if fractions or name != "cxcywh"] or list(columns.layouts)
    formats = [name + "n" * fractions for name in layouts]
    if len(formats) == 1:
        return formats[0]
    misfits = {name: _misfits(_in_pixels(numbers, extents, name), extents, 0.01).mean() for name in formats}
    if len(fitting := [name for name in formats if misfits[name] <= _MOST_MISFITS]) > 1:
        raise DataError(
            f"The boxes fit their images as {' and as '.join(fitting)}, so the data cannot tell which is meant "
            f"({where(0)}: {numbers[0].tolist()}). Pass box_format={' or '.join(map(repr, fitting))}."
        )
    return min(formats, key=misfits.__getitem__)


def _are_fractions(numbers: NDArray, columns: Columns, where: Callable[[int], str]) -> bool:
    small = (np.abs(numbers) <= 1 + OVERSHOOT).all(axis=1)
    broken = small & (numbers != np.round(numbers)).any(axis=1)
    advice = f"Pass box_format={columns.layouts[0]!r} for pixels or {columns.layouts[0] + 'n'!r} for fractions."
    if small.all() and not broken.any() and numbers.any():
        raise DataError(f"All boxes are made of 0 and 1, so the data cannot tell pixels from fractions. {advice}")
    if broken.any() and small.mean() <= 0.5:
        rows = np.flatnonzero(broken).tolist()
        listing = first_few((f"{where(i)}: {numbers[i].tolist()}" for i in rows), len(rows))
        raise DataError(f"Most boxes are in pixels, but some look like fractions:{listing}\nConvert them. {advice}")
    return bool(broken.any())
