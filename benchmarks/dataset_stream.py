"""StreamDataModule against a DataLoader whose workers share the same stream, on one rank.

Run as ``python -m benchmarks.dataset_stream``. It needs webdataset. Without workers, the rates are per second of CPU
time.
"""

import functools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision.transforms import v2

from benchmarks.dataset import TO_FLOAT, epoch
from benchmarks.timing import race, report
from lightning_data_kit import BufferedShuffleDataset, StreamDataModule

BUFFER = 100
FLOOR = "DataLoader that copies each sample"


class Rows(IterableDataset):
    def __init__(self) -> None:
        self.rows = torch.rand(12800, 20)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        info = get_worker_info()
        numbers = range(info.id, len(self.rows), info.num_workers) if info else range(len(self.rows))
        return ((self.rows[number], number) for number in numbers)


class CopiedRows(Rows):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        return ((self.rows[number].clone(), number) for number in range(len(self.rows)))


def write_photos(folder: str) -> str:
    rng = np.random.default_rng(0)
    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=128, verbose=0) as writer:
        for number in range(512):
            photo = cv2.resize(rng.integers(0, 256, (40, 50, 3), np.uint8), (500, 400), interpolation=cv2.INTER_CUBIC)
            writer.write({"__key__": str(number), "jpg": cv2.imencode(".jpg", photo)[1].tobytes(), "cls": number})
    return f"{folder}/{{0..3}}.tar"


def compare(title: str, theirs: Any, ours: Any, transform: Any = None, floor: Any = None, **options: Any) -> None:
    for workers in (0, 1, 2):
        plain = DataLoader(theirs, 32, num_workers=workers, persistent_workers=workers > 0)
        module = StreamDataModule(
            ours, val=None, buffer_size=BUFFER, train_transforms=transform, num_workers=workers, **options
        )
        loaders = {"DataLoader": plain, "kit": module.train_dataloader()}
        if floor is not None and not workers:
            loaders[FLOOR] = DataLoader(floor, 32)
        epochs = {name: functools.partial(epoch, loader) for name, loader in loaders.items()}
        rates = race(epochs, rounds=3 if workers else 9, clock=time.perf_counter if workers else time.process_time)
        report(f"{title}, batches of 32, {workers} workers", rates, limits=(FLOOR,))
        module.teardown()


def main() -> None:
    floor = BufferedShuffleDataset(CopiedRows(), BUFFER)
    compare("rows of 20 numbers", BufferedShuffleDataset(Rows(), BUFFER), Rows(), floor=floor)
    compare("the same, not copied", BufferedShuffleDataset(Rows(), BUFFER), Rows(), copy_samples=False)
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *TO_FLOAT])
    with tempfile.TemporaryDirectory() as folder:
        shards = wds.WebDataset(write_photos(folder), shardshuffle=4)
        theirs = shards.shuffle(BUFFER).decode("pil").to_tuple("jpg", "cls").map_tuple(transform, None)
        compare("webdataset JPEGs to 224 px", theirs, shards.decode("pil").to_tuple("jpg", "cls"), transform)


if __name__ == "__main__":
    main()
