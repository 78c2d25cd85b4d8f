"""Which members each training step draws from, and how far each member has come."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.epochs import Batching, Epochs, Position
from lightning_data_kit.engine.progress.state import position_of
from lightning_data_kit.engine.run import Run
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import listed, permutation

Positions = dict[str, Position]


class _Anchor(NamedTuple):
    """A step at which the members' positions are known. All others follow by counting."""

    epoch: int
    step: int
    positions: Positions


class CombinedEpochs:
    """The epochs of a `CombinedDataModule`, whose positions count steps. Each member goes through epochs of its own.

    Attributes:
        saved: The checkpoint that the members go on from.
        counts: Each member's batches in an epoch.
        layout: The sizes that a position counts in.
    """

    def __init__(self, run: Run, batching: Batching) -> None:
        self.batching, self._run, self.saved = batching, run, run.saved
        self.members = {name: member.epochs("train", batching.world_size) for name, member in run.members.items()}
        self._lengths = {name: _length(name, epochs) for name, epochs in self.members.items()}
        self._weights, steps = run.module.weights, run.module.steps_per_epoch
        self._follows_longest = not (self._weights or steps)
        self.length: int = steps or (sum if self._weights else max)(self._lengths.values())
        self.counts = _shares(self._weights, self.length) if self._weights else dict.fromkeys(self.members, self.length)
        self.layout = (self.length, *(epochs.batching.size for epochs in self.members.values()))
        earlier: Any = run.training_epochs
        self._earlier: CombinedEpochs | None = earlier if earlier and earlier.saved is run.saved else None
        self._anchor: _Anchor | None = None

    def steps(self, start: Position) -> list[list[str]]:
        """Return the members of each step from a position to the end of its epoch."""
        names, first = list(self.members), self._step_of(start)
        if not self._weights:
            return [names] * (self.length - first)
        return [[names[number]] for number in self._turns(start.epoch)[first:].tolist()]

    def positions(self, at: Position) -> Positions:
        """Return where each member is."""
        epoch, step, positions = self.anchored(at)
        overfits = self._run.overfits
        now, then = self._taken(0 if overfits else at.epoch, self._step_of(at)), self._taken(epoch, step)
        if overfits or any(now[name] < then[name] for name in now):  # before a resume or a change, at today's sizes
            positions, then = dict.fromkeys(now, Position()), dict.fromkeys(now, 0)
        return {name: self._advanced(name, positions[name], now[name] - then[name]) for name in now}

    def steps_left(self, start: Position) -> int:
        return self.length - self._step_of(start)

    def after(self, start: Position, steps: int) -> Position:
        if not steps:
            return start
        step = self._step_of(start) + steps
        return Position(start.epoch, step, self.layout) if step < self.length else Position(start.epoch + 1)

    def probe(self, at: Position) -> str:
        return f"{derive(repr(self._run.identity()['order_settings'])):016x}"

    def _step_of(self, at: Position) -> int:
        """Return the number that a position's step has at today's batch sizes."""
        if not at.offset or at.layout == self.layout:
            return at.offset
        left = math.ceil((1 - at.offset / at.layout[0]) * self.length)
        if self._follows_longest and self.saved:
            longest = max(self._lengths, key=self._lengths.__getitem__)
            left = self.members[longest].steps_left(self._restored[longest]) or left
        return self.length - min(left, self.length)

    @functools.cached_property
    def _restored(self) -> Positions:
        return {name: self._run.members[name].resume_point(epochs) for name, epochs in self.members.items()}

    def anchored(self, at: Position) -> _Anchor:
        """Return the anchor: where the batch sizes changed, where a checkpoint was saved, or the start."""
        if self._anchor is None:
            if (earlier := self._earlier) and (earlier.layout, earlier.counts) == (self.layout, self.counts):
                self._anchor = earlier.anchored(at)
            elif earlier:
                self._anchor = _Anchor(at.epoch, self._step_of(at), earlier.positions(at))
            elif self.saved and self.saved["position"]:
                saved = position_of(self.saved["position"])
                self._anchor = _Anchor(saved.epoch, self._step_of(saved), self._restored)
            else:
                self._anchor = _Anchor(0, 0, dict.fromkeys(self.members, Position()))
            self._earlier = None
        return self._anchor

    def _turns(self, epoch: int) -> NDArray[np.int64]:
        """Return the number of each step's member."""
        in_turn = np.repeat(np.arange(len(self.members)), [self.counts[name] for name in self.members])
        return in_turn[listed(permutation(self.length, self.batching.epoch_key(epoch)))]

    def _taken(self, epoch: int, step: int) -> dict[str, int]:
        """Count each member's batches before a step, as if all epochs had been like today's."""
        count = len(self.members)
        own = np.bincount(self._turns(epoch)[:step], minlength=count).tolist() if self._weights else [step] * count
        return {name: epoch * self.counts[name] + taken for name, taken in zip(self.members, own, strict=True)}

    def _advanced(self, name: str, start: Position, steps: int) -> Position:
        epochs = self.members[name]
        if not steps or steps < (left := epochs.steps_left(start) or 0):
            return epochs.after(start, steps)
        rounds, steps = divmod(steps - left, self._lengths[name])
        return epochs.after(Position(start.epoch + 1 + rounds), steps)


def _length(name: str, epochs: Epochs) -> int:
    if epochs.length is None:
        raise DataError(f"The length of the stream {name!r} is unknown. Give its StreamDataModule steps_per_epoch.")
    return epochs.length


def _shares(weights: Mapping[str, float], steps: int) -> dict[str, int]:
    """Return the number of steps that each member gets in an epoch."""
    total = sum(weights.values())
    ends = np.round(np.cumsum(list(weights.values())) / total * steps).astype(int)
    counts = dict(zip(weights, np.diff(ends, prepend=0).tolist(), strict=True))
    if starved := [name for name, count in counts.items() if weights[name] and not count]:
        raise DataError(f"{starved[0]!r} gets none of an epoch's {steps} steps. Raise its weight, or steps_per_epoch.")
    return counts
