"""Give each image transform the part of a sample that it was written for."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torchvision import tv_tensors

from lightning_data_kit.engine.loading.transforms import Call, Transform
from lightning_data_kit.generic.fields import WithFields, image_field
from lightning_data_kit.generic.functions import OnSample, replaced
from lightning_data_kit.generic.single_image import IMAGE_TYPES, call_v2
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Field
from lightning_data_kit.vision.samples import is_image_sample
from lightning_data_kit.vision.spatial import HOW_TO_MOVE, image_size, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.fusion.fused import FusedTransforms
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV1, TorchvisionV2, tv_tensors_in

_FOR_TUPLES = f"{HOW_TO_MOVE} Declare an item of a tuple by its position, as in fields={{1: 'dense'}}."


class OnImage(Transform):
    """An image transform on an ``(image, label)`` tuple or a row. Spatial fields move with the image or are refused."""

    def __init__(self, transform: Transform) -> None:
        self._transform, self.may_write = transform, transform.may_write
        self.takes_rng = not isinstance(transform, TorchvisionV1 | TorchvisionV2)
        self._v2 = transform.transform if type(transform) is TorchvisionV2 else None

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if type(sample) is tuple and len(sample) == 2 and type(sample[1]) is int:  # the usual case, made quick
            return self._on_image(sample[0], rng), sample[1]
        if not isinstance(sample, Mapping | tuple | list):
            return self._on_image(sample, rng)
        transform = self._transform
        unfused = transform.unfused if isinstance(transform, FusedTransforms) else transform
        if isinstance(unfused, TorchvisionV2) and self._is_wrapped(sample):
            return unfused.on_whole(sample)
        return self._on_row(sample, rng) if isinstance(sample, Mapping) else self._on_tuple(sample, rng)

    def _on_image(self, image: Any, rng: np.random.Generator) -> Any:
        if self._v2 is not None and isinstance(image, IMAGE_TYPES):
            return call_v2(self._v2, image)
        return self._transform.apply(image, rng)

    def _on_row(self, row: Mapping[str, Any], rng: np.random.Generator) -> Any:
        if is_image_sample(row) and self._has_targets(row):
            return self._transform.apply(row, rng)
        name = image_field(row)
        self._check(row, row[name], {name}, HOW_TO_MOVE)
        return {**row, name: self._on_image(row[name], rng)}

    def _on_tuple(self, sample: Any, rng: np.random.Generator) -> Any:
        image, target = sample[0], sample[1] if len(sample) > 1 else ()
        keys = getattr(sample, "_fields", (0, 1))
        if isinstance(target, Mapping) and "image" not in target and self._has_targets({**target, "image": image}):
            self._check(sample, image, keys[:2], _FOR_TUPLES)
            target = self._transform.apply({**target, "image": image}, rng)
            return replaced(sample, target.pop("image"), target)
        if _is_mask_of(target, image):
            self._check(sample, image, keys[:2], _FOR_TUPLES)
            moved = self._transform.apply({"image": image, "mask": np.asarray(target).squeeze().copy()}, rng)
            return replaced(sample, moved["image"], moved["mask"].reshape(*np.shape(target)[:-2], *moved["mask"].shape))
        self._check(sample, image, keys[:1], _FOR_TUPLES)
        return replaced(sample, self._on_image(image, rng))

    def _has_targets(self, sample: Mapping[str, Any]) -> bool:
        transform = self._transform
        return bool(
            STANDARD_SCHEMA.fields.keys() & sample.keys()
            or (isinstance(transform, LibraryTransform) and transform.declared(sample))
        )

    def _check(self, sample: Any, image: Any, moved: Collection[Any], advice: str) -> None:
        if self._transform.moves:
            size = image_size(image["image"] if is_image_sample(image) else image)
            refuse_left_behind(spatial_fields(sample, size, moved), self._transform, advice)

    def _is_wrapped(self, sample: Any) -> bool:
        """Tell whether ``tv_tensors`` say what a sample's fields are, and not their names or their order."""
        if not (wrapped := tv_tensors_in(sample)):
            return False
        if not isinstance(sample, list) and not all(isinstance(value, tv_tensors.Image) for value in wrapped):
            return True
        if isinstance(sample, Mapping):
            return "image" not in sample and len(wrapped) > 1
        target = sample[1] if len(sample) > 1 else ()
        is_plain = _is_mask_of(target, sample[0]) or (isinstance(target, Mapping) and STANDARD_SCHEMA.fields_in(target))
        return bool(tv_tensors_in(sample[1:])) and not is_plain


def routed(transform: Transform, fields: Mapping[str, Field], for_batches: bool) -> Transform:
    """Wrap one transform of a transforms argument."""
    plain = transform
    if not for_batches:
        plain = OnSample(transform.function) if isinstance(transform, Call) else OnImage(transform)
    if fields and isinstance(transform, Augment | LibraryTransform):
        return WithFields(transform, plain, fields)
    return plain


def _is_mask_of(target: Any, image: Any) -> bool:
    size = image_size(target)
    return size is not None and size == image_size(image) and np.shape(target) in (size, (1, *size))
