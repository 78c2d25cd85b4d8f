"""Run torchvision's transforms, v2 and older, with every field kept in step."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit.vision.resampling import size_of
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import STANDARD_FIELDS, image_size, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.library_step import LibraryStep
from lightning_data_kit.vision.transforms.traits import may_move, members

FOR_BATCHES = (
    "Pass the transform as train_transforms, which moves each sample's fields, or move them in a function of the batch."
)
_WRAP = (
    "torchvision.transforms.v2 moves only tv_tensors beside the image. Wrap the image and every spatial field in "
    "tv_tensors.Image, Mask, BoundingBoxes or KeyPoints."
)
_IMAGES = (tv_tensors.Image, tv_tensors.Video, PIL.Image.Image)


class TorchvisionV2(LibraryStep):
    """A list of torchvision v2 transforms. They draw from torch's global generator, which the engine seeds."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._on_sample = filling_images_only(transform)
        self._in_turn = [(step, _follows_types(step) and may_move(step)) for step in _in_turn(transform)]

    def declared(self, sample: Mapping[str, Any]) -> list[str]:
        return [name for name, value in sample.items() if name not in STANDARD_FIELDS and tv_tensors_in(value)]

    def check(self, sample: Sample) -> None:
        if self.moves:
            found = spatial_fields(sample, size_of(sample["image"]), STANDARD_FIELDS)
            wrapped = {id(value) for name in self.declared(sample) for value in tv_tensors_in(sample[name])}
            refuse_left_behind([field for field in found if id(field[1]) not in wrapped], self)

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

    def _run(self, given: dict[str, NDArray], declared: Sample, rng: np.random.Generator) -> tuple[Sample, Sample]:
        size = size_of(given["image"])
        target: dict[str, Any] = {}
        if "boxes" in given:
            target["boxes"] = tv_tensors.BoundingBoxes(given["boxes"], format="XYXY", canvas_size=size)
            target["labels"] = torch.arange(len(given["boxes"]))  # the field that SanitizeBoundingBoxes filters
        for name, mask in given.items():
            if name in ("mask", "inside"):
                target[name] = tv_tensors.Mask(mask if mask.dtype == np.uint8 else mask.astype(np.int32))
        if "keypoints" in given:
            target["keypoints"] = tv_tensors.KeyPoints(given["keypoints"].copy(), canvas_size=size)
        if declared:
            target["declared"] = tv_tensors_in(declared)
        image, target = self._on_sample(tv_tensors.Image(torch.from_numpy(given["image"]).permute(2, 0, 1)), target)
        if declared:
            moved = iter(target.pop("declared"))
            declared = tree_map_only(tv_tensors.TVTensor, lambda _: next(moved), declared)
        return {**with_corners(target, self.transform), "image": image, "rows": target.get("labels")}, declared


class TorchvisionV1(LibraryStep):
    """A transform of ``torchvision.transforms``, which knows of nothing but the image."""

    def check(self, sample: Sample) -> None:
        if self.moves:
            standard = [(name, None) for name in ("boxes", "mask", "keypoints") if sample.get(name) is not None]
            refuse_left_behind(standard, self, "Use torchvision.transforms.v2.")
        super().check(sample)

    def _run(self, given: dict[str, NDArray], declared: Sample, rng: np.random.Generator) -> tuple[Sample, Sample]:
        image: Any = given["image"]
        if image.dtype != np.uint8:
            image = torch.from_numpy(image).permute(2, 0, 1)
        else:
            image = PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        return {**given, "image": self.transform(image), "rows": np.arange(len(given.get("boxes", ())))}, declared


def tv_tensors_in(value: Any) -> list[Any]:
    """Return the ``tv_tensors`` that a value is or holds, however deeply."""
    if isinstance(value, tv_tensors.TVTensor):
        return [value]
    if isinstance(value, dict):
        return [found for item in value.values() for found in tv_tensors_in(item)]
    is_nested = isinstance(value, tuple) or (isinstance(value, list) and value and not np.isscalar(value[0]))
    return [found for item in value for found in tv_tensors_in(item)] if is_nested else []


def passed_over(sample: Any, batched: bool = False) -> list[tuple[str, Any]]:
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
    """Return a v2 transform, or a copy that keeps its plain ``fill`` out of masks, where a colour would be a class."""
    if any(map(_fills_with_a_colour, members(transform))):
        transform = copy.deepcopy(transform)
        for member in filter(_fills_with_a_colour, members(transform)):
            member._fill = {**member._fill, tv_tensors.Mask: 0}
    return transform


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


def _fills_with_a_colour(transform: Any) -> bool:
    fill = getattr(transform, "fill", None)
    return isinstance(getattr(transform, "_fill", None), dict) and not isinstance(fill, dict) and bool(np.any(fill))


def _in_turn(transform: Any) -> Iterator[Any]:
    if type(transform) is v2.Compose:
        for step in transform.transforms:
            yield from _in_turn(step)
    else:
        yield transform


def _follows_types(step: Any) -> bool:
    """Tell a transform that picks its inputs as torchvision does from the user's own code, which gets them all."""
    is_own = isinstance(step, v2.Transform) and not isinstance(step, v2.Lambda)
    return is_own and type(step).forward.__module__.startswith("torchvision.")
