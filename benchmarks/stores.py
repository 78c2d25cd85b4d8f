"""CPU time for each detection sample from a folder, shards, Parquet and a Hugging Face dataset, in one process."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import datasets

from lightning_data_kit import DetectionDataModule
from lightning_data_kit.cli import main as ldk
from lightning_data_kit.engine.run import run_of


def stores_of(annotations: str, folder: Path) -> dict[str, object]:
    """Return the same data in each store."""
    ldk(["shard", annotations, str(folder / "shards")])
    source = run_of(DetectionDataModule(annotations, val=None)).source("train")
    rows = []
    for index in range(len(source)):
        fields = source.fields(index)
        objects = {"bbox": fields["boxes"].tolist(), "label": fields["labels"].tolist()}
        rows.append({"image": source.image_bytes(index), "objects": objects})
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(folder / "a.parquet", batch_size=100)
    return {"folder": annotations, "shards": folder / "shards", "Parquet": folder / "a.parquet", "Dataset": dataset}


def main() -> None:
    """Print the median of some interleaved epochs, after a first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stores = stores_of(args.annotations, Path(folder))
        for cache in (False, "auto"):
            settings = {"val": None, "image_size": 512, "batch_size": 16, "num_workers": 0, "cache": cache}
            loaders = {name: DetectionDataModule(data, **settings).train_dataloader() for name, data in stores.items()}
            times: dict[str, list[float]] = {name: [] for name in loaders}
            for _ in range(args.epochs + 1):
                for name, loader in loaders.items():
                    start = time.process_time()
                    count = sum(len(batch.ids) for batch in loader)
                    times[name].append(1000 * (time.process_time() - start) / count)
            print(f"{cache=}:", ", ".join(f"{name} {statistics.median(ms[1:]):.2f} ms" for name, ms in times.items()))


if __name__ == "__main__":
    main()
