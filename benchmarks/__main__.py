"""Run the headline benchmarks, print their tables, and draw the README's chart. By default the data is generated.

Each one also runs alone, with more options: ``python -m benchmarks.detection --help``.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

from benchmarks import timing


class Bar(NamedTuple):
    """A label, and words of the title and of the contender that it shows."""

    label: str
    title: str
    contender: str


def image_bars(label: str, title: str) -> list[Bar]:
    return [Bar(f"{label}, no cache", title, "no cache"), Bar(f"{label}, later epochs", title, "later epochs")]


def planned(options: argparse.Namespace) -> list[tuple[str, list[str], list[Bar]]]:
    """Return each benchmark's name, arguments and bars."""
    runs = []
    for data in options.detection or ["540", "1900"]:
        name = Path(data).parts[-1 - Path(data).is_file()] if options.detection else f"{data} px JPEGs"
        given = [data, "--samples", "600"] if options.detection else ["--sides", data]
        runs.append(("detection", [*given, "--fuse"], image_bars(f"Detection, {name}", "px, batches of")))
    images, masks = options.segmentation or (None, None)
    given = ["--images", images, "--masks", masks] if images else []
    runs.append(("segmentation", given, image_bars("Segmentation, PNG shards", "a disk")))
    photos = [options.classification] if options.classification else []
    runs.append(
        ("classification", photos, image_bars("ImageNet's crop", "flip, 224 px, batches of 64, 2 workers: later"))
    )
    table = Bar("Table, a million rows, batches of 256", "rows, batches of 256", "kit")
    runs.append(("tabular", ["epochs", "--rows", "1000000"], [table]))
    return [*runs, ("text", [], [Bar("Text, 20 tokens, batches of 256", "of 20 tokens", "kit")])]


def shown_by(bar: Bar, ratios: dict[tuple[str, str], float]) -> float:
    """Return a bar's ratio: against the fastest peer, if several tables have it."""
    tables = {(title, name): ratio for (title, name), ratio in ratios.items() if bar.title in title}
    headline = ((title, name) for title, name in tables if "first epoch" not in title and "the same" not in title)
    return min(tables[title, name] for title, name in headline if bar.contender in name)


def draw(bars: dict[str, float], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    axes.bar_label(axes.barh(list(bars), list(bars.values()), 0.65, color="#3b6fb6"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="#444444", linewidth=1)
    axes.set(xlabel="Speed over the fastest peer in the same run (the line is 1x)", xlim=(0, 1.1 * max(bars.values())))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detection", nargs="+", metavar="ANNOTATIONS")
    parser.add_argument("--segmentation", nargs=2, metavar=("IMAGES", "MASKS"))
    parser.add_argument("--classification", metavar="FOLDER_OF_JPEGS")
    parser.add_argument("--chart", type=Path, default="out/speed.png")
    options, shown = parser.parse_args(), {}
    for name, arguments, bars in planned(options):
        # Each in a fresh process, so that none inherits another's threads and memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ratios = pool.submit(timing.run, name, arguments).result()
        shown |= {bar.label: shown_by(bar, ratios) for bar in bars}
    draw(shown, options.chart)


if __name__ == "__main__":
    main()
