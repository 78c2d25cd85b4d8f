"""Run jobs in order, in this process or in worker processes that last from epoch to epoch."""

import contextlib
import copy
import functools
import gc
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.processes import Flag, WorkerProcess, check_start
from lightning_data_kit.engine.loading.transport import Arena, Parcel, Segment, wrap

_JOBS_AHEAD = 2  # for each worker

_Task = tuple[Job, int, int | None]  # a job, its slot, and the token of the segment that the loader has for the slot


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

    def close(self) -> None:
        """Free the scratch memory."""
        self._arena = Arena()


class Workers:
    """Runs jobs in a torch DataLoader's processes, which hold no position and no random state.

    Each job is given one of a ring of shared slots. The ring is longer than the jobs in flight, so a slot is not
    written again before the loader has finished with it.
    """

    def __init__(self, assembler: Assembler, count: int, buffers: BufferPool) -> None:
        self._buffers, self._for_worker = buffers, assembler.for_worker
        self._segments: list[Segment | None] = [None] * (count * (_JOBS_AHEAD + 1))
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
            prefetch_factor=_JOBS_AHEAD,
            persistent_workers=True,
            worker_init_fn=_start_worker,
            multiprocessing_context=context,
            generator=torch.Generator(),  # or it would draw from the user's global generator
        )

    def run(self, jobs: Iterable[Job]) -> Iterator[Loaded]:
        """Yield each job's result. Its lent arrays are valid until the next one is asked for."""
        segments = self._segments  # the tasks must not refer to self: in a cycle, workers stop late and slowly
        slotted = ((job, number % len(segments)) for number, job in enumerate(map(self._for_worker, jobs)))
        self._tasks.pending = ((job, slot, getattr(segments[slot], "token", None)) for job, slot in slotted)
        try:
            for slot, parcel, new_segment in self._loader:
                segments[slot] = new_segment or segments[slot]
                yield parcel.open(segments[slot], self._buffers)
        except RuntimeError:
            check_start(self._processes)
            raise

    def close(self) -> None:
        """Stop the processes now, even if a traceback still refers to their iterator."""
        iterator: Any = self._loader._iterator
        self._loader._iterator = None
        self._segments[:] = [None] * len(self._segments)
        self._processes.clear()
        if iterator is not None:
            iterator._shutdown_workers()


class Runners:
    """A loader's workers. Passes take turns with the same ones, and a pass during another gets its own."""

    def __init__(self) -> None:
        self.buffers = BufferPool()
        self._all: list[InProcess | Workers] = []
        self._idle: list[InProcess | Workers] = []

    @contextlib.contextmanager
    def borrowed(self, assembler: Assembler, count: Callable[[], int]) -> Iterator[InProcess | Workers]:
        """Lend an idle runner, or a new one with ``count()`` workers. An error stops its workers."""
        if self._idle:
            runner = self._idle.pop()
        else:
            runner = Workers(assembler, workers, self.buffers) if (workers := count()) else InProcess(assembler)
            self._all.append(runner)
        try:
            yield runner
        except Exception:
            runner.close()
            raise
        finally:
            if runner in self._all:
                self._idle.append(runner)

    def close(self) -> None:
        """Stop all workers and free their memory."""
        for runner in self._all:
            runner.close()
        self._all, self._idle, self.buffers = [], [], BufferPool()


class _Tasks:
    def __init__(self) -> None:
        self.pending: Iterator[_Task] = iter(())

    def __iter__(self) -> Iterator[_Task]:
        return self.pending


class _Worker(Dataset):
    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._segments: dict[int, Segment | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Let lambdas and classes defined in a notebook reach spawned workers too."""
        return _unpickled_worker, (cloudpickle.dumps(self._assembler),)

    def __getitem__(self, task: _Task) -> tuple[int, Parcel, Segment | None]:
        job, slot, known = task
        segment = self._segments.get(slot)
        arena = Arena(segment.memory if segment else None)
        parcel, segment = wrap(self._assembler.load(job, arena), arena, segment)
        self._segments[slot] = segment
        return slot, parcel, segment if segment and segment.token != known else None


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
