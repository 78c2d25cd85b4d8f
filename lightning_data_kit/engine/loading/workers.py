"""Run jobs in order, in this process or in worker processes that last from epoch to epoch."""

import copy
import functools
import gc
import multiprocessing
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded
from lightning_data_kit.engine.loading.buffers import BufferPool, trim_spares
from lightning_data_kit.engine.loading.processes import Flag, WorkerProcess, check_alive, check_start
from lightning_data_kit.engine.loading.staging import Arrival, opened
from lightning_data_kit.engine.loading.transport import Arena, Parcel, Segment, wrap
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.limits import free_memory
from lightning_data_kit.storage.snapshots import dumps_for_worker

_SLOTS_A_WORKER = 2
_FEWEST_IN_FLIGHT = 2  # the one that the loader has, and one that is being made
_SHARE_OF_MEMORY = 1 / 8
_SHARE_AT_REST = 1 / 2  # of a loader's room, for the rings of all of a process's loaders that are between passes
_MOST_IDLE_SCRATCH = 1 << 26
_CUDA_AFTER_FORK = ("CUDA in forked subprocess", "CUDA error: initialization error")

_at_rest: "weakref.WeakKeyDictionary[Workers, int]" = weakref.WeakKeyDictionary()  # with the bytes of each one's ring


class _Task(NamedTuple):
    job: Job
    slot: int
    known: int | None  # the token of the segment that the loader has for the slot
    largest: int  # the bytes of the largest result so far
    keeps: bool  # whether the slot's memory is to be used again


class InProcess:
    """Runs jobs where the loader is."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._arena = Arena()

    def run(self, jobs: Iterable[Job]) -> Iterator[Loaded]:
        """Yield each job's result. Its lent arrays are valid until the next one is asked for."""
        for job in jobs:
            self._arena = self._arena.reused()
            yield self._assembler.load(job, self._arena)

    def rest(self) -> None:
        """Free the scratch memory until the next pass, if it is large."""
        if self._arena.used > _MOST_IDLE_SCRATCH:
            self.close()

    def close(self) -> None:
        """Free the scratch memory."""
        self._arena = Arena()


