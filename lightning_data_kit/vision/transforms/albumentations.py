"""Run albumentations transforms on image samples, seeded, with every field kept in step."""

import copy
import importlib
import inspect
import os
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema
from lightning_data_kit.vision.fields.keypoints import hide_outside
from lightning_data_kit.vision.resampling import Image, size_of
from lightning_data_kit.vision.samples import Sample, as_image, is_unit_range
from lightning_data_kit.vision.spatial import image_size
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.primitives import LOST, Primitives
from lightning_data_kit.vision.transforms.traits import members

_KINDS = ("image", "images", "mask", "masks", "bboxes", "keypoints")
_KIND_OF = {"points": "keypoints", "boxes": "bboxes", "mask": "mask", "masks": "masks", "image": "image"}
_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio", "check_each_transform")


def turn_off_update_check() -> None:
    """Keep albumentations from asking PyPI for news when a worker, a config or a checkpoint imports it."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


class Albumentations(LibraryTransform):
    """A Compose of albumentations, or of its successor under the same name, or a list of their transforms.

    It also moves ``masks``, the ``additional_targets``, and ``bboxes`` in the format of the user's ``bbox_params``.
    """

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._composed: dict[frozenset[tuple[str, str]], Any] = {}
        self._params = {name: own.params for name, own in getattr(transform, "processors", {}).items()}
        self._divides_by_255 = _divides_by_255(transform)
        self._kinds = {
            name: kind
            for member in members(transform)
            for name, kind in getattr(member, "additional_targets", {}).items()
            if name != "image" and kind in _KINDS
        }

    def declared(self, sample: Mapping[str, Any], schema: Schema = STANDARD_SCHEMA) -> list[str]:
        names = [name for name in self._kinds if sample.get(name) is not None and name not in schema.fields]
        if "masks" not in (*names, *schema.fields) and _are_masks_of(sample.get("masks"), sample["image"]):
            names.append("masks")
        boxes = [name for name in names if self._kinds.get(name) == "bboxes"]
        if "bboxes" in self._params and sample.get("boxes") is None:
            boxes += ["bboxes"] * (sample.get("bboxes") is not None)
            labels = (self._params["bboxes"].label_fields or ()) if boxes else ()
            return list(dict.fromkeys([*names, *boxes, *(name for name in labels if name in sample)]))
        if boxes and self.moves:
            raise DataError(
                f"{self} cannot move {boxes[0]!r} as 'bboxes' beside the field 'boxes', or without bbox_params. Join "
                "them to 'boxes' (xyxy), with a per-box field that tells them apart."
            )
        return [name for name in names if name not in boxes]

    def parts(self) -> list[Any]:
        whole = self.transform
        if isinstance(whole, list):
            return [[member] for member in whole]
        parts = [copy.copy(whole) for _ in whole.transforms]  # each with the user's box filters
        for part, member in zip(parts, whole.transforms, strict=True):
            part.transforms = [member]
        return parts if whole.p == 1 else [whole]

    def check_image(self, image: Image) -> None:
        if self._divides_by_255 and image.dtype == np.float32 and is_unit_range(image) and image.any():
            raise DataError(
                "The image is float32 from 0 to 1, but albumentations' Normalize expects 0 to 255. Give it "
                "max_pixel_value=1.0, or use the DataModule's normalize= in its place."
            )

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        return self.move(as_image(sample), {}, {}, rng)[0]["image"]

    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        self.check_image(image)
        inputs = {name: self._as_input(name, value) for name, value in declared.items()}
        kinds = {name: self._kinds.get(name, name) for name in declared}
        keys = {name: _key(name, _KIND_OF[primitive]) for name, (primitive, _) in given.items()}
        for name, (primitive, value) in given.items():
            inputs[keys[name]] = _numbered(value) if primitive in ("points", "boxes") else value
            kinds[keys[name]] = _KIND_OF[primitive]
        if (signature := frozenset([*kinds.items(), *keys.items()])) not in self._composed:
            self._composed[signature] = self._compose(kinds, "boxes" in given)
        compose = self._composed[signature]
        # Its own `set_random_seed` gives every transform the same stream, which ties their decisions together.
        compose.set_random_state(rng, random.Random(int(rng.integers(1 << 62))))
        result: dict[str, Any] = compose(image=image, **inputs)
        moved = {"image": result["image"]}
        for name, (primitive, value) in given.items():
            moved[name] = after = result[keys[name]]
            if primitive == "boxes":
                boxes = np.asarray(after, np.float32).reshape(-1, 5)
                moved.update(boxes=boxes[:, :4], rows=boxes[:, 4])
            elif primitive == "points":
                moved[name] = _in_their_places(after, len(value), result["image"])
        return moved, {name: self._as_output(name, value, result, "boxes" in given) for name, value in declared.items()}

    def _as_input(self, name: str, value: Any) -> Any:
        kind = self._kinds.get(name, name)
        if kind == "keypoints":
            points = np.asarray(value, np.float32)
            return _numbered(points.reshape(-1, points.shape[-1] if points.size else 2)[:, self._xy])
        if kind == "image" and not isinstance(value, np.ndarray):
            return as_image(value)
        if kind in ("mask", "masks"):
            masks = np.asarray(value[0] if kind == "mask" and _is_one_plane(value) else value)
            dtype = np.uint8 if masks.dtype == bool else masks.dtype  # OpenCV has no bool
            return masks.astype(dtype) if len(masks) else None
        return np.asarray(value) if isinstance(value, torch.Tensor | PIL.Image.Image) else value

    def _as_output(self, name: str, before: Any, result: Sample, has_boxes: bool) -> Any:
        kind, after, size = self._kinds.get(name, name), result[name], image_size(result["image"])
        assert size
        if kind == "keypoints":
            points = np.array(np.asarray(before), np.float32)
            if points.size:
                placed = _in_their_places(after, points[..., 0].size, result["image"])
                points[..., self._xy] = placed.reshape(*points.shape[:-1], 2)
            return points if self._xy[0] or not points.size else hide_outside(points, size)
        if after is None:  # no masks, which albumentations cannot stack
            return np.zeros((0, *size), np.asarray(before).dtype) if hasattr(before, "shape") else before
        if kind == "image" and has_boxes and isinstance(after, torch.Tensor):
            return tv_tensors.Image(after)  # or its three channels would be taken for a field of three boxes
        if kind in ("mask", "masks") and np.asarray(before[0] if isinstance(before, list) else before).dtype == bool:
            after = after != 0
        if kind == "mask" and _is_one_plane(before):
            return after[None]
        return list(after) if kind == "masks" and isinstance(before, list) else after

    @property
    def _xy(self) -> list[int]:
        """The columns of x and y in the keypoints among the ``additional_targets``."""
        return [1, 0] if getattr(self._params.get("keypoints"), "format", None) == "yx" else [0, 1]

    def _compose(self, kinds: dict[str, str], has_boxes: bool) -> Any:
        library = importlib.import_module("albumentations")
        own = copy.deepcopy(self.transform)
        additional = {name: kind for name, kind in kinds.items() if name != kind and kind in _KINDS}
        options = {"additional_targets": additional, "is_check_shapes": getattr(own, "is_check_shapes", True)}
        theirs = self._params.get("bboxes")
        if has_boxes:
            filters = {name: getattr(theirs, name) for name in _BOX_FILTERS if hasattr(theirs, name)}
            options["bbox_params"] = library.BboxParams("pascal_voc", filter_invalid_bboxes=True, **filters)
        elif "bboxes" in kinds.values():
            options["bbox_params"] = theirs
        if "keypoints" in kinds.values():
            options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
        if "telemetry" in inspect.signature(library.Compose).parameters:  # AlbumentationsX reports each Compose
            options["telemetry"] = False
        with warnings.catch_warnings(action="ignore"):  # that a list of color transforms has no use for boxes
            return library.Compose(getattr(own, "transforms", own), p=getattr(own, "p", 1.0), **options)


def _divides_by_255(transform: Any) -> bool:
    """Tell whether a Normalize takes the image as it comes for one of 8 bits."""
    for member in members(transform):
        if type(member).__name__ in ("FromFloat", "Lambda"):
            return False
        if type(member).__name__ == "Normalize":
            return bool(member.normalization == "standard" and member.max_pixel_value == 255)
    return False


def _key(name: str, kind: str) -> str:
    """Return what a field is called in a Compose, where some names, such as ``masks``, have a meaning of their own."""
    return kind if kind in (name, "bboxes") else f"{name} as {kind}"


def _are_masks_of(masks: Any, image: Any) -> bool:
    if isinstance(masks, list):
        return all(image_size(mask) == image_size(image) for mask in masks)
    return getattr(masks, "shape", ())[1:3] == image_size(image)


def _is_one_plane(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 3 and len(value) == 1


def _numbered(rows: NDArray) -> NDArray:
    return np.column_stack([rows, np.arange(len(rows), dtype=np.float32)])


def _in_their_places(points: Any, count: int, image: Any) -> NDArray:
    """Order keypoints by their numbers. Of a reflected point the most central copy counts; a dropped one is outside."""
    points = np.asarray(points, np.float32).reshape(-1, 3)
    height, width = size_of(as_image(image))
    points = points[np.argsort(-np.abs(points[:, :2] / (width, height) - 0.5).max(axis=1))]
    placed = np.full((count, 2), LOST, np.float32)
    placed[points[:, 2].astype(np.intp)] = points[:, :2]
    return placed
