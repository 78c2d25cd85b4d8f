"""The operations on a `Draft`. Each is defined as the torchvision function of its name is."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import MOST_CHANNELS, Image, Size, filled, scaling, translation
from lightning_data_kit.vision.transforms.algebra import geometry
from lightning_data_kit.vision.transforms.algebra.colors import Recoloring, stored
from lightning_data_kit.vision.transforms.algebra.draft import Draft, Fill

LUMA = (0.299, 0.587, 0.114)
JITTER = ("brightness", "contrast", "saturation", "hue")

_TO_GRAY = np.array([[*LUMA, 0]] * 3)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13

# Geometry.


def resize(draft: Draft, size: Sequence[int]) -> None:
    """Stretch to a (height, width)."""
    if min(size) < 1:
        raise DataError(f"An image of {draft.size} would be resized to {tuple(size)}.")
    draft.move(scaling(draft.size, (size[0], size[1])), (size[0], size[1]))


def crop(draft: Draft, top: int, left: int, height: int, width: int, fill: Fill = 0, mask_fill: float = 0) -> None:
    """Take a window, which is padded where it lies outside."""
    draft.move(translation(-left, -top), (height, width), fill, mask_fill)


def pad(draft: Draft, left: int, top: int, right: int, bottom: int, fill: Fill = 0, mask_fill: float = 0) -> None:
    """Add so many pixels at each edge."""
    crop(draft, -top, -left, draft.size[0] + top + bottom, draft.size[1] + left + right, fill, mask_fill)


def flip(draft: Draft, horizontal: bool) -> None:
    """Mirror."""
    draft.move(geometry.flip(draft.size, horizontal))


def turn(draft: Draft, quarters: int) -> None:
    """Turn counterclockwise."""
    draft.move(*geometry.quarter_turns(draft.size, quarters))


# Linear color.


def linear(draft: Draft, matrix: NDArray) -> None:
    """Apply an affine map of [C, C + 1] to each pixel."""
    draft.recolor(lambda colors: colors.add_matrix(matrix))


def multiply_add(draft: Draft, factor: float | NDArray, offset: float | NDArray = 0) -> None:
    """Multiply and then add, by one number or by one for each channel."""
    matrix = (identity(draft.channels).T * factor).T.copy()
    matrix[:, -1] = offset
    linear(draft, matrix)


def contrast(draft: Draft, factor: float) -> None:
    """Scale the distance from the mean gray, or from each band's own mean unless there are three."""
    means = np.array(draft.mean())
    multiply_add(draft, factor, (1 - factor) * (means @ LUMA if draft.channels == 3 else means))


def saturation(draft: Draft, factor: float) -> None:
    """Scale the distance from each pixel's gray. With 0 that is grayscale."""
    if has_colors(draft.channels, "Saturation and grayscale"):
        linear(draft, factor * identity(3) + (1 - factor) * _TO_GRAY)


def grayscale(draft: Draft, channels: int) -> None:
    """Make the image gray, in so many channels."""
    saturation(draft, 0)
    if channels != draft.channels:
        draft.filter(lambda image: image[..., :1].repeat(channels, axis=2))


def permute_channels(draft: Draft, order: Sequence[int]) -> None:
    """Take the channels in another order."""
    if draft.channels <= MOST_CHANNELS:
        linear(draft, identity(draft.channels)[list(order)])
    else:
        per_pixel(draft, lambda image: image.take(order, axis=2))


# Changes of single values, and of single pixels.


def curve(draft: Draft, function: Recoloring) -> None:
    """Apply a function in which each value depends on itself alone."""
    draft.recolor(lambda colors: colors.add_curve(function))


def per_pixel(draft: Draft, function: Recoloring) -> None:
    """Apply a function in which each pixel depends on itself alone."""
    draft.recolor(lambda colors: colors.add_function(function))


def invert(draft: Draft) -> None:
    """Take each value from white."""
    white = draft.white
    curve(draft, lambda values: white - values)


def solarize(draft: Draft, threshold: float) -> None:
    """Invert the values from this share of white up."""
    white = draft.white
    curve(draft, lambda values: np.where(values >= threshold * white - 1e-6, white - values, values))


