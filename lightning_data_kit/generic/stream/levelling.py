"""Make one order of streams that shard themselves, so that ranks with more samples hand some to those with fewer."""

import functools
import io
import pickle
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch.distributed as dist

from lightning_data_kit.engine.loading.transport import TensorPickler
from lightning_data_kit.errors import DataError

Shard = tuple[int, int]  # a rank and the number of ranks
WHOLE: Shard = (0, 1)

BATCHES_IN_A_TAIL = 3
"""The end of an epoch can change the sizes of this many batches."""


def spread(own: Iterator[Any], size: int, shard: Shard) -> Iterator[Any]:
    """Put a rank's samples at its positions in global batches of this size, with ``None`` at the others'."""
    rank, world_size = shard
    return (next(own) if position % size % world_size == rank else None for position in count())


def levelled(own: Iterator[Any], size: int, shard: Shard) -> Iterator[Any]:
    """Yield the order of all the ranks' samples. Every rank must read it in step with the others.

    Ranks keep to their own samples while all have enough. After that they pool what is left, a batch at a time.
    """
    wanted = (BATCHES_IN_A_TAIL + 1) * len(range(shard[0], size, shard[1]))
    held = deque(islice(own, wanted))
    while all(gathered(len(held) == wanted, shard)):
        yield from islice(spread(iter(held.popleft, None), size, shard), size)
        held.extend(islice(own, wanted - len(held)))
    rest, givers = chain(held, own), shard[1]
    while givers:
        chunks = gathered(list(islice(rest, -(-size // givers))), shard)
        givers = sum(map(bool, chunks))
        yield from chain.from_iterable(chunks)


def gathered(value: Any, shard: Shard) -> list[Any]:
    """Return this value from each data-parallel rank."""
    if shard[1] == 1:
        return [value]
    if not dist.is_initialized():
        raise DataError(
            "sharded=True needs an initialized process group, so that the ranks can agree on where the stream ends."
        )
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, (shard[0], pickled(value)), group=_own_group(dist.group.WORLD))
    return [pickle.loads(sent) for _, sent in sorted(dict(found).items())]  # tensor-parallel peers are one rank


def pickled(samples: Any) -> bytes:
    """Return samples as they cross to a worker or to another rank."""
    file = io.BytesIO()
    try:
        TensorPickler(file, protocol=5).dump(samples)
    except Exception as error:
        raise DataError(
            f"The stream's samples cannot be sent to another process ({error}). If they hold open "
            "files, read those inside the stream."
        ) from error
    return file.getvalue()


@functools.lru_cache(maxsize=1)
def _own_group(world: Any) -> Any:
    """A group on the CPU, whose messages never mix with the model's."""
    return dist.new_group(backend="gloo")
