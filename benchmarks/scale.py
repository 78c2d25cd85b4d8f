"""Set-up, splits and plans on large inputs, and the loader's own costs.

python -m benchmarks.scale
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks import detection, detection_peers
from lightning_data_kit import Augment, DataModule, DetectionDataModule, toy


class Numbers:
    def __init__(self, length: int, **attributes) -> None:
        self.length = length
        vars(self).update(attributes)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index


@contextlib.contextmanager
def timed(what: str):
    start = time.perf_counter()
    yield
    print(f"  {what:<76}{time.perf_counter() - start:8.3f} s", flush=True)


def a_billion_samples() -> None:
    print("A billion samples, rank 517 of 1,024, batches of 32")
    tracemalloc.start()
    module = DataModule(Numbers(10**9), batch_size=32, num_workers=0)
    with timed("to the first batch"):
        loader = module.loader("train", rank=517, world_size=1024)
        next(iter(loader))
    with timed("to the last batch of a later epoch"):
        module.batch_at(7, len(loader) - 1, rank=517, world_size=1024)
    print(f"  peak memory {tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB")
    tracemalloc.stop()


def five_million_samples() -> None:
    print("Splitting five million named samples")
    ids = np.arange(5_000_000)
    source = Numbers(len(ids), names=[f"camera{i % 97}/{i}.jpg" for i in ids.tolist()], labels=ids % 80)
    source.columns = {"video": ids // 50}
    for arguments in ({}, {"stratify": True}, {"stratify": True, "group_by": "video"}, {"order_by": "video"}):
        with timed(str(arguments or "at random")):
            DataModule(source, test=0.1, **arguments).indices("val")


def linked(folder: Path, count: int) -> Path:
    """Write a table of ten boxes for each of this many links to a few small pictures."""
    toy.shapes(folder / "few", 100)
    (folder / "images").mkdir()
    names = np.array([f"{number:06}.jpg" for number in range(count)])
    for number, name in enumerate(names):
        os.link(folder / f"few/images/{number % 100:05}.jpg", folder / "images" / name)
    rng = np.random.default_rng(0)
    start = rng.integers(0, 40, (10 * count, 2))
    table = pd.DataFrame(np.hstack([start, start + 40]), columns=["xmin", "ymin", "xmax", "ymax"])
    table = table.assign(filename=rng.choice(names, len(table)), label=rng.integers(80, size=len(table)))
    table.to_csv(folder / "boxes.csv", index=False)
    return folder / "boxes.csv"


def many_images(table: Path) -> None:
    before = psutil.Process().memory_info().rss
    for run in ("first", "second"):
        with timed(f"set-up, {run} time"):
            module = DetectionDataModule(table, table.parent / "images", image_size=32, num_workers=2, cache=False)
            module.setup("fit")
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 - before
    print(f"  peak memory of the set-up: {peak / 2**20:.0f} MiB")
    loader = module.val_dataloader()
    for epoch in range(3):
        with timed(f"pass {epoch + 1} over a fifth of them"):
            sum(1 for _ in loader)
        private = [f"{child.memory_full_info().uss / 2**20:.1f}" for child in psutil.Process().children()]
        print(f"    private memory of the workers: {', '.join(private)} MiB", flush=True)
    module.teardown()


def peak_memory(name: str, table: Path) -> None:
    """Print the most that three epochs add to the memory of a process and its workers, counting shared pages once."""

    def used() -> int:
        return sum(own.memory_full_info().pss for own in (psutil.Process(), *psutil.Process().children()))

    work = detection.work_of(table, argparse.Namespace(samples=1, size=512, batch_size=16, workers=2))
    module = DetectionDataModule(
        table, val=None, image_size=512, batch_size=16, num_workers=2, train_transforms=detection.AUGMENT, cache=False
    )
    epoch = module.train_dataloader().__iter__ if name == "kit" else detection_peers.with_albumentations(work)
    before = used()
    peak = max(used() for _ in range(3) for _batch in epoch()) - before
    print(f"  peak memory of three epochs without a cache, {name}: {peak / 2**20:.0f} MiB", flush=True)


def alone(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function in a new process, whose memory is its own."""
    process = multiprocessing.get_context("spawn").Process(target=_quietly, args=(function, *arguments))
    process.start()
    process.join()


def _quietly(function: Callable[..., None], *arguments: Any) -> None:
    multiprocessing.set_start_method(None, force=True)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    function(*arguments)


def the_loaders_own_costs(table: Path) -> None:
    module = DetectionDataModule(table, image_size=512, batch_size=16, num_workers=2, train_transforms=Augment(0.5))
    with timed("from construction to the first batch"):
        loader = module.train_dataloader()
        next(iter(loader))
    sum(1 for _ in loader)
    with timed("the pause before a later epoch's first batch"):
        next(iter(loader))
    module.teardown()


def import_time() -> None:
    code = "import time, lightning; start = time.time(); import lightning_data_kit; print(time.time() - start)"
    seconds = float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    print(f"Importing the package after Lightning: {seconds:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LDK_CACHE_DIR"] = f"{folder}/cache"
        import_time()
        _quietly(a_billion_samples)
        print("The loader, with two workers and batches of 16 at 512 px", flush=True)
        _quietly(the_loaders_own_costs, table := detection.photos(Path(folder, "photos"), 320, 540))
        for name in ("kit", "DataLoader + albumentations"):
            alone(peak_memory, name, table)
        for count in (10_000, 100_000):
            print(f"{count:,} images with ten boxes each", flush=True)
            alone(many_images, linked(Path(folder, str(count)), count))
    five_million_samples()


if __name__ == "__main__":
    main()
