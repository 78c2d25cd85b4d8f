"""The kind of data whose samples are images with a mask of classes."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.parts.layout import divided, members
from lightning_data_kit.engine.parts.part import parts_in
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.errors import ResumeError
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.order.orders import Ids, listed
from lightning_data_kit.segmentation import drawn, scan
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.predictions import predicted
from lightning_data_kit.segmentation.reading import MaskReadingKind
from lightning_data_kit.segmentation.scenes import MaskScenes, RegionMasks
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.segmentation.stitching import MaskStitcher
from lightning_data_kit.tiles.source import TileSource
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shard_source import ShardSource


class SegmentationKind(MaskReadingKind):
    """Knows what the masks' values mean, and makes batches of them."""

    scenes_class = MaskScenes
    served_as = "segmentation"
    preprocessing_defaults = MaskReadingKind.preprocessing_defaults | {"task": "multiclass"}
    fixed_arguments = frozenset(
        {"shards", "extra_keys", "num_classes", "classes", "palette", "mask_map", "label_map", "ignore_index", "task"}
    )

    def prepare(self, stage: str) -> None:
        super().prepare(stage)
        for source in list(self.run.sources.values()) if stage == "fit" else ():
            if any(isinstance(member, drawn.DrawnSource) for member in members(source)):
                self._with_known_classes(source)

    def fit(self) -> State:
        return {"num_classes": self.rules.num_classes, "classes": self.rules.names, **self.label_map.state}

    def restore(self, fitted: State) -> State:
        self.label_map.check_resumed(fitted.get("label_map"), None)
        given = self.fit()
        for name in ("num_classes", "classes"):
            if (saved := fitted[name]) is not None and given[name] not in (None, saved):
                raise ResumeError(f"The checkpoint has {name}={saved}, but the arguments give {given[name]}.")
        known = self.run.fitted()
        return {name: known[name] if saved is None else saved for name, saved in fitted.items()}

    def readable(self, subset: Split, split: str) -> Split:
        self._with_known_classes(self.whole(subset).source)
        return super().readable(subset, split)

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        return predicted(batch, output, suffix)

    def stitcher(self, subset: Split, suffix: str) -> MaskStitcher | None:
        return MaskStitcher(subset, suffix, self.known_rules(), self.schema().fields["mask"]) if self.tiles else None

    def schema(self) -> Schema:
        return super().schema().with_fields({"mask": self.task.field(self)})

    def preparer(self, split: str) -> Callable[[Sample], Sample] | None:
        are_files = all(isinstance(source, ShardSource | JoinedImages) for source in self.run.sources.values())
        return None if are_files else self.task.own_sample_check()

    def empty_batch(self, source: Source | None) -> SegmentationBatch:
        return SegmentationBatch(self.schema(), self.normalization())

    def known_rules(self) -> MaskRules:
        """Return what the masks' values mean, by the arguments and by a scan or checkpoint so far."""
        fitted = self.run.fitted()
        return dataclasses.replace(self.rules, num_classes=fitted["num_classes"], names=fitted["classes"])

    def count_classes(self) -> int:
        """Return the number of classes. If it is not known, scan the masks, and keep the result for checkpoints."""
        fitted = self.run.fitted()
        if fitted["num_classes"] is None:
            self._name_classes()
        if fitted["num_classes"] is None:
            skips = self.module.on_error == "skip"
            fitted["num_classes"] = scan.number_of_classes(self._labeled(), self.known_rules(), skips)
        return int(fitted["num_classes"])

    def class_names(self) -> list[str]:
        """Return the names of the classes, which are their numbers unless arguments or annotations give others."""
        count, fitted = self.count_classes(), self.run.fitted()
        is_open = fitted["classes"] is None and self.run.saved is None
        if is_open and (parts_in(self.module.data, plain=True) or self.may_be_drawn(self.module.masks)):
            self._name_classes()
        return list(fitted["classes"] or map(str, range(count)))

    def count_pixels(self) -> NDArray:
        """Return the number of each class's pixels in the training split."""
        rules = dataclasses.replace(self.rules, num_classes=self.count_classes())
        skips, each = self.module.on_error == "skip", divided(Split(*self.training_samples()))
        pixels: NDArray = np.sum([scan.count_classes(own, listed(ids), rules, skips).pixels for own, ids in each], 0)
        return pixels

    def training_samples(self) -> tuple[Source, Ids]:
        """Return the training split's source, once it knows the classes, and its ids."""
        subset = self.run.splits["train"]
        source, ids = self.whole(subset)
        self._with_known_classes(source)
        if isinstance(tiled := subset.source, TileSource) and (tiled.has_blocks or self.module.task == "regression"):
            masks = RegionMasks(cast(MaskScenes, tiled.scenes), tiled.trained_regions, self.schema())
            return masks, np.arange(len(masks))
        return source, listed(ids)

    def _labeled(self) -> list[Source]:
        splits = ["train"] if self.module.data or self.module.images is not None else []
        splits += filter(self.run.splits.is_separate, ("val", "test"))
        return [member for split in splits or ["train"] for member in members(self.run.source(split))]

    def _name_classes(self) -> None:
        """Fit the classes of all splits that are annotations, so that each has one number."""
        fitted = self.run.fitted()
        if sources := [source for source in self._labeled() if isinstance(source, drawn.DrawnSource)]:
            self.label_map.check(own.given_labels for own in sources)
            names = drawn.class_names(sources, fitted["num_classes"])
            fitted.update(classes=names, num_classes=len(names))

    def _with_known_classes(self, source: Source) -> None:
        """Have a source check its masks against a number of classes that a scan or a checkpoint has brought."""
        if isinstance(source, JoinedImages):
            for member in members(source):
                self._with_known_classes(member)
        elif isinstance(source, drawn.DrawnSource):
            if self.run.fitted()["classes"] is None:
                self._name_classes()
            source.change_rules(num_classes=self.count_classes(), names=self.run.fitted()["classes"])
            source.check_classes()
        elif isinstance(source, MaskSource):
            source.change_rules(num_classes=self.run.fitted()["num_classes"])
