"""Run albumentations and torchvision transforms on image samples, seeded, with every field kept in step."""

import copy
import importlib
import itertools
import random
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit.engine.loading.transforms import ADAPTERS, Step
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import able_to_hold, size_of
from lightning_data_kit.vision.samples import Sample, as_image, hidden_outside, is_image_sample, select_boxes, tidied
from lightning_data_kit.vision.transforms.augment import CLASS_PATH, DEFAULT_IGNORE_INDEX, Augment

_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio", "check_each_transform")

# The two libraries' usual transforms that fill in no pixel of a mask.
_NEVER_FILL = frozenset(
    {
        *("Compose", "OneOf", "SomeOf", "RandomApply", "RandomChoice", "RandomOrder"),
        *("Resize", "RandomResizedCrop", "RandomResize", "RandomScale", "LongestMaxSize", "SmallestMaxSize"),
        *("HorizontalFlip", "VerticalFlip", "RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotate90"),
        *("ColorJitter", "RandomBrightnessContrast", "RandomPhotometricDistort", "HueSaturationValue", "GaussianBlur"),
        *("Normalize", "ToDtype", "ToImage", "ToPureTensor", "ToTensorV2"),
    }
)


class LibraryStep(Step):
    """Another library's transform.

    Each box goes through with its row number, by which the per-box fields are then gathered. If the transform may
    fill in parts of a mask, with its default of class 0, a mask of ones goes along, whose zeros afterwards show where.
    """

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._may_fill = not all(map(_never_fills, members(transform)))

    def __repr__(self) -> str:
        return repr(self.transform)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if is_image_sample(sample):
            return self.on_sample(tidied(sample), rng, DEFAULT_IGNORE_INDEX)
        return self.on_other(sample, rng)

    def on_sample(self, sample: Sample, rng: np.random.Generator, ignore_index: int) -> Sample:
        """Transform a tidy image sample. The image is left as the transform gave it."""
        given = {name: sample[name] for name in ("image", "boxes", "mask", "keypoints") if sample.get(name) is not None}
        if "mask" in given and self._may_fill:
            given["inside"] = np.ones(size_of(given["mask"]), np.uint8)
        if "keypoints" in given:
            given["keypoints"] = given["keypoints"].reshape(-1, given["keypoints"].shape[-1])[:, :2]
        result = self._run(given, rng)
        sample = {**sample, "image": result["image"]}
        if "mask" in given:
            sample["mask"] = able_to_hold(np.array(np.asarray(result["mask"]), given["mask"].dtype), ignore_index)
        if "inside" in given:
            sample["mask"][np.asarray(result["inside"]) == 0] = ignore_index
        if "keypoints" in given:
            points = sample["keypoints"].copy()
            points[..., :2] = np.asarray(result["keypoints"]).reshape(*points.shape[:-1], 2)
            sample["keypoints"] = hidden_outside(points, size_of(as_image(result["image"])))
        if "boxes" in given:
            sample = {**select_boxes(sample, np.asarray(result["rows"], np.intp)), "boxes": np.asarray(result["boxes"])}
        return sample

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        """Transform something that is not an image sample, such as a lone image."""
        return self.transform(sample)

    @abstractmethod
    def _run(self, given: dict[str, NDArray], rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the same fields transformed, with the ``rows`` that the boxes came from."""


class Albumentations(LibraryStep):
    """A Compose of albumentations, or of its successor under the same name, or a list of their transforms."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._composed: dict[frozenset[str], Any] = {}

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        return self._run({"image": as_image(sample)}, rng)["image"]

    def _run(self, given: dict[str, NDArray], rng: np.random.Generator) -> Mapping[str, Any]:
        if (fields := frozenset(given)) not in self._composed:
            self._composed[fields] = self._compose(fields)
        compose = self._composed[fields]
        # Its own `set_random_seed` gives every transform the same stream, which ties their decisions together.
        compose.set_random_state(rng, random.Random(int(rng.integers(1 << 62))))
        inputs = {name: value for name, value in given.items() if name in ("image", "mask", "inside")}
        for ours, theirs in (("boxes", "bboxes"), ("keypoints", "keypoints")):
            if ours in given:
                inputs[theirs] = np.column_stack([given[ours], np.arange(len(given[ours]), dtype=np.float32)])
        result: dict[str, Any] = compose(**inputs)
        if "boxes" in given:
            boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            result.update(boxes=boxes[:, :4], rows=boxes[:, 4])
        if "keypoints" in given:
            result["keypoints"] = _in_their_places(result["keypoints"], len(given["keypoints"]), result["image"])
        return result

    def _compose(self, fields: frozenset[str]) -> Any:
        library = importlib.import_module("albumentations")
        own = copy.deepcopy(self.transform)
        options: dict[str, Any] = {"additional_targets": {"inside": "mask"}} if "inside" in fields else {}
        if "boxes" in fields:
            theirs = getattr(getattr(own, "processors", {}).get("bboxes"), "params", None)
            filters = {name: getattr(theirs, name) for name in _BOX_FILTERS if hasattr(theirs, name)}
            options["bbox_params"] = library.BboxParams("pascal_voc", filter_invalid_bboxes=True, **filters)
        if "keypoints" in fields:
            options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
        with warnings.catch_warnings(action="ignore"):  # that a list of colour transforms has no use for boxes
            return library.Compose(getattr(own, "transforms", own), p=getattr(own, "p", 1.0), **options)


class TorchvisionV2(LibraryStep):
    """A list of torchvision v2 transforms. They draw from torch's global generator, which the engine seeds."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self._on_sample = filling_images_only(transform)

    def _run(self, given: dict[str, NDArray], rng: np.random.Generator) -> Mapping[str, Any]:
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
        image, target = self._on_sample(tv_tensors.Image(torch.from_numpy(given["image"]).permute(2, 0, 1)), target)
        return {**with_corners(target, self.transform), "image": image, "rows": target.get("labels")}


class TorchvisionV1(LibraryStep):
    """A transform of ``torchvision.transforms``, which knows of nothing but the image."""

    def _run(self, given: dict[str, NDArray], rng: np.random.Generator) -> Mapping[str, Any]:
        if others := sorted(given.keys() - {"image", "inside"}):
            raise DataError(f"{self!r} would move the image without its {others[0]}. Use torchvision.transforms.v2.")
        image = given["image"]
        if image.dtype != np.uint8:
            return {"image": self.transform(torch.from_numpy(image).permute(2, 0, 1))}
        return {"image": self.transform(PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))}


def members(transform: Any) -> Iterator[Any]:
    """Yield a transform and all that it holds, however deeply."""
    yield transform
    inner = transform if isinstance(transform, list | tuple | torch.nn.ModuleList | torch.nn.Sequential) else ()
    for member in getattr(transform, "transforms", inner) or ():
        yield from members(member)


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


def _never_fills(transform: Any) -> bool:
    kind = type(transform)
    own = kind.__module__.startswith(("albumentations.", "torchvision."))  # a subclass may do anything
    return kind in (list, torch.nn.ModuleList) or (own and kind.__name__ in _NEVER_FILL)


def _unpacked(transforms: Iterable[Any]) -> Iterator[Any]:
    """Take each ``nn.Sequential`` apart. It would hand its members a sample that they do not recognise."""
    for transform in transforms:
        yield from _unpacked(transform) if type(transform) is torch.nn.Sequential else [transform]


def _in_their_places(points: Any, count: int, image: Any) -> NDArray:
    """Order keypoints by their numbers. Of a reflected point the most central copy counts; a dropped one is outside."""
    points = np.asarray(points, np.float32).reshape(-1, 3)
    height, width = size_of(as_image(image))
    points = points[np.argsort(-np.abs(points[:, :2] / (width, height) - 0.5).max(axis=1))]
    placed = np.full((count, 2), -1, np.float32)
    placed[points[:, 2].astype(np.intp)] = points[:, :2]
    return placed


def _library(transform: Any) -> type[LibraryStep] | None:
    modules = [base.__module__ for base in type(transform).__mro__]
    if any(module.startswith("albumentations.") for module in modules):
        return Albumentations
    if isinstance(transform, v2.Transform):
        return TorchvisionV2
    return TorchvisionV1 if any(module.startswith("torchvision.transforms.") for module in modules) else None


def _kind(transform: Any) -> tuple[type[LibraryStep] | None, bool]:
    return _library(transform), hasattr(transform, "is_check_shapes")


def _is_saved_augment(transform: Any) -> bool:
    return isinstance(transform, Mapping) and transform.get("class_path") == CLASS_PATH


def _adapt(transforms: list[Any]) -> list[Any]:
    """Wrap each run of one library's transforms in one step."""
    steps: list[Any] = []
    for (library, is_compose), group in itertools.groupby(_unpacked(transforms), _kind):
        run = list(group)
        if library is None:
            steps += [Augment(**item.get("init_args", {})) if _is_saved_augment(item) else item for item in run]
        elif library is Albumentations:
            steps += map(library, run) if is_compose else [library(run)]  # a Compose has box filters of its own
        else:
            steps.append(library(run[0] if len(run) == 1 else v2.Compose(run)))
    return steps


ADAPTERS.append(_adapt)
