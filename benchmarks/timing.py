"""Time contenders in turn, so that a machine's changing speed falls on all alike."""

import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

RATIOS: dict[tuple[str, str], float] = {}
"""For each reported title and contender of ours, its rate over the fastest peer's."""


def race(
    contenders: Mapping[str, Callable[[], int]],
    rounds: int = 5,
    warm_up: bool = True,
    clock: Callable[[], float] = time.perf_counter,
    pause: float = 0,
) -> dict[str, float]:
    """Return each contender's median rate. A contender does one run, such as an epoch, and returns how much it did.

    ``pause`` is the seconds before each run, in which the last contender's prefetching ends. Ours then do an
    untimed run directly before the timed one, so that they gain nothing from the pause.
    """
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        for name, run in contenders.items():
            time.sleep(pause)
            if pause and name.startswith("kit"):
                run()
            start = clock()
            done = run()
            if number >= 0:
                rates[name].append(done / (clock() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def first_epochs(
    epochs: Mapping[str, Callable[[], Iterable]], describe: Callable[[Iterable], Any], samples: int
) -> tuple[dict[str, Any], dict[str, float]]:
    """Run each contender's first epoch, which starts its workers. Return what describes its batches, and its rate."""
    found, rates = {}, {}
    for name, epoch in epochs.items():
        start = time.perf_counter()
        found[name] = describe(epoch())
        rates[name.replace("later epochs", "filling the cache")] = samples / (time.perf_counter() - start)
    return found, rates


def report(title: str, rates: Mapping[str, float], unit: str = "samples/s", limits: tuple[str, ...] = ()) -> None:
    """Print rates beside the fastest peer's. Names that start with "kit" are ours; ``limits`` are not peers."""
    peers = [rate for name, rate in rates.items() if not name.startswith("kit") and name not in limits]
    RATIOS.update(
        {(title, name): rate / max(peers) for name, rate in rates.items() if peers and name.startswith("kit")}
    )
    print(f"\n{title}")
    for name, rate in rates.items():
        print(f"  {name:<56}{rate:>14,.0f} {unit}" + (f"{rate / max(peers):>8.2f}x" if peers else ""), flush=True)


def report_own_transforms(title: str, rates: dict[str, float], libraries: tuple[str, ...], peer: str) -> None:
    """Take the rates with each library's transforms out of ``rates``, and print them beside a peer's with the same."""
    for library in libraries:
        ours, theirs = f"kit, {library}, later epochs", peer.format(library)
        if (rate := rates.pop(ours, None)) and theirs in rates:
            report(f"{title}, the same {library} transforms", {ours: rate, theirs: rates[theirs]})


def check_comparable(found: Mapping[str, np.ndarray]) -> None:
    """Stop unless the statistics of every contender's output are within 12% of the first one's."""
    for name, values in found.items():
        if not np.allclose(values, next(iter(found.values())), rtol=0.12):
            raise SystemExit(f"The output of {name} is not comparable: {found}")


def run(name: str, arguments: list[str]) -> dict[tuple[str, str], float]:
    """Run one benchmark as its own command would, and return its `RATIOS`."""
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [name, *arguments]
    importlib.import_module(f"benchmarks.{name}").main()
    return RATIOS
