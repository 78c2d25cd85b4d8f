"""`DetectionDataModule`."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations.contents import Annotations, Request
from lightning_data_kit.annotations.finding import has_validation, read_annotations
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.detection import classes as class_lists
from lightning_data_kit.detection import overlap
from lightning_data_kit.detection.assembler import DetectionAssembler
from lightning_data_kit.detection.batch import DetectionPacker, TargetFormat
from lightning_data_kit.detection.checks import BoxInspector
from lightning_data_kit.detection.predictions import predicted
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.prediction_writer import Predicted
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splitting import is_auto
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.order import samplers
from lightning_data_kit.order.orders import Order, listed
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.vision.batch import Packer
from lightning_data_kit.vision.box_formats import BoxFormat
from lightning_data_kit.vision.folders import find_images
from lightning_data_kit.vision.normalization import Normalization

_ASPECT_BINS = 2.0 ** np.linspace(-1, 1, 7)


class DetectionDataModule(ImageDataModule):
    """Images and their boxes, as batches that unpack as ``images, targets`` for torchvision's detectors.

    Splits go by image. ``val`` and ``test`` may be further annotations, and ``predict`` a folder, a glob or a list of
    images. Beside the shared samplers there is ``sampler="repeat_factor"``, which repeats images of rare classes.

    Args:
        annotations: A table file or a DataFrame with a row for each box, COCO JSON, a folder of Pascal VOC XML, the
            YAML of a YOLO dataset, or the CSV of VIA, Label Studio or Vertex AI.
        images: The folder of the images. By default that of the annotations.
        val_images: The folder for separate validation annotations. By default ``images``.
        test_images: The folder for separate test annotations. By default ``images``.
        classes: The class names in the order of their numbers. By default COCO's or YOLO's, else sorted.
        background: Keep label 0 for the background, and count it in ``classes`` and ``num_classes``.
        target_format: Pixel ``"xyxy"`` or ``"xywh"``, or ``"cxcywh"`` in fractions of the output size.
        columns: The columns that the header does not give away, by role (``image``, ``label``, ``box``, ``xmin``,
            ``angle``, ``image_width`` and so on), or a list of names for a file without a header.
        box_format: The four numbers of a box in the table, with a final ``n`` for fractions of the image's size.
        unlisted: ``"background"`` trains on the images that no row names, as images without objects.
        apply_exif: ``False`` for boxes that were drawn with a tool that ignores EXIF rotation.
        aspect_grouping: Batch training images of a similar shape, so that ``image_size=None`` pads less.
        repeat_threshold: For ``sampler="repeat_factor"``, the share of images under which a class is repeated. By
            default the mean share of the classes.
        encoding: Of the annotation files, if it is not UTF-8.
        read_options: For the table reader, where it cannot tell a file's dialect.
    """

    _inspector = BoxInspector
    _loading_arguments = ImageDataModule._loading_arguments | {"target_format", "aspect_grouping", "repeat_threshold"}
    _fixed_arguments = frozenset({"annotations", "classes", "background"})

    def __init__(
        self,
        annotations: Any,
        images: PathLike | None = None,
        *,
        val_images: PathLike | None = None,
        test_images: PathLike | None = None,
        classes: Sequence[str | int] | None = None,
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
        **kwargs: Any,
    ) -> None:
        super().__init__(annotations, **kwargs)
        self.images, self.val_images, self.test_images = images, val_images, test_images
        self.background, self.target_format = background, target_format
        self.columns, self.box_format, self.unlisted, self.apply_exif = columns, box_format, unlisted, apply_exif
        self.aspect_grouping, self.repeat_threshold = aspect_grouping, repeat_threshold
        self.encoding, self.read_options = encoding, read_options
        self._reading = "train"
        self._given_classes = None
        if classes is not None:
            has_own = background and any(map(class_lists.is_background, class_lists.numbered(classes, False)[:1]))
            self._given_classes = class_lists.numbered(classes, background and not has_own)
        DetectionDataModule._check_own_arguments(self)
        cuts_by_default = is_auto(kwargs.get("val", "auto")) and not (self.folds or self.split_column)
        if cuts_by_default and has_validation(annotations, self.storage_options):
            self.val = annotations

    @property
    def classes(self) -> list[str]:
        """The class names by label, the same in every split, with the background unless ``background=False``."""
        if (classes := self._learned["classes"]) is None:
            raise DataError("The source that `read` returns has no `classes` attribute, so pass classes=.")
        return list(classes)

    @property
    def num_classes(self) -> int:
        """The length of `classes`, which is what torchvision's detectors take."""
        return len(self.classes)

    @property
    def category_ids(self) -> list[int]:
        """For each label, the id that COCO or YOLO annotations give its class, or -1. Otherwise the label itself."""
        return class_lists.category_ids(self.classes, self._learned.get("categories", {}))

    def read(self, data: Any) -> Source:
        """Return the images and boxes of a table. A subclass may hand on a DataFrame that it made of its own format."""
        split = self._reading
        by_role = self.columns if isinstance(self.columns, Mapping) else {}
        split_columns = self.group_by, self.order_by, self.split_column
        reader = Reader(by_role, self.box_format, self.unlisted, self.apply_exif, self.on_error, split_columns)
        if split == "predict" and (found := find_images(data, self.storage_options)):
            source = reader.unlabelled(*found)
        else:
            images = self._images_of(split) or self._images_of("train")
            unclaimed = self._not_held_out if split == "train" else None
            annotations = self._annotations(data, split, str(by_role.get("label") or ""))
            source = reader.labelled(annotations, images, split != "predict", unclaimed)
        self._summarize(split, f"{shown(self._argument(split))}: {reader.summary(source)}")
        return source

    def _check_own_arguments(self) -> None:
        super()._check_own_arguments()
        check_choice("target_format", self.target_format, get_args(TargetFormat))
        check_choice("box_format", self.box_format, (None, *get_args(BoxFormat)))
        check_choice("unlisted", self.unlisted, ("ignore", "background"))
        for name in ("images", "val_images", "test_images"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise DataError(f"{name}={shown(getattr(self, name))} must be the path or URL of one folder.")
        if not isinstance(self.columns, Mapping | Sequence | None):
            raise DataError(f"columns={shown(self.columns)} must be a dict of columns by role, or a list of names.")
        if self.aspect_grouping and self.batch_sampler is not None:
            raise DataError(
                "aspect_grouping contradicts batch_sampler, which makes the batches. Leave one of them out."
            )

    def _images_of(self, split: str) -> Location | None:
        folder = {"val": self.val_images, "test": self.test_images}.get(split, self.images)
        return Location.of_folder(folder, self.storage_options) if folder else None

    def _annotations(self, data: Any, split: str, label: str) -> Annotations:
        names = None if isinstance(self.columns, Mapping) else self.columns
        options = ReadOptions.of(self.encoding, names, self.read_options)
        request = Request(split, self.storage_options, options, self._images_of(split), label, self.box_format)
        annotations = read_annotations(data, request)
        if annotations.folder is None and isinstance(path := self._argument(split), str | os.PathLike):
            own = Location.of(path, self.storage_options)  # which a subclass has read itself
            annotations.folder = own if own.is_folder() else own.parent
        return annotations

    def _read(self, split: str, data: Any) -> Source:
        outer, self._reading = self._reading, split  # reading one split may read another
        try:
            source = self.read(data)
        finally:
            self._reading = outer
        if self._given_classes is not None and split != "predict":
            class_lists.check_known(source, self._given_classes, "classes=")
        return source

    def _held_out(self, splits: Sequence[str] = ("val", "test")) -> dict[str, BoxSource]:
        """Return the separate validation and test data."""
        found = {split: self._source(split) for split in splits if self._parts.is_separate(split)}
        return {split: source for split, source in found.items() if isinstance(source, BoxSource)}

    def _not_held_out(self, root: Location, names: list[str]) -> list[str]:
        return overlap.not_held_out(root, names, self._held_out().values())

    def _check_overlap(self, splits: Sequence[str] = ("val", "test")) -> None:
        if isinstance(train := self._source("train"), BoxSource):
            ids = listed(self._part("train").ids)
            for split, source in self._held_out(splits).items():
                overlap.check_apart(train, ids, source, split, shown(self._argument(split)))

    def _learn(self) -> State:
        self._check_overlap()
        classes = self._given_classes
        labelled = [self._source(s) for s in ("train", "val", "test") if s == "train" or self._parts.is_separate(s)]
        if classes is None and all(hasattr(source, "classes") for source in labelled):
            classes = class_lists.numbered(class_lists.found_in(labelled, self.background), self.background)
        own_ids = (getattr(source, "categories", {}) for source in reversed(labelled))
        categories = {name: number for own in own_ids for name, number in own.items()}
        return {"classes": classes, "categories": categories, "background": self.background}

    def _adopt(self, learned: State) -> None:
        saved, given = learned["classes"], self._given_classes
        if saved is not None and given not in (None, saved):
            raise ResumeError(f"The checkpoint's classes are {saved}, but classes= gives {given}. Leave classes out.")
        if given is None and learned.get("background", self.background) != self.background:
            raise ResumeError(f"The checkpoint's labels are numbered with background={not self.background}. Pass that.")
        super()._adopt(learned)

    def _read_stage(self, stage: Any) -> None:
        super()._read_stage(stage)
        if stage == "fit":
            self._learned  # noqa: B018

    def _packer(self) -> Packer:
        return DetectionPacker(
            Normalization.of(self.normalize), self._canvas(), self.target_format, self._category_ids_of()
        )

    def _category_ids_of(self, source: Source | None = None) -> NDArray[np.int64] | None:
        """Return each label's category id, as a split's own file has them if it lists any."""
        classes, categories = self._learned["classes"], self._learned.get("categories", {})
        categories = getattr(source, "categories", {}) or categories
        return np.array(class_lists.category_ids(classes, categories)) if classes else None

    def _predicted(self, batch: Any, output: Any, suffix: str) -> Predicted:
        return predicted(batch, output, self._learned["classes"], suffix)

    def _has_training_files(self) -> bool:
        try:
            self._part("train")
        except (DataError, OSError):
            return False
        return True

    def _assembler(self, recipe: Recipe) -> Assembler:
        held_out = recipe.split in ("val", "test") and self._parts.is_separate(recipe.split)
        if held_out and self._saved is not None and self._has_training_files():  # a checkpoint has replaced `_learn`
            self._check_overlap([recipe.split])
        if (classes := self._learned["classes"]) is not None:
            class_lists.check_known(recipe.part.source, classes, "the checkpoint")
        images = self._image_recipe(recipe)
        packer = dataclasses.replace(images.packer, category_ids=self._category_ids_of(recipe.part.source))  # type: ignore[call-arg]
        return DetectionAssembler(recipe, images._replace(packer=packer), classes)

    def _training_order(self, part: Split, epoch: int, key: int, size: int) -> Order | Batches:
        order: Any
        if isinstance(self.sampler, str) and self.sampler == "repeat_factor":
            ids = listed(part.ids)
            labels = sources.labels_of(part.source, True, "sampler='repeat_factor'").among(ids)
            factors = samplers.repeat_factors(labels, len(ids), self.repeat_threshold)
            order = samplers.weighted(ids, factors, math.ceil(factors.sum()), key)
        else:
            order = super()._training_order(part, epoch, key, size)
        if not self.aspect_grouping:
            return order
        if (sizes := getattr(part.source, "sizes", None)) is None:
            raise DataError("aspect_grouping needs the source's `sizes`: the (height, width) of each image.")
        heights, widths = np.asarray(sizes).T
        return samplers.bucketed(order, np.digitize(widths / heights, _ASPECT_BINS), size, key)
