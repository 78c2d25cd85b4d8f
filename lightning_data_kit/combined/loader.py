"""The training loader of a `CombinedDataModule`."""

import contextlib
import functools
import itertools
from collections.abc import Generator
from typing import Any, cast

from lightning_data_kit.combined.epochs import CombinedEpochs
from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.engine.loading.loader import Loader


class MembersLoader(Loader):
    """Yields dicts of the members' batches. Each member has a loader and workers of its own."""

    def batches_from(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        epochs = cast(CombinedEpochs, self.epochs)
        with contextlib.ExitStack() as stack:
            members = {
                name: stack.enter_context(contextlib.closing(_endless(self._loaders[name], position)))
                for name, position in epochs.positions(start).items()
            }
            for names in epochs.steps(start):
                batches, sizes = zip(*(next(members[name]) for name in names), strict=True)
                yield dict(zip(names, batches, strict=True)), sizes[0]

    def batch_at(self, epoch: int, step: int) -> Any:
        if not 0 <= step < len(self):
            raise IndexError(f"step={step} is outside the epoch, whose steps go from 0 to {len(self) - 1}.")
        with (
            contextlib.closing(self),
            contextlib.closing(self.batches_from(self.epochs.after(Position(epoch), step))) as batches,
        ):
            return next(batches)[0]

    def close(self) -> None:
        for loader in vars(self).pop("_loaders", {}).values():
            loader.close()

    @functools.cached_property
    def _loaders(self) -> dict[str, Loader]:
        return {name: Loader(self.run, "train", vars(self.placement), name) for name in self.run.members}


def _endless(loader: Loader, start: Position) -> Generator[tuple[Any, int], None, None]:
    """Yield a member's batches from a position on, epoch after epoch."""
    for position in itertools.chain([start], map(Position, itertools.count(start.epoch + 1))):
        yield from loader.batches_from(position)
