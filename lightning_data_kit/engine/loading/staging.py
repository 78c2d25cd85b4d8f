"""Copy workers' results into pinned memory on other threads, while the training thread runs a step.

The threads copy bytes and do nothing else. So they need no current device, and can upset no stream or graph capture.
"""

import itertools
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.pinning import PinnedPool
from lightning_data_kit.engine.loading.transport import Bytes, Parcel, Segment

_THREADS = 4  # one alone copies more slowly than 16 workers read the cache
_LEAST_PIECE = 1 << 22  # bytes
_THREADED_FROM = 1 << 18  # a smaller copy takes less time than handing it over

Arrival = tuple[Parcel, Segment | None]


def opened(arrivals: Iterator[Arrival], buffers: BufferPool) -> Iterator[Any]:
    """Yield the results in some parcels, each of whose segments is valid until the next parcel is asked for."""
    if isinstance(buffers, PinnedPool):
        return _opened_in_pinned_memory(arrivals, buffers)
    return itertools.starmap(lambda parcel, segment: parcel.open(segment, buffers), arrivals)


def _opened_in_pinned_memory(arrivals: Iterator[Arrival], pinned: PinnedPool) -> Iterator[Any]:
    """Yield each result while the next is being copied."""
    threads, plain = ThreadPoolExecutor(_THREADS, "ldk-pinning"), BufferPool()
    finished: list[Any] = []
    try:
        for parcel, segment in arrivals:
            arrays, large = [], []
            for span, shared in zip(parcel.spans, parcel.arrays(segment), strict=True):
                arrays.append((plain if span.use == "array" else pinned).empty(shared.shape, np.uint8))
                if span.size < _THREADED_FROM:
                    arrays[-1][:] = shared
                else:
                    large.append((arrays[-1], shared))
            copying = threads.submit(_copy, large, threads) if large else None
            if finished:
                yield finished.pop()
            if copying:
                copying.result()
            finished.append(pickle.loads(parcel.pickled, buffers=arrays))
    except Exception:
        yield from finished  # the error is a later job's, and may be the next epoch's
        raise
    finally:
        threads.shutdown(wait=False)  # a copy that is left behind holds both its arrays, and nothing reads its result
    yield from finished


def _copy(pairs: list[tuple[Bytes, Bytes]], threads: ThreadPoolExecutor) -> None:
    """Copy into each target from its source. One of the threads deals out the pieces, to spare the training thread."""
    pieces = []
    for target, source in pairs:
        step = max(-(-len(source) // _THREADS), _LEAST_PIECE)
        pieces += [(target[at : at + step], source[at : at + step]) for at in range(0, len(source), step)]
    others = [threads.submit(np.copyto, *piece) for piece in pieces[1:]]
    np.copyto(*pieces[0])
    for other in others:
        other.result()
