"""Seed, for each sample, just the generators that the user's code draws from."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.randomness import seeded_like
from lightning_data_kit.order.hashing import derive

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class _Global(NamedTuple):
    seed: Callable[[int], Any]
    draw: Callable[[], Any]

    def has_moved(self, key: int) -> bool:
        """Tell whether it has been drawn from since it was seeded with this key."""
        drawn = self.draw()
        self.seed(key)
        return bool(drawn != self.draw())


_GLOBALS = (
    _Global(lambda key: random.seed(key + (1 << 64)), random.random),
    _Global(lambda key: np.random.seed(key >> 32), lambda: np.random.random()),  # noqa: NPY002
    _Global(lambda key: torch.default_generator.manual_seed(key), lambda: torch.rand((), dtype=torch.float64).item()),
)


class Draws:
    """Gives the draws that seeding ``random``, NumPy and torch before every sample would, at a fraction of the cost.

    Seeding all three takes longer than reading a small sample. So the first batch seeds all and notes which are used.
    Later batches seed those and watch the others, and a batch that draws from another after all is made again.

    Args:
        owners: Objects whose attributes may be generators of their own, or albumentations transforms.
        thrifty: ``False`` always seeds all three, for samples that cannot be read again.
    """

    def __init__(self, owners: Iterable[Any] = (), thrifty: bool = True) -> None:
        self._own = [(owner, name) for owner in owners for name, value in vars(owner).items() if _is_generator(value)]
        self._used: set[int] = set() if thrifty else set(range(len(_GLOBALS)))
        self._learning = thrifty
        self._key = 0

    @property
    def has_own_generators(self) -> bool:
        """Whether the owners hold any."""
        return bool(self._own)

    @property
    def are_none(self) -> bool:
        """Whether nothing needs seeding, as far as is known."""
        return not (self._learning or self._used or self._own)

    def seed_all(self, key: int) -> None:
        """Seed every generator."""
        for generator in _GLOBALS:
            generator.seed(key)
        self._seed_own(key)
        self._key = key

    def any_since_seed_all(self) -> bool:
        """Tell whether a global generator has been drawn from."""
        return any(generator.has_moved(self._key) for generator in _GLOBALS)

    def seed(self, key: int) -> None:
        """Seed for one sample, inside `watching`."""
        if self._learning:
            self._note_used()
            self.seed_all(key)
            return
        for number in self._used:
            _GLOBALS[number].seed(key)
        if self._own:
            self._seed_own(key)

    @contextlib.contextmanager
    def watching(self) -> Iterator[set[int]]:
        """Watch one batch. If the yielded set is not empty afterwards, the batch drew unseeded values."""
        missed: set[int] = set()
        self.seed_all(0)
        yield missed
        found = self._note_used()
        missed |= set() if self._learning else found
        self._learning = False

    def _note_used(self) -> set[int]:
        found = {n for n, generator in enumerate(_GLOBALS) if n not in self._used and generator.has_moved(self._key)}
        self._used |= found
        return found

    def _seed_own(self, key: int) -> None:
        for number, (owner, name) in enumerate(self._own):
            own_key, held = derive(key, number), getattr(owner, name)
            if hasattr(held, "set_random_state"):
                held.set_random_state(np.random.default_rng(own_key), random.Random(own_key))
            else:
                vars(owner)[name] = seeded_like(held, own_key)


def _is_generator(value: Any) -> bool:
    return isinstance(value, GENERATORS) or hasattr(type(value), "set_random_state")
