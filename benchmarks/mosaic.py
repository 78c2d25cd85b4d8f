"""Mosaic: samples a second, from JPEG files to a float32 batch in which each sample is made of four images.

python -m benchmarks.mosaic [ANNOTATIONS ...]
"""

import argparse
import dataclasses
import functools
import logging
import os
import random
import tempfile
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import torch

from benchmarks import detection_peers as peers
from benchmarks.caching import CACHES, NONE
from benchmarks.detection import arguments, kit_epochs, photos, statistics, work_of
from benchmarks.timing import first_epochs, race, report
from lightning_data_kit import Augment


class Mosaics(torch.utils.data.Dataset):
    """Albumentations' Mosaic as its docs use it: the dataset reads three more images for each sample."""

    def __init__(self, work: peers.Work) -> None:
        self.work, size = work, (work.size, work.size)
        mosaic = A.Mosaic(target_size=size, cell_shape=size, center_range=(0.25, 0.75), fit_mode="contain", p=1)
        color = A.RandomBrightnessContrast(peers.COLOR, peers.COLOR, p=1)
        self.transform = A.Compose([mosaic, color, A.HorizontalFlip()], A.BboxParams("pascal_voc", clip=True))

    def __len__(self) -> int:
        return len(self.work.paths)

    def __getitem__(self, index: int):
        partners = [self._read(random.randrange(len(self))) for _ in range(3)]
        out = self.transform(**self._read(index), mosaic_metadata=partners)
        return torch.from_numpy(out["image"]).permute(2, 0, 1), out["bboxes"].reshape(-1, 5).astype(np.float32)

    def _read(self, index: int) -> dict:
        boxes = np.column_stack([self.work.boxes[index], self.work.labels[index]]).astype(np.float32)
        return {"image": cv2.imread(self.work.paths[index], cv2.IMREAD_COLOR_RGB), "bboxes": boxes}


def measure(title: str, annotations: Path, options: argparse.Namespace) -> None:
    work = work_of(annotations, options)
    spread = Augment(mosaic=1, hflip=0.5, brightness=peers.COLOR, contrast=peers.COLOR)
    within = dataclasses.replace(spread, mix_within_batch=True)
    epochs = {f"kit, {cache}": kit_epochs(annotations, work, spread, cache) for cache in CACHES}
    epochs[f"kit, mix_within_batch, {NONE}"] = kit_epochs(annotations, work, within, NONE)
    epochs["DataLoader + albumentations"] = peers._data_loader(Mosaics(work))
    found, first = first_epochs(epochs, functools.partial(statistics, size=options.size), len(work.paths))
    for name, values in found.items():
        print(f"{name}: mean pixel, boxes a sample, box side = {values.round(2)}")
    runs = {name: lambda epoch=epoch: sum(len(images) for images, _ in epoch()) for name, epoch in epochs.items()}
    rates = race(runs, options.rounds, warm_up=False, pause=0.3)
    report(f"{title}: {options.size} px, batches of {options.batch_size}, {options.workers} workers", rates)
    report(f"{title}: the first epoch", first)


def main() -> None:
    options = arguments(__doc__, samples=256).parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        data = {str(path): path for path in options.annotations} or {
            "Generated 0.25 MP JPEGs": photos(Path(folder), options.samples, 540)
        }
        for title, annotations in data.items():
            measure(title, annotations, options)


if __name__ == "__main__":
    main()
