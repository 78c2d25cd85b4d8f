"""Generated data to try the library on."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.storage.files import PathLike

SHAPES = ("circle", "square", "triangle")


def shapes(folder: PathLike, count: int = 200, size: int = 128, seed: int = 0, masks: bool = False) -> Path:
    """Write JPEGs of colored circles, squares and triangles, with a table of their boxes.

    Args:
        folder: Gets ``boxes.csv`` and an ``images`` folder. Files of an earlier call are written over.
        count: The number of pictures.
        size: Their longer side. The shorter one varies.
        seed: Decides the pictures.
        masks: Whether to write a ``masks`` folder too, of PNGs with 0 for the background and 1 to 3 for the shapes.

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
            mask = np.zeros((height, width), np.uint8)
            quarters = rng.permutation(4)[: rng.integers(1, 4)]  # one shape to a quarter, so that none hides another
            for quarter in quarters:
                side = int(min(height, width) * rng.uniform(0.22, 0.45))
                x = int(quarter % 2 * (width // 2) + rng.integers(width // 2 - side + 1))
                y = int(quarter // 2 * (height // 2) + rng.integers(height // 2 - side + 1))
                shape = SHAPES[rng.integers(len(SHAPES))]
                _draw(image, shape, x, y, side, rng.integers(130, 256, 3).tolist())
                _draw(cover := np.zeros_like(mask), shape, x, y, side, [255])
                mask[cover > 127] = 1 + SHAPES.index(shape)
                table.writerow([name, shape, x, y, x + side, y + side])
            (root / "images" / name).write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
            if masks:
                (root / "masks").mkdir(exist_ok=True)
                (root / "masks" / name).with_suffix(".png").write_bytes(cv2.imencode(".png", mask)[1].tobytes())
    return root / "boxes.csv"


def customers(path: PathLike, count: int = 2000, seed: int = 0) -> Path:
    """Write a CSV of made-up customers, with an id, numbers, a category, a date, missing values and ``churned``.

    Returns:
        The path of the table.
    """
    rng = np.random.default_rng(seed)
    plans, calls = rng.choice(["basic", "plus", "family"], count), rng.poisson(2, count)
    days, fees = rng.integers(30, 1500, count), rng.normal(40, 12, count).round(2)
    risk = 1.2 * (calls - 3) + 2 * (plans == "basic") - (days - 750) / 250 + rng.logistic(size=count)
    columns = {
        "customer_id": [f"C{seed}{number:05d}" for number in range(count)],
        "plan": plans,
        "signed_up": np.datetime64("2025-01-01") - days,
        "monthly_fee": np.where(rng.random(count) < 0.05, np.nan, fees),
        "support_calls": calls,
        "churned": np.where(risk > 0, "yes", "no"),
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False)
    return Path(path)


def _draw(image: NDArray, shape: str, x: int, y: int, side: int, color: list[int]) -> None:
    last = side - 1
    if shape == "circle":
        cv2.ellipse(image, ((x + last / 2, y + last / 2), (last, last), 0), color, cv2.FILLED, cv2.LINE_AA)
    elif shape == "square":
        cv2.rectangle(image, (x, y), (x + last, y + last), color, cv2.FILLED)
    else:
        cv2.fillConvexPoly(
            image, np.array([(x, y + last), (x + last, y + last), (x + last // 2, y)]), color, cv2.LINE_AA
        )
