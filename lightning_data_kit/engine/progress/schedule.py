"""Positions in a run, and the plans that start at them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Order, probe
from lightning_data_kit.order.plan import Batches, Plan


@dataclass(frozen=True)
class Position:
    """A place in a run that means the same on any number of ranks."""

    epoch: int = 0
    offset: int = 0  # samples of the epoch's order that lie behind
    layout: Any = 0  # what that order was arranged for, by default a global batch size; 0 for today's


class Schedule:
    """The plans of one split, at one global batch size and number of ranks.

    Args:
        arrange: Returns the order for an epoch and a `layout`.
        seed: Returns the seed that ``arrange`` uses now. A checkpoint can change it after the loader is made.
    """

    def __init__(
        self,
        split: str,
        arrange: Callable[[int, Any], Order | Batches],
        seed: Callable[[], int],
        size: int,
        world_size: int,
        drop_last: bool = False,
    ) -> None:
        self.split, self.size, self.world_size, self.drop_last = split, size, world_size, drop_last
        self.layout: Any = size  # the plain value that `arrange` gets, and that a position remembers
        self._arrange, self._seed = arrange, seed
        self._latest: tuple[tuple[int, int, Any], Order | Batches] | None = None
        self._length: int | None = None

    def __len__(self) -> int:
        """Return the number of steps in every whole epoch."""
        return self._length or len(self.plan(Position()))

    def plan(self, start: Position) -> Plan:
        """Return the steps from a position to the end of its epoch."""
        order = self._order(start)
        try:
            plan = Plan(order, self.size, self.world_size, drop_last=self.drop_last, start=start.offset)
        except DataError as error:
            raise DataError(f"The {self.split} split is too small: {error} Use fewer ranks or more data.") from None
        if not start.offset:
            self._check_length(len(plan), start.epoch)
        return plan

    def steps_left(self, start: Position) -> int | None:
        """Return the number of steps from a position to the end of its epoch, or ``None`` if that is unknown."""
        return len(self.plan(start))

    def batch_number(self, at: Position) -> int:
        """Return the number that the step at a position must have for the epoch to end at its usual length."""
        return len(self) - len(self.plan(at))

    def after(self, start: Position, steps: int) -> Position:
        """Return the position that so many steps lead to."""
        if not steps:
            return start
        plan = self.plan(start)
        if steps >= len(plan):
            return Position(start.epoch + 1)
        return Position(start.epoch, int(plan.edges(steps, steps)[0]), start.layout or self.layout)

    def probe(self, at: Position) -> str:
        """Fingerprint the order that a position counts in."""
        order = self._order(at)
        return probe(order.order if isinstance(order, Batches) else order)

    def _order(self, at: Position) -> Order | Batches:
        wanted = (self._seed(), at.epoch, at.layout or self.layout)
        if self._latest is None or self._latest[0] != wanted:
            self._latest = wanted, self._arrange(*wanted[1:])
        return self._latest[1]

    def _check_length(self, length: int, epoch: int) -> None:
        if not length:
            cause = f"drop_last=True and a global batch of {self.size}" if self.drop_last else "this sampler"
            raise DataError(f"The {self.split} split has no batch with {cause}.")
        if length != (self._length or length):
            raise DataError(
                f"The sampler gives {length} batches in epoch {epoch} but {self._length} in another. "
                "Every epoch must have the same number."
            )
        self._length = length


@dataclass
class Pass:
    """One iteration over a training loader."""

    schedule: Schedule
    start: Position
    taken: int = 0


class OwnClock:
    """The clock of a loop that no Trainer runs: each pass is the next epoch.

    A pass that is left after its first batch is a peek and does not count, so that looking at a batch on one rank
    does not put the ranks in different epochs.

    Args:
        resume: Returns where a restored run goes on.
    """

    def __init__(self, resume: Callable[[Schedule], Position] | None = None) -> None:
        self._resume = resume
        self.latest: Pass | None = None

    def upcoming(self, schedule: Schedule) -> Position:
        """Return where the next pass will start."""
        if self.latest is None:
            return self._resume(schedule) if self._resume else Position()
        if self.latest.taken > 1:
            return Position(self.latest.start.epoch + 1)
        reached = self.latest.schedule.after(self.latest.start, self.latest.taken)
        return self.latest.start if reached.offset else reached

    def begin(self, schedule: Schedule) -> Pass:
        """Start a pass over the training data."""
        self.latest = Pass(schedule, self.upcoming(schedule))
        return self.latest

    def set_epoch(self, schedule: Schedule, epoch: int) -> None:
        """Make the next pass this epoch. A run restored in the middle of it still goes on from there."""
        start = self.upcoming(schedule)
        self.latest = Pass(schedule, start if start.epoch == epoch else Position(epoch))
