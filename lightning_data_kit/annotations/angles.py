"""The angles of rotated boxes: read where their meaning is certain, and refused elsewhere."""

import math
import re

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.annotations.columns import ANGLE_UNITS, Columns
from lightning_data_kit.annotations.contents import Annotations
from lightning_data_kit.annotations.coordinates import numbers_in
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.tables import Table

_MOST_RADIANS = 2 * math.pi + 0.1


def read_degrees(
    annotations: Annotations, columns: Columns, rows: NDArray[np.int64], has_centers: bool, need_direction: bool
) -> NDArray[np.float64]:
    """Return the clockwise rotation of the boxes in some rows about their centers.

    Args:
        has_centers: Whether the boxes are written by their centers, which they then rotate about.
        need_direction: Whether the direction matters, as it does not for the upright box around an object.
    """
    table, names = annotations.table, columns.angles
    unit = columns.angle_unit or (1 if annotations.has_degrees else None)
    if not unit and len(names) == 1 and annotations.is_users_table and has_centers and not need_direction:
        unit = _evident_unit(table, names[0])
    if names and unit:
        return np.nan_to_num(numbers_in(table, names)[0][rows, 0], posinf=0, neginf=0) * unit
    for name in names:
        is_set = np.asarray(pc.match_substring_regex(table.text(name), "^[^eE]*[1-9]").fill_null(False), bool)
        if len(rotated := np.unique(rows[is_set[rows]])):
            lines = (f"{table.where(row)}: {table.text(name)[row].as_py()}" for row in rotated.tolist())
            refuse(
                DataError(
                    f"{len(rotated):,} boxes seem to be rotated by their {name!r}:{first_few(lines, len(rotated))}\n"
                    "The file does not say that angle's unit and direction, or a box's center of rotation. If that "
                    f"is its center, pass columns={{'degrees_cw': {name!r}}} for degrees that go clockwise on the "
                    "screen, as in OpenCV and CVAT, or 'degrees_ccw' as in torchvision and Detectron2, or "
                    "'radians_cw' as in MMRotate and ultralytics, or 'radians_ccw'. Otherwise write each box as its "
                    "four corners. If the boxes are upright as they are, pass columns={'angle': None}."
                )
            )
    return np.zeros(len(rows))


def _evident_unit(table: Table, name: str) -> float | None:
    """Return the unit that a column's name gives, or degrees if its numbers are too large for radians."""
    values, unread = table.try_numbers(name)
    if len(unread):
        return None
    if re.search("rad", name, re.IGNORECASE):
        return ANGLE_UNITS["radians_cw"]
    return 1 if re.search("deg", name, re.IGNORECASE) or (np.abs(values) > _MOST_RADIANS).any() else None
