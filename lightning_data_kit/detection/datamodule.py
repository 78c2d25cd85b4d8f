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

    Splits go by image. ``val`` and ``test`` may be further annotations, and ``predict`` a folder, a glob or a list of
    images. Beside the shared samplers there is ``sampler="repeat_factor"``, which repeats images of rare classes.
    A subclass's `read` may hand on to ours a DataFrame that it made of a format of its own.

    Args:
        annotations: A table file or a DataFrame with a row for each box, COCO, Pascal VOC, YOLO, Darknet, KITTI, DOTA,
            or the export of LabelMe, CVAT, Label Studio, VIA, Create ML or Vertex AI. Or data that holds its images:
            WebDataset shards, Parquet, or a Hugging Face ``Dataset`` or ``DatasetDict``.
        images: The folder of the images. By default that of the annotations.
        targets: What each image's target has beside boxes: any of ``"masks"`` (uint8 [n, H, W]), ``"keypoints"``
            (float32 [n, K, 3]) and ``"rotated_boxes"`` (float32 [n, 5], in torchvision's CXCYWHR).
        mask_stride: How many times smaller than the image the masks are. Mask R-CNN needs 1, and YOLO takes 4.
        keypoint_pairs: Keypoints that trade places in a mirror image, if neither ``flip_idx`` nor their names tell.
        val_images: The folder for separate validation annotations. By default ``images``.
        test_images: The folder for separate test annotations. By default ``images``.
        classes: The class names in the order of their numbers. By default COCO's or YOLO's, else sorted.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``.
            Images stay without their boxes.
        background: Keep label 0 for the background, and count it in ``classes`` and ``num_classes``.
        target_format: Pixel ``"xyxy"`` or ``"xywh"``, or ``"cxcywh"`` in fractions of the output size.
        columns: Column names, if they are not detected, by role (``image``, ``label``, ``box``, ``xmin``,
            ``angle``, ``image_width`` and so on), or a list of names for a file without a header.
        box_format: The four numbers of a box in the table, with a final ``n`` for fractions of the image's size.
        unlisted: ``"background"`` trains on the images that no row names, as images without objects.
        apply_exif: ``False`` for boxes that were drawn with a tool that ignores EXIF rotation.
        aspect_grouping: Batch training images of a similar shape, so that ``image_size=None`` pads less.
        repeat_threshold: For ``sampler="repeat_factor"``, the share of images under which a class is repeated. By
            default the mean share of the classes.
        tiles: Makes each sample a window of a large scene, as in ``Tiles(512)``.
        encoding: Of the annotation files, if it is not UTF-8.
        read_options: For the table reader, where it cannot tell a file's dialect.
        disk_cache_gb: The most GiB of remote shards, or of Parquet's row groups, to keep on this machine.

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
