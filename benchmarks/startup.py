"""Set-up of large datasets: the first time, on a later run, and what each further rank adds to a machine's memory.

python -m benchmarks.startup [--folder DIR] [coco] [drawn] [yolo] [classes]
"""

import argparse
import json
import logging
import multiprocessing
import os
import shutil
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import cv2
import numpy as np
import psutil

from lightning_data_kit import DetectionDataModule, ImageClassificationDataModule, SegmentationDataModule

CLASSES, SIDE, POINTS = 80, 64, 24


def write_images(paths: list[Path]) -> None:
    """Write one small picture many times, with padding of many lengths, as photos have."""
    picture = cv2.imencode(".jpg", np.zeros((SIDE, SIDE, 3), np.uint8))[1].tobytes()
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True)
    for number, path in enumerate(paths):
        path.write_bytes(picture + bytes(number % 3000))


def write_coco(folder: Path, images: int = 118_000, objects: int = 860_000) -> None:
    names = [f"{number:012}.jpg" for number in range(images)]
    write_images([folder / "images" / name for name in names])
    rng = np.random.default_rng(0)
    outlines = [json.dumps([points]) for points in rng.uniform(8, 56, (1000, 2 * POINTS)).round(2).tolist()]
    owners, classes = rng.integers(images, size=objects).tolist(), rng.integers(CLASSES, size=objects).tolist()
    annotations = (
        f'{{"id": {at}, "image_id": {image}, "category_id": {label}, "bbox": [8, 8, 48, 48], "iscrowd": 0, '
        f'"segmentation": {outlines[at % 1000]}}}'
        for at, (image, label) in enumerate(zip(owners, classes, strict=True))
    )
    head = {
        "images": [{"id": at, "file_name": name, "width": SIDE, "height": SIDE} for at, name in enumerate(names)],
        "categories": [{"id": at, "name": f"class {at}"} for at in range(CLASSES)],
    }
    (folder / "instances.json").write_text(f'{json.dumps(head)[:-1]}, "annotations": [{", ".join(annotations)}]}}')


def write_yolo(folder: Path, images: int = 200_000) -> None:
    write_images([folder / f"images/train/{number:012}.jpg" for number in range(images)])
    (folder / "labels/train").mkdir(parents=True)
    for number in range(images):
        lines = (f"{(number + at) % CLASSES} 0.5 0.5 0.{at + 2} 0.25\n" for at in range(7))
        (folder / f"labels/train/{number:012}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nnames: {[f'class {at}' for at in range(CLASSES)]}\n")


def write_classes(folder: Path, images: int = 200_000) -> None:
    write_images([folder / f"class{number % 1000}/{number:012}.jpg" for number in range(images)])


CASES = {
    "coco": (
        "COCO JSON with masks, 118,000 images and 860,000 objects",
        write_coco,
        lambda at: DetectionDataModule(at / "instances.json", at / "images", targets=["masks"], image_size=SIDE),
    ),
    "drawn": (
        "The same, for segmentation",
        write_coco,
        lambda at: SegmentationDataModule(images=at / "images", masks=at / "instances.json", image_size=SIDE),
    ),
    "yolo": (
        "YOLO, 200,000 images and as many label files",
        write_yolo,
        lambda at: DetectionDataModule(at / "data.yaml", image_size=SIDE),
    ),
    "classes": (
        "Class folders, 200,000 images",
        write_classes,
        lambda at: ImageClassificationDataModule(at, image_size=SIDE),
    ),
}


def start(case: str, folder: Path, results: Connection) -> None:
    """Go from the constructor to both loaders, as a rank does."""
    logging.disable(logging.INFO)
    before = psutil.Process().memory_info()
    wall, cpu = time.perf_counter(), time.process_time()
    module = CASES[case][2](folder)
    module.setup("fit")
    loaders = module.train_dataloader(), module.val_dataloader()
    assert all(map(len, loaders))
    wall, cpu, after = time.perf_counter() - wall, time.process_time() - cpu, psutil.Process().memory_info()
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 - before.rss
    results.send((wall, cpu, (after.rss - after.shared - before.rss + before.shared) / 2**20, peak / 2**20))


def measure(run: str, case: str, folder: Path) -> None:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=start, args=(case, folder, sender))
    process.start()
    sender.close()
    wall, cpu, private, peak = receiver.recv()
    process.join()
    print(f"  {run:<8}{wall:7.2f} s, {cpu:6.2f} s of CPU, {private:6.0f} MiB of its own, {peak:6.0f} MiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--folder", type=Path, help="keeps the generated data for another time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LDK_CACHE_DIR"] = f"{scratch}/cache"
        for case in arguments.cases:
            title, write, _ = CASES[case]
            if not (folder := (arguments.folder or Path(scratch)) / write.__name__.removeprefix("write_")).exists():
                write(folder)
            print(title, flush=True)
            shutil.rmtree(f"{scratch}/cache", ignore_errors=True)
            for run in ("first", "second", "third"):
                measure(run, case, folder)


if __name__ == "__main__":
    main()
