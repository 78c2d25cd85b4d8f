"""Count the misses and false alarms of ``check`` on real images with planted faults.

Run ``python -m benchmarks.findings FOLDER...`` with folders of healthy images. Each is a set of its own.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit import ImageClassificationDataModule

Change = Callable[[NDArray], NDArray]

SIDES = (64, 256, 640)
MOST_IMAGES, PLANTED = 100, 3
KINDS = ("blank_image", "dark_image", "blurred_image", "duplicate", "near_duplicate")


def noisy(image: NDArray) -> NDArray:
    """Add a sensor's noise."""
    return (image + np.random.default_rng(0).normal(0, 1, image.shape)).round().clip(0, 255).astype(np.uint8)


def dimmed(factor: float) -> Change:
    """Return what multiplies the brightness."""
    return lambda image: noisy(image * factor)


def blurred(share: float) -> Change:
    """Return a Gaussian blur whose standard deviation is a share of the longer side."""
    return lambda image: noisy(cv2.GaussianBlur(image, (0, 0), share * max(image.shape)))


def trimmed(image: NDArray) -> NDArray:
    """Cut 2% off each edge."""
    rows, columns = (max(round(side * 0.02), 1) for side in image.shape[:2])
    return image[rows:-rows, columns:-columns]


FAULTS: dict[str, Change] = {
    "black": np.zeros_like,
    "gray with noise": lambda image: noisy(np.full(image.shape, 128)),
    **{f"brightness {factor:.0%}": dimmed(factor) for factor in (0.05, 0.1, 0.15, 0.3)},
    **{f"blur {share:.1%}": blurred(share) for share in (0.005, 0.01, 0.02, 0.04)},
    "motion 8%": lambda image: noisy(cv2.blur(image, (round(0.08 * max(image.shape)), 1))),
}
COPIES: dict[str, Change] = {
    "copy": np.copy,
    "copy at 75%": lambda image: cv2.resize(image, None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA),
    "copy, mirrored": np.fliplr,
    "copy, darker": dimmed(0.8),
    "copy, trimmed": trimmed,
}
THROUGHOUT: dict[str, Change] = {"healthy": np.copy, "all dark": dimmed(0.1), "all soft": blurred(0.02)}


def flagged(images: list[NDArray]) -> dict[str, set[int]]:
    """Check some images as JPEG files, and return the numbers of those that each kind of finding names."""
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(images):
            (own := Path(folder, "ab"[2 * number // len(images)])).mkdir(exist_ok=True)
            cv2.imwrite(str(own / f"{number:04d}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        report = ImageClassificationDataModule(folder, val=None, num_workers=0, cache=False).check()
    return {kind: {index for it in report.findings if it.kind == kind for index in it.ids} for kind in KINDS}


def resized(image: NDArray, side: int) -> NDArray:
    """Give an image this longer side."""
    zoom = side / max(image.shape)
    return cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)


def main() -> None:
    """Print the alarms on unchanged sets, and how many of each fault are found at each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    found: dict[str, Counter[int]] = defaultdict(Counter)
    folders, rng = parser.parse_args().folders, np.random.default_rng(0)
    for folder in folders:
        paths = sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".png"))[:MOST_IMAGES]
        for side in SIDES:
            images = [resized(np.asarray(cv2.imread(str(path))), side) for path in paths]
            for name, change in THROUGHOUT.items():
                alarms = {kind: len(ids) for kind, ids in flagged(list(map(change, images))).items() if ids}
                print(f"{folder}, {len(images)} images of {side} pixels, {name}: {alarms}", flush=True)
            few = images[:24]
            for name, change in (FAULTS | COPIES).items():
                kinds = flagged(few + [change(few[at]) for at in rng.choice(len(few), PLANTED, replace=False)])
                named = set().union(*(kinds[kind] for kind in (KINDS[:3] if name in FAULTS else KINDS[3:])))
                found[name][side] += sum(index >= len(few) for index in named)
    print(f"Found of {PLANTED * len(folders)}, at {SIDES} pixels:")
    for name, counts in found.items():
        print(f"{name:20}", *(f"{counts[side]:4}" for side in SIDES))


if __name__ == "__main__":
    main()
