"""The CPU time that one rank spends on a batch that is bound for a GPU, and so how many workers it can feed.

python -m benchmarks.gpu_feeding

Without CUDA, memory that is used again stands in for pinned memory, and no pixel is converted, as a GPU would do that.
The figures then lack the CUDA calls.
"""

import argparse
import contextlib
import logging
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.pictures import photos
from lightning_data_kit import Augment, DatasetDataModule, DetectionDataModule
from lightning_data_kit.engine.loading import passes
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.pinning import PinnedPool
from lightning_data_kit.vision.normalization import Normalization

CPU = torch.device("cpu")
AUGMENT = Augment(hflip=0.5, scale=(0.75, 1.25), translate=0.1, brightness=0.2, contrast=0.2)


class Unpinned(PinnedPool):
    empty = BufferPool.empty


class FloatImages:
    def __init__(self, length: int, size: int) -> None:
        self.length, self.image = length, torch.rand(3, size, size)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.image, index


@contextlib.contextmanager
def as_if_for_a_gpu():
    zero = torch.zeros(())

    def unconverted(self, planes, *_):
        return zero.expand(planes.shape)

    with (
        mock.patch.object(passes, "buffers_for", lambda device: Unpinned()),
        mock.patch.object(Normalization, "apply", unconverted),
    ):
        yield


def costs(module, device: torch.device, epochs: int) -> np.ndarray:
    """Return the milliseconds of CPU for a batch: on the training thread, on the other threads, and in the workers."""

    def clocks() -> np.ndarray:
        workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children() if child not in others)
        return np.array([time.thread_time(), time.process_time() - time.thread_time(), workers]) * 1000

    others = psutil.Process().children()
    loader = module.loader("train", device=device)
    for _ in range(3):  # these fill the cache and touch all memory
        sum(1 for _ in loader)
    before = clocks()
    batches = sum(1 for _ in range(epochs) for batch in loader)
    spent = clocks() - before
    loader.close()
    return spent / batches


def measure(table: Path, device: torch.device, size: int = 512, epochs: int = 10) -> None:
    boxes = {"image_size": size, "cache": "auto", "train_transforms": AUGMENT, "val": None, "num_workers": 2}
    modules = {
        f"{count} cached images of {size} px, with boxes": DetectionDataModule(table, batch_size=count, **boxes)
        for count in (16, 32, 64)
    }
    floats = FloatImages(512, side := size * 7 // 16)
    modules[f"256 float images of {side} px, from a dataset"] = DatasetDataModule(
        floats, val=None, batch_size=256, num_workers=1
    )
    print(f"\n{'CPU time for a batch, in ms':<48}training thread  other threads  workers  workers fed")
    with contextlib.nullcontext() if device.type == "cuda" else as_if_for_a_gpu():
        for name, module in modules.items():
            own, threads, workers = costs(module, device, epochs)
            print(f"  {name:<46}{own:15.2f}{threads:15.2f}{workers:9.2f}{workers / own:13.0f}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        measure(photos(Path(folder), 320, 540), torch.device("cuda", 0) if torch.cuda.is_available() else CPU)


if __name__ == "__main__":
    main()
