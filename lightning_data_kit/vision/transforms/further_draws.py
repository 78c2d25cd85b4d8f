"""The draws for `Augment`'s aspect, shear, quarter turns, grayscale, policies, blur and erasing.

They all follow from one number of the sample's generator, and each has its own place in what follows. So switching one
on changes no other draw.
"""

import numbers
import random
from typing import Any, NamedTuple

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Matrix, Size
from lightning_data_kit.vision.transforms.algebra import geometry, policies
from lightning_data_kit.vision.transforms.ranges import between, checked_pair, checked_range
from lightning_data_kit.vision.transforms.retouching import Retouching

_ERASED_SHARE, _ERASED_ASPECT = (0.02, 0.33), (0.3, 3.3)
_CHANCES = 8  # the draws before the windows'
_RAND_AUGMENT = 2, 9
_STRONGEST = policies.BINS - 1


class Further(NamedTuple):
    """One sample's choices."""

    before: Matrix | None  # the quarter turns
    size: Size  # after them
    fit: Matrix | None  # puts a window with an aspect on the canvas
    after: Matrix | None  # on the canvas
    is_gray: bool
    retouching: Retouching | None


class FurtherDraws:
    """Checks those arguments of an `Augment`, and draws them.

    Attributes:
        resamples: Whether any moves pixels off their grid.
        is_random: Whether any is known to be random.
        is_used: Whether any is switched on.
    """

    def __init__(self, augment: Any) -> None:
        self._crop = checked_range("crop", augment.crop, 1, 0, 1)
        self._aspect = None
        if augment.aspect is not None:
            self._aspect = checked_pair("aspect", augment.aspect, 0.01, 100, "ratios, such as (3 / 4, 4 / 3)")
            if augment.crop is None:
                raise DataError("Augment(aspect=) is the shape of a crop. Give that too, such as crop=(0.08, 1.0).")
        self._shear = checked_range("shear", augment.shear, 0, -80, 80)
        self._sigma = checked_pair("blur_sigma", augment.blur_sigma, 0.01, 100, "pixels, such as (0.1, 2.0)")
        self._count, self._magnitude = _checked_policy(augment.rand_augment, augment.trivial_augment)
        self._turn, self._gray, self._blur, self._erase = (
            augment.rotate90,
            augment.grayscale,
            augment.blur,
            augment.erase,
        )
        self.resamples = bool(self._aspect or any(self._shear) or self._count)
        ranges = self._aspect or (1, 1), self._shear, self._sigma if self._blur else (1, 1)
        by_chance = self._turn or self._erase or self._count or {self._gray, self._blur} - {0, 1}
        self.is_random = bool(by_chance) or any(low != high for low, high in ranges)
        self.is_used = bool(self.resamples or self.is_random or self._gray or self._blur)

    def drawn(self, seed: float, size: Size, canvas: Size) -> Further:
        """Return the choices for an image of this size."""
        draws = random.Random(int(seed * 2**53))
        uniform = draws.random
        drawn = [uniform() for _ in range(_CHANCES + 2 * geometry.WINDOW_DRAWS)]
        turn, quarters, shear_x, shear_y, gray, blur, sigma, erase = drawn[:_CHANCES]
        for_window, for_erasing = drawn[_CHANCES : -geometry.WINDOW_DRAWS], drawn[-geometry.WINDOW_DRAWS :]
        before = after = None
        if turn < self._turn:
            before, size = geometry.quarter_turns(size, int(quarters * 4))
        if any(self._shear):
            shear = between(self._shear, shear_x), between(self._shear, shear_y)
            after = geometry.affine(geometry.middle(canvas), shear=shear)
        colors = []
        for choice in (self._choice(draws) for _ in range(self._count)):
            if (matrix := choice.matrix(canvas)) is not None:
                after = matrix if after is None else matrix @ after
            elif choice.name != "Identity":
                colors.append(choice)
        retouching = Retouching(
            tuple(colors),
            between(self._sigma, sigma) if blur < self._blur else 0,
            geometry.random_window(canvas, _ERASED_SHARE, _ERASED_ASPECT, for_erasing) if erase < self._erase else None,
        )
        fit = self._fit(size, canvas, for_window)
        return Further(before, size, fit, after, gray < self._gray, retouching if any(retouching) else None)

    def _fit(self, size: Size, canvas: Size, draws: list[float]) -> Matrix | None:
        if self._aspect is None:
            return None
        aspect = self._aspect[0] * canvas[1] / canvas[0], self._aspect[1] * canvas[1] / canvas[0]
        window = geometry.random_window(size, self._crop, aspect, draws) or geometry.central_window(size, aspect)
        return geometry.onto_canvas(window, canvas)

    def _choice(self, draws: random.Random) -> policies.Choice:
        name = policies.NAMES[int(draws.random() * len(policies.NAMES))]
        if self._magnitude is None:
            space, magnitude = policies.WIDE, int(draws.random() * policies.BINS)
        else:
            space, magnitude = policies.STANDARD, self._magnitude
        return policies.chosen(name, space, lambda: magnitude / _STRONGEST, draws.random)


def _checked_policy(rand_augment: Any, trivial_augment: Any) -> tuple[int, int | None]:
    """Return the number of a policy's operations, and their magnitude if it is not random."""
    if trivial_augment not in (False, True):
        raise DataError(f"Augment(trivial_augment={trivial_augment!r}) must be True or False.")
    if rand_augment is False or rand_augment is None:
        return int(trivial_augment), None
    if trivial_augment:
        raise DataError("Give Augment either rand_augment or trivial_augment.")
    pair = _RAND_AUGMENT if rand_augment is True else rand_augment
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(n, numbers.Integral) for n in pair)
    if not (is_pair and pair[0] >= 0 and 0 <= pair[1] <= _STRONGEST):
        raise DataError(
            f"Augment(rand_augment={rand_augment!r}) must be True, or (number of operations, magnitude from 0 to "
            f"{_STRONGEST}), such as {_RAND_AUGMENT}."
        )
    return int(pair[0]), int(pair[1])
