"""What an `Augment` draws for a sample or a step, and how much of an image those draws can need."""

from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.vision.resampling import Matrix, Size
from lightning_data_kit.vision.transforms.algebra import geometry
from lightning_data_kit.vision.transforms.algebra.operations import JITTER
from lightning_data_kit.vision.transforms.further_draws import FurtherDraws
from lightning_data_kit.vision.transforms.placement import placement, window_for
from lightning_data_kit.vision.transforms.ranges import between, checked_pair, checked_range
from lightning_data_kit.vision.transforms.resizing import LETTERBOX, Resize
from lightning_data_kit.vision.transforms.retouching import Retouching

_STRIDE = 32
_CROPPING_ZOOM = 1.5
_KEEPS_THE_GRID = {"scale": 1, "crop": 1, "translate": 0, "rotate": 0}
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
    retouching: Retouching | None = None


class AugmentDraws:
    """Checks the ranges of an `Augment`, and draws from them.

    Attributes:
        are_random: Whether samples are known to differ in what they draw.
        change_colors: Whether there is any color jitter.
        resamples: Whether pixels move off their grid, so that decoding to just the output's size would save no step.
        crop: Whether most samples show only a part of their image.
        zoom_limits: The smallest share that a crop keeps, and the scale to keep detail for.
        zoom_settings: All that `needed_zoom` and ``resamples`` depend on.
    """

    def __init__(self, augment: Any) -> None:
        self._factors = checked_range("multi_scale", augment.multi_scale, 1, 0.05, 4) if augment.multi_scale else None
        ranges = {name: checked_range(name, getattr(augment, name), *limits) for name, limits in _RANGES.items()}
        ranges["crop"] = checked_pair("crop", augment.crop, 0.0001, 1, "shares of the area, such as (0.3, 1.0)")
        self._ranges, self._further = ranges, FurtherDraws(augment)
        self._flips, self._stretches, self._turns = (augment.hflip, augment.vflip), augment.aspect, augment.rotate90
        varies = any(low != high for low, high in ranges.values())
        self.are_random = varies or bool({*self._flips} - {0, 1}) or self._further.is_random
        jitters = any(ranges[name] != (_RANGES[name][0],) * 2 for name in JITTER)
        self.change_colors = jitters or bool(augment.grayscale)
        leaves_grid = any(ranges[name] != (same, same) for name, same in _KEEPS_THE_GRID.items())
        self.resamples = leaves_grid or self._further.resamples
        self.zoom_limits = ranges["crop"][0], geometry.detail_for(ranges["scale"][1])
        self.crop = bool(augment.mosaic) or ranges["crop"][0] < 1 or ranges["scale"][1] >= _CROPPING_ZOOM
        shapes = [name for name in ("aspect", "rotate90") if getattr(augment, name)]
        self.zoom_settings = self.zoom_limits, self.resamples, *shapes

    def draw(self, size: Size, canvas: Size, rng: np.random.Generator, resize: Resize = LETTERBOX) -> Draw:
        """Choose how the frame ``size`` goes onto a canvas, and how its colors change."""
        *first, seed = rng.random(16).tolist()  # as many whatever is switched on, so that no setting moves another
        draws = iter(first)
        value = {name: low + (high - low) * next(draws) for name, (low, high) in self._ranges.items()}
        value["hflip"], value["vflip"] = (-1 if next(draws) < chance else 1 for chance in self._flips)
        value["translate_y"] = between(self._ranges["translate"], next(draws))
        if not self._further.is_used:
            return Draw(placement(size, canvas, resize, value, draws), value)
        further = self._further.drawn(seed, size, canvas)
        if further.is_gray:
            value["saturation"] = 0
        if further.fit is None:
            matrix = placement(further.size, canvas, resize, value, draws)
        else:
            matrix = placement(canvas, canvas, LETTERBOX, value | {"crop": 1}, draws) @ further.fit
        matrix = matrix if further.after is None else further.after @ matrix
        matrix = matrix if further.before is None else matrix @ further.before
        return Draw(matrix, value, further.retouching)

    def step_canvas(self, canvas: Size, draw: float) -> Size:
        """Return the size of a step's images, given ``image_size`` and a number from 0 to 1."""
        if self._factors is None:
            return canvas
        factor = between(self._factors, draw)
        height, width = (max(round(side * factor / _STRIDE), 1) * _STRIDE for side in canvas)
        return height, width

    def needed_zoom(self, size: Size, canvas: Size, resize: Resize = LETTERBOX) -> float:
        """Return the share of an image's resolution that the output needs."""
        share, scale = self.zoom_limits
        resize = Resize("stretch") if self._stretches else resize
        needed = resize.needed_zoom(window_for(size, canvas, share), canvas)
        if self._turns:
            needed = max(needed, resize.needed_zoom(window_for((size[1], size[0]), canvas, share), canvas))
        return needed * scale
