"""Run any work in the engine's workers, with a progress bar."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from lightning_data_kit.engine.loading.assembler import Assembler, Loaded, as_in_a_worker
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.placement import auto_workers
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.engine.loading.workers import InProcess, Workers
from lightning_data_kit.messages import progress

SAMPLES_IN_A_JOB = 32

_WORKERS_FROM = 4 * SAMPLES_IN_A_JOB


def in_workers(
    work: Callable[[Any], list[Any]], jobs: Iterable[Any], total: int, title: str, count: int | Literal["auto"]
) -> Iterator[Any]:
    """Yield, in order, the ``total`` results that some jobs give together."""
    if count == "auto":
        count = auto_workers(1) if total >= _WORKERS_FROM else 0
    runner = Workers(_Work(work), count, BufferPool()) if count else InProcess(_Work(work))
    with contextlib.closing(runner):
        results = (result for loaded in runner.run(jobs) for result in loaded.payload)
        yield from progress(results, title, total)


class _Work(Assembler):
    def __init__(self, work: Callable[[Any], list[Any]]) -> None:
        self._work = work

    def load(self, job: Any, arena: Arena) -> Loaded:
        with as_in_a_worker():
            return Loaded(self._work(job), [], {})
