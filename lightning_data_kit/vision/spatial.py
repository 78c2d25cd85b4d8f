"""The one rule for which fields of a sample are spatial, and so must move whenever its image does.

A field is spatial by its type (a ``tv_tensor``, a Pillow image, an image file's bytes), by its shape (an array of the
image's size or of a whole multiple or fraction of it, or an RGB image of any size), or by its name (``bbox``,
``landmarks``, ``depth``). So is a table of coordinates that has no name, such as a tuple's second item.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.deferred import DeferredImage
from lightning_data_kit.vision.resampling import Size

HOW_TO_MOVE = (
    "Beside 'image', the fields 'mask', 'boxes' (xyxy) and 'keypoints' always move. Declare others to the DataModule, "
    "as in fields={'depth': 'dense', 'after': 'image'}: the kinds are 'dense', 'image', 'mask', 'boxes', "
    "'keypoints', 'masks' and 'rotated_boxes'. A nested field must first be put beside the image."
)

_LEAST_SIDE = 8
_MOST_SCALED = 32
_SCALARS = frozenset({int, float, bool, str, type(None)})
_IMAGE_FILES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")
# What a name says of its field, by its last word. The first that matches counts.
_MEANINGS = {
    "count": r"(.* )?(n|num|count|has|is|max|attention|attn|padding|text|tokens?) .*",
    "edge": r"[xy] ?(min|max)",
    "coordinates": r"(.* )?((b|o|bnd|bounding)?box(es)?|obbs?|key ?points?|kpts?|kps|landmarks?|polygons?|rles?"
    r"|segmentations?|contours?)",
    "map": r"(.* )?(masks?|depths?|disparity|flow|normals|(heat|tri|seg|depth|density|saliency) ?maps?)",
    "table": r"|(.* )?(points?|pts|joints|coords|coordinates|corners|centers|rois|rects|targets?|annotations?)",
    "features": r"(.* )?(embeddings?|embeds?|features?|feats?|logits)",
    "own file": r"jpe?g|(.* )?(bytes|raw|encoded)",
}
_FORMAT = re.compile(r"( (\d+ ?d?|xy|xyxy|xywh|cxcywh|norm|normalized|gt|list|npy|json|png|tiff?))+$")


def image_size(value: Any) -> Size | None:
    """Return the (height, width) of a Pillow image, an HWC array or a CHW tensor, or ``None`` for anything else."""
    if isinstance(value, PIL.Image.Image):
        return value.height, value.width
    if not isinstance(value, torch.Tensor | np.ndarray | DeferredImage) or value.ndim < 2:
        return None
    return (value.shape[-2], value.shape[-1]) if isinstance(value, torch.Tensor) else (value.shape[0], value.shape[1])


def is_picture(value: Any) -> bool:
    """Tell whether something is an image whatever it stands beside."""
    if isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, tv_tensors.Image):
        shape = value.shape
        return len(shape) == 3 and 3 in (shape[0], shape[2]) and sorted(shape)[1] >= _LEAST_SIDE
    return isinstance(value, PIL.Image.Image | tv_tensors.Image)


def spatial_fields(
    fields: Any, size: Size | None, skip: Collection[Any] = (), batch_size: int = 0
) -> list[tuple[str, Any]]:
    """Return the path and value of each spatial field, however deeply nested.

    Args:
        fields: A sample or its targets, as a dict or a tuple.
        size: The image's, if it is known.
        skip: The keys or positions to leave out, at the top level.
        batch_size: The length of the first dimension of tensors that are stacked.
    """
    found: list[tuple[str, Any]] = []
    for key, value in _items(fields):
        if key not in skip:
            path = key if isinstance(key, str) else f"sample[{key}]"
            found += _search(value, path, _meaning(key if isinstance(key, str) else ""), size, batch_size)
    return found


def refuse_left_behind(fields: Iterable[tuple[str, Any]], mover: Any, advice: str = HOW_TO_MOVE) -> None:
    """Raise for any of `spatial_fields` that something would not move with the image."""
    if paths := [repr(path) for path, _ in fields]:
        raise DataError(
            f"{mover} would move the image without its {', '.join(paths[:6])}{', ...' * (len(paths) > 6)}. {advice} "
            "Drop a field that you do not need, and rename or flatten one that is not tied to the image's pixels."
        )


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        return getattr(value, "__dict__", {}).items()
    return ()


def _search(value: Any, path: str, meaning: str, size: Size | None, batch_size: int) -> Iterator[tuple[str, Any]]:
    if type(value) in _SCALARS:
        spatial = meaning == "edge" and value is not None
    elif isinstance(value, tv_tensors.TVTensor | PIL.Image.Image):
        spatial = True
    elif isinstance(value, bytes):
        spatial = value.startswith(_IMAGE_FILES) and meaning != "own file"
    elif isinstance(value, torch.Tensor | np.ndarray):
        stacked = batch_size and value.shape[:1] == (batch_size,)
        spatial = _is_spatial(value[0] if stacked else value, meaning, size)
    elif _shape(value):
        spatial = _is_spatial(value, meaning, size)
    elif meaning in ("coordinates", "table") and _holds_loose_coordinates(value, meaning):
        spatial = True
    else:
        spatial = False
        is_list = isinstance(value, list | tuple)
        stack = 0 if is_list and len(value) == batch_size else batch_size  # a list of samples is not stacked
        for key, item in _items(value):
            if isinstance(key, str):
                yield from _search(item, f"{path}.{key}", _meaning(key), size, stack)
            else:
                yield from _search(item, f"{path}[{key}]", meaning, size, stack)
    if spatial:
        yield path, value


def _is_spatial(value: Any, meaning: str, size: Size | None) -> bool:
    """Judge an array, a tensor, or nested lists of numbers."""
    shape = _shape(value)
    if not shape or 0 in shape:
        return meaning == "edge" and not shape
    if meaning in ("edge", "coordinates"):
        return True
    planes = list(itertools.pairwise(shape))
    if size in planes:
        return True
    if not planes or meaning in ("count", "features"):
        return False
    large = [plane for plane in planes if min(plane) >= _LEAST_SIDE]
    if large and (meaning == "map" or is_picture(value) or any(_is_scaled(plane, size) for plane in large)):
        return True
    return meaning == "table" and 2 <= shape[-1] <= 5 and _could_be_coordinates(value)


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of numbers, going by the first row of nested lists, or ``()`` for anything else."""
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else tuple(value.shape)
    if isinstance(value, np.ndarray):
        return value.shape if value.dtype.kind not in "US" else ()
    if type(value) not in (list, tuple) or not value:
        return ()
    if isinstance(value[0], int | float | np.number) and isinstance(value[-1], int | float | np.number):
        return (len(value),)
    row = _shape(value[0]) if type(value[0]) in (list, tuple) and type(value[-1]) is type(value[0]) else ()
    return (len(value), *row) if row else ()


