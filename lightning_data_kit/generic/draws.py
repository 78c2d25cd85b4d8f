"""Seed, for each sample, just the generators that the user's code draws from."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.loading.assembler import as_in_a_worker
from lightning_data_kit.generic.generators import is_generator, is_seedable, reachable, reseed, state_of, swap_state
from lightning_data_kit.order.hashing import derive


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
    _Global(torch.default_generator.manual_seed, lambda: torch.rand((), dtype=torch.float64).item()),
)


class Draws:
    """Gives the same random numbers as seeding ``random``, NumPy and torch before every sample, but faster.

    Seeding all three takes longer than reading a small sample. So the first job seeds all and notes which are used.
    Later jobs seed those and watch the others, and a job that draws from another after all is made again.

    Args:
        owners: Datasets and functions, which may use generators of their own or albumentations transforms.
        can_reread: Whether a job can be made again. If not, all three are always seeded.
    """

    def __init__(self, owners: Iterable[Any], can_reread: bool = True) -> None:
        self.owners, self._can_reread = list(owners), can_reread
        self._own = list(filter(is_seedable, reachable(self.owners)))
        self._used = [] if can_reread else list(_GLOBALS)
        self._learning = can_reread
        self._key = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Search again in a spawned worker, where a module's generators are other objects."""
        return Draws, (self.owners, self._can_reread)

    @property
    def has_own_generators(self) -> bool:
        """Whether the owners hold any."""
        return bool(self._own)

    @property
    def needs_seeding(self) -> bool:
        """Whether any generator is in use, or may be."""
        return bool(self._learning or self._used or self._own)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Run the user's code as in a worker, and leave every generator as it was."""
        held = (value for own in self._own if not is_generator(own) for value in vars(own).values())
        states = [(own, state_of(own)) for own in (*self._own, *held) if is_generator(own)]
        try:
            with as_in_a_worker():
                yield
        finally:
            for own, state in states:
                swap_state(own, state)

    def seed_all(self, key: int) -> None:
        """Seed every generator."""
        for generator in _GLOBALS:
            generator.seed(key)
        self._seed_own(key)
        self._key = key

    def watch(self) -> None:
        """Start to watch the global generators."""
        self.seed_all(0)

    def seed(self, key: int) -> None:
        """Seed for one sample, after `watch`."""
        if self._learning:
            self._note_used()
            self.seed_all(key)
            return
        for generator in self._used:
            generator.seed(key)
        if self._own:
            self._seed_own(key)

    def drew_any(self) -> bool:
        """Tell whether a global generator has been drawn from since `watch`."""
        return any(generator.has_moved(self._key) for generator in _GLOBALS)

    def missed_any(self) -> bool:
        """Tell whether one that `seed` left out has been drawn from since `watch`. From now on it is seeded."""
        missed, self._learning = self._note_used() and not self._learning, False
        return missed

    def _note_used(self) -> bool:
        found = [generator for generator in _GLOBALS if generator not in self._used and generator.has_moved(self._key)]
        self._used += found
        return bool(found)

    def _seed_own(self, key: int) -> None:
        for number, own in enumerate(self._own):
            reseed(own, derive(key, number))
