"""Take an image sample through its transforms and onto the output canvas, keeping track of where its pixels went."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.randomness import own_random_state
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema, Warp
from lightning_data_kit.vision.footprints import Footprint, footprint
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import (
    SHARP_UP_TO,
    Matrix,
    Size,
    letterbox,
    resize,
    scaled,
    scaling,
    size_of,
    warp_image,
)
from lightning_data_kit.vision.samples import NORMALIZATION, Sample
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.augment import Augment, check_resizable
from lightning_data_kit.vision.transforms.fusion.fused import FusedTransforms
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.resizing import LETTERBOX, Resize
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV1
from lightning_data_kit.vision.transforms.tracing import UNKNOWN, trace_along, trace_apart

_NO_CHANGE = Augment()
# One resample from slightly too few pixels keeps more detail than two resamples from enough.
_SHORT_BY_AT_MOST = 1.1


@dataclass
class ImagePipeline:
    """Transforms and resizes one split's decoded samples.

    Attributes:
        transforms: The split's own, in order.
        canvas: ``image_size``, at its largest if steps differ, or ``None`` to keep each image's size.
        max_side: The longest side that the transforms see.
        schema: The fields that move with the image.
        traced: Whether to find out how other libraries' transforms move the pixels.
        resize: How an image meets the canvas.
        defers_normalization: Whether a fused ``Normalize`` at the end is left for the `Packer` to pass to the batch.
    """

    transforms: list[Transform]
    canvas: Size | None
    max_side: int | None
    schema: Schema = STANDARD_SCHEMA
    traced: bool = False
    resize: Resize = LETTERBOX
    defers_normalization: bool = False

    def __post_init__(self) -> None:
        for own in (type(it) for it in self.transforms if isinstance(it, Augment)):
            if own.apply is not Augment.apply or own.__call__ is not Augment.__call__:
                raise DataError(
                    f"{own.__name__} overrides Augment's apply or __call__, which an image DataModule does not call. "
                    "Pass a list instead: [Augment(...), your_function]."
                )
        last = self.transforms[-1] if self.transforms else None
        self._augment = last if isinstance(last, Augment) else None
        self._earlier = self.transforms[:-1] if self._augment else self.transforms
        first = self._earlier[0] if self._earlier else None
        has_second = any(field.is_image for field in self.schema.fields.values())  # for the library, at full size
        self._first_fused = first if isinstance(first, FusedTransforms) and not has_second else None

    @property
    def is_built_in(self) -> bool:
        """Whether no code of the user's or of another library runs."""
        return all(type(transform) is Augment for transform in self.transforms)

    @property
    def takes_deferred(self) -> bool:
        """Whether it shows only a part of most images, in one resample. Then it may be given a `DeferredImage`."""
        if self._earlier:
            return len(self.transforms) == 1 and self._first_fused is not None and self._first_fused.crops
        return self.is_built_in and (self.resize.slides or (self._augment or _NO_CHANGE).draws.crop)

    @property
    def working_settings(self) -> str:
        """All that `working_size` depends on."""
        augment = self._augment or _NO_CHANGE
        output = self.canvas, self.resize.settings, *augment.draws.zoom_settings
        if self._first_fused:
            return repr((self.max_side, output, self._first_fused.settings, len(self.transforms) == 1))
        return repr((self.max_side, None if self._earlier else output))

    def working_size(self, size: Size) -> Size:
        """Return the size to decode an image to. It follows from the settings, never from a random draw."""
        augment = self._augment or _NO_CHANGE
        if self._first_fused:
            zoom, resizes = self._needed_by_fused(self._first_fused, size)
        elif self._earlier:
            return self._capped(size)
        else:
            zoom, resizes = augment.draws.needed_zoom(size, *self._output(size, self.canvas)), []
        if zoom * SHARP_UP_TO >= 1:
            return size
        most = _SHORT_BY_AT_MOST if (self._first_fused or augment.draws).resamples else 1
        half = 2 ** math.floor(math.log2(most / zoom))  # halving is cheap, and may be near enough
        if zoom * half * SHARP_UP_TO >= 1:
            return scaled(size, 1 / half)
        working = scaled(size, zoom)  # to be a pixel off a transform's own size would blur the image
        return next((own for own in resizes if math.dist(own, working) < 2), working)

    def apply(
        self, sample: Sample, size: Size, rng: np.random.Generator, canvas: Size | None = None
    ) -> tuple[Sample, Matrix]:
        """Return the finished sample and the matrix from the file's pixels to its own.

        Args:
            sample: A valid sample whose image has the working size.
            size: The frame of its fields.
            rng: The sample's generator.
            canvas: This step's, if steps differ.
        """
        return self.placed(sample, size, rng, canvas)[:2]

    def placed(
        self, sample: Sample, size: Size, rng: np.random.Generator, canvas: Size | None
    ) -> tuple[Sample, Matrix, Footprint]:
        """Return what `apply` does, and where on its canvas the image lies."""
        last = [] if self._augment else self.transforms[-1:]
        sample, size, matrix = self._after(self.transforms[:-1], sample, size, None, rng)
        if last and (draft := self._drafted(last[0], sample, size, matrix, rng)):
            if not last[0].moves and self.canvas not in (None, size):  # any that moves has made this check
                check_resizable(sample, size, self.schema)
            finished, moved, real = self._on_canvas(draft, canvas or self.canvas, rng)
            return finished, moved if matrix is None else moved @ matrix, real
        sample, size, matrix = self._after(last, sample, size, matrix, rng)
        canvas, how = self._output(size, canvas or self.canvas)
        if not self._augment and size == size_of(sample["image"]) == canvas and how.zoom == 1:
            sample, moved = {**sample, "image": sample["image"][:, :]}, np.eye(3)
        elif self._augment or how.mode != "letterbox":
            sample, moved = (self._augment or _NO_CHANGE).onto(sample, size, canvas, rng, self.schema, how)
        else:
            check_resizable(sample, size, self.schema)
            moved = letterbox(size, canvas)
            image = warp_image(sample["image"], size, moved, canvas)
            sample = self.schema.warp({**sample, "image": image}, Warp(moved, size, canvas))
        return sample, moved if matrix is None else moved @ matrix, footprint(size, moved, canvas)

    def prepared(self, sample: Sample, size: Size, rng: np.random.Generator) -> tuple[Sample, Size, Matrix | None]:
        """Run all the transforms but a last `Augment`. Return the sample, its frame, and what moved it."""
        return self._after(self._earlier, sample, size, None, rng)

    def _after(
        self, transforms: list[Transform], sample: Sample, size: Size, matrix: Matrix | None, rng: np.random.Generator
    ) -> tuple[Sample, Size, Matrix | None]:
        """Run some transforms, given what has moved the sample so far, which is ``None`` while it is as decoded."""
        for transform in transforms:
            if draft := self._drafted(transform, sample, size, matrix, rng):
                sample, moved = draft.normalized(), draft.matrix
            else:
                if matrix is None:
                    sample, matrix = self._at_working_size(sample, size)
                sample, moved = self._through(_unfused(transform), sample, rng)
            size, matrix = size_of(sample["image"]), moved if matrix is None else moved @ matrix
        return sample, size, matrix

    def _drafted(
        self, transform: Transform, sample: Sample, size: Size, matrix: Matrix | None, rng: np.random.Generator
    ) -> Draft | None:
        """Return what fused transforms would make of a sample, or ``None`` for any others."""
        if not (isinstance(transform, FusedTransforms) and transform.takes(sample, self.schema)):
            return None
        draft = Draft(sample, size, self.schema)
        if matrix is None and (capped := self._capped(size)) != size:
            check_resizable(sample, size, self.schema)
            draft.move(scaling(size, capped), capped)
        return transform.drafted(draft, sample, size, rng, self.schema)

    def _on_canvas(
        self, draft: Draft, canvas: Size | None, rng: np.random.Generator
    ) -> tuple[Sample, Matrix, Footprint]:
        """Finish a draft as `placed` does a sample, in the same resample."""
        size, moved = draft.size, np.eye(3)
        canvas, how = self._output(size, canvas)
        if how.mode != "letterbox" or size != canvas:
            moved = (
                letterbox(size, canvas)
                if how.mode == "letterbox"
                else _NO_CHANGE.draws.draw(size, canvas, rng, how).matrix
            )
            draft.move(moved, canvas)
        if not self.defers_normalization:
            sample = draft.normalized()
        elif draft.normalization in (None, Normalization()):
            sample = draft.finished()
        else:
            sample = {**draft.finished(), NORMALIZATION: draft.normalization}
        return sample, draft.matrix, footprint(size, moved, canvas)

    def _needed_by_fused(self, first: FusedTransforms, size: Size) -> tuple[float, list[Size]]:
        """Return the share of an image's resolution that is needed, and the sizes that it may first be resized to."""

        def fit(own: Size) -> float:
            return (
                _NO_CHANGE.draws.needed_zoom(own, *self._output(own, self.canvas)) if len(self.transforms) == 1 else 1
            )

        capped = self._capped(size)
        outcomes = first.outcomes(capped)
        zoom = max(own.needed_zoom(fit) for own in outcomes) * max(capped) / max(size)
        return zoom, sorted(own.first_resize for own in outcomes if own.first_resize)

    def _output(self, size: Size, image_size: Size | None) -> tuple[Size, Resize]:
        """Return the canvas for what has come through the earlier transforms, and how it gets there."""
        own = size if self._earlier else self._capped(size)
        if image_size is None:
            return own, LETTERBOX
        how = replace(self.resize, zoom=max(own) / max(size)) if self.resize.mode == "crop" else self.resize
        return how.canvas(size, image_size, self.max_side), how

    def _capped(self, size: Size) -> Size:
        return scaled(size, self.max_side / max(size)) if self.max_side and max(size) > self.max_side else size

    def _at_working_size(self, sample: Sample, size: Size) -> tuple[Sample, Matrix]:
        """Bring everything into the image's frame."""
        working = self._capped(size)
        matrix = scaling(size, working)
        sample = {**sample, "image": resize(sample["image"][:, :], working)}
        if working != size:
            check_resizable(sample, size, self.schema)
            sample = self.schema.warp(sample, Warp(matrix, size, working))
        return sample, matrix

    def _through(self, transform: Transform, sample: Sample, rng: np.random.Generator) -> tuple[Sample, Matrix]:
        schema = self.schema
        if isinstance(transform, Augment):
            size = size_of(sample["image"])
            return transform.onto(sample, size, size, rng, schema)

        def run(sample: Sample) -> Sample:
            if isinstance(transform, LibraryTransform):
                return schema.validate(transform.on_sample(sample, rng, schema))
            return schema.validate(transform.apply(schema.as_arrays(sample), rng))

        if not self.traced:
            return run(sample), UNKNOWN
        if not isinstance(transform, LibraryTransform) or isinstance(transform, TorchvisionV1):
            return trace_apart(run, sample, schema)
        apart = transform.images_apart(sample, schema)
        if not (apart or transform.declared(sample, schema)):
            transform.check(sample, schema)
            return trace_along(transform, sample, schema, rng)
        with own_random_state():  # further fields would be out of step with the markers, so those go first, alone
            traced, matrix = trace_along(transform, copied(sample | dict.fromkeys(apart)), schema, copy.deepcopy(rng))
        sample = run(sample)
        return sample, matrix if np.array_equal(traced["image"], sample["image"]) else UNKNOWN


def _unfused(transform: Transform) -> Transform:
    return transform.unfused if isinstance(transform, FusedTransforms) else transform
