"""What ``cache="auto"`` and full-size photos take under a simulated limit on memory. Linux only.

python -m benchmarks.memory_budget           # the caches
python -m benchmarks.memory_budget photos    # the peak of a fit with image_size=None, which needs 7 GiB
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cv2
import lightning as L
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader
from torchvision.io import decode_image

from lightning_data_kit import DetectionDataModule, toy
from lightning_data_kit.storage import budget

CAP = 2 << 30
PHOTOS_CAP = 4 << 30
PHOTO_SIZES = (1414, 1060), (1060, 1414), (1500, 1000), (1224, 1224)
PHOTOS = {"train": 128, "val": 64, "night": 64}
PHOTO_CASES = (  # the loader, its workers, and whether there are two validation sets
    ("DataLoader", 2, False),
    ("ours", 2, False),
    ("ours", 8, False),
    ("ours", 8, True),
)


def held(owner: int) -> int:
    """Return the bytes in the caches that a process or its workers have open."""
    children = Path(f"/proc/{owner}/task/{owner}/children").read_text().split()
    sizes = {}
    for link in (link for process in (owner, *children) for link in Path(f"/proc/{process}/fd").glob("*")):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:ldk-cache"):
                sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


def caches() -> None:
    """Print the caches' share of the limit in four situations."""
    owner, taken = os.getpid(), [0]

    def memory() -> SimpleNamespace:
        return SimpleNamespace(available=max(CAP - held(owner) - taken[0], 0))

    def filled(number: int, workers: int = 0) -> DetectionDataModule:
        module = DetectionDataModule(table, val=None, image_size=1024 - number, num_workers=workers, batch_size=2)
        module.kept_loader = module.train_dataloader()
        for _ in module.kept_loader:
            pass
        return module

    def show(what: str) -> None:
        print(f"{what}: {held(owner) >> 20:,} MiB, {held(owner) / CAP:.0%} of the limit")

    with tempfile.TemporaryDirectory() as folder, mock.patch("psutil.virtual_memory", memory):
        table = toy.shapes(folder, 320, 1024)
        modules = [filled(number) for number in range(6)]
        show("six live DataModules")
        taken[0] = CAP * 6 // 10
        time.sleep(0.5)
        show("half a second after the program takes 60% of the limit")
        taken[0] = 0
        for module in modules:
            module.teardown()
        table = toy.shapes(folder, 40, 1024)
        for number in range(6):
            module = filled(number)
        show("a sweep that rebinds one name to six small ones")
        other = filled(6, workers=1)
        module.teardown()
        show("the last of them torn down, beside another with a worker")
        other.teardown()


class Touching(L.LightningModule):
    """A model that takes no memory of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        images, _ = batch
        return self.weight * images[0, 0, 0, 0].item()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def write_photos(folder: Path) -> None:
    """Write photos of 1.5 megapixels, upright and on their sides, and a table for each set."""
    colors = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    files = [cv2.imencode(".jpg", cv2.resize(colors, size))[1].tobytes() for size in PHOTO_SIZES]
    for name, count in PHOTOS.items():
        for number in range(count):
            (folder / f"{name}{number}.jpg").write_bytes(files[number % len(files)])
        rows = "".join(f"{name}{number}.jpg,10,10,200,200\n" for number in range(count))
        (folder / f"{name}.csv").write_text("filename,xmin,ymin,xmax,ymax\n" + rows)


def padded(paths: list[Path]) -> tuple[torch.Tensor, None]:
    """Make the same batch as a DataModule does."""
    images = [decode_image(str(path)) for path in paths]
    batch = torch.zeros(len(images), 3, *np.max([image.shape[1:] for image in images], axis=0))
    for image, out in zip(images, batch, strict=True):
        out[:, : image.shape[1], : image.shape[2]] = image / 255
    return batch, None


def fit_photos(folder: Path, loader: str, workers: int, validates: bool, used) -> None:
    """Fit for two epochs, on a machine whose free memory is the limit less what is ``used``."""
    psutil.virtual_memory = lambda: SimpleNamespace(available=max(PHOTOS_CAP - used.value, 0))
    if loader == "ours":
        sets = {name: folder / f"{name}.csv" for name in ("val", "night")}
        held_out = {"val": sets.pop("val"), "val_sets": sets} if validates else {"val": None}
        data = DetectionDataModule(folder / "train.csv", batch_size=32, num_workers=workers, **held_out)
    else:
        data = DataLoader(sorted(folder.glob("train*.jpg")), 32, True, num_workers=workers, collate_fn=padded)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(Touching(), data)


def memory_of_jobs() -> tuple[int, int]:
    """Return the bytes of this process and its descendants, and those of their caches, which nothing maps."""
    total, caches, own = 0, 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError):
            total += process.memory_full_info().pss
            caches = max(caches, held(process.pid))
    return total, caches


def photos() -> None:
    """Print the peak of all processes' proportional set sizes, over what the imports take."""
    warnings.simplefilter("ignore")
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        for loader, workers, validates in PHOTO_CASES:
            (before, _), used, peak, peak_with_caches = memory_of_jobs(), context.RawValue("q", 0), 0, 0
            (job := context.Process(target=fit_photos, args=(Path(folder), loader, workers, validates, used))).start()
            while job.is_alive():
                total, cached = memory_of_jobs()
                used.value = total - before + cached
                peak, peak_with_caches = max(peak, total - before), max(peak_with_caches, used.value)
                job.join(0.05)
            if job.exitcode:
                raise SystemExit(job.exitcode)
            print(
                f"{loader}, {workers} workers{', two validation sets' if validates else ''}: {peak / 2**30:.1f} GiB, "
                f"and {peak_with_caches / 2**30:.1f} with the decode cache, under a limit of {PHOTOS_CAP >> 30}",
                flush=True,
            )


def main() -> None:
    """Run one of the two measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("caches", "photos"), default="caches")
    measure = photos if parser.parse_args().what == "photos" else caches
    logging.disable(logging.INFO)
    budget.PREFIX += f"-{os.getpid()}"  # apart from the user's other jobs, which are not under this limit
    measure()


if __name__ == "__main__":
    main()
