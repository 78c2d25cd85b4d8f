"""Who counts the epochs: a Trainer, or the passes of a loop of the user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from lightning_data_kit.engine.epochs import Epochs, Position
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.progress.state import State


class Driver(Protocol):
    """What a run knows of the Trainer that drives it.

    Attributes:
        epochs: Those of the training loader, once there is one.
    """

    trainer: Any
    epochs: Epochs | None

    @property
    def is_running(self) -> bool:
        """Whether the Trainer is inside fit, validate, test or predict with this DataModule."""

    @property
    def stage(self) -> str:
        """Which of those it is."""

    @property
    def overfits(self) -> bool:
        """Whether every epoch is to repeat the first one's batches."""

    @property
    def max_epochs(self) -> int | None:
        """The Trainer's, if it has a limit."""

    @property
    def needs_epoch_ends(self) -> bool:
        """Whether the Trainer is to stop after some epochs, and neither stops nor validates before one has ended."""

    def placement(self) -> Placement:
        """Return the Trainer's rank, device and precision."""

    def position(self) -> State | None:
        """Return the position after the last batch whose gradients the optimizer has applied."""


@dataclass
class Pass:
    """One iteration over a training loader."""

    epochs: Epochs
    start: Position
    taken: int = 0


class OwnClock:
    """The clock of a loop that no Trainer runs: each pass is the next epoch.

    A pass that is left after its first batch is a peek and does not count, so that looking at a batch on one rank
    does not put the ranks in different epochs.

    Args:
        resume: Returns where a restored run goes on.

    Attributes:
        was_set: Whether `set_epoch` has been called.
    """

    def __init__(self, resume: Callable[[Epochs], Position] | None = None) -> None:
        self._resume = resume
        self.latest: Pass | None = None
        self.was_set = False

    def upcoming(self, epochs: Epochs) -> Position:
        """Return where the next pass will start."""
        if self.latest is None:
            return self._resume(epochs) if self._resume else Position()
        if self.latest.taken > 1:
            return Position(self.latest.start.epoch + 1)
        reached = self.latest.epochs.after(self.latest.start, self.latest.taken)
        return self.latest.start if reached.offset else reached

    def begin(self, epochs: Epochs) -> Pass:
        """Start a pass over the training data."""
        self.latest = Pass(epochs, self.upcoming(epochs))
        return self.latest

    def set_epoch(self, epochs: Epochs, epoch: int) -> None:
        """Make the next pass this epoch. A run restored in the middle of it still goes on from there."""
        start, self.was_set = self.upcoming(epochs), True
        self.latest = Pass(epochs, start if start.epoch == epoch else Position(epoch))
