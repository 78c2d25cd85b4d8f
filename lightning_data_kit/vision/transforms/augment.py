"""`Augment`: the built-in augmentation, with its geometry drawn as one matrix."""

import dataclasses
import numbers
import random
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from lightning_data_kit.engine.containers import PairOrCount, PairOrNumber, Pairs, plain_arguments
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema, Warp
from lightning_data_kit.vision.footprints import footprint
from lightning_data_kit.vision.resampling import Image, Matrix, Size, size_of
from lightning_data_kit.vision.samples import Sample, as_image, is_image_sample, warp_recolored
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.algebra.operations import has_colors
from lightning_data_kit.vision.transforms.draws import AugmentDraws, Draw
from lightning_data_kit.vision.transforms.jitter import jitter_matrix
from lightning_data_kit.vision.transforms.ranges import Range
from lightning_data_kit.vision.transforms.resizing import LETTERBOX, Resize

CLASS_PATH = "lightning_data_kit.Augment"


@dataclass(repr=False)
class Augment(Transform):
    """Random geometric and color augmentation, mosaic and mixup, for images and their targets.

    As the last of ``train_transforms`` it does all its geometry and the resize in one resampling step, and JPEGs are
    decoded no larger than needed. Elsewhere in a list, or called on a sample, it keeps the image's size.

    A range is ``(low, high)``, or one number for a symmetric range: ``rotate=10`` means ``(-10, 10)``, and
    ``brightness=0.2`` means ``(0.8, 1.2)``.

    Args:
        hflip: The probability of a horizontal flip.
        vflip: The probability of a vertical flip.
        scale: The zoom range, about the center. 1 is the size that ``resize`` gives.
        crop: The range of a random crop's area, as a fraction of the image's. The crop has the output's aspect ratio
            where possible, and is resized without distortion.
        translate: The translation range along each axis, as a fraction of the output size.
        rotate: The rotation range, in degrees counterclockwise.
        brightness: The range of the brightness factor.
        contrast: The range of the contrast factor. Three channels are scaled about their mean gray, and any other
            number of bands each about its own mean.
        saturation: The range of the saturation factor. Like ``hue``, it treats three channels as RGB, leaves one
            channel unchanged, and raises for any other number.
        hue: The range of the hue shift, as a fraction of the color wheel, up to 0.5.
        aspect: The range of the crop's aspect ratio, relative to the output's. The crop is then stretched to the output
            regardless of ``resize``, as in torchvision's ``RandomResizedCrop``.
        shear: The shear range along each axis, in degrees.
        rotate90: The probability of a rotation by 0, 90, 180 or 270 degrees, which is applied before the resize.
        grayscale: The probability of converting to grayscale. The number of channels stays the same.
        rand_augment: RandAugment's (number of operations, magnitude from 0 to 30), or ``True`` for (2, 9).
        trivial_augment: Whether to apply TrivialAugment (Wide): one operation at a random magnitude.
        blur: The probability of a Gaussian blur.
        blur_sigma: The range of its standard deviation, in pixels of the output.
        erase: The probability of filling a rectangle of 2 to 33% of the output with the image's mean color.
        mosaic: The probability of joining the image with three other training images in a 2 x 2 grid.
        mixup: The probability of blending the image with another image or mosaic.
        cutmix: For classification, the probability of pasting a rectangle of another image, instead of mixup.
        mixup_alpha: For classification, mixup's weight is drawn from Beta(alpha, alpha).
        cutmix_alpha: The same for cutmix.
        copy_paste: The probability of pasting about half of another image's objects. It needs instance masks.
        mix_within_batch: Whether to mix with images from the same batch instead of the whole split. A mosaic then
            decodes one image instead of four.
        mix_until: The first epoch without any mixing. A negative number counts from the Trainer's ``max_epochs``.
        multi_scale: The range of a factor on ``image_size``, sampled per step. Sides are rounded to multiples of 32.
        min_visibility: A box is dropped if less than this fraction of its area stays inside the image.
        keypoint_pairs: The keypoints that swap in a flip, such as the left and the right eye.

    Example:
        >>> augment = Augment(hflip=0.5, scale=(0.8, 1.2), rotate=10, brightness=0.2)
        >>> data = DetectionDataModule("annotations.json", image_size=512, train_transforms=augment)
    """

    hflip: float = 0.0
    vflip: float = 0.0
    scale: PairOrNumber | None = None
    crop: tuple[float, float] | None = None
    translate: PairOrNumber = 0.0
    rotate: PairOrNumber = 0.0
    brightness: PairOrNumber = 0.0
    contrast: PairOrNumber = 0.0
    saturation: PairOrNumber = 0.0
    hue: PairOrNumber = 0.0
    _: KW_ONLY
    aspect: tuple[float, float] | None = None
    shear: PairOrNumber = 0.0
    rotate90: float = 0.0
    grayscale: float = 0.0
    rand_augment: PairOrCount = False
    trivial_augment: bool = False
    blur: float = 0.0
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    erase: float = 0.0
    mosaic: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    mixup_alpha: float = 0.2
    cutmix_alpha: float = 1.0
    copy_paste: float = 0.0
    mix_within_batch: bool = False
    mix_until: int | None = None
    multi_scale: PairOrNumber | None = None
    min_visibility: float = 0.0
    keypoint_pairs: Pairs = ()

    def __post_init__(self) -> None:
        vars(self).update(plain_arguments(vars(self)))
        shares = "hflip", "vflip", "rotate90", "grayscale", "blur", "erase", "mosaic", "mixup", "cutmix", "copy_paste"
        for name in (*shares, "min_visibility"):
            if not 0 <= getattr(self, name) <= 1:
                raise DataError(f"Augment({name}={getattr(self, name)!r}) must be from 0 to 1.")
        if not (self.mixup_alpha > 0 and self.cutmix_alpha > 0):
            raise DataError("Augment's mixup_alpha and cutmix_alpha must be above 0.")
        if not isinstance(self.mix_until, numbers.Integral | None):
            raise DataError(f"Augment(mix_until={self.mix_until!r}) must be an epoch, or negative to count back.")
        self.draws = AugmentDraws(self)
        self.moves = bool(self.hflip or self.vflip or self.rotate90 or self.draws.resamples or self.needs_plan)
        self.may_write = type(self) is not Augment

    @staticmethod
    def imagenet(
        *, hflip: float = 0.5, crop: Range = (0.08, 1.0), aspect: Range = (3 / 4, 4 / 3), **others: Any
    ) -> "Augment":
        """Return ImageNet's standard recipe: ``RandomResizedCrop`` and a flip. It takes any argument of `Augment`."""
        return Augment(hflip=hflip, crop=crop, aspect=aspect, **others)

    @staticmethod
    def yolo(
        *,
        hflip: float = 0.5,
        scale: Range | float | None = (0.5, 1.5),
        translate: Range | float = 0.1,
        brightness: Range | float = 0.4,
        saturation: Range | float = 0.7,
        hue: Range | float = 0.015,
        mosaic: float = 1.0,
        mix_until: int | None = -10,
        min_visibility: float = 0.1,
        **others: Any,
    ) -> "Augment":
        """Return YOLO's recipe, with mosaics until the last ten epochs. It takes any argument of `Augment`."""
        return Augment(
            hflip=hflip,
            scale=scale,
            translate=translate,
            brightness=brightness,
            saturation=saturation,
            hue=hue,
            mosaic=mosaic,
            mix_until=mix_until,
            min_visibility=min_visibility,
            **others,
        )

    @staticmethod
    def cityscapes(
        *,
        hflip: float = 0.5,
        scale: Range | float | None = (0.5, 2.0),
        brightness: Range | float = 0.125,
        contrast: Range | float = 0.5,
        saturation: Range | float = 0.5,
        hue: Range | float = 0.05,
        **others: Any,
    ) -> "Augment":
        """Return the recipe for street scenes under ``resize="crop"``. It takes any argument of `Augment`."""
        return Augment(
            hflip=hflip, scale=scale, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue, **others
        )

    def __repr__(self) -> str:
        return f"Augment({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"

    def __call__(self, sample: Any) -> Any:
        """Augment a sample, or a lone image, with draws that follow from the ``random`` module's state."""
        return self.apply(sample, np.random.default_rng(random.getrandbits(64)))

    def to_config(self) -> Any:
        """Return the plain form that checkpoints hold, which ``train_transforms`` also takes. A subclass has none."""
        return {"class_path": CLASS_PATH, "init_args": self._given()} if type(self) is Augment else self

    def _given(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}

    @property
    def is_augmentation(self) -> bool:
        return self.draws.are_random or self.needs_plan

    @property
    def needs_floats(self) -> bool:
        """Whether it has operations that take only uint8, or values from 0 to 1."""
        return bool(self.rand_augment or self.trivial_augment or self.blur or self.erase)

    @property
    def mixes(self) -> bool:
        """Whether it makes samples of several."""
        return bool(self.mosaic or self.mixup or self.cutmix or self.copy_paste)

    @property
    def needs_plan(self) -> bool:
        """Whether it looks beyond the one sample, to others or to the step."""
        return self.mixes or bool(self.multi_scale)

    def apply(self, sample: Any, rng: np.random.Generator, schema: Schema = STANDARD_SCHEMA) -> Any:
        if self.needs_plan:
            raise DataError(
                "copy_paste, mosaic, mixup and multi_scale work only in the train_transforms of an image DataModule."
            )
        if not is_image_sample(sample):
            return self.apply({"image": as_image(sample)}, rng)["image"]
        sample = schema.validate(sample)
        size = size_of(sample["image"])
        return self.onto(sample, size, size, rng, schema)[0]

    def onto(
        self,
        sample: Sample,
        size: Size,
        canvas: Size,
        rng: np.random.Generator,
        schema: Schema,
        resize: Resize = LETTERBOX,
    ) -> tuple[Sample, Matrix]:
        """Augment a sample from the frame ``size`` onto a canvas. Return it and the matrix that moved it."""
        draw = self.draws.draw(size, canvas, rng, resize)
        sample = self.moved(sample, size, draw, canvas, schema)
        if draw.retouching:
            sample = draw.retouching.applied(sample, schema, [footprint(size, draw.matrix, canvas)])
        return sample, draw.matrix

    def moved(
        self, sample: Sample, size: Size, draw: Draw, canvas: Size, schema: Schema, onto: Image | None = None
    ) -> Sample:
        """Return a sample as a draw has it, on a new canvas or on the free part of one."""
        if self.moves:
            refuse_left_behind(schema.undeclared(sample, size), self)
        elif size != canvas:
            check_resizable(sample, size, schema)
        if self.grayscale or self.rand_augment or self.trivial_augment:  # whatever this sample has drawn
            has_colors(sample["image"].shape[2], "Augment's grayscale, rand_augment and trivial_augment")
        color = jitter_matrix(sample["image"], draw.values)
        image = warp_recolored(sample["image"], size, draw.matrix, canvas, color, onto)
        warp = Warp(draw.matrix, size, canvas, self.min_visibility, self.keypoint_pairs, color)
        return schema.warp({**sample, "image": image}, warp)


def check_resizable(sample: Sample, size: Size, schema: Schema) -> None:
    """Refuse a sample with a spatial field that would not be resized with its image."""
    refuse_left_behind(schema.undeclared(sample, size), "Resizing to image_size or max_side")
