"""Tables: shuffled rows a second, the time from a CSV file to the first batch, and training beyond memory.

python -m benchmarks.tabular quick|epochs|trainer|first-batch|large [--rows N ...] [FILE --target COLUMN]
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
import warnings
from collections.abc import Callable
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

from benchmarks.tabular_peers import BARE, LEAST_ROWS_TIMED, BareLoop, copying, draining, further_peers, peers
from benchmarks.timing import race, report
from lightning_data_kit import TabularDataModule

READY, COPY = "batches made beforehand", "copying the numeric rows alone"
MEMORY_CAP = 2 << 30
DEFAULT_ROWS = {
    "epochs": [10**4, 10**5, 10**6],
    "trainer": [10**5],
    "first-batch": [5 * 10**6],
    "large": [5 * 10**7],
}

Race = Callable[[dict[str, Any]], dict[str, float]]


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


def epochs(data: Any, target: str, timed: Race, all_peers: bool = True) -> None:
    module = TabularDataModule(data, target, val=None)
    tensors = [torch.cat(field) for field in zip(*module.train_dataloader(), strict=True)]
    for size in (256, 4096):
        module.batch_size = size
        runs = {"kit": draining(module.train_dataloader().__iter__, LEAST_ROWS_TIMED), **peers(tensors, size)}
        runs |= further_peers(tensors, size) if all_peers else {COPY: copying(tensors[0])}
        report(f"{len(tensors[0]):,} rows, batches of {size:,}", timed(runs), "rows/s", (COPY,))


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


def trainer(data: Any, target: str, timed: Race, all_peers: bool = True) -> None:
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
            BARE: BareLoop(tensors, size),
            READY: DataLoader(list(map(tuple, module.train_dataloader())), None),
        }
        if all_peers:
            loaders["TensorDataset in a DataLoader"] = DataLoader(TensorDataset(*tensors), size, shuffle=True)
        rates = timed({name: functools.partial(fit, loader) for name, loader in loaders.items()})
        report(f"Trainer.fit, {len(tensors[0]):,} rows, batches of {size:,}", rates, "rows/s", (READY,))


def wide(columns: int, clock: Callable[[], float]) -> None:
    """Time a CSV file of 1,000 rows to its first batch."""
    rng = np.random.default_rng(0)
    numbers = np.array([f"{value:.3f}" for value in rng.normal(size=5000)], object)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/wide.csv", "w") as file:
            print(*(f"x{place}" for place in range(columns)), "y", sep=",", file=file)
            for row in range(1000):
                print(",".join(rng.choice(numbers, columns)), row % 2, sep=",", file=file)
        start, module = clock(), TabularDataModule(path, "y", cache=folder)
        module.indices()
        read = clock() - start
        next(iter(module.train_dataloader()))
        print(f"  {columns:>6,} columns: read in {read:.1f} s, first batch after {clock() - start:.1f} s", flush=True)


def quick(timed: Race, clock: Callable[[], float]) -> None:
    """Time the closest peers at each size, a Trainer, and wide files, in about a minute."""
    for rows in (10**3, *DEFAULT_ROWS["epochs"]):
        epochs(generated(rows, 32, 8), "y", timed, all_peers=False)
    trainer(generated(10**5, 32, 8), "y", timed, all_peers=False)
    print("\nA CSV file of 1,000 rows")
    for columns in (5000, 10_000, 20_000):
        wide(columns, clock)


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
    parser.add_argument("what", choices=["quick", *DEFAULT_ROWS])
    parser.add_argument("path", nargs="?", help="a table with classes to predict; generated ones by default")
    parser.add_argument("--target", default="y")
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=3, help="for quick, epochs and trainer")
    parser.add_argument("--cpu-time", action="store_true", help="for those too: on one thread, for a busy machine")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    timed = functools.partial(race, rounds=options.rounds, clock=clock)
    if options.what == "quick":
        quick(timed, clock)
        return
    for rows in [0] if options.path else options.rows or DEFAULT_ROWS[options.what]:
        if in_memory := {"epochs": epochs, "trainer": trainer}.get(options.what):
            in_memory(options.path or generated(rows, 32, 8), options.target, timed)
            continue
        from_file, suffix = (large, "parquet") if options.what == "large" else (first_batch, "csv")
        with tempfile.TemporaryDirectory() as folder:
            if not (path := options.path):
                write(path := f"{folder}/{rows}-rows.{suffix}", rows)
            print(f"\n{os.path.basename(path)}, {os.path.getsize(path) / 1e6:,.0f} MB", flush=True)
            from_file(path, options.target)


if __name__ == "__main__":
    main()
