"""The buffered shuffle."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.randomness import default_seed, epoch_key
from lightning_data_kit.order.hashing import derive, keyed
from lightning_data_kit.order.orders import listed, permutation

T = TypeVar("T")

DEFAULT_BUFFER_SIZE = 1000

_DRAWS_AT_ONCE = 1 << 10


def buffered_shuffle(samples: Iterable[T], buffer_size: int = DEFAULT_BUFFER_SIZE, seed: int = 0) -> Iterator[T]:
    """Yield each sample once, in an order that depends on the seed and the buffer's size alone.

    The buffer is full before the first sample comes out, and one as large as the data gives a full permutation.

    Example:
        >>> list(buffered_shuffle(range(10), buffer_size=4, seed=1))
        [0, 2, 4, 5, 3, 7, 6, 9, 1, 8]
    """
    check_count("buffer_size", buffer_size)
    samples, key = iter(samples), derive("buffer", seed)
    buffer = list(itertools.islice(samples, buffer_size))
    if len(buffer) == buffer_size:
        for sample, slot in zip(samples, _slots(key, buffer_size), strict=False):
            yield buffer[slot]
            buffer[slot] = sample
    yield from (buffer[slot] for slot in listed(permutation(len(buffer), derive(key, "rest"))).tolist())


class BufferedShuffleDataset(IterableDataset):
    """Shuffles an iterable through a buffer, in a new order on each pass, for a plain DataLoader.

    It does not share samples among workers or ranks: that is left to the dataset that it wraps.

    Args:
        dataset: Any iterable that can be started again.
        buffer_size: The number of samples to hold.
        seed: ``None`` takes ``seed_everything``'s seed, else 0.

    Example:
        >>> loader = torch.utils.data.DataLoader(BufferedShuffleDataset(range(100), buffer_size=10), batch_size=8)
        >>> len(list(loader))
        13
    """

    def __init__(self, dataset: Iterable[Any], buffer_size: int = DEFAULT_BUFFER_SIZE, seed: int | None = None) -> None:
        check_count("buffer_size", buffer_size)
        self.dataset, self.buffer_size = dataset, buffer_size
        self.seed = default_seed() if seed is None else seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # A worker's count of epochs dies with it, but the DataLoader gives each epoch's workers new seeds.
        key = derive(epoch_key(self.seed, self.epoch), getattr(get_worker_info(), "seed", ""))
        self.epoch += 1
        return buffered_shuffle(self.dataset, self.buffer_size, key)


def _slots(key: int, size: int) -> Iterator[int]:
    for start in itertools.count(0, _DRAWS_AT_ONCE):
        yield from (keyed(key, np.arange(start, start + _DRAWS_AT_ONCE)) % np.uint64(size)).tolist()
