"""The ``*_transforms`` arguments, as a flat list of transforms that all get their randomness the same way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.errors import DataError

# In this order, or jsonargparse cannot rebuild a list from a checkpoint.
Transforms = Sequence[Callable] | Callable | None


class Transform(ABC):
    """A per-sample transform that takes its random generator as an argument."""

    may_write = True
    """Whether it may change a sample in place, and so must be given a copy."""
    takes_rng = True
    """Whether `apply` uses its ``rng``. If no transform does, none is made."""
    moves = False
    """Whether it is an image transform that may move pixels."""

    @abstractmethod
    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        """Return the transformed sample."""

    def apply_to_batch(self, batch: Any) -> Any:
        """Return a transformed batch that is not a `Batch`."""
        raise DataError(f"{self!r} works on one sample at a time. Pass it as train_transforms.")

    @property
    def is_augmentation(self) -> bool:
        """Whether it is known to be random, so that evaluation must refuse it."""
        return False


class Call(Transform):
    """The user's own function of a sample, or of a sample and the generator."""

    def __init__(self, function: Callable[..., Any], *, with_rng: bool = False) -> None:
        self.function, self._with_rng = function, with_rng

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return returned(self.function(sample, rng) if self._with_rng else self.function(sample), self.function)

    def apply_to_batch(self, batch: Any) -> Any:
        return returned(self.function(batch), self.function)


def returned(result: Any, function: Any) -> Any:
    """Pass on what a transform returned, unless it forgot to."""
    if result is None:
        raise DataError(f"{getattr(function, '__qualname__', function)} returned None. It must return what it changed.")
    return result


def flattened(transforms: Any) -> list[Any]:
    """Return one transform, a list of them, or nested lists, as one list."""
    if isinstance(transforms, list | tuple):
        return [inner for transform in transforms for inner in flattened(transform)]
    return [] if transforms is None else [transforms]


def as_transforms(transforms: Any, argument: str) -> list[Transform]:
    """Return a transforms argument as a flat list of `Transform`."""
    items = flattened(transforms)
    for item in items:
        if isinstance(item, type) or not (isinstance(item, Transform) or callable(item)):
            raise DataError(f"{argument} holds {item!r}, which is not a transform. Pass an instance or a function.")
        if argument == "eval_transforms" and isinstance(item, Transform) and item.is_augmentation:
            raise DataError(f"eval_transforms holds {item!r}, but evaluation is never augmented. Use train_transforms.")
    return [item if isinstance(item, Transform) else Call(item) for item in items]
