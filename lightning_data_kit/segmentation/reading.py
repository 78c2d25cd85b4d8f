"""Open images with their masks: from folders, shards, tables or annotations."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import has_format, has_validation
from lightning_data_kit.annotations.parsing import AnnotationFiles
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.annotations.stored import read_store
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.kind import Context
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.selection.groups import lookup_in
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.images.shards import image_members, open_shards
from lightning_data_kit.images.tiling import TilingKind
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.segmentation import drawn
from lightning_data_kit.segmentation.folders import PairedFolders, field_files, paired_folders
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.parts import check_numbering, with_part_map
from lightning_data_kit.segmentation.source import MaskSource, PairMembers, UnturnedImages
from lightning_data_kit.segmentation.tasks import Multiclass
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.parsed import parsed_once
from lightning_data_kit.storage.shards import Shards
from lightning_data_kit.storage.shards.finding import NoShardsError
from lightning_data_kit.storage.shards.pairing import PairingError
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.vision.folders import find_images, is_image_or_array
from lightning_data_kit.vision.shard_source import ShardSource
from lightning_data_kit.vision.sources import refuse_large_images
from lightning_data_kit.vision.stores.folders import FOLDER_CLASSES, Folders


class MaskReadingKind(TilingKind):
    """Pairs images with masks.

    Attributes:
        rules: What the arguments alone say of the masks' values, after ``label_map``.
    """

    def __init__(self, module: Any, run: Context, rules: MaskRules, label_map: Any, task: Multiclass) -> None:
        super().__init__(module, run)
        self.task = task
        self.label_map = LabelMap(label_map)
        self._given_rules, self._part_map = rules, LabelMap()
        if self.label_map and not rules.names and self.may_be_drawn(module.masks):
            self.rules = dataclasses.replace(rules, num_classes=None)  # until the annotations have named the classes
        else:
            self.rules = rules.relabeled(self.label_map)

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
            summary, count = f"label_map: {self.label_map.summary()}", self.rules.num_classes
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
        data, options = self.module.data, (self.module.storage_options, Cache(self.module.cache))
        return super().declares_validation() or (drawn.names_annotations(data) and has_validation(data, *options))

    def joined_files(self, layout: Layout) -> JoinedImages:
        check_numbering(layout, self._given_rules)
        return JoinedImages(layout)

    def read(self, data: Any, split: str) -> Source:
        if data is None:
            raise DataError("There is no training data. Give shards, or images and masks.")
        table = self._table(data, split)
        if split == "predict":
            return (ShardSource if self.module.apply_exif else UnturnedImages)(table or self._unlabeled(data))
        store = table or (self._pairs(data, split) if isinstance(data, Mapping) else self._masked_shards(data, split))
        if isinstance(store, drawn.DrawnSource):
            store.change_rules(in_parts=bool(self.tiles))
            return store
        if not self.module.apply_exif:
            raise DataError("apply_exif=False is for annotations. With mask files, remove the images' EXIF rotation.")
        if not (self.tiles or self.module.on_error == "skip"):
            refuse_large_images(ShardSource(store))  # before a scan reads their masks
        if self._part_map and self.module.task != "multiclass":
            raise DataError(f"its label_map cannot be applied to mask files under task={self.module.task!r}.")
        rules = with_part_map(self._given_rules, self._part_map).relabeled(self.label_map)
        rules = dataclasses.replace(rules, in_parts=bool(self.tiles))
        return self.task.source(store, rules)

    def _table(self, data: Any, split: str) -> Store | None:
        """Open Parquet or a Hugging Face dataset."""
        module = self.module
        pictures = {"image": module.image_key} | ({} if split == "predict" else {"mask": module.mask_key})
        skips = module.on_error == "skip"
        store, notes = self.open_store(data, split, pictures, values=module.extra_keys, may_lack_labels=skips)
        if store is not None:
            self.run.summarize(split, "\n- ".join([f"{store.place(0)}: {len(store.names):,} samples", *notes]))
        return store

    def _shards(self, data: Any, split: str, may_lack_masks: bool = False) -> Shards:
        module = self.module
        plain = image_members(module, module.extra_keys, split)
        suffixes = (*plain.suffixes, ("mask", module.mask_key))
        if split == "predict":
            members = PairMembers(suffixes, plain.optional, unread=("mask",), fields=plain.fields)
        else:
            optional = plain.optional + ("mask",) * (may_lack_masks or module.on_error == "skip")
            members = PairMembers(suffixes, optional, fields=plain.fields)
        return open_shards(module, self.run, data, split, members)

    def _masked_shards(self, data: Any, split: str) -> Shards | drawn.DrawnSource:
        """Take the masks from members of their own or else, as ``ldk shard`` writes them, from each image's JSON."""
        module = self.module
        try:
            shards, fault = self._shards(data, split), DataError(f"No sample of {shown(data)} has a mask.")
            if (shards.sizes["mask"] >= 0).any():
                return shards
        except PairingError as error:
            if (self._shards(data, split, may_lack_masks=True).sizes["mask"] >= 0).any():
                raise
            fault = error
        if module.mask_key or module.task == "regression":
            raise fault
        try:
            pictures, may_lack = {"image": module.image_key}, module.unlisted == "background"
            store, notes = self.open_store(data, split, pictures, needs_catalog=True, may_lack_labels=may_lack)
            objects = None if store is None else read_store(store, reader := self._reader(), True, Cache(module.cache))
        except DataError as error:
            raise DataError(f"{fault}\nNor can masks be drawn from JSON members: {error}") from None
        if objects is None:
            raise fault
        if module.extra_keys:
            raise DataError(f"extra_keys cannot be read from {shown(data)}, whose masks are drawn from JSON members.")
        self._refuse_mask_file_arguments(shown(data))
        reader.notes += notes
        return self._painted(objects, reader, shown(data), split)

    def _pairs(self, data: Mapping[str, Any], split: str) -> Folders | drawn.DrawnSource:
        """A folder is one of mask files if it can be, as those may have annotations of any kind beside them."""
        if data.keys() == {"images", "masks"} and drawn.names_annotations(data["masks"]):
            return self._drawn(data, split)
        try:
            return self._folders(data, split)
        except DataError as error:
            if "images" not in data or not self.may_be_drawn(data.get("masks")):
                raise
            as_files = str(error)
        try:
            return self._drawn(data, split)
        except DataError as error:
            raise DataError(f"{error}\nNor can it be read as a folder of mask files: {as_files}") from None

    def may_be_drawn(self, masks: Any) -> bool:
        return drawn.names_annotations(masks) or has_format(masks, self._request())

    def _request(self, **wishes: Any) -> Request:
        options = ReadOptions.of(self.module.encoding, None, None)
        return Request(storage_options=self.module.storage_options, options=options, **wishes)

    def _drawn(self, data: Mapping[str, Any], split: str) -> drawn.DrawnSource:
        module, origin = self.module, shown(data["masks"])
        self._refuse_mask_file_arguments(origin)
        images, columns = Location.of_folder(data["images"], module.storage_options), module.columns or {}
        label, classes = str(columns.get("label") or ""), (self._given_rules.names or [])[1:]
        classes = [] if self._part_map else classes
        request = self._request(
            split=split, images=images, label=label, targets=["masks"], classes=classes, in_layers=True
        )
        reader = self._reader()
        unclaimed = self.not_held_out if split == "train" else None
        objects = AnnotationFiles(data["masks"], request, images).source(reader, Cache(module.cache), unclaimed)
        return self._painted(objects, reader, origin, split)

    def _refuse_mask_file_arguments(self, origin: str) -> None:
        if self.task.drawn_source is None:
            raise DataError(f"task='regression' needs files of values, but {origin} holds annotations.")
        if self._given_rules.palette or self._given_rules.mask_map:
            raise DataError(f"palette and mask_map are for mask files, but {origin} names its classes. Use label_map.")

    def _reader(self) -> Reader:
        module = self.module
        split_columns = lookup_in(module.group_by), module.order_by, module.split_column
        settings = module.unlisted, module.apply_exif, module.on_error
        label_map = self._part_map.then(self.label_map)
        return Reader(module.columns or {}, None, *settings, split_columns, ["masks"], label_map)

    def _painted(self, objects: BoxSource, reader: Reader, origin: str, split: str) -> drawn.DrawnSource:
        assert self.task.drawn_source is not None
        self.run.summarize(split, f"{origin}: {reader.summary(objects, 'objects')}")
        source = self.task.drawn_source(objects, origin, self.rules, reader.label_map)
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
        paths = [images := data["images"], masks := data["masks"], *fields.values()]
        pair = functools.partial(paired_folders, images, masks, *suffixes, self.module.storage_options, skip, fields)
        arguments, classes = ("pairs", suffixes, skip, list(fields)), (PairedFolders, *FOLDER_CLASSES)
        folders = parsed_once(
            Cache(self.module.cache), paths, arguments, pair, classes, None, self.module.storage_options
        )
        self.run.summarize(split, f"{shown(os.fspath(data['images']))}: {folders.summary()}")
        return folders

    def _field_folders(self, data: Any) -> dict[str, Any]:
        return {name: data[name] for name in self.declared() if isinstance(data, Mapping) and name in data}

    def _unlabeled(self, data: Any) -> Store:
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
