"""`SegmentationDataModule`."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.prediction_writer import Predicted
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.images.shard_datamodule import ShardDataModule
from lightning_data_kit.order.orders import listed
from lightning_data_kit.segmentation import scan
from lightning_data_kit.segmentation.batch import MaskPacker
from lightning_data_kit.segmentation.checks import MaskInspector
from lightning_data_kit.segmentation.folders import Folders, paired_folders
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.predictions import predicted
from lightning_data_kit.segmentation.source import MaskSource, PairMembers
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.storage.shards import Members, ShardsArgument
from lightning_data_kit.storage.shards.finding import NoShardsError
from lightning_data_kit.vision.batch import Packer
from lightning_data_kit.vision.folders import find_images, is_image_name
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.shard_source import ShardSource, Store
from lightning_data_kit.vision.transforms.augment import DEFAULT_IGNORE_INDEX


class SegmentationDataModule(ShardDataModule):
    """Images with masks, from WebDataset shards or from folders, as batches that unpack as ``images, masks``.

    ``val`` and ``test`` may be further shards, or folders as ``{"images": ..., "masks": ...}``. ``predict`` may be
    either of those, or a folder, a glob or a list of images.

    Args:
        shards: A tar, a folder of tars, a glob, a brace pattern, an fsspec URL, or a list of those.
        images: In place of ``shards``, a folder of images, or a zip or tar of one.
        masks: The folder of their masks, which may be the same one.
        num_classes: The number of classes. By default that of ``classes`` or ``palette``, or else found by a scan.
        classes: The class names, in the order of their numbers.
        palette: For colour masks, each class's (red, green, blue), in class order.
        mask_map: Renumbers the masks' values, or the palette's classes. Those that it lacks stay as they are.
        ignore_index: The value of pixels that no loss should count, such as padding.
        mask_key: What the mask's name ends in within a shard, such as ``"fine.png"``. By default a usual name.
        image_suffix: What the images' names end in within a folder, such as ``"_leftImg8bit"``.
        mask_suffix: The same for the masks, such as ``"_gtFine_labelIds"``.
    """

    _inspector = MaskInspector
    _fixed_arguments = ShardDataModule._fixed_arguments | {
        "num_classes",
        "classes",
        "palette",
        "mask_map",
        "ignore_index",
    }

    def __init__(
        self,
        shards: ShardsArgument | None = None,
        images: PathLike | None = None,
        masks: PathLike | None = None,
        *,
        num_classes: int | None = None,
        classes: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        mask_map: dict[int, int] | None = None,
        ignore_index: int = DEFAULT_IGNORE_INDEX,
        mask_key: str | None = None,
        image_suffix: str | None = None,
        mask_suffix: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(shards, **kwargs)
        self.images, self.masks, self.palette, self.mask_map = images, masks, palette, mask_map
        self.ignore_index, self.mask_key = ignore_index, mask_key
        self.image_suffix, self.mask_suffix = image_suffix, mask_suffix
        if (images is None) != (masks is None) or (shards and images is not None):
            raise DataError("Give either shards, or both images and masks. Images without masks go in predict.")
        self._rules = MaskRules.of(num_classes, classes, palette, mask_map, ignore_index)

    @property
    def num_classes(self) -> int:
        """The number of classes. If it was not given, the first use scans the masks, and the result is cached."""
        if self._learned["num_classes"] is None:
            splits = [split for split in ("train", "val", "test") if self._has_own_masks(split)] or ["train"]
            sources = [self._source(split) for split in splits]
            self._learned["num_classes"] = scan.number_of_classes(sources, self.mask_rules, self.on_error == "skip")
        return int(self._learned["num_classes"])

    @property
    def classes(self) -> list[str]:
        """The class names, or their numbers as text if none were given."""
        return list(self._learned["classes"] or map(str, range(self.num_classes)))

    @property
    def mask_rules(self) -> MaskRules:
        """What the masks' values mean, by the arguments and by a scan or checkpoint so far. This starts no scan."""
        learned = self._learned
        return dataclasses.replace(self._rules, num_classes=learned["num_classes"], names=learned["classes"])

    def class_frequencies(self) -> torch.Tensor:
        """Return each class's share of the training split's labelled pixels, as float32. The scan is cached."""
        rules = dataclasses.replace(self._rules, num_classes=self.num_classes)
        source, ids = self._part("train")
        counts = scan.count_classes(self._with_known_classes(source), listed(ids), rules, self.on_error == "skip")
        return torch.tensor(counts.pixels / max(counts.pixels.sum(), 1), dtype=torch.float32)

    def read(self, data: Any) -> Source:
        """Return the images and masks of some shards, or of a dict of the folders ``images`` and ``masks``."""
        if data is None:
            raise DataError("There is no training data. Give shards, or images and masks.")
        if self._reading == "predict":
            return ShardSource(self._unlabelled(data))
        source = MaskSource(self._folders(data) if isinstance(data, Mapping) else self.open_shards(data), self._rules)
        source.change_rules(is_binary=scan.is_binary(source), numberings=scan.numberings(source))
        return source

    def _argument(self, split: str) -> Any:
        if split == "train" and self.images is not None:
            return {"images": self.images, "masks": self.masks}
        data = super()._argument(split)
        is_pair = self.images is not None and split != "predict" and isinstance(data, list | tuple) and len(data) == 2
        return dict(zip(("images", "masks"), data, strict=True)) if is_pair else data

    def _folders(self, data: Mapping[str, Any]) -> Folders:
        if data.keys() != {"images", "masks"}:
            raise DataError(f"Folders for {self._reading} must be a dict of 'images' and 'masks', not of {list(data)}.")
        suffixes, skip = (self.image_suffix, self.mask_suffix), self.on_error == "skip"
        folders = paired_folders(data["images"], data["masks"], *suffixes, self.storage_options, skip)
        self._summarize(self._reading, f"{shown(os.fspath(data['images']))}: {folders.summary()}")
        return folders

    def _unlabelled(self, data: Any) -> Store:
        if isinstance(data, Mapping) and data.get("masks") is not None:
            return self._folders(data)
        data = data.get("images") if isinstance(data, Mapping) else data
        if not is_image_name(str(data[0] if isinstance(data, list | tuple) and data else data)):
            with contextlib.suppress(NoShardsError):
                return self.open_shards(data)
        if (found := find_images(data, self.storage_options)) is None:
            raise DataError(f"predict={shown(data)} names neither shards nor images.")
        return Folders({"image": found})

    def _members(self, keys: list[str]) -> Members:
        plain = super()._members(keys)
        suffixes = (*plain.suffixes, ("mask", self.mask_key))
        if self._reading == "predict":
            return PairMembers(suffixes, plain.optional, unread=("mask",))
        return PairMembers(suffixes, ("mask",) if self.on_error == "skip" else ())

    def _has_own_masks(self, split: str) -> bool:
        return bool(self._argument(split)) if split == "train" else self._parts.is_separate(split)

    def _with_known_classes(self, source: Source) -> Source:
        """Have a source check its masks against a number of classes that a scan or a checkpoint has brought."""
        if isinstance(source, MaskSource):
            source.change_rules(num_classes=self._learned["num_classes"])
        return source

    def _learn(self) -> State:
        return {"num_classes": self._rules.num_classes, "classes": self._rules.names}

    def _adopt(self, learned: State) -> None:
        given = self._learn()
        for name, saved in learned.items():
            if saved is not None and given[name] not in (None, saved):
                raise ResumeError(f"The checkpoint has {name}={saved}, but the arguments give {given[name]}.")
        known = self._learned
        super()._adopt({name: known[name] if saved is None else saved for name, saved in learned.items()})

    def _predicted(self, batch: Any, output: Any, suffix: str) -> Predicted:
        return predicted(batch, output, suffix)

    def _packer(self) -> Packer:
        return MaskPacker(Normalization.of(self.normalize), self._canvas(), self.mask_rules)

    def _assembler(self, recipe: Recipe) -> Assembler:
        self._with_known_classes(recipe.part.source)
        return super()._assembler(recipe)
