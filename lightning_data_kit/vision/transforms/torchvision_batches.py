"""Run a torchvision v2 transform on a whole batch, with one draw for its images and all their fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torchvision import tv_tensors

from lightning_data_kit.engine.loading.devices import each_to_host, to_device
from lightning_data_kit.engine.randomness import own_random_state
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.fields.second_image import warp_batch
from lightning_data_kit.vision.fields.values import as_numpy, concatenate
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.primitives import (
    Primitives,
    fill_padding,
    orientation,
    padding_of,
    track_orientation,
    track_padding,
)
from lightning_data_kit.vision.transforms.resolutions import (
    COORDINATES,
    coordinates_of,
    warp_shown_by,
    with_coordinates,
)
from lightning_data_kit.vision.transforms.torchvision import (
    FOR_BATCHES,
    filling_images_only,
    in_turn,
    sparing_masks,
    with_corners,
    wrap,
)
from lightning_data_kit.vision.transforms.traits import may_fill, may_move


def transform_batch(
    transform: Any, images: torch.Tensor, columns: Mapping[str, Any], schema: Schema
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return the transformed images, and the columns that have changed.

    Pixels stay on their device. Points and boxes come back as an array for each image, with all their rows: a box that
    is to be dropped has no area.
    """
    size = images.shape[-2], images.shape[-1]
    second = {name: columns[name] for name in schema.images_in(columns) if is_complete(columns[name])}
    if apart := {name: torch.stack(list(own)) for name, own in second.items() if own[0].shape[-2:] != size}:
        rest = {name: column for name, column in columns.items() if name not in apart}
        return _one_by_one(transform, images, apart, rest, schema)
    return _at_once(transform, images, columns, schema)


