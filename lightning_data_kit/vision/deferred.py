"""An image whose rows are decoded, or read from the cache, only once a crop has said which it shows."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from lightning_data_kit.vision.resampling import Image

_MOST_MEANS = 4  # that OpenCV takes at once


class DeferredImage:
    """Stands for a uint8 array. ``image[rows, columns]`` gives real pixels, and ``image[:, :]`` all of them.

    Args:
        means: Its `channel_means`.
        load: Given slices of rows and columns, returns an array of this shape in which at least those are filled.
    """

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, shape: tuple[int, ...], means: Sequence[float], load: Callable[[slice, slice], Image]) -> None:
        self.shape, self.means, self._load = shape, means, load
        self._whole: Image | None = None

    def __getitem__(self, window: tuple[slice, slice]) -> Image:
        if self._whole is not None:
            return self._whole[window]
        rows, columns = slice(*window[0].indices(self.shape[0])), slice(*window[1].indices(self.shape[1]))
        part = self._load(rows, columns)[rows, columns]
        if part.shape == self.shape:
            self._whole = part
        return part


def channel_means(image: Image | DeferredImage) -> Sequence[float]:
    """Return each channel's mean, estimated from every eighth row."""
    if isinstance(image, DeferredImage):
        return image.means
    if (channels := image.shape[2]) <= _MOST_MEANS:
        return cv2.mean(image[::8])[:channels]
    means: list[float] = image[::8].mean(axis=0).mean(axis=0).tolist()
    return means
