"""The epochs of a stream, whose length may be known only once it has been read."""

import time
from collections.abc import Generator
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np

from lightning_data_kit.engine.epochs import Batching, Position, position_after
from lightning_data_kit.engine.loading.assembler import Assembler, Job
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.stream.levelling import BATCHES_IN_A_TAIL, WHOLE
from lightning_data_kit.generic.stream.orders import StreamOrders
from lightning_data_kit.order.orders import Span
from lightning_data_kit.order.plan import Plan

_ENDLESS = 1 << 60
_SECONDS_A_JOB = 0.005


class StreamEpochs:
    """The `Epochs` of a stream. Jobs carry their samples. An epoch counts as endless until its end has been read."""

    def __init__(self, batching: Batching, orders: StreamOrders, sharded: bool) -> None:
        self.batching, self._orders, self._sharded = batching, orders, sharded
        self._found: dict[int, int] = {}  # the lengths of the epochs whose ends have been read

    @property
    def length(self) -> int | None:
        return None if (samples := self._declared(None)) is None else len(self._plan(0, samples))

    def jobs(self, start: Position, rank: int, assembler: Assembler | None = None) -> Generator[Job, None, None]:
        """Cut the order into jobs, reading far enough ahead to even out the last steps. Quick steps share a job."""
        batching, offset, steps = self.batching, start.offset, 1
        order = self._orders.order(batching, start, (rank, batching.world_size) if self._sharded else WHOLE)
        key = batching.epoch_key(start.epoch)
        pending: list[Any] = []
        while True:
            started, ahead = time.perf_counter(), (steps - 1 + BATCHES_IN_A_TAIL) * batching.size
            pending.extend(islice(order, ahead - len(pending)))
            is_quick = time.perf_counter() - started < _SECONDS_A_JOB
            self._note_read(start.epoch, offset + len(pending), ended=len(pending) < ahead)
            plan = self._plan(offset, offset + len(pending))
            if not (steps := min(steps, len(plan))):
                return
            share, stop = plan.share(0, steps, rank), int(plan.edges(steps, steps)[0])
            if batching.world_size == 1:
                taken = pending[: stop - offset]
            else:
                taken = [pending[place] for place in (share.positions - offset).tolist()]
            del pending[: stop - offset]
            offset = stop
            ids = np.fromiter(map(itemgetter(0), taken), np.int64, len(taken))
            yield Job(share._replace(ids=ids), start.epoch, key, list(map(itemgetter(1), taken)))
            steps = min(2 * steps, assembler.steps_per_job) if assembler and is_quick else max(steps // 2, 1)

    def job_at(self, epoch: int, step: int, rank: int) -> Job:
        if step < 0 or (job := next(islice(self.jobs(Position(epoch), rank), step, None), None)) is None:
            raise IndexError(f"step={step} is outside the epoch.")
        return job

    def steps_left(self, start: Position) -> int | None:
        return None if (samples := self._known(start.epoch)) is None else len(self._plan(start.offset, samples))

    def after(self, start: Position, steps: int) -> Position:
        if not steps:
            return start
        plan = self._plan(start.offset, self._known(start.epoch) or _ENDLESS)
        return position_after(plan, start, steps, self.batching.size)

    def probe(self, at: Position) -> str:
        return self._orders.probe(self.batching.size, self.batching.world_size)

    def _declared(self, epoch: int | None) -> int | None:
        return self._orders.declared(self.batching.split, self.batching.size, epoch)

    def _known(self, epoch: int) -> int | None:
        return self._declared(epoch) or self._found.get(epoch)

    def _plan(self, start: int, stop: int) -> Plan:
        """Return the steps between two positions of an epoch that ends at the second."""
        plan = self.batching.plan(Span(0, stop), start)
        if not (start or len(plan)):
            raise DataError(
                f"The {self.batching.split} split has {stop} samples, which make no batch. Check the stream, key "
                "and drop_last, or pass val=None for no validation."
            )
        return plan

    def _note_read(self, epoch: int, samples: int, ended: bool) -> None:
        """Take note of how much of an epoch has been read, which must fit its declared length."""
        declared = self._declared(epoch)
        if declared is not None and (samples > declared or (ended and samples < declared)):
            raise DataError(
                f"The {self.batching.split} stream says that it has {declared:,} samples, but gives "
                f"{f'{samples:,}' if ended else 'more'}. Correct its length, or leave that out."
            )
        if ended:
            self._found[epoch] = samples
