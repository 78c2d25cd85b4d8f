"""The kind of data whose samples are images with classes or regression targets."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from lightning_data_kit.classification import folders, predictions
from lightning_data_kit.classification.batch import ClassificationBatch, ViewsBatch
from lightning_data_kit.classification.mixing import LabelMixing
from lightning_data_kit.classification.parts import JoinedLabeledImages
from lightning_data_kit.classification.pipelines import CappedPipeline, CroppingPipeline, Interpolation
from lightning_data_kit.classification.reading import ClassificationReader, top_level
from lightning_data_kit.classification.sizes import DEFAULT_SIDE, check_default_size
from lightning_data_kit.classification.source import LabeledImages
from lightning_data_kit.classification.targets import ClassTargets, EncodeLabel, NumberTargets, Task
from lightning_data_kit.classification.views import View, ViewsAssembler, checked_views
from lightning_data_kit.engine.arguments import check_choice, shown
from lightning_data_kit.engine.kind import Context, overrides
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import Part, parts_in
from lightning_data_kit.engine.parts.reading import held_out_parts
from lightning_data_kit.engine.predicted import Predicted, as_columns
from lightning_data_kit.engine.probabilities import Probabilities, no_classes_error
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabeling import FoundLabels, SplitsWithoutDropped
from lightning_data_kit.engine.selection import sampling
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import Splits, argument_of
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError, ResumeError, some_of
from lightning_data_kit.images.assembler import ImageAssembler, planned_augment
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.labels.classes import given_classes, is_same_list
from lightning_data_kit.labels.mapping import LabelMap, refuse_without_classes
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline
from lightning_data_kit.vision.transforms.resizing import CenterCrop


class ClassificationKind(ImageKind):
    """Reads labeled images from any store, fits the list of classes, and mixes or multiplies training samples."""

    loading_arguments = ImageKind.loading_arguments | {"crop_pct", "eval_interpolation", "views"}
    served_as = "classification"
    preprocessing_defaults = ImageKind.preprocessing_defaults | {
        "image_size": DEFAULT_SIDE,
        "resize": "cover",
        "crop_pct": 1.0,
        "eval_interpolation": None,
    }
    takes_part_dicts = True
    fixed_arguments = frozenset({"classes", "label_map"})
    overlap_advice = (
        "Remove them from one of the two. If a table means other images of the same names, pass {split}_images=."
    )

    def __init__(self, module: Any, run: Context, classes: Sequence[str | int] | None, label_map: Any) -> None:
        super().__init__(module, run)
        self.label_map = LabelMap(label_map)
        self._given_classes = None if classes is None else given_classes(classes)
        self._found = FoundLabels("images")
        self._undecided: Sequence[str] = ()
        self._part_map = LabelMap()

    def check_arguments(self) -> None:
        super().check_arguments()
        module = self.module
        check_choice("task", module.task, (None, *get_args(Task)))
        for view in checked_views(module.views, module.train_transforms) or [View()]:
            transforms = module.train_transforms if view.transforms is None else view.transforms
            advice = "image_size={}" if view.transforms is None else "that view as dict(transforms=..., image_size={})"
            check_default_size(transforms, view.image_size or module.image_size, advice)
        check_default_size(module.eval_transforms, self.canvas(training=False), "eval_image_size={}")
        for name in ("images", "val_images", "test_images", "predict_images"):
            if not isinstance(getattr(module, name), str | os.PathLike | None):
                raise DataError(f"{name}={shown(getattr(module, name))} must be the path or URL of one folder.")
        if not (isinstance(module.crop_pct, int | float) and 0 < module.crop_pct <= 1):
            raise DataError(f"crop_pct={module.crop_pct!r} must be above 0 and at most 1, such as 224 / 256.")
        check_choice("eval_interpolation", module.eval_interpolation, (None, *get_args(Interpolation)))
        crops = module.resize == "cover" and self.canvas(training=False) is not None
        if (module.crop_pct != 1 or module.eval_interpolation) and not crops:
            raise DataError("crop_pct and eval_interpolation need resize='cover', and a size for evaluation.")
        if module.eval_interpolation and module.eval_transforms:
            raise DataError("eval_interpolation resizes the file's own pixels, so it cannot follow eval_transforms.")
        if module.task == "regression" and self._given_classes:
            raise DataError("classes= contradicts task='regression'. Leave one of them out.")
        if module.label_separator and module.task not in (None, "multilabel"):
            raise DataError(f"label_separator contradicts task={module.task!r}. Leave one of them out.")
        if module.fields:
            raise DataError("A classification sample is an image and a label. For fields=, use ImageDataModule.")

    def own_splits(self, wanted: Sequence[str]) -> list[str]:
        """Return those of ``"val"`` and ``"test"`` for which the data has class folders."""
        found = None
        with contextlib.suppress(DataError, OSError):  # which reading reports, unless only predictions are wanted
            found = self._split_folders() if wanted else {}
        self._undecided = wanted if found is None else ()
        return [split for split in wanted if split in (found or ())]

    def open(self, data: Any, split: str) -> LabeledImages:
        source = self.module.read(data)
        if not isinstance(source, LabeledImages):  # a subclass has made a table of a format of its own
            source = self.formatted(self.read(source, split))
        if not isinstance(targets := source.targets, ClassTargets):
            if self._part_map:
                refuse_without_classes()
            return source
        if self._part_map:
            self._part_map.check([targets.counts()], self._given_classes)
            targets = targets.mapped(self._part_map)
        if self.label_map:
            self._found.add(self.run, self.label_map, split, targets.counts())
            targets = targets.mapped(self.label_map)
        return source.with_targets(targets.named(self._given_classes) if self._given_classes else targets)

    def open_part(self, part: Part, split: str) -> LabeledImages:
        if part.images:
            vars(self.module).update(images=part.images, val_images=None, test_images=None)
        self._part_map, self._undecided = LabelMap(part.label_map), ()
        return self.open(part.data, split)

    def declares_validation(self) -> bool:
        has_folder = not overrides(self.module, "read") and "val" in (self._split_folders() or ())
        return has_folder or super().declares_validation()

    def joined_files(self, layout: Layout) -> JoinedLabeledImages:
        return JoinedLabeledImages(layout)

    def read(self, data: Any, split: str) -> LabeledImages:
        expects_classes = bool(self._given_classes or self.label_map or self._part_map)
        reader = ClassificationReader(
            self.module, split, lambda: self._task(split), self._given_classes or (), expects_classes
        )
        source = reader.read(data)
        if split == "train" and (late := [own for own in self._undecided if own in reader.splits_found]):
            raise DataError(
                f"{shown(data)} has a {late[0]} folder, but could not be listed when the DataModule was built. Pass "
                f"the same path as {late[0]}= too."
            )
        if split == "predict" and reader.has_matched_names and not self.module.predict_images:
            self._refuse_training_images(source)
        facts = [counted(len(source), "image"), *reader.notes]
        self.run.summarize(split, f"{shown(getattr(self.module, argument_of(split)))}: {'; '.join(facts)}")
        return source

    def splits(self, earlier: State | None) -> Splits:
        parts = parts_in(self.module.data, plain=True) + held_out_parts(self.module, plain=True)
        if not (self.label_map.drops or any(LabelMap(part.label_map).drops for part in parts)):
            return super().splits(earlier)
        return SplitsWithoutDropped(self, earlier, LabeledImages.dropped)

    def prepare(self, stage: str) -> None:
        super().prepare(stage)
        if stage == "fit":
            self.run.fitted()

    def fit(self) -> State:
        fitted = {"task": None, "classes": self._given_classes, "columns": None, **self.label_map.state}
        if self.module.data is None:
            return fitted | {"task": self.module.task or (self._given_classes and "classification")}
        split = "val" if self.run.source("train").targets is None and self.run.splits.is_separate("val") else "train"
        source = self.run.source(split)
        if not isinstance(targets := source.targets, ClassTargets):
            if self.label_map:
                refuse_without_classes()
            if isinstance(targets, NumberTargets):
                self.run.summarize("classes", f"regression targets: {some_of(targets.columns, 10)}")
                return fitted | {"task": "regression", "columns": targets.columns}
            return fitted | {"task": self._given_classes and "classification"}
        self._found.check(self.run, self.label_map, self._given_classes)
        origin = shown(getattr(self.module, argument_of(split)))
        if self.module.task not in (None, targets.task):
            raise DataError(f"{origin} gives each image one class, which contradicts task={self.module.task!r}.")
        classes = self._given_classes or targets.classes(source.names, origin)
        targets.check_known(classes, source.names, origin)
        if len(classes) < 2 and targets.task == "classification" and not (self._given_classes or self.module.views):
            raise DataError(
                f"{origin} has only the classes {classes}. Pass a folder that has a folder for each class, a table of "
                "labels, classes=[...] if there are more, or target=False for images without labels."
            )
        self.run.summarize("classes", f"{counted(len(classes), 'class')} ({targets.task}): {some_of(classes, 10)}")
        return fitted | {"task": targets.task, "classes": classes}

    def restore(self, fitted: State) -> State:
        saved, given = fitted["classes"], self._given_classes
        self.label_map.check_resumed(fitted.get("label_map"), saved)
        if given and not is_same_list(given, saved or ()):
            raise ResumeError(f"The checkpoint's classes are {saved}, but classes= gives {given}. Leave classes out.")
        return fitted | self.label_map.state

    def assembler(self, recipe: Recipe) -> Assembler:
        self._check_targets(recipe)
        if recipe.split in ("val", "test") and self.run.splits.is_separate(recipe.split) and self.has_training_files():
            self.refuse_overlap(recipe.split)
        if recipe.training and (views := checked_views(self.module.views, self.module.train_transforms)):
            built = [(self._view_assembler(recipe, view), view.repeats) for view in views]
            return ViewsAssembler(recipe, [assembler for assembler, repeats in built for _ in range(repeats)])
        if not recipe.training and (interpolation := self.module.eval_interpolation):
            source: Any = recipe.subset.source
            recipe = recipe._replace(subset=Split(source.with_interpolation(interpolation), recipe.subset.ids))
        return self._mixing_assembler(recipe)

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], list):
            return ViewsBatch([self.collate(list(view)) for view in zip(*samples, strict=True)])
        return super().collate(samples)

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        return as_columns(batch, predictions.named(output, self.run.fitted(), self.module.label_separator or "|"))

    def probabilities(self, output: Any, convert: Probabilities) -> dict[str, Any]:
        if not (classes := (fitted := self.run.fitted())["classes"]):
            raise no_classes_error(self.module)
        if fitted["task"] == "multilabel":
            return convert.of_labels(output, classes)
        return convert.of_classes(output, classes, "label")

    def empty_batch(self, source: Source | None) -> ClassificationBatch:
        return ClassificationBatch(self.schema(), self.normalization())

    def preparer(self, split: str) -> EncodeLabel | None:
        if (classes := (fitted := self.run.fitted())["classes"]) is None:
            return None
        augment = planned_augment(self.transforms(self.module.train_transforms, "train_transforms"))
        is_mixed = split == "train" and augment is not None and augment.mixes
        return EncodeLabel(classes, as_vector=is_mixed or fitted["task"] == "multilabel")

    def _mixing_assembler(self, recipe: Recipe) -> Assembler:
        if (augment := planned_augment(recipe.transforms)) is None or not augment.mixes:
            return super().assembler(recipe)
        if augment.mosaic or augment.copy_paste or self.run.source("train").targets is None:
            raise DataError(f"{augment!r} cannot mix these images. Only mixup and cutmix work, and need labels.")
        if isinstance(self.module.sampler, str):  # so that partners are balanced too
            recipe = recipe._replace(sampled=sampling.sampled(self.module.sampler, recipe.subset, 0, 0))
        assembler = super().assembler(recipe)
        assert isinstance(assembler, ImageAssembler) and assembler.mixing
        assembler.mixing = LabelMixing(assembler.pipeline, augment, assembler.mixing.until)
        return assembler

    def _view_assembler(self, recipe: Recipe, view: View) -> Any:
        """Return the assembler of a DataModule that has this view's size and transforms."""
        kind, transforms = copy.copy(self), recipe.transforms
        kind.module = copy.copy(self.module)
        kind.module.image_size = view.image_size or self.module.image_size
        if view.transforms is not None:
            hooks = transforms[len(self.transforms(self.module.train_transforms, "train_transforms")) :]
            transforms = [*self.transforms(view.transforms, "views"), *hooks]
        if (augment := planned_augment(transforms)) and augment.mixes:
            raise DataError(f"The views of an image share its label, so {augment!r} cannot mix them.")
        return ImageKind.assembler(kind, recipe._replace(transforms=transforms))

    def _pipeline(self, transforms: list[Transform], training: bool, traced: bool) -> ImagePipeline:
        pipeline = super()._pipeline(transforms, training, traced)
        if self.module.resize != "cover":
            return pipeline
        settings = {field.name: getattr(pipeline, field.name) for field in dataclasses.fields(pipeline)}
        if training:
            return CappedPipeline(**settings)
        own = CroppingPipeline if self.module.eval_interpolation else ImagePipeline
        settings["resize"] = CenterCrop("cover", zoom=1 / self.module.crop_pct)
        return own(**settings)

    def _check_targets(self, recipe: Recipe) -> None:
        """Refuse labels that the fitted task and classes have no place for."""
        source: Any = recipe.subset.source
        if (targets := source.targets) is None:
            return
        fitted = self.run.fitted()
        origin = argument_of(recipe.split if self.run.splits.is_separate(recipe.split) else "train")
        if targets.task != fitted["task"]:
            raise DataError(f"{origin} has labels for {targets.task}, but the model is for {fitted['task']}.")
        if isinstance(targets, ClassTargets):
            if self.run.saved:  # a class that was added since is no matter to a held-out set without it
                targets = targets.among(recipe.subset.ids.take(np.arange(len(recipe.subset.ids))))
            targets.check_known(fitted["classes"], source.names, origin, can_list=not self.run.saved)
        elif [name.casefold() for name in targets.columns] != [name.casefold() for name in fitted["columns"]]:
            raise DataError(f"{origin} has the targets {targets.columns}, but the model is for {fitted['columns']}.")

    def _task(self, split: str) -> Task | None:
        """Return the task that a split's columns are read for: the argument, a checkpoint's, or that of ``data``."""
        if self.module.task or self.run.saved:
            task: Task | None = self.module.task or self.run.fitted()["task"]
            return task
        is_held_out = split != "train" and self.run.splits.is_separate(split)  # and not a part's own, which data has
        targets = self.run.source("train").targets if is_held_out and self.has_training_files() else None
        return None if targets is None else targets.task

    def _split_folders(self) -> dict[str, folders.Level] | None:
        top = None if self.module.target else top_level(self.module.data, self.module.storage_options)
        return top and folders.split_folders(top, self._given_classes or ())

    def _refuse_training_images(self, source: LabeledImages) -> None:
        """Ask for the folder of a table to predict on if it names training images, as when both count from 1."""
        module = self.module
        if not (module.images and module.predict is not module.data and self.has_training_files()):
            return
        is_same_file = isinstance(module.data, str | os.PathLike) and str(module.predict) == str(module.data)
        if not is_same_file and set(source.store.origins()) & set(self.run.source("train").store.origins()):
            raise DataError(
                f"predict={shown(module.predict)} names images of the training data. Pass the folder of the images to "
                f"predict on as predict_images=, even if that is {shown(module.images)}."
            )
