"""Read the masks of large scenes by windows."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.segmentation.drawn import DrawnSource
from lightning_data_kit.segmentation.masks import at_image_size, runs_of
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.tiles.layers import Layer, TiffWindows, WholeLayer
from lightning_data_kit.tiles.sampling import SceneObjects
from lightning_data_kit.tiles.scenes import Scenes
from lightning_data_kit.tiles.source import SceneRegion
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Image

_OBJECT_CELL = 64  # pixels, within which a class counts as one object


class DrawnMask(Layer):
    """Paints only the objects that reach into a window."""

    def __init__(self, source: DrawnSource, index: int) -> None:
        super().__init__(tuple(source.objects.sizes[index].tolist()), (1, 1))
        self._source, self._index = source, index

    def decode(self, window: Window) -> list[Image]:
        return [self._source.mask(self._index, window)]

    def finished(self, arrays: list[Image]) -> Image:
        return arrays[0]


def mask_parts(source: MaskSource, index: int) -> Iterator[Any]:
    """Yield the ``extra`` with which a source reads each part of a mask. Most formats are one part."""
    if isinstance(source, DrawnSource):
        yield from DrawnMask(source, index).parts()
    elif layer := TiffWindows.of(source.store, index, "mask", lambda data: {(index, "mask"): data}):
        yield from (layer.finished(layer.decode(part)) for part in layer.parts())
    else:
        yield None


class MaskScenes(Scenes):
    """Scenes with masks, if their source has any."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.roles += ("mask",)
        self._has_mask_files = self.has_files and isinstance(self.source, MaskSource)
        self._objects: dict[int, SceneObjects] = {}

    def pixels(self, scene: int, window: Window) -> Pixels:
        pixels = super().pixels(scene, window)
        return pixels._replace(mask=self.read(scene, "mask", window)) if self._has_mask_files else pixels

    def open(self, scene: int, role: str) -> Layer:
        if role != "mask":
            return super().open(scene, role)
        if isinstance(self.source, DrawnSource):
            return DrawnMask(self.source, scene)
        source = self.source
        layer = TiffWindows.of(source.store, scene, role, lambda data: source.mask(scene, {(scene, role): data}))
        if layer and layer.size == self.size(scene):
            return layer
        return WholeLayer(self.size(scene), functools.partial(self._whole_mask, scene), lambda arrays: arrays[0])

    def objects(self, scene: int, schema: Schema) -> SceneObjects:
        if scene not in self._objects:
            self._objects[scene] = self._scanned(scene, schema)
        return self._objects[scene]

    def find_objects(self, scenes: Ids, schema: Schema) -> None:
        for scene in progress(scenes.tolist(), "Finding objects", unit="mask"):
            try:
                self.objects(scene, schema)
            except (DataError, OSError):  # which the loader reports, or skips
                continue

    def parts(self, region: SceneRegion) -> list[SceneRegion]:
        """Return the parts in which a region's mask is best read."""
        windows = self.layer(region.scene, "mask").parts(region.window) if self._has_mask_files else [region.window]
        return [SceneRegion(region.scene, window) for window in windows]

    def mask(self, part: SceneRegion, schema: Schema) -> Image | None:
        """Return a part's mask, without its image if that can be."""
        if self._has_mask_files:
            layer = self.layer(part.scene, "mask")
            return np.asarray(layer.finished(layer.read(part.window)))
        if (mask := self.fields(part.scene, schema).get("mask")) is not None:
            return np.asarray(mask[part.window.within(Window(0, 0, *self.size(part.scene)))])
        return self.pixels(*part).mask

    def _whole_mask(self, scene: int) -> list[Image]:
        return [at_image_size(self.source.mask(scene), self.size(scene), self.source.store.place(scene))]

    def _scanned(self, scene: int, schema: Schema) -> SceneObjects:
        def scan() -> Arrays:
            parts = self.parts(SceneRegion(scene, Window(0, 0, *self.size(scene))))
            masks = ((self.mask(part, schema), part.window) for part in parts)
            found = [_spots(mask, window, schema.fields["mask"].fill) for mask, window in masks if mask is not None]
            return {"spots": np.concatenate([np.empty((0, 3), np.int32), *found])}

        key = f"objects-{derive(1, getattr(self.source, 'cache_key', ''), scene):016x}"
        spots = (cached_arrays("masks", key, scan) if self._has_mask_files else scan())["spots"]
        return SceneObjects(np.hstack([spots[:, :2], spots[:, :2] + 1]), spots[:, 2])


class RegionMasks:
    """The masks of some regions in parts, as a source whose classes can be counted."""

    def __init__(self, scenes: MaskScenes, regions: list[SceneRegion], schema: Schema) -> None:
        self._scenes, self._schema = scenes, schema
        self._parts = [part for region in regions for part in scenes.parts(region)]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        part = self._parts[index]
        return {"image": np.zeros(part.window.size, np.uint8), "mask": self._scenes.mask(part, self._schema)}


def _spots(mask: Image, part: Window, ignore_index: float) -> NDArray[np.int32]:
    """Return (x, y, class) for each class but 0 in each small cell: the middle of its longest run there."""
    if not mask.any():
        return np.empty((0, 3), np.int32)
    if mask.dtype.kind == "f":  # values to regress on
        mask = (np.abs(np.atleast_3d(mask)) > 0).any(axis=2).view(np.uint8)
    elif mask.ndim == 3:  # a plane for each class
        mask = ((mask == 1).argmax(axis=2) + 1) * (mask == 1).any(axis=2)
    cells = np.pad(mask, [(0, 0), (0, -part.width % _OBJECT_CELL)]).reshape(-1, _OBJECT_CELL)
    values, lengths = runs_of(np.pad(cells, [(0, 0), (0, 1)]))  # a column of 0 ends the runs at each cell's edge
    kept = (values != 0) & (values != ignore_index)
    middles, values, lengths = (np.cumsum(lengths) - (lengths + 1) // 2)[kept], values[kept], lengths[kept]
    rows, offsets = np.divmod(middles, _OBJECT_CELL + 1)
    y, column = np.divmod(rows, len(cells) // part.height)
    keys = (values.astype(np.int64) << 40) + (y // _OBJECT_CELL << 20) + column
    order = np.lexsort((-lengths, keys))
    firsts = order[np.diff(keys[order], prepend=-1) != 0]
    spots = np.column_stack([part.left + column * _OBJECT_CELL + offsets, part.top + y, values])
    return spots[firsts].astype(np.int32)
