"""Planes of pixels beside an image: their resolution, and resampling them on their device."""

import math
from fractions import Fraction

import numpy as np
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.field import Warp
from lightning_data_kit.vision.resampling import Size, scaling

_LEAST_RATIO = 1.1  # nearer sizes suggest a crop
_MOST_VALUES = 1 << 32
_DENOMINATORS = (1, 2, 4, 8, 1 << 16)


def resolution_ratio(own: Size, size: Size) -> float:
    """Return how many times its image's resolution a field has: the simplest ratio that rounding explains."""
    if own == size:
        return 1
    small, large = sorted((own, size), key=math.prod)
    for denominator in _DENOMINATORS:
        ratio = Fraction(max(large), max(small)).limit_denominator(denominator)
        if ratio >= _LEAST_RATIO and all(abs(a - b / ratio) <= 1 for a, b in zip(small, large, strict=True)):
            return float(ratio if own == large else 1 / ratio)
    raise DataError(
        f"it is {own[1]}x{own[0]}, but the image is {size[1]}x{size[0]}. It must show the same area, at the same size "
        "or scaled"
    )


def resampled(planes: torch.Tensor, warp: Warp, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Take planes that cover a warp's canvas, at any resolution, back to its size.

    Returns:
        The planes as float32, and where they lie outside the canvas.
    """
    (height, width), device = warp.size, planes.device
    if math.prod((*planes.shape[:-2], height, width)) > _MOST_VALUES:
        raise DataError(
            f"A prediction of {[*planes.shape[:-2], height, width]} would take too much memory. For tiles, use "
            "batch.within_windows().to_original(...) with batch.windows, or have PredictionWriter stitch them."
        )
    (a, b, left), (c, d, top) = warp.matrix[:2].tolist()
    if (
        (a, b, c, d, left % 1, top % 1) == (1, 0, 0, 1, 0, 0)
        and planes.shape[-2:] == warp.canvas
        and min(left, top) >= 0
    ):
        window = planes[..., int(top) : int(top) + height, int(left) : int(left) + width]
        if window.shape[-2:] == warp.size:  # the very pixels, without the rounding of a resample
            return window.to(torch.float32, copy=True), torch.zeros(warp.size, dtype=torch.bool, device=device)
    to_unit = np.diag([2 / warp.canvas[1], 2 / warp.canvas[0], 1]) @ warp.matrix
    (a, b, c), (d, e, f) = to_unit[:2].tolist()
    x, y = torch.arange(width, device=device) + 0.5, torch.arange(height, device=device)[:, None] + 0.5
    grid = torch.stack([a * x + b * y + c - 1, d * x + e * y + f - 1], dim=-1)
    stacked = planes.reshape(1, -1, *planes.shape[-2:]).float()
    # This is the padding mode "border", which MPS lacks on torch 2.8 and 2.9.
    inside = grid[None].clamp(-1, 1)
    sampled = torch.nn.functional.grid_sample(stacked, inside, mode, "reflection", align_corners=False)
    return sampled.reshape(*planes.shape[:-2], height, width), (grid.abs() > 1).any(dim=-1)


def interpolated(planes: torch.Tensor, warp: Warp, fill: float) -> torch.Tensor:
    """Return `resampled` values into which neither padding nor NaN is blended. ``fill`` is for what was cropped."""
    own = planes.shape[-2], planes.shape[-1]
    nearest, cropped = resampled(planes, warp, "nearest")
    matrix = scaling(warp.canvas, own) @ warp.matrix
    keeps_the_grid = np.allclose(matrix, matrix.round()) and np.isclose(abs(np.linalg.det(matrix)), 1)
    if keeps_the_grid:
        return nearest.masked_fill_(cropped, fill)
    _, padding = resampled(planes.new_ones(1, 1), Warp(matrix, warp.size, own).inverse(), "nearest")
    counts = planes.isfinite() & ~padding
    (sums, weights), _ = resampled(torch.stack([planes.float().where(counts, 0), counts.float()]), warp, "bilinear")
    return (sums / weights).where(nearest.isfinite() & (weights > 0), nearest).masked_fill_(cropped, fill)


def at_resolution(warp: Warp, size: Size, canvas: Size) -> Warp:
    """Return the same map between the same areas, counted in other pixels."""
    matrix = scaling(warp.canvas, canvas) @ warp.matrix @ scaling(size, warp.size)
    return warp._replace(matrix=matrix, size=size, canvas=canvas)
