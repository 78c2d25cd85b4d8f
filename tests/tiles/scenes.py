"""Scenes for the tests of tiles. A pixel's first two bands are its row and its column, and its third is its scene."""

import numpy as np
import pandas as pd
import tifffile
import torch

from lightning_data_kit import DetectionDataModule, SegmentationDataModule, Tiles

GEOTAGS = [
    (33550, "d", 3, (0.5, 0.5, 0.0), True),
    (33922, "d", 6, (0, 0, 0, 500_000.0, 4_000_000.0, 0), True),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
]
BANDS = {"channels": "all", "value_range": (0, 4096), "num_workers": 0}
SIZES = [(150, 210), (130, 100), (40, 90), (97, 161), (120, 120)]


def coordinates(size, scene=0):
    rows, columns = np.indices(size)
    return np.dstack([rows, columns, np.full(size, scene + 1), rows ^ columns]).astype(np.uint16)


def classes(size, scene=0):
    rows, columns = np.indices(size)
    mask = ((rows // 7 + columns // 11 + scene) % 3).astype(np.uint8)
    mask[5:9, 20:30] = 255
    return mask


def write_tiff(path, values, **arguments):
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = {"photometric": "minisblack", "planarconfig": "contig" if values.ndim == 3 else None}
    tifffile.imwrite(path, values, **(layout | {"tile": (32, 32), "compression": "zlib"} | arguments))


def write_scenes(folder, sizes=SIZES, first=0, **arguments):
    for scene, size in enumerate(sizes, first):
        write_tiff(folder / f"images/{scene}.tif", coordinates(size, scene), extratags=GEOTAGS, **arguments)
        write_tiff(folder / f"masks/{scene}.tif", classes(size, scene), **arguments)


def write_sparse(path, side, filled, bands=1):
    """Write a uint8 scene of which only the 512 px blocks at these (row, column) exist, each of one value."""
    count, shape = -(-side // 512), (512, 512, bands)
    filled = {(0, 0): 0, **filled}  # tifffile takes the layout from the first block
    blocks = (filled.get(divmod(number, count)) for number in range(count * count))
    blocks = (None if value is None else np.full(shape, value, np.uint8) for value in blocks)
    path.parent.mkdir(parents=True, exist_ok=True)
    whole = (side, side, bands) if bands > 1 else (side, side)
    tifffile.imwrite(path, blocks, shape=whole, dtype=np.uint8, tile=shape[:2], compression="zlib", metadata=None)


def write_boxes(folder, sizes=SIZES, count=25):
    """Write boxes that crowd, nest and span several tiles, and return their table."""
    rng, rows = np.random.default_rng(0), []
    for scene, (height, width) in enumerate(sizes):
        for number in range(count):
            sides = np.minimum(rng.uniform(3, 30 if number % 5 else 140, 2), (width - 1, height - 1))
            low = rng.uniform(0, (width, height) - sides)
            rows.append((f"{scene}.tif", "ab"[number % 2], *(np.append(low, low + sides) * 4).round() / 4))
    table = pd.DataFrame(rows, columns=["filename", "label", "xmin", "ymin", "xmax", "ymax"])
    table.to_csv(folder / "boxes.csv", index=False)
    return table


def segmentation(folder, tiles=None, **arguments):
    arguments = {"images": f"{folder}/images", "masks": f"{folder}/masks", **BANDS, **arguments}
    return SegmentationDataModule(tiles=tiles or Tiles(64), **arguments)


def detection(folder, tiles=None, **arguments):
    return DetectionDataModule(f"{folder}/boxes.csv", f"{folder}/images", tiles=tiles or Tiles(64), **BANDS | arguments)


def pixels_seen(loader, mask="pixel_mask"):
    """Return the (scene, row, column) of each real pixel that a loader gives, from the pixels themselves."""
    found = [(batch.images * 4096).round().long().movedim(1, 3)[getattr(batch, mask)] for batch in loader]
    return torch.cat(found)[:, [2, 0, 1]].numpy() - [1, 0, 0]


def as_keys(pixels):
    return pixels @ [1 << 40, 1 << 20, 1]
