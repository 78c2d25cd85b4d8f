"""The training loader of a `CombinedDataModule`."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Sequence
from typing import Any, cast

from lightning_data_kit.combined.epochs import CombinedEpochs
from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.loading.producer import Producer


class MembersProducer(Producer):
    """Makes dicts of the members' batches. Each member has a producer and workers of its own."""

    @property
    def has_parts(self) -> bool:
        return any(member.has_parts for member in self._members.values())

    def worker_count(self) -> int:
        return sum(member.worker_count() for member in self._members.values())

    def batches_from(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        epochs = cast(CombinedEpochs, self.epochs)
        with contextlib.ExitStack() as stack:
            members = {
                name: stack.enter_context(contextlib.closing(_endless(self._members[name], position)))
                for name, position in epochs.positions(start).items()
            }

            def step(names: Sequence[str]) -> tuple[Any, int]:
                batches, sizes = zip(*(next(members[name]) for name in names), strict=True)
                return dict(zip(names, batches, strict=True)), sizes[0]

            for names in epochs.steps(start):
                yield step(names)

    def batch_at(self, epoch: int, step: int) -> Any:
        if not 0 <= step < (length := cast(CombinedEpochs, self.epochs).length):
            raise IndexError(f"step={step} is outside the epoch, whose steps go from 0 to {length - 1}.")
        with (
            contextlib.closing(self),
            contextlib.closing(self.batches_from(self.epochs.after(Position(epoch), step))) as batches,
        ):
            return next(batches)[0]

    def close(self) -> None:
        for member in vars(self).pop("_members", {}).values():
            member.close()

    @functools.cached_property
    def _members(self) -> dict[str, Producer]:
        return {name: Producer(run, "train", self.placement) for name, run in self.run.members.items()}


class MembersLoader(Loader):
    """Yields a dict of the members' batches for each step."""

    producer_class = MembersProducer


def _endless(member: Producer, start: Position) -> Generator[tuple[Any, int], None, None]:
    """Yield a member's batches from a position on, epoch after epoch."""
    for position in itertools.chain([start], map(Position, itertools.count(start.epoch + 1))):
        yield from member.batches_from(position)
