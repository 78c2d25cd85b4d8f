"""`Augment`'s colour jitter, as one matrix."""

import math
import operator

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.transforms.algebra.operations import JITTER, LUMA, has_colours

_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


def jitter_matrix(image: Image, value: dict[str, float]) -> NDArray | None:
    """Return the affine map of colours that these draws make, or ``None`` for no change."""
    brightness, contrast, saturation, hue = (value[name] for name in JITTER)
    if (brightness, contrast, saturation, hue) == (1, 1, 1, 0):
        return None
    channels = image.shape[2]
    gain, offsets = brightness * contrast, [0.0] * channels
    if contrast != 1:
        means = cv2.mean(image[::8])[:channels] if channels <= 4 else image[::8].mean(axis=0).mean(axis=0).tolist()
        greys = [sum(map(operator.mul, LUMA, means))] * 3 if channels == 3 else means
        offsets = [brightness * (1 - contrast) * grey for grey in greys]
    colour = np.zeros((channels, channels + 1))
    for channel, offset in enumerate(offsets):
        colour[channel, channel], colour[channel, -1] = gain, offset
    if (saturation, hue) != (1, 0) and has_colours(channels, "Augment's saturation and hue"):
        cos, sin = saturation * math.cos(math.tau * hue), saturation * math.sin(math.tau * hue)
        colour[:, :3] = _FROM_YIQ @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ _TO_YIQ * gain
    return colour
