"""Which of a sample's names is which field, and what is done to all of a sample's fields at once."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.boxes import Boxes, shorter_sides
from lightning_data_kit.vision.fields.class_mask import ClassMask, ValidMask
from lightning_data_kit.vision.fields.field import VALID, Field, Warp
from lightning_data_kit.vision.fields.keypoints import Keypoints
from lightning_data_kit.vision.fields.values import (
    OBJECT_LABELS,
    ObjectRows,
    concatenate,
    has_object_rows,
    per_image,
    take_rows,
)
from lightning_data_kit.vision.resampling import Size, size_of
from lightning_data_kit.vision.samples import Sample, as_image, is_image_sample
from lightning_data_kit.vision.spatial import image_size, spatial_fields

DEFAULT_IGNORE_INDEX = 255


@dataclass(frozen=True)
class Schema:
    """The fields that move with a sample's ``image``, by name. Any other name holds a plain value.

    A sample's objects are the rows of its ``boxes``.
    """

    fields: Mapping[str, Field]

    def with_fields(self, fields: Mapping[str, Field]) -> "Schema":
        """Return a schema with these further fields, which replace any of the same name."""
        return Schema({**self.fields, **fields})

    def fields_in(self, sample: Mapping[str, Any]) -> dict[str, Field]:
        """Return the fields that a sample has."""
        return {name: field for name, field in self.fields.items() if sample.get(name) is not None}

    def with_valid_masks(self) -> "Schema":
        """Return the schema of a batch, in which the masks of where fields have values move too."""
        return self.with_fields({name + VALID: ValidMask() for name, own in self.fields.items() if own.has_valid_mask})

    def images_in(self, sample: Mapping[str, Any]) -> list[str]:
        """Return the names of a sample's second images."""
        return [name for name, field in self.fields.items() if field.is_image and sample.get(name) is not None]

    def undeclared(self, sample: Mapping[str, Any], size: Size, batch_size: int = 0) -> list[tuple[str, Any]]:
        """Return the path and value of all that looks spatial but is not in the schema, and so would not move."""
        labels = () if sample.get("boxes") is None else OBJECT_LABELS
        return spatial_fields(sample, size, ("image", *self.fields, *labels), batch_size)

    def validate(self, sample: Any) -> Sample:
        """Check what a source or a transform gave, and return it with its image and fields as arrays."""
        if not is_image_sample(sample):
            found = f"keys {list(sample)}" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
            raise DataError(f"A sample must be a dict with an 'image', not {found}.")
        valid = {**sample, "image": as_image(sample["image"])}
        size, per_object = size_of(valid["image"]), []
        for name, field in self.fields_in(valid).items():
            valid[name] = validated(field, name, valid, size)
            per_object += [name] * field.per_object
        if valid.get("boxes") is None:
            if per_object:
                raise DataError(f"{per_object[0]!r} has a row for each object, so the sample needs 'boxes' too.")
            return valid
        for name in valid.keys() & OBJECT_LABELS:
            is_untyped = isinstance(valid[name], list | tuple) and not valid[name]
            valid[name] = np.array(np.asarray(valid[name]), np.int64 if is_untyped else None).reshape(-1)
            per_object.append(name)
        for name in per_object:
            if len(valid[name]) != (count := len(valid["boxes"])):
                raise DataError(f"There are {count} boxes but {len(valid[name])} {name}. Filter them together.")
        return self.drop_empty(valid)

    def warp(self, sample: Sample, warp: Warp) -> Sample:
        """Move a sample's fields, but not its image. Objects that leave the canvas are dropped."""
        fields = self.fields_in(sample)
        moved = {**sample, **{name: field.warp(sample[name], warp) for name, field in fields.items()}}
        if "boxes" not in fields:
            return moved
        if self._outlines:
            moved = self.tightened(moved, _are_loose(sample["boxes"], moved["boxes"], warp.matrix), warp.canvas)
        return self.drop_empty(moved)

    @functools.cached_property
    def needs_orientation(self) -> bool:
        """Whether any field must know if another library has mirrored or rotated the image."""
        kinds = (type(field) for field in self.fields.values())
        return bool(self._outlines) or any(kind.after_library is not Field.after_library for kind in kinds)

    def after_library(
        self, sample: Sample, earlier_boxes: NDArray, matrix: NDArray, padding: NDArray | None, canvas: Size
    ) -> Sample:
        """Finish what another library has moved by about this 2x2 matrix: swap sides, and tighten boxes."""
        mirrors, fields = bool(np.linalg.det(matrix) < 0), self.fields_in(sample).items()
        sample = {**sample, **{name: field.after_library(sample[name], mirrors, padding) for name, field in fields}}
        return self.tightened(sample, _are_loose(earlier_boxes, sample["boxes"], matrix), canvas)

    def tightened(self, sample: Sample, loose: NDArray[np.bool_], canvas: Size) -> Sample:
        """Return a sample with these objects' boxes shrunk to their outlines. One that is gone has no area."""
        if not len(rows := loose.nonzero()[0]):
            return sample
        boxes = sample["boxes"].copy()
        tight = boxes[rows]
        for name, field in self._outlines.items():
            if sample.get(name) is not None:
                bounds = field.bounds(field.select(sample[name], rows), canvas)
                assert bounds is not None
                np.maximum(tight[:, :2], bounds[:, :2], out=tight[:, :2])
                np.minimum(tight[:, 2:], bounds[:, 2:], out=tight[:, 2:])
        boxes[rows] = tight
        return {**sample, "boxes": boxes}

    @functools.cached_property
    def _outlines(self) -> dict[str, Field]:
        return {name: field for name, field in self.fields.items() if type(field).bounds is not Field.bounds}

    def as_arrays(self, sample: Sample) -> Sample:
        """Return a sample as the user's functions get it."""
        return {**sample, **{name: field.as_array(sample[name]) for name, field in self.fields_in(sample).items()}}

    def per_object(self, sample: Mapping[str, Any]) -> list[str]:
        """Return the names of the fields and plain values that have a row for each box."""
        if sample.get("boxes") is None:
            return []
        count, size = len(sample["boxes"]), image_size(sample.get("image"))
        names = [name for name, field in self.fields_in(sample).items() if field.is_per_object(sample[name], count)]
        plain = (name for name in sample if name != "image" and name not in self.fields)
        return names + [name for name in plain if has_object_rows(sample[name], count, size)]

    def select(self, sample: Sample, rows: NDArray[np.intp], on_device: Any = None) -> Sample:
        """Return a sample with only these objects. Its tensors are indexed by the rows ``on_device``, if given."""
        selected = dict(sample)
        if rows.tolist() == list(range(len(sample["boxes"]))):
            return selected
        for name in self.per_object(sample):
            select = self.fields[name].select if name in self.fields else take_rows
            is_on_device = on_device is not None and isinstance(sample[name], torch.Tensor)
            selected[name] = select(sample[name], on_device if is_on_device else rows)
        return selected

    def select_each(self, targets: list[Sample], rows: list[NDArray[np.intp]], device: torch.device) -> list[Sample]:
        """Return a batch's targets with only these objects of each, whose numbers reach the device in one transfer."""
        if all(len(own) == len(target["boxes"]) for own, target in zip(rows, targets, strict=True)):
            return targets
        return list(map(self.select, targets, rows, per_image(ObjectRows.of(rows), device)))

    def drop_empty(self, sample: Sample) -> Sample:
        """Return a sample without the objects whose boxes have no area."""
        boxes = sample["boxes"]
        empty = boxes[:, 2:] <= boxes[:, :2]
        return self.select(sample, np.flatnonzero(~empty.any(axis=1))) if np.count_nonzero(empty) else sample

    def join(self, parts: Sequence[Sample]) -> Sample:
        """Return the first of some samples on one canvas, with the objects and the masks of all."""
        joined = dict(parts[0])
        filled = [part for part in parts if part.get("boxes") is not None and len(part["boxes"])]
        per_object = [set(self.per_object(part)) for part in filled]
        if lacking := {name for own in per_object for name in own if any(name not in part for part in filled)}:
            raise DataError(f"Only some of the mixed samples have {min(lacking)!r}. Give it to all with boxes.")
        for name in set.intersection(*per_object) if filled else ():
            join = self.fields[name].join if name in self.fields else concatenate
            joined[name] = join([part[name] for part in filled])
        for name, field in self.per_image_fields(parts[0]).items():
            joined[name] = field.join([part[name] for part in parts])
        return joined

    def per_image_fields(self, sample: Sample) -> dict[str, Field]:
        """Return a sample's fields that describe the image as a whole, and not its objects."""
        fields = self.fields_in(sample)
        if "boxes" not in fields:
            return fields
        return {name: own for name, own in fields.items() if not own.is_per_object(sample[name], len(sample["boxes"]))}


