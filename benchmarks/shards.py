"""What the order of shards costs and gives: each rank's requests, the mix of classes, and the start of a large set.

python -m benchmarks.shards [--only requests buffers mixing start]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import psutil

from lightning_data_kit import SegmentationDataModule, write_shards
from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.storage.shards.read_ahead import Stretch, read_ahead
from lightning_data_kit.storage.tars.file import Tar

PIXEL = cv2.imencode(".png", np.ones((8, 8), np.uint8))[1].tobytes()


def write(folder: Path, shards: int, count: int, image_bytes: int) -> Path:
    """Write indexed shards that take little room: all are links to one, so each sample is named shard/key."""
    samples = ({"png": PIXEL.ljust(image_bytes, b"\0"), "mask.png": PIXEL} for _ in range(count))
    (first,) = write_shards(samples, folder, samples_per_shard=count)
    for shard in range(1, shards):
        for suffix in ("", ".ldk"):
            os.link(f"{first}{suffix}", folder / f"shard-{shard:06d}.tar{suffix}")
    return folder


def requests(folder: Path) -> None:
    """Record the reads that the loader's process makes for one epoch of each rank, on 8 GB in samples of 200 KB."""
    train, val = write(folder / "train", 40, 1000, 200_000), write(folder / "val", 4, 1000, 200_000)
    sample_bytes, sizes = (train / "shard-000000.tar").stat().st_size / 1000, []
    print("val       split  ranks  most bytes / share  median MiB  mean MiB")
    for name, held_out in (("separate", val), ("0.2", 0.2)):
        module = SegmentationDataModule(train, val=held_out, global_batch_size=256, cache=False)
        module.setup()
        for split, ranks in [(split, ranks) for split in ("train", "val") for ranks in (1, 2, 3, 4, 8, 16)]:
            ratios, every = [], []
            for rank in range(ranks):
                loader = module.loader(split, rank=rank, world_size=ranks)
                with mock.patch.object(Tar, "read", lambda _, start, stop: sizes.append(stop - start)):
                    jobs = loader.assembler.jobs(loader.epochs.plan(Position()), rank, 0, 0)
                    share = sum(len(job.share.ids) for job in jobs) * sample_bytes
                ratios.append(sum(sizes) / share)
                every += sizes
                sizes.clear()
            lengths = f"{np.median(every) / 2**20:>12.2f}{np.mean(every) / 2**20:>10.2f}"
            print(f"{name:<10}{split:<7}{ranks:>5}{max(ratios):>20.3f}{lengths}")


def buffers(folder: Path) -> None:
    """Measure the memory of one rank that holds all it reads ahead, as it does for remote shards."""
    module = SegmentationDataModule(write(folder / "train", 20, 1000, 200_000), val=None, global_batch_size=1024)
    plan, shards = module.train_dataloader().epochs.plan(Position()), run_of(module).source("train").store
    ids, process = plan.share(0, len(plan), 0).ids, psutil.Process()
    stretch = Stretch(ids, np.arange(0, len(ids) + 1, 32), np.ones((len(ids), 2), bool))
    before = process.memory_info().rss
    most = max(process.memory_info().rss for _ in read_ahead(shards, [stretch], local_bytes=True))
    print(f"most memory in buffers: {(most - before) / 2**20:.0f} MiB")


def mixing(folder: Path) -> None:
    """Count the classes in global batches of 256, on 100 shards of 1,000 samples with one class to a shard."""
    for size in (1000, 100_000):
        shards = write(folder / str(size), 100, 1000, size)
        for shuffle in (True, "global"):
            module = SegmentationDataModule(shards, val=None, global_batch_size=256, shuffle=shuffle)
            plans = [module.train_dataloader().epochs.plan(Position(epoch)) for epoch in (0, 1)]
            first, second = (plan.share(0, len(plan), 0).ids for plan in plans)
            classes = np.mean([len(set(batch)) for batch in first[: 390 * 256].reshape(-1, 256) // 1000])
            _, together = np.unique(np.argsort(first) // 256 * 1000 + np.argsort(second) // 256, return_counts=True)
            kept = (together * (together - 1)).sum() / (len(first) * 255)
            print(f"{size:>7,} bytes, {shuffle=!s:<7}{classes:6.1f} classes; {kept:.2%} of batch-mates meet again")


def private_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def start(folder: Path) -> None:
    """Time the start of 1 and of 10 million samples, each in a new process."""
    for count in (1000, 10_000):
        shards = write(folder / str(count), count, 1000, 0)
        for when in ("first start, from the indexes beside the shards", "later start"):
            process = multiprocessing.get_context("fork").Process(target=first_batch, args=(shards, when))
            process.start()
            process.join()


def first_batch(shards: Path, when: str) -> None:
    os.environ["LDK_CACHE_DIR"] = cache = f"{shards}-cache"
    before, began = private_memory(), time.perf_counter()
    module = SegmentationDataModule(shards, num_classes=2, cache=False, num_workers=0)
    module.setup()
    next(batches := iter(module.train_dataloader()))
    took, used = time.perf_counter() - began, private_memory() - before
    batches.close()
    count = len(module.indices("train")) + len(module.indices("val"))
    table = sum(path.stat().st_size for path in Path(cache).glob("shard-tables/*"))
    print(f"{count:,} samples, {when}: {took:.1f} s; bytes each: {used / count:.0f} private, {table / count:.0f} table")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (requests, buffers, mixing, start)}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LDK_CACHE_DIR"] = f"{folder}/cache"
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
