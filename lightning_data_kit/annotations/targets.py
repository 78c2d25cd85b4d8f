"""From the shapes of a table's rows to the targets of its objects, in pixels and checked."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations.coordinates import OVERSHOOT, size_mismatches
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.vision.shapes import Outlines, Shapes

_LARGEST_FRACTION = 1.5
_WORDS = {"masks": "polygons or run lengths", "keypoints": "keypoints", "rotated_boxes": "angles, polygons or masks"}


class NoTargetError(DataError):
    """The annotations have nothing of a target that is asked for."""


class Objects(NamedTuple):
    """The objects that are kept.

    Attributes:
        sizes: The (height, width) of each one's image.
        rotated: Each one's box as it is written, in CXCYWHR.
        has_angles: Whether the annotations have a place for angles, even if all are zero.
        where: Names an object's line and image.
        are_dropped: Whether ``label_map`` drops each one, which then needs no mask.
    """

    sizes: NDArray
    rotated: NDArray
    has_angles: bool
    where: Callable[[Any], str]
    are_dropped: NDArray[np.bool_]


def in_pixels(shapes: Shapes, sizes: NDArray, box_format: str | None) -> Shapes:
    """Scale shapes that are in fractions, as the format says or else as their numbers do."""

    def need_scaling(points: NDArray) -> bool:
        return box_format.endswith("n") if box_format else bool(0 < np.abs(points).max(initial=0) <= _LARGEST_FRACTION)

    sides = sizes[:, ::-1].astype(np.float32)
    if (masks := shapes.masks) is not None and need_scaling(masks.points):
        shapes = replace(shapes, masks=masks.with_points(masks.points * masks.polygons.flattened().repeated(sides)))
    if (points := shapes.keypoints) is not None and need_scaling(points[..., :2]):
        shapes = replace(shapes, keypoints=np.dstack([points[..., :2] * sides[:, None], points[..., 2]]))
    return shapes


def targets_of(shapes: Shapes, objects: Objects, wanted: Collection[str], origin: object) -> Shapes:
    """Return the wanted targets, or refuse annotations that lack one."""
    count = len(objects.sizes)
    masks = shapes.masks if shapes.masks is not None else Outlines.empty(count)
    is_there = {
        "masks": masks.are_drawn.any(),
        "keypoints": shapes.keypoints is not None,
        "rotated_boxes": masks.are_drawn.any() or objects.has_angles,
    }
    if not objects.are_dropped.all() and (absent := [target for target in wanted if not is_there[target]]):
        raise NoTargetError(
            f"{absent[0].replace('_', ' ').capitalize()} are asked for, but the objects of {origin} have no "
            f"{_WORDS[absent[0]]}. Pass annotations that have them or, for a table, name their column in columns=."
        )
    if "masks" in wanted and len(bare := np.flatnonzero(~masks.are_drawn & ~objects.are_dropped)):
        refuse(
            DataError(
                f"{len(bare):,} of the {count:,} objects have a box but no mask:"
                f"{first_few(map(objects.where, bare), len(bare))}\n"
                "Outline them, remove them, or drop their class with label_map."
            )
        )
    _check_masks(masks, objects)
    found = Shapes(masks if "masks" in wanted else None)
    if "rotated_boxes" in wanted:
        found = replace(found, rotated_boxes=_rotated_boxes(masks, objects))
    if "keypoints" in wanted:
        points = np.zeros((count, 0, 3), np.float32) if shapes.keypoints is None else shapes.keypoints
        _check_keypoints(points, objects)
        found = replace(shapes, masks=found.masks, keypoints=points, rotated_boxes=found.rotated_boxes)
    return found


def check_run_sizes(masks: Outlines, stated: NDArray, objects: Objects) -> None:
    """Refuse runs that count the pixels of another (height, width) than their image has."""
    if not len(wrong := np.flatnonzero((masks.runs.lengths > 0) & (stated != objects.sizes).any(axis=1))):
        return
    listing = size_mismatches(stated, objects.sizes, wrong, objects.where, "pass the original ones")
    raise DataError(f"Some RLE masks are of another size than their image:{listing}")


def _are_far(points: NDArray, sides: NDArray) -> NDArray[np.bool_]:
    slack = np.maximum(OVERSHOOT * sides, 2)
    return np.asarray(((points < -slack) | (points > sides + slack)).any(axis=-1))


def _check_masks(masks: Outlines, objects: Objects) -> None:
    points = masks.polygons.flattened()
    centers = (points.reduced(np.minimum) + points.reduced(np.maximum)) / 2
    is_broken = ~np.isfinite(centers).all(axis=1) & (points.lengths > 0)
    _refuse_outside("polygons", is_broken | _are_far(centers, objects.sizes[:, ::-1]), objects)


def _check_keypoints(points: NDArray, objects: Objects) -> None:
    """A few keypoints may lie outside the image, as the foot of a person who is cut off does."""
    is_far = _are_far(points[..., :2], objects.sizes[:, None, ::-1])
    if 2 * is_far.sum() > np.count_nonzero(points[..., 2]):
        _refuse_outside("keypoints", np.asarray(is_far.any(axis=1)), objects)


def _refuse_outside(what: str, is_outside: NDArray[np.bool_], objects: Objects) -> None:
    if len(wrong := np.flatnonzero(is_outside)):
        refuse(
            DataError(
                f"The {what} of {len(wrong):,} objects lie far outside their image:"
                f"{first_few(map(objects.where, wrong), len(wrong))}\nCheck that they are in the units of the boxes."
            )
        )


def _rotated_boxes(masks: Outlines, objects: Objects) -> NDArray[np.float32]:
    """An object's angle wins. Without one it gets the smallest rectangle around its mask, or else its upright box."""
    boxes, polygons = objects.rotated.copy(), masks.polygons.flattened()
    outlined = np.flatnonzero(masks.are_drawn & (boxes[:, 4] == 0))
    leads = np.zeros(len(boxes))  # the width lies along the first side of four corners, and else is the more level side
    for index in outlined.tolist():
        points = polygons[index]
        if len(runs := masks.runs[index]):
            points = np.vstack([points, _run_corners(runs, objects.sizes[index, 0])], dtype=np.float32)
        center, sides, degrees = cv2.minAreaRect(points)
        boxes[index] = *center, *sides, -degrees
    quadrilaterals = outlined[polygons.lengths[outlined] == 4]
    firsts = polygons.offsets[quadrilaterals]
    across, down = (polygons.values[firsts + 1] - polygons.values[firsts]).T
    leads[quadrilaterals] = np.degrees(np.arctan2(-down, across))
    quarters = np.zeros(len(boxes))
    quarters[outlined] = np.rint((leads - boxes[:, 4]) / 90)[outlined]
    boxes[:, 2:4] = np.where(quarters[:, None] % 2, boxes[:, 3:1:-1], boxes[:, 2:4])
    boxes[:, 4] = 180 - (180 - boxes[:, 4] - 90 * quarters) % 360
    return boxes.astype(np.float32)


def _run_corners(runs: NDArray, height: int) -> NDArray:
    """Return the corners of the pixels at the ends of runs, and at the edges of the image where a run wraps."""
    (left, top), (right, bottom) = divmod(runs[:, 0], height), divmod(runs[:, 1] - 1, height)
    wraps = right > left
    xs = [left, right, left[wraps], left[wraps] + 1, right[wraps] - 1, right[wraps]]
    ys = [top, bottom, *(np.full(wraps.sum(), y) for y in (height - 1, 0, height - 1, 0))]
    pixels = np.column_stack([np.concatenate(xs), np.concatenate(ys)])
    return (pixels[:, None] + np.array([[0, 0], [1, 0], [0, 1], [1, 1]])).reshape(-1, 2)