class Workers:
    """Runs jobs in a torch DataLoader's processes, which hold no position and no random state.

    Each job is given one of a ring of shared slots, which is not written again before the loader has finished with it.
    Where a whole ring would take more than this rank's share of the free memory, fewer jobs run at once, and each
    result's memory is freed after use.
    """

    def __init__(self, assembler: Assembler, count: int, buffers: BufferPool, local_processes: int = 1) -> None:
        self._room, self._largest = int(free_memory() * _SHARE_OF_MEMORY / local_processes), 0
        self._buffers, self._for_worker = buffers, assembler.for_worker
        self._segments: list[Segment | None] = [None] * (count * _SLOTS_A_WORKER)
        self._tasks = _Tasks()
        context: Any = copy.copy(multiprocessing.get_context())
        self._processes: list[WorkerProcess] = []
        context.Event, context.Process = Flag, functools.partial(_new_process, self._processes)
        self._loader = DataLoader(
            _Worker(assembler),
            sampler=self._tasks,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=_SLOTS_A_WORKER,
            persistent_workers=True,
            worker_init_fn=_start_worker,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the user's global generator
        )

    def run(self, jobs: Iterable[Job]) -> Iterator[Loaded]:
        """Yield each job's result. Its lent arrays are valid until the next one is asked for."""
        _at_rest.pop(self, None)
        if self._loader._iterator is None:
            trim_spares()  # or each forked worker would keep them, as they are now, for as long as it lives
        try:
            yield from opened(self._results(map(self._for_worker, jobs)), self._buffers)
        except (RuntimeError, DataError) as error:
            check_start(self._processes)
            _check_cuda(error)
            raise

    def rest(self) -> None:
        """Wait for the next pass. Where the ring is too large to lie idle, stop the processes, and start them then."""
        if self._loader._iterator is not None:
            _at_rest[self] = ring = self._largest * len(self._segments)
            if ring >= _MOST_IDLE_SCRATCH and sum(_at_rest.values()) > self._room * _SHARE_AT_REST:
                self.close()

    def close(self) -> None:
        """Stop the processes now, even if a traceback still refers to their iterator."""
        _at_rest.pop(self, None)
        iterator: Any = self._loader._iterator
        self._loader._iterator = None
        self._segments[:] = [None] * len(self._segments)
        self._processes.clear()
        if iterator is not None:
            iterator._shutdown_workers()

    @property
    def _most_in_flight(self) -> int:
        """How many results may exist at once. Until one has come, nothing is known of their size."""
        fitting = self._room // self._largest if self._largest else 0
        return min(max(fitting, _FEWEST_IN_FLIGHT), len(self._segments))

    @property
    def _keeps_slots(self) -> bool:
        return self._largest * len(self._segments) <= self._room

    def _results(self, jobs: Iterator[Job]) -> Iterator[Arrival]:
        self._tasks.ready.clear()  # an interrupt may have left one
        results: Any = iter(self._loader)
        slots = len(self._segments)
        waiting: deque[Job] = deque()
        sent = received = 0

        def send(most: int) -> None:
            nonlocal sent
            while waiting and sent - received < most:
                known = getattr(self._segments[slot := sent % slots], "token", None)
                self._tasks.ready.append(_Task(waiting.popleft(), slot, known, self._largest, self._keeps_slots))
                results._try_put_index()  # a DataLoader has no public way to vary the number in flight
                sent += 1

        while True:
            # Jobs are read equally far ahead whatever their size, since the ranks of a stream read in step.
            for job in islice(jobs, slots - (sent - received) - len(waiting)):
                waiting.append(job)
                send(self._most_in_flight)
            send(self._most_in_flight)
            if sent == received:
                return
            try:
                arrival = self._arrived(*results._next_data())  # `next` adds only a slow label for the profiler
            except (OSError, EOFError):  # a new segment is fetched from its worker
                check_alive(self._processes)
                raise
            received += 1
            send(self._most_in_flight - 1)
            yield arrival
            del arrival

    def _arrived(self, slot: int, parcel: Parcel, new_segment: Segment | None) -> Arrival:
        self._largest = max(self._largest, parcel.size)
        segment = self._segments[slot] = new_segment or self._segments[slot]
        if not self._keeps_slots:
            self._segments[slot] = None
        return parcel, segment


class _Tasks:
    """The DataLoader's sampler, which seems to have ended whenever no task is ready."""

    def __init__(self) -> None:
        self.ready: list[_Task] = []

    def __iter__(self) -> "_Tasks":
        return self

    def __next__(self) -> _Task:
        if not self.ready:
            raise StopIteration
        return self.ready.pop()


class _Worker(Dataset):
    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._segments: dict[int, Segment | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Let lambdas and classes defined in a notebook reach spawned workers too."""
        return _unpickled_worker, (dumps_for_worker(self._assembler),)

    def __getitem__(self, task: _Task) -> tuple[int, Parcel, Segment | None]:
        segment = self._segments.get(task.slot)
        if segment is None and task.largest:
            segment = Segment(2 * task.largest)
        arena = Arena(segment.memory if segment else None)
        parcel, segment = wrap(self._assembler.load(task.job, arena), arena, segment)
        self._segments = {**self._segments, task.slot: segment} if task.keeps else {}
        return task.slot, parcel, segment if segment and segment.token != task.known else None


def _check_cuda(error: Exception) -> None:
    if any(words in str(error) for words in _CUDA_AFTER_FORK):
        raise DataError(
            "The data, a transform or collate_fn uses CUDA, which a forked worker cannot do. Pass num_workers=0, or "
            "keep the samples on the CPU and move that work to batch_transforms."
        ) from error


def _unpickled_worker(pickled: bytes) -> _Worker:
    return _Worker(pickle.loads(pickled))


def _unchanged(result: Any) -> Any:
    return result


def _new_process(processes: list[WorkerProcess], **arguments: Any) -> WorkerProcess:
    processes.append(WorkerProcess(**arguments))
    return processes[-1]


def _start_worker(_: int) -> None:
    gc.freeze()  # collecting the parent's objects would copy every page that holds one
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # a thread pool does not survive a fork, and the workers are the parallelism
    process = multiprocessing.current_process()
    assert isinstance(process, WorkerProcess)
    process.end_only_with_parent()
