"""Makes Accelerate's ``skip_first_batches`` begin a pass at a later step, with nothing read before it."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning_data_kit.engine.epochs import Epochs, Position, batch_number
from lightning_data_kit.engine.frameworks.callers import arguments_of
from lightning_data_kit.engine.progress.state import State, position_of
from lightning_data_kit.errors import DataError, ResumeError


class LazySteps:
    """Both the batch sampler and the dataset of the DataLoader that ``skip_first_batches`` builds.

    The sampler yields a call for each step, and the dataset makes it. So the first call that is made tells how many
    steps were skipped.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __getitems__(self, take: Callable[[], Any]) -> Any:
        return take()

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        if arguments_of("DataLoaderShard.__iter__") or arguments_of("DataLoaderDispatcher.__iter__"):
            raise DataError("These batches are sharded already. Call skip_first_batches after accelerator.prepare.")
        length = operator.length_hint(self._loader)
        with contextlib.ExitStack() as stack:
            begun: list[Generator[Any, None, None]] = []

            def batches(skipped: int) -> Iterator[Any]:
                if not begun:
                    begun.append(stack.enter_context(contextlib.closing(self._loader.batches_after(skipped))))
                return begun[0]

            def take(step: int) -> Any:
                return next(batches(step))  # StopIteration ends the DataLoader's pass over a stream

            for step in range(length) if length else itertools.count():
                yield functools.partial(take, step)
            next(batches(length), None)  # ends the epoch, also if all of it was skipped


def start_after(epochs: Epochs, start: Position, steps: int, saved: State | None, is_epoch_known: bool) -> Position:
    """Return where a pass begins that is to leave out its epoch's first steps. A restored one lacks them already."""
    is_restored = saved is not None and saved["position"] is not None and position_of(saved["position"]) == start
    if not start.offset and not is_restored:
        if steps and epochs.length is None:  # its last batches are evened out, so their number does not tell a place
            raise DataError(
                "skip_first_batches cannot find a place in a stream of unknown length. Prepare the loader before "
                "load_state, which then restores its place, or pass steps_per_epoch to the DataModule."
            )
        if steps and not is_epoch_known:
            raise ResumeError(
                "skip_first_batches cannot tell which epoch's order to skip in, as the loader's state has not been "
                "restored. Call loader.set_epoch(epoch) first, or prepare the loader before save_state and load_state."
            )
        return epochs.after(start, steps)
    done = batch_number(epochs, start)
    if steps == done or (not start.offset and steps == epochs.length):  # the latter is the epoch before
        return start
    raise ResumeError(
        f"skip_first_batches was asked to skip {steps} batches, but the loader stands {start.offset:,} samples into "
        f"epoch {start.epoch}, which is {done} batches at today's batch size and number of ranks. It goes on from "
        "there by itself, so iterate over it without skip_first_batches."
    )
