"""What the adapters for albumentations and torchvision share: every field moves with the image, or is refused."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema
from lightning_data_kit.vision.resampling import Image, size_of
from lightning_data_kit.vision.samples import Sample, is_image_sample
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.primitives import Primitives, from_primitives, to_primitives
from lightning_data_kit.vision.transforms.traits import may_fill, may_move, may_write, members


class LibraryTransform(Transform):
    """A transform of albumentations or torchvision."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.moves, self.may_write, self.may_fill = may_move(transform), may_write(transform), may_fill(transform)

    def __repr__(self) -> str:
        single = (member for member in members(self.transform) if len(list(members(member))) == 1)
        return type(next(filter(may_move, single), self.transform)).__name__

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if not is_image_sample(sample):
            return self.on_other(sample, rng)
        return self.on_sample(STANDARD_SCHEMA.validate(sample), rng, STANDARD_SCHEMA, keep_image_type=True)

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

    def on_sample(
        self, sample: Sample, rng: np.random.Generator, schema: Schema, keep_image_type: bool = False
    ) -> Sample:
        """Transform a valid sample. Its image becomes an array again, unless it is to stay as the transform gave it."""
        self.check(sample, schema)
        given = to_primitives(sample, schema, self.may_fill)
        declared = {name: sample[name] for name in self.declared(sample, schema)}
        moved, declared = self.move(sample["image"], given, declared, rng)
        sample = from_primitives({**sample, **declared}, schema, given, moved)
        return {**sample, "image": moved["image"]} if keep_image_type else sample

    def on_other(self, sample: Any, rng: np.random.Generator) -> Any:
        """Transform something that is not an image sample, such as a lone image."""
        return self.transform(sample)

    @abstractmethod
    def move(
        self, image: Image, given: Primitives, declared: Sample, rng: np.random.Generator
    ) -> tuple[Sample, Sample]:
        """Return both sets of values transformed, the first with the ``image`` and the ``rows`` of the boxes."""