def posterize(draft: Draft, bits: int) -> None:
    """Keep so many of the highest bits."""
    levels = 1 << bits
    if draft.dtype == np.uint8:
        curve(draft, lambda values: values & (256 - 256 // levels))
    else:
        curve(draft, lambda values: np.floor(values * levels).clip(0, levels - 1) / levels)


def autocontrast(draft: Draft) -> None:
    """Stretch each channel from its darkest to its brightest value."""
    low, high = np.array([cv2.minMaxLoc(plane, draft.measured)[:2] for plane in cv2.split(draft.pixels())]).T
    factors = draft.white / np.where(high > low, high - low, draft.white)
    multiply_add(draft, factors, -low * factors * (high > low))


def equalize(draft: Draft) -> None:
    """Flatten each channel's histogram of 256 bins."""
    image, white, dtype = draft.pixels(), draft.white, draft.dtype

    def binned(values: Image) -> Image:
        return values if dtype == np.uint8 else stored(values * 255, np.dtype(np.uint8))

    counts = (cv2.calcHist([plane], [0], draft.measured, [256], [0, 256]) for plane in cv2.split(binned(image)))
    table = stored(np.dstack([_flattening(own.ravel().astype(int)) for own in counts]) * (white / 255), dtype)
    curve(draft, lambda values: cv2.LUT(binned(values), table))


def hue(draft: Draft, shift: float) -> None:
    """Turn the hue of HSV by a share of the color wheel."""

    def turned(image: Image) -> Image:
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
        rows = hsv.reshape(len(hsv), -1)
        if image.dtype == np.uint8:  # which wraps around as the wheel does
            rows += np.tile(np.array([round(shift * 256) % 256, 0, 0], np.uint8), hsv.shape[1])
        else:
            hsv[..., 0] = (hsv[..., 0] + 360 * shift) % 360
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=hsv)

    if has_colors(draft.channels, "Hue shifts"):
        per_pixel(draft, turned)


def jitter(draft: Draft, amounts: Sequence[float | None], order: Sequence[int]) -> None:
    """Change each of `JITTER` that has an amount, in an order."""
    changes = [(multiply_add, 1), (contrast, 1), (saturation, 1), (hue, 0)]
    for index in order:
        change, neutral = changes[index]
        if (amount := amounts[index]) is not None and amount != neutral:
            change(draft, amount)


# Operations that need the pixels.


def blur(draft: Draft, sigma: float, kernel: Size = (0, 0)) -> None:
    """Blur with a Gaussian, cut off at a (width, height) if one is given."""
    draft.filter(lambda image: cv2.GaussianBlur(image, kernel, sigma))


def sharpness(draft: Draft, factor: float) -> None:
    """Scale the distance from a smoothed image. The outermost pixels stay."""
    kernel = (1 - factor) * _SMOOTH
    kernel[1, 1] += factor

    def sharpened(image: Image) -> Image:
        out = cv2.filter2D(image, -1, kernel).reshape(image.shape)
        out[[0, -1]], out[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
        return out if out.dtype == np.uint8 else out.clip(0, 1, out=out)

    draft.filter(sharpened)


def erase(draft: Draft, top: int, left: int, height: int, width: int, fill: Fill) -> None:
    """Paint a window of the image in one color. Its targets stay."""

    def erased(image: Image) -> Image:
        image = image.copy()
        image[top : top + height, left : left + width] = filled((1, width), draft.color(fill))
        return image

    draft.filter(erased)


def has_colors(channels: int, operations: str) -> bool:
    """Tell RGB from gray, on which these operations change nothing, and refuse any other number of channels."""
    if channels not in (1, 3):
        raise DataError(
            f"{operations} are for RGB, and mean nothing for {channels} channels. Leave them out: brightness and "
            "contrast work on any bands."
        )
    return channels == 3


@functools.cache
def identity(channels: int) -> NDArray:
    """Return the affine map that changes no color, for reading only."""
    return np.eye(channels, channels + 1)


def _flattening(counts: NDArray) -> NDArray:
    """Return the level that each bin gets. The brightest value that occurs does not count."""
    used = counts.nonzero()[0]
    if not (step := counts[used[:-1]].sum() // 255):
        return np.arange(256)
    levels: NDArray = (counts.cumsum() - counts + step // 2) // step
    return levels
