"""The work of a worker on images: decode small, transform, resize, and pack."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Recipe
from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.randomness import generator, own_random_state
from lightning_data_kit.engine.selection.sources import names_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.shards import ReadAhead, shards_of
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.footprints import footprint
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.normalization_checks import looks_normalized, train_eval_mismatch_error, twice
from lightning_data_kit.vision.packing import Packer
from lightning_data_kit.vision.resampling import Size, scaling, size_of
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.sources import ImageSource, sample_of
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.mixing import Mixing, Piece
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline
from lightning_data_kit.vision.transforms.tracing import UNKNOWN


class Fetched(NamedTuple):
    """A sample as it was read, with the size that its image has in the file if it was decoded smaller."""

    id: int
    sample: Any
    size: Size | None
    job: Job


class ImageAssembler(Assembler):
    """Makes batches of image samples.

    Args:
        evaluation: For training: what the other splits do, to compare their normalisation.
        mix_until: The first epoch without mosaics and mixup.
        prepare: Returns a sample as the transforms are to see it.

    Attributes:
        cache: The decode cache, if there is one.
    """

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
        self.pipeline, self.packer, self._evaluation, self._prepare = pipeline, packer, evaluation, prepare
        self.cache: DecodeCache | None = None
        self.mixing: Mixing | None = None
        self._step_canvas: Callable[[float], Size] | None = None  # given a number from 0 to 1
        if augment := planned_augment(recipe.transforms):
            if augment.multi_scale:
                self._step_canvas = functools.partial(augment.step_canvas, pipeline.canvas)  # type: ignore[arg-type]
                self.pipeline = dataclasses.replace(pipeline, canvas=self._step_canvas(1))
            if augment.mosaic or augment.mixup:
                self.mixing = Mixing(self.pipeline, augment, mix_until)
        source: Any = self.source
        self._read_ahead = None if (shards := shards_of(source)) is None else ReadAhead(shards, source.pixel_roles)
        self.runs_user_code = self.recipe.own_collate or not (
            isinstance(self.source, ImageSource) and self.pipeline.is_built_in
        )
        self._range_checks = 8  # an image may lack the dark or bright pixels that show how it is scaled

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        if self._read_ahead is None:
            return super().jobs(plan, rank, epoch, key)
        return self._read_ahead.jobs(plan, rank, epoch, key, self.is_cached)

    def close(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()

    def fetch(self, index: int, job: Job) -> Fetched:
        if not isinstance(self.source, ImageSource):
            return Fetched(index, self.source[index], None, job)
        if (pixels := self.cache.get(index) if self.cache else None) is None:
            pixels = self.source.pixels(index, self.pipeline.working_size, job.extra)
            if self.cache:
                self.cache.put(index, pixels)
        return Fetched(index, sample_of(pixels, self.source.fields(index, job.extra)), pixels.size, job)

    def is_cached(self, ids: Ids) -> NDArray[np.bool_]:
        """Tell which samples are decoded already, so that nothing need read ahead for them."""
        return np.array([self.cache is not None and index in self.cache.records for index in ids.tolist()], bool)

    def process(self, sample: Fetched, key: int) -> Sample:
        index, job = sample.id, sample.job
        (valid, size), canvas = self._piece(sample), self._canvas(job)
        finished, matrix = None, UNKNOWN
        if self.mixing and canvas and job.epoch < self.mixing.until:
            partners = self._partners(key, job)
            finished = self.mixing.mixed((valid, size), partners.__next__, canvas, generator(derive(key, "mixing")))
        if finished is None:
            finished, matrix, real = self.pipeline.placed(valid, size, generator(key), canvas)
        else:
            real = footprint(whole := size_of(finished["image"]), np.eye(3), whole)
        if self._range_checks and finished["image"].dtype != np.uint8:
            self._range_checks -= 1
            self._check_range(finished, valid, size)
        names = names_of(self.source)
        name = str(index if names is None else names[index])
        if isinstance(self.source, ImageSource) and (original := self.source.original_size(index)):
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

    def _piece(self, fetched: Fetched) -> Piece:
        _, raw, size, _ = fetched
        valid = raw if size else self.pipeline.schema.validate(raw)
        valid = self._prepare(valid) if self._prepare else valid
        if size is None and self.needs_copies:  # a decoded sample is nobody else's
            valid = copied(valid)
        return valid, size or size_of(valid["image"])

    def _canvas(self, job: Job) -> Size | None:
        """Return the size of a step's images, which follows from where its global batch begins."""
        if self._step_canvas is None:
            return self.pipeline.canvas
        return self._step_canvas(derive(job.key, "canvas", int(job.share.positions[0]) - self.recipe.rank) / 2**64)

    def _partners(self, key: int, job: Job) -> Iterator[Piece]:
        """Yield the samples of the same split that a sample's key names."""
        job = dataclasses.replace(job, extra=None)  # nothing was read ahead for them
        for own in (derive(key, "partner", number) for number in itertools.count()):
            found = self._fetch_or_substitute(self.recipe.spare(own), own, job)
            assert found
            yield self._piece(found[1])

    def _check_range(self, finished: Sample, valid: Sample, size: Size) -> None:
        """Catch the user's own function normalising, which no look at the arguments can."""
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
        raise DataError("Give mosaic, mixup and multi_scale to one Augment of train_transforms, not to several.")
    return next(iter(found), None)
