"""Count the classes in masks. Wrong sizes and values show when the samples are read."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_data_kit.images.checks import ImageInspector


class MaskInspector(ImageInspector):
    """Checks and draws images with masks."""

    counts = "Pixels"

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        if sample.get("mask") is None:
            return {}
        mask = self.module.mask_rules.checked(sample["mask"])
        counts = np.bincount(mask[mask != self.module.ignore_index])
        return {number: int(counts[number]) for number in np.flatnonzero(counts).tolist()}

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        return dict(enumerate(self.module.mask_rules.names or ())) or {number: number for number in sorted(found)}
