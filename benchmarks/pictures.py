"""Generated JPEGs for the benchmarks. They need only the base dependencies."""

from pathlib import Path

import cv2
import numpy as np

from lightning_data_kit import toy


def photos(folder: Path, count: int, side: int) -> Path:
    """Write toy pictures with enough grain that they decode about as slowly as photos."""
    table, rng = toy.shapes(folder, count, side), np.random.default_rng(0)
    for path in (folder / "images").iterdir():
        image = cv2.imread(str(path))
        grain = cv2.resize(rng.integers(0, 24, (side // 3, side // 3, 3), np.uint8), image.shape[1::-1])
        cv2.imwrite(str(path), cv2.add(image, grain), [cv2.IMWRITE_JPEG_QUALITY, 90])
    return table
