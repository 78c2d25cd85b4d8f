"""The overview of where boxes lie, and what shape they are."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.images.overview import aspect_ratios
from lightning_data_kit.inspection.figures import Figure, Heatmap
from lightning_data_kit.inspection.overview import distribution, number
from lightning_data_kit.vision.resampling import Size

_CELLS = 20


def box_figures(boxes: Mapping[str, list[NDArray]], sizes: Mapping[str, list[Size]]) -> list[Figure]:
    """Show each split's boxes, given each image's as xyxy in fractions of its size."""
    counts = {split: list(map(len, own)) for split, own in boxes.items()}
    rows = {split: np.concatenate([np.empty((0, 4)), *own]) for split, own in boxes.items()}
    if not len(pooled := np.concatenate(list(rows.values()))):
        return []
    pixels = {
        split: (own[:, 2:] - own[:, :2])[:, ::-1]
        * np.repeat(np.reshape(sizes[split], (-1, 2)), counts[split] or 0, axis=0)
        for split, own in rows.items()
    }
    pixels = {split: own[own.min(axis=1) > 0] for split, own in pixels.items()}
    roots = {split: np.log2(own.prod(axis=1)) / 2 for split, own in pixels.items()}
    centers, sides = (pooled[:, :2] + pooled[:, 2:]) / 2, pooled[:, 2:] - pooled[:, :2]
    reach = float(np.ceil(np.quantile(sides.max(axis=1), 0.99) * 20).clip(1, 20) / 20)
    ends, relative = ("0", f"{reach:.0%}"), "All splits, relative to the image."
    return [
        Heatmap("Centers in the image", _grid(centers).tolist(), ("left", "right"), ("top", "bottom"), "All splits."),
        Heatmap("Width (x) and height (y)", _grid(sides / reach)[::-1].tolist(), ends, ends[::-1], relative),
        distribution("Boxes per image", counts),
        distribution("Size in pixels (square root of the area)", roots, lambda logarithm: number(2**logarithm)),
        aspect_ratios(pixels),
    ]


def _grid(points: NDArray) -> NDArray[np.int64]:
    x, y = points.clip(0, 1).T
    return np.histogram2d(y, x, _CELLS, [(0, 1), (0, 1)])[0].astype(np.int64)
