"""The kind of data whose samples are images with a mask of classes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import has_format, has_validation, read_annotations
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.kind import Context
from lightning_data_kit.engine.parts.layout import Layout, divided, members
from lightning_data_kit.engine.parts.part import Part, parts_in
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.images.shards import image_members, open_shards
from lightning_data_kit.images.tiling import TilingKind
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.order.orders import Ids, listed
from lightning_data_kit.segmentation import drawn, scan
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.folders import field_files, paired_folders
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.parts import check_numbering, with_part_map
from lightning_data_kit.segmentation.predictions import predicted
from lightning_data_kit.segmentation.scenes import MaskScenes, RegionMasks
from lightning_data_kit.segmentation.source import MaskSource, PairMembers, UnturnedImages
from lightning_data_kit.segmentation.stitching import MaskStitcher
from lightning_data_kit.segmentation.tasks import Multiclass
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.shards import Shards
from lightning_data_kit.storage.shards.finding import NoShardsError
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tiles.source import TileSource
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.folders import find_images, is_image_or_array
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shard_source import ShardSource
from lightning_data_kit.vision.sources import refuse_large_images
from lightning_data_kit.vision.stores.folders import Folders


class SegmentationKind(TilingKind):
    """Pairs images with masks, and knows what the masks' values mean."""

    scenes_class = MaskScenes
    fixed_arguments = frozenset(
        {"shards", "extra_keys", "num_classes", "classes", "palette", "mask_map", "label_map", "ignore_index", "task"}
    )

    def __init__(self, module: Any, run: Context, rules: MaskRules, label_map: Any, task: Multiclass) -> None:
        super().__init__(module, run)
        self.task = task
        self.label_map = LabelMap(label_map)
        self._given_rules, self._part_map = rules, LabelMap()
        if self.label_map and not rules.names and self._may_be_drawn(module.masks):
            self._rules = dataclasses.replace(rules, num_classes=None)  # until the annotations have named the classes
        else:
            self._rules = rules.relabelled(self.label_map)

    def check_arguments(self) -> None:
        super().check_arguments()
        if "mask" in self.declared():
            raise DataError("fields cannot declare 'mask'. Say what the masks are with task=.")
        check_choice("unlisted", self.module.unlisted, ("ignore", "background"))
        if not isinstance(self.module.columns, Mapping | None):
            raise DataError(f"columns={shown(self.module.columns)} must be a dict of columns by role.")

    def open(self, data: Any, split: str) -> Any:
        if (module := self.module).images is not None:
            if split == "train":
                data = module.images, module.masks
            if split != "predict" and drawn.names_annotations(data):
                data = module.images, data
            if split != "predict" and isinstance(data, list | tuple) and len(data) == 2:
                data = dict(zip(("images", "masks"), data, strict=True))
        source = super().open(data, split)
        if self.label_map and split != "predict":
            if not isinstance(source, MaskSource):
                raise DataError("label_map is for mask files. Map the masks of your own samples in `read`.")
            summary, count = f"label_map: {self.label_map.summary()}", self._rules.num_classes
            summary += f", which leaves {count:,} classes" if count else ""
            self.run.summarize("label_map", summary)
        return source

    def open_part(self, part: Part, split: str) -> Any:
        self._part_map = LabelMap(part.label_map)
        if part.images is None and self.module.images is None and str(part.data).lower().endswith((".json", ".csv")):
            raise DataError("annotations need the folder of their images: Part(annotations, images=...).")
        source = self.open(part.data if part.images is None else {"images": part.images, "masks": part.data}, split)
        if not isinstance(source, MaskSource):
            raise DataError("a Part needs `read` to end with super().read(data).")
        return source

    def declares_validation(self) -> bool:
        data, options = self.module.data, self.module.storage_options
        return super().declares_validation() or (drawn.names_annotations(data) and has_validation(data, options))

    def joined_files(self, layout: Layout) -> JoinedImages:
        check_numbering(layout, self._given_rules)
        return JoinedImages(layout)

    def read(self, data: Any, split: str) -> Source:
        if data is None:
            raise DataError("There is no training data. Give shards, or images and masks.")
        table = self._table(data, split)
        if split == "predict":
            return (ShardSource if self.module.apply_exif else UnturnedImages)(table or self._unlabelled(data))
        store = table or (self._pairs(data, split) if isinstance(data, Mapping) else self._shards(data, split))
        if isinstance(store, drawn.DrawnSource):
            store.change_rules(in_parts=bool(self.tiles))
            return store
        if not self.module.apply_exif:
            raise DataError("apply_exif=False is for annotations. With mask files, remove the images' EXIF rotation.")
        if not (self.tiles or self.module.on_error == "skip"):
            refuse_large_images(ShardSource(store))  # before a scan reads their masks
        if self._part_map and self.module.task != "multiclass":
            raise DataError(f"its label_map cannot be applied to mask files under task={self.module.task!r}.")
        rules = with_part_map(self._given_rules, self._part_map).relabelled(self.label_map)
        rules = dataclasses.replace(rules, in_parts=bool(self.tiles))
        return self.task.source(store, rules)

    def prepare(self, stage: str) -> None:
        super().prepare(stage)
        for source in list(self.run.sources.values()) if stage == "fit" else ():
            if any(isinstance(member, drawn.DrawnSource) for member in members(source)):
                self._with_known_classes(source)

    def fit(self) -> State:
        return {"num_classes": self._rules.num_classes, "classes": self._rules.names, **self.label_map.state}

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
        return dataclasses.replace(self._rules, num_classes=fitted["num_classes"], names=fitted["classes"])

    def count_classes(self) -> int:
        """Return the number of classes. If it is not known, scan the masks, and keep the result for checkpoints."""
        fitted = self.run.fitted()
        if fitted["num_classes"] is None:
            self._name_classes()
        if fitted["num_classes"] is None:
            skips = self.module.on_error == "skip"
            fitted["num_classes"] = scan.number_of_classes(self._labelled(), self.known_rules(), skips)
        return int(fitted["num_classes"])

    def class_names(self) -> list[str]:
        """Return the names of the classes, which are their numbers unless arguments or annotations give others."""
        count, fitted = self.count_classes(), self.run.fitted()
        is_open = fitted["classes"] is None and self.run.saved is None
        if is_open and (parts_in(self.module.data, plain=True) or self._may_be_drawn(self.module.masks)):
            self._name_classes()
        return list(fitted["classes"] or map(str, range(count)))

    def count_pixels(self) -> NDArray:
        """Return the number of each class's pixels in the training split."""
        rules = dataclasses.replace(self._rules, num_classes=self.count_classes())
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

    def _labelled(self) -> list[Source]:
        splits = ["train"] if self.module.data or self.module.images is not None else []
        splits += filter(self.run.splits.is_separate, ("val", "test"))
        return [member for split in splits or ["train"] for member in members(self.run.source(split))]

    def _name_classes(self) -> None:
        """Fit the classes of all splits that are annotations, so that each has one number."""
        fitted = self.run.fitted()
        if sources := [source for source in self._labelled() if isinstance(source, drawn.DrawnSource)]:
            self.label_map.check(own.given_labels for own in sources)
            names = drawn.class_names(sources, fitted["num_classes"])
            fitted.update(classes=names, num_classes=len(names))

    def _table(self, data: Any, split: str) -> Store | None:
        """Open Parquet or a Hugging Face dataset."""
        module = self.module
        pictures = {"image": module.image_key} | ({} if split == "predict" else {"mask": module.mask_key})
        skips = module.on_error == "skip"
        store, notes = self.open_store(data, split, pictures, values=module.extra_keys, may_lack_labels=skips)
        if store is not None:
            self.run.summarize(split, "\n- ".join([f"{store.place(0)}: {len(store.names):,} samples", *notes]))
        return store

    def _shards(self, data: Any, split: str) -> Shards:
        module = self.module
        plain = image_members(module, module.extra_keys, split)
        suffixes = (*plain.suffixes, ("mask", module.mask_key))
        if split == "predict":
            members = PairMembers(suffixes, plain.optional, unread=("mask",), fields=plain.fields)
        else:
            members = PairMembers(
                suffixes, plain.optional + ("mask",) * (module.on_error == "skip"), fields=plain.fields
            )
        return open_shards(module, self.run, data, split, members)

    def _pairs(self, data: Mapping[str, Any], split: str) -> Folders | drawn.DrawnSource:
        """A folder is one of mask files if it can be, as those may have annotations of any kind beside them."""
        if data.keys() == {"images", "masks"} and drawn.names_annotations(data["masks"]):
            return self._drawn(data, split)
        try:
            return self._folders(data, split)
        except DataError as error:
            if "images" not in data or not self._may_be_drawn(data.get("masks")):
                raise
            as_files = str(error)
        try:
            return self._drawn(data, split)
        except DataError as error:
            raise DataError(f"{error}\nNor can it be read as a folder of mask files: {as_files}") from None

    def _may_be_drawn(self, masks: Any) -> bool:
        return drawn.names_annotations(masks) or has_format(masks, self._request())

    def _request(self, **wishes: Any) -> Request:
        options = ReadOptions.of(self.module.encoding, None, None)
        return Request(storage_options=self.module.storage_options, options=options, **wishes)

    def _drawn(self, data: Mapping[str, Any], split: str) -> drawn.DrawnSource:
        module, origin = self.module, shown(data["masks"])
        if self.task.drawn_source is None:
            raise DataError(f"task='regression' needs files of values, but {origin} holds annotations.")
        if self._given_rules.palette or self._given_rules.mask_map:
            raise DataError(f"palette and mask_map are for mask files, but {origin} names its classes. Use label_map.")
        images, columns = Location.of_folder(data["images"], module.storage_options), module.columns or {}
        label, classes = str(columns.get("label") or ""), (self._given_rules.names or [])[1:]
        classes = [] if self._part_map else classes
        request = self._request(
            split=split, images=images, label=label, targets=["masks"], classes=classes, in_layers=True
        )
        split_columns = module.group_by, module.order_by, module.split_column
        reader = Reader(
            columns,
            None,
            module.unlisted,
            module.apply_exif,
            module.on_error,
            split_columns,
            request.targets,
            self.label_map,
        )
        unclaimed = self.not_held_out if split == "train" else None
        objects = reader.labelled(read_annotations(data["masks"], request), images, True, unclaimed)
        self.run.summarize(split, f"{origin}: {reader.summary(objects, 'objects')}")
        source = self.task.drawn_source(objects, origin, self._rules, self._part_map.then(self.label_map))
        self._part_map.check([source.given_labels], self._given_rules.names)
        source.given_labels = self._part_map.kept(source.given_labels)
        return source

    def _folders(self, data: Mapping[str, Any], split: str) -> Folders:
        fields = self._field_folders(data)
        if data.keys() - fields.keys() != {"images", "masks"}:
            raise DataError(
                f"Folders for {split} must be a dict of 'images' and 'masks', and of any names that fields= declares, "
                f"not of {list(data)}."
            )
        suffixes, skip = (self.module.image_suffix, self.module.mask_suffix), self.module.on_error == "skip"
        folders = paired_folders(data["images"], data["masks"], *suffixes, self.module.storage_options, skip, fields)
        self.run.summarize(split, f"{shown(os.fspath(data['images']))}: {folders.summary()}")
        return folders

    def _field_folders(self, data: Any) -> dict[str, Any]:
        return {name: data[name] for name in self.declared() if isinstance(data, Mapping) and name in data}

    def _unlabelled(self, data: Any) -> Store:
        if isinstance(data, Mapping) and data.get("masks") is not None:
            pairs = self._pairs(data, "predict")
            return pairs.store if isinstance(pairs, drawn.DrawnSource) else pairs
        fields = self._field_folders(data)
        data = data.get("images") if isinstance(data, Mapping) else data
        if not (fields or is_image_or_array(str(data[0] if isinstance(data, list | tuple) and data else data))):
            with contextlib.suppress(NoShardsError):
                return self._shards(data, "predict")
        if (found := find_images(data, self.module.storage_options)) is None:
            raise DataError(f"predict={shown(data)} names neither shards nor images.")
        return Folders({"image": found, **field_files(found, fields, None, self.module.storage_options)})

    def _with_known_classes(self, source: Source) -> Source:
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
        return source
