"""What the adapters for albumentations and torchvision share: every field moves with the image, or is refused."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.vision.resampling import able_to_hold, size_of
from lightning_data_kit.vision.samples import Sample, as_image, hidden_outside, is_image_sample, select_boxes, tidied
from lightning_data_kit.vision.spatial import STANDARD_FIELDS, refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.augment import DEFAULT_IGNORE_INDEX
from lightning_data_kit.vision.transforms.traits import may_fill, may_move, may_write, members


class LibraryStep(Transform):
    """Another library's transform.

    Each box goes through with its row number, by which the per-box fields are then gathered. If the transform may
    fill in parts of a mask, with its default of class 0, a mask of ones goes along, whose zeros afterwards show where.
    """

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.moves, self.may_write, self._may_fill = may_move(transform), may_write(transform), may_fill(transform)

    def __repr__(self) -> str:
        single = (member for member in members(self.transform) if len(list(members(member))) == 1)
        return type(next(filter(may_move, single), self.transform)).__name__

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if is_image_sample(sample):
            return self.on_sample(tidied(sample), rng, DEFAULT_IGNORE_INDEX)
        return self.on_other(sample, rng)

    def apply_to_batch(self, batch: Any) -> Any:
        return self.transform(batch)

    def declared(self, sample: Mapping[str, Any]) -> list[str]:
        """Return the further fields that the user has told the library how to transform."""
        return []

    def check(self, sample: Sample) -> None:
        """Refuse a tidy sample with a spatial field that would stay behind."""
        if self.moves:
            moved = STANDARD_FIELDS.union(self.declared(sample))
            refuse_left_behind(spatial_fields(sample, size_of(sample["image"]), moved), self)

    def on_sample(self, sample: Sample, rng: np.random.Generator, ignore_index: int) -> Sample:
        """Transform a tidy image sample. The image is left as the transform gave it."""
        self.check(sample)
        given = {name: sample[name] for name in ("image", "boxes", "mask", "keypoints") if sample.get(name) is not None}
        if "mask" in given and self._may_fill:
            given["inside"] = np.ones(size_of(given["mask"]), np.uint8)
        if "keypoints" in given:
            given["keypoints"] = given["keypoints"].reshape(-1, given["keypoints"].shape[-1])[:, :2]
        result, declared = self._run(given, {name: sample[name] for name in self.declared(sample)}, rng)
        sample = {**sample, **declared, "image": result["image"]}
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
    def _run(self, given: dict[str, NDArray], declared: Sample, rng: np.random.Generator) -> tuple[Sample, Sample]:
        """Return both sets of fields transformed, the first with the ``rows`` that the boxes came from."""
