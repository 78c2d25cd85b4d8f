"""Notice that a source has changed or been reordered, where its length and fingerprint cannot tell."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.assembler import as_in_a_worker
from lightning_data_kit.engine.randomness import seed_globals
from lightning_data_kit.engine.selection.sources import Source, names_of
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Order, shuffled

SECONDS = 1.0
"""How long the samples of one split are read for."""
MOST_SAMPLES = 1 << 16
LONGEST_SOURCE = 1 << 24

Digests = Callable[[Iterable[int]], Generator[str | None, None, None]]


def probed(source: Source, splits: Mapping[str, Order]) -> dict[str, list[Any]]:
    """Return for each split how many of its samples were read, and their digest. One that is random has none."""
    if (digests := _digests_of(source)) is None:
        return {}
    found = {}
    for split, ids in splits.items():
        read, deadline = [], time.monotonic() + SECONDS
        with contextlib.closing(digests(_spread(ids, MOST_SAMPLES))) as each:
            for digest in each:
                read.append(digest)
                if time.monotonic() > deadline:
                    break
        probe = [len(read), content_digest(read)]
        if still_fits(source, ids, probe):
            found[split] = probe
    return found


def still_fits(source: Source, ids: Order, probe: list[Any]) -> bool:
    """Tell whether a split's samples are those that `probed` read."""
    digests = _digests_of(source)
    return digests is None or content_digest(list(digests(_spread(ids, probe[0])))) == probe[1]


def each_digest(samples: Source, ids: Iterable[int]) -> Iterator[str | None]:
    """Fingerprint some samples. One that cannot be read is left to the loader to report."""
    for index in ids:
        try:
            yield content_digest(samples[index])
        except Exception:
            yield None


def _digests_of(source: Source) -> Digests | None:
    if own := getattr(source, "sample_digests", None):
        return own
    if getattr(source, "fingerprint", None) or names_of(source) is not None or len(source) > LONGEST_SOURCE:
        return None
    return functools.partial(_plain_digests, source)


def _plain_digests(source: Source, ids: Iterable[int]) -> Generator[str | None, None, None]:
    """Read a stand-in for the source, so that no file that it opens is shared with workers forked later."""
    if not isinstance(source, np.ndarray) and getattr(source, "__dict__", None):
        with contextlib.suppress(Exception):
            source = copy.copy(source)
    with as_in_a_worker():
        seed_globals(0)
        yield from each_digest(source, ids)


def _spread(ids: Order, count: int) -> list[int]:
    return list(shuffled(ids, derive("probe")).take(np.arange(min(count, len(ids)))).tolist())
