"""Run the headline benchmarks on generated data, print their tables, and draw the README's chart.

Each one also runs alone, with options and on real data: ``python -m benchmarks.detection --help``.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import matplotlib.pyplot as plt

from benchmarks import timing

RUNS = {"detection": [], "segmentation": [], "tabular": ["epochs", "--rows", "1000000"], "text": []}
# Each bar's label, and words of the title and the contender that it shows.
BARS = [
    ("Detection, 0.25 MP JPEGs, no cache", "540 px JPEGs, 512", "no cache"),
    ("Detection, 0.25 MP JPEGs, later epochs", "540 px JPEGs, 512", "Augment, later"),
    ("Detection, 3 MP JPEGs, no cache", "1900 px JPEGs, 512", "no cache"),
    ("Detection, 3 MP JPEGs, later epochs", "1900 px JPEGs, 512", "Augment, later"),
    ("Segmentation shards, no cache", "Segmentation", "Augment, no cache"),
    ("Segmentation shards, later epochs", "Segmentation", "Augment, later"),
    ("Table, a million rows, batches of 256", "rows, batches of 256", "kit"),
    ("Text, 20 tokens, batches of 256", "of 20 tokens", "kit"),
]


def draw(ratios: dict[tuple[str, str], float], path: str) -> None:
    bars = {
        label: next(ratio for (title, name), ratio in ratios.items() if in_title in title and in_name in name)
        for label, in_title, in_name in BARS
    }
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    axes.bar_label(axes.barh(list(bars), list(bars.values()), 0.65, color="#3b6fb6"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set(xlabel="Speed over the fastest peer in the same run (the line is 1x)", xlim=(0, 1.1 * max(bars.values())))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", default="docs/speed.png")
    chart, ratios = parser.parse_args().chart, {}
    for name, arguments in RUNS.items():  # each in a fresh process, so that none inherits another's threads and memory
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ratios |= pool.submit(timing.run, name, arguments).result()
    draw(ratios, chart)


if __name__ == "__main__":
    main()
