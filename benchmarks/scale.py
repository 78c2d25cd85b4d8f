"""Set-up, splits and plans on large inputs, and the loader's own costs.

python -m benchmarks.scale
"""

import contextlib
import logging
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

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


def a_million_boxes(folder: Path) -> None:
    print("100,000 images with a million boxes")
    toy.shapes(folder / "few", 100)
    (folder / "images").mkdir()
    names = np.array([f"{number:06}.jpg" for number in range(100_000)])
    for number, name in enumerate(names):
        os.link(folder / f"few/images/{number % 100:05}.jpg", folder / "images" / name)
    rng = np.random.default_rng(0)
    start = rng.integers(0, 40, (1_000_000, 2))
    table = pd.DataFrame(np.hstack([start, start + 40]), columns=["xmin", "ymin", "xmax", "ymax"])
    table.assign(filename=rng.choice(names, len(table)), label=rng.integers(80, size=len(table))).to_csv(
        folder / "boxes.csv", index=False
    )
    for run in ("first", "second"):
        with timed(f"set-up, {run} time"):
            module = DetectionDataModule(
                folder / "boxes.csv", folder / "images", image_size=32, num_workers=2, cache=False
            )
            module.setup("fit")
    loader = module.val_dataloader()
    for epoch in range(3):
        sum(1 for _ in loader)
        private = [f"{child.memory_full_info().uss / 2**20:.1f}" for child in psutil.Process().children()]
        print(f"  private memory of the workers after pass {epoch + 1} over 20,000 images: {', '.join(private)} MiB")
    module.teardown()


def the_loaders_own_costs(folder: Path) -> None:
    print("The loader, with two workers and batches of 16 at 512 px")
    table = toy.shapes(folder / "medium", 320, 540)
    module = DetectionDataModule(table, image_size=512, batch_size=16, num_workers=2, train_transforms=Augment(0.5))
    with timed("from construction to the first batch"):
        loader = module.train_dataloader()
        next(iter(loader))
    sum(1 for _ in loader)
    with timed("the pause before a later epoch's first batch"):
        next(iter(loader))
    module.teardown()
    module.image_size = 8  # so that converting, which a GPU takes over, is nothing
    loader = module.train_dataloader()
    sum(1 for _ in loader)
    start = time.process_time()
    batches = sum(1 for _ in range(20) for _ in loader)
    each = (time.process_time() - start) / batches
    print(f"  CPU time of the main process, without converting: {each * 1e3:.2f} ms a batch")
    module.teardown()


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LDK_CACHE_DIR"] = f"{folder}/cache"
        a_billion_samples()
        the_loaders_own_costs(Path(folder))
        a_million_boxes(Path(folder))
    five_million_samples()


if __name__ == "__main__":
    main()
