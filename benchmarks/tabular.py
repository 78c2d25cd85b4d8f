"""Tables: shuffled rows a second, the time from a CSV file to the first batch, and training beyond memory.

python -m benchmarks.tabular epochs|trainer|first-batch|large [--rows N ...] [FILE --target COLUMN]
"""

import argparse
import functools
import itertools
import logging
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from sklearn import compose, impute, pipeline, preprocessing
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import race, report
from lightning_data_kit import TabularDataModule

LEAST_ROWS_TIMED = 2_000_000
MEMORY_CAP = 2 << 30
DEFAULT_ROWS = {
    "epochs": [10**4, 10**5, 10**6],
    "trainer": [10**5],
    "first-batch": [5 * 10**6],
    "large": [5 * 10**7],
}


def generated(rows: int, numeric: int, categorical: int, seed: int = 0) -> pd.DataFrame:
    """Make a table whose first column has missing values, and whose target follows from two columns."""
    rng = np.random.default_rng(seed)
    columns: dict[str, Any] = {f"x{i}": rng.standard_normal(rows, np.float32).round(4) for i in range(numeric)}
    for i in range(categorical):
        values = [f"v{value}" for value in range(4 * 2**i)]
        columns[f"c{i}"] = pd.Categorical.from_codes(rng.integers(len(values), size=rows), values)
    columns["y"] = (columns["x1"] + (columns["c0"].codes > 1) > 0.5).astype(np.int64)
    columns["x0"][rng.random(rows) < 0.05] = np.nan
    return pd.DataFrame(columns, copy=False)


def write(path: str, rows: int) -> None:
    """Write a CSV or Parquet file of 16 numeric columns, 4 of words, and a target."""
    parts = (pa.table(generated(min(rows - start, 10**6), 16, 4, start)) for start in range(0, rows, 10**6))
    first = next(parts)
    if path.endswith(".csv"):
        writer = pyarrow.csv.CSVWriter(path, first.schema, write_options=pyarrow.csv.WriteOptions(quoting_style="none"))
    else:
        writer = pyarrow.parquet.ParquetWriter(path, first.schema)
    with writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)


def draining(epoch: Callable[[], Iterable[Any]], least: int, most: float = np.inf) -> Callable[[], int]:
    """Return a run of whole epochs up to at least so many rows, or of part of one up to the most."""

    def run() -> int:
        done = 0
        while done < least:
            for numeric, _, _ in epoch():
                if (done := done + numeric.shape[0]) >= most:
                    return done
        return done

    return run