def validated(field: Field, name: str, sample: Sample, size: Size) -> Any:
    """Return one of a sample's fields in its own form, or say what is wrong with it."""
    try:
        value = field.validate(sample[name], size)
    except DataError as error:
        raise DataError(f"{name!r} cannot be used: {str(error).rstrip('.')}.") from None
    if field.has_valid_mask and name + VALID in sample:
        raise DataError(f"The batch makes {name + VALID!r} itself. Put NaN in {name!r} where it has no value.")
    if field.is_image and (own := _depth(value)) != (first := _depth(sample["image"])):
        raise DataError(
            f"{name!r} has {own}, but the image has {first}. Convert the two alike, or declare {name!r} as 'dense'."
        )
    return value


def _depth(image: NDArray) -> str:
    return f"{image.shape[2]} channels of {image.dtype}"


def _are_loose(before: NDArray, after: NDArray, matrix: NDArray) -> NDArray[np.bool_]:
    """Tell which of the boxes that are left were rotated or cut, and so may be larger than their objects."""
    (a, b), (c, d) = matrix[:2, :2].tolist()
    if b or c:
        return shorter_sides(after) > 0
    sides = after[:, 2:] - after[:, :2]
    is_cut = (before[:, 2:] - before[:, :2]) * (abs(a), abs(d)) > sides + 0.5
    return np.asarray((is_cut[:, 0] | is_cut[:, 1]) & (sides[:, 0] > 0))


STANDARD_SCHEMA = Schema({"mask": ClassMask(DEFAULT_IGNORE_INDEX), "boxes": Boxes(), "keypoints": Keypoints()})
"""The fields that any image sample may have."""
