"""What reading only the rows that a crop shows saves: CPU time for a sample, in one process.

python -m benchmarks.shown_rows [FOLDER_OF_JPEGS ...]
"""

import argparse
import contextlib
import logging
import tempfile
import time
from pathlib import Path
from unittest import mock

import cv2
import torch

from benchmarks.classification import class_folders
from benchmarks.detection import photos
from benchmarks.timing import race
from lightning_data_kit import Augment, ImageClassificationDataModule
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline


def epochs_of(folder: Path, cache: bool, whole: bool):
    module = ImageClassificationDataModule(
        folder, val=None, normalize="imagenet", train_transforms=Augment.imagenet(), num_workers=0, cache=cache
    )
    with mock.patch.object(ImagePipeline, "takes_deferred", False) if whole else contextlib.nullcontext():
        loader = module.train_dataloader()
        assert loader.assembler  # which is made when it is first needed
    return lambda: sum(len(images) for images, _ in loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, help="real photos; by default pictures are generated")
    parser.add_argument("--samples", type=int, default=128, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for number, source in enumerate(options.pictures or [photos(Path(scratch, "generated"), 64, 500).parent]):
            folder = class_folders(Path(scratch, str(number)), sorted(source.rglob("*.jpg")), options.samples)
            for cache in (False, True):
                runs = {"whole": epochs_of(folder, cache, True), "shown": epochs_of(folder, cache, False)}
                rates = race(runs, options.rounds, clock=time.process_time)
                print(f"{source}, cache={cache}:", *(f"{name} {1e3 / rate:.2f} ms" for name, rate in rates.items()))


if __name__ == "__main__":
    main()
