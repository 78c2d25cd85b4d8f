"""Gives the ranks of a plain loop rank 0's seed, so that they take their shares from one order.

It goes through the process group's store. A collective would hang a program in which one rank alone looks at a batch.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from lightning_data_kit.engine.loading.placement import has_peers, process_group_store
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import log

SECONDS_TO_WAIT = 10.0
"""How long a rank waits for rank 0's seed. After that all ranks use this rank's, which loses no sample either."""

_VACANT, _OFFER = "vacant", "offer "

_agreed: dict[int, int] = {}  # the shared seed for each that this rank was given, in the order of their first use
_passes: Counter[str] = Counter()


def own_seed() -> int | None:
    """Return the seed that ``seed_everything`` was given in this process."""
    return int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None


def shared(seed: int | None) -> int:
    """Return the seed that the ranks have agreed on for one of `own_seed`, else that one, else 0."""
    return 0 if seed is None else _agreed.get(seed, seed)


@contextlib.contextmanager
def agreeing_on(seed: int | None) -> Iterator[list[bool]]:
    """Agree with the other ranks on what `shared` returns for a seed, and read data in the block.

    Append ``True`` to the yielded list once that is more than a peek. A peek for which rank 0 never came does not
    decide the seed of the passes after it.
    """
    is_kept: list[bool] = []
    key, offer = f"seed/{len(_agreed)}", f"{_OFFER}{seed}"
    is_new = seed is not None and seed not in _agreed and has_peers()
    found = _exchange(key, seed, offer) if seed is not None and is_new else None
    try:
        yield is_kept
    finally:
        if found == offer and not is_kept and has_peers():
            with contextlib.suppress(dist.DistError):
                if _swap(process_group_store(), key, offer, _VACANT) == _VACANT:
                    del _agreed[seed]  # type: ignore[arg-type]


def check_same_seed(name: str, seed: int) -> None:
    """Refuse a pass over shuffled data if another rank has made it with another seed. This never waits."""
    if not has_peers():
        return
    _passes[name] += 1
    with contextlib.suppress(dist.DistError):  # the store's host has finished
        if (first := _swap(process_group_store(), f"pass/{name}/{_passes[name]}", "", str(seed))) != str(seed):
            raise DataError(
                f"Rank {dist.get_rank()} shuffles with seed {seed} and another rank with {first}, so some samples "
                "would be read twice and others never. Pass the same seed= on every rank, or leave it out and call "
                "seed_everything on every rank, each time with a seed that the rank has not had before."
            )


def _exchange(key: str, seed: int, offer: str) -> str:
    """Settle a key's value: rank 0's seed, or the offer of a rank that has waited too long for it."""
    rank = dist.get_rank()
    try:
        store, deadline = process_group_store(), time.monotonic() + SECONDS_TO_WAIT * bool(rank)
        found = _swap(store, key, "", _VACANT)
        while found == _VACANT and time.monotonic() < deadline:
            time.sleep(0.01)
            found = store.get(key).decode()
        own = offer if rank else str(seed)
        while found != own and not found.isdigit():  # taking up another's offer makes it final
            found = _swap(store, key, found, own if found == _VACANT else found.removeprefix(_OFFER))
    except dist.DistError as error:
        log.warning("Rank %d keeps its own seed, because rank 0's cannot be fetched: %s", rank, error)
        found = str(seed)
    _agreed[seed] = int(found.removeprefix(_OFFER))
    if not rank and _agreed[seed] != seed:
        log.warning("All ranks use seed %d, because rank 0 began to read long after the others.", _agreed[seed])
    return found


def _swap(store: Any, key: str, expected: str, desired: str) -> str:
    return str(store.compare_set(key, expected, desired).decode())
