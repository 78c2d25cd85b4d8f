"""Seeds for the user's code, set without disturbing the user's own random state."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISpawnableSeedSequence

from lightning_data_kit.engine.shared_seed import own_seed, shared
from lightning_data_kit.order.hashing import derive


def default_seed() -> int:
    """Return ``seed_everything``'s seed, else 0. Once the ranks of a plain loop have begun to read, it is rank 0's."""
    return shared(own_seed())


@functools.lru_cache(maxsize=8, typed=True)
def epoch_key(seed: int, epoch: int) -> int:
    """Return the key from which an epoch's order and draws follow."""
    return derive("epoch", seed, epoch)


def generator(key: int) -> np.random.Generator:
    """Return a sample's generator, in a quarter of the time that ``default_rng`` takes to hash a seed once more."""
    return np.random.Generator(np.random.PCG64(_Hashed(key)))  # type: ignore[arg-type]


class _Hashed(ISpawnableSeedSequence):
    def __init__(self, key: int) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(hashlib.shake_128(self._key.to_bytes(8, "little")).digest(8 * n_words), dtype)[:n_words]

    def spawn(self, n_children: int) -> list[Any]:
        return np.random.SeedSequence(self._key).spawn(n_children)


def seed_globals(key: int) -> None:
    """Seed the global generators of ``random``, NumPy and torch's CPU, each with a stream of its own."""
    random.seed(key + (1 << 64))
    np.random.seed([key & 0xFFFFFFFF, key >> 32])  # noqa: NPY002
    torch.default_generator.manual_seed(key)


def seeded_like(generator: Any, key: int) -> Any:
    """Return a generator of the same kind seeded by the key, or ``None`` if this is not a generator."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(key)
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(key)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(np.random.MT19937(key))
    return random.Random(key) if isinstance(generator, random.Random) else None


def random_state() -> tuple[Any, Any, torch.Tensor]:
    """Return the state of the global generators of ``random``, NumPy and torch's CPU."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002


def set_random_state(state: tuple[Any, Any, torch.Tensor]) -> None:
    """Put the global generators in a state from `random_state`."""
    random.setstate(state[0])
    np.random.set_state(state[1])  # noqa: NPY002
    torch.set_rng_state(state[2])


@contextlib.contextmanager
def own_random_state() -> Iterator[None]:
    """Put the global generators back as they were after the block."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


@contextlib.contextmanager
def seeded_on(device: torch.device, key: int) -> Iterator[torch.Generator]:
    """Seed the global generators, the device's too, for the block, and yield a further generator on the device."""
    devices = [] if device.type == "cpu" else [device]
    with own_random_state(), torch.random.fork_rng(devices, enabled=bool(devices), device_type=device.type):
        seed_globals(key)
        if devices:
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(key).get_state(), device)
        yield torch.Generator(device).manual_seed(derive(key, "generator"))
