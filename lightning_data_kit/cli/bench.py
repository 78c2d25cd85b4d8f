"""Time a DataModule by stage and with different numbers of workers, and recommend settings."""

import argparse
import contextlib
import copy
from collections.abc import Iterator

from lightning_data_kit.cli import config
from lightning_data_kit.cli.timing import StageTimes, Timing, timed_loader, timed_stages
from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.loading.placement import auto_workers
from lightning_data_kit.engine.loading.transforms import flattened
from lightning_data_kit.engine.named_sets import run_named, sets_of
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.engine.wording import aligned
from lightning_data_kit.generic import StreamDataModule
from lightning_data_kit.images.assembler import ImageAssembler
from lightning_data_kit.inspection.inspector import prepared
from lightning_data_kit.storage.budget import allowance
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.limits import free_memory
from lightning_data_kit.vision import fuse
from lightning_data_kit.vision.transforms.fusion.fused import FusedTransforms

Runs = dict[int, Timing]  # by the number of workers

_WORTH_IT = 1.2
_WORTH_FEWER_WORKERS = 2  # since workers also run while the model does, which is not measured
_MOSTLY = 0.5
_LARGE = 2e6  # pixels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    config.add_arguments(parser)
    parser.add_argument("--split", choices=SPLITS, default="train", help="(%(default)s)")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement (%(default)s)")


def run(args: argparse.Namespace) -> None:
    """Measure, and print each table as it is ready."""
    for title, module in _with_one_loader(prepared(config.datamodule(args)), args.split).items():
        _measure(module, title, args.split, args.seconds)


def _with_one_loader(module: DataModule, split: str) -> dict[str, DataModule]:
    """Return a DataModule for each member or named set that has a split, by its title."""
    run, title = run_of(module), type(module).__name__
    if sets := sets_of(run, split):
        own = {title: run.view(val_sets=None, test_sets=None).module} if split in run.splits else {}
        return own | {f"{title}, set {name}": run_named(run, split, name).module for name in sets}
    run.splits.require(split)
    members = {f"{title}, member {name}": it.module for name, it in run.members.items() if split in it.splits}
    return members or {title: module}


def _measure(module: DataModule, title: str, split: str, seconds: float) -> None:
    with contextlib.closing(module.loader(split)) as loader:
        own, most = loader.worker_count(), auto_workers(1)
    run_of(module).assembler(split).close()  # read and fit once, for all the copies

    stages = timed_stages(module, split, seconds)
    total = sum(stages.seconds.values())
    rows = [
        [name, f"{stages.samples / spent:,.0f}", f"{spent / total:.0%}"]
        for name, spent in {**stages.seconds, "all": total}.items()
    ]
    print(f"{title}, {split}, in one process: the first batch took {stages.first_batch:.3f} s\n")
    print(*aligned([["stage", "samples/s", "share"], *rows]), "", sep="\n", flush=True)

    counts = sorted({0, own, most // 2, most})

    def timed(cached: bool) -> Runs:
        return {count: timed_loader(module, split, count, seconds, stages, cached) for count in counts}

    runs, cached = timed(False), timed(True) if isinstance(stages.assembler, ImageAssembler) else None
    cached = cached if cached and cached[own].cached_bytes else None
    columns = {"samples/s": runs, "once cached": cached} if cached else {"samples/s": runs}
    rows = [
        [f"{n} (yours)" if n == own else str(n), *(f"{it[n].rate:,.0f}" for it in columns.values())] for n in counts
    ]
    print(*aligned([["num_workers", *columns], *rows]), "", sep="\n")

    advice = [*_on_settings(module, split, own, runs, cached), *_on_stages(module, stages)]
    if fused := _with_fuse(module, split):
        gains = {
            label: timed_loader(fused, split, own, seconds, stages, found is cached).rate / found[own].rate
            for label, found in (("", runs), (" once cached", cached))
            if found
        }
        argument = _transforms_argument(split)
        measured = ", and ".join(f"{gain:.1f} times as fast{label}" for label, gain in gains.items())
        print(getattr(fused, argument), f"With fuse({argument}) it was {measured}.", "", sep="\n")
        if max(gains.values()) > _WORTH_IT:
            advice.insert(0, f"Set {argument}=fuse(...) around the transforms that you have.")
    print(*advice or ["Keep the settings: no other that was tried is clearly faster."], sep="\n")


def _transforms_argument(split: str) -> str:
    return "train_transforms" if split == "train" else "eval_transforms"


def _with_fuse(module: DataModule, split: str) -> DataModule | None:
    """Return a copy whose transforms for a split are fused, if that would change any."""
    argument = _transforms_argument(split)
    own = getattr(module, argument)
    before, after = ([it for it in flattened(them) if isinstance(it, FusedTransforms)] for them in (own, fuse(own)))
    if before or not after:
        return None
    module = copy.copy(module)
    setattr(module, argument, fuse(own))
    return module


def _on_settings(module: DataModule, split: str, own: int, runs: Runs, cached: Runs | None) -> Iterator[str]:
    lasting = cached if cached and module.cache else runs
    best = max(lasting, key=lambda count: lasting[count].rate)
    if (gain := lasting[best].rate / lasting[own].rate) > (_WORTH_IT if best > own else _WORTH_FEWER_WORKERS):
        yield f"Set num_workers={best}: it was {gain:.1f} times as fast, for one rank with no model beside it."
    if cached and (gain := cached[own].rate / runs[own].rate) > _WORTH_IT:
        needed = cached[own].cached_bytes * len(module.indices(split))
        if needed > allowance(free_memory()) and Cache(module.cache or True).in_memory:
            yield f"Set cache to a folder on a fast disk: the {needed / 2**30:,.1f} GiB of images exceed its memory."
        elif not module.cache:
            yield f"Set cache='auto': later epochs were {gain:.1f} times as fast."


def _on_stages(module: DataModule, stages: StageTimes) -> Iterator[str]:
    total, images = sum(stages.seconds.values()), stages.assembler
    slowest = next((stage for stage, spent in stages.seconds.items() if spent > _MOSTLY * total), None)
    if isinstance(module, StreamDataModule) and slowest == "read":
        yield "Reading takes most of the time, and workers do not read a stream. Move its decoding to the transforms."
    if not isinstance(images, ImageAssembler):
        return
    if slowest == "augment" and not images.pipeline.is_built_in:
        yield "Transforms take most of the time. Use Augment for those that it has, or shrink first with max_side."
    if slowest == "read" and "decode" in stages.seconds:
        yield "Reading takes most of the time. Copy the data to a local disk, or pack small files with `ldk shard`."
    keeps_size = getattr(module, "image_size", None) is None and getattr(module, "max_side", None) is None
    sizes = getattr(images.source, "sizes", None)
    if keeps_size and sizes is not None and sizes.prod(axis=1).mean() > _LARGE:
        yield "Images are decoded at their full size of over two megapixels. Set image_size or max_side."
