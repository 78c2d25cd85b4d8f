"""Mixup and cutmix of labeled images."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.mixing import Mixing, SizedSample


class LabelMixing(Mixing):
    """Mixes a sample with one that its position in the epoch names, so that neither its batch nor its rank matters.

    The labels are vectors or regression targets, and are mixed in the shares that the two images have.
    """

    def mixed(
        self, first: SizedSample, partner: Callable[[], SizedSample], canvas: Size, rng: np.random.Generator
    ) -> Sample | None:
        augment = self._augment
        draw = rng.random() * max(augment.mixup + augment.cutmix, 1)
        if draw >= augment.mixup + augment.cutmix:
            return None
        blends = draw < augment.mixup
        alpha = augment.mixup_alpha if blends else augment.cutmix_alpha
        share = rng.beta(alpha, alpha)
        own, other = (self._before.apply(*piece, rng, canvas)[0] for piece in (first, partner()))
        if blends:
            image = cv2.addWeighted(own["image"], share, other["image"], 1 - share, 0).reshape(own["image"].shape)
        else:
            image, share = _with_patch(own["image"], other["image"], share, rng)
        mixture = {
            **own,
            "image": image,
            "label": np.float32(share) * own["label"] + np.float32(1 - share) * other["label"],
        }
        return self._after.apply(mixture, canvas, rng, canvas)[0]


def _with_patch(image: Image, other: Image, share: float, rng: np.random.Generator) -> tuple[Image, float]:
    """Paste a rectangle of another image, which the edges may cut. Return the result, and the share that is left."""
    window = []
    for side in image.shape[:2]:
        middle, half = int(rng.integers(side)), int(side * math.sqrt(1 - share) / 2)
        window.append(slice(max(middle - half, 0), middle + half))
    patch, image = other[tuple(window)], image.copy()
    image[tuple(window)] = patch
    return image, 1 - patch.size / image.size
