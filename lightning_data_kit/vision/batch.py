"""The batch of an image DataModule."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision.transforms import v2

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.devices import all_to_device, to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX, Field, Overlay, Schema, Warp
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.fields.field import VALID
from lightning_data_kit.vision.fields.values import OBJECT_LABELS, pad_rows, per_image
from lightning_data_kit.vision.footprints import pixel_masks, rectangle_masks
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Matrix, Size, translation
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import refuse_left_behind
from lightning_data_kit.vision.transforms.torchvision_batches import is_complete, transform_batch
from lightning_data_kit.vision.transforms.traits import may_move

_DRAWN_BELOW = ("mask", "masks")  # so that they hide no names or points
_MOST_SCENE_BYTES = 8 << 30  # of a batch's predictions


class ImageBatch(Batch):
    """Unpacks as ``images, targets``.

    A subclass lays its targets out differently by overriding `pack_values`, `with_targets`, `columns` and
    `with_columns`. A *column* is one name's values, indexed by image.

    Attributes:
        images: float32 of shape [B, C, H, W], from 0 to 1 unless ``normalize`` or a transform says otherwise.
        targets: The samples' other fields, stacked into one dict. ``boxes``, and all that has a row for each box, are
            padded to the most that an image has: ``labels`` with -1, and the rest with 0.
        object_mask: If there are boxes, bool of shape [B, N], which is false for padding.
        names: Each sample's file name or shard key.
        original_sizes: The (height, width) of each image in its file, as int64 of shape [B, 2].
        ignore_index: The value that marks a mask's pixels to leave out of a loss.
        scene_ids: With ``tiles``, the number of each sample's scene, which its name and original size are those of.
        windows: With ``tiles``, each sample's (top, left, height, width) in its scene, as int64 of shape [B, 4].

    Example:
        >>> images, targets = batch
        >>> boxes = targets["boxes"][0][batch.object_mask[0]]  # the first image's
    """

    fields: ClassVar[tuple[str, ...]] = ("images", "targets")
    model_inputs = ("images",)
    on_host: ClassVar[tuple[str, ...]] = (
        "names",
        "original_sizes",
        "_matrices",
        "_footprints",
        "scene_ids",
        "windows",
        "_places",
        "_normalization",
        "_schema",
    )

    images: torch.Tensor
    targets: Any
    object_mask: torch.Tensor | None = None
    names: list[str]
    original_sizes: torch.Tensor
    _matrices: NDArray[np.float64]
    _footprints: NDArray[np.float64]
    scene_ids: torch.Tensor | None = None
    windows: torch.Tensor | None = None
    _places: NDArray[np.float64] | None = None  # of [B, 2, 4]: each window and the part that it owns, or NaN

    def __init__(self, schema: Schema, normalization: Normalization) -> None:
        self._schema, self._normalization = schema.with_valid_masks(), normalization
        fill = schema.fields["mask"].fill
        self.ignore_index = DEFAULT_IGNORE_INDEX if math.isnan(fill) else int(fill)

    @property
    def schema(self) -> Schema:
        """Which of the targets are fields that move with the images."""
        return self._schema

    @property
    def normalization(self) -> Normalization:
        """What ``normalize`` has done to the images."""
        return self._normalization

    @property
    def image_size(self) -> Size:
        """The images' (height, width)."""
        return self.images.shape[-2], self.images.shape[-1]

    @functools.cached_property
    def pixel_mask(self) -> torch.Tensor:
        """bool of shape [B, H, W], which is false for padding and no data. It is made when it is first used."""
        return to_device(pixel_masks(self._footprints, self.image_size), self.images.device)

    @property
    def owned_mask(self) -> torch.Tensor:
        """bool of shape [B, H, W]: the pixels that a metric is to count, so that overlapping tiles count each once.

        Without ``tiles``, and in training, it is `pixel_mask`.
        """
        if self._places is None or np.isnan(self._places).any():
            return self.pixel_mask
        matrices = [self.matrix(index) for index in range(len(self._places))]
        owned = rectangle_masks(self._places[:, 1], matrices, self.image_size)
        return to_device(owned, self.images.device) & self.pixel_mask

    def within_windows(self) -> Self:
        """Return the batch as if each tile were a file, so that `to_original` gives its window and not its scene."""
        if self.windows is None or self._places is None:
            return self
        corners = self.windows[:, :2].numpy()
        matrices = self._matrices @ np.array([translation(left, top) for top, left in corners.tolist()])
        places = self._places - np.pad(corners, [(0, 0), (0, 2)])[:, None]
        return self.replace(original_sizes=self.windows[:, 2:], windows=None, _matrices=matrices, _places=places)

    def to_transformers(self) -> dict[str, Any]:
        """Return the keyword arguments of a Hugging Face model."""
        return {"pixel_values": self.images}

    def matrix(self, index: int) -> Matrix:
        """Return the 3x3 matrix from the pixels (x, y) of a sample's file to those of its image in the batch."""
        if np.isnan(matrix := self._matrices[index]).any():
            raise DataError(
                f"Cannot map back to the original coordinates of {self.names[index]!r}: a transform moved its pixels "
                "in a way that cannot be traced. Training transforms other than Augment are never traced."
            )
        return np.array(matrix)

    def warp(self, index: int) -> Warp:
        """Return the map from a sample's file onto its image in the batch."""
        height, width = self.original_sizes[index].tolist()
        return Warp(self.matrix(index), (height, width), self.image_size)

    def to_original(self, predictions: Any) -> list[Any]:
        """Map a dict for each image, of any of ``boxes``, ``keypoints``, ``mask`` and so on, to its file's pixels."""
        if len(predictions) != len(self.ids) or not all(isinstance(own, Mapping) for own in predictions):
            raise DataError(
                f"predictions must be a list with a dict for each of the batch's {len(self.ids)} images, as in "
                "[{'boxes': own} for own in boxes]."
            )
        return [map_back(own, self.schema, self.warp(index)) for index, own in enumerate(predictions)]

    def in_scene(self, field: Field, prediction: torch.Tensor, index: int, tiles: "ImageBatch") -> torch.Tensor:
        """Return what ``field.to_original`` does for a tile's planes, but resample only its window.

        Args:
            tiles: The batch `within_windows`.
        """
        assert self.windows is not None
        (top, left, height, width), warp = self.windows[index].tolist(), tiles.warp(index)
        shape = (*prediction.shape[:-2], *self.original_sizes[index].tolist())
        if math.prod(shape) * len(self.ids) * prediction.element_size() > _MOST_SCENE_BYTES:
            raise DataError(
                f"A prediction of {list(shape)} for each tile of {self.names[index]!r} would take too much memory. "
                "Use batch.within_windows().to_original(...) with batch.windows, or have PredictionWriter stitch them."
            )
        far_away = Warp(translation(-1, -1), (1, 1), warp.canvas)
        scene = field.to_original(prediction, far_away).expand(shape).clone()
        scene[..., top : top + height, left : left + width] = field.to_original(prediction, warp)
        return scene

    def transformed(self, transform: Callable[[Any], Any]) -> Any:
        """Apply one batch transform. A torchvision v2 transform moves the targets with the images."""
        if type(transform) is torch.nn.Sequential:
            return functools.reduce(lambda batch, member: batch.transformed(member), transform, self)
        if not isinstance(transform, v2.Transform):
            return super().transformed(transform)
        own, images, columns, schema = self.normalization, self.images, dict(self.columns()), self.schema
        normalized = [name for name in schema.images_in(columns) if is_complete(columns[name])]
        if own != Normalization():  # color transforms clamp to 0 and 1, and padding is black
            images = own.undo(images)
            columns |= {name: own.undo(torch.stack(list(columns[name]))) for name in normalized}
        if may_move(transform) and schema.fields_in(columns):  # CutMix, which is for batches without, refuses masks
            columns = {**columns, "pixel_mask": self.pixel_mask.to(torch.uint8)}
            schema = schema.with_fields({"pixel_mask": ClassMask(0)})
        images, changed = transform_batch(transform, images, columns, schema)
        real = {"pixel_mask": changed.pop("pixel_mask").bool()} if "pixel_mask" in changed else {}
        if own != Normalization():
            images = own.redo(images)
            changed |= {name: own.redo(changed[name]) for name in normalized}
        return self.replace(images=images, _matrices=self._matrices * np.nan, **real).with_columns(changed)

    def draw_targets(
        self, picture: PIL.Image.Image, index: int, zoom: float, classes: Sequence[str] = (), alone: str | None = None
    ) -> None:
        """Draw a sample's fields on its picture, which is ``zoom`` times the size of its image.

        Those that are drawn apart are left out, unless ``alone`` names one.
        """
        columns = {name: column for name, column in self.columns().items() if column is not None}
        target = {name: columns[name][index] for name in columns.keys() & {*self.schema.fields, "labels"}}
        target = {name: own for name, own in target.items() if isinstance(own, torch.Tensor)}
        target |= {name: self.normalization.undo(target[name]) for name in self.schema.images_in(target)}
        for name, field in self.schema.fields_in(target).items():
            if field.has_valid_mask:
                target[name] = target[name].where(target.pop(name + VALID), math.nan)
        target = {name: own.numpy(force=True) for name, own in target.items()}
        labels, names = [], []
        if "boxes" in target:
            target = self.schema.drop_empty(target)
            labels = target.get("labels", np.zeros(len(target["boxes"]))).astype(int).tolist()
            names = [classes[label] if classes else str(label) * ("labels" in target) for label in labels]
        for name, field in sorted(self.schema.fields_in(target).items(), key=lambda it: it[0] not in _DRAWN_BELOW):
            if alone == (name if field.is_drawn_apart else None):
                field.draw(target[name], Overlay(picture, zoom, labels, names))

    def with_geometry(self, matrices: NDArray[np.float64], footprints: NDArray[np.float64]) -> Self:
        """Return the batch with each sample's `matrix`, which is NaN where it is not known, and its `Footprint`."""
        return self.replace(_matrices=matrices, _footprints=footprints)

    def with_tiles(self, rows: NDArray[np.float64]) -> Self:
        """Return the batch with each sample's scene, window, and the part of the scene that it owns or NaN."""
        places = rows[:, 1:].reshape(-1, 2, 4)
        scene_ids, windows = (torch.from_numpy(own.round().astype(np.int64)) for own in (rows[:, 0], places[:, 0]))
        return self.replace(scene_ids=scene_ids, windows=windows, _places=places)

    def pack_values(self, targets: list[Sample]) -> Any:
        """Return, in the worker, all that is outside the schema, as `with_targets` takes it."""
        per_object = [self.schema.per_object(target) for target in targets]
        counts = [len(target["boxes"]) if own else 0 for target, own in zip(targets, per_object, strict=True)]
        values: dict[str, Any] = dict.fromkeys(name for target in targets for name in target)
        padded = set()
        for name in values:
            column = [target.get(name) for target in targets]
            rows = zip(column, per_object, counts, strict=True)
            has_rows = all(name in own or (value is None and not count) for value, own, count in rows)
            is_padded = name in self.schema.fields and self.schema.fields[name].is_padded
            if is_padded or (has_rows and any(name in own for own in per_object)):
                padded.add(name)
            if name not in self.schema.fields:
                column = pad_rows(column, OBJECT_LABELS.get(name, 0)) if name in padded else column
                may_be_rows = "boxes" in values and all(isinstance(own, list) for own in column)
                values[name] = _stack_lists(name, column) if may_be_rows else _stack(name, column)
        return values, padded, np.arange(max(counts)) < np.array(counts)[:, None]

    def with_targets(self, columns: dict[str, Any], values: Any, ids: NDArray[np.int64]) -> Self:
        """Return the batch with the fields that were unpacked, and the result of `pack_values`."""
        (targets, padded, object_mask), device = values, self.images.device
        targets = all_to_device(targets, device)
        for name, column in columns.items():
            column = per_image(column, device)
            targets[name] = _stack(name, pad_rows(column) if name in padded else column)
        if "boxes" not in columns:
            return self.replace(targets=targets)
        return self.replace(targets=targets, object_mask=to_device(object_mask, device))

    def columns(self) -> Mapping[str, Any]:
        """Return the targets by name, with boxes as xyxy in pixels."""
        return self.targets if isinstance(self.targets, Mapping) else {}

    def with_columns(self, changed: dict[str, Any]) -> Self:
        """Return the batch with some of its `columns` changed. Objects whose boxes have no area become padding."""
        targets, fields = {**self.targets, **changed}, self.schema.fields_in(changed)
        for name in fields:
            if isinstance(changed[name], list):
                stacked, like = torch.stack([torch.as_tensor(own) for own in changed[name]]), self.targets[name]
                targets[name] = all_to_device(stacked.to(like.dtype), like.device)
        if "boxes" not in changed:
            return self.replace(targets=targets)
        kept = (targets["boxes"][..., 2:] > targets["boxes"][..., :2]).all(dim=-1)
        for name in self.schema.per_object({name: targets[name][0] for name in targets.keys() & {*fields, "labels"}}):
            is_padding = ~kept.view(*kept.shape, *[1] * (targets[name].ndim - 2))
            targets[name] = targets[name].masked_fill(is_padding, OBJECT_LABELS.get(name, 0))
        return self.replace(targets=targets, object_mask=kept)


