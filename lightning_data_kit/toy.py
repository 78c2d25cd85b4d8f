"""Generated data to try the library on."""

import csv
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.storage.files import PathLike

SHAPES = ("circle", "square", "triangle")


def shapes(folder: PathLike, count: int = 200, size: int = 128, seed: int = 0) -> Path:
    """Write JPEGs of coloured circles, squares and triangles, with a table of their boxes.

    Args:
        folder: Gets ``boxes.csv`` and an ``images`` folder. Files of an earlier call are written over.
        count: The number of pictures.
        size: Their longer side. The shorter one varies.
        seed: Decides the pictures.

    Returns:
        The path of the table.
    """
    root, rng = Path(folder), np.random.default_rng(seed)
    (root / "images").mkdir(parents=True, exist_ok=True)
    with (root / "boxes.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["filename", "class", "xmin", "ymin", "xmax", "ymax"])
        for number in range(count):
            name = f"{number:05d}.jpg"
            height, width = rng.permutation([size, int(size * rng.uniform(0.7, 1))])
            image = cv2.resize(
                rng.integers(20, 90, (4, 4, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC
            )
            for quarter in rng.permutation(4)[
                : rng.integers(1, 4)
            ]:  # one shape to a quarter, so that none hides another
                side = int(min(height, width) * rng.uniform(0.22, 0.45))
                x = int(quarter % 2 * (width // 2) + rng.integers(width // 2 - side + 1))
                y = int(quarter // 2 * (height // 2) + rng.integers(height // 2 - side + 1))
                shape = SHAPES[rng.integers(len(SHAPES))]
                _draw(image, shape, x, y, side, rng.integers(130, 256, 3).tolist())
                table.writerow([name, shape, x, y, x + side, y + side])
            (root / "images" / name).write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
    return root / "boxes.csv"


def _draw(image: NDArray, shape: str, x: int, y: int, side: int, colour: list[int]) -> None:
    last = side - 1
    if shape == "circle":
        cv2.ellipse(image, ((x + last / 2, y + last / 2), (last, last), 0), colour, cv2.FILLED, cv2.LINE_AA)
    elif shape == "square":
        cv2.rectangle(image, (x, y), (x + last, y + last), colour, cv2.FILLED)
    else:
        cv2.fillConvexPoly(
            image, np.array([(x, y + last), (x + last, y + last), (x + last // 2, y)]), colour, cv2.LINE_AA
        )
