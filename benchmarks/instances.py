"""Instance masks: samples a second, from JPEG files and polygons to a float32 batch with masks.

python -m benchmarks.instances

The mosaics are compared with ultralytics, if it is installed and `unshare` can cut this process off from the network.
"""

import argparse
import dataclasses
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from benchmarks import instance_peers as peers
from benchmarks.detection import photos
from benchmarks.timing import race, report
from lightning_data_kit import Augment, DetectionDataModule

GEOMETRY = {"hflip": 0.5, "scale": peers.SCALE, "translate": peers.SHIFT}
PLAIN = Augment(brightness=peers.BRIGHTNESS, **GEOMETRY)
MOSAIC = Augment(mosaic=1, brightness=peers.BRIGHTNESS, saturation=peers.SATURATION, hue=peers.HUE, **GEOMETRY)
WITHIN_BATCH = dataclasses.replace(MOSAIC, mix_within_batch=True)
POINTS = 24  # of a polygon
MOST_OBJECTS = 1600  # in an epoch of full-size masks, which keeps the slowest peer's to seconds


def annotate(folder: Path, pictures: list[Path], objects: int) -> Path:
    """Write the same polygons as COCO and as YOLO. Together they have about a third of each picture's area."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    turn = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    circle = np.column_stack([np.cos(turn), np.sin(turn)])
    for number, path in enumerate(pictures):
        (folder / "images" / path.name).hardlink_to(path)
        with PIL.Image.open(path) as picture:
            width, height = picture.size
        images.append({"id": number, "file_name": path.name, "width": width, "height": height})
        radii = (rng.uniform(0.1, 0.65, (objects, 1, 1)) / objects**0.5).clip(max=0.45)
        centers = rng.uniform(radii, 1 - radii, (objects, 1, 2))
        fractions = centers + radii * rng.uniform(0.7, 1, (objects, POINTS, 1)) * circle
        lines = (" ".join(["0", *map(str, own.ravel().round(5).tolist())]) for own in fractions)
        (folder / "labels" / path.name).with_suffix(".txt").write_text("\n".join(lines))
        for points in (fractions * (width, height)).round(2):
            shape = {"bbox": [*points.min(axis=0), *np.ptp(points, axis=0)], "segmentation": [points.ravel().tolist()]}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 1, **shape})
    contents = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "object"}]}
    (folder / "coco.json").write_text(json.dumps(contents))
    return folder


def with_kit(folder: Path, options: argparse.Namespace, augment: Augment, stride: int, cache: bool):
    settings = {"image_size": options.size, "batch_size": options.batch_size, "num_workers": options.workers}
    settings |= {"targets": ["masks"], "mask_stride": stride, "train_transforms": augment, "cache": cache and "auto"}
    module = DetectionDataModule(folder / "coco.json", folder / "images", val=None, **settings)
    loader = module.train_dataloader()

    def epoch():
        for images, targets in loader:
            masks = [target["masks"] for target in targets]
            yield images, sum(map(len, masks)), masks

    return epoch


def describe(name: str, batches, size: int) -> None:
    """Go through batches, which warms a contender up, and print what shows that all do the same work."""
    objects, covered = 0, []
    for images, count, masks in batches:
        assert images.dtype == torch.float32 and images.shape[1:] == (3, size, size)
        objects, side = objects + count, masks[0].shape[-1]
        covered += [own.reshape(-1, side, side)[:, ::4, ::4].any(dim=0).float().mean() for own in masks]
    print(f"{name}: {objects / len(covered):.1f} objects a sample, {np.mean(covered):.0%} covered, masks of {side} px")


def measure(title: str, epochs: dict, options: argparse.Namespace) -> dict[str, float]:
    print(f"\n{title}")
    for name, epoch in epochs.items():
        describe(name, epoch(), options.size)
    runs = {name: lambda epoch=epoch: sum(len(batch[0]) for batch in epoch()) for name, epoch in epochs.items()}
    return race(runs, options.rounds, warm_up=False, pause=0.3)


def mosaics(title: str, folder: Path, options: argparse.Namespace) -> None:
    """Compare like with like: both without a cache, and both from memory."""
    for cache, how in ((False, "no cache"), (True, "from memory")):
        epochs = {f"kit, {how}": with_kit(folder, options, MOSAIC, 4, cache)}
        epochs[f"kit, mix_within_batch, {how}"] = with_kit(folder, options, WITHIN_BATCH, 4, cache)
        if peers.has_ultralytics() and peers.is_offline():
            epochs[f"ultralytics, {how}"] = peers.with_ultralytics(folder, options, cache)
        report(f"{title}, YOLO's mosaics, mask_stride=4", measure(title, epochs, options))


def full_size(title: str, folder: Path, options: argparse.Namespace) -> None:
    epochs = {
        "kit, no cache": with_kit(folder, options, PLAIN, 1, False),
        "kit, from memory": with_kit(folder, options, PLAIN, 1, True),
        "CocoDetection + torchvision v2": peers.with_v2(folder, options),
    }
    report(f"{title}, full-size masks", measure(title, epochs, options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--images", type=int, default=320, help="generated; ultralytics keeps eight batches in memory")
    parser.add_argument("--objects", type=int, nargs="+", default=[7, 100], help="in each image")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    peers.restart_offline()
    if not (peers.has_ultralytics() and peers.is_offline()):
        print("Without ultralytics, which must be installed and in a network namespace that has just loopback.")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        pictures = sorted(photos(Path(scratch), options.images, options.size).with_name("images").iterdir())
        for objects in options.objects:
            title = f"{objects} objects an image"
            for compare, most in ((mosaics, MOST_OBJECTS * 4), (full_size, MOST_OBJECTS)):
                step = options.batch_size * max(options.workers, 1)
                own = pictures[: max(most // objects // step, 1) * step]
                compare(title, annotate(Path(scratch, f"{objects}-{most}"), own, objects), options)


if __name__ == "__main__":
    main()
