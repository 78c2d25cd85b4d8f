"""Read the members of upcoming samples in few, long, concurrent requests."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.storage.remote import CONCURRENCY, RefusedError, request_pool
from lightning_data_kit.storage.shards.reading import Shards
from lightning_data_kit.storage.shards.table import RUN_BYTES
from lightning_data_kit.storage.tars.listing import HEADER

AHEAD = 128 << 20
"""The bytes that are requested before they are needed."""
HORIZON = 640 << 20
"""A request brings no sample that is needed more than this many bytes later. With `AHEAD`, it bounds the memory."""

_MOST_STEPS_AHEAD = 256
_GAP = 4 << 10  # headers and padding
_LOCAL_THREADS = 4

Numbers = NDArray[np.int64]
Fetched = dict[tuple[int, str], bytes]
"""Members, by sample and role."""


class Stretch(NamedTuple):
    """Consecutive steps whose reads are planned together. Step ``i`` is ``ids[offsets[i]:offsets[i + 1]]``."""

    ids: Numbers
    offsets: Numbers
    needed: NDArray[np.bool_]  # for each sample and role, whether to read the member


class _Request(NamedTuple):
    shard: int
    start: int
    stop: int
    members: Numbers  # a row of (step, sample, role) for each


def samples_to_plan(shards: Shards) -> int:
    """Return how many samples a `Stretch` should have for its ends to cut few runs."""
    return min((8 << 30) * len(shards) // shards.size, 1 << 19)


def read_ahead(
    shards: Shards, stretches: Iterable[Stretch], *, local_bytes: bool = False
) -> Generator[Fetched, None, None]:
    """Yield the members of each step's samples, but for those that are gone: whoever needs one reads it, and fails.

    Args:
        shards: What to read from.
        stretches: The steps.
        local_bytes: Whether to hand out what is on a local disk too. Otherwise it is only brought into the system's
            page cache, from which a worker takes it for less than sending it there would cost.
    """
    waiting: deque[tuple[int, list[tuple[_Request, Future[list[bytes]]]]]] = deque()
    held: dict[int, Fetched] = {}
    roles, ahead = shards.members.roles, 0

    def fetch(request: _Request) -> list[bytes]:
        file = shards.readable[request.shard]
        with contextlib.suppress(RefusedError, OSError):
            if local_bytes or not file.location.is_local:
                return shards.read_together([(index, roles[role]) for _, index, role in request.members.tolist()])
            file.read(request.start, request.stop)
        return []

    def finished() -> Fetched:
        nonlocal ahead
        step, requests = waiting.popleft()
        for request, future in requests:
            ahead -= request.stop - request.start
            if found := future.result():
                for (due, index, role), data in zip(request.members.tolist(), found, strict=True):
                    held.setdefault(due, {})[index, roles[role]] = data
        return held.pop(step, {})

    local = all(file.location.is_local for file in shards.readable)
    with request_pool(_LOCAL_THREADS if local else CONCURRENCY) as pool:
        for step, requests in enumerate(_planned(shards, stretches)):
            waiting.append((step, [(request, pool.submit(fetch, request)) for request in requests]))
            ahead += sum(request.stop - request.start for request in requests)
            while ahead > AHEAD or len(waiting) > _MOST_STEPS_AHEAD:
                yield finished()
        while waiting:
            yield finished()


def _planned(shards: Shards, stretches: Iterable[Stretch]) -> Iterator[list[_Request]]:
    """Yield for each step the requests that it is the first to need."""
    first = 0
    for stretch in stretches:
        steps = range(first, first + len(stretch.offsets) - 1)
        members, starts, stops, edges = _joined(shards, stretch, np.array(steps))
        due = np.minimum.reduceat(members[:, 0], edges[:-1])
        stops = np.maximum.reduceat(stops, edges[:-1])
        by_step = np.argsort(due, kind="stable")
        for numbers in np.split(by_step, np.searchsorted(due[by_step], steps[1:])):
            spans = ((members[edges[at] : edges[at + 1]], int(starts[edges[at]]), int(stops[at])) for at in numbers)
            yield [_Request(shards.shard_of(rows[0, 1]), start, stop, rows) for rows, start, stop in spans]
        first = steps.stop


def _joined(shards: Shards, stretch: Stretch, steps: Numbers) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    """Sort a stretch's members into requests. Return them, their first and last bytes, and the requests' edges."""
    ids, roles = stretch.ids, shards.members.roles
    sizes = np.column_stack([shards.sizes[role][ids] for role in roles])
    offsets = np.column_stack([shards.offsets[role][ids] for role in roles])
    runs = np.searchsorted(shards.run_starts, ids, side="right")
    clock = np.cumsum(((sizes + HEADER) * stretch.needed).sum(axis=1))
    _, firsts, inverse = np.unique(runs, return_index=True, return_inverse=True)
    visits = (clock - clock[firsts[inverse]]) // HORIZON
    places, columns = np.nonzero((sizes >= 0) & stretch.needed)
    order = np.lexsort([offsets[places, columns], visits[places], runs[places]])
    places, columns = places[order], columns[order]
    starts = offsets[places, columns] - HEADER
    stops = starts + HEADER + sizes[places, columns]
    gaps = starts[1:] - stops[:-1]
    # Between one sample and the next lie only members that nobody reads, which cost less than another request.
    is_next = np.isin(np.diff(ids[places]), (0, 1)) & stretch.needed[places[1:]].all(axis=1)
    near = gaps <= np.where(is_next, RUN_BYTES // 4, _GAP)
    apart = ~near | (np.diff(runs[places]) != 0) | (np.diff(visits[places]) != 0)
    edges = np.flatnonzero(np.concatenate([[True], apart, [True]])[: len(places) + 1])
    members = np.column_stack([np.repeat(steps, np.diff(stretch.offsets))[places], ids[places], columns])
    return members, starts, stops, edges
