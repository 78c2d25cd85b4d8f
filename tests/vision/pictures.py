"""A smooth, colorful picture, on which two ways to resample agree and any other difference shows."""

import cv2
import numpy as np


def picture(size=(96, 128), seed=0, channels=3):
    coarse = np.random.default_rng(seed).uniform(20, 235, (5, 6, channels)).astype(np.float32)
    planes = [cv2.resize(plane, size[::-1], interpolation=cv2.INTER_CUBIC) for plane in coarse.transpose(2, 0, 1)]
    return np.dstack(planes).clip(5, 250).astype(np.uint8)


def distance(first, second):
    """Return the mean difference of two images."""
    assert first.shape == second.shape
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()
