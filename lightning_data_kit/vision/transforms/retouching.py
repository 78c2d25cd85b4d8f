"""What `Augment` does to an image once it lies on its canvas: a policy's color operations, blur and erasing."""

from typing import NamedTuple

import cv2
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.footprints import Footprint, fills_canvas, pixel_masks
from lightning_data_kit.vision.resampling import Image, Size, size_of
from lightning_data_kit.vision.samples import Sample, is_unit_range
from lightning_data_kit.vision.transforms.algebra import geometry, operations
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.algebra.policies import Choice


class Retouching(NamedTuple):
    """One sample's choices, in the order in which they apply. Lengths are in pixels of the canvas."""

    policy: tuple[Choice, ...] = ()
    sigma: float = 0
    erased: geometry.Window | None = None

    def applied(self, sample: Sample, schema: Schema, footprints: list[Footprint]) -> Sample:
        """Return a sample with its images retouched, given where they are not padding."""
        canvas = size_of(sample["image"])
        real = None
        if not any(map(fills_canvas, footprints)):
            real = pixel_masks(np.array(footprints) / canvas[::-1], canvas).view(np.uint8).max(axis=0)
        others = schema.images_in(sample)
        return {**sample, **{name: self._on_image(sample[name], real, canvas) for name in ("image", *others)}}

    def _on_image(self, image: Image, real: Image | None, canvas: Size) -> Image:
        if self.policy and image.dtype != np.uint8 and not is_unit_range(image):
            raise DataError("rand_augment and trivial_augment need values from 0 to 1. Normalize after them.")
        size = size_of(image)
        draft, ratio = Draft({"image": image}, size), size[0] / canvas[0]
        if real is not None and not real.all():
            draft.measured = cv2.resize(real, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        for choice in self.policy:
            choice.recolor(draft)
        if self.sigma:
            operations.blur(draft, self.sigma * ratio)
        if self.erased:
            top, left, height, width = (round(length * ratio) for length in self.erased)
            operations.erase(draft, top, left, height, width, draft.mean())
        if draft.measured is None:
            return draft.pixels()
        return cv2.copyTo(draft.pixels(), draft.measured, np.zeros_like(image)).reshape(image.shape)
