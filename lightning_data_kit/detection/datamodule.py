"""`DetectionDataModule`."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from lightning_data_kit.annotations.finding import has_validation
from lightning_data_kit.detection import classes as class_lists
from lightning_data_kit.detection.batch import TargetFormat
from lightning_data_kit.detection.checks import BoxInspector
from lightning_data_kit.detection.kind import DetectionKind
from lightning_data_kit.engine.selection.splitting import is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.tiles import Tiles
from lightning_data_kit.vision.box_formats import BoxFormat
from lightning_data_kit.vision.shapes import Target


class DetectionDataModule(ImageDataModule):
    """Images and their boxes, as batches that unpack as ``images, targets`` for torchvision's detectors.

    All boxes of an image go to the same split. ``val`` and ``test`` can be other annotations, and ``predict`` a folder,
    a glob or a list of images. ``sampler="repeat_factor"`` oversamples images of rare classes. For a custom format,
    override `read`, parse your files into a DataFrame, and pass that to ``super().read``.

    Args:
        annotations: A table file or a DataFrame with a row for each box, COCO, Pascal VOC, YOLO, Darknet, KITTI, DOTA,
            or the export of LabelMe, CVAT, Label Studio, VIA, Create ML or Vertex AI. Or data that holds its images:
            WebDataset shards, Parquet, or a Hugging Face ``Dataset`` or ``DatasetDict``.
        images: The folder, zip or tar of images. By default they are looked for next to the annotations.
        targets: Extra keys for each image's target: any of ``"masks"`` (uint8 [n, H, W]), ``"keypoints"`` (float32 [n,
            K, 3]) and ``"rotated_boxes"`` (float32 [n, 5], in torchvision's CXCYWHR).
        mask_stride: The factor by which masks are downsampled. Mask R-CNN needs 1, and YOLO takes 4.
        keypoint_pairs: The keypoints that swap in a flip. By default they come from ``flip_idx`` or their names.
        val_images: The folder for separate validation annotations. By default ``images``.
        test_images: The folder for separate test annotations. By default ``images``.
        classes: The class names in label order. By default COCO's or YOLO's order, and otherwise sorted.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``. Dropping a class removes
            its boxes and keeps their images.
        background: Whether to reserve label 0 for the background, and include it in ``classes`` and ``num_classes``.
        target_format: The batch's boxes: ``"xyxy"`` or ``"xywh"`` in pixels, or ``"cxcywh"`` normalized to the output.
        columns: Column names, if they are not detected, by role (``image``, ``label``, ``box``, ``xmin``,
            ``angle``, ``image_width`` and so on), or a list of names for a file without a header.
        box_format: The table's boxes: ``"xyxy"``, ``"xywh"`` or ``"cxcywh"``, with a final ``n`` if they are normalized
            to the image size. By default it is detected.
        unlisted: ``"background"`` also trains on images that the annotations do not mention, as images without objects.
        apply_exif: ``False`` for boxes that were drawn with a tool that ignores EXIF rotation.
        aspect_grouping: Whether to batch training images of similar aspect ratio, which reduces padding.
        repeat_threshold: For ``sampler="repeat_factor"``: a class is oversampled if it occurs in less than this
            fraction of the images. By default the mean fraction over all classes.
        tiles: Cuts large images into tiles, as in ``Tiles(512)``.
        encoding: The annotation files' encoding, if it is not UTF-8.
        read_options: Options for the table reader, if it cannot detect a file's dialect.
        disk_cache_gb: The disk space, in GiB, for caching remote shards or Parquet row groups.

    Example:
        >>> dm = DetectionDataModule("labels.csv", "images/", image_size=512, batch_size=16)  # doctest: +SKIP
        >>> trainer.fit(model, datamodule=dm)  # doctest: +SKIP
    """

    def __init__(
        self,
        annotations: Any,
        images: PathLike | None = None,
        *,
        targets: Sequence[Target] = (),
        mask_stride: int = 1,
        keypoint_pairs: Sequence[tuple[int, int]] | None = None,
        val_images: PathLike | None = None,
        test_images: PathLike | None = None,
        classes: Sequence[str | int] | None = None,
        label_map: dict[Any, Any] | None = None,
        background: bool = True,
        target_format: TargetFormat = "xyxy",
        columns: dict[str, str | list[str] | None] | list[str] | None = None,
        box_format: BoxFormat | None = None,
        unlisted: Literal["ignore", "background"] = "ignore",
        apply_exif: bool = True,
        aspect_grouping: bool = False,
        repeat_threshold: float | None = None,
        encoding: str | None = None,
        read_options: dict[str, Any] | None = None,
        disk_cache_gb: float = 32,
        tiles: Tiles | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(annotations, **kwargs)
        self.images, self.val_images, self.test_images = images, val_images, test_images
        self.targets, self.mask_stride, self.keypoint_pairs = targets, mask_stride, keypoint_pairs
        self.background, self.target_format = background, target_format
        self.columns, self.box_format, self.unlisted, self.apply_exif = columns, box_format, unlisted, apply_exif
        self.aspect_grouping, self.repeat_threshold = aspect_grouping, repeat_threshold
        self.encoding, self.read_options, self.disk_cache_gb = encoding, read_options, disk_cache_gb
        self.tiles = tiles
        self._compose(DetectionKind, BoxInspector, classes=classes, label_map=label_map)
        cuts_by_default = is_auto(kwargs.get("val", "auto")) and not (self.folds or self.split_column)
        if cuts_by_default and has_validation(annotations, self.storage_options, Cache(self.cache)):
            self.val = annotations

    @property
    def classes(self) -> list[str]:
        """The class names by label, the same in every split, with the background unless ``background=False``."""
        if (classes := self._run.fitted()["classes"]) is None:
            raise DataError("The source that `read` returns has no `classes` attribute, so pass classes=.")
        return list(classes)

    @property
    def num_classes(self) -> int:
        """The length of `classes`, which is what torchvision's detectors take."""
        return len(self.classes)

    @property
    def keypoint_names(self) -> list[str]:
        """The keypoints in their order, which are numbers where the annotations have no names."""
        keypoints = cast(DetectionKind, self._run.kind).keypoints()
        return list(keypoints["names"]) if keypoints else []

    @property
    def num_keypoints(self) -> int:
        """The length of `keypoint_names`, which is what Keypoint R-CNN takes."""
        return len(self.keypoint_names)

    @property
    def category_ids(self) -> list[int]:
        """For each label, the id that COCO or YOLO annotations give its class, or -1. Otherwise the label itself."""
        return class_lists.category_ids(self.classes, self._run.fitted().get("categories", {}))
