"""`FusedTransforms`: neighbors in the user's list that run as one."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import warn
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema
from lightning_data_kit.vision.resampling import Image, Size, size_of
from lightning_data_kit.vision.samples import Sample, as_image
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.fusion.detail import Outcome, outcomes
from lightning_data_kit.vision.transforms.fusion.rules import Library
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.primitives import Primitives
from lightning_data_kit.vision.transforms.traits import members


class FusedTransforms(LibraryTransform):
    """Transforms of one library that all have a translation.

    Attributes:
        transforms: Copies of the user's, whose generators it may seed.
        unfused: Runs them through the library. It gets the samples with fields that only the library can move.
        resamples: Whether any moves pixels off their grid at random.
        crops: Whether any takes a part of the image.
    """

    def __init__(self, library: Library, transforms: list[Any]) -> None:
        super().__init__(transforms)
        self._library, self.transforms, self.unfused = library, copy.deepcopy(transforms), library.adapter(transforms)
        rules = [(own, rule) for own in members(self.transforms) if (rule := library.rule(own))]
        self.resamples = any(rule.resamples for _, rule in rules)
        self.crops = any("Crop" in type(own).__name__ for own, _ in rules)
        self._conversions = [own for own, rule in rules if rule.converts is not None]
        by_type = (getattr(own, name, None) for own, _ in rules for name in ("fill", "dtype"))
        self._tells_types_apart = any(isinstance(argument, dict) for argument in by_type)

    def __repr__(self) -> str:
        return repr(self.unfused)

    @property
    def settings(self) -> str:
        """All that `outcomes` depends on."""
        return repr(self.transforms)

    def outcomes(self, size: Size) -> set[Outcome]:
        """Return what may become of an image of this size, as far as the detail that it needs goes."""
        return outcomes(self._library, self.transforms, {Outcome(size)})

    def takes(self, sample: Sample, schema: Schema) -> bool:
        """Tell whether a sample can be drafted. Warn if it cannot, as the printout says otherwise."""
        if others := [*schema.images_in(sample), *self.declared(sample, schema)]:
            _warn(f"samples with {others[0]!r}")
        return not others

    def drafted(self, draft: Draft, sample: Sample, size: Size, rng: np.random.Generator, schema: Schema) -> Draft:
        """Add the transforms to the draft of a sample whose fields have this frame."""
        self.unfused.check_image(sample["image"])
        if self.moves:
            refuse_left_behind(schema.undeclared(sample, size), self)
        self._library.perform(self.transforms, draft, rng)
        return draft

    def on_sample(
        self, sample: Sample, rng: np.random.Generator, schema: Schema, keep_image_type: bool = False
    ) -> Sample:
        if not self.takes(sample, schema):
            return self.unfused.on_sample(sample, rng, schema, keep_image_type)
        size = size_of(sample["image"])
        draft = self.drafted(Draft(sample, size, schema), sample, size, rng, schema)
        if not keep_image_type:
            return draft.normalized()
        sample = draft.finished()
        return {**sample, "image": self._library.converted(sample["image"], None, self._conversions)}

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        if self._tells_types_apart or not _is_plain_image(sample):
            _warn("tv_tensors, and images that are not plain gray or RGB")
            return self.unfused.on_other(sample, rng)
        alone = {"image": as_image(sample)}
        size = size_of(alone["image"])
        image = self.drafted(Draft(alone, size), alone, size, rng, STANDARD_SCHEMA).pixels()
        return self._library.converted(image, sample, self._conversions)

    def apply_to_batch(self, batch: Any) -> Any:
        raise DataError("fuse works on one sample at a time. Give batch_transforms its transforms as they are.")

    __call__ = apply_to_batch  # which is how a `Batch` takes a batch transform

    def declared(self, sample: Mapping[str, Any], schema: Schema = STANDARD_SCHEMA) -> list[str]:
        return self.unfused.declared(sample, schema)

    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        return self.unfused.move(image, given, declared, rng)


def _warn(cause: str) -> None:
    warn(f"fuse leaves {cause} to the library, so it gains nothing there.")


def _is_plain_image(image: Any) -> bool:
    """Tell an image that `as_image` keeps whole from a video, a mask, a palette or another depth."""
    if isinstance(image, PIL.Image.Image):
        return image.mode in ("RGB", "L")
    if isinstance(image, torch.Tensor):
        is_image = type(image).__name__ in ("Tensor", "Image") and image.is_cpu and not image.requires_grad
        return is_image and image.ndim == 3 and len(image) in (1, 3) and image.dtype in (torch.uint8, torch.float32)
    return isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.dtype in (np.uint8, np.float32)
