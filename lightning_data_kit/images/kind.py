"""The kind of data whose samples are images, from any store."""

import math
from collections.abc import Callable
from typing import Any, get_args

import torch

from lightning_data_kit.engine.arguments import check_choice, check_count
from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.parts.layout import Joined, Layout, members
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.engine.selection.splitting import is_auto
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.images import normalizing
from lightning_data_kit.images.assembler import ImageAssembler, planned_augment
from lightning_data_kit.images.files import ImageFilesKind
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.images.pixel_setup import check_pixel_format, fit_statistics
from lightning_data_kit.images.shards import SplitInRuns, reads_shards
from lightning_data_kit.messages import warn
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.order.runs import in_stretches
from lightning_data_kit.storage.budget import attainable
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX, STANDARD_SCHEMA, Field, Schema
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.declaring import declared_fields
from lightning_data_kit.vision.normalization import Normalization, is_fitted
from lightning_data_kit.vision.packing import Packer
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shard_source import ShardSource
from lightning_data_kit.vision.sources import ImageSource, is_decoded_by_us, store_of
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline
from lightning_data_kit.vision.transforms.resizing import Resize, ResizeMode, checked_size


class ImageKind(ImageFilesKind):
    """Decodes, transforms and packs images. A task overrides `schema`, `empty_batch` and `preparer`."""

    loading_arguments = ImageFilesKind.loading_arguments | {
        "image_size",
        "resize",
        "eval_image_size",
        "pad_to",
        "normalize",
        "max_side",
    }
    sample_arguments = ImageFilesKind.sample_arguments | {"disk_cache_gb"}
    split_settings = SplitInRuns
    served_as = "images"
    preprocessing_defaults = ImageFilesKind.preprocessing_defaults | {
        **dict.fromkeys(("image_size", "pad_to", "max_side", "channels", "value_range", "normalize", "fields")),
        "resize": "letterbox",
        "eval_image_size": "auto",
        "ignore_index": DEFAULT_IGNORE_INDEX,
        "reads_files": True,
        "full_16_bits": False,  # what the training data showed
    }
    _reads_files = False
    _most_memory = 0

    @property
    def pixel_format(self) -> PixelFormat:
        """The ``channels`` and ``value_range`` arguments."""
        return PixelFormat.of(self.module.channels, self.module.value_range)

    def formatted(self, source: Any) -> Any:
        """Have a source of files read them in the `pixel_format`, and return it."""
        if isinstance(source, ImageSource):
            source.pixel_format, source.ignore_index = self.pixel_format, self.module.ignore_index
            self._reads_files = True
        return source

    def normalization(self) -> Normalization:
        """Return what ``normalize`` does. Fitted statistics are a checkpoint's, or else fitted now and kept for one."""
        if not is_fitted(self.module.normalize):
            return Normalization.of(self.module.normalize)
        if "pixel_statistics" not in (fitted := self.run.fitted()):
            subset = self.run.splits["train"]
            self.check_files(subset.source, "train")
            found = fitted["pixel_statistics"] = fit_statistics(self.counted_once(subset), self.array_format)
            mean, std = (", ".join(f"{value:.4g}" for value in found[name]) for name in ("mean", "std"))
            self.run.summarize("normalize", f"normalize='fit': mean [{mean}], std [{std}]")
        return Normalization(*(tuple(fitted["pixel_statistics"][name]) for name in ("mean", "std")))

    def fit_all(self) -> None:
        super().fit_all()
        self.normalization()

    def canvas(self, training: bool = True) -> Size | None:
        """Return ``image_size`` or ``eval_image_size`` as (height, width)."""
        module = self.module
        if not (training or is_auto(module.eval_image_size)):
            return checked_size("eval_image_size", module.eval_image_size)
        return checked_size("image_size", module.image_size) if training or module.resize != "crop" else None

    def check_arguments(self) -> None:
        super().check_arguments()
        self.check_image_arguments()

    def check_image_arguments(self) -> None:
        """Refuse wrong sizes, channels, normalization and fields."""
        check_count("max_side", self.module.max_side)
        PixelFormat.of(self.module.channels, self.module.value_range)
        if not is_fitted(self.module.normalize):
            Normalization.of(self.module.normalize)
        self.declared()
        checked_size("pad_to", self.module.pad_to)
        check_choice("resize", resize := self.module.resize, get_args(ResizeMode))
        sizes = list(filter(None, (self.canvas(), self.canvas(training=False))))
        if resize != "letterbox" and not sizes:
            raise DataError(f"resize={resize!r} needs image_size.")
        if resize == "shortest_side" and any(height != width for height, width in sizes):
            raise DataError("resize='shortest_side' takes one number as image_size, and max_side as the cap.")

    def open(self, data: Any, split: str) -> Any:
        source = super().open(data, split)
        if isinstance(source, ShardSource):
            source.declare(self.declared(), required=split != "predict" and not overrides(self.module, "read"))
        return source

    def joined(self, layout: Layout, split: str) -> Any:
        for source in layout.sources:
            self.formatted(source)
        if len(layout.sources) == 1 and isinstance(layout.sources[0], ImageSource):
            return layout.sources[0]
        if len(are_files := {isinstance(source, ImageSource) for source in layout.sources}) > 1:
            raise DataError("Cannot combine parts that are read from files with parts that are your own samples.")
        return self.formatted(self.joined_files(layout)) if any(are_files) else Joined(layout)

    def joined_files(self, layout: Layout) -> JoinedImages:
        """Return the one source of several parts whose images are files."""
        return JoinedImages(layout)

    def prepare(self, stage: str) -> None:
        super().prepare(stage)
        if stage == "fit":
            self.refuse_overlap("val")
        if stage == "test" and "train" in self.run.sources:
            self.refuse_overlap("test")
        for split in [split for split in SPLITS if split in self.run.sources]:  # a named set's own run checks it
            self.check_files(self.run.sources[split], split)

    def setup(self, stage: str) -> None:
        normalizing.check_arguments(self.module, stage == "fit", self._evaluates())
        super().setup(stage)

    def default_order(self, subset: Split, batching: Batching, key: int) -> Order | Batches:
        if batching.split != "train" and reads_shards(subset.source):
            return in_stretches(subset.ids, batching.size, batching.world_size)
        is_shuffled = batching.split == "train" and self.module.shuffle not in (False, "global")
        if is_shuffled and (store := store_of(subset.source)) is not None:
            return store.shuffled(subset.ids, batching.size, key)
        return super().default_order(subset, batching, key)

    def assembler(self, recipe: Recipe) -> Assembler:
        self._check_saved_format()
        self.check_files(recipe.subset.source, recipe.split)
        normalizing.check_arguments(self.module, recipe.training, not recipe.training or self._evaluates())
        recipe = recipe._replace(subset=self.readable(recipe.subset, recipe.split))
        evaluation = None
        if not recipe.training:
            normalizing.check_against_training(self.module, self.normalization(), self.run.saved)
        elif self._evaluates():
            evaluation = self._pipeline(self.transforms(self.module.eval_transforms, "eval_transforms"), False, False)
        source = self.whole(recipe.subset).source
        pipeline = self._pipeline(recipe.transforms, recipe.training, not recipe.training)
        mix_until = self._first_unmixed_epoch(planned_augment(recipe.transforms))
        canvas = None if self.module.resize == "shortest_side" else pipeline.canvas
        packer = Packer(self.empty_batch(source), canvas, self.module.pad_to, self.pixel_format, self._room())
        prepare = self.preparer(recipe.split)
        assembler = self.assembler_class()(recipe, pipeline, packer, evaluation, mix_until, prepare)
        if assembler.mixing and self.module.resize in ("shortest_side", "crop"):
            raise DataError(f"Images cannot be mixed under resize={self.module.resize!r}. Use 'letterbox'.")
        assembler.array_format = self.array_format
        assembler.cache = self.decode_cache(recipe, assembler.pipeline)
        for name, field in source.stored_fields.items() if isinstance(source, ImageSource) else ():
            if cache := self.decode_cache(recipe, assembler.pipeline, f" {name} as {type(field).__qualname__}"):
                assembler.field_caches[name] = cache
        return assembler

    def collate(self, samples: list[Sample]) -> Any:
        packer = Packer(self.empty_batch(None), None, self.module.pad_to)  # the samples have this step's size
        return packer.pack(samples, len(samples), Arena()).unpack(torch.device("cpu"), BufferPool())[0]

    def extra_state(self, position: State | None) -> State:
        state: State = {"normalization": normalizing.in_training(self.module).statistics(self.normalization())}
        return state if self.pixel_format == RGB else {**state, "pixel_format": self.pixel_format.arguments()}

    def preprocessing_arguments(self) -> State:
        sources = members(self.run.sources.get("train"))
        is_task = "train" not in self.run.sources and type(self) is not ImageKind  # whose data is files, as a rule
        return super().preprocessing_arguments() | {
            "reads_files": is_task or all(isinstance(source, ImageSource) for source in sources),
            "full_16_bits": any(getattr(source, "has_16_bits", False) for source in sources),
        }

    def own_hooks(self) -> list[str]:
        """Leave out a ``read`` that only finds files, which the library then decodes."""
        decodes = all(map(is_decoded_by_us, members(self.run.sources.get("train"))))
        return [hook for hook in super().own_hooks() if not (hook == "read" and decodes)]

    def declared(self) -> dict[str, Field]:
        """Return the fields of the ``fields`` argument."""
        return declared_fields(self.module.fields, self.module.ignore_index)

    def schema(self) -> Schema:
        """Return the fields that move with a sample's image."""
        return STANDARD_SCHEMA.with_fields({"mask": ClassMask(self.module.ignore_index), **self.declared()})

    def empty_batch(self, source: Source | None) -> ImageBatch:
        """Return a batch without data, of the class and with the settings that a source's batches are to have."""
        return ImageBatch(self.schema(), self.normalization())

    def preparer(self, split: str) -> Callable[[Sample], Sample] | None:
        """Return what is done to each sample before its transforms, if anything."""
        return None

    def readable(self, subset: Split, split: str) -> Split:
        """Return a split as it is to be read many times."""
        return subset

    def counted_once(self, train: Split) -> Split:
        """Return samples that have each pixel of the training split once."""
        return self.readable(train, "train")

    @property
    def array_format(self) -> PixelFormat:
        """What is done to a source's arrays. Those that it has from one of the library's sources are done already."""
        return RGB if self._reads_files else self.pixel_format

    def assembler_class(self) -> type[ImageAssembler]:
        """Return the class that makes the batches."""
        return ImageAssembler

    def check_files(self, source: Any, split: str) -> None:
        """Ask, once for each source, for the arguments that its files need."""
        if isinstance(source, Joined):
            for member in members(source):
                self.check_files(member, split)
        elif isinstance(source, ImageSource) and source.checked_format != self.pixel_format:
            source.pixel_format, source.ignore_index = self.pixel_format, self.module.ignore_index
            check_pixel_format(source, split)
            source.checked_format = source.pixel_format

    def _room(self) -> float:
        """Return this rank's share of the most memory that has been free, since its own batches take it later."""
        self._most_memory = max(self._most_memory, attainable())
        return self._most_memory / self.run.placement().local_processes

    def _check_saved_format(self) -> None:
        if self.run.saved is None:
            return
        saved = self.run.saved.get("pixel_format", RGB.arguments())
        if (trained := PixelFormat.of(saved["channels"], saved["value_range"])) != self.pixel_format:
            raise ResumeError(
                f"The checkpoint was trained with {trained}, but the arguments give {self.pixel_format}. Pass the "
                "checkpoint's. To run its model on other bands or values on purpose, load only the model from it."
            )

    def _first_unmixed_epoch(self, augment: Augment | None) -> float:
        if augment and self.canvas() is None:
            raise DataError(f"{augment!r} needs image_size.")
        until = augment.mix_until if augment and augment.mixes else None
        if until is None or until >= 0:
            return math.inf if until is None else until
        if self.run.driver is None:
            warn(f"mix_until={until} counts from a Trainer's last epoch, so without one mixing never ends.")
            return math.inf
        if (epochs := self.run.driver.max_epochs) is None:
            raise DataError(f"mix_until={until} counts from the Trainer's max_epochs. Set that, or give the epoch.")
        return epochs + until

    def decode_cache(self, recipe: Recipe, pipeline: ImagePipeline, part: str = "") -> DecodeCache | None:
        """Return the cache of a split's images, or of a part of its samples, if it is to have one."""
        source, cache = recipe.subset.source, Cache(self.module.cache)
        is_read_once = recipe.split in ("test", "predict") and cache.in_memory
        if is_read_once or not isinstance(source, ImageSource):
            return None
        return DecodeCache.open(cache, source, pipeline.working_settings + part, self.run.shared)

    def _pipeline(self, transforms: list[Transform], training: bool, traced: bool) -> ImagePipeline:
        mode: ResizeMode = "letterbox" if self.module.resize == "crop" and not training else self.module.resize
        resize = Resize(mode, is_random=training)
        return ImagePipeline(transforms, self.canvas(training), self.module.max_side, self.schema(), traced, resize)

    def _evaluates(self) -> bool:
        return any(split in self.run.splits for split in ("predict", "val", "test"))
