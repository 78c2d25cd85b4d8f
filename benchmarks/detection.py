"""Detection: images a second, from JPEG files to an augmented float32 batch.

python -m benchmarks.detection [ANNOTATIONS ...]
"""

import argparse
import functools
import importlib.util
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import numpy as np
import pandas as pd
import simplejpeg
import torch

from benchmarks import detection_peers as peers
from benchmarks.caching import ALL, NONE, THIRD, training_loader
from benchmarks.pictures import photos
from benchmarks.timing import check_comparable, first_epochs, race, report, report_own_transforms
from lightning_data_kit import Augment, DetectionDataModule, fuse

AUGMENT = Augment(hflip=0.5, scale=peers.SCALE, translate=peers.SHIFT, brightness=peers.COLOR, contrast=peers.COLOR)
FUSED = {"affine": peers.v2_list, "ssd": peers.ssd_list}
LIMIT = "decoding alone, at full size"


def crowded(table: Path, boxes: int) -> Path:
    """Repeat a table's rows until each image has about this many boxes."""
    rows = pd.read_csv(table)
    pd.concat([rows] * round(boxes * rows["filename"].nunique() / len(rows))).to_csv(table, index=False)
    return table


def work_of(annotations: Path, options: argparse.Namespace) -> peers.Work:
    source = DetectionDataModule(annotations, val=None).read(annotations)
    ids = list(range(len(source))) * -(-options.samples // len(source))  # small sets are gone through several times
    fields = [source.fields(index) for index in ids]
    return peers.Work(
        [source.store.roots["image"].path(source.names[index]) for index in ids],
        [own["boxes"] for own in fields],
        [np.searchsorted(np.sort(source.classes), own["labels"]) + 1 for own in fields],
        [tuple(source.sizes[index]) for index in ids],
        options.size,
        options.batch_size,
        options.workers,
    )


def kit_epochs(annotations: Path, work: peers.Work, transforms, cache: str):
    settings = {"image_size": work.size, "batch_size": work.batch_size, "num_workers": work.workers}
    module = DetectionDataModule(annotations, val=None, train_transforms=transforms, **settings)
    module.sampler = torch.utils.data.RandomSampler(module.indices(), num_samples=len(work.paths))
    return training_loader(module, cache).__iter__


def contenders(annotations: Path, options: argparse.Namespace) -> tuple[dict, peers.Work]:
    """Return, for each contender, a function that gives one epoch's batches, and the work that they share."""
    work = work_of(annotations, options)
    kit = functools.partial(kit_epochs, annotations, work)
    makers = {
        "kit, Augment, no cache": lambda: kit(AUGMENT, NONE),
        "kit, Augment, a third cached": lambda: kit(AUGMENT, THIRD),
        "kit, Augment, later epochs": lambda: kit(AUGMENT, ALL),
        "kit, albumentations, later epochs": lambda: kit(peers.albumentations_list(options.size), ALL),
        "kit, torchvision v2, later epochs": lambda: kit(peers.v2_list(options.size), ALL),
        "DataLoader + albumentations": lambda: peers.with_albumentations(work),
        "DataLoader + torchvision v2": lambda: peers.with_v2(work, peers.v2_list(options.size)),
    }
    if importlib.util.find_spec("spdl"):
        makers["SPDL + albumentations"] = lambda: peers.with_spdl(work)
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        makers["DALI on the CPU"] = lambda: peers.with_dali(work)
    chosen = {name: make() for name, make in makers.items() if not any(word in name for word in options.without)}
    return chosen, work


def statistics(batches, size: int) -> np.ndarray:
    """Check an epoch's batches, and return its mean pixel, boxes an image, and box side."""
    pixels, sides, count = [], [], 0
    for images, targets in batches:
        assert images.dtype == torch.float32 and images.is_contiguous() and images.shape[1:] == (3, size, size)
        pixels.append(float(images[..., ::8, ::8].mean()))
        sides += [target["boxes"][:, 2:] - target["boxes"][:, :2] for target in targets]
        count += len(images)
    return np.array([np.mean(pixels), len(torch.cat(sides)) / count, torch.cat(sides).mean()])


def decode_all(paths: list, workers: int) -> int:
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        return sum(pool.map(lambda path: simplejpeg.decode_jpeg(Path(path).read_bytes()).ndim // 3, paths))


def measure(title: str, annotations: Path, options: argparse.Namespace) -> None:
    epochs, work = contenders(annotations, options)
    found, first = first_epochs(epochs, functools.partial(statistics, size=options.size), len(work.paths))
    check_comparable(found)
    runs = {name: lambda epoch=epoch: sum(len(images) for images, _ in epoch()) for name, epoch in epochs.items()}
    rates = race(runs | {LIMIT: lambda: decode_all(work.paths, work.workers)}, options.rounds, warm_up=False, pause=0.3)
    report_own_transforms(title, rates, ("albumentations", "torchvision v2"), "DataLoader + {}")
    report(
        f"{title}, {options.size} px, batches of {options.batch_size}, {options.workers} workers",
        rates,
        limits=(LIMIT,),
    )
    report(f"{title}, the first epoch", first)


def measure_fuse(title: str, annotations: Path, options: argparse.Namespace) -> None:
    """Race the very same torchvision list, fused and in a DataLoader."""
    work = work_of(annotations, options)
    for name in options.fuse:
        transforms = FUSED[name](options.size)
        epochs = {
            "kit, fuse, no cache": kit_epochs(annotations, work, fuse(transforms), NONE),
            "kit, fuse, later epochs": kit_epochs(annotations, work, fuse(transforms), ALL),
            "DataLoader + torchvision v2": peers.with_v2(work, transforms),
        }
        found = {own: statistics(epoch(), options.size) for own, epoch in epochs.items()}  # the warm-up too
        check_comparable(found)
        runs = {own: lambda epoch=epoch: sum(len(images) for images, _ in epoch()) for own, epoch in epochs.items()}
        report(f"{title}, the same v2 list ({name}), fused", race(runs, options.rounds, warm_up=False, pause=0.3))


def arguments(description: str | None, samples: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("annotations", nargs="*", type=Path, help="real data; by default pictures are generated")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--samples", type=int, default=samples, help="the least in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def main() -> None:
    parser = arguments(__doc__, samples=350)
    parser.add_argument("--boxes", type=int, default=2, help="in each generated picture")
    parser.add_argument("--sides", type=int, nargs="+", default=[540, 1900], help="of the generated pictures")
    parser.add_argument("--without", nargs="*", default=[], help="leave out contenders with these words in their name")
    parser.add_argument("--fuse", nargs="*", choices=FUSED, default=["affine"], help="the v2 lists to race fused")
    parser.add_argument("--only-fuse", action="store_true", help="leave out the other tables")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        data = {str(path): path for path in options.annotations} or {
            f"Detection, {side} px JPEGs": crowded(
                photos(Path(folder, str(side)), 10**8 // side**2, side), options.boxes
            )
            for side in options.sides
        }
        for title, annotations in data.items():
            if not options.only_fuse:
                measure(title, annotations, options)
            measure_fuse(title, annotations, options)


if __name__ == "__main__":
    main()
