"""Tell blank, dark and blurred images from the others of their set."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Image, Size, scaled

QUALITY = np.dtype([("low", "f4"), ("high", "f4"), ("bright", "f4"), ("blur", "f4"), ("is_8_bit", "?")])
"""An image's lowest, highest and nearly highest value, and the width of its sharpest edges at `SIDE` pixels."""
SIDE = 256

_LEAST_SIDE = 16  # pixels, under which no edge has a width
_BRIGHTEST = 0.002  # the share of pixels that may be brighter than `bright`
_AGAIN = 2.0  # pixels of further blur, which changes a sharp edge more than a soft one
_NOISE = 6  # levels of 255
_BLANK_SHARE, _DARK_SHARE = 0.04, 0.25  # of what is usual in the set
_DARK_PHOTO_SHARE = 0.4  # with 8 bits, which a camera's exposure usually fills
_BLURRED, _BLURRED_FACTOR = 1.2, 1.75
_USUAL = 0.25  # what this share of a set is like is no fault


def measured(rgb: Image, stored: NDArray | None = None) -> tuple[float, float, float, float, bool]:
    """Return a `halved` image's `QUALITY`. ``stored`` are its own values, if they were stretched to make 8 bits."""
    red, green, blue = cv2.split(rgb)
    brightest = cv2.max(cv2.max(red, green), blue)  # a stain may be in one channel
    from_top = cv2.calcHist([brightest], [0], None, [256], [0, 256]).ravel()[::-1].cumsum()
    bright = 255 - from_top.searchsorted(_BRIGHTEST * brightest.size)
    low, high = max((cv2.minMaxLoc(plane)[:2] for plane in (red, green, blue)), key=lambda ends: ends[1] - ends[0])
    levels = np.array([low, high, bright])
    if stored is not None:
        levels = stored.min() + levels * (np.ptp(stored) / 255)
    return levels[0], levels[1], levels[2], _edge_width(rgb), stored is None


def halved(image: Image) -> Image:
    """Halve an image as often as leaves `SIDE` pixels. That is several times faster than any other factor."""
    while max(image.shape[:2]) >= 2 * SIDE and min(image.shape[:2]) > 1:
        rows, columns = image.shape[0] // 2, image.shape[1] // 2
        image = cv2.resize(image[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)
    return image


def measured_size(size: Size) -> Size:
    """Return the size at which the sharpness of an image is measured."""
    return scaled(size, min(SIDE / max(size), 1))


def typicality(images: NDArray) -> NDArray:
    """Score images by their `QUALITY`: 1 if no darker, flatter or softer than the median, and down to 0 if so."""
    scores = np.ones(len(images))
    for is_8_bit in np.unique(images["is_8_bit"]):
        own = images[picked := images["is_8_bit"] == is_8_bit]
        black = min(own["low"].min(), 0)
        for values in (own["high"] - own["low"], own["bright"] - black, 1 / np.maximum(own["blur"], _BLURRED / 2)):
            scores[picked] = np.minimum(scores[picked], values / (np.median(values) or 1))
    return scores


def faults(images: NDArray, usual: NDArray) -> dict[str, NDArray[np.bool_]]:
    """Tell which images are blank, else dark, else blurred, given their `QUALITY` and that of their set."""
    found = {name: np.zeros(len(images), bool) for name in ("blank", "dark", "blurred")}
    for is_8_bit in np.unique(images["is_8_bit"]):  # whose levels cannot be compared with others
        own = images["is_8_bit"] == is_8_bit
        for name, picked in _faults(images[own], usual[usual["is_8_bit"] == is_8_bit], is_8_bit).items():
            found[name][own] = picked
    return found


def _faults(images: NDArray, usual: NDArray, is_8_bit: bool) -> dict[str, NDArray[np.bool_]]:
    spans = usual["high"] - usual["low"]
    usual = usual[spans > 0] if spans.any() else usual
    span = np.quantile(usual["high"] - usual["low"], _USUAL)
    flat = min(_NOISE, _DARK_SHARE * span) if is_8_bit else _BLANK_SHARE * span
    blank = images["high"] - images["low"] <= flat
    black = min(usual["low"].min(), 0)  # normalized values go below 0
    share = _DARK_PHOTO_SHARE if is_8_bit else _DARK_SHARE
    dim = black + share * (np.quantile(usual["bright"], _USUAL) - black)
    dark = ~blank & (images["bright"] < dim)
    soft = max(_BLURRED, _BLURRED_FACTOR * np.quantile(usual["blur"], 1 - _USUAL))
    return {"blank": blank, "dark": dark, "blurred": ~blank & ~dark & (images["blur"] > soft)}


def _edge_width(rgb: Image) -> float:
    """Estimate the blur's standard deviation from how much the steepest slopes flatten under some more.

    Contrast cancels out, and a sharp subject before a soft background counts as sharp. A shaken camera blurs one
    direction only, so the worst one counts.
    """
    if min(size := measured_size(rgb.shape[:2])) < _LEAST_SIDE:
        return 0
    gray = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size[::-1], interpolation=cv2.INTER_AREA).astype("f4")
    own, softer = _steepness(gray), _steepness(cv2.GaussianBlur(gray, (0, 0), _AGAIN))
    ratio = min(own[softer > 0] / softer[softer > 0], default=np.inf)
    return float(_AGAIN / np.sqrt(max(ratio**2 - 1, 0.01)))


def _steepness(gray: NDArray) -> NDArray:
    """Return for each of four directions a mean of the slopes in which the steepest count most."""
    across, down = cv2.Sobel(gray, cv2.CV_32F, 1, 0), cv2.Sobel(gray, cv2.CV_32F, 0, 1)
    return np.array([cv2.norm(cv2.pow(slopes, 4)) ** 0.25 for slopes in (across, down, across + down, across - down)])
