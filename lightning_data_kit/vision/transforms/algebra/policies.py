"""RandAugment, TrivialAugment and AutoAugment: named operations at a strength, with torchvision's ranges."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lightning_data_kit.vision.resampling import Matrix, Size, translation
from lightning_data_kit.vision.transforms.algebra import geometry, operations
from lightning_data_kit.vision.transforms.algebra.draft import Draft

BINS = 31


class Space(NamedTuple):
    """What each operation does at full strength."""

    shear: float
    shift: Callable[[int], float]  # in pixels, given the side
    degrees: float
    factor: float
    bits: int  # that are lost


STANDARD = Space(0.3, lambda side: side * 150 / 331, 30, 0.9, 4)
WIDE = Space(0.99, lambda side: 32, 135, 0.99, 6)

_MATRICES: dict[str, Callable[[Space, float, Size], Matrix]] = {
    "ShearX": lambda space, level, size: geometry.affine((0, 0), shear=(_slant(space.shear * level), 0)),
    "ShearY": lambda space, level, size: geometry.affine((0, 0), shear=(0, _slant(space.shear * level))),
    "TranslateX": lambda space, level, size: translation(int(space.shift(size[1]) * level), 0),
    "TranslateY": lambda space, level, size: translation(0, int(space.shift(size[0]) * level)),
    "Rotate": lambda space, level, size: geometry.affine(geometry.middle(size), space.degrees * level),
}
_COLORS: dict[str, Callable[[Space, float, Draft], None]] = {
    "Brightness": lambda space, level, draft: operations.multiply_add(draft, 1 + space.factor * level),
    "Color": lambda space, level, draft: operations.saturation(draft, 1 + space.factor * level),
    "Contrast": lambda space, level, draft: operations.contrast(draft, 1 + space.factor * level),
    "Sharpness": lambda space, level, draft: operations.sharpness(draft, 1 + space.factor * level),
    "Posterize": lambda space, level, draft: operations.posterize(draft, round(8 - space.bits * level)),
    "Solarize": lambda space, level, draft: operations.solarize(draft, 1 - level),
    "AutoContrast": lambda space, level, draft: operations.autocontrast(draft),
    "Equalize": lambda space, level, draft: operations.equalize(draft),
    "Invert": lambda space, level, draft: operations.invert(draft),
}
_SIGNED = {*_MATRICES, "Brightness", "Color", "Contrast", "Sharpness"}
_WITHOUT_STRENGTH = {"Identity", "AutoContrast", "Equalize", "Invert"}
NAMES = ("Identity", *_MATRICES, *(name for name in _COLORS if name != "Invert"))
"""Those that RandAugment and TrivialAugment choose from."""


class Choice(NamedTuple):
    """One operation of a policy, at a ``level`` from -1 to 1."""

    name: str
    space: Space
    level: float

    def matrix(self, size: Size) -> Matrix | None:
        """Return how it moves an image of this size, if it does."""
        return _MATRICES[self.name](self.space, self.level, size) if self.name in _MATRICES else None

    def recolor(self, draft: Draft) -> None:
        """Change the colors, if it does."""
        if self.name in _COLORS:
            _COLORS[self.name](self.space, self.level, draft)


def chosen(name: str, space: Space, strength: Callable[[], float], uniform: Callable[[], float]) -> Choice:
    """Return an operation with its strength and a random sign. Each is asked for only if the operation has one."""
    level = 0 if name in _WITHOUT_STRENGTH else strength()
    return Choice(name, space, -level if name in _SIGNED and uniform() <= 0.5 else level)


def _slant(slope: float) -> float:
    return math.degrees(math.atan(slope))
