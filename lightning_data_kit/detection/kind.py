"""The kind of data whose samples are images with boxes."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import has_validation
from lightning_data_kit.annotations.parsing import AnnotationFiles
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.annotations.stored import read_store
from lightning_data_kit.detection import classes as class_lists
from lightning_data_kit.detection import targets
from lightning_data_kit.detection.assembler import NumberLabels, RequireTargets
from lightning_data_kit.detection.batch import DetectionBatch, TargetFormat
from lightning_data_kit.detection.parts import JoinedBoxes
from lightning_data_kit.detection.predictions import predicted
from lightning_data_kit.detection.stitching import BoxStitcher
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.kind import Context, overrides
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabeling import FoundLabels
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.groups import lookup_in
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import argument_of
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.images.tiling import TilingKind
from lightning_data_kit.labels.classes import is_background, is_same_list
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.order import samplers
from lightning_data_kit.order.orders import Order, listed
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.vision.box_formats import BoxFormat
from lightning_data_kit.vision.fields import Field, Schema
from lightning_data_kit.vision.folders import find_images
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shapes import Target
from lightning_data_kit.vision.stores.folders import Folders

_ASPECT_BINS = 2.0 ** np.linspace(-1, 1, 7)


class DetectionKind(TilingKind):
    """Reads annotations, fits the list of classes, and packs boxes."""

    loading_arguments = TilingKind.loading_arguments | {
        *("target_format", "aspect_grouping", "repeat_threshold", "mask_stride", "keypoint_pairs")
    }
    served_as = "detection"
    preprocessing_defaults = TilingKind.preprocessing_defaults | {
        "target_format": "xyxy",
        "targets": (),
        "mask_stride": 1,
    }
    fixed_arguments = frozenset({"annotations", "classes", "label_map", "background"})
    overlap_advice = (
        "Remove them from one of the tables. If they are other images of the same names, pass {split}_images=."
    )

    def __init__(self, module: Any, run: Context, classes: Sequence[str | int] | None, label_map: Any) -> None:
        super().__init__(module, run)
        self.label_map = LabelMap(label_map)
        self._found = FoundLabels("boxes")
        self._given_classes = None
        if classes is not None:
            has_own = module.background and any(map(is_background, class_lists.numbered(classes, False)[:1]))
            self._given_classes = class_lists.numbered(classes, module.background and not has_own)

    def check_arguments(self) -> None:
        super().check_arguments()
        targets.check_arguments(self.module)
        check_choice("target_format", self.module.target_format, get_args(TargetFormat))
        check_choice("box_format", self.module.box_format, (None, *get_args(BoxFormat)))
        check_choice("unlisted", self.module.unlisted, ("ignore", "background"))
        for name in ("images", "val_images", "test_images"):
            if not isinstance(getattr(self.module, name), str | os.PathLike | None):
                raise DataError(f"{name}={shown(getattr(self.module, name))} must be the path or URL of one folder.")
        if not isinstance(self.module.columns, Mapping | Sequence | None):
            raise DataError(
                f"columns={shown(self.module.columns)} must be a dict of columns by role, or a list of names."
            )
        if self.module.aspect_grouping and self.module.batch_sampler is not None:
            raise DataError(
                "aspect_grouping contradicts batch_sampler, which makes the batches. Leave one of them out."
            )

    def open(self, data: Any, split: str) -> Source:
        return self._with_classes(self.module.read(data), split)

    def open_part(self, part: Part, split: str) -> Source:
        if part.images:
            vars(self.module).update(images=part.images, val_images=None, test_images=None)
        shared, own = self.label_map, LabelMap(part.label_map)
        self.label_map = own.then(shared)  # for the reader, which asks no mask of an object that is dropped
        source, self.label_map = self.module.read(part.data), shared
        if not isinstance(source, BoxSource):
            raise DataError("a Part needs `read` to end with super().read(table).")
        if own:
            own.check([class_lists.label_counts(source)], self._given_classes)
            source = class_lists.relabeled(source, own)
        return self._with_classes(source, split)

    def declares_validation(self) -> bool:
        module = self.module
        return super().declares_validation() or has_validation(module.data, module.storage_options, Cache(module.cache))

    def joined_files(self, layout: Layout) -> JoinedBoxes:
        return JoinedBoxes(layout)

    def _with_classes(self, source: Source, split: str) -> Source:
        lacking = sorted(self.declared().keys() - {"boxes", *self.module.targets})
        if lacking and split != "predict" and not overrides(self.module, "read"):
            raise DataError(
                f"fields names {lacking[0]!r}, but annotations give only boxes and what targets= asks for: "
                f"{', '.join(map(repr, get_args(Target)))}. Return other fields from `read` in a subclass."
            )
        if self.label_map and split != "predict":
            if not isinstance(source, BoxSource):
                raise DataError("label_map needs `read` to end with super().read(table). Map your own samples there.")
            self._found.add(self.run, self.label_map, split, class_lists.label_counts(source))
            source = class_lists.relabeled(source, self.label_map)
        if self._given_classes is not None and split != "predict":
            class_lists.check_known(source, self._given_classes, "classes=")
        return source

    def read(self, data: Any, split: str) -> Source:
        by_role = self.module.columns if isinstance(self.module.columns, Mapping) else {}
        split_columns = lookup_in(self.module.group_by), self.module.order_by, self.module.split_column
        reader = Reader(
            by_role,
            self.module.box_format,
            self.module.unlisted,
            self.module.apply_exif,
            self.module.on_error,
            split_columns,
            self.module.targets,
            self.label_map,
        )
        store, notes = None, list[str]()
        if not self._images_of(split) or not isinstance(data, str | os.PathLike | list | tuple) or split == "predict":
            may_lack = split == "predict" or self.module.unlisted == "background"
            pictures = {"image": by_role.get("image")}
            store, notes = self.open_store(data, split, pictures, needs_catalog=True, may_lack_labels=may_lack)
        if store is not None:
            source = read_store(store, reader, split != "predict", Cache(self.module.cache))
            reader.notes += notes
        elif split == "predict" and (found := find_images(data, self.module.storage_options)):
            source = reader.unlabeled(*found)
        else:
            unclaimed = self.not_held_out if split == "train" else None
            files = self._annotation_files(data, split, str(by_role.get("label") or ""))
            source = files.source(reader, Cache(self.module.cache), unclaimed, need_boxes=split != "predict")
        self.run.summarize(split, f"{shown(getattr(self.module, argument_of(split)))}: {reader.summary(source)}")
        return source

    def prepare(self, stage: str) -> None:
        super().prepare(stage)
        if stage == "fit":
            self.run.fitted()

    def fit(self) -> State:
        self.refuse_overlap("test")
        self.refuse_overlap("val")
        classes = self._given_classes
        self._found.check(self.run, self.label_map, classes)
        labeled = [
            self.run.source(s) for s in ("train", "val", "test") if s == "train" or self.run.splits.is_separate(s)
        ]
        if classes is None and all(hasattr(source, "classes") for source in labeled):
            classes = class_lists.numbered(
                class_lists.found_in(labeled, self.module.background), self.module.background
            )
        own_ids = (getattr(source, "categories", {}) for source in reversed(labeled))
        categories = {name: number for own in own_ids for name, number in own.items()}
        return {
            "classes": classes,
            "categories": categories,
            "background": self.module.background,
            **self.label_map.state,
            **({"keypoints": targets.fit_keypoints(labeled)} if "keypoints" in self.module.targets else {}),
        }

    def restore(self, fitted: State) -> State:
        saved, given = fitted["classes"], self._given_classes
        self.label_map.check_resumed(fitted.get("label_map"), saved)
        if saved is not None and given is not None and not is_same_list(given, saved):
            raise ResumeError(f"The checkpoint's classes are {saved}, but classes= gives {given}. Leave classes out.")
        if given is None and fitted.get("background", self.module.background) != self.module.background:
            raise ResumeError(
                f"The checkpoint's labels are numbered with background={not self.module.background}. Pass that."
            )
        return fitted | self.label_map.state

    def order(self, batching: Batching, epoch: int, size: int) -> Order | Batches:
        module, subset, key = self.module, self.run.splits[batching.split], batching.epoch_key(epoch)
        order: Any
        if batching.split == "train" and isinstance(module.sampler, str) and module.sampler == "repeat_factor":
            ids = listed(subset.ids)
            labels = sources.labels_of(subset.source, True, "sampler='repeat_factor'").among(ids)
            factors = samplers.repeat_factors(labels, len(ids), self.module.repeat_threshold)
            order = samplers.weighted(ids, factors, math.ceil(factors.sum()), key)
        else:
            order = super().order(batching, epoch, size)
        if batching.split != "train" or not module.aspect_grouping:
            return order
        if (sizes := getattr(subset.source, "sizes", None)) is None:
            raise DataError("aspect_grouping needs the source's `sizes`: the (height, width) of each image.")
        heights, widths = np.asarray(sizes).T
        return samplers.bucketed(order, np.digitize(widths / heights, _ASPECT_BINS), size, key)

    def assembler(self, recipe: Recipe) -> Assembler:
        is_held_out = recipe.split in ("val", "test") and self.run.splits.is_separate(recipe.split)
        if is_held_out and self.run.saved is not None and self.has_training_files():  # a checkpoint has replaced `fit`
            self.refuse_overlap(recipe.split)
        origin = "the checkpoint" if self.run.saved else "the training data"
        if (classes := self.run.fitted()["classes"]) is not None:
            class_lists.check_known(self.whole(recipe.subset).source, classes, origin)
        if keypoints := self.keypoints():
            targets.check_keypoints(self.whole(recipe.subset).source, keypoints["names"], origin)
        return super().assembler(recipe)

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        return predicted(batch, output, self.run.fitted()["classes"], suffix)

    def stitcher(self, subset: Split, suffix: str) -> BoxStitcher | None:
        if not self.tiles:
            return None
        template = self.empty_batch(self.whole(subset).source)
        return BoxStitcher(subset, template, functools.partial(self.predictions, suffix=suffix))

    def empty_batch(self, source: Source | None) -> DetectionBatch:
        fitted = self.run.fitted()
        categories = getattr(source, "categories", {}) or fitted.get("categories", {})  # a split's own file comes first
        ids = np.array(class_lists.category_ids(fitted["classes"], categories)) if fitted["classes"] else None
        normalization = self.normalization()
        return DetectionBatch(self.schema(), normalization, self.module.target_format, ids)

    def schema(self) -> Schema:
        return super().schema().with_fields(self._target_fields())

    def preparer(self, split: str) -> Callable[[Sample], Sample]:
        number, fields = NumberLabels(self.run.fitted()["classes"]), self._target_fields()
        return RequireTargets(number, fields, split != "predict") if fields else number

    def keypoints(self) -> State | None:
        """Return the keypoints' names and pairs, if they are a target. A checkpoint may have had boxes alone."""
        if "keypoints" not in self.module.targets:
            return None
        return self.run.fitted().get("keypoints") or targets.fit_keypoints([self.run.source("train")])

    def _target_fields(self) -> dict[str, Field]:
        return targets.fields_of(self.module, self.keypoints())

    def files_of(self, subset: Split) -> dict[str, str]:
        if not (isinstance(source := subset.source, BoxSource) and isinstance(source.store, Folders)):
            return super().files_of(subset)
        names = source.names[listed(subset.ids)].tolist()
        return dict(zip(source.store.roots["image"].resolved(names), names, strict=True))

    def _images_of(self, split: str) -> Location | None:
        folder = {"val": self.module.val_images, "test": self.module.test_images}.get(split, self.module.images)
        return Location.of_folder(folder, self.module.storage_options) if folder else None

    def _annotation_files(self, data: Any, split: str, label: str) -> AnnotationFiles:
        names = None if isinstance(self.module.columns, Mapping) else self.module.columns
        options = ReadOptions.of(self.module.encoding, names, self.module.read_options)
        request = Request(
            split, self.module.storage_options, options, self._images_of(split), label, self.module.box_format
        )
        classes = [] if self.label_map else (self._given_classes or [])[self.module.background :]
        request = replace(request, classes=classes, targets=self.module.targets)
        argument = getattr(self.module, argument_of(split))
        images = self._images_of(split) or self._images_of("train")
        return AnnotationFiles(data, request, images, argument if isinstance(argument, str | os.PathLike) else None)
