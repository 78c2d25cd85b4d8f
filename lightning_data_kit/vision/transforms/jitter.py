"""`Augment`'s color jitter, as one matrix."""

import math
import operator

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.deferred import channel_means
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.transforms.algebra.operations import JITTER, LUMA, has_colors, identity

_AMOUNTS = operator.itemgetter(*JITTER)
_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_IN_YIQ = np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]])
# The flattened maps that keep the gray, keep the chroma, and turn the chroma by a quarter.
_PARTS = np.array([(np.linalg.inv(_TO_YIQ) @ part @ _TO_YIQ @ identity(3)).ravel() for part in _IN_YIQ])


def jitter_matrix(image: Image, value: dict[str, float]) -> NDArray | None:
    """Return the affine map of colors that these draws make, or ``None`` for no change."""
    brightness, contrast, saturation, hue = _AMOUNTS(value)
    if (brightness, contrast, saturation, hue) == (1, 1, 1, 0):
        return None
    channels = image.shape[2]
    gain = brightness * contrast
    if (saturation, hue) != (1, 0) and has_colors(channels, "Augment's saturation and hue"):
        chroma, angle = gain * saturation, math.tau * hue
        color: NDArray = np.dot((gain, chroma * math.cos(angle), chroma * math.sin(angle)), _PARTS).reshape(3, 4)
    else:
        color = identity(channels) * gain
    if contrast != 1:
        means, pull = channel_means(image), brightness * (1 - contrast)
        color[:, -1] = pull * (sum(map(operator.mul, LUMA, means)) if channels == 3 else np.array(means))
    return color
