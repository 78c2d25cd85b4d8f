"""Classification: images a second, from class folders of JPEGs to an augmented float32 batch. Linux only.

python -m benchmarks.classification [FOLDER_OF_JPEGS]

DALI and FFCV take part if they are installed. FFCV builds against Debian's libopencv-dev and libturbojpeg0-dev.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import logging
import multiprocessing
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import classification_peers as peers
from benchmarks.detection import LIMIT, decode_all, photos
from benchmarks.timing import check_comparable, race, report
from lightning_data_kit import Augment, ImageClassificationDataModule
from lightning_data_kit.storage.memory_cache import MemoryCache

CLASSES = 8
PAUSE = 0.4
FULL, THIRD, NONE = "kit, later epochs", "kit, data three times the cache", "kit, no cache"
CAPPED = "kit, later epochs, max_side=320"
FFCV = "FFCV, from raw pixels in memory"


def class_folders(folder: Path, pictures: list[Path], count: int) -> Path:
    """Copy pictures into class folders, again and again until there are so many."""
    for number, path in zip(range(count), itertools.cycle(pictures)):
        (own := folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, own / f"{number}.jpg")
    return folder


def with_kit(work: peers.Work, cache: bool, max_side: int | None = None):
    augment = Augment.imagenet(trivial_augment=True, erase=peers.ERASE) if work.heavy else Augment.imagenet()
    settings = {"image_size": work.size, "batch_size": work.batch_size, "num_workers": work.workers, "cache": cache}
    module = ImageClassificationDataModule(
        work.folder, val=None, normalize="imagenet", train_transforms=augment, max_side=max_side, **settings
    )
    return module.train_dataloader()


def makers(work: peers.Work) -> dict:
    """Return what builds each contender. Caches go by the files, so one that is to be smaller has its own."""
    apart = dataclasses.replace(work, folder=work.folder.with_name(f"{work.folder.name}-again"))
    shutil.copytree(work.folder, apart.folder)
    found = {
        FULL: lambda: with_kit(work, True),
        CAPPED: lambda: with_kit(work, True, max_side=320),
        THIRD: lambda: with_kit(apart, True),
        NONE: lambda: with_kit(work, False),
        "DataLoader + torchvision v2": lambda: peers.with_v2(work),
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        found["DALI on the CPU, cropped decoding"] = lambda: peers.with_dali(work)
    if importlib.util.find_spec("ffcv") and not work.heavy:  # it has no TrivialAugment
        found[FFCV] = lambda: peers.with_ffcv(work)
    return found


def cached_bytes(loader) -> int:
    return loader.assembler.cache.records.size


def statistics(batches, size: int) -> np.ndarray:
    """Check an epoch's batches, and return its mean pixel, the spread within an image, and the mean label."""
    rows = []
    for images, labels in batches:
        assert images.dtype == torch.float32 and images.shape[1:] == (3, size, size) and labels.dtype == torch.int64
        values = images[:, 1, ::8, ::8] * peers.STD[1] + peers.MEAN[1]
        rows.append([values.mean(), values.std((1, 2)).mean(), labels.float().mean()])
    return np.mean(rows, axis=0)


def measure(title: str, work: peers.Work, options: argparse.Namespace) -> None:
    epochs, loaders, first = {}, {}, {}
    for name, make in makers(work).items():
        if any(word in name for word in options.without):
            continue
        limit = cached_bytes(loaders[FULL]) // 3 if name == THIRD else None
        smaller = mock.patch.object(MemoryCache, "room", lambda cache, _, limit=limit: limit - cache.size)
        time.sleep(PAUSE)
        with smaller if limit else contextlib.nullcontext():  # the workers are forked with it
            start, loaders[name] = time.perf_counter(), make()
            epochs[name] = getattr(loaders[name], "__iter__", loaders[name])
            first[name] = sum(len(images) for images, _ in epochs[name]()) / (time.perf_counter() - start)
    check_comparable({name: statistics(epoch(), work.size) for name, epoch in epochs.items()})
    runs = {name: lambda epoch=epoch: sum(len(images) for images, _ in epoch()) for name, epoch in epochs.items()}
    runs[LIMIT] = functools.partial(decode_all, sorted(work.folder.rglob("*.jpg")), work.workers)
    rates = race(runs, options.rounds, warm_up=False, pause=PAUSE)
    title = f"{title}, {work.size} px, batches of {work.batch_size}, {work.workers} workers"
    first = {
        name.replace("later epochs", "filling its cache"): rate
        for name, rate in first.items()
        if name not in (THIRD, CAPPED)
    }
    report(f"{title}: the first epoch, with all set-up", first)
    report(f"{title}: later epochs, against peers that read the JPEGs", rates, limits=(FFCV, LIMIT))
    if FFCV in rates:
        report(f"{title}: later epochs from memory", {name: rates[name] for name in (FULL, FFCV)})
    print(f"  The caches hold {cached_bytes(loaders[FULL]) >> 20} and {cached_bytes(loaders[THIRD]) >> 20} MiB.")
    for name in (FULL, CAPPED, THIRD, NONE):
        loaders[name].module.teardown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="?", type=Path, help="real photos; by default pictures are generated")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--samples", type=int, default=1536, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", nargs="*", default=[], choices=["DataLoader", "DALI", "FFCV"])
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    multiprocessing.set_start_method("fork", force=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = options.pictures or photos(Path(scratch, "generated"), 128, 500).parent
        pictures = sorted(path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        for title, heavy in (("ImageNet's crop and flip", False), ("With TrivialAugment and erasing", True)):
            folder = class_folders(Path(scratch, f"heavy-{heavy}"), pictures, options.samples)
            measure(title, peers.Work(folder, options.size, options.batch_size, options.workers, heavy), options)


if __name__ == "__main__":
    main()
