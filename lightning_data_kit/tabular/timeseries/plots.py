"""Line plots of windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw

from lightning_data_kit.engine.wording import printable
from lightning_data_kit.inspection.pictures import INK, PAPER, font
from lightning_data_kit.tabular.columns import Floats

MOST_PLOTS = 12

_WIDTH, _HEIGHT, _ACROSS = 520, 150, 2
_LEFT, _TOP, _MARGIN = 80, 26, 12
_PAST, _TARGET, _HORIZON = (59, 111, 182), (217, 95, 2), (253, 238, 222)


class Plot(NamedTuple):
    """A target over one window, with NaN where it is missing."""

    title: str
    values: Floats
    history: int


def plotted(plots: Sequence[Plot]) -> PIL.Image.Image:
    """Draw plots side by side. ``info["text"]`` holds their titles."""
    page = PIL.Image.new("RGB", (_WIDTH * min(len(plots), _ACROSS), _HEIGHT * -(-len(plots) // _ACROSS)), PAPER)
    for number, plot in enumerate(plots):
        page.paste(_drawn(plot), (number % _ACROSS * _WIDTH, number // _ACROSS * _HEIGHT))
    page.info["text"] = "\n".join(printable(plot.title) for plot in plots)
    return page


def _drawn(plot: Plot) -> PIL.Image.Image:
    """Draw the history and, on a shaded ground, the horizon. No line crosses a missing step."""
    picture = PIL.Image.new("RGB", (_WIDTH, _HEIGHT), PAPER)
    pen, face = PIL.ImageDraw.Draw(picture), font()
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _MARGIN
    x = np.linspace(_LEFT, right, len(plot.values))
    pen.text((_MARGIN, 4), printable(plot.title), INK, face)
    pen.rectangle((x[plot.history - 1 : plot.history + 1].mean(), _TOP, right, bottom), _HORIZON)
    if not len(steps := np.flatnonzero(np.isfinite(plot.values))):
        return picture
    low, high = plot.values[steps].min(), plot.values[steps].max()
    y = bottom - (plot.values - low) / (high - low or 1) * (bottom - _TOP)
    for value, height in ((high, _TOP), (low, bottom - 12)):
        pen.text((_MARGIN, height), f"{value:,.0f}" if 1e3 <= abs(value) < 1e8 else f"{value:.4g}", INK, face)
    for step in steps.tolist():
        color = _PAST if step < plot.history else _TARGET
        pen.ellipse((x[step] - 1, y[step] - 1, x[step] + 1, y[step] + 1), color)
        if step and np.isfinite(y[step - 1]):
            pen.line((x[step - 1], y[step - 1], x[step], y[step]), color)
    return picture
