"""Fields on their way through albumentations or torchvision, as the points, boxes and pixels that those can move.

Boxes come back with the ``rows`` that they came from. Both libraries pad a mask with class 0, so a mask of ones goes
along, whose zeros afterwards show where each field's own ``fill`` belongs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.fields.field import Primitive
from lightning_data_kit.vision.resampling import Size, size_of, type_to_hold
from lightning_data_kit.vision.samples import Sample, as_image

Primitives = dict[str, tuple[Primitive, Any]]
"""By name, what each value is to be taken for, and the value."""

_INSIDE = "inside"


def to_primitives(sample: Sample, schema: Schema, may_fill: bool) -> Primitives:
    """Return a valid sample's fields for a transform."""
    fields = schema.fields_in(sample).items()
    given = {name: (field.primitive(sample[name]), field.to_primitive(sample[name])) for name, field in fields}
    return track_padding(given, size_of(sample["image"])) if may_fill else given


def from_primitives(sample: Sample, schema: Schema, given: Primitives, moved: Sample) -> Sample:
    """Return a sample with the ``image`` and the fields that a transform made of `to_primitives`."""
    sample = {**sample, "image": as_image(moved["image"])}
    size, fields = size_of(sample["image"]), schema.fields_in(sample)
    for name, field in fields.items():
        (primitive, before), after = given[name], moved[name]
        if primitive == "image":
            after = as_image(after)
        elif primitive == "mask":
            after = fill_padding(np.array(np.asarray(after), type_to_hold(before.dtype, field.fill)), moved, field.fill)
        if primitive != "boxes":
            sample[name] = field.from_primitive(sample[name], np.asarray(after), size)
    if "boxes" in fields:
        sample = {**schema.select(sample, np.asarray(moved["rows"], np.intp)), "boxes": np.asarray(moved["boxes"])}
    return sample


def track_padding(given: Primitives, size: Size, device: torch.device | None = None) -> Primitives:
    """Add the mask of ones, if there is a mask: an array for a sample, or a tensor on a batch's device."""
    if not any(primitive == "mask" for primitive, _ in given.values()):
        return given
    ones = np.ones(size, np.uint8) if device is None else torch.ones(size, dtype=torch.uint8, device=device)
    return {**given, _INSIDE: ("mask", ones)}


def fill_padding(mask: Any, moved: Mapping[str, Any], fill: float) -> Any:
    """Return a mask with ``fill`` wherever the transform has padded it. An array is changed in place."""
    if _INSIDE not in moved:
        return mask
    if isinstance(mask, np.ndarray):
        mask[np.asarray(moved[_INSIDE]) == 0] = fill
        return mask
    wide_enough = torch.promote_types(mask.dtype, torch.uint8 if 0 <= fill < 256 else torch.int32)
    return mask.to(wide_enough).masked_fill(moved[_INSIDE] == 0, fill)
