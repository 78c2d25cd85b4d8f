"""Time the stages of making batches, in one process, by putting a stopwatch around the methods that do each."""

import contextlib
import copy
import time
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from lightning_data_kit.engine.assembler import Assembler
from lightning_data_kit.engine.datamodule import DataModule
from lightning_data_kit.engine.schedule import Position
from lightning_data_kit.generic.assembler import SampleAssembler
from lightning_data_kit.vision.assembler import ImageAssembler
from lightning_data_kit.vision.sources import ImageSource

STAGES = ("read", "decode", "augment", "hand-over")


class Stages(NamedTuple):
    """What the first steps of an epoch took."""

    seconds: dict[str, float]  # by stage
    steps: int
    samples: int
    assembler: Assembler


class _Stopwatch:
    """Gives each moment to the innermost stage that is running."""

    def __init__(self, restore: contextlib.ExitStack) -> None:
        self.seconds: Any = Counter()
        self._running, self._since, self._restore = [""], 0.0, restore

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._lap()
            self._running.append(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self._lap()
                self._running.pop()

        return call

    def watch(self, stage: str, owner: Any, name: str) -> None:
        if hasattr(owner, name):
            setattr(owner, name, self.timed(stage, getattr(owner, name)))
            self._restore.callback(delattr, owner, name)

    def _lap(self) -> None:
        now = time.perf_counter()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now


def timed_stages(module: DataModule, split: str, seconds: float) -> Stages:
    """Make batches for about so long, or for an epoch, without workers or the decode cache."""
    module = copy.copy(module)
    module.num_workers = 0
    with contextlib.closing(module.loader(split)) as loader, contextlib.ExitStack() as restore:
        assembler: Any = loader._assembler
        if isinstance(assembler, ImageAssembler):
            assembler.cache = None
        loader.batch_at(0, 0)  # what happens only once
        clock, source = _Stopwatch(restore), assembler.source
        clock.watch("read", assembler, "together")
        clock.watch("decode" if isinstance(source, ImageSource) else "read", assembler, "fetch")
        clock.watch("augment", assembler, "process")
        clock.watch("hand-over", assembler, "gather")
        clock.watch("hand-over", loader, "_unpacked")
        if isinstance(source, ImageSource):
            clock.watch("read", source, "member")
            clock.watch("read", getattr(source, "root", None), "read")
        if isinstance(assembler, SampleAssembler):  # which calls its steps itself, and collates in `load`
            steps = [SimpleNamespace(apply=clock.timed("augment", step.apply)) for step in assembler.recipe.steps]
            assembler.recipe = assembler.recipe._replace(steps=steps)  # type: ignore[arg-type]
            clock.watch("hand-over", assembler, "load")
        batches, sizes = restore.enter_context(contextlib.closing(loader._epoch(Position()))), list[int]()
        take, deadline = clock.timed("read", next), time.perf_counter() + seconds
        transform = clock.timed("augment", loader._transformed) if loader._transforms_batches else None
        while (not sizes or time.perf_counter() < deadline) and (found := take(batches, None)):
            sizes.append(found[1])
            if transform:
                transform(found[0], Position())
    return Stages({it: clock.seconds[it] for it in STAGES if clock.seconds[it]}, len(sizes), sum(sizes), assembler)
