"""Take an image sample through its transforms and onto the output canvas, keeping track of where its pixels went."""

import copy
import functools
import math
from dataclasses import dataclass

import numpy as np

from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.randomness import own_random_state
from lightning_data_kit.vision.resampling import (
    SHARP_UP_TO,
    Matrix,
    Size,
    letterbox,
    resize,
    scaled,
    scaling,
    size_of,
    warp_mask,
)
from lightning_data_kit.vision.samples import Sample, moved_targets, tidied, warped
from lightning_data_kit.vision.transforms.augment import Augment, check_resizable
from lightning_data_kit.vision.transforms.library_step import LibraryStep
from lightning_data_kit.vision.transforms.torchvision_steps import TorchvisionV1
from lightning_data_kit.vision.transforms.tracing import UNKNOWN, trace_along, trace_apart

_NO_CHANGE = Augment()
# One resample from slightly too few pixels keeps more detail than two resamples from enough.
_SHORT_BY_AT_MOST = 1.1


@dataclass
class Fitting:
    """One split's way from a decoded sample to one of the output's size.

    Attributes:
        steps: The transforms.
        canvas: ``image_size``, at its largest if steps differ, or ``None`` to keep each image's size.
        max_side: The longest side that the transforms see.
        ignore_index: What a mask is padded with.
        traced: Whether to find out how other libraries' transforms move the pixels.
    """

    steps: list[Transform]
    canvas: Size | None
    max_side: int | None
    ignore_index: int
    traced: bool

    def __post_init__(self) -> None:
        last = self.steps[-1] if self.steps else None
        self._fused = last if isinstance(last, Augment) else None
        self._earlier = self.steps[:-1] if self._fused else self.steps

    @property
    def is_built_in(self) -> bool:
        """Whether no code of the user's or of another library runs."""
        return all(type(step) is Augment for step in self.steps)

    @property
    def working_settings(self) -> str:
        """All that `working_size` depends on."""
        augment = self._fused or _NO_CHANGE
        return repr((self.max_side, None if self._earlier else (self.canvas, augment.zoom_limits, augment.resamples)))

    def working_size(self, size: Size) -> Size:
        """Return the size to decode an image to. It follows from the settings, never from a random draw."""
        capped = self._capped(size)
        if self._earlier:
            return capped
        augment = self._fused or _NO_CHANGE
        zoom = augment.needed_zoom(size, self.canvas or capped)
        if zoom * SHARP_UP_TO >= 1:
            return size
        most = _SHORT_BY_AT_MOST if augment.resamples else 1
        half = 2 ** math.floor(math.log2(most / zoom))  # halving is cheap, and may be near enough
        if zoom * half * SHARP_UP_TO >= 1:
            return scaled(size, 1 / half)
        return scaled(size, zoom)

    def apply(
        self, sample: Sample, size: Size, rng: np.random.Generator, canvas: Size | None = None
    ) -> tuple[Sample, Matrix]:
        """Return the finished sample and the matrix from the file's pixels to its own.

        Args:
            sample: A tidy sample whose image has the working size.
            size: The frame of its boxes, keypoints and mask.
            rng: The sample's generator.
            canvas: This step's, if steps differ.
        """
        sample, size, matrix = self.prepared(sample, size, rng)
        canvas = canvas or self.canvas or (size if self._earlier else self._capped(size))
        if self._fused:
            sample, moved = self._fused.onto(sample, size, canvas, rng, self.ignore_index)
        elif size == size_of(sample["image"]) == canvas:
            moved = np.eye(3)
        else:
            check_resizable(sample, size)
            moved = letterbox(size, canvas)
            sample = warped(sample, size, moved, canvas, self.ignore_index)
        return sample, moved if matrix is None else moved @ matrix

    def prepared(self, sample: Sample, size: Size, rng: np.random.Generator) -> tuple[Sample, Size, Matrix | None]:
        """Run all the transforms but a last `Augment`. Return the sample, its frame, and what moved it."""
        if not self._earlier:
            return sample, size, None
        sample, matrix = self._at_working_size(sample, size)
        for step in self._earlier:
            sample, moved = self._through(step, sample, rng)
            matrix = moved @ matrix
        return sample, size_of(sample["image"]), matrix

    def _capped(self, size: Size) -> Size:
        return scaled(size, self.max_side / max(size)) if self.max_side and max(size) > self.max_side else size

    def _at_working_size(self, sample: Sample, size: Size) -> tuple[Sample, Matrix]:
        """Bring everything into the image's frame."""
        working = self._capped(size)
        matrix = scaling(size, working)
        sample = {**sample, "image": resize(sample["image"], working)}
        if working != size:
            check_resizable(sample, size)
            if sample.get("mask") is not None:
                sample["mask"] = warp_mask(sample["mask"], matrix, working, self.ignore_index)
            sample = moved_targets(sample, matrix, working)
        return sample, matrix

    def _through(self, step: Transform, sample: Sample, rng: np.random.Generator) -> tuple[Sample, Matrix]:
        if isinstance(step, Augment):
            size = size_of(sample["image"])
            return step.onto(sample, size, size, rng, self.ignore_index)

        def run(sample: Sample, rng: np.random.Generator = rng) -> Sample:
            if isinstance(step, LibraryStep):
                return tidied(step.on_sample(sample, rng, self.ignore_index))
            return tidied(step.apply(sample, rng))

        if not self.traced:
            return run(sample), UNKNOWN
        if not isinstance(step, LibraryStep) or isinstance(step, TorchvisionV1):
            return trace_apart(run, sample)
        if not step.declared(sample):
            step.check(sample)
            return trace_along(run, sample)
        with own_random_state():  # further fields would be out of step with the markers, so those go first, alone
            traced, matrix = trace_along(functools.partial(run, rng=copy.deepcopy(rng)), copied(sample))
        sample = run(sample)
        return sample, matrix if np.array_equal(traced["image"], sample["image"]) else UNKNOWN
