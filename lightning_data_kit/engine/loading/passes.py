"""Lends runners to the passes over a split, and keeps workers busy from one epoch into the next."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded
from lightning_data_kit.engine.loading.pinning import buffers_for
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.loading.workers import InProcess, Workers


class _Lease(NamedTuple):
    runner: InProcess | Workers
    jobs: Generator[Job, None, None]
    results: Iterator[Loaded]
    goes_on: bool  # whether the jobs of later epochs follow


class Passes:
    """Passes take turns with the same workers, and a pass during another gets its own.

    Once one epoch has followed another, the next is expected too, and its first jobs follow the last ones without a
    pause. A pass that begins elsewhere drops them. The user's code may depend on what happens between epochs, so
    it never runs early.

    Args:
        are_foreseeable: Whether the order of an epoch follows from the seed alone, with no sampler of the user's.
    """

    def __init__(self, epochs: Epochs, placement: Placement, are_foreseeable: bool) -> None:
        self.buffers = buffers_for(placement.device)
        self._epochs, self._placement, self._are_foreseeable = epochs, placement, are_foreseeable
        self._all: list[InProcess | Workers] = []
        self._idle: list[InProcess | Workers] = []
        self._expected: tuple[Position, int] | None = None  # the next epoch's start and key, if the last was finished
        self._begun: _Lease | None = None  # on that epoch

    def results(self, start: Position, assembler: Assembler, count: Callable[[], int]) -> Generator[Loaded, None, None]:
        """Yield the results of the jobs from a position to the end of its epoch. New workers number ``count()``."""
        steps = -1 if self._epochs.length is None else self._epochs.steps_left(start) or -1
        lease, held = self._lease(start, assembler, count), list[Loaded]()
        following = self._keyed(Position(start.epoch + 1)) if self._are_foreseeable else None
        try:
            for loaded in lease.results:
                steps -= len(loaded.sizes)
                held.append(loaded)
                del loaded  # this generator may stay at a yield for a whole validation, so it keeps no result there
                if not steps:  # Lightning never asks for the batch after the last, so finish before it
                    self._expected = following
                    break
                yield held.pop()
        except Exception:
            lease.runner.close()
            raise
        finally:
            if held and lease.goes_on and lease.runner in self._all:
                self._begun = lease
            else:
                self._release(lease)
        del lease
        if held:
            yield held.pop()

    def close(self) -> None:
        """Stop all workers and free their memory."""
        if self._begun:
            self._release(self._begun)
        for runner in self._all:
            runner.close()
        self._all, self._idle, self._expected, self._begun = [], [], None, None
        self.buffers.clear()

    def _lease(self, start: Position, assembler: Assembler, count: Callable[[], int]) -> _Lease:
        is_expected = self._expected is not None and self._expected == self._keyed(start)
        begun, self._begun, self._expected = self._begun, None, None
        if begun and is_expected:
            return begun
        if begun:
            self._release(begun)
        runner = self._idle.pop() if self._idle else self._new_runner(assembler, count())
        goes_on = is_expected and isinstance(runner, Workers) and assembler.can_run_early
        epochs, rank = self._epochs, self._placement.rank
        jobs = _endless(epochs, start, rank, assembler) if goes_on else epochs.jobs(start, rank, assembler)
        return _Lease(runner, jobs, runner.run(jobs), goes_on)

    def _new_runner(self, assembler: Assembler, count: int) -> InProcess | Workers:
        local = self._placement.local_processes
        self._all.append(Workers(assembler, count, self.buffers, local) if count else InProcess(assembler))
        return self._all[-1]

    def _release(self, lease: _Lease) -> None:
        lease.jobs.close()  # or idle workers would keep a stream open after a loop is left early
        if lease.runner in self._all:
            lease.runner.rest()
            self._idle.append(lease.runner)

    def _keyed(self, start: Position) -> tuple[Position, int]:
        return start, self._epochs.batching.epoch_key(start.epoch)


def _endless(epochs: Epochs, start: Position, rank: int, assembler: Assembler) -> Generator[Job, None, None]:
    for epoch in itertools.count(start.epoch):
        yield from epochs.jobs(Position(epoch), rank, assembler)
