"""The plan and the loader of a stream, whose order exists only while it is read."""

import contextlib
import pickle
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_data_kit.engine.assembler import Job, Loaded
from lightning_data_kit.engine.loader import Loader
from lightning_data_kit.engine.schedule import Position, Schedule
from lightning_data_kit.engine.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.assembler import SampleAssembler
from lightning_data_kit.generic.levelling import BATCHES_IN_A_TAIL, gathered, pickled
from lightning_data_kit.order.orders import Span
from lightning_data_kit.order.plan import Plan

if TYPE_CHECKING:
    from lightning_data_kit.generic.stream import StreamDataModule

_ENDLESS = 1 << 60


class StreamSchedule(Schedule):
    """Plans an epoch of unknown length as an endless one, until its end has been read.

    Args:
        declared: Returns the number of samples in an epoch, or in a usual one for ``None``, if that is known.
        probe: Fingerprints all that decides the order.
    """

    def __init__(
        self,
        split: str,
        declared: Callable[[int | None], int | None],
        probe: Callable[[], str],
        size: int,
        world_size: int,
        drop_last: bool,
    ) -> None:
        super().__init__(split, lambda *_: Span(0, 0), int, size, world_size, drop_last)
        self.declared, self._probe = declared, probe
        self.found: dict[int, int] = {}  # the lengths of the epochs whose ends have been read

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if (samples := self.declared(None)) is None:
            raise TypeError(f"The {self.split} stream's length is unknown.")
        return len(self.cut(0, samples))

    def cut(self, start: int, stop: int) -> Plan:
        """Return the steps between two positions of an epoch that ends at the second."""
        try:
            plan = Plan(Span(0, stop), self.size, self.world_size, drop_last=self.drop_last, start=start)
        except DataError as error:
            raise DataError(f"The {self.split} split is too small: {error} Use fewer ranks or more data.") from None
        if not (start or len(plan)):
            raise DataError(
                f"The {self.split} split has {stop} samples, which make no batch. Check the stream, key and drop_last, "
                "or pass val=None for no validation."
            )
        return plan

    def plan(self, start: Position) -> Plan:
        return self.cut(start.offset, self.declared(start.epoch) or self.found.get(start.epoch, _ENDLESS))

    def steps_left(self, start: Position) -> int | None:
        return None if self.declared(start.epoch) is None else super().steps_left(start)

    def batch_number(self, at: Position) -> int:
        return -(-at.offset // self.size) if self.declared(at.epoch) is None else super().batch_number(at)

    def probe(self, at: Position) -> str:
        return self._probe()


class StreamAssembler(SampleAssembler):
    """Makes a batch of the samples that its job carries."""

    def load(self, job: Job, arena: Arena) -> Loaded:
        if self.recipe.steps or self.own_collate:
            return super().load(job, arena)
        samples = self.together(job)[0]  # no code of the user's runs, so there is nothing to seed
        return Loaded(self.stacker(arena)(samples), [len(samples)], {})

    def together(self, job: Job) -> list[list[Any]]:
        return [list(pickle.loads(job.extra) if isinstance(job.extra, bytes) else job.extra)]


class StreamLoader(Loader):
    """Reads the stream in its own process, and gives the workers this rank's samples to transform.

    ``len`` raises TypeError if the stream's length is unknown.
    """

    schedule: StreamSchedule
    _module: "StreamDataModule"
    _sends_jobs = False

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        link = self._module._running_link
        if link is None or self.schedule.declared(None) is not None:
            yield from super().__iter__()
            return
        earlier = None  # Lightning runs one batch behind a loader that has no length
        with contextlib.closing(super().__iter__()) as batches:  # type: ignore[type-var]
            for batch in batches:
                link.batch_size, earlier = earlier, link.batch_size
                yield batch
        link.batch_size = earlier

    @property
    def dataset(self) -> Any:
        """A stream has no ids to count."""
        raise AttributeError("dataset")

    def _epoch(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        jobs = self._jobs(start)
        sent = (Job(job.share, job.epoch, job.key, pickled(job.extra)) if self._sends_jobs else job for job in jobs)
        return self._run(sent, self.schedule.steps_left(start) or -1)

    def _job_at(self, epoch: int, step: int) -> Job:
        if step < 0 or (job := next(islice(self._jobs(Position(epoch)), step, None), None)) is None:
            raise IndexError(f"step={step} is outside the epoch.")
        return job

    def _worker_count(self) -> int:
        count = super()._worker_count()
        if self._module.sharded:  # ranks that read ahead by different amounts would wait for each other for ever
            count = min(gathered(count, (self.placement.rank, self.placement.world_size)))
        self._sends_jobs = bool(count)
        return count

    def _jobs(self, start: Position) -> Iterator[Job]:
        """Cut the order into steps, reading far enough ahead to even out the last of them."""
        schedule, offset = self.schedule, start.offset
        order, key = self._module._order(self, start), self._module._epoch_key(start.epoch)
        ahead = BATCHES_IN_A_TAIL * schedule.size
        pending: list[Any] = []
        while True:
            pending.extend(islice(order, ahead - len(pending)))
            self._note_progress(start.epoch, offset + len(pending), ended=len(pending) < ahead)
            plan = schedule.cut(offset, offset + len(pending))
            if not len(plan):
                return
            share, stop = plan.share(0, 1, self.placement.rank), int(plan.edges(1, 1)[0])
            numbers, samples = zip(*(pending[place] for place in (share.positions - offset).tolist()), strict=True)
            del pending[: stop - offset]
            offset = stop
            yield Job(share._replace(ids=np.array(numbers)), start.epoch, key, samples)

    def _note_progress(self, epoch: int, samples: int, ended: bool) -> None:
        declared = self.schedule.declared(epoch)
        if declared is not None and (samples > declared or (ended and samples < declared)):
            raise DataError(
                f"The {self.split} stream says that it has {declared:,} samples, but gives "
                f"{f'{samples:,}' if ended else 'more'}. Correct its length, or leave that out."
            )
        if ended:
            self.schedule.found[epoch] = samples
