"""Fields on their way through albumentations or torchvision, as the points, boxes and pixels that those can move.

Boxes come back with the ``rows`` that they came from. Both libraries pad a mask with class 0, so a mask of ones goes
along, whose zeros afterward show where each field's own ``fill`` belongs. Small triangles of points go along too, for
fields that must know whether the image was mirrored or rotated.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.fields.boxes import clip_boxes
from lightning_data_kit.vision.fields.field import Field, Primitive
from lightning_data_kit.vision.resampling import Size, size_of, type_to_hold
from lightning_data_kit.vision.samples import Sample, as_image

Primitives = dict[str, tuple[Primitive, Any]]
"""By name, what each value is to be taken for, and the value."""

_INSIDE = "inside"
_PROBES = "probes"
LOST = -1
"""Both coordinates of a point that a transform did not give back."""
_REACH = 0.05  # as a share of the image: nearer points count about alike when a lost one is placed
_LEG = 0.05  # of a triangle, as a share of the image
_TRIANGLES = np.mgrid[0.1:0.85:5j, 0.1:0.85:5j].reshape(2, -1).T[:, None] + [[0, 0], [_LEG, 0], [0, _LEG]]


def to_primitives(sample: Sample, schema: Schema, may_fill: bool, moves: bool) -> Primitives:
    """Return a valid sample's fields for a transform."""
    size = size_of(sample["image"])
    given: Primitives = {}
    for name, field in schema.fields_in(sample).items():
        if type(field).to_primitive is Field.to_primitive and not moves:
            continue  # only a transform that moves it needs to know what it stands for
        if (primitive := field.primitive(sample[name])) != "masks":
            given[name] = primitive, field.to_primitive(sample[name])
        elif moves or may_fill:
            # A last, empty mask shows what is filled in, and keeps SanitizeBoundingBoxes from dropping any.
            given[name] = primitive, np.concatenate([field.to_primitive(sample[name]), np.zeros((1, *size), np.uint8)])
    given = track_orientation(given, schema, size) if moves else given
    return track_padding(given, size) if may_fill else given


def from_primitives(sample: Sample, schema: Schema, given: Primitives, moved: Sample) -> Sample:
    """Return a sample with the ``image`` and the fields that a transform made of `to_primitives`."""
    moved = _with_lost_points(given, moved, size_of(sample["image"]))
    matrix = orientation(moved, size_of(sample["image"]), size_of(image := as_image(moved["image"])))
    sample = {**sample, "image": image}
    size, fields = size_of(sample["image"]), schema.fields_in(sample)
    for name, field in fields.items():
        if name not in given:
            continue
        (primitive, before), after = given[name], moved[name]
        if primitive == "image":
            after = as_image(after)
        elif primitive == "mask":
            after = fill_padding(np.array(np.asarray(after), type_to_hold(before.dtype, field.fill)), moved, field.fill)
        elif primitive == "masks":
            masks = np.asarray(after)
            after = (masks[:-1] > masks[-1]).view(np.uint8)
        if primitive != "boxes":
            sample[name] = field.from_primitive(sample[name], np.asarray(after), size)
    if "boxes" not in fields:
        return sample
    rows, boxes = np.asarray(moved["rows"], np.intp), np.asarray(moved["boxes"])
    sample = schema.select(sample, rows)
    if matrix is None:
        return {**sample, "boxes": boxes}
    if len(np.unique(rows)) < len(rows):
        raise DataError(
            "A transform has copied or split objects, and the masks, keypoints or rotated boxes of the parts cannot be "
            "told apart. Give a reflecting border border_mode=cv2.BORDER_CONSTANT, and leave out RandomGridShuffle."
        )
    clipped = {**sample, "boxes": clip_boxes(boxes, size)}
    return schema.after_library(clipped, sample["boxes"], matrix, padding_of(moved), size)


def _with_lost_points(given: Primitives, moved: Sample, size: Size) -> Sample:
    """Move the points that a transform has lost as their neighbors have moved.

    albumentations' distortions lose a point that is outside the image before or after, or within a pixel of another.
    """
    if _PROBES not in given:
        return moved
    names = [name for name, (primitive, _) in given.items() if primitive == "points"]
    after = np.concatenate([np.asarray(moved[name], float).reshape(-1, 2) for name in names])
    if not (is_lost := (after == LOST).all(axis=1)).any():
        return moved
    before = np.concatenate([given[name][1] for name in names]) / max(size)
    before = np.column_stack([before, np.ones(len(before))])
    known, places = before[~is_lost], after[~is_lost]
    if len(known) < 3 or np.linalg.matrix_rank(known) < 3:
        return moved
    starts, rows = np.unique(before[is_lost], axis=0, return_inverse=True)  # all unlabeled keypoints are alike
    ends = []
    for start in starts:
        weights = 1 / (np.square(known - start).sum(axis=1, keepdims=True) + _REACH**2)
        ends.append(start @ np.linalg.lstsq(known * weights, places * weights, rcond=None)[0])
    after[is_lost] = np.array(ends)[rows.ravel()]
    parts = np.split(after.astype(np.float32), np.cumsum([len(given[name][1]) for name in names])[:-1])
    return {**moved, **dict(zip(names, parts, strict=True))}


def track_orientation(given: Primitives, schema: Schema, size: Size) -> Primitives:
    """Add the triangles, if a field needs them."""
    if not (schema.needs_orientation and "boxes" in given):
        return given
    return {**given, _PROBES: ("points", (_TRIANGLES * size[::-1]).reshape(-1, 2).astype(np.float32))}


def orientation(moved: Mapping[str, Any], size: Size, canvas: Size) -> NDArray | None:
    """Return the 2x2 matrix that most of the triangles have moved by, if they went along."""
    if _PROBES not in moved:
        return None
    points = np.asarray(moved[_PROBES], float).reshape(-1, 3, 2)
    inside = ((points > 0) & (points < np.array(canvas[::-1]) - 1)).all(axis=(1, 2))  # others may be clamped
    points = points[inside] if inside.any() else points
    matrix = np.median(points[:, 1:] - points[:, :1], axis=0).T / (_LEG * np.array(size[::-1]))
    return np.where(abs(matrix) < 0.001 * abs(matrix).max(), 0, matrix)


def track_padding(given: Primitives, size: Size, device: torch.device | None = None) -> Primitives:
    """Add the mask of ones, if a field needs it: an array for a sample, or a tensor on a batch's device."""
    if _PROBES not in given and not any(primitive == "mask" for primitive, _ in given.values()):
        return given
    ones = np.ones(size, np.uint8) if device is None else torch.ones(size, dtype=torch.uint8, device=device)
    return {**given, _INSIDE: ("mask", ones)}


def padding_of(moved: Mapping[str, Any]) -> NDArray[np.bool_] | None:
    """Tell which pixels a transform has padded, if it may have."""
    return (torch.as_tensor(moved[_INSIDE] != 1)).numpy(force=True) if _INSIDE in moved else None


def fill_padding(mask: Any, moved: Mapping[str, Any], fill: float) -> Any:
    """Return a mask with ``fill`` wherever the transform has padded it. An array is changed in place."""
    if _INSIDE not in moved:
        return mask
    if isinstance(mask, np.ndarray):
        mask[np.asarray(moved[_INSIDE]) == 0] = fill
        return mask
    wide_enough = torch.promote_types(mask.dtype, torch.uint8 if 0 <= fill < 256 else torch.int32)
    return mask.to(wide_enough).masked_fill(moved[_INSIDE] == 0, fill)
