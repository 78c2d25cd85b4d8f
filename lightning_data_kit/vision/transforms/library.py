"""What the adapters for albumentations and torchvision share: every field moves with the image, or is refused."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.randomness import own_random_state
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema
from lightning_data_kit.vision.resampling import Image, size_of
from lightning_data_kit.vision.samples import Sample, is_image_sample
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.primitives import Primitives, from_primitives, to_primitives
from lightning_data_kit.vision.transforms.resolutions import (
    COORDINATES,
    at_other_resolutions,
    coordinates_of,
    warp_shown_by,
    with_coordinates,
)
from lightning_data_kit.vision.transforms.traits import may_fill, may_move, may_write, members

_ANY_BOX = np.array([[0, 0, 1, 1]], np.float32)  # SanitizeBoundingBoxes insists on some


class LibraryTransform(Transform):
    """A transform of albumentations or torchvision."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.moves, self.may_write, self.may_fill = may_move(transform), may_write(transform), may_fill(transform)

    def __repr__(self) -> str:
        single = (member for member in members(self.transform) if len(list(members(member))) == 1)
        return type(next(filter(may_move, single), self.transform)).__name__

    def apply(self, sample: Any, rng: np.random.Generator, schema: Schema = STANDARD_SCHEMA) -> Any:
        if not is_image_sample(sample):
            return self.on_other(sample, rng)
        return self.on_sample(schema.validate(sample), rng, schema, keep_image_type=True)

    def apply_to_batch(self, batch: Any) -> Any:
        return self.transform(batch)

    def declared(self, sample: Mapping[str, Any], schema: Schema = STANDARD_SCHEMA) -> list[str]:
        """Return the names outside the schema that the user has told the library how to transform."""
        return []

    def check(self, sample: Sample, schema: Schema) -> None:
        """Refuse a valid sample with a spatial field that would stay behind."""
        if self.moves:
            declared = self.declared(sample, schema)
            others = {name: value for name, value in sample.items() if name not in declared}
            refuse_left_behind(schema.undeclared(others, size_of(sample["image"])), self)

    def check_image(self, image: Image) -> None:
        """Refuse an image whose values the transform would misread."""

    def on_sample(
        self, sample: Sample, rng: np.random.Generator, schema: Schema, keep_image_type: bool = False
    ) -> Sample:
        """Transform a valid sample. Its image becomes an array again, unless it is to stay as the transform gave it."""
        self.check(sample, schema)
        if apart := self.images_apart(sample, schema):
            return self._one_by_one(sample, apart, rng, schema, keep_image_type)
        given = to_primitives(sample, schema, self.may_fill, self.moves)
        declared = {name: sample[name] for name in self.declared(sample, schema)}
        moved, declared = self.move(sample["image"], given, declared, rng)
        sample = from_primitives({**sample, **declared}, schema, given, moved)
        return {**sample, "image": moved["image"]} if keep_image_type else sample

    def images_apart(self, sample: Sample, schema: Schema) -> list[str]:
        """Return the second images that the library cannot take along with the first."""
        return at_other_resolutions(sample, schema)

    def parts(self) -> list[Any]:
        """Return the transforms that it runs in turn."""
        return [self.transform]

    @functools.cached_property
    def _steps(self) -> list["LibraryTransform"]:
        return [type(self)(part) for part in self.parts()]

    def _one_by_one(
        self, sample: Sample, apart: list[str], rng: np.random.Generator, schema: Schema, keep_image_type: bool
    ) -> Sample:
        images, rest = {name: sample[name] for name in apart}, sample | dict.fromkeys(apart)
        for step in self._steps:
            rest = schema.validate(rest)
            if step.moves:
                size = size_of(rest["image"])
                probed = rest | {COORDINATES: coordinates_of(size)}
                rest = step.on_sample(probed, rng, with_coordinates(schema), keep_image_type)
                warp = warp_shown_by(rest.pop(COORDINATES), size, step)
                images = {name: schema.fields[name].warp(image, warp) for name, image in images.items()}
                continue
            for name, image in images.items():
                with own_random_state():
                    alone = {"image": image, "boxes": _ANY_BOX}
                    images[name] = step.on_sample(alone, copy.deepcopy(rng), schema)["image"]
            rest = step.on_sample(rest, rng, schema, keep_image_type)
        return rest | images

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        """Transform something that is not an image sample, such as a lone image."""
        return self.transform(sample)

    @abstractmethod
    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        """Return both sets of values transformed, the first with the ``image`` and the ``rows`` of the boxes."""
