"""`SegmentationDataModule`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from lightning_data_kit.annotations.finding import has_validation
from lightning_data_kit.engine.arguments import check_choice
from lightning_data_kit.engine.selection.splitting import is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.images.shards import checked_extra_keys
from lightning_data_kit.segmentation.checks import MaskInspector
from lightning_data_kit.segmentation.drawn import names_annotations
from lightning_data_kit.segmentation.kind import SegmentationKind
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.tasks import TASKS, TaskName
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.storage.shards import ShardsArgument
from lightning_data_kit.tiles import Tiles
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX


class SegmentationDataModule(ImageDataModule):
    """Images with masks, from WebDataset shards, folders or annotations, as batches of ``images, masks``.

    ``val`` and ``test`` can be other shards, or folders as ``{"images": ..., "masks": ...}``. ``predict`` can be
    either of those, or a folder, a glob or a list of images.

    Args:
        shards: A tar, a folder of tars, a glob, a brace pattern, an fsspec URL, or a list of those. Or Parquet with
            embedded images, a Hugging Face ``Dataset`` or ``DatasetDict``, or arrays as ``(X, y)``. Or a dict of
            folders: ``"images"``, ``"masks"``, and one for each name in ``fields``.
        images: In place of ``shards``, a folder of images, a zip or tar of one, or a single scene.
        masks: The folder of their masks, which may be the same one. Or annotations with polygons or run lengths,
            such as COCO JSON, a folder of LabelMe files, or Kaggle's CSV.
        task: ``"multiclass"`` gives int64 masks of [B, H, W]. ``"binary"``, ``"multilabel"`` and ``"regression"`` give
            float32 masks of [B, C, H, W], whose valid pixels are in ``batch.pixel_mask``.
        num_classes: The number of classes. By default that of ``classes`` or ``palette``, or else found by a scan.
        classes: The class names, in the order of their numbers.
        palette: For color masks, each class's (red, green, blue), in class order.
        mask_map: Renumbers mask values, or the palette's classes, as in ``{7: 0, 8: 1}``. Other values are unchanged.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``. A dropped class becomes
            ``ignore_index``. ``classes`` and ``num_classes`` then describe the masks before this map.
        ignore_index: The mask value of padding and other pixels that the loss should ignore. For regression, 255 is an
            ordinary value unless you pass ``mask_map={255: 255}``.
        image_key: The image's suffix in a shard, such as ``"left.jpg"``, or its column. By default it is detected.
        mask_key: The same for the mask, such as ``"fine.png"``.
        extra_keys: Other shard members to put in ``batch.extras``, such as ``"json"``.
        disk_cache_gb: The disk space, in GiB, for caching remote shards. ``cache=False`` turns that cache off.
        image_suffix: The suffix of the image file names in a folder, such as ``"_leftImg8bit"``.
        mask_suffix: The same for the masks, such as ``"_gtFine_labelIds"``.
        columns: For annotations in a table, the columns that are not detected, by role (``image``, ``label``,
            ``polygon``, ``rle`` or ``rle_rows``).
        tiles: Cuts large images into tiles, as in ``Tiles(512)``.
        unlisted: ``"background"`` also trains on images that the annotations do not mention, as images without objects.
        apply_exif: ``False`` for annotations that were drawn with a tool that ignores EXIF rotation.
        encoding: The annotation files' encoding, if it is not UTF-8.

    Example:
        >>> dm = SegmentationDataModule("s3://bucket/train/*.tar", num_classes=19, image_size=512)  # doctest: +SKIP
        >>> images, masks = next(iter(dm.train_dataloader()))  # doctest: +SKIP
    """

    _kind: SegmentationKind

    def __init__(
        self,
        shards: ShardsArgument | Any = None,
        images: PathLike | None = None,
        masks: Any = None,
        *,
        task: TaskName = "multiclass",
        num_classes: int | None = None,
        classes: Sequence[str] | None = None,
        palette: Sequence[Sequence[int]] | None = None,
        mask_map: dict[int, int] | None = None,
        label_map: dict[Any, Any] | None = None,
        ignore_index: int = DEFAULT_IGNORE_INDEX,
        image_key: str | None = None,
        mask_key: str | None = None,
        extra_keys: Sequence[str] = (),
        disk_cache_gb: float = 32,
        image_suffix: str | None = None,
        mask_suffix: str | None = None,
        columns: dict[str, str | list[str] | None] | None = None,
        unlisted: Literal["ignore", "background"] = "ignore",
        tiles: Tiles | None = None,
        apply_exif: bool = True,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(shards, **kwargs)
        self.images, self.masks, self.palette, self.mask_map = images, masks, palette, mask_map
        check_choice("task", task, tuple(TASKS))
        chosen = TASKS[task](ignore_index, mask_map)
        self.task, self.ignore_index, self.mask_key = task, ignore_index, mask_key
        self.image_suffix, self.mask_suffix = image_suffix, mask_suffix
        self.columns, self.unlisted, self.apply_exif, self.encoding = columns, unlisted, apply_exif, encoding
        if (images is None) != (masks is None) or (shards and images is not None):
            raise DataError("Give either shards, or both images and masks. Images without masks go in predict.")
        self.image_key, self.extra_keys, self.disk_cache_gb = image_key, checked_extra_keys(extra_keys), disk_cache_gb
        self.tiles = tiles
        rules = chosen.rules(num_classes, classes, palette, mask_map)
        self._compose(SegmentationKind, MaskInspector, rules=rules, label_map=label_map, task=chosen)
        cuts_by_default = is_auto(kwargs.get("val", "auto")) and not (self.folds or self.split_column)
        if (
            cuts_by_default
            and names_annotations(masks)
            and has_validation(masks, self.storage_options, Cache(self.cache))
        ):
            self.val = masks

    @property
    def num_classes(self) -> int:
        """The number of output channels that a model needs. If that is not known, the first use scans the masks."""
        return self._kind.count_classes() if self.task == "multiclass" else len(self.classes)

    @property
    def classes(self) -> list[str]:
        """Each output channel's class name, or its number as text if none were given."""
        return self._kind.task.outputs(self._kind)

    @property
    def mask_rules(self) -> MaskRules:
        """How mask values map to classes, as far as is known. Reading this does not scan the masks."""
        return self._kind.known_rules()

    def class_frequencies(self) -> torch.Tensor:
        """Return each class's fraction of the training split's labeled pixels, as float32. The result is cached."""
        shares = self._kind.task.frequencies(self._kind, self.on_error == "skip")
        return torch.tensor(shares, dtype=torch.float32)
