"""The images and boxes of several parts as one source."""

from typing import Any

import numpy as np

from lightning_data_kit.annotations.keypoints import numbered
from lightning_data_kit.detection import targets
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.labels.classes import sorted_classes
from lightning_data_kit.vision.samples import Sample


class JoinedBoxes(JoinedImages):
    """Its members are `BoxSource`s. Their own ids for images would clash, and so may those for classes.

    Attributes:
        categories: The formats' ids, if each class has one and they agree. Otherwise none.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        each = layout.sources
        self.classes = np.array(sorted_classes(name for source in each for name in source.classes.tolist()), str)
        self.sizes = np.concatenate([source.sizes for source in each])
        pairs = dict.fromkeys(pair for source in each for pair in source.categories.items())
        categories = dict(list(pairs))
        agree = len(pairs) == len(set(categories.values())) and categories.keys() >= set(self.classes.tolist())
        self.categories = categories if agree else {}
        self._has_crowds = any(source.iscrowd is not None for source in each)
        named = [own for source in each if (own := source.keypoint_names)]
        self.keypoint_names = next((own for own in named if own != numbered(len(own))), named[0] if named else ())
        for source in each:
            targets.check_keypoints(source, self.keypoint_names, "another part")
        self.keypoint_flip = next((source.keypoint_flip for source in each if source.keypoint_flip), None)

    def fields(self, index: int, extra: Any = None) -> Sample:
        fields = super().fields(index, extra)
        fields.pop("image_id", None)
        if self._has_crowds:
            fields.setdefault("iscrowd", np.zeros(len(fields["boxes"]), np.int64))
        return fields
