"""The ``fields`` argument, for samples and batches in the user's own form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.functions import replaced
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Field
from lightning_data_kit.vision.fields.field import VALID
from lightning_data_kit.vision.fields.schema import validated
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import HOW_TO_MOVE, image_size, is_picture
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV2
from lightning_data_kit.vision.transforms.torchvision_batches import transform_batch


class Flat:
    """A row, a tuple or an ``(image, dict)`` as one dict with an ``image``, and the way back.

    A tuple's items are known by their names if it has any, and else by their positions.
    """

    def __init__(self, given: Any, fields: Mapping[str, Field]) -> None:
        self._given = given
        if isinstance(given, Mapping):
            self._items, declared = dict(given), {*fields, *(name + VALID for name in fields)}
            self._image = image_field({name: own for name, own in given.items() if name not in declared})
        else:
            self._items = dict(zip(getattr(given, "_fields", map(str, range(len(given)))), given, strict=True))
            self._image = next(name for name in self._items if name not in fields)
        nested = (name for name, own in self._items.items() if isinstance(own, Mapping))
        self._target = None if isinstance(given, Mapping) else next(nested, None)
        others = {name: own for name, own in self._items.items() if name not in (self._image, self._target)}
        self.sample: Sample = {**others, **self._items.get(self._target, {}), "image": self._items[self._image]}

    def restored(self, sample: Sample) -> Any:
        """Return a changed `sample` in the form that was given. A tuple without a dict has no place for new names."""
        sample = dict(sample)
        image = {self._image: sample.pop("image")}
        if isinstance(self._given, Mapping):
            return self._items | sample | image
        items = self._items | image | {name: sample.pop(name) for name in self._items if name in sample}
        if self._target is not None:
            items[self._target] = sample
        return replaced(self._given, *items.values())


class WithFields(Transform):
    """An image transform on samples or batches that have declared fields. ``otherwise`` gets those that have none."""

    def __init__(
        self, transform: Augment | LibraryTransform, otherwise: Transform, fields: Mapping[str, Field]
    ) -> None:
        self._transform, self._otherwise, self._fields = transform, otherwise, fields
        self._schema = STANDARD_SCHEMA.with_fields(fields)
        self.may_write, self.takes_rng = otherwise.may_write, True

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if (flat := flattened(sample, self._fields)) is None:
            return self._otherwise.apply(sample, rng)
        moved = self._transform.apply(flat.sample, rng, self._schema)
        for name in self._schema.images_in(moved):
            moved[name] = _like(moved["image"], moved[name])
        return flat.restored(moved)

    def apply_to_batch(self, batch: Any) -> Any:
        if not isinstance(self._transform, TorchvisionV2) or (flat := flattened(batch, self._fields)) is None:
            return self._otherwise.apply_to_batch(batch)
        columns = dict(flat.sample)
        if (images := columns.pop("image")).shape[-1] <= 4 < images.shape[1]:
            raise DataError("torchvision needs batches of [B, C, H, W]. End train_transforms in v2.ToImage().")
        images, changed = transform_batch(self._transform.transform, images, columns, self._schema.with_valid_masks())
        for name in self._schema.fields_in(changed):
            if isinstance(changed[name], list):
                changed[name] = torch.stack(list(map(torch.as_tensor, changed[name]))).to(columns[name])
        return flat.restored(columns | changed | {"image": images})


class FinishFields(Transform):
    """The last transform, which gives fields that can lack values the form that they have in every batch."""

    may_write = takes_rng = False

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if (flat := flattened(sample, self._fields)) is None or (size := image_size(flat.sample["image"])) is None:
            return sample
        finished = dict(flat.sample)
        for name, field in self._fields.items():
            if field.has_valid_mask and finished.get(name) is not None:
                packed = field.pack([field.finish(validated(field, name, finished, size), size)], size, Arena())
                values, valid = field.unpack(packed, torch.device("cpu"), BufferPool())
                finished |= {name: values[0], name + VALID: valid[0]}
        return flat.restored(finished)


def flattened(given: Any, fields: Mapping[str, Field]) -> Flat | None:
    """Return a sample or a batch as a `Flat`, if it has any of the fields."""
    if isinstance(given, Mapping):
        return Flat(given, fields) if fields.keys() & given.keys() else None
    flat = Flat(given, fields) if isinstance(given, tuple | list) and len(given) > 1 else None
    return flat if flat and fields.keys() & flat.sample.keys() else None


def image_field(row: Mapping[str, Any]) -> str:
    """Return the name of a row's one image."""
    if image_size(row.get("image")):
        return "image"
    names = [name for name, value in row.items() if image_size(value)]
    if len(names) > 1:
        names = [name for name in names if is_picture(row[name])] or names
    if len(names) != 1:
        raise DataError(
            f"An image transform needs one image in each sample, but {names or list(row)} holds {len(names)}. Name the "
            f"main one 'image'. {HOW_TO_MOVE}"
        )
    return names[0]


def _like(first: Any, second: np.ndarray) -> Any:
    """Return a second image in the type that a transform has given the first."""
    if isinstance(first, PIL.Image.Image):
        return PIL.Image.fromarray(second[..., 0] if second.shape[2] == 1 else second)
    if isinstance(first, torch.Tensor):
        return torch.from_numpy(np.ascontiguousarray(second.transpose(2, 0, 1))).to(first.dtype)
    return second
