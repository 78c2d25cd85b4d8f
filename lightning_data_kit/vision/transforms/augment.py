"""`Augment`: the built-in augmentation, drawn as one matrix for geometry and one for colour."""

import dataclasses
import math
import numbers
import operator
import random
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema, Warp
from lightning_data_kit.vision.resampling import Image, Matrix, Size, size_of
from lightning_data_kit.vision.samples import Sample, as_image, is_image_sample, warp_recoloured
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.resizing import LETTERBOX, Resize

CLASS_PATH = "lightning_data_kit.Augment"

Range = tuple[float, float]

_MOST_ENLARGED = 1.25
_STRIDE = 32
_KEEPS_THE_GRID = {"scale": 1, "crop": 1, "translate": 0, "rotate": 0}
_COLOURS = ("brightness", "contrast", "saturation", "hue")
_LUMA = [0.299, 0.587, 0.114]
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
# For each ranged argument: the value that changes nothing, and the bounds of its range.
_RANGES = {
    "scale": (1, 0.01, 100),
    "translate": (0, -1, 1),
    "rotate": (0, -360, 360),
    "brightness": (1, 0, 16),
    "contrast": (1, 0, 16),
    "saturation": (1, 0, 16),
    "hue": (0, -0.5, 0.5),
}


class Draw(NamedTuple):
    """One sample's random choices."""

    matrix: Matrix
    values: dict[str, float]


