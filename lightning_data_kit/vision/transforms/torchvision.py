"""Run torchvision's transforms, v2 and older, with every field kept in step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema
from lightning_data_kit.vision.resampling import Image, Size, size_of
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import image_size, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.primitives import Primitives
from lightning_data_kit.vision.transforms.traits import may_move, members

FOR_BATCHES = (
    "Declare them, as in fields={'depth': 'dense'}, or pass the transform as train_transforms, or move them in a "
    "function of the batch."
)
_WRAP = (
    "torchvision.transforms.v2 moves only tv_tensors beside the image. Wrap the image and every spatial field in "
    "tv_tensors.Image, Mask, BoundingBoxes or KeyPoints, or declare the fields, as in fields={'depth': 'dense'}."
)
_IMAGES = (tv_tensors.Image, tv_tensors.Video, PIL.Image.Image)


class TorchvisionV2(LibraryTransform):
    """A list of torchvision v2 transforms. They draw from torch's global generator, which the engine seeds."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._on_sample = filling_images_only(transform)
        self._in_turn = [(step, _follows_types(step) and may_move(step)) for step in in_turn(transform)]

    def declared(self, sample: Mapping[str, Any], schema: Schema = STANDARD_SCHEMA) -> list[str]:
        others = (name for name in sample if name != "image" and name not in schema.fields)
        return [name for name in others if tv_tensors_in(sample[name])]

    def check(self, sample: Sample, schema: Schema) -> None:
        if self.moves:
            found = schema.undeclared(sample, size_of(sample["image"]))
            wrapped = {id(value) for name in self.declared(sample, schema) for value in tv_tensors_in(sample[name])}
            refuse_left_behind([field for field in found if id(field[1]) not in wrapped], self)

    def parts(self) -> list[Any]:
        return list(in_turn(self.transform))

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        return self.on_whole(sample) if isinstance(sample, tuple | list | Mapping) else self.transform(sample)

    def apply_to_batch(self, batch: Any) -> Any:
        return self.on_whole(batch, batched=True)

    def on_whole(self, sample: Any, batched: bool = False) -> Any:
        """Hand torchvision a sample or a batch as it is."""
        for step, moves in self._in_turn:
            if moves:  # checked step by step, as an earlier one may wrap or unwrap fields
                refuse_left_behind(passed_over(sample, batched), type(step).__name__, FOR_BATCHES if batched else _WRAP)
            sample = step(sample)
        return sample

    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        target = wrap(given, size_of(image))
        if declared:
            target["declared"] = tv_tensors_in(declared)
        moved, target = self._on_sample(tv_tensors.Image(_channels_first(image)), target)
        if declared:
            wrapped = iter(target.pop("declared"))
            declared = tree_map_only(tv_tensors.TVTensor, lambda _: next(wrapped), declared)
        for name, (primitive, value) in given.items():
            if primitive == "mask" and value.ndim == 3:
                target[name] = target[name].permute(1, 2, 0)
        return {**with_corners(target, self.transform), "image": moved, "rows": target.get("labels")}, declared


class TorchvisionV1(LibraryTransform):
    """A transform of ``torchvision.transforms``, which knows of nothing but the image."""

    def check(self, sample: Sample, schema: Schema) -> None:
        if self.moves:
            refuse_left_behind(schema.fields_in(sample).items(), self, "Use torchvision.transforms.v2.")
        super().check(sample, schema)

    def images_apart(self, sample: Sample, schema: Schema) -> list[str]:
        return schema.images_in(sample)

    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        if image.dtype != np.uint8:
            moved = self.transform(_channels_first(image))
        else:
            moved = self.transform(PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))
        values = {name: value for name, (_, value) in given.items()}
        return {**values, "image": moved, "rows": np.arange(len(values.get("boxes", ())))}, declared


def wrap(given: Primitives, size: Size) -> dict[str, Any]:
    """Return the primitives of a sample or a batch as ``tv_tensors``."""
    target: dict[str, Any] = {}
    for name, (primitive, value) in given.items():
        if primitive == "boxes":
            target[name] = tv_tensors.BoundingBoxes(value, format="XYXY", canvas_size=size)
            target["labels"] = torch.arange(len(value))  # the field that SanitizeBoundingBoxes filters
        elif primitive == "points":
            target[name] = tv_tensors.KeyPoints(value.copy(), canvas_size=size)
        elif primitive == "masks":
            target[name] = tv_tensors.Mask(torch.from_numpy(value))
        else:
            kind = tv_tensors.Mask if primitive == "mask" else tv_tensors.Image
            target[name] = list(map(kind, value)) if isinstance(value, list) else kind(_channels_first(value))
    return target


