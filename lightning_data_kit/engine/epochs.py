"""The contract for the epochs of a split, and the epochs of data with random access."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lightning_data_kit.engine.loading.assembler import Assembler, Job
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Order, probe
from lightning_data_kit.order.plan import Batches, GroupedBatches, GroupPlan, Plan


@dataclass(frozen=True)
class Position:
    """A place in a run that means the same on any number of ranks."""

    epoch: int = 0
    offset: int = 0  # samples consumed this epoch
    layout: Any = 0  # what the epoch's order was arranged for, by default a global batch size; 0 for today's


class Batching(NamedTuple):
    """How a split is cut into steps."""

    split: str
    size: int  # of a global batch
    world_size: int
    drop_last: bool
    epoch_key: Callable[[int], int]  # asked late, because a checkpoint may bring another seed

    def plan(self, order: Order | Batches, offset: int) -> Plan:
        """Return the steps of an order, from an offset on."""
        try:
            if isinstance(order, GroupedBatches):
                return GroupPlan(order, self.world_size, drop_last=self.drop_last, start=offset)
            return Plan(order, self.size, self.world_size, drop_last=self.drop_last, start=offset)
        except DataError as error:
            raise DataError(f"The {self.split} split is too small: {error} Use fewer ranks or more data.") from None


class Epochs(Protocol):
    """The epochs of one split, at one batch size and number of ranks. They hold no position."""

    batching: Batching

    @property
    def length(self) -> int | None:
        """The number of steps in every whole epoch, or ``None`` if only reading one tells."""

    def jobs(self, start: Position, rank: int, assembler: Assembler) -> Generator[Job, None, None]:
        """Yield a rank's work from a position to the end of its epoch."""

    def job_at(self, epoch: int, step: int, rank: int) -> Job:
        """Return a rank's work for one step, or raise IndexError."""

    def steps_left(self, start: Position) -> int | None:
        """Return the number of steps from a position to the end of its epoch, or ``None`` if that is unknown."""

    def after(self, start: Position, steps: int) -> Position:
        """Return the position that so many steps lead to."""

    def probe(self, at: Position) -> str:
        """Fingerprint the order that a position counts in."""


class IndexedEpochs:
    """The `Epochs` of data with random access: each is a `Plan` over an order of ids.

    Args:
        order: Returns the order for an epoch and a `layout`.

    Attributes:
        layout: The plain value that ``order`` gets, and that a position remembers.
    """

    def __init__(self, batching: Batching, order: Callable[[int, Any], Order | Batches]) -> None:
        self.batching, self._make_order = batching, order
        self.layout: Any = batching.size
        self._latest: tuple[tuple[int, int, Any], Order | Batches] | None = None
        self._whole: Plan | None = None  # of all of the latest order
        self._length: int | None = None

    @property
    def length(self) -> int:
        return self._length or len(self.plan(Position()))

    def plan(self, start: Position) -> Plan:
        """Return the steps from a position to the end of its epoch."""
        order = self._order(start)
        if start.offset:
            return self.batching.plan(order, start.offset)
        if self._whole is None:
            plan = self.batching.plan(order, 0)
            self._check_length(len(plan), start.epoch)
            self._whole = plan
        return self._whole

    def jobs(self, start: Position, rank: int, assembler: Assembler) -> Generator[Job, None, None]:
        yield from assembler.jobs(self.plan(start), rank, start.epoch, self.batching.epoch_key(start.epoch))

    def job_at(self, epoch: int, step: int, rank: int) -> Job:
        plan = self.plan(Position(epoch))
        if not 0 <= step < len(plan):
            raise IndexError(f"step={step} is outside the epoch, whose steps go from 0 to {len(plan) - 1}.")
        return Job(plan.share(step, step + 1, rank), epoch, self.batching.epoch_key(epoch))

    def steps_left(self, start: Position) -> int:
        return len(self.plan(start))

    def after(self, start: Position, steps: int) -> Position:
        return position_after(self.plan(start), start, steps, self.layout) if steps else start

    def probe(self, at: Position) -> str:
        order = self._order(at)
        return probe(order.order if isinstance(order, Batches) else order)

    def _order(self, at: Position) -> Order | Batches:
        wanted = (self.batching.epoch_key(at.epoch), at.epoch, at.layout or self.layout)
        if self._latest is None or self._latest[0] != wanted:
            self._latest, self._whole = (wanted, self._make_order(*wanted[1:])), None
        return self._latest[1]

    def _check_length(self, length: int, epoch: int) -> None:
        if not length:
            split, size, _, drop_last, _ = self.batching
            cause = f"drop_last=True and a global batch of {size}" if drop_last else "this sampler"
            raise DataError(f"The {split} split has no batch with {cause}.")
        if length != (self._length or length):
            raise DataError(
                f"The sampler gives {length} batches in epoch {epoch} but {self._length} in another. "
                "Every epoch must have the same number."
            )
        self._length = length


def position_after(plan: Plan, start: Position, steps: int, layout: Any) -> Position:
    """Return where some steps of the plan that begins at ``start`` lead."""
    if steps >= len(plan):
        return Position(start.epoch + 1)
    return Position(start.epoch, int(plan.edges(steps, steps)[0]), start.layout or layout)


def batch_number(epochs: Epochs, at: Position) -> int:
    """Return the number that the step at a position must have for the epoch to end at its usual length."""
    if epochs.length is None or (left := epochs.steps_left(at)) is None:
        return -(-at.offset // epochs.batching.size)
    return epochs.length - left