def map_back(prediction: Mapping[str, Any], schema: Schema, warp: Warp) -> dict[str, Any]:
    """Return one image's predictions in its file's pixels. One that is spatial, but not in the schema, is refused."""
    if warp.size != warp.canvas or not np.allclose(warp.matrix, np.eye(3)):
        advice = "Map such a field yourself, by batch.matrix(index)."
        refuse_left_behind(schema.undeclared(prediction, warp.canvas), "to_original", advice)
    fields = schema.fields_in(prediction).items()
    return {**prediction, **{name: own.to_original(torch.as_tensor(prediction[name]), warp) for name, own in fields}}


def _stack_lists(name: str, column: list[Any]) -> Any:
    """Keep the image as the first index, where `default_collate` would put the row first."""
    try:
        arrays = [np.asarray(own) for own in column]
    except ValueError:  # rows of differing lengths, such as polygons
        return column
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return column
    common = np.result_type(*arrays)
    return _stack(name, [array.astype(common) for array in arrays])


def _stack(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column
    if any(value is None for value in column):
        raise DataError(f"Only some of a batch's samples have {name!r}. Give it to all, or override collate.")
    if isinstance(column[0], np.ndarray) and column[0].dtype.kind in "US":
        return [value.tolist() for value in column]
    try:
        return torch.stack(list(column)) if type(column[0]) is torch.Tensor else default_collate(column)
    except RuntimeError as error:
        raise DataError(
            f"The samples' {name!r} cannot be stacked ({error}). Give them one shape, or override collate."
        ) from error
