"""How albumentations runs a list. Its transforms draw from generators that are seeded as they are unfused."""

import copy
import random
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.fields.boxes import areas, hulls, move_corners
from lightning_data_kit.vision.resampling import Image, inverse
from lightning_data_kit.vision.transforms.albumentations import Albumentations
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.fusion.albumentations_rules import RULES
from lightning_data_kit.vision.transforms.fusion.rules import Library, Values, is_storable
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.traits import is_from_library

_ALLOWED = {
    "interpolation": (cv2.INTER_LINEAR, cv2.INTER_LINEAR_EXACT, cv2.INTER_AREA, cv2.INTER_CUBIC),
    "mask_interpolation": (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT),
    "area_for_downscale": (None, "image"),
}
_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_SLACK = 1e-4


class AlbumentationsLibrary(Library):
    """albumentations, given the user's ``Compose`` if the transforms are its members."""

    rules = RULES
    common = frozenset({"p", "fill", "fill_mask", *_ALLOWED})

    def __init__(self, compose: Any = None) -> None:
        self._compose = compose
        boxes = getattr(compose, "processors", {}).get("bboxes")
        self._filter = boxes.params if boxes and any(getattr(boxes.params, name) for name in _BOX_FILTERS) else None

    def compose_obstacle(self) -> str | None:
        """Return why the ``Compose`` cannot be taken apart, if it cannot."""
        if self._compose.p != 1:
            return f"p={self._compose.p}"
        if self._compose.additional_targets:
            return "it has additional_targets"
        return "check_each_transform=False" if self._filter and not self._filter.check_each_transform else None

    def paths(self, transform: Any) -> list[list[Any]] | None:
        if is_named(transform, "OneOf"):
            return [[], *([member] for member in transform.transforms)]
        is_plain = is_named(transform, "Compose") and not transform.additional_targets
        return [[], list(transform.transforms)] if is_plain or is_named(transform, "Sequential") else None

    def may_skip(self, transform: Any) -> bool:
        return bool(transform.p < 1)

    def unusual(self, transform: Any, values: Values) -> str | None:
        for name, allowed in _ALLOWED.items():
            if getattr(transform, name, allowed[0]) not in allowed:
                return name
        if not is_storable(getattr(transform, "fill", 0), values):
            return "fill"
        return None if isinstance(getattr(transform, "fill_mask", 0), int | float) else "fill_mask"

    def wrapped(self, transforms: list[Any]) -> Any:
        if self._compose is None:
            return transforms
        part = copy.copy(self._compose)  # with the user's box filters
        part.transforms = transforms
        return part

    def adapter(self, transforms: list[Any]) -> LibraryTransform:
        return Albumentations(self.wrapped(transforms))

    def perform(self, transforms: list[Any], draft: Draft, rng: np.random.Generator) -> None:
        draws = random.Random(int(rng.integers(1 << 62)))
        draws.random()  # as the Compose does, for its own p
        for transform in transforms:
            transform.set_random_state(rng, draws)
            self._perform(transform, draft)

    def converted(self, image: Image, like: Any, conversions: list[Any]) -> Any:
        for conversion in conversions:
            image = conversion(image=image)["image"]
        return image

    def _perform(self, transform: Any, draft: Draft, forced: bool = False) -> None:
        if (rule := self.rule(transform)) is None:
            self._perform_members(transform, draft, forced)
            return
        before, matrix = draft.boxes() if self._filter else None, draft.matrix
        if transform.should_apply(force_apply=forced):
            shape = *draft.size, draft.channels
            data = {"image": draft.pixels() if rule.needs_pixels else np.broadcast_to(draft.dtype.type(0), shape)}
            drawn = transform.update_transform_params(params=transform.get_params(), data=data)
            draft.is_cubic |= drawn.get("interpolation") == cv2.INTER_CUBIC
            rule.apply(draft, transform, drawn | transform.get_params_dependent_on_data(params=drawn, data=data))
        if before is not None and (boxes := draft.boxes()) is not None:
            draft.keep(self._pass_the_filter(boxes, hulls(move_corners(before, draft.matrix @ inverse(matrix)))))

    def _perform_members(self, container: Any, draft: Draft, forced: bool) -> None:
        if not (container.transforms and (forced or container.py_random.random() < container.p)):
            return
        if is_named(container, "OneOf"):
            index = container.random_generator.choice(len(container.transforms), p=container.transforms_ps)
            self._perform(container.transforms[index], draft, forced=True)
        else:
            for member in container.transforms:
                self._perform(member, draft)

    def _pass_the_filter(self, boxes: NDArray, whole: NDArray) -> NDArray[np.bool_]:
        """Tell which boxes the user's ``bbox_params`` keep, given them before they were clipped."""
        limits: Any = self._filter
        area, (width, height) = areas(boxes), (boxes[:, 2:] - boxes[:, :2]).T
        kept: NDArray = (area > 0) & (
            area + _SLACK >= np.maximum(limits.min_area, limits.min_visibility * areas(whole))
        )
        kept &= (width + _SLACK >= limits.min_width) & (height + _SLACK >= limits.min_height)
        if limits.max_accept_ratio:
            kept &= np.maximum(width, height) <= limits.max_accept_ratio * np.minimum(width, height)
        return kept


def is_named(transform: Any, name: str) -> bool:
    """Tell whether a transform is of exactly this class of its library, which need not be imported."""
    return type(transform).__name__ == name and is_from_library(type(transform))
