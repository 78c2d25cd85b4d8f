"""`DetectionDataModule`."""

import os
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import PIL.Image
from lightning.pytorch.utilities import rank_zero_info

from lightning_data_kit.detection import classes as class_lists
from lightning_data_kit.detection.batch import DetectionPacker, TargetFormat
from lightning_data_kit.detection.formats import BoxFormat
from lightning_data_kit.detection.reading import Reader, Reading
from lightning_data_kit.detection.source import BoxSource
from lightning_data_kit.engine import sources
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.assembler import Assembler, Recipe
from lightning_data_kit.engine.sources import Part, Source
from lightning_data_kit.engine.state import State
from lightning_data_kit.errors import DataError, ResumeError, first_few
from lightning_data_kit.order import samplers
from lightning_data_kit.order.orders import Order, listed
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.vision import drawing
from lightning_data_kit.vision.batch import Packer
from lightning_data_kit.vision.datamodule import ImageDataModule
from lightning_data_kit.vision.folders import find_images
from lightning_data_kit.vision.normalization import Normalization

_ASPECT_BINS = 2.0 ** np.linspace(-1, 1, 7)


class DetectionDataModule(ImageDataModule):
    """Images and a table of boxes, as batches that unpack as ``images, targets`` for torchvision's detectors.

    Splits go by image. ``val`` and ``test`` may be further annotations, and ``predict`` a folder, a glob or a list of
    images. Beside the shared samplers there is ``sampler="repeat_factor"``, which repeats images of rare classes.

    Args:
        annotations: A table file or a DataFrame with a row for each box. An empty box means an image without any.
        images: The folder of the images. By default that of the annotations.
        val_images: The folder for separate validation annotations. By default ``images``.
        test_images: The folder for separate test annotations. By default ``images``.
        classes: The class names in the order of their numbers. By default those in the annotations, sorted.
        background: Keep label 0 for the background, and count it in ``classes`` and ``num_classes``.
        target_format: Pixel ``"xyxy"`` or ``"xywh"``, or ``"cxcywh"`` in fractions of the output size.
        columns: The columns that the header does not give away, by role (``image``, ``label``, ``box``, ``xmin``,
            ``image_width`` and so on), or a list of names for a file without a header.
        box_format: The four numbers of a box in the table, with a final ``n`` for fractions of the image's size.
        unlisted: ``"background"`` trains on the images that no row names, as images without objects.
        apply_exif: ``False`` for boxes that were drawn with a tool that ignores EXIF rotation.
        aspect_grouping: Batch training images of a similar shape, so that ``image_size=None`` pads less.
        repeat_threshold: For ``sampler="repeat_factor"``, the share of images under which a class is repeated. By
            default the mean share of the classes.
        encoding: Of the annotation files, if it is not UTF-8.
        read_options: For the table reader, where it cannot tell a file's dialect.
    """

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
            has_own = background and len(classes) and str(classes[0]).strip("_").casefold() == "background"
            self._given_classes = class_lists.numbered(classes, background and not has_own)
        check_choice("target_format", target_format, get_args(TargetFormat))
        check_choice("box_format", box_format, (None, *get_args(BoxFormat)))
        check_choice("unlisted", unlisted, ("ignore", "background"))
        if aspect_grouping and self.batch_sampler is not None:
            raise DataError(
                "aspect_grouping contradicts batch_sampler, which makes the batches. Leave one of them out."
            )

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

    def read(self, data: Any) -> Source:
        """Return the images and boxes of a table. A subclass may hand on a DataFrame that it made of its own format."""
        split = self._reading
        reader = Reader(
            self.columns,
            self.box_format,
            self.unlisted,
            self.apply_exif,
            self.on_error == "skip",
            (self.group_by, self.order_by, self.split_column),
            {"storage_options": self.storage_options, "encoding": self.encoding, "read_options": self.read_options},
        )
        found = find_images(data, self.storage_options) if split == "predict" else None
        source, notes = reader.unlabelled(*found) if found else self._read_table(reader, data, split)
        counts = f"{len(source):,} images" + (f", {len(source.boxes):,} boxes" if not found else "")
        names = ", ".join(class_lists.sorted_classes(source.classes)[:8]) + ", ..." * (len(source.classes) > 8)
        rank_zero_info("\n- ".join([f"{shown(self._argument(split))}: {counts}{f' of {names}' * bool(names)}", *notes]))
        return source

    def preview(
        self, split: str = "train", *, epoch: int = 0, step: int = 0, path: PathLike | None = None
    ) -> PIL.Image.Image:
        """Draw the very batch that the model gets at a step, with its boxes, and write it to ``path`` if given."""
        batch, classes = self.loader(split).batch_at(epoch, step), self._learned["classes"]

        def overlay(picture: PIL.Image.Image, number: int, zoom: float) -> None:
            labels = batch.targets[number]["labels"].tolist()
            names = [classes[label] if classes else str(label) for label in labels]
            drawing.draw_boxes(picture, batch.corners(batch.targets[number]["boxes"]) * zoom, labels, names)

        page = drawing.sheet(batch, overlay)
        if path is not None:
            page.save(path)
        return page

    def _read_table(self, reader: Reader, data: Any, split: str) -> Reading:
        table, beside = reader.table(data)
        if beside is None and isinstance(path := self._argument(split), str | os.PathLike):
            own = Location.of(path, self.storage_options)
            beside = own if own.is_folder() else own.parent
        folder = {"val": self.val_images, "test": self.test_images}.get(split) or self.images
        images = None if folder is None else Location.of(folder, self.storage_options)
        unclaimed = self._not_held_out if split == "train" else None
        return reader.labelled(table, images, beside, need_boxes=split != "predict", unclaimed=unclaimed)

    def _read(self, split: str, data: Any) -> Source:
        outer, self._reading = self._reading, split  # reading one split may read another
        try:
            source = self.read(data)
        finally:
            self._reading = outer
        if self._given_classes is not None and split != "predict":
            class_lists.check_known(source, self._given_classes, "classes=")
        return source

    def _held_out(self) -> dict[str, BoxSource]:
        """Return the separate validation and test data."""
        found = {split: self._source(split) for split in ("val", "test") if self._parts.is_separate(split)}
        return {split: source for split, source in found.items() if isinstance(source, BoxSource)}

    def _not_held_out(self, root: Location, names: list[str]) -> list[str]:
        held_out = {path for source in self._held_out().values() for path in source.paths()}
        return [name for name, path in zip(names, root.resolved(names), strict=True) if path not in held_out]

    def _check_overlap(self) -> None:
        """Refuse held-out annotations that name training images, unless they are, on purpose, the very same data."""
        train = self._part("train")
        if not isinstance(train.source, BoxSource) or not (held_out := self._held_out()):
            return
        paths = train.source.paths()
        trained = {paths[index] for index in listed(train.ids).tolist()}
        for split, source in held_out.items():
            shared = [name for name, path in zip(source.names, source.paths(), strict=True) if path in trained]
            if shared and source.fingerprint != train.source.fingerprint:
                raise DataError(
                    f"{len(shared):,} images of {split}={shown(self._argument(split))} are also trained on:"
                    f"{first_few(shared, len(shared))}\nRemove them from one of the tables. If they are other images "
                    f"of the same names, pass {split}_images=."
                )

    def _learn(self) -> State:
        self._check_overlap()
        classes = self._given_classes
        if classes is None:
            labelled = [self._source(s) for s in ("train", "val", "test") if s == "train" or self._parts.is_separate(s)]
            if all(hasattr(source, "classes") for source in labelled):
                names = class_lists.sorted_classes(name for source in labelled for name in source.classes)  # type: ignore[attr-defined]
                classes = class_lists.numbered(names, self.background)
        return {"classes": classes}

    def _adopt(self, learned: State) -> None:
        saved, given = learned["classes"], self._given_classes
        if saved is not None and given not in (None, saved):
            raise ResumeError(f"The checkpoint's classes are {saved}, but classes= gives {given}. Leave classes out.")
        super()._adopt(learned)

    def _read_stage(self, stage: Any) -> None:
        super()._read_stage(stage)
        if stage == "fit":
            self._learned  # noqa: B018

    def _packer(self) -> Packer:
        return DetectionPacker(Normalization.of(self.normalize), self._canvas(), self.target_format)

    def _assembler(self, recipe: Recipe) -> Assembler:
        if (classes := self._learned["classes"]) is not None:
            class_lists.check_known(recipe.part.source, classes, "the checkpoint")
        return class_lists.DetectionAssembler(recipe, self._image_recipe(recipe), classes)

    def _training_order(self, part: Part, epoch: int, key: int, size: int) -> Order | Batches:
        order: Any
        if isinstance(self.sampler, str) and self.sampler == "repeat_factor":
            ids = listed(part.ids)
            labels = sources.labels_of(part.source, True, "sampler='repeat_factor'").among(ids)
            factors = samplers.repeat_factors(labels, len(ids), self.repeat_threshold)
            order = samplers.weighted(ids, factors, round(factors.sum()), key)
        else:
            order = super()._training_order(part, epoch, key, size)
        if not self.aspect_grouping:
            return order
        if (sizes := getattr(part.source, "sizes", None)) is None:
            raise DataError("aspect_grouping needs the source's `sizes`: the (height, width) of each image.")
        heights, widths = np.asarray(sizes).T
        return samplers.bucketed(order, np.digitize(widths / heights, _ASPECT_BINS), size, key)
