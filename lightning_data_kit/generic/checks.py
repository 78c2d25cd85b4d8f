"""Check and draw the user's own samples, as images where they are images."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from tqdm.auto import tqdm

from lightning_data_kit.engine.inspector import Inspector, Survey
from lightning_data_kit.inspection.findings import Place
from lightning_data_kit.inspection.report import Report
from lightning_data_kit.vision import drawing
from lightning_data_kit.vision.checks import ImageInspector, captions
from lightning_data_kit.vision.resampling import Image

_LEAST_SIDE = 8
_TRIED = 3


class _AnyBatches(Inspector):
    def draw(self, batch: Any) -> PIL.Image.Image:
        if (images := next((field for field in _fields(batch) if _is_image(field, batched=True)), None)) is None:
            return Inspector.draw(self, batch)
        return drawing.sheet(images, captions([""] * len(images), _fields(batch)))


class _AnyDataset(_AnyBatches):
    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        listed = dict(enumerate(self.module._source("train").classes or ())) if "train" in self.report.samples else {}
        return listed if found and found.keys() <= listed.keys() else super().class_names(found)


class _ImageDataset(_AnyDataset, ImageInspector):
    def rgb(self, sample: Any) -> Image:
        return super().rgb({"image": next(filter(_is_image, _fields(sample)), None)})

    def picture(self, split: str, index: int) -> Image:
        with self.module._part(split).source._looking(index):
            return super().picture(split, index)


class DatasetInspector(_AnyDataset):
    """Checks a map-style dataset, as images if its first sample that can be read holds one."""

    def check(self) -> Report:
        return _ImageDataset(self.module).check() if self._holds_images() else super().check()

    def _holds_images(self) -> bool:
        for index in range(_TRIED):
            with contextlib.suppress(Exception), (source := self.module._source("train"))._looking():
                return any(map(_is_image, _fields(source[index])))
        return False


class StreamInspector(_AnyBatches):
    """Reads each split of a stream once, and finds exact copies."""

    def survey(self, split: str) -> Survey:
        samples = tqdm(self.module.datapipe(split), f"Reading {split}", float("inf"), leave=False, disable=None)
        return self.gathered(split, enumerate(map(self.look, samples)))

    def place(self, split: str, index: int) -> Place:
        return Place(f"sample {index} of {split}")


def _fields(sample: Any) -> list[Any]:
    return list(
        sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple | list) else [sample]
    )


def _is_image(value: Any, batched: bool = False) -> bool:
    if isinstance(value, torch.Tensor) and value.ndim == 3 + batched:
        return value.shape[-3] in (1, 3) and min(value.shape[-2:]) >= _LEAST_SIDE
    if isinstance(value, np.ndarray) and value.ndim == 3:
        return not batched and value.dtype == np.uint8 and value.shape[2] in (1, 3, 4)
    return isinstance(value, PIL.Image.Image)
