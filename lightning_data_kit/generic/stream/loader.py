"""The loader of a stream, whose order exists only while it is read."""

import contextlib
from collections.abc import Generator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_data_kit.engine.loading.assembler import Job
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.progress.schedule import Position
from lightning_data_kit.generic.stream.levelling import BATCHES_IN_A_TAIL, WHOLE, Shard, gathered, pickled
from lightning_data_kit.generic.stream.schedule import StreamSchedule

if TYPE_CHECKING:
    from lightning_data_kit.generic.stream.datamodule import StreamDataModule


class StreamLoader(Loader):
    """Reads the stream in its own process, and gives the workers this rank's samples to transform.

    ``len`` raises TypeError if the stream's length is unknown.
    """

    schedule: StreamSchedule
    module: "StreamDataModule"
    _sends_jobs = False

    def __bool__(self) -> bool:
        return True

    def _pass(self) -> Generator[Any, None, None]:
        link = self._run.running_link
        if link is None or self.schedule.declared(None) is not None:
            yield from super()._pass()
            return
        earlier = None  # Lightning runs one batch behind a loader that has no length
        with contextlib.closing(super()._pass()) as batches:
            for batch in batches:
                link.callback.batch_size, earlier = earlier, link.callback.batch_size
                yield batch
        link.callback.batch_size = earlier

    @property
    def dataset(self) -> Any:
        """A stream has no ids to count."""
        raise AttributeError("dataset")

    @property
    def _shard(self) -> Shard:
        return (self.placement.rank, self.placement.world_size) if self.module.sharded else WHOLE

    def _epoch(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        jobs = self._jobs(start)
        sent = (Job(job.share, job.epoch, job.key, pickled(job.extra)) if self._sends_jobs else job for job in jobs)
        with contextlib.closing(jobs):  # or idle workers would keep the stream open after a loop is left early
            yield from self._batches(sent, self.schedule.steps_left(start) or -1)

    def _job_at(self, epoch: int, step: int) -> Job:
        if step < 0 or (job := next(islice(self._jobs(Position(epoch)), step, None), None)) is None:
            raise IndexError(f"step={step} is outside the epoch.")
        return job

    def worker_count(self) -> int:
        # Ranks of a sharded stream that read ahead by different amounts would wait for each other for ever.
        count = min(gathered(super().worker_count(), self._shard))
        self._sends_jobs = bool(count)
        return count

    def _jobs(self, start: Position) -> Generator[Job, None, None]:
        """Cut the order into steps, reading far enough ahead to even out the last of them."""
        schedule, offset = self.schedule, start.offset
        order = self.module._order(self.split, start, schedule.size, self._shard)
        key = self._feed.epoch_key(start.epoch)
        ahead = BATCHES_IN_A_TAIL * schedule.size
        pending: list[Any] = []
        while True:
            pending.extend(islice(order, ahead - len(pending)))
            schedule.note_read(start.epoch, offset + len(pending), ended=len(pending) < ahead)
            plan = schedule.cut(offset, offset + len(pending))
            if not len(plan):
                return
            share, stop = plan.share(0, 1, self.placement.rank), int(plan.edges(1, 1)[0])
            numbers, samples = zip(*(pending[place] for place in (share.positions - offset).tolist()), strict=True)
            del pending[: stop - offset]
            offset = stop
            yield Job(share._replace(ids=np.array(numbers)), start.epoch, key, samples)
