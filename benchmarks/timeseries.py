"""Forecasting windows against a bare unfold and index loop, DatasetDataModule and pytorch-forecasting, and set-up time.

Run as ``python -m benchmarks.timeseries [epochs] [setup]``. pytorch-forecasting is timed if it is installed.
"""

import argparse
import functools
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

from benchmarks.timing import race, report
from lightning_data_kit import DatasetDataModule, TimeSeriesDataModule

SLOW_WINDOWS = 5_000
"""How many windows a round takes of the contenders that make them one at a time."""


def panel(series: int, steps: int, known: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = {name: rng.standard_normal(series * steps, np.float32) for name in ["y", *known_names(known)]}
    return pd.DataFrame({"id": np.repeat(np.arange(series), steps), "t": np.tile(np.arange(steps), series), **columns})


def known_names(count: int) -> list[str]:
    return [f"x{number}" for number in range(count)]


class Unfolded(Dataset):
    """What people write by hand: no masks, codes or scaling. Its three tensors are views of one gathered window."""

    def __init__(self, frame: pd.DataFrame, history: int, horizon: int) -> None:
        values = torch.tensor(np.ascontiguousarray(frame.drop(columns=["id", "t"])))
        self.history, self.windows = history, values.unfold(0, history + horizon, 1).mT
        self.starts = torch.tensor(np.flatnonzero(frame["t"] <= frame["t"].max() + 1 - history - horizon))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> tuple[torch.Tensor, ...]:
        window = self.windows[self.starts[index]]
        return window[..., : self.history, :], window[..., self.history :, 1:], window[..., self.history :, 0]

    def batches(self, batch_size: int) -> Iterator[tuple[torch.Tensor, ...]]:
        for starts in self.starts[torch.randperm(len(self))].split(batch_size):
            window = self.windows[starts]
            yield window[:, : self.history], window[:, self.history :, 1:], window[:, self.history :, 0]


def forecasting_loader(frame: pd.DataFrame, known: int, history: int, horizon: int, batch_size: int) -> Iterable[Any]:
    from pytorch_forecasting import TimeSeriesDataSet
    from pytorch_forecasting.data import TorchNormalizer

    dataset = TimeSeriesDataSet(
        frame,
        time_idx="t",
        target="y",
        group_ids=["id"],
        max_encoder_length=history,
        max_prediction_length=horizon,
        time_varying_unknown_reals=["y"],
        time_varying_known_reals=known_names(known),
        target_normalizer=TorchNormalizer(),  # its fastest: the default fits a scale to each window
    )
    return dataset.to_dataloader(batch_size=batch_size)


def count(batches: Callable[[], Iterable[Any]], steps: int | None = None) -> int:
    return sum(len(target) for _, _, target in itertools.islice(batches(), steps))


def epochs(options: argparse.Namespace, known: int) -> None:
    frame, shape = panel(options.series, options.steps, known), {"history": options.history, "horizon": options.horizon}
    by_hand, size = Unfolded(frame, **shape), options.batch_size
    arguments = {"val": None, "batch_size": size, "num_workers": 0}
    module = TimeSeriesDataModule(frame, "t", "y", "id", known=known_names(known), **shape, **arguments)
    assert len(module.indices()) == len(by_hand)
    few, generic = max(SLOW_WINDOWS // size, 1), DatasetDataModule(by_hand, **arguments)
    contenders = {
        "unfold and index": functools.partial(count, functools.partial(by_hand.batches, size)),
        "DatasetDataModule": functools.partial(count, generic.train_dataloader().__iter__, few),
        "kit": functools.partial(count, module.train_dataloader().__iter__),
    }
    if importlib.util.find_spec("pytorch_forecasting"):
        loader = forecasting_loader(frame, known, batch_size=size, **shape)
        contenders["pytorch-forecasting"] = lambda: sum(len(y[0]) for _, y in itertools.islice(loader, few // 2 + 1))
    title = f"{len(by_hand):,} windows of {options.history} + {options.horizon} steps, {known} known, batches of {size}"
    report(title, race(contenders, options.rounds), "windows/s")


def setup(options: argparse.Namespace) -> None:
    frame = panel(options.setup_series, 100, 1).sample(frac=1, random_state=0)
    frame["t"] = np.datetime64("2024-01-01", "us") + frame["t"].to_numpy() * np.timedelta64(1, "D")
    start, cpu = time.perf_counter(), time.process_time()
    module = TimeSeriesDataModule(frame, "t", "y", "id", history=28, horizon=7, known=["x0"], scale_per_series=True)
    next(iter(module.train_dataloader()))
    print(
        f"\n{len(frame):,} shuffled rows of {options.setup_series:,} series to the first batch: "
        f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["epochs", "setup"])
    parser.add_argument("--known", type=int, nargs="+", default=[0, 4], help="numbers of known columns to run with")
    sizes = {"series": 100, "steps": 2000, "history": 168, "horizon": 24, "batch-size": 256, "setup-series": 100_000}
    for name, default in {**sizes, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for known in options.known if "epochs" in options.parts else []:
        epochs(options, known)
    if "setup" in options.parts:
        setup(options)


if __name__ == "__main__":
    main()