def tv_tensors_in(value: Any) -> list[Any]:
    """Return the ``tv_tensors`` that a value is or holds, however deeply."""
    if isinstance(value, tv_tensors.TVTensor):
        return [value]
    if isinstance(value, dict):
        return [found for item in value.values() for found in tv_tensors_in(item)]
    is_nested = isinstance(value, tuple) or (isinstance(value, list) and value and not np.isscalar(value[0]))
    return [found for item in value for found in tv_tensors_in(item)] if is_nested else []


def passed_over(sample: Any, batched: bool) -> list[tuple[str, Any]]:
    """Return the spatial fields of a sample or a batch that a v2 transform would leave as they are."""
    leaves = tree_leaves(sample)
    moved = [leaf for leaf in leaves if isinstance(leaf, tv_tensors.TVTensor | PIL.Image.Image)]
    image = next((leaf for leaf in moved if isinstance(leaf, _IMAGES)), None)
    if image is None:  # torchvision then takes the first plain tensor for the image
        image = next((leaf for leaf in leaves if v2.functional.is_pure_tensor(leaf)), None)
    size = image_size(image) or next(filter(None, map(image_size, leaves)), None)
    batch_size = len(image) if batched and isinstance(image, torch.Tensor) and image.ndim > 2 else 0
    known = set(map(id, [image, *moved]))
    return [field for field in spatial_fields(sample, size, (), batch_size) if id(field[1]) not in known]


def filling_images_only(transform: Any) -> Any:
    """Return a v2 transform, or a shallow copy that keeps its plain ``fill``, a color, out of masks."""

    def changed(member: Any) -> dict[str, Any]:  # torchvision has no public way to change a fill
        return {"_fill": {**vars(member)["_fill"], tv_tensors.Mask: 0}}

    return _with_changed_members(transform, _fills_with_a_color, changed)


def sparing_masks(transform: Any) -> Any:
    """Return a v2 transform, or a shallow copy whose ``SanitizeBoundingBoxes`` takes no mask's rows for objects."""

    def changed(member: Any) -> dict[str, Any]:
        return {"transform": lambda it, params: it if isinstance(it, tv_tensors.Mask) else member.transform(it, params)}

    return _with_changed_members(transform, lambda member: isinstance(member, v2.SanitizeBoundingBoxes), changed)


def _with_changed_members(transform: Any, is_wanted: Callable[[Any], bool], changed: Callable[[Any], dict]) -> Any:
    """Return a transform in which some members are copies with other attributes."""
    if not any(map(is_wanted, members(transform))):
        return transform
    if isinstance(transform, torch.nn.Sequential):
        return torch.nn.Sequential(*(_with_changed_members(member, is_wanted, changed) for member in transform))
    attributes = vars(copied := copy.copy(transform))
    if is_wanted(transform):
        attributes.update(changed(transform))
    if hasattr(transform, "transforms"):
        attributes["transforms"] = [_with_changed_members(it, is_wanted, changed) for it in transform.transforms]
    return copied


def with_corners(targets: Any, transform: Any) -> Any:
    """Return what a torchvision v2 transform made of some targets, with any boxes as xyxy again."""
    if not isinstance(targets, Mapping) or (boxes := targets.get("boxes")) is None:
        return targets
    converted = [step.format for step in members(transform) if isinstance(step, v2.ConvertBoundingBoxFormat)]
    layout = getattr(boxes, "format", converted[-1] if converted else "XYXY")  # ToPureTensor strips it
    return {
        **targets,
        "boxes": v2.functional.convert_bounding_box_format(boxes.as_subclass(torch.Tensor), layout, "XYXY"),
    }


def _channels_first(pixels: Any) -> Any:
    if isinstance(pixels, torch.Tensor):
        return pixels
    if pixels.dtype != np.uint8 and pixels.dtype.kind != "f":
        pixels = pixels.astype(np.int32)
    return torch.from_numpy(pixels).permute(2, 0, 1) if pixels.ndim == 3 else torch.from_numpy(pixels)


def _fills_with_a_color(transform: Any) -> bool:
    fill = getattr(transform, "fill", None)
    return isinstance(getattr(transform, "_fill", None), dict) and not isinstance(fill, dict) and bool(np.any(fill))


def in_turn(transform: Any) -> Iterator[Any]:
    """Yield the transforms that a v2 ``Compose`` runs, or any other as it is."""
    if type(transform) is v2.Compose:
        for step in transform.transforms:
            yield from in_turn(step)
    else:
        yield transform


def _follows_types(step: Any) -> bool:
    """Tell a transform that picks its inputs as torchvision does from the user's own code, which gets them all."""
    is_own = isinstance(step, v2.Transform) and not isinstance(step, v2.Lambda)
    return is_own and type(step).forward.__module__.startswith("torchvision.")
