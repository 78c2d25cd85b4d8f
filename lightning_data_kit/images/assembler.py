"""The work of a worker on images: decode small, transform, resize, and pack."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Recipe
from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.randomness import generator, own_random_state
from lightning_data_kit.engine.selection.sources import names_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.shards import ReadAhead, reads_shards
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.vision import no_data
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.footprints import footprint
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.normalization_checks import looks_normalized, train_eval_mismatch_error, twice
from lightning_data_kit.vision.packing import Packer
from lightning_data_kit.vision.partial_decoding import Deferrable, Verdicts
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.pixels import Pixels, pixels_of_array
from lightning_data_kit.vision.resampling import Image, Size, scaling, size_of, warp_mask
from lightning_data_kit.vision.samples import MISSING, Sample, is_image_sample
from lightning_data_kit.vision.sources import ImageSource, field_values, sample_of
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.mixing import Mixing, SizedSample
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline
from lightning_data_kit.vision.transforms.tracing import UNKNOWN

_RIM = 4  # pixels of the output, within which resampling mixes neighbors


class Fetched(NamedTuple):
    """A sample as it was read, with the size that its image has in the file if it was decoded smaller."""

    id: int
    sample: Any
    size: Size | None
    job: Job
    missing: Image | None = None
    missing_in_others: tuple[Image, ...] = ()  # in its second images


class ImageAssembler(Assembler):
    """Makes batches of image samples.

    Args:
        evaluation: For training: what the other splits do, to compare their normalization.
        mix_until: The first epoch without mosaics and mixup.
        prepare: Returns a sample as the transforms are to see it.

    Attributes:
        cache: The decode cache, if there is one.
        array_format: What is done to the images of a source that returns arrays.
        field_caches: Those of the declared fields that the source stores.
    """

    has_fixed_pixels = True
    """Whether an id stands for the same pixels each time that it is fetched."""

    def __init__(
        self,
        recipe: Recipe,
        pipeline: ImagePipeline,
        packer: Packer,
        evaluation: ImagePipeline | None,
        mix_until: float,
        prepare: Callable[[Sample], Sample] | None,
    ) -> None:
        super().__init__(recipe)
        pipeline = dataclasses.replace(pipeline, defers_normalization=not recipe.own_collate)
        self.pipeline, self.packer, self._evaluation, self._prepare = pipeline, packer, evaluation, prepare
        self.cache: DecodeCache | None = None
        self.array_format: PixelFormat = RGB
        self.field_caches: dict[str, DecodeCache] = {}
        self.mixing: Mixing | None = None
        self._mates: dict[int, list[int]] = {}  # by a sample's key, the ids of its partners in the batch being made
        self._kept: dict[int, Pixels] = {}  # that batch's images, if it has such partners
        self._step_canvas: Callable[[float], Size] | None = None  # given a number from 0 to 1
        if augment := planned_augment(recipe.transforms):
            if augment.multi_scale:
                self._step_canvas = functools.partial(augment.draws.step_canvas, pipeline.canvas)  # type: ignore[arg-type]
                self.pipeline = dataclasses.replace(pipeline, canvas=self._step_canvas(1))
            if augment.mixes:
                self.mixing = Mixing(self.pipeline, augment, mix_until)
        source: Any = self.source
        self._files: ImageSource | None = source if isinstance(source, ImageSource) else None
        self._read_ahead = ReadAhead(source) if reads_shards(source) else None
        self.runs_user_code = self.recipe.own_collate or self._files is None or not self.pipeline.is_built_in
        self.can_run_early = not self.runs_user_code
        self._changes_colors = any(isinstance(own, Augment) and own.draws.change_colors for own in recipe.transforms)
        mixes_ranges = self._changes_colors and len(packer.pixel_format.white) == 3  # of the three colors
        retouches = any(isinstance(own, Augment) and own.needs_floats for own in recipe.transforms)
        self._needs_floats = self.runs_user_code or self.mixing is not None or mixes_ranges or retouches
        self._needs_floats |= any(field.is_image for field in pipeline.schema.fields.values())
        is_one_file = self._files is not None and self.has_fixed_pixels and not self._files.stored_fields
        self._may_defer = is_one_file and self.pipeline.takes_deferred
        self._defers = False  # whether `fetch` may return a `DeferredImage`: only for `samples`, which uses each once
        self._verdicts = Verdicts.open(len(source)) if self._may_defer else None
        self._range_checks = 8  # an image may lack the dark or bright pixels that show how it is scaled

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        if self._read_ahead is None:
            return super().jobs(plan, rank, epoch, key)
        return self._read_ahead.jobs(plan, rank, epoch, key, self.is_cached)

    def close(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()

    def samples(self, job: Job, ids: list[int]) -> Iterator[Any]:
        if self.mixing and (mates := self.mixing.batch_mates(job.share.ids.tolist(), job.epoch)):
            self._mates = dict(zip(self.keys(job), mates, strict=True))
        self._defers = self._may_defer and not self._mates
        try:
            yield from super().samples(job, ids)
        finally:
            self._mates, self._kept, self._defers = {}, {}, False

    def fetch(self, index: int, job: Job) -> Fetched:
        if (files := self._files) is None:
            if not is_image_sample(sample := self.source[index]):
                return Fetched(index, sample, None, job)
            own = pixels_of_array(sample["image"], self.array_format)
            seconds = self.pipeline.schema.images_in(sample)
            others = {name: pixels_of_array(sample[name], self.array_format) for name in seconds}
            rest = {name: value for name, value in sample.items() if name not in others}
            return self._with_fields(index, {**rest, "image": own.image}, own, others, job)
        pixels = self._kept.get(index) or self._pixels(files, index, job)
        if self._mates and self.has_fixed_pixels:
            self._kept[index] = pixels
        stored = files.field_pixels(index, pixels, job.extra, self.field_caches)
        return self._with_fields(index, sample_of(pixels, files.fields(index, job.extra)), pixels, stored, job)

    def _pixels(self, source: ImageSource, index: int, job: Job) -> Pixels:
        cache, wanted = self.cache, self.pipeline.working_size
        if cache and self._defers:
            pixels = cache.get_deferred(index, lambda: source.pixels(index, wanted, job.extra))
        else:
            pixels = cache.get(index) if cache else None
        if pixels is not None:
            return pixels
        if self._defers and self._verdicts and (cache is None or cache.records.is_full):
            return source.pixels(index, Deferrable(wanted, self._verdicts, index), job.extra)
        pixels = source.pixels(index, wanted, job.extra)
        if cache:
            cache.put(index, pixels)
        return pixels

    def _with_fields(self, index: int, sample: Sample, first: Pixels, decoded: dict[str, Pixels], job: Job) -> Fetched:
        size = None if self._files is None else first.size
        if not decoded:
            return Fetched(index, sample, size, job, first.missing)
        values = field_values(self.pipeline.schema.fields, decoded, first, self.packer.pixel_format)
        holes = tuple(own.missing for own in decoded.values() if own.missing is not None)
        return Fetched(index, values | sample, size, job, first.missing, holes)

    def is_cached(self, ids: Ids) -> NDArray[np.bool_]:
        """Tell which samples are decoded already, so that nothing need read ahead for them."""
        caches = [self.cache, *self.field_caches.values()]
        return np.array([all(own and index in own.records for own in caches) for index in ids.tolist()], bool)

    def process(self, sample: Fetched, key: int) -> Sample:
        index, job = sample.id, sample.job
        (valid, size), canvas = self._piece(sample), self._canvas(job)
        finished, matrix = None, UNKNOWN
        if self.mixing and canvas and job.epoch < self.mixing.until:
            partners = self._partners(key, job, valid["image"].dtype)
            finished = self.mixing.mixed((valid, size), partners.__next__, canvas, generator(derive(key, "mixing")))
        if finished is None:
            finished, matrix, real = self.pipeline.placed(valid, size, generator(key), canvas)
        else:
            real = footprint(whole := size_of(finished["image"]), np.eye(3), whole)
        if self._changes_colors and finished["image"].dtype == np.uint16:
            finished = {**finished, "image": self.packer.pixel_format.clipped(finished["image"])}
        if sample.missing is not None and not np.isnan(matrix).any():
            finished = self._with_holes(finished, warp_mask(sample.missing, matrix, size_of(finished["image"]), 0))
        if self._range_checks and finished["image"].dtype == np.float32:
            self._range_checks -= 1
            self._check_range(finished, {**valid, "image": valid["image"][:, :]}, size)
        if self.recipe.own_collate:
            finished = self.pipeline.schema.as_arrays(finished)
        name = str(index if self._names is None else self._names[index])
        if self._files is not None and (original := self._files.original_size(index)):
            matrix, size = matrix @ scaling(original, size), original
        return {**finished, "id": index, "name": name, "original_size": size, "matrix": matrix, "footprint": real}

    def gather(self, samples: Iterator[Sample], job: Job, ids: list[int], arena: Arena) -> Any:
        if self.recipe.own_collate:
            return super().gather(samples, job, ids, arena)
        packer = (
            dataclasses.replace(self.packer, canvas=self._canvas(job))
            if self._step_canvas and self.packer.canvas
            else self.packer
        )
        return packer.pack(samples, len(job.share.ids), arena)

    @functools.cached_property
    def _names(self) -> Any:
        return names_of(self.source)

    def _piece(self, fetched: Fetched) -> SizedSample:
        raw, size = fetched.sample, fetched.size
        valid = raw if size else self.pipeline.schema.validate(raw)
        valid = self._prepare(valid) if self._prepare else valid
        if self.needs_copies and (size is None or self._kept):  # other decoded samples are nobody else's
            valid = copied(valid)
        if self._needs_floats and valid["image"].dtype == np.uint16:
            valid = {**valid, "image": self.packer.pixel_format.as_float(valid["image"])}
        for missing in fetched.missing_in_others:
            valid = self._ignoring(valid, missing)
        if fetched.missing is not None:
            valid = self._without_missing(valid, fetched.missing)
        return valid, size or size_of(valid["image"])

    def _without_missing(self, sample: Sample, missing: Image) -> Sample:
        """Have the loss ignore missing pixels. Where they cannot be followed to the output, black them out now."""
        sample, image = self._ignoring(sample, missing), sample["image"]
        if self.mixing or not self.pipeline.is_built_in:
            shrink = max(size_of(image)) // min(self.pipeline.canvas or size_of(image))
            sample["image"] = no_data.blacked_out(image, missing, _RIM * max(shrink, 1))
        return sample

    def _ignoring(self, sample: Sample, missing: Image) -> Sample:
        """Return a sample whose masks and dense values do not count where an image has no data."""
        sample = dict(sample)
        for name, field in self.pipeline.schema.fields_in(sample).items():
            if field.primitive(sample[name]) == "mask":
                own = cv2.resize(missing, size_of(sample[name])[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
                sample[name] = no_data.ignoring(sample[name], own, field.fill)
        return sample

    def _with_holes(self, finished: Sample, missing: Image) -> Sample:
        """Black out the pixels without data, and tell the batch's ``pixel_mask`` of them."""
        if not looks_normalized(finished["image"]):
            finished = {**finished, "image": no_data.blacked_out(finished["image"], missing)}
        return finished if self.recipe.own_collate else {**finished, MISSING: missing}

    def _canvas(self, job: Job) -> Size | None:
        """Return the size of a step's images, which follows from where its global batch begins."""
        if self._step_canvas is None:
            return self.pipeline.canvas
        return self._step_canvas(derive(job.key, "canvas", int(job.share.positions[0]) - self.recipe.rank) / 2**64)

    def _partners(self, key: int, job: Job, dtype: np.dtype) -> Iterator[SizedSample]:
        """Yield the samples of the same split that a sample's key names, with images of its type."""
        mates = self._mates.get(key, [])
        alone = dataclasses.replace(job, extra=None)  # nothing was read ahead for the others
        for number in itertools.count():
            own = derive(key, "partner", number)
            if number < len(mates):
                found = self._fetch_or_substitute(mates[number], own, job)
            else:
                found = self._fetch_or_substitute(self.recipe.spare(own), own, alone)
            assert found
            partner, size = self._piece(found[1])
            if partner["image"].dtype != dtype:  # files of several depths
                image = partner["image"][:, :]
                image = (image.clip(0, 1) * 255).round().astype(dtype) if dtype == np.uint8 else RGB.as_float(image)
                partner = {**partner, "image": image}
            yield partner, size

    def _check_range(self, finished: Sample, valid: Sample, size: Size) -> None:
        """Catch the user's own function normalizing, which no look at the arguments can."""
        if not looks_normalized(finished["image"]):
            return
        if self.packer.template.normalization != Normalization():
            raise twice("normalize, and by a transform that takes them outside 0 to 1")
        if self._evaluation and not looks_normalized(valid["image"]):
            with own_random_state():
                image = self._evaluation.apply(valid, size, np.random.default_rng(0))[0]["image"]
            if image.dtype == np.uint8 or 0 <= image.min() <= image.max() <= 1:
                raise train_eval_mismatch_error("train_transforms", "eval_transforms")


def planned_augment(transforms: list[Transform]) -> Augment | None:
    """Return the `Augment` that mixes samples or sizes the steps."""
    found = [each for each in transforms if isinstance(each, Augment) and each.needs_plan]
    if len(found) > 1:
        raise DataError("Give copy_paste, mosaic, mixup and multi_scale to one Augment of train_transforms.")
    return next(iter(found), None)
