"""Time random windows of tiled 4-band 16-bit GeoTIFFs with masks, against a DataLoader over rasterio's open files.

Both give float32 batches of [B, 4, 512, 512] from 0 to 1, with int64 masks. The peer needs ``pip install rasterio``.
"""

import argparse
import functools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
import tifffile
import torch
from rasterio.windows import Window
from torch.utils.data import DataLoader, Dataset

from benchmarks.timing import check_comparable, race, report
from lightning_data_kit import SegmentationDataModule, Tiles

SIDE, WHITE, BATCH_SIZE = 512, 10_000, 8


def write_scenes(folder: Path, count: int, side: int, compression: str) -> None:
    """Write smooth fields with a sensor's noise, in blocks of 256 px."""
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for scene in range(count):
        rng = np.random.default_rng(scene)
        image = cv2.resize(rng.integers(500, 6000, (side // 64, side // 64, 4), np.uint16), (side, side))
        mask = (image[..., 0] // 1200).astype(np.uint8)
        image += rng.integers(0, 64, image.shape, np.uint16)
        layout = {"tile": (256, 256), "compression": compression, "photometric": "minisblack"}
        tifffile.imwrite(folder / f"images/{scene}.tif", image, planarconfig="contig", **layout)
        tifffile.imwrite(folder / f"masks/{scene}.tif", mask, **layout)


class RasterioWindows(Dataset):
    """Each worker keeps its files open, with a GDAL block cache of so many bytes or of GDAL's default size."""

    def __init__(self, folder: Path, scenes: int, per_image: int, cache: int | None) -> None:
        self.folder, self.scenes, self.per_image, self.cache = folder, scenes, per_image, cache
        self.files: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.scenes * self.per_image

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.files and self.cache is not None:  # for the whole process, so --workers 0 limits both peers
            rasterio.env.set_gdal_config("GDAL_CACHEMAX", self.cache)
        image, mask = (self._opened(f"{kind}/{index % self.scenes}.tif") for kind in ("images", "masks"))
        window = Window(*torch.randint(image.width - SIDE + 1, (2,)).tolist(), SIDE, SIDE)
        pixels = torch.from_numpy(image.read(window=window).astype(np.float32)).div_(WHITE).clamp_(0, 1)
        return pixels, torch.from_numpy(mask.read(1, window=window)).long()

    def _opened(self, name: str) -> Any:
        if name not in self.files:
            self.files[name] = rasterio.open(self.folder / name)
        return self.files[name]


def epoch(loader: Iterable[Any]) -> int:
    return sum(len(images) for images, _ in loader)


def loaders_of(folder: Path, options: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    def kit(cache: Any) -> Any:
        return SegmentationDataModule(
            images=folder / "images",
            masks=folder / "masks",
            tiles=Tiles(SIDE, per_image=options.per_image),
            channels="all",
            value_range=(0, WHITE),
            num_classes=6,
            val=None,
            batch_size=BATCH_SIZE,
            num_workers=options.workers,
            cache=cache,
        ).train_dataloader()

    def peer(cache: int | None) -> DataLoader:
        windows = RasterioWindows(folder, options.scenes, options.per_image, cache)
        return DataLoader(
            windows, BATCH_SIZE, True, num_workers=options.workers, persistent_workers=options.workers > 0
        )

    return {
        "kit, no cache": functools.partial(kit, False),
        "rasterio, 16 MB of block cache": functools.partial(peer, 16 << 20),
        "kit, later epochs": functools.partial(kit, "auto"),
        "rasterio, GDAL's default block cache, later epochs": functools.partial(peer, None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=4)
    parser.add_argument("--side", type=int, default=4096)
    parser.add_argument("--per-image", type=int, default=96)
    parser.add_argument("--compression", default="zlib", choices=["zlib", "lzw", "zstd", "none"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["LDK_CACHE_DIR"] = f"{temporary}/cache"
        write_scenes(Path(temporary), options.scenes, options.side, options.compression)
        loaders = {name: make() for name, make in loaders_of(Path(temporary), options).items()}
        means = {name: [part.float().mean() for part in next(iter(loader))] for name, loader in loaders.items()}
        check_comparable({name: np.array(own) for name, own in means.items()})
        rates = race(
            {name: functools.partial(epoch, loader) for name, loader in loaders.items()}, options.rounds, pause=0.3
        )
    title = f"{SIDE} px windows of {options.scenes} scenes of {options.side} px, {options.compression}"
    no_cache, peer, later, cached_peer = rates
    report(f"{title}, without a cache", {name: rates[name] for name in (no_cache, peer)})
    report(f"{title}, later epochs", {name: rates[name] for name in (later, peer, cached_peer)})


if __name__ == "__main__":
    main()
