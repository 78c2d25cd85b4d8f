"""The base of DataModules whose samples are images."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transforms import Transform, as_steps
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.assembler import ImageAssembler, ImageRecipe
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.vision.batch import Packer
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.normalization import Normalization, NormalizeArgument
from lightning_data_kit.vision.normalization_checks import Pipeline, check_same, train_eval_mismatch_error
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.sources import ImageSource
from lightning_data_kit.vision.transforms.augment import DEFAULT_IGNORE_INDEX, Augment
from lightning_data_kit.vision.transforms.fitting import Fitting
from lightning_data_kit.vision.transforms.mixing import Mixing


class ImageDataModule(DataModule):
    """Fits image samples to one size and gives them as an `ImageBatch` of float32 images.

    A subclass's `read` returns samples that are dicts of ``image`` (uint8, HWC, RGB) and any of ``boxes``, ``labels``,
    ``mask``, ``keypoints`` and fields of its own.

    Args:
        data: The training data, in the form that `read` takes.
        image_size: A side, or (height, width), to letterbox each image to. ``None`` keeps each image's size and pads
            to the largest in the batch.
        normalize: ``"imagenet"``, or a (mean, std) of values from 0 to 1, for every split.
        max_side: Shrink larger images to this longest side before the transforms see them.
    """

    ignore_index: int = DEFAULT_IGNORE_INDEX
    _inspector = ImageInspector
    _loading_arguments = DataModule._loading_arguments | {"image_size", "normalize", "max_side"}

    def __init__(
        self,
        data: Any = None,
        *,
        image_size: int | tuple[int, int] | None = None,
        normalize: NormalizeArgument = None,
        max_side: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.image_size, self.normalize, self.max_side = image_size, normalize, max_side
        ImageDataModule._check_own_arguments(self)

    def collate(self, samples: list[Sample]) -> Any:
        """Return samples, which are fitted to ``image_size`` already, as a finished batch."""
        packer = dataclasses.replace(self._packer(), canvas=None)  # the samples have this step's size
        return packer.pack(samples, len(samples), Arena()).unpack(torch.device("cpu"), BufferPool())[0]

    def setup(self, stage: str | None = None) -> None:
        """Check the transforms, and read and split the data that a stage needs."""
        self._check_normalization(training=stage in (None, "fit"))
        super().setup(stage)

    def _check_own_arguments(self) -> None:
        check_count("max_side", self.max_side)
        self._canvas()  # these two refuse what they cannot read
        Normalization.of(self.normalize)

    def _packer(self) -> Packer:
        return Packer(Normalization.of(self.normalize), self._canvas(), ignore_index=self.ignore_index)

    def _assembler(self, recipe: Recipe) -> Assembler:
        return ImageAssembler(recipe, self._image_recipe(recipe))

    def _image_recipe(self, recipe: Recipe) -> ImageRecipe:
        self._check_normalization(recipe.training)
        if not recipe.training:
            self._check_against_training()
        evaluation = None
        if recipe.training and self._evaluates():
            evaluation = self._fitting(as_steps(self.eval_transforms, "eval_transforms"), traced=False)
        fitting = self._fitting(recipe.steps, traced=not recipe.training)
        mixing = step_canvas = None
        if augment := self._planned_augment(recipe.steps):
            if augment.multi_scale:
                step_canvas = functools.partial(augment.step_canvas, fitting.canvas)  # type: ignore[arg-type]
                fitting = dataclasses.replace(fitting, canvas=step_canvas(1))
            if augment.mosaic or augment.mixup:
                mixing = Mixing(fitting, augment, self._first_unmixed_epoch(augment.mix_until))
        own_collate = self._overrides("collate", ImageDataModule)
        cache = self._decode_cache(recipe, fitting)
        return ImageRecipe(fitting, evaluation, self._packer(), own_collate, cache, mixing, step_canvas)

    def _planned_augment(self, steps: list[Transform]) -> Augment | None:
        """Return the `Augment` that mixes samples or sizes the steps."""
        found = [step for step in steps if isinstance(step, Augment) and step.needs_plan]
        if len(found) > 1:
            raise DataError("Give mosaic, mixup and multi_scale to one Augment of train_transforms, not to several.")
        if found and self.image_size is None:
            raise DataError(f"{found[0]!r} needs image_size.")
        return next(iter(found), None)

    def _first_unmixed_epoch(self, until: int | None) -> float:
        if until is None or until >= 0:
            return math.inf if until is None else until
        if self.trainer is None:
            rank_zero_warn(f"mix_until={until} counts from a Trainer's last epoch, so without one mixing never ends.")
            return math.inf
        if (epochs := self.trainer.max_epochs) is None or epochs < 0:
            raise DataError(f"mix_until={until} counts from the Trainer's max_epochs. Set that, or give the epoch.")
        return epochs + until

    def _decode_cache(self, recipe: Recipe, fitting: Fitting) -> DecodeCache | None:
        source = recipe.part.source
        read_once = recipe.split in ("test", "predict") and self.cache in ("auto", True)
        if read_once or not (isinstance(source, ImageSource) and getattr(source, "cache_key", None)):
            return None
        key = DecodeCache.key(source, fitting.working_settings)
        if (held := f"{self.cache}/{key}") not in self._run.held:
            self._run.held[held] = DecodeCache.open(self.cache, source, fitting.working_settings)
        cache: DecodeCache | None = self._run.held[held]
        return cache

    def _fitting(self, steps: list[Transform], traced: bool) -> Fitting:
        return Fitting(steps, self._canvas(), self.max_side, self.ignore_index, traced)

    def _canvas(self) -> Size | None:
        size: Any = self.image_size
        if size is None:
            return None
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
        if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) >= 1 for side in sides):
            raise DataError(f"image_size={size!r} must be a whole number of pixels, a (height, width), or None.")
        return int(sides[0]), int(sides[1])

    def _evaluates(self) -> bool:
        return any(map(self.has_split, ("predict", "val", "test")))

    def _state(self) -> State:
        return {"normalization": self._pipelines()[0].statistics(), **super()._state()}

    def _pipelines(self) -> tuple[Pipeline, Pipeline]:
        """Return how training's images are normalised, and how evaluation's are."""
        training = {"train_transforms": self.train_transforms, "batch_transforms": self.batch_transforms}
        has_hooks = self._overrides("augment") or self._overrides("augment_batch")
        evaluation = {"eval_transforms": self.eval_transforms}
        return Pipeline(training, self.normalize, has_hooks), Pipeline(evaluation, self.normalize)

    def _check_normalization(self, training: bool) -> None:
        train, evaluation = self._pipelines()
        train.check_once()
        evaluation.check_once()
        if train.normalizers and not evaluation.normalizers and self._evaluates():
            raise train_eval_mismatch_error(train.normalizers[0][0], "eval_transforms")
        per_sample = Pipeline({"train_transforms": self.train_transforms}, None, self._overrides("augment"))
        if training and evaluation.normalizers and not train.normalizers and not per_sample.is_opaque:
            raise train_eval_mismatch_error("eval_transforms", "train_transforms")

    def _check_against_training(self) -> None:
        """Compare evaluation with a checkpoint's training, or else with that of these arguments."""
        train, evaluation = self._pipelines()
        if self._saved is not None:
            check_same(self._saved.get("normalization"), evaluation.statistics())
        elif self.train_transforms or self.batch_transforms:
            check_same(train.statistics(), evaluation.statistics())
