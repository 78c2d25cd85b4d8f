"""Count the classes in masks. Wrong sizes and values show when the samples are read."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.images.assembler import Fetched
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.inspection import Look, Survey
from lightning_data_kit.inspection.models import output_of
from lightning_data_kit.inspection.plain_samples import content_hash
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.float_masks import BinaryMask, RegressionTarget
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.overview import region_thumbnail
from lightning_data_kit.segmentation.previews import masks_sheet
from lightning_data_kit.tiles.source import TileSource
from lightning_data_kit.vision.drawing import with_legend
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.fields.dense import channels_last
from lightning_data_kit.vision.resampling import size_of
from lightning_data_kit.vision.samples import as_array


class MaskInspector(ImageInspector):
    """Checks and draws images with masks."""

    counts, near_copies_share_labels = "Pixels", False

    def look(self, sample: Any) -> Look:
        look, mask = super().look(sample), (sample.sample if isinstance(sample, Fetched) else sample).get("mask")
        return look if mask is None else look._replace(label=int(content_hash(np.asarray(mask))))

    def examine(self, surveys: list[Survey]) -> None:
        super().examine(surveys)
        for survey in surveys:
            if survey.classes and survey.labels is not None and not isinstance(self.source(survey.split), TileSource):
                ids = survey.ids[survey.labels == 0]
                summary = f"{counted(len(ids), 'mask')} with no labeled pixel"
                advice = (
                    f"Every pixel is ignore_index={self.module.ignore_index}, so a batch of only these has a NaN loss. "
                    "Label or remove them. If that value is a class, pass mask_map."
                )
                places = (self.place(survey.split, index) for index in ids.tolist())
                self.add("ignored_mask", "warning", survey.split, summary, advice, ids, places)

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        field = self._field
        if sample.get("mask") is None or isinstance(field, RegressionTarget):
            return {}
        if isinstance(field, BinaryMask):
            mask = channels_last(sample["mask"], size_of(as_array(sample["image"])))
            return dict(enumerate(field.tally(mask)[:-1].tolist()))
        mask = self._rules.checked(sample["mask"])
        counts = np.bincount(mask[mask != self.module.ignore_index])
        return {number: int(counts[number]) for number in np.flatnonzero(counts).tolist()}

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        names = self.module.classes if self.module.task in ("binary", "multilabel") else self.module.mask_rules.names
        return dict(enumerate(names or ())) or {number: number for number in sorted(found)}

    def example_picture(self, split: str, index: int, label: Any) -> bytes:
        if label is None:
            return super().example_picture(split, index, label)
        sample, field = self.source(split)[index], self._field
        image = self.rgb(sample)
        if not isinstance(field, BinaryMask):
            return region_thumbnail(image, self._rules.checked(sample["mask"]) == label)
        mask = field.finish(channels_last(sample["mask"], size_of(image)), size_of(image))
        planes, _ = field.planes(torch.from_numpy(mask.astype(np.int32))[None])
        return region_thumbnail(image, planes[0, label].numpy())

    def draw(self, batch: Any) -> PIL.Image.Image:
        return self._with_planes_named(super().draw(batch), batch)

    def compare(self, batch: Any, predictions: Any, min_score: float) -> PIL.Image.Image:
        if not isinstance(batch, SegmentationBatch):
            return super().compare(batch, predictions, min_score)
        page = masks_sheet(batch, output_of(predictions, batch), self.run.fitted().get("classes") or (), min_score)
        return self._with_planes_named(page, batch)

    @functools.cached_property
    def _field(self) -> Field:
        return cast(ImageKind, self.run.kind).schema().fields["mask"]

    @functools.cached_property
    def _rules(self) -> MaskRules:
        return cast(MaskRules, self.module.mask_rules)

    def _with_planes_named(self, page: PIL.Image.Image, batch: Any) -> PIL.Image.Image:
        if self.module.task not in ("binary", "multilabel") or getattr(batch, "masks", None) is None:
            return page
        return with_legend(page, {**dict(enumerate(self.module.classes)), -1: "ignored"}, -1)