def _holds_loose_coordinates(value: Any, meaning: str) -> bool:
    """Tell coordinates that stand one by one, as in ``{"x": 1, "y": 2}`` or a collated list, from arrays of them."""
    if meaning == "table":
        return isinstance(value, Mapping) and all(isinstance(value.get(axis), int | float) for axis in "xy")
    kinds = (int, float, list, tuple) if isinstance(value, Mapping) else ()
    items = (item for _, item in _items(value))
    return any(type(item) in kinds or (type(item) is torch.Tensor and item.ndim < 2) for item in items)


def _is_scaled(plane: tuple[int, int], size: Size | None) -> bool:
    if size is None:
        return False
    small, large = sorted([plane, size])
    factor = round(large[0] / small[0])
    return 1 < factor <= _MOST_SCALED and all(abs(a * factor - b) < factor for a, b in zip(small, large, strict=True))


def _could_be_coordinates(table: Any) -> bool:
    """Tell them from features that are centered on 0, rows of probabilities, and camera or pose matrices."""
    if isinstance(table, torch.Tensor):
        table = table.detach().cpu().double()
    numbers = np.asarray(table[0] if isinstance(table, list | tuple) else table)  # lists may be ragged
    if numbers.dtype.kind not in "iuf" or (numbers < 0).any() or np.isin(numbers, (0, 1)).all():
        return False
    return not np.allclose(numbers.reshape(-1, numbers.shape[-1])[-1].sum(), 1)


@functools.lru_cache(4096)
def _meaning(name: str) -> str:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)).lower()
    words = _FORMAT.sub("", words) or name
    return next((meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, words)), "")
