"""The overview of images' sizes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from lightning_data_kit.inspection.figures import Figure
from lightning_data_kit.inspection.overview import FEW_VALUES, commonest, distribution
from lightning_data_kit.vision.resampling import Size


def size_figures(sizes: Mapping[str, list[Size]]) -> list[Figure]:
    """Show the commonest sizes and, if there are more, how widths and heights spread."""
    tallies = {
        split: Counter(f"{width} \N{MULTIPLICATION SIGN} {height}" for height, width in own)
        for split, own in sizes.items()
    }
    if len(set().union(*tallies.values())) <= FEW_VALUES:
        return [commonest("Width and height in pixels", tallies)]
    arrays = {split: np.reshape(own, (-1, 2)) for split, own in sizes.items()}
    return [
        distribution("Width in pixels", {split: own[:, 1] for split, own in arrays.items()}),
        distribution("Height in pixels", {split: own[:, 0] for split, own in arrays.items()}),
        aspect_ratios(arrays),
    ]


def aspect_ratios(sizes: Mapping[str, np.ndarray]) -> Figure:
    """Show (height, width) rows on a scale on which wide and tall are alike."""
    ratios = {split: np.log2(own[:, 1] / own[:, 0]).round(3) for split, own in sizes.items()}
    return distribution("Aspect ratio, width to height", ratios, _ratio)


def _ratio(logarithm: float) -> str:
    return f"{2**logarithm:.3g}:1" if logarithm >= 0 else f"1:{2**-logarithm:.3g}"
