"""From samples to a batch: a worker packs them as a few compact arrays, and the loader finishes those on its device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.fields.field import VALID
from lightning_data_kit.vision.fields.planes import resolution_ratio
from lightning_data_kit.vision.fields.values import per_image
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.normalization_checks import looks_normalized
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.resampling import Image, Size, scaled, size_of
from lightning_data_kit.vision.samples import BOOKKEEPING, MISSING, NORMALIZATION, TILE, Sample, as_image, write_planes
from lightning_data_kit.vision.transforms.algebra.colors import stored
from lightning_data_kit.vision.transforms.resizing import padded_size

_COPIES = 3  # of a batch's stored pixels: the loader's, and the next one's samples and planes
_ALWAYS_TRIED = 1 << 30  # bytes. A smaller batch is not what a machine is short of memory for


@dataclass
class Packer:
    """Packs transformed samples.

    Attributes:
        template: A batch without data, of the class and with the settings that each batch is to have.
        canvas: The images' size, or ``None`` to pad them to the largest.
        pad_to: A multiple, or a size, to pad that to.
        pixel_format: Says what white is in uint16 images.
        room: The bytes of memory that the rank has. A batch that needs more is refused before it is allocated.
    """

    template: ImageBatch
    canvas: Size | None
    pad_to: int | Size | None = None
    pixel_format: PixelFormat = RGB
    room: float = math.inf

    def pack(self, samples: Iterable[Sample], most: int, arena: Arena) -> "PackedImages":
        """Pack up to ``most`` samples. With a fixed canvas each image is written as it comes, while it is in cache."""
        canvas, fields = self.canvas, self.template.schema.fields
        if canvas is None:
            samples, canvas = self._measured(samples, most)
        canvas = padded_size(canvas, self.pad_to)
        planes, targets = None, []
        for number, sample in enumerate(samples):
            image = _image_of(sample)
            if planes is None:
                self._check_room(most, canvas, image, sample)
                planes = arena.empty((most, image.shape[2], *canvas), image.dtype)
            elif image.dtype != planes.dtype and not (looks_normalized(image) or looks_normalized(planes[:number])):
                image, planes = self.pixel_format.as_float(image), self._as_float(planes, number, arena)
            write_planes(image, planes[number], sample.get("name"), _padding(sample.get(NORMALIZATION), image, canvas))
            targets.append(self._finished(sample, size_of(image), canvas))
        assert planes is not None
        ids, names, sizes, matrices, footprints = ([target.pop(name) for target in targets] for name in BOOKKEEPING)
        holes = {index: target.pop(MISSING) for index, target in enumerate(targets) if MISSING in target}
        tiles = np.array([target.pop(TILE) for target in targets]) if TILE in targets[0] else None
        normalization, *others = {target.pop(NORMALIZATION, self.template.normalization) for target in targets}
        if others:
            raise DataError("A fused Normalize needs all of a batch's images to have one depth and the same fields.")
        values, columns = self.template.pack_values(targets), {}
        for name, field in fields.items():
            if holders := [index for index, target in enumerate(targets) if target.get(name) is not None]:
                columns[name] = holders, field.pack([targets[index][name] for index in holders], canvas, arena)
        arrays = planes[: len(targets)], np.array(ids), np.array(sizes), np.array(matrices)
        relative = np.array(footprints) / canvas[::-1]
        extras = self.pixel_format.white, holes, tiles, normalization
        return PackedImages(self.template, *arrays, relative, names, columns, values, *extras)

    def _measured(self, samples: Iterable[Sample], most: int) -> tuple[list[Sample], Size]:
        """Return the samples and the size that holds them all. Stop at the first that makes the batch too large."""
        taken, canvas = [], (0, 0)
        for sample in samples:
            height, width = size_of(image := _image_of(sample))
            canvas = max(canvas[0], height), max(canvas[1], width)
            self._check_room(most, canvas, image, sample)
            taken.append(sample)
        return taken, canvas

    def _check_room(self, count: int, canvas: Size, image: Image, sample: Sample) -> None:
        each = math.prod(canvas) * image.shape[2] * (np.float32().itemsize + _COPIES * image.itemsize)
        if count * each <= max(self.room, _ALWAYS_TRIED):
            return
        resize = "a smaller image_size" if self.canvas else "image_size (or eval_image_size) or max_side"
        fewer = f", or a batch_size of at most {fitting}" if (fitting := int(self.room // each)) else ""
        raise DataError(
            f"A batch of {count} images at {canvas[0]} by {canvas[1]} pixels, with {sample.get('name')!r}, needs about "
            f"{count * each / 2**30:.1f} GiB of memory to load, and {self.room / 2**30:.1f} GiB are free for this "
            f"rank. Pass {resize} to shrink the images{fewer}."
        )

    def _as_float(self, planes: Image, count: int, arena: Arena) -> Image:
        """Return float32 planes with the first few images of others, for a batch of files of several depths."""
        if planes.dtype == np.float32:
            return planes
        floats = arena.empty(planes.shape, np.float32)
        for own, out in zip(planes[:count], floats, strict=False):
            out[:] = self.pixel_format.as_float(own.transpose(1, 2, 0)).transpose(2, 0, 1)
        return floats

    def _finished(self, sample: Sample, size: Size, canvas: Size) -> Sample:
        target = {name: value for name, value in sample.items() if name != "image"}
        for name, field in self.template.schema.fields_in(target).items():
            try:
                ratio = resolution_ratio(size_of(as_image(target[name])), size) if field.is_image else 1
                target[name] = field.finish(target[name], canvas if ratio == 1 else scaled(canvas, ratio))
            except DataError as error:
                raise DataError(f"The {name} of {sample['name']!r} cannot be used: {error}") from None
        return target


@dataclass
class PackedImages(Packed):
    """A batch on its way from a worker."""

    template: ImageBatch
    planes: Image
    ids: NDArray[np.int64]
    sizes: NDArray[np.int64]
    matrices: NDArray[np.float64]
    footprints: NDArray[np.float64]
    names: list[str]
    columns: dict[str, tuple[list[int], Any]]  # for each field, the samples that have it, and what it packed
    values: Any
    white: tuple[float, ...]
    holes: dict[int, Image]  # by sample, where its image has no data
    tiles: NDArray[np.float64] | None
    normalization: Normalization  # that of ``normalize``, or of a fused Normalize

    def unpack(self, device: torch.device, buffers: BufferPool) -> Sequence[ImageBatch]:
        columns = {}
        for name, (holders, packed) in self.columns.items():
            for own, column in self._unpacked(name, packed, device, buffers).items():
                if len(holders) < len(self.names):
                    found = dict(zip(holders, per_image(column, device), strict=True))
                    column = [found.get(index) for index in range(len(self.names))]
                columns[own] = column
        batch = self.template.replace(
            images=self.normalization.apply(self.planes, device, buffers, self.white),
            ids=to_device(self.ids, device),
            names=self.names,
            original_sizes=torch.from_numpy(self.sizes),
        )
        batch = batch.with_geometry(self.matrices, self.footprints)
        batch = batch if self.tiles is None else batch.with_tiles(self.tiles)
        for index, missing in self.holes.items():
            height, width = missing.shape
            batch.pixel_mask[index, :height, :width] &= to_device(missing == 0, device)
        return [batch.with_targets(columns, self.values, self.ids)]

    def _unpacked(self, name: str, packed: Any, device: torch.device, buffers: BufferPool) -> dict[str, Any]:
        field = self.template.schema.fields[name]
        column = field.unpack(packed, device, buffers)
        if field.is_image:
            column = self.template.normalization.apply(column, device, buffers, self.white)
        return {name: column.values, name + VALID: column.valid} if field.has_valid_mask else {name: column}


def _padding(to_come: Normalization | None, image: Image, canvas: Size) -> Any:
    """Return what pads an image's planes. After a transform has normalized them, that is its zero."""
    if to_come is None or size_of(image) == canvas:
        return 0
    return stored(to_come.to_stored(np.zeros(image.shape[2]), image.dtype), image.dtype)[:, None, None]


def _image_of(sample: Sample) -> Image:
    image = sample["image"]
    return image if isinstance(image, np.ndarray) and image.dtype == np.uint16 else as_image(image)
