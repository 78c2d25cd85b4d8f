"""Give the CPU time of ``check`` and ``preview`` in one process, with set-up, and the size of the report's page."""

import argparse
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

import lightning_data_kit as kit

Make = Callable[..., kit.DataModule]


def boxes(folder: Path, count: int) -> Make:
    return functools.partial(kit.DetectionDataModule, kit.toy.shapes(folder, count, 64), image_size=64)


def masks(folder: Path, count: int) -> Make:
    paths = sorted(kit.toy.shapes(folder, count, 64).with_name("images").iterdir())
    samples = ({"image": path, "mask": kit.read_image(path)[..., 0] // 128} for path in paths)
    kit.write_shards(samples, folder / "shards")
    return functools.partial(kit.SegmentationDataModule, folder / "shards", image_size=64)


def rows(folder: Path, count: int) -> Make:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(count, 20))).add_prefix("x").assign(y=rng.integers(2, size=count))
    table.to_parquet(folder / "rows.parquet")
    return functools.partial(kit.TabularDataModule, folder / "rows.parquet", "y")


def wide(folder: Path, count: int) -> Make:
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(count, 2000)).astype("f4")).add_prefix("x")
    table.assign(y=[f"class {row % 1000}" for row in range(count)]).to_parquet(folder / "rows.parquet")
    return functools.partial(kit.TabularDataModule, folder / "rows.parquet", "y", task="classification", stratify=True)


def classes(folder: Path, count: int) -> Make:
    paths = sorted(kit.toy.shapes(folder, count, 64).with_name("images").iterdir())
    table = pd.DataFrame(
        {"image": [path.name for path in paths], "label": [f"class {row % 1000}" for row in range(count)]}
    )
    table.to_csv(folder / "classes.csv", index=False)
    return functools.partial(kit.ImageClassificationDataModule, folder / "classes.csv", image_size=64, stratify=True)


def texts(folder: Path, count: int) -> Make:
    pd.DataFrame({"text": _sentences(count), "y": np.arange(count) % 2}).to_parquet(folder / "texts.parquet")
    return functools.partial(kit.TextDataModule, folder / "texts.parquet", "text", "y")


def lines(folder: Path, count: int) -> Make:
    (folder / "lines.txt").write_text("\n".join(_sentences(count)))
    return functools.partial(kit.LanguageModelDataModule, folder / "lines.txt", 128)


def tensors(folder: Path, count: int) -> Make:
    return functools.partial(kit.DatasetDataModule, _pairs(count))


def stream(folder: Path, count: int) -> Make:
    train, val = _pairs(count - count // 5), _pairs(count // 5)
    return functools.partial(kit.StreamDataModule, lambda: iter(train), val=lambda: iter(val))


CASES = {
    "JPEGs of 64 pixels with boxes": (boxes, 1_000),
    "the same with masks, in shards": (masks, 1_000),
    "the same in 1,000 classes": (classes, 2_000),
    "rows of 21 columns": (rows, 100_000),
    "rows of 2,001 columns": (wide, 2_000),
    "texts of 40 tokens": (texts, 10_000),
    "lines of running text": (lines, 10_000),
    "samples of a dataset": (tensors, 5_000),
    "samples of a stream": (stream, 5_000),
}


def _sentences(count: int) -> list[str]:
    words = np.array([f"w{number}" for number in range(5_000)], object)
    return list(map(" ".join, np.random.default_rng(0).choice(words, (count, 40))))


def _pairs(count: int) -> TensorDataset:
    return TensorDataset(torch.rand(count, 32), torch.arange(count) % 2)


def _timed(make: Make, method: str, folder: Path) -> tuple[float, Any]:
    os.environ["LDK_CACHE_DIR"] = str(folder / method)  # so that nothing has been scanned
    started = time.process_time()
    result = getattr(make(num_workers=0), method)()
    return time.process_time() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    scale = parser.parse_args().scale
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    print(f"{'':44}{'check':>10}{'preview':>10}{'page':>10}")
    for name, (generate, small) in CASES.items():
        for count in (int(small * scale), int(10 * small * scale)):
            with tempfile.TemporaryDirectory() as folder:
                make = generate(Path(folder), count)
                (check, report), (preview, _) = (_timed(make, method, Path(folder)) for method in ("check", "preview"))
            size = len(report.to_html().encode()) / 1000
            print(f"{count:>10,} {name:<33}{check:>8.2f} s{preview:>8.2f} s{size:>7.0f} kB", flush=True)


if __name__ == "__main__":
    main()
