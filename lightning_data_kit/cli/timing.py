"""Time a loader: as a whole, and by stage, with a stopwatch around the methods that do each."""

import contextlib
import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.generic.assembler import SampleAssembler
from lightning_data_kit.images.assembler import ImageAssembler
from lightning_data_kit.vision.shard_source import ShardSource
from lightning_data_kit.vision.sources import ImageSource

STAGES = ("read", "decode", "augment", "hand-over")


class StageTimes(NamedTuple):
    """What some steps took in one process."""

    seconds: dict[str, float]  # by stage
    steps: int
    samples: int
    first_batch: float  # seconds
    assembler: Assembler


class Timing(NamedTuple):
    """How fast a loader was."""

    rate: float  # samples a second
    cached_bytes: int = 0  # for each sample


def timed_stages(module: DataModule, split: str, seconds: float) -> StageTimes:
    """Make batches for about so long, without workers or the decode cache."""
    with _loader(module, split, 0) as loader, _Stopwatch() as clock:
        clock.attach(loader)
        with contextlib.closing(_sizes(loader)) as sizes:
            started = time.perf_counter()
            next(sizes)
            wait = time.perf_counter() - started
            clock.seconds.clear()
            taken = _for_a_while(clock.timed("read", sizes.__next__), seconds, wait)
        spent = {stage: clock.seconds[stage] for stage in STAGES if clock.seconds[stage]}
        return StageTimes(spent, len(taken), sum(taken), wait, loader.assembler)


def timed_loader(
    module: DataModule, split: str, workers: int, seconds: float, stages: StageTimes, cached: bool
) -> Timing:
    """Time a loader without the decode cache, or over the steps of ``stages`` again and again once they are cached."""
    with _loader(module, split, workers, cached) as loader:
        steps = min(stages.steps, len(loader)) if cached else None
        with contextlib.closing(_sizes(loader, steps)) as sizes:
            warm = sum(itertools.islice(sizes, steps or 2 * workers + 1))  # what the workers made as they started
            cache = getattr(loader.assembler, "cache", None)
            kept, started = cache.records.size // warm if cache else 0, time.perf_counter()
            samples = sum(_for_a_while(sizes.__next__, seconds, stages.first_batch))
            return Timing(samples / (time.perf_counter() - started), kept)


@contextlib.contextmanager
def _loader(module: DataModule, split: str, workers: int, cached: bool = False) -> Iterator[Loader]:
    module = copy.copy(module)
    module.num_workers, module.cache = workers, "auto" if cached else module.cache
    with contextlib.closing(module.loader(split)) as loader:
        if isinstance(assembler := loader.assembler, ImageAssembler) and not cached:
            assembler.cache = None  # and not the argument, which also keeps remote shards on disk
        yield loader


def _sizes(loader: Loader, steps: int | None = None) -> Generator[int, None, None]:
    """Make the first epoch's batches, or its first so many, for ever, and yield the size of each."""
    while True:
        with contextlib.closing(loader.producer.batches_from(Position())) as batches:
            yield from (size for _, size in itertools.islice(batches, steps))


def _for_a_while(take: Callable[[], int], seconds: float, first_batch: float) -> list[int]:
    """Take batches for so long, or longer if the first was slow: a buffer that it filled would flatter the next."""
    deadline = time.perf_counter() + min(max(seconds, 4 * first_batch), 10 * seconds)
    sizes = [take()]
    while time.perf_counter() < deadline:
        sizes.append(take())
    return sizes


class _Stopwatch(contextlib.ExitStack):
    """Gives each moment to the innermost stage that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)
        self._running, self._since = [""], 0.0

    def attach(self, loader: Loader) -> None:
        """Time the stages of a loader, until the stopwatch is closed."""
        assembler = loader.assembler
        source: Any = assembler.source
        self._watch("decode" if isinstance(source, ImageSource) else "read", assembler, "fetch")
        if isinstance(source, ShardSource):
            self._watch("read", source, "member")
        elif isinstance(source, BoxSource):
            self._watch("read", source, "image_bytes")
        self._watch("augment", assembler, "process")
        self._watch("augment", loader.producer, "transformed")
        self._watch("hand-over", assembler, "gather")
        self._watch("hand-over", loader.producer, "unpacked")
        if isinstance(assembler, SampleAssembler):  # which may read a whole step, and collates in `load`
            self._watch("read", assembler, "read_at_once")
            self._watch("hand-over", assembler, "load")

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function whose time counts for a stage."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._lap()
            self._running.append(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self._lap()
                self._running.pop()

        return call

    def _watch(self, stage: str, owner: Any, name: str) -> None:
        setattr(owner, name, self.timed(stage, getattr(owner, name)))
        self.callback(delattr, owner, name)

    def _lap(self) -> None:
        now = time.perf_counter()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now
