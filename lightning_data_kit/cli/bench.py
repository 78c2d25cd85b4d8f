"""Time a DataModule by stage and with different numbers of workers, and recommend settings."""

import argparse
import contextlib
import copy
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from lightning_data_kit.cli import config
from lightning_data_kit.cli.stages import Stages, timed_stages
from lightning_data_kit.engine.datamodule import DataModule
from lightning_data_kit.engine.inspection.inspector import prepared
from lightning_data_kit.engine.inspection import aligned
from lightning_data_kit.engine.parts import SPLITS
from lightning_data_kit.engine.placement import auto_workers
from lightning_data_kit.engine.schedule import Position
from lightning_data_kit.storage.limits import free_memory
from lightning_data_kit.storage.records import MEMORY_SHARE
from lightning_data_kit.vision.assembler import ImageAssembler

_WORTH_IT = 1.2
_MOSTLY = 0.5


class Run(NamedTuple):
    """How fast a loader was."""

    rate: float  # samples a second
    cached_bytes: int  # for each sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    config.add_arguments(parser)
    parser.add_argument("--split", choices=SPLITS, default="train", help="(%(default)s)")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement (%(default)s)")


def run(args: argparse.Namespace) -> None:
    """Measure, and print each table as it is ready."""
    module, split = prepared(config.datamodule(args)), args.split
    module._recipe(split)  # read and fit once, for all the copies
    stages = timed_stages(module, split, args.seconds)
    total = sum(stages.seconds.values())
    rows = [
        [name, f"{stages.samples / spent:,.0f}", f"{spent / total:.0%}"]
        for name, spent in {**stages.seconds, "all": total}.items()
    ]
    print(f"{type(module).__name__}, {split}: {stages.samples:,} samples in one process\n")
    print(*aligned([["stage", "samples/s", "share"], *rows]), "", sep="\n", flush=True)

    with contextlib.closing(module.loader(split)) as loader:
        own, most = loader._worker_count(), auto_workers(1)
    counts = sorted({0, own, most // 2, most})
    runs = {count: _timed(module, split, count, None, args.seconds) for count in counts}
    columns = {"samples/s": runs}
    if isinstance(stages.assembler, ImageAssembler):
        cached = {count: _timed(module, split, count, stages, args.seconds) for count in counts}
        columns |= {"once cached": cached} if cached[own].cached_bytes else {}
    rows = [[f"{n}{' (yours)' * (n == own)}", *(f"{it[n].rate:,.0f}" for it in columns.values())] for n in counts]
    print(*aligned([["num_workers", *columns], *rows]), "", sep="\n")
    advice = list(recommendations(module, split, stages, own, runs, columns.get("once cached")))
    print(*advice or ["Keep the settings: no other that was tried is clearly faster."], sep="\n")


def recommendations(
    module: DataModule, split: str, stages: Stages, own: int, runs: dict[int, Run], cached: dict[int, Run] | None
) -> Iterator[str]:
    """Yield the changes that the measurements speak for."""
    lasting = cached if cached and module.cache else runs
    best = max(lasting, key=lambda count: lasting[count].rate)
    if (gain := lasting[best].rate / lasting[own].rate) > _WORTH_IT:
        yield f"Set num_workers={best}: it was {gain:.1f} times as fast, for one rank with no model beside it."
    if cached and (gain := cached[own].rate / runs[own].rate) > _WORTH_IT:
        needed = cached[own].cached_bytes * len(module.indices(split))
        if needed > MEMORY_SHARE * free_memory() and module.cache in ("auto", True, False):
            yield f"Set cache to a folder on a fast disk: the {needed / 2**30:,.1f} GiB of images exceed its memory."
        elif not module.cache:
            yield f"Set cache='auto': later epochs were {gain:.1f} times as fast."
    share = {name: spent / sum(stages.seconds.values()) for name, spent in stages.seconds.items()}
    if isinstance(images := stages.assembler, ImageAssembler):
        if not images.fitting.is_built_in and share["augment"] > _MOSTLY:
            yield "Transforms take most of the time. Use Augment for those that it has, or shrink first with max_side."
        if "decode" in share and share["read"] > _MOSTLY:
            yield "Reading takes most of the time. Copy the data to a local disk, or pack small files with `ldk shard`."
        if images.packer.canvas is None and getattr(module, "max_side", None) is None and _are_large(images):
            yield "Images are decoded at their full size of over two megapixels. Set image_size or max_side."


def _are_large(assembler: ImageAssembler) -> bool:
    sizes = getattr(assembler.source, "sizes", None)
    return sizes is not None and bool(sizes.prod(axis=1).mean() > 2e6)


def _timed(module: DataModule, split: str, workers: int, cached: Stages | None, seconds: float) -> Run:
    """Time a loader without the decode cache, or over the same first steps again and again once they are cached."""
    module = copy.copy(module)
    module.num_workers, module.cache = workers, "auto" if cached else module.cache
    with contextlib.closing(module.loader(split)) as loader:
        if not cached and isinstance(loader._assembler, ImageAssembler):
            loader._assembler.cache = None

        def one_pass() -> Iterator[int]:
            with contextlib.closing(loader._epoch(Position())) as batches:
                for batch, size in itertools.islice(batches, cached.steps if cached else None):
                    if loader._transforms_batches:
                        loader._transformed(batch, Position())
                    yield size

        sizes = itertools.chain.from_iterable(one_pass() for _ in itertools.count())
        # Past the workers' start, and the batches that they made meanwhile.
        warm = sum(itertools.islice(sizes, cached.steps if cached else 2 * workers + 1))
        cache = getattr(loader._assembler, "cache", None)
        kept = cache.records.size // warm if cache else 0
        start, samples = time.perf_counter(), next(sizes)
        while time.perf_counter() - start < seconds:
            samples += next(sizes)
        return Run(samples / (time.perf_counter() - start), kept)