@dataclass(repr=False)
class Augment(Transform):
    """Random flips, zoom, crop, shift, rotation and colour jitter, for images and their targets.

    As the last of ``train_transforms`` it does all its geometry and the letterbox in one resample, from a JPEG decoded
    no larger than needed. Elsewhere in a list, or called on a sample, it keeps the image's size.

    A range is ``(low, high)``, or one number for that much to either side of no change.

    Args:
        hflip: The probability of a left-right flip.
        vflip: The probability of a top-bottom flip.
        scale: The range of the zoom about the middle, where 1 is the size that ``resize`` gives.
        crop: The range of the share of the image's area that a random window keeps. The window has the output's shape
            where it can, and is enlarged to fit without distortion.
        translate: The translation range along each axis, as a share of the output's size.
        rotate: The rotation range, in degrees anticlockwise.
        brightness: The range of the factor on all values.
        contrast: The range of the factor on the distance from the image's mean grey, or from each band's own mean
            unless there are three channels.
        saturation: The range of the factor on the distance from each pixel's grey. Like ``hue`` it takes three
            channels for RGB, leaves one as it is, and refuses any other number.
        hue: The range of the hue shift, as a share of the colour wheel, up to 0.5.
        mosaic: The probability that a sample is laid corner to corner with three others of the training split.
        mixup: The probability that it is blended with another, which may be a mosaic too.
        mix_until: The first epoch without mosaic and mixup. A negative number counts from the Trainer's ``max_epochs``.
        multi_scale: The range of the factor on ``image_size`` that each step draws. Sides become multiples of 32.
        min_visibility: The share of its area that a box must keep inside the image, or be dropped.
        keypoint_pairs: Keypoints that trade places in a mirror image, such as the left and the right eye.

    Example:
        >>> augment = Augment(hflip=0.5, scale=(0.8, 1.2), rotate=10, brightness=0.2)
        >>> data = DetectionDataModule("annotations.json", image_size=512, train_transforms=augment)
    """

    hflip: float = 0.0
    vflip: float = 0.0
    scale: tuple[float, float] | float | None = None
    crop: tuple[float, float] | None = None
    translate: tuple[float, float] | float = 0.0
    rotate: tuple[float, float] | float = 0.0
    brightness: tuple[float, float] | float = 0.0
    contrast: tuple[float, float] | float = 0.0
    saturation: tuple[float, float] | float = 0.0
    hue: tuple[float, float] | float = 0.0
    _: KW_ONLY
    mosaic: float = 0.0
    mixup: float = 0.0
    mix_until: int | None = None
    multi_scale: tuple[float, float] | float | None = None
    min_visibility: float = 0.0
    keypoint_pairs: Sequence[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        for name in ("hflip", "vflip", "mosaic", "mixup", "min_visibility"):
            if not 0 <= getattr(self, name) <= 1:
                raise DataError(f"Augment({name}={getattr(self, name)!r}) must be from 0 to 1.")
        if not isinstance(self.mix_until, numbers.Integral | None):
            raise DataError(f"Augment(mix_until={self.mix_until!r}) must be an epoch, or negative to count back.")
        self._factors = _range("multi_scale", self.multi_scale, 1, 0.05, 4)
        self._ranges = {name: _range(name, getattr(self, name), *limits) for name, limits in _RANGES.items()}
        if isinstance(self.crop, numbers.Real):
            raise DataError(f"Augment(crop={self.crop!r}) must be a range of shares of the area, such as (0.3, 1.0).")
        self._ranges["crop"] = _range("crop", self.crop, 1, 0.0001, 1)
        self.moves = bool(self.hflip or self.vflip or self.resamples or self.needs_plan)
        self.may_write = type(self) is not Augment

    def __repr__(self) -> str:
        return f"Augment({', '.join(f'{name}={value!r}' for name, value in self.to_config()['init_args'].items())})"

    def __call__(self, sample: Any) -> Any:
        """Augment a sample, or a lone image, with draws that follow from the ``random`` module's state."""
        return self.apply(sample, np.random.default_rng(random.getrandbits(64)))

    def to_config(self) -> dict[str, Any]:
        """Return the plain form that checkpoints hold, which ``train_transforms`` also takes."""
        fields = dataclasses.fields(self)
        changed = {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}
        return {"class_path": CLASS_PATH, "init_args": changed}

    @property
    def is_augmentation(self) -> bool:
        varies = any(low != high for low, high in self._ranges.values()) or bool({self.hflip, self.vflip} - {0, 1})
        return varies or self.needs_plan

    @property
    def changes_colours(self) -> bool:
        """Whether it has any colour jitter."""
        return any(self._ranges[name] != (_RANGES[name][0],) * 2 for name in _COLOURS)

    @property
    def needs_plan(self) -> bool:
        """Whether it looks beyond the one sample, to others or to the step."""
        return bool(self.mosaic or self.mixup or self.multi_scale)

    def step_canvas(self, canvas: Size, draw: float) -> Size:
        """Return the size of a step's images, given ``image_size`` and a number from 0 to 1."""
        if not self.multi_scale:
            return canvas
        factor = self._factors[0] + (self._factors[1] - self._factors[0]) * draw
        height, width = (max(round(side * factor / _STRIDE), 1) * _STRIDE for side in canvas)
        return height, width

    def apply(self, sample: Any, rng: np.random.Generator, schema: Schema = STANDARD_SCHEMA) -> Any:
        if self.needs_plan:
            raise DataError("mosaic, mixup and multi_scale work only in the train_transforms of an image DataModule.")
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
        draw = self.draw(size, canvas, rng, resize)
        return self.moved(sample, size, draw, canvas, schema), draw.matrix

    def draw(self, size: Size, canvas: Size, rng: np.random.Generator, resize: Resize = LETTERBOX) -> Draw:
        """Choose how the frame ``size`` goes onto a canvas, and how its colours change."""
        draws = iter(rng.random(16).tolist())  # as many whatever is switched on, so that no setting moves another
        value = {name: low + (high - low) * next(draws) for name, (low, high) in self._ranges.items()}
        flip_x, flip_y = (-1 if next(draws) < chance else 1 for chance in (self.hflip, self.vflip))
        low, high = self._ranges["translate"]
        shift = value["translate"] * canvas[1], (low + (high - low) * next(draws)) * canvas[0]
        zoom, angle = value["scale"], math.radians(value["rotate"])
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        a, b, c, d = cos * flip_x, sin * flip_y, -sin * flip_x, cos * flip_y
        x, y = canvas[1] / 2, canvas[0] / 2
        window = _window(size, canvas, value["crop"])
        across, down, left, top = resize.terms(window, canvas)
        # From the canvas's middle to where the image's corner lies once its window is resized.
        left -= x + across * int(next(draws) * (size[1] - window[1] + 1))
        top -= y + down * int(next(draws) * (size[0] - window[0] + 1))
        x, y = x + shift[0] + a * left + b * top, y + shift[1] + c * left + d * top
        if resize.slides:
            spare = zoom * across * window[1] - canvas[1], zoom * down * window[0] - canvas[0]
            slide = (next(draws) - 0.5, next(draws) - 0.5) if resize.is_random else (0, 0)
            x, y = round(x + spare[0] * slide[0]), round(y + spare[1] * slide[1])
        matrix = np.array([[a * across, b * down, x], [c * across, d * down, y], [0, 0, 1]])
        return Draw(matrix, value)

    def moved(
        self, sample: Sample, size: Size, draw: Draw, canvas: Size, schema: Schema, onto: Image | None = None
    ) -> Sample:
        """Return a sample as a draw has it, on a new canvas or on the free part of one."""
        if self.moves:
            refuse_left_behind(schema.undeclared(sample, size), self)
        elif size != canvas:
            check_resizable(sample, size, schema)
        colour = _colour(sample["image"], draw.values)
        image = warp_recoloured(sample["image"], size, draw.matrix, canvas, colour, onto)
        warp = Warp(draw.matrix, size, canvas, self.min_visibility, self.keypoint_pairs, colour)
        return schema.warp({**sample, "image": image}, warp)

    @property
    def zoom_limits(self) -> tuple[float, float]:
        """The smallest share that a crop keeps, and the scale to keep detail for.

        A zoom in may enlarge pixels by up to a quarter, as it does in a pipeline that resizes first. That often lets a
        JPEG be decoded at half the size.
        """
        greatest = self._ranges["scale"][1]
        return self._ranges["crop"][0], max(min(greatest, 1), greatest / _MOST_ENLARGED)

    @property
    def resamples(self) -> bool:
        """Whether it moves pixels off their grid, so that decoding to just the output's size would save no step."""
        return any(self._ranges[name] != (same, same) for name, same in _KEEPS_THE_GRID.items())

    def needed_zoom(self, size: Size, canvas: Size, resize: Resize = LETTERBOX) -> float:
        """Return the share of an image's resolution that the output needs."""
        share, scale = self.zoom_limits
        return resize.needed_zoom(_window(size, canvas, share), canvas) * scale


def check_resizable(sample: Sample, size: Size, schema: Schema) -> None:
    """Refuse a sample with a spatial field that would not be resized with its image."""
    refuse_left_behind(schema.undeclared(sample, size), "Resizing to image_size or max_side")


def _range(name: str, given: Any, neutral: float, least: float, most: float) -> Range:
    if given is None or isinstance(given, numbers.Real):
        spread = float(given or 0)
        bounds = [max(neutral - spread, 0) if least == 0 else neutral - spread, neutral + spread]
    else:
        bounds = list(given)
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise DataError(f"Augment({name}={given!r}) must give a range (low, high) within {least} and {most}.")
    return bounds[0], bounds[1]


def _window(size: Size, canvas: Size, share: float) -> Size:
    """Return the size of a window with this share of the area, as near to the canvas's shape as fits."""
    if share == 1:
        return size
    area = share * size[0] * size[1]
    height = min(max(math.sqrt(area * canvas[0] / canvas[1]), area / size[1]), size[0])
    return max(round(height), 1), max(min(round(area / height), size[1]), 1)


def _colour(image: Image, value: dict[str, float]) -> NDArray | None:
    """Return the affine map of colours that these draws make, or ``None`` for no change."""
    brightness, contrast, saturation, hue = (value[name] for name in _COLOURS)
    if (brightness, contrast, saturation, hue) == (1, 1, 1, 0):
        return None
    channels = image.shape[2]
    if channels not in (1, 3) and (saturation, hue) != (1, 0):
        raise DataError(
            f"Augment's saturation and hue are for RGB, and mean nothing for {channels} channels. Leave them out: "
            "brightness and contrast work on any bands."
        )
    gain, offsets = brightness * contrast, [0.0] * channels
    if contrast != 1:
        means = cv2.mean(image[::8])[:channels] if channels <= 4 else image[::8].mean(axis=0).mean(axis=0).tolist()
        greys = [sum(map(operator.mul, _LUMA, means))] * 3 if channels == 3 else means
        offsets = [brightness * (1 - contrast) * grey for grey in greys]
    colour = np.array([[gain * (i == j) for j in range(channels)] + [offsets[i]] for i in range(channels)])
    if channels == 3 and (saturation, hue) != (1, 0):
        cos, sin = saturation * math.cos(math.tau * hue), saturation * math.sin(math.tau * hue)
        colour[:, :3] = _FROM_YIQ @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ _TO_YIQ * gain
    return colour
