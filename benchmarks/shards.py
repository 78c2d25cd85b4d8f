"""What the order of shards costs and gives: each rank's requests, the mix of classes, and the start of a large set.

python -m benchmarks.shards requests | buffers | mixing | start
"""

import argparse
import os
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import psutil

from lightning_data_kit import SegmentationDataModule
from lightning_data_kit.engine.schedule import Position
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.storage.shards.index import write_index
from lightning_data_kit.storage.shards.read_ahead import Stretch, read_ahead
from lightning_data_kit.storage.tars.file import Tar

PIXEL = cv2.imencode(".png", np.ones((8, 8), np.uint8))[1].tobytes()


def write(folder: Path, shards: int, count: int, image_bytes: int) -> Path:
    """Write shards whose images are padded with holes, which take no room on the disk."""
    folder.mkdir()
    for shard in range(shards):
        with (folder / f"{shard}.tar").open("wb") as file:
            for number in range(shard * count, (shard + 1) * count):
                for field, size in (("png", max(image_bytes, len(PIXEL))), ("mask.png", len(PIXEL))):
                    header = tarfile.TarInfo(f"{number:09d}.{field}")
                    header.size = size
                    file.write(header.tobuf() + PIXEL)
                    file.seek(size + -size % 512 - len(PIXEL), os.SEEK_CUR)
            file.write(bytes(1024))
    return folder


def requests(folder: Path) -> None:
    """Record the reads that the loader's process makes for one epoch of each rank, on 8 GB in samples of 200 KB."""
    train, val = write(folder / "train", 40, 1000, 200_000), write(folder / "val", 4, 1000, 200_000)
    sample_bytes, sizes = (train / "0.tar").stat().st_size / 1000, []
    print("val       split  ranks  most bytes / share  median MiB  mean MiB")
    for name, held_out in (("separate", val), ("0.2", 0.2)):
        module = SegmentationDataModule(train, val=held_out, global_batch_size=256, cache=False)
        module.setup()
        for split, ranks in [(split, ranks) for split in ("train", "val") for ranks in (1, 2, 3, 4, 8, 16)]:
            ratios, every = [], []
            for rank in range(ranks):
                loader = module.loader(split, rank=rank, world_size=ranks)
                with mock.patch.object(Tar, "read", lambda _, start, stop: sizes.append(stop - start)):
                    jobs = loader.assembler.jobs(loader.schedule.plan(Position()), rank, 0, 0)
                    share = sum(len(job.share.ids) for job in jobs) * sample_bytes
                ratios.append(sum(sizes) / share)
                every += sizes
                sizes.clear()
            lengths = f"{np.median(every) / 2**20:>12.2f}{np.mean(every) / 2**20:>10.2f}"
            print(f"{name:<10}{split:<7}{ranks:>5}{max(ratios):>20.3f}{lengths}")


def buffers(folder: Path) -> None:
    """Measure the memory of one rank that holds all it reads ahead, as it does for remote shards."""
    module = SegmentationDataModule(write(folder / "train", 20, 1000, 200_000), val=None, global_batch_size=1024)
    plan, shards = module.train_dataloader().schedule.plan(Position()), module._source("train").store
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
            plans = [module.train_dataloader().schedule.plan(Position(epoch)) for epoch in (0, 1)]
            first, second = (plan.share(0, len(plan), 0).ids for plan in plans)
            classes = np.mean([len(set(batch)) for batch in first[: 390 * 256].reshape(-1, 256) // 1000])
            _, together = np.unique(np.argsort(first) // 256 * 1000 + np.argsort(second) // 256, return_counts=True)
            kept = (together * (together - 1)).sum() / (len(first) * 255)
            print(f"{size:>7,} bytes, {shuffle=!s:<7}{classes:6.1f} classes; {kept:.2%} of batch-mates meet again")


def private_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def start(folder: Path, shards: int = 10_000) -> None:
    """Time the start of 10 million samples. The shards are links to one, so each name is the longer shard/key."""
    first = write(folder / "data", 1, 1000, 0) / "0.tar"
    write_index(*find_shards(first))
    for shard in range(1, shards):
        for suffix in ("", ".ldk"):
            os.link(f"{first}{suffix}", first.with_name(f"{shard}.tar{suffix}"))
    for when in ("first start, from the indexes beside the shards", "later start"):
        if not os.fork():
            before, began = private_memory(), time.perf_counter()
            module = SegmentationDataModule(first.parent, num_classes=2, cache=False, num_workers=0)
            module.setup()
            next(batches := iter(module.train_dataloader()))
            took, used = time.perf_counter() - began, private_memory() - before
            table = sum(path.stat().st_size for path in folder.glob("cache/shard-tables/*")) / shards / 1000
            print(
                f"{when}: {took:.1f} s; bytes a sample: {used / shards / 1000:.0f} private, {table:.0f} in the table",
                flush=True,
            )
            batches.close()
            os._exit(0)
        os.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (requests, buffers, mixing, start)}
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LDK_CACHE_DIR"] = f"{folder}/cache"
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
