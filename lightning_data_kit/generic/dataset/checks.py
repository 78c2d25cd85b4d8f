"""Check a map-style dataset, as images where its samples hold one."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_data_kit.generic.checks import SampleInspector, image_in
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.inspection import Place, Report
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.samples import as_array

_TRIED = 3


class _AnyDataset(SampleInspector):
    def example(self, split: str, index: int, label: Any) -> Place:
        with self.source(split).isolated(index):
            return super().example(split, index, label)

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        listed = dict(enumerate(self.run.source("train").classes or ())) if "train" in self.report.samples else {}
        return listed if found and found.keys() <= listed.keys() else super().class_names(found)


class _ImageDataset(_AnyDataset, ImageInspector):
    def pixels(self, sample: Any) -> Image:
        return super().pixels({"image": image_in(sample)})

    def notes(self, sample: Any) -> Mapping[str, Any]:
        return {"size": as_array(image_in(sample)).shape[:2]}

    def picture(self, split: str, index: int) -> Image:
        with self.source(split).isolated(index):
            return super().picture(split, index)


class DatasetInspector(_AnyDataset):
    """Checks a map-style dataset, as images if its first sample that can be read holds one."""

    def check(self) -> Report:
        return _ImageDataset(self.run).check() if self._holds_images() else super().check()

    def _holds_images(self) -> bool:
        for index in range(_TRIED):
            with contextlib.suppress(Exception), (source := self.run.source("train")).isolated():
                return image_in(source[index]) is not None
        return False
