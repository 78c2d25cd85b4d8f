"""Plain values, such as labels, which do not move. Those with a row for each box stay in step with the boxes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.vision.resampling import Size

OBJECT_LABELS = {"labels": -1, "iscrowd": 0}
"""The values that must have a row for each box, and what a batch pads them with."""


class ObjectRows(NamedTuple):
    """The rows of several images in one array, which reaches a device in one copy."""

    rows: NDArray
    counts: list[int]
    areas: NDArray | None = None  # of each row's object in pixels, from a field that knows

    @classmethod
    def of(cls, arrays: list[NDArray]) -> "ObjectRows | list[NDArray]":
        """Join arrays, unless their rows differ in shape. An empty one says nothing of the shape or the type."""
        filled = [array for array in arrays if len(array)] or arrays[:1]
        if len({array.shape[1:] for array in filled}) > 1:
            return arrays
        return cls(np.concatenate(filled), [len(array) for array in arrays])


def per_image(column: Any, device: torch.device) -> Sequence[torch.Tensor]:
    """Return what a field's ``unpack`` gave as a tensor for each image."""
    if isinstance(column, ObjectRows):
        return to_device(column.rows, device).split_with_sizes(column.counts)
    if isinstance(column, list):
        return [to_device(value, device) if isinstance(value, np.ndarray) else value for value in column]
    stacked: Sequence[torch.Tensor] = column
    return stacked


def as_numpy(values: torch.Tensor) -> NDArray[np.float64]:
    """Return coordinates or scores on the CPU, at full precision."""
    return values.detach().cpu().double().numpy()


def has_object_rows(value: Any, count: int, size: Size | None) -> bool:
    """Tell by its length whether a value has a row for each box. One that covers the image may match by chance."""
    if not (isinstance(value, list) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim)):
        return False
    shape = getattr(value, "shape", ())
    covers_the_image = isinstance(value, tv_tensors.Image) or (shape[:2] == size and shape[1:3] != size)
    return len(value) == count and not covers_the_image


def take_rows(value: Any, rows: NDArray[np.intp]) -> Any:
    """Return these rows of a list, an array or a tensor."""
    if isinstance(value, list):
        return [value[row] for row in rows]
    return tv_tensors.wrap(value[rows], like=value) if isinstance(value, tv_tensors.TVTensor) else value[rows]


def concatenate(values: Sequence[Any]) -> Any:
    """Return the rows of all these lists, arrays or tensors."""
    if isinstance(values[0], list):
        return list(itertools.chain(*values))
    return torch.cat(list(values)) if isinstance(values[0], torch.Tensor) else np.concatenate(values)


def pad_rows(values: Sequence[Any], fill: int = 0) -> list[Any]:
    """Bring lists, arrays or tensors to the length of the longest. ``None`` has no rows."""
    longest = max((value for value in values if value is not None), key=len)
    if isinstance(longest, np.ndarray) and longest.dtype.kind == "u" and fill < 0:
        longest = longest.astype(np.int64)
        values = [value if value is None else value.astype(np.int64) for value in values]
    padded = []
    for value in values:
        if value is None or not len(value):
            value = longest[:0]
        if len(value) < len(longest):
            value = concatenate([value, _blank(longest[len(value) :], fill)])
        padded.append(value)
    return padded


def _blank(like: Any, fill: int) -> Any:
    if isinstance(like, torch.Tensor):
        return torch.full_like(like, fill)
    if isinstance(like, np.ndarray):
        return np.full_like(like, "" if like.dtype.kind in "US" else fill)
    if isinstance(like, Mapping):
        return {name: _blank(item, fill) for name, item in like.items()}
    return [_blank(item, fill) for item in like] if isinstance(like, list | tuple) else type(like)()
