"""Batches of images: packed as uint8 planes by a worker, and finished as floats by the loader."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit.engine.loading.batch import Batch, Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import all_to_device, to_device
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Image, Matrix, Size, able_to_hold, size_of
from lightning_data_kit.vision.samples import Sample, as_image
from lightning_data_kit.vision.spatial import refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.augment import DEFAULT_IGNORE_INDEX
from lightning_data_kit.vision.transforms.torchvision_steps import FOR_BATCHES, filling_images_only
from lightning_data_kit.vision.transforms.traits import may_move

BOOKKEEPING = ("id", "name", "original_size", "matrix")
"""What the library adds to a finished sample, for its batch."""


class ImageBatch(Batch):
    """Unpacks as ``images, targets``.

    Attributes:
        images: float32 of shape [B, C, H, W], from 0 to 1 unless ``normalize`` or a transform says otherwise.
        targets: The samples' other fields, collated into one dict.
        names: Each sample's file name or shard key.
        original_sizes: The (height, width) of each image in its file, as int64 of shape [B, 2].
        ignore_index: The value that marks a mask's pixels to leave out of a loss.
    """

    fields: ClassVar[tuple[str, ...]] = ("images", "targets")
    model_inputs = ("images",)
    on_host: ClassVar[tuple[str, ...]] = ("names", "original_sizes", "_matrices", "_normalization")

    images: torch.Tensor
    targets: Any
    names: list[str]
    original_sizes: torch.Tensor
    ignore_index: int
    _matrices: NDArray[np.float64]
    _normalization: Normalization

    def matrix(self, index: int) -> Matrix:
        """Return the 3x3 matrix from the pixels (x, y) of a sample's file to those of its image in the batch."""
        if np.isnan(matrix := self._matrices[index]).any():
            raise DataError(
                f"There is no way back to the pixels of {self.names[index]!r}: a transform moved them in a way that "
                "cannot be followed. Training transforms other than Augment are never followed."
            )
        return np.array(matrix)

    def transformed(self, transform: Callable[[Any], Any]) -> Any:
        """Apply one batch transform. A torchvision v2 transform moves the targets with the images."""
        if type(transform) is torch.nn.Sequential:
            return functools.reduce(lambda batch, step: batch.transformed(step), transform, self)
        if not isinstance(transform, v2.Transform):
            return super().transformed(transform)
        own, images = self._normalization, self.images
        if may_move(transform):
            refuse_left_behind(self._unmoved_by_torchvision(), type(transform).__name__, FOR_BATCHES)
        if own != Normalization():  # colour transforms clamp to 0 and 1, and padding is black
            images = own.undo(images)
        images, targets = filling_images_only(transform)(tv_tensors.Image(images), self._targets_for_torchvision())
        images = images.as_subclass(torch.Tensor)
        if own != Normalization():
            images = v2.functional.normalize(images, list(own.mean), list(own.std))
        moved = self.replace(images=images, _matrices=self._matrices * np.nan)
        return moved._with_targets_from_torchvision(targets, transform)

    @property
    def _size(self) -> Size:
        return self.images.shape[-2], self.images.shape[-1]

    def _resampled_to_original(self, index: int, planes: torch.Tensor, fill: int) -> torch.Tensor:
        """Return planes that cover a sample's image, at any resolution, at the size of its file.

        Floating-point values are interpolated. Others take the nearest, and ``fill`` where a crop has cut them off.
        """
        (height, width), device = self.original_sizes[index].tolist(), planes.device
        if not planes.numel():
            return planes.new_empty((*planes.shape[:-2], height, width))
        to_unit = np.diag([2 / self._size[1], 2 / self._size[0], 1]) @ self.matrix(index)
        (a, b, c), (d, e, f) = to_unit[:2].tolist()
        x, y = torch.arange(width, device=device) + 0.5, torch.arange(height, device=device)[:, None] + 0.5
        grid = torch.stack([a * x + b * y + c - 1, d * x + e * y + f - 1], dim=-1)
        is_score = planes.is_floating_point()
        stacked = planes.reshape(1, -1, *planes.shape[-2:]).float()
        mode = "bilinear" if is_score else "nearest"
        sampled = torch.nn.functional.grid_sample(stacked, grid[None], mode, "border", align_corners=False)
        fill = 0 if is_score or planes.dtype == torch.bool else fill
        sampled = sampled.masked_fill_((grid.abs() > 1).any(dim=-1), fill)
        return sampled.reshape(*planes.shape[:-2], height, width).to(planes.dtype)

    def _unmoved_by_torchvision(self) -> list[tuple[str, Any]]:
        found = spatial_fields(self.targets, self._size, {"mask"}, len(self.images))
        return [field for field in found if not isinstance(field[1], tv_tensors.TVTensor)]

    def _targets_for_torchvision(self) -> Any:
        return {name: self._with_inside(value) if name == "mask" else value for name, value in self.targets.items()}

    def _with_targets_from_torchvision(self, targets: Any, transform: Any) -> "ImageBatch":
        plain = {n: v.as_subclass(torch.Tensor) if isinstance(v, torch.Tensor) else v for n, v in targets.items()}
        if "mask" in targets:
            plain["mask"] = self._ignored_outside(targets["mask"])
        return self.replace(targets=plain)

    def _with_inside(self, masks: torch.Tensor) -> tuple[tv_tensors.Mask, tv_tensors.Mask]:
        """Add masks of ones, whose zeros afterwards show what a transform has filled in with its default of class 0."""
        return tv_tensors.Mask(masks), tv_tensors.Mask(torch.ones_like(masks, dtype=torch.uint8))

    def _ignored_outside(self, pair: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the masks of a transformed `_with_inside`, with ``ignore_index`` wherever they were filled in."""
        masks, inside = (mask.as_subclass(torch.Tensor) for mask in pair)
        wide_enough = torch.promote_types(masks.dtype, torch.uint8 if 0 <= self.ignore_index < 256 else torch.int32)
        return masks.to(wide_enough).masked_fill(inside == 0, self.ignore_index)


@dataclass
class Packer:
    """Packs finished samples into a batch. A kind of data overrides the two methods for its targets."""

    batch_type: ClassVar[type[ImageBatch]] = ImageBatch

    normalization: Normalization
    canvas: Size | None
    ignore_index: int = field(default=DEFAULT_IGNORE_INDEX, kw_only=True)

    def pack(self, samples: Iterable[Sample], most: int, arena: Arena) -> "PackedImages":
        """Pack up to ``most`` samples. With a fixed canvas each image is written as it comes, while it is in cache."""
        canvas = self.canvas
        if canvas is None:
            samples = list(samples)
            heights, widths = zip(*(size_of(as_image(sample["image"])) for sample in samples), strict=True)
            canvas = max(heights), max(widths)
        planes, rest = None, []
        for number, sample in enumerate(samples):
            image = as_image(sample["image"])
            if planes is None:
                planes = arena.empty((most, image.shape[2], *canvas), image.dtype)
            _write(image, planes[number], sample.get("name"))
            rest.append({name: value for name, value in sample.items() if name != "image"})
            if sample.get("mask") is not None:
                rest[-1]["mask"] = _padded(sample["mask"], canvas, self.ignore_index)
        assert planes is not None
        ids, names, sizes, matrices = ([sample.pop(name) for sample in rest] for name in BOOKKEEPING)
        targets = self.pack_targets(rest, canvas, arena)
        return PackedImages(
            self, planes[: len(rest)], np.array(ids), names, np.array(sizes), np.array(matrices), targets
        )

    def pack_targets(self, samples: list[Sample], canvas: Size, arena: Arena) -> Any:
        """Return, in the worker, a compact form of all that the samples hold beside their images."""
        try:
            return default_collate(samples)
        except RuntimeError as error:
            shapes = {name: {getattr(own.get(name), "shape", None) for own in samples} for name in samples[0]}
            uneven = ", ".join(repr(name) for name, found in shapes.items() if len(found) > 1) or "fields"
            raise DataError(
                f"The samples' {uneven} cannot be stacked ({error}). Give them one shape, or override collate."
            ) from error

    def finish_targets(self, packed: "PackedImages", device: torch.device, buffers: BufferPool) -> dict[str, Any]:
        """Return, in the loader's process, the batch's further attributes."""
        return {"targets": all_to_device(packed.targets, device)}


@dataclass
class PackedImages(Packed):
    """A batch on its way from a worker."""

    packer: Packer
    planes: Image
    ids: NDArray[np.int64]
    names: list[str]
    sizes: NDArray[np.int64]
    matrices: NDArray[np.float64]
    targets: Any

    def unpack(self, device: torch.device, buffers: BufferPool) -> Sequence[ImageBatch]:
        normalization = self.packer.normalization
        return [
            self.packer.batch_type().replace(
                images=normalization.apply(self.planes, device, buffers),
                **self.packer.finish_targets(self, device, buffers),
                ids=to_device(self.ids, device),
                names=self.names,
                original_sizes=torch.from_numpy(self.sizes),
                ignore_index=self.packer.ignore_index,
                _matrices=self.matrices,
                _normalization=normalization,
            )
        ]


def _padded(mask: Image, canvas: Size, fill: int) -> Image:
    """Return a mask in the top left of the canvas."""
    if size_of(mask) == canvas:
        return mask
    widths = [(0, side - own) for side, own in zip(canvas, mask.shape, strict=False)] + [(0, 0)] * (mask.ndim - 2)
    return np.pad(able_to_hold(mask, fill), widths, constant_values=fill)


def _write(image: Image, planes: Image, name: Any) -> None:
    """Write an HWC image into the top left of CHW planes, and pad the rest with zeros."""
    height, width, channels = image.shape
    if (channels, image.dtype) != (len(planes), planes.dtype) or height > planes.shape[1] or width > planes.shape[2]:
        raise DataError(
            f"The image of {name!r} is {image.dtype} {list(image.shape)}, which does not fit its batch of "
            f"{planes.dtype} {[*planes.shape[1:], len(planes)]}. Transforms must give all images one type and depth."
        )
    cv2.split(image, list(planes[:, :height, :width]))
    planes[:, height:] = 0
    planes[:, :height, width:] = 0
