"""Draw the user's own batches, as images where they hold some."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.generic.fields import flattened
from lightning_data_kit.images.previews import captions
from lightning_data_kit.inspection import Inspector
from lightning_data_kit.vision import drawing
from lightning_data_kit.vision.fields import Field, Overlay
from lightning_data_kit.vision.fields.declaring import declared_fields
from lightning_data_kit.vision.fields.field import VALID

_LEAST_SIDE = 8


class SampleInspector(Inspector):
    """Draws batches of any form."""

    def draw(self, batch: Any) -> PIL.Image.Image:
        fields = declared_fields(self.module.fields)
        flat = flattened(batch, fields)
        if (images := image_in([flat.sample["image"]] if flat else batch, batched=True)) is None:
            return Inspector.draw(self, batch)
        page = drawing.sheet(images, captions([""] * len(images), _fields(batch)))
        for name, field in fields.items():
            if flat and field.is_drawn_apart and isinstance(column := flat.sample.get(name), torch.Tensor):
                column = column.float().where(flat.sample.get(name + VALID, torch.tensor(True)), torch.nan)
                draw = functools.partial(_draw_field, field, column)
                page = drawing.stacked(page, drawing.sheet(images, [name] * len(images), draw))
        return page


def _draw_field(field: Field, column: torch.Tensor, picture: PIL.Image.Image, index: int, zoom: float) -> None:
    field.draw(column[index].numpy(force=True), Overlay(picture, zoom, [], []))


def image_in(sample: Any, batched: bool = False) -> Any:
    """Return the first field of a sample that is an image, or of a batch that is images, or ``None``."""
    return next((field for field in _fields(sample) if _is_image(field, batched)), None)


def _fields(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample.values())
    return list(sample) if isinstance(sample, tuple | list) else [sample]


def _is_image(value: Any, batched: bool) -> bool:
    if isinstance(value, torch.Tensor) and value.ndim == 3 + batched:
        return value.shape[-3] in (1, 3) and min(value.shape[-2:]) >= _LEAST_SIDE
    if isinstance(value, np.ndarray) and value.ndim == 3:
        return not batched and value.dtype == np.uint8 and value.shape[2] in (1, 3, 4)
    return isinstance(value, PIL.Image.Image)
