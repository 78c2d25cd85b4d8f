"""Set-up of large datasets: the first time, on a later run, and what each further rank adds to a machine's memory.

python -m benchmarks.startup [--folder DIR] [coco] [drawn] [yolo] [classes] [url] [shards] [parquet] [datasets]
"""

import argparse
import functools
import http.server
import json
import logging
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_data_kit import DetectionDataModule, ImageClassificationDataModule, SegmentationDataModule, write_shards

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


def rows(images: int = 118_000) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield images with their objects, 7.3 on average as in COCO."""
    picture = cv2.imencode(".jpg", np.zeros((SIDE, SIDE, 3), np.uint8))[1].tobytes()
    rng = np.random.default_rng(0)
    outlines = rng.uniform(8, 56, (1000, 1, 2 * POINTS)).round(2).tolist()
    for number, count in enumerate(rng.poisson(7.3, images).tolist()):
        objects = {
            "bbox": [[8, 8, 48, 48]] * count,
            "category": rng.integers(CLASSES, size=count).tolist(),
            "segmentation": [outlines[(number + at) % 1000] for at in range(count)],
        }
        yield picture + bytes(number % 3000), objects


def write_tars(folder: Path) -> None:
    write_shards(({"jpg": image, "json": {"objects": objects}} for image, objects in rows()), folder, shard_mb=64)


def write_parquet(folder: Path) -> None:
    folder.mkdir(parents=True)
    table = pa.Table.from_pylist([{"image": image, "objects": objects} for image, objects in rows()])
    pq.write_table(table, folder / "train.parquet", row_group_size=1000)


def served(folder: Path) -> str:
    """Return the URL of a folder on a loopback server, which ends with this process."""
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder))
    server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a client that wants only the start hangs up
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def with_masks(data: Any, images: Path | None = None) -> DetectionDataModule:
    return DetectionDataModule(data, images, targets=["masks"], box_format="xywh", image_size=SIDE)


def hugging_face(folder: Path) -> Any:
    import datasets

    return datasets.Dataset.from_parquet(str(folder / "train.parquet"), cache_dir=str(folder.with_name("datasets")))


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
    "url": (
        "The COCO JSON on an HTTP server, with local images",
        write_coco,
        lambda at: with_masks(f"{os.environ['SERVER']}/coco/instances.json", at / "images"),
    ),
    "shards": ("As many images and masks in shards", write_tars, with_masks),
    "parquet": ("The same in Parquet", write_parquet, with_masks),
    "datasets": ("The same as a Hugging Face dataset", write_parquet, lambda at: with_masks(hugging_face(at))),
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
        os.environ["SERVER"] = served(arguments.folder or Path(scratch))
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
