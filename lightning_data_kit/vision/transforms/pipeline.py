"""Take an image sample through its transforms and onto the output canvas, keeping track of where its pixels went."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.randomness import own_random_state
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema, Warp
from lightning_data_kit.vision.footprints import Footprint, footprint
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
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.augment import Augment, check_resizable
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
    """

    transforms: list[Transform]
    canvas: Size | None
    max_side: int | None
    schema: Schema = STANDARD_SCHEMA
    traced: bool = False
    resize: Resize = LETTERBOX

    def __post_init__(self) -> None:
        last = self.transforms[-1] if self.transforms else None
        self._fused = last if isinstance(last, Augment) else None
        self._earlier = self.transforms[:-1] if self._fused else self.transforms

    @property
    def is_built_in(self) -> bool:
        """Whether no code of the user's or of another library runs."""
        return all(type(transform) is Augment for transform in self.transforms)

    @property
    def working_settings(self) -> str:
        """All that `working_size` depends on."""
        augment = self._fused or _NO_CHANGE
        output = self.canvas, self.resize.settings, *augment.zoom_settings
        return repr((self.max_side, None if self._earlier else output))

    def working_size(self, size: Size) -> Size:
        """Return the size to decode an image to. It follows from the settings, never from a random draw."""
        capped = self._capped(size)
        if self._earlier:
            return capped
        augment = self._fused or _NO_CHANGE
        zoom = augment.needed_zoom(size, *self._output(size, self.canvas))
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
        sample, size, matrix = self.prepared(sample, size, rng)
        canvas, how = self._output(size, canvas or self.canvas)
        if not self._fused and size == size_of(sample["image"]) == canvas and how.zoom == 1:
            moved = np.eye(3)
        elif self._fused or how.mode != "letterbox":
            sample, moved = (self._fused or _NO_CHANGE).onto(sample, size, canvas, rng, self.schema, how)
        else:
            check_resizable(sample, size, self.schema)
            moved = letterbox(size, canvas)
            image = warp_image(sample["image"], size, moved, canvas)
            sample = self.schema.warp({**sample, "image": image}, Warp(moved, size, canvas))
        return sample, moved if matrix is None else moved @ matrix, footprint(size, moved, canvas)

    def prepared(self, sample: Sample, size: Size, rng: np.random.Generator) -> tuple[Sample, Size, Matrix | None]:
        """Run all the transforms but a last `Augment`. Return the sample, its frame, and what moved it."""
        if not self._earlier:
            return sample, size, None
        sample, matrix = self._at_working_size(sample, size)
        for transform in self._earlier:
            sample, moved = self._through(transform, sample, rng)
            matrix = moved @ matrix
        return sample, size_of(sample["image"]), matrix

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
        sample = {**sample, "image": resize(sample["image"], working)}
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