def peers(numeric: torch.Tensor, categorical: torch.Tensor, target: torch.Tensor, size: int) -> dict[str, Any]:
    """Return an epoch of each peer, over tensors that are already encoded."""
    import torch_frame
    from tensordict import TensorDict

    rows = TensorDict({"numeric": numeric, "categorical": categorical, "target": target}, [len(target)])
    features = {torch_frame.numerical: numeric, torch_frame.categorical: categorical}
    names = {kind: [f"{kind}{i}" for i in range(values.shape[1])] for kind, values in features.items()}
    frame = torch_frame.TensorFrame(features, names, target)

    def by_hand() -> Iterator[Any]:
        for ids in torch.randperm(len(target)).split(size):
            yield numeric.index_select(0, ids), categorical.index_select(0, ids), target.index_select(0, ids)

    def tensordict() -> Iterator[Any]:
        for ids in torch.randperm(len(target)).split(size):
            batch = rows[ids]
            yield batch["numeric"], batch["categorical"], batch["target"]

    def pytorch_frame() -> Iterator[Any]:  # its own DataLoader is slower than this
        for ids in torch.randperm(len(target)).split(size):
            batch = frame[ids]
            yield batch.feat_dict[torch_frame.numerical], batch.feat_dict[torch_frame.categorical], batch.y

    plain = DataLoader(TensorDataset(numeric, categorical, target), size, shuffle=True)
    return {
        "randperm + index_select": draining(by_hand, LEAST_ROWS_TIMED),
        "tensordict": draining(tensordict, LEAST_ROWS_TIMED // 2),
        "pytorch-frame": draining(pytorch_frame, LEAST_ROWS_TIMED // 2),
        "TensorDataset in a DataLoader": draining(plain.__iter__, 50_000, max(50_000, len(target) // 40)),
    }


def epochs(data: Any, target: str, rounds: int) -> None:
    module = TabularDataModule(data, target, val=None)
    tensors = module.encoder.encode(data)
    labels = torch.cat([batch.target for batch in module.train_dataloader()])
    for size in (256, 4096):
        module.batch_size = size
        ours = draining(module.train_dataloader().__iter__, LEAST_ROWS_TIMED)
        rates = race({"kit": ours, **peers(tensors.numeric, tensors.categorical, labels, size)}, rounds)
        report(f"{len(labels):,} rows, batches of {size:,}", rates, "rows/s")


class Linear(pl.LightningModule):
    """A model so small that the loader shows."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(inputs, classes)

    def training_step(self, batch: Any) -> torch.Tensor:
        numeric, _, target = batch
        return torch.nn.functional.cross_entropy(self.layer(numeric), target)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(data: Any, target: str, rounds: int) -> None:
    """Time whole fits, beside a list of finished batches, which costs nothing to load."""
    module = TabularDataModule(data, target, val=None)
    tensors = [torch.cat(field) for field in zip(*module.train_dataloader(), strict=True)]

    def fit(loader: Any) -> int:
        quiet: dict[str, Any] = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
        pl.Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False, **quiet).fit(model, loader)
        return 3 * len(tensors[0])

    model = Linear(module.num_numeric, module.num_classes)
    for size in (256, 4096):
        module.batch_size = size
        loaders = {
            "kit": module,
            "TensorDataset in a DataLoader": DataLoader(TensorDataset(*tensors), size, shuffle=True),
            "batches made beforehand": DataLoader(list(map(tuple, module.train_dataloader())), None),
        }
        rates = race({name: functools.partial(fit, loader) for name, loader in loaders.items()}, rounds)
        report(
            f"Trainer.fit, {len(tensors[0]):,} rows, batches of {size:,}", rates, "rows/s", ("batches made beforehand",)
        )


def with_kit(path: str, target: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        next(iter(TabularDataModule(path, target, batch_size=256, cache=cache).train_dataloader()))


def with_scikit_learn(path: str, target: str, fill: bool) -> None:
    words = pd.read_csv(path, nrows=1000).select_dtypes(exclude="number").columns
    table = pd.read_csv(path, dtype=dict.fromkeys(words, "category"))
    table = table[np.random.default_rng(0).random(len(table)) >= 0.2]
    labels = torch.tensor(pd.factorize(table.pop(target))[0])
    filling = impute.SimpleImputer(strategy="median", add_indicator=True, copy=False)
    codes = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, dtype=np.int64)
    numbers = pipeline.make_pipeline(*[filling] * fill, preprocessing.StandardScaler(copy=False))
    steps = [("numbers", numbers, table.columns.drop(words)), ("codes", codes, words)]
    encoded = torch.from_numpy(compose.ColumnTransformer(steps).fit_transform(table))
    numeric, categorical = encoded.tensor_split([encoded.shape[1] - len(words)], 1)
    ids = torch.randperm(len(labels))[:256]
    numeric.float()[ids], categorical.long()[ids], labels[ids]


def peak_memory() -> float:
    """Return this process's most resident GiB. The figure of ``getrusage`` is inherited from the parent."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**20


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measured(name: str, work: Callable[..., None], *arguments: Any) -> None:
    logging.disable(logging.INFO)
    start, before = time.perf_counter(), peak_memory()
    work(*arguments)
    seconds, peak = time.perf_counter() - start, peak_memory()
    print(f"  {name:<32}{seconds:>6.1f} s{peak:>6.2f} GiB at peak, {before:.2f} of it for imports", flush=True)


def first_batch(path: str, target: str) -> None:
    in_new_process(measured, "kit, with an empty cache", with_kit, path, target)
    in_new_process(measured, "pandas + ColumnTransformer", with_scikit_learn, path, target, True)
    in_new_process(measured, "the same without imputing", with_scikit_learn, path, target, False)


def large(path: str, target: str) -> None:
    os.environ["MIMALLOC_ARENA_RESERVE"] = "64MiB"  # Arrow's allocator would reserve half of the cap at once
    with tempfile.TemporaryDirectory() as cache:
        in_new_process(train_under_cap, path, target, cache)


def train_under_cap(path: str, target: str, cache: str) -> None:
    """Train a linear model for one epoch with little private memory, and count the rows that it saw."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    start = time.perf_counter()
    module = TabularDataModule(path, target, batch_size=4096, cache=cache)
    loader = module.train_dataloader()
    next(iter(loader))
    print(f"first batch after {time.perf_counter() - start:.1f} s", flush=True)
    model = torch.nn.Linear(module.num_numeric, module.num_classes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = np.zeros(len(loader.dataset) + len(module.val_dataloader().dataset), bool)
    for name, batches in (("train", loader), ("val", module.val_dataloader())):
        start, rows, right = time.perf_counter(), 0, 0
        for batch in batches:
            scores = model(batch.numeric)
            if name == "train":
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, batch.target).backward()
                optimizer.step()
            seen[batch.ids.numpy()] = True
            rows, right = rows + len(scores), right + int((scores.argmax(1) == batch.target).sum())
        print(f"{name}: {rows:,} rows in {time.perf_counter() - start:.1f} s, {right / rows:.1%} right", flush=True)
    print(f"{np.count_nonzero(seen):,} of {len(seen):,} rows seen; {peak_memory():.2f} GiB resident at peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=DEFAULT_ROWS)
    parser.add_argument("path", nargs="?", help="a table with classes to predict; generated ones by default")
    parser.add_argument("--target", default="y")
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=3, help="for epochs and trainer")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for rows in [0] if options.path else options.rows or DEFAULT_ROWS[options.what]:
        if in_memory := {"epochs": epochs, "trainer": trainer}.get(options.what):
            in_memory(options.path or generated(rows, 32, 8), options.target, options.rounds)
            continue
        from_file, suffix = (large, "parquet") if options.what == "large" else (first_batch, "csv")
        with tempfile.TemporaryDirectory() as folder:
            if not (path := options.path):
                write(path := f"{folder}/{rows}-rows.{suffix}", rows)
            print(f"\n{os.path.basename(path)}, {os.path.getsize(path) / 1e6:,.0f} MB", flush=True)
            from_file(path, options.target)


if __name__ == "__main__":
    main()
