"""What a translation is, and what a library must say of its transforms for them to be fused."""

import enum
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.traits import is_from_library

Extremes = list[tuple[Size, float]]
"""Sizes after a transform, each with the factor by which it has enlarged the image."""


class Values(enum.IntEnum):
    """What an image's numbers are at some point of a list."""

    STORED = 0
    SCALED = 1  # floats from 0 to 1
    NORMALIZED = 2


class Rule(NamedTuple):
    """The translation of one class.

    Attributes:
        apply: Given a draft, the transform and the parameters that it drew.
        knows: The arguments that it honors, or ``"*"`` for all. Any other must have its default.
        accepts: Whether it honors their values, where it does not honor all.
        extremes: Given the transform and a size, the outcomes that need the most detail, if it may enlarge the image
            or shrink its frame.
        until: The last `Values` on which it is right.
        converts: For a change of type, the `Values` that it gives.
        needs_pixels: Whether it looks at the image at full detail.
        resamples: Whether it moves pixels off their grid at random.
    """

    apply: Callable[[Draft, Any, dict[str, Any]], Any]
    knows: str = ""
    accepts: Callable[[Any], Any] | None = None
    extremes: Callable[[Any, Size], Extremes] | None = None
    until: Values = Values.NORMALIZED
    converts: Values | None = None
    needs_pixels: bool = False
    resamples: bool = False


def resized(size: Size, to: Sequence[int]) -> Extremes:
    """Return the outcome of a resize."""
    return [((max(to[0], 1), max(to[1], 1)), max(to[0] / size[0], to[1] / size[1]))]


def resized_crop(transform: Any, size: Size) -> Extremes:
    """Return the outcome of either library's ``RandomResizedCrop`` at its smallest window, of middling shape."""
    area, ratio = max(min(transform.scale) * size[0] * size[1], 1), (transform.ratio[0] * transform.ratio[1]) ** 0.5
    height, width = transform.size
    zoom = max(height / min((area / ratio) ** 0.5, size[0]), width / min((area * ratio) ** 0.5, size[1]))
    return [((height, width), zoom)]


def do_nothing(draft: Draft, transform: Any, drawn: dict[str, Any]) -> None:
    """Translate a transform that changes only the form of a sample."""


class Library(ABC):
    """One library's rules, and how it runs a list of transforms."""

    rules: ClassVar[Mapping[str, Rule]]
    common: ClassVar[frozenset[str]]
    """The arguments that `unusual` checks for every transform."""

    def rule(self, transform: Any) -> Rule | None:
        """Return the rule for exactly this class."""
        return self.rules.get(type(transform).__name__) if is_from_library(type(transform)) else None

    def obstacle(self, transform: Any, values: Values, is_nested: bool = False) -> str | None:
        """Return why a transform cannot be fused, if it cannot."""
        if (paths := self.paths(transform)) is not None:
            reasons = ((own, self.obstacle(own, values, True)) for path in paths for own in path)
            return next((f"it holds {type(own).__name__}: {reason}" for own, reason in reasons if reason), None)
        if (rule := self.rule(transform)) is None:
            return "it cannot be fused"
        if rule.converts is not None and (is_nested or getattr(transform, "p", 1) != 1):
            return "it converts only some samples"
        if values > rule.until:
            return "it comes after a conversion"
        if name := self._unknown_argument(transform, rule) or self.unusual(transform, values):
            return f"{name}={getattr(transform, name)!r}"
        if rule.accepts and not rule.accepts(transform):
            return ", ".join(f"{name}={getattr(transform, name)!r}" for name in rule.knows.split())
        return None

    @abstractmethod
    def paths(self, transform: Any) -> list[list[Any]] | None:
        """Return the sequences of members that a container may run, or ``None`` for any other transform."""

    @abstractmethod
    def may_skip(self, transform: Any) -> bool:
        """Tell whether a transform that is no container may leave a sample out."""

    @abstractmethod
    def unusual(self, transform: Any, values: Values) -> str | None:
        """Return the first of the `common` arguments whose value cannot be honored."""

    @abstractmethod
    def wrapped(self, transforms: list[Any]) -> Any:
        """Return some members of the user's list as one of ``train_transforms``."""

    @abstractmethod
    def adapter(self, transforms: list[Any]) -> LibraryTransform:
        """Return what runs them unfused."""

    @abstractmethod
    def perform(self, transforms: list[Any], draft: Draft, rng: np.random.Generator) -> None:
        """Draw for each in turn as the library does, and add it to a draft."""

    @abstractmethod
    def converted(self, image: Image, like: Any, conversions: list[Any]) -> Any:
        """Return an image as the library would, given its input and the transforms that change types."""

    def _unknown_argument(self, transform: Any, rule: Rule) -> str | None:
        known = self.common | set(rule.knows.split())
        for name, parameter in inspect.signature(type(transform).__init__).parameters.items():
            if not {"*", name} & known and getattr(transform, name, parameter.default) != parameter.default:
                return name
        return None


def is_storable(fill: Any, values: Values) -> bool:
    """Tell whether a color that is given after a conversion can be painted before it."""
    most = {Values.STORED: np.inf, Values.SCALED: 1, Values.NORMALIZED: 0}[values]
    color = np.asarray(fill)
    return color.dtype.kind in "iuf" and bool(((color >= 0) & (color <= most)).all())
