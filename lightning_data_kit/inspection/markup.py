"""Draw each shape of the overview as HTML and inline SVG. Whatever comes from the data goes through `text`."""

import base64
import html
import math
from collections.abc import Iterable, Sequence

import numpy as np

from lightning_data_kit.engine.wording import printable
from lightning_data_kit.inspection.figures import Bars, Figure, Gallery, Heatmap, Histogram, Lines
from lightning_data_kit.inspection.overview import number, share

_ROWS_OPEN, _MOST_ROWS = 12, 1000
_LABEL = 120  # characters
_STYLES = {"train": "s0", "val": "s1", "test": "s2"}


def text(value: object, most: int | None = None) -> str:
    """Return a value as HTML that shows it, or its first characters."""
    whole = printable(value)
    return html.escape(whole if most is None or len(whole) <= most else whole[:most] + "…")


def image(jpeg: bytes, name: str) -> str:
    """Return a thumbnail that holds its own pixels."""
    return f'<img alt="" title="{text(name)}" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'


def quote(excerpt: str) -> str:
    """Return a sample's text, in its own direction."""
    return f'<blockquote dir="auto">{text(excerpt)}</blockquote>'


def swatch(split: str) -> str:
    """Return a split's name after its color."""
    return f'<span class="key {_style(split)}">{text(split)}</span>'


def folded(summary: str, content: str) -> str:
    """Return what opens on a click."""
    return f"<details><summary>{summary}</summary>{content}</details>"


def drawn(figure: Figure) -> str:
    """Return a figure with its title and note."""
    match figure:
        case Bars():
            style, body = "bars", _bars(figure)
        case Histogram():
            style, body = "histogram", _histogram(figure)
        case Heatmap():
            style, body = "heatmap", _heatmap(figure)
        case Lines():
            style, body = "lines", _lines(figure)
        case Gallery() if any(sample.thumbnails for sample in figure.samples):
            tiles = (image(jpeg, sample.text) for sample in figure.samples for jpeg in sample.thumbnails)
            style, body = "gallery", f"<div>{''.join(tiles)}</div>"
        case Gallery():
            style, body = "texts", "".join(quote(sample.text) for sample in figure.samples)
    title = f'<h3 title="{text(figure.title, 4 * _LABEL)}">{text(figure.title, _LABEL)}</h3>' if figure.title else ""
    note = f'<p class="note">{text(figure.note)}</p>' if figure.note else ""
    return f'<article class="{style}">{title}{body}{note}</article>'


def _style(split: str) -> str:
    return next((_STYLES[word] for word in split.split("/") if word in _STYLES), "s3")


def _bars(bars: Bars) -> str:
    """Draw shares of each split, so that splits of different sizes can be compared."""
    totals = bars.totals or {split: sum(counts) for split, counts in bars.counts.items()}
    top = max(max(counts, default=0) / (totals[split] or 1) for split, counts in bars.counts.items()) or 1

    def cell(split: str, count: int) -> str:
        own = count / (totals[split] or 1)
        shown = f"{count:,}" if count < 1e6 else f"{count / 1e6:,.1f}M"
        return f'<td class="{_style(split)}" style="--w:{own / top:.1%}"><b>{share(own)}</b> {shown}'

    rows = [
        f"<tr><th>{text(label, _LABEL)}" + "".join(cell(split, own[row]) for split, own in bars.counts.items())
        for row, label in enumerate(bars.labels[:_MOST_ROWS])
    ]
    head = "<tr><th>" + "".join(f"<th>{swatch(split)}" for split in bars.counts)
    if len(rows) <= 2 * _ROWS_OPEN:
        return f"<table>{head}{''.join(rows)}</table>"
    rest = f"{len(rows) - _ROWS_OPEN:,} more"
    if len(bars.labels) > len(rows):
        rest += f", which leaves out the last {len(bars.labels) - len(rows):,}"
    more = folded(rest, f"<table>{''.join(rows[_ROWS_OPEN:])}</table>")
    return f"<table>{head}{''.join(rows[:_ROWS_OPEN])}</table>{more}"


def _histogram(histogram: Histogram) -> str:
    shares = {split: np.divide(own, sum(own)) for split, own in histogram.counts.items() if sum(own)}
    top, bins = max(own.max() for own in shares.values()), len(next(iter(shares.values())))
    paths = (
        f'<path class="{_style(split)}" d="M0 100{"".join(f"V{100 - 97 * it / top:.0f}h1" for it in own)}V100"/>'
        for split, own in shares.items()
    )
    return _plot(paths, bins, (share(top), "0"), histogram.ticks)


def _lines(lines: Lines) -> str:
    values = np.array(list(lines.values.values()))
    if not len(known := values[np.isfinite(values)]):
        return '<p class="note">No values.</p>'
    low, high, paths = known.min(), known.max(), []
    for split, own in zip(lines.values, 98 - 96 * (values - low) / (high - low or 1), strict=True):
        steps = (
            f"{'L' if x and math.isfinite(own[x - 1]) else 'M'}{x} {y:.1f}h0"  # h0 leaves a dot where a step is alone
            for x, y in enumerate(own)
            if math.isfinite(y)
        )
        paths.append(f'<path class="{_style(split)}" d="{"".join(steps)}"/>')
    return _plot(paths, max(values.shape[1] - 1, 1), (number(high), number(low)), lines.ticks)


def _heatmap(heatmap: Heatmap) -> str:
    counts = np.array(heatmap.counts)
    shades, height = np.sqrt(counts / max(counts.max(), 1)), 100 / len(counts)
    cells = (
        f'<rect x="{x}" y="{y * height:g}" width="1" height="{height:g}" opacity="{shades[y, x]:.2f}"/>'
        for y, x in np.argwhere(counts)
    )
    return _plot(cells, counts.shape[1], heatmap.down, heatmap.across)


def _plot(marks: Iterable[str], width: int, down: Sequence[str], across: Sequence[str]) -> str:
    """Frame some marks. The axes are HTML, so that their text keeps its size at any width."""
    y, x = ("".join(f"<span>{text(tick)}</span>" for tick in ticks) for ticks in (down, across))
    drawing = f'<svg viewBox="0 0 {width} 100" preserveAspectRatio="none">{"".join(marks)}</svg>'
    return f'<div class="plot"><div class="y">{y}</div>{drawing}<div class="x">{x}</div></div>'