def _one_by_one(
    transform: Any, images: torch.Tensor, apart: dict[str, torch.Tensor], columns: dict[str, Any], schema: Schema
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Take along second images of other resolutions, in the way that ``resolutions`` describes."""
    changed: dict[str, Any] = {}
    for step in in_turn(transform):
        columns = columns | {name: _as_tensors(changed[name]) for name in changed}
        if may_move(step):
            size = images.shape[-2], images.shape[-1]
            probe = to_device(coordinates_of(size), images.device).movedim(2, 0)[None]
            images, changed = _at_once(step, images, columns | {COORDINATES: probe}, with_coordinates(schema))
            warp = warp_shown_by(changed.pop(COORDINATES)[0].movedim(0, 2).numpy(force=True), size, type(step).__name__)
            apart = {name: warp_batch(own, warp) for name, own in apart.items()}
            continue
        labels = {name: own for name, own in columns.items() if name == "boxes" or name not in schema.fields}
        for name, own in apart.items():
            with own_random_state():
                apart[name] = _at_once(step, own, labels, schema)[0]
        images, changed = _at_once(step, images, columns, schema)
    return images, changed | apart


def _as_tensors(column: Any) -> Any:
    is_arrays = isinstance(column, list) and isinstance(column[0], np.ndarray)
    return list(map(torch.as_tensor, column)) if is_arrays else column


def _at_once(
    transform: Any, images: torch.Tensor, columns: Mapping[str, Any], schema: Schema
) -> tuple[torch.Tensor, dict[str, Any]]:
    size, has_boxes = (images.shape[-2], images.shape[-1]), columns.get("boxes") is not None
    schema = Schema({name: own for name, own in schema.fields_in(columns).items() if is_complete(columns[name])})
    if may_move(transform):
        found = schema.undeclared(columns, size, len(images))
        unmoved = [own for own in found if has_boxes or not isinstance(own[1], tv_tensors.TVTensor)]
        refuse_left_behind(unmoved, type(transform).__name__, FOR_BATCHES)
    # Without boxes, whose rows torchvision takes as its labels, it gets the plain values too: CutMix mixes them.
    others = {} if has_boxes else {name: value for name, value in columns.items() if name not in schema.fields}
    given, coordinates = _to_primitives(columns, schema, size)
    if may_move(transform):
        given = track_orientation(given, schema, size)
    if may_fill(transform):
        given = track_padding(given, size, images.device)
    images, moved = sparing_masks(filling_images_only(transform))(tv_tensors.Image(images), others | wrap(given, size))
    images, moved = tree_map_only(torch.Tensor, _plain, (images, with_corners(moved, transform)))
    matrix = orientation(moved, size, (images.shape[-2], images.shape[-1]))
    earlier_size = size
    size, changed = (images.shape[-2], images.shape[-1]), {name: moved[name] for name in others}
    if has_boxes:
        boxes = torch.zeros(len(given["boxes"][1]), 4, dtype=moved["boxes"].dtype)
        moved["boxes"] = boxes.index_put_((moved["labels"],), moved["boxes"])
    for name, field in schema.fields.items():
        if name in coordinates:
            values, counts = coordinates[name]
            parts = zip(values, moved[name].split(counts), strict=True)
            changed[name] = [field.from_primitive(value, part.numpy(), size) for value, part in parts]
            continue
        if field.primitive(columns[name][0]) == "masks":
            changed[name] = _gathered(columns[name], moved[name], earlier_size[1], field.stride)
            continue
        stacks = []
        for before, after in zip(_stacks(columns[name]), moved[name], strict=True):
            fill = 0 if field.has_valid_mask else field.fill
            after = fill_padding(after, moved, fill) if given[name][0] == "mask" else after
            stacks.append(field.from_primitive(before, after, size))
        changed[name] = stacks[0] if isinstance(columns[name], torch.Tensor) else [stack[0] for stack in stacks]
    if matrix is not None:
        changed |= _after_library(changed, coordinates, schema, matrix, padding_of(moved), size)
    return images, changed


def _after_library(
    changed: dict[str, Any], coordinates: dict[str, Any], schema: Schema, matrix: NDArray, padding: Any, size: Size
) -> dict[str, Any]:
    """Return the coordinates after `Schema.after_library`. Masks are on the device, so all are asked at once."""
    earlier, counts = coordinates["boxes"]
    on_host = Schema({name: schema.fields[name] for name in coordinates})
    samples = [
        on_host.after_library({name: changed[name][index] for name in coordinates}, boxes, matrix, padding, size)
        for index, boxes in enumerate(earlier)
    ]
    finished = {name: [sample[name] for sample in samples] for name in coordinates}
    if masks := [name for name, field in schema.fields.items() if field.per_object and name not in coordinates]:
        objects = {name: concatenate((changed | finished)[name]) for name in ("boxes", *masks)}
        boxes = schema.after_library(objects, np.concatenate(earlier), matrix, padding, size)["boxes"]
        finished["boxes"] = np.split(boxes, np.cumsum(counts)[:-1])
    return finished


def _to_primitives(
    columns: Mapping[str, Any], schema: Schema, size: Size
) -> tuple[Primitives, dict[str, tuple[list, list[int]]]]:
    """Return the primitives, and for those that join all images' coordinates, each image's value and share of them."""
    given: Primitives = {}
    coordinates = {}
    for name, field in schema.fields.items():
        primitive = field.primitive(columns[name][0])
        if primitive in ("mask", "image"):
            given[name] = primitive, [field.to_primitive(stack) for stack in _stacks(columns[name])]
        elif primitive == "masks":  # however many there are, one plane of pixel numbers from 1 moves for them all
            numbers = torch.arange(1, size[0] * size[1] + 1, dtype=torch.int32, device=columns[name][0].device)
            given[name] = "mask", numbers.view(size)
        else:
            values = [as_numpy(value) for value in each_to_host(list(columns[name]))]
            parts = [field.to_primitive(value) for value in values]
            given[name] = primitive, np.concatenate(parts)
            coordinates[name] = values, [len(part) for part in parts]
    return given, coordinates


def _gathered(column: Any, numbers: torch.Tensor, width: int, stride: int) -> list[torch.Tensor]:
    """Return each image's masks, given the number of the pixel that each pixel was taken from, or 0."""
    rows, columns = (
        (torch.arange(0, side, stride, device=numbers.device) + stride // 2).clamp(max=side - 1)
        for side in numbers.shape
    )
    numbers = numbers[rows[:, None], columns].long()
    sources = (numbers - 1).clamp(min=0)
    y, x = sources // width // stride, sources % width // stride
    return [masks[:, y, x] * (numbers > 0) for masks in column]


def is_complete(column: Any) -> bool:
    """Tell whether every image of a batch has a tensor in a column."""
    return isinstance(column, torch.Tensor) or all(isinstance(value, torch.Tensor) for value in column)


def _stacks(column: Any) -> list[torch.Tensor]:
    return [column] if isinstance(column, torch.Tensor) else [value[None] for value in column]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)
