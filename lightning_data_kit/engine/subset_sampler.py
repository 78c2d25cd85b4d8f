"""The library's shuffle, as a sampler for a plain DataLoader."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_data_kit.engine.loading.placement import process_group_rank
from lightning_data_kit.engine.randomness import epoch_key
from lightning_data_kit.engine.shared_seed import agreeing_on, check_same_seed, own_seed, shared
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import shuffled


class SubsetSampler(DistributedSampler):
    """Yield one rank's share of some indices, in a new and repeatable order each epoch.

    Lightning treats it as a distributed sampler, so it calls `set_epoch` and does not shard it again. In a loop of
    your own, call `set_epoch` before each epoch.

    Args:
        indices: The dataset indices to draw from.
        seed: ``None`` takes the seed that ``seed_everything`` was given on rank 0, else 0.
        rank: This process's rank. ``None`` takes it from the process group.
        world_size: The number of ranks. ``None`` takes it from the process group.
        shuffle: ``False`` keeps the given order.
        pad: Repeat up to ``world_size - 1`` indices so that all ranks get the same number and none hangs. ``False``
            yields every index exactly once, for evaluation.

    Example:
        >>> list(SubsetSampler([10, 11, 12, 13], rank=1, world_size=2, shuffle=False))
        [11, 13]
    """

    def __init__(
        self,
        indices: Sequence[int],
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        shuffle: bool = True,
        pad: bool = True,
    ) -> None:
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (1 if world_size is None else world_size):
            raise DataError(f"Give both rank={rank} and world_size={world_size} or neither, the rank from 0 up.")
        self.indices = np.asarray(indices, np.int64)
        self.seed: int | None = seed  # type: ignore[assignment]
        self._own_seed = own_seed()
        self.shuffle, self.pad, self.epoch = shuffle, pad, 0
        self._given_rank = None if rank is None or world_size is None else (rank, world_size)

    def _positions(self) -> range:
        rank, world_size = self._given_rank or process_group_rank()
        return range(rank, len(self.indices) + (-len(self.indices) % world_size if self.pad else 0), world_size)

    def __len__(self) -> int:
        return len(self._positions())

    def __iter__(self) -> Iterator[int]:
        positions = self._positions()
        is_shared = self.shuffle and positions.step > 1
        with agreeing_on(self._own_seed if is_shared and self.seed is None else None) as is_kept:
            seed = shared(self._own_seed) if self.seed is None else self.seed
            order = shuffled(self.indices, epoch_key(seed, self.epoch)) if self.shuffle else self.indices
            yield from order.take(np.array(positions, np.int64) % max(len(order), 1)).tolist()
            is_kept.append(True)
        if is_shared and positions.step == process_group_rank()[1]:
            check_same_seed(f"sampler/{derive(*self.indices[:64].tolist(), len(self.indices))}/{self.epoch}", seed)
