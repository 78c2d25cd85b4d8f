"""The ``fields`` argument: what a sample's further arrays are."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.dense import Dense
from lightning_data_kit.vision.fields.field import VALID, Field
from lightning_data_kit.vision.fields.further_boxes import FurtherBoxes
from lightning_data_kit.vision.fields.instance_masks import InstanceMasks
from lightning_data_kit.vision.fields.keypoints import Keypoints
from lightning_data_kit.vision.fields.rotated_boxes import RotatedBoxes
from lightning_data_kit.vision.fields.schema import DEFAULT_IGNORE_INDEX, STANDARD_SCHEMA
from lightning_data_kit.vision.fields.second_image import SecondImage
from lightning_data_kit.vision.samples import BOOKKEEPING

FieldsArgument = dict[str, str | Field] | None

_KINDS: dict[str, Callable[[], Field]] = {
    "dense": Dense,
    "image": SecondImage,
    "boxes": FurtherBoxes,
    "keypoints": Keypoints,
    "masks": InstanceMasks,
    "rotated_boxes": RotatedBoxes,
}


def declared_fields(fields: Any, ignore_index: int = DEFAULT_IGNORE_INDEX) -> dict[str, Field]:
    """Check a ``fields`` argument, and return its fields by name."""
    if not isinstance(fields, Mapping | None):
        raise DataError(f"fields={fields!r} must be a dict of kinds by name, such as {{'depth': 'dense'}}.")
    declared = {str(name): _field(str(name), kind, ignore_index) for name, kind in (fields or {}).items()}
    taken = {"image", *BOOKKEEPING, *(name + VALID for name, field in declared.items() if field.has_valid_mask)}
    if clashes := sorted(taken & declared.keys()):
        raise DataError(f"fields cannot declare {clashes[0]!r}, as the batch has its own. Rename that field.")
    return declared


def _field(name: str, kind: Any, ignore_index: int) -> Field:
    if isinstance(kind, Field):
        return kind
    if isinstance(kind, Mapping) and kind.get("class_path") == "lightning_data_kit.Dense":  # from a checkpoint
        return Dense(**kind.get("init_args", {}))
    if kind == "mask":
        return ClassMask(ignore_index)
    if not isinstance(kind, str) or kind not in _KINDS:
        kinds = ", ".join(map(repr, sorted([*_KINDS, "mask"])))
        raise DataError(f"fields has {name!r}: {kind!r}, which must be one of {kinds}, or an instance of a Field.")
    return STANDARD_SCHEMA.fields[name] if name == kind and name in STANDARD_SCHEMA.fields else _KINDS[kind]()
