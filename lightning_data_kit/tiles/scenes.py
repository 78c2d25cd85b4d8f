"""Read any window of a source's samples, which are too large to be read whole each time."""

import contextlib
import copy
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.sources import labels_of, names_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids, permutation
from lightning_data_kit.order.splits import Labels
from lightning_data_kit.storage.cache import Arrays, Cache, cached_arrays
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.tiles.cells import CellCache
from lightning_data_kit.tiles.layers import (
    Layer,
    TiffImage,
    TiffWindows,
    WholeLayer,
    as_npy,
    has_usable_blocks,
    open_tiff,
)
from lightning_data_kit.tiles.sampling import SceneObjects
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.decoding import are_full_range
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Field, Schema
from lightning_data_kit.vision.fields.class_mask import ClassMask
from lightning_data_kit.vision.headers import Header, as_a_scene
from lightning_data_kit.vision.pixel_format import PixelFormat
from lightning_data_kit.vision.pixels import Pixels, pixels_of_array
from lightning_data_kit.vision.ragged import ranges
from lightning_data_kit.vision.resampling import Image, Size, size_of
from lightning_data_kit.vision.samples import Sample, as_array, is_image_sample
from lightning_data_kit.vision.sources import ImageSource, field_values, header_in, store_of

_MOST_OPEN = 512  # layers, whose tags a process keeps
_MOST_FIELD_BYTES = 1 << 27
_RANGE_PROBES = 16


class Scenes:
    """The samples of a source, window by window. A task with further files adds to `roles`, `open` and `pixels`.

    Args:
        array_format: What is done to the images of a source that returns arrays.

    Attributes:
        has_files: Whether the library reads the source's files, and so can read parts of them.
        roles: The layers that a scene may have.
    """

    def __init__(self, source: Any, array_format: PixelFormat) -> None:
        self.source, self._array_format = source, array_format
        is_ours = store_of(source) is not None and type(source).pixels.__module__.startswith("lightning_data_kit.")
        self.has_files: bool = is_ours
        self._stored: Mapping[str, Field] = getattr(source, "stored_fields", {})
        self.roles = ("image", *self._stored)
        self._cells: CellCache | None = None
        self._planes: dict[int, list[str]] = {}
        self._forget()

    def __len__(self) -> int:
        return len(self.source)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_layers", "_latest", "_fields")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def cached(self, cache: Cache, held: dict[str, Any], is_read_once: bool) -> Self:
        """Return a copy that keeps what it decodes. The arguments are those of `CellCache`."""
        layers = [f"{role} as {type(self._stored.get(role)).__qualname__}" for role in self.roles]
        cells = CellCache(cache, self.source, self.sizes, layers, held, is_read_once)
        scenes = copy.copy(self)
        vars(scenes).update(_cells=cells)
        return scenes

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each scene's (height, width). One that cannot be read has a pixel, so that the loader meets its fault."""
        return self._headers[:, :2].astype(np.int64).clip(1)

    def size(self, scene: int) -> Size:
        """Return one of the `sizes`."""
        height, width, _ = self._headers[scene].tolist()
        return max(height, 1), max(width, 1)

    def name(self, scene: int) -> str:
        """Return a scene's name, or else its number."""
        names = names_of(self.source)
        return str(scene if names is None else names[scene])

    def describe(self, scene: int, window: Window) -> str:
        """Name a part of a scene, for a message."""
        if window.size == self.size(scene):
            return self.name(scene)
        return f"{self.name(scene)} [{window.top}:{window.bottom}, {window.left}:{window.right}]"

    def labels(self, owners: Ids) -> Labels | None:
        """Return the classes of some parts, which are those of the scenes that they lie in."""
        if getattr(self.source, "labels", None) is None:
            return None
        held, values = labels_of(self.source, True, "tiles").distinct()
        edges = np.searchsorted(held.samples, np.arange(len(self) + 1))
        counts = np.diff(edges)[owners]
        return Labels(np.arange(len(owners)).repeat(counts), values[held.classes[ranges(edges[owners], counts)]])

    def check(self, scene: int) -> None:
        """Raise what is wrong with a scene whose size could not be read."""
        if not self._headers[scene, 0]:
            try:
                self.pixels(scene, Window(0, 0, 1, 1))
            except (DataError, OSError) as error:
                raise DataError(f"Could not read {self.name(scene)!r}: {error}") from None

    def geotags(self, scene: int) -> list[Any] | None:
        """Return a TIFF's georeferencing, as `TiffReader` does, or ``None`` for another format."""
        opened = open_tiff(self.source.store, scene, "image") if self.has_files else None
        return opened and opened[1].geotags

    def pixels(self, scene: int, window: Window) -> Pixels:
        """Return a window's pixels, in new arrays."""
        pixels: Pixels = self.read(scene, "image", window)
        return pixels

    def planes(self, scene: int, window: Window) -> dict[str, Pixels]:
        """Return a window of each declared field that is a file with a value for each of the scene's pixels."""
        return {name: self.read(scene, name, window) for name in self._plane_names(scene)}

    def fields(self, scene: int, schema: Schema) -> Sample:
        """Return the rest of a whole scene, which must not be changed."""
        if (found := self._fields.pop(scene, None)) is None:
            if isinstance(self.source, ImageSource):
                found = self._other_stored(scene) | self.source.fields(scene)
            else:
                sample = self._sample(scene)
                names = "image", *schema.images_in(sample)
                images = {name: pixels_of_array(sample[name], self._array_format).image for name in names}
                found = schema.validate(sample | images)
                del found["image"]
            while self._fields and sum(map(_bytes_in, [found, *self._fields.values()])) > _MOST_FIELD_BYTES:
                self._fields.popitem(last=False)
        self._fields[scene] = found
        return found

    def objects(self, scene: int, schema: Schema) -> SceneObjects:
        """Return what ``object_share`` places windows on."""
        fields = self.fields(scene, schema)
        boxes = np.empty((0, 4)) if fields.get("boxes") is None else fields["boxes"]
        return SceneObjects(boxes, np.unique(fields.get("labels", np.zeros(len(boxes))), return_inverse=True)[1])

    def find_objects(self, scenes: Ids, schema: Schema) -> None:
        """Do, once for all workers, any scan that `objects` needs for these scenes."""

    def read(self, scene: int, role: str, window: Window) -> Any:
        """Return what a window has in one of the `roles`."""
        layer = self.layer(scene, role)
        if self._cells is None:
            arrays = layer.read(window)
        else:
            arrays = self._cells.read(layer, window, scene, self.roles.index(role))
        return layer.finished([array if array.flags.owndata else array.copy() for array in arrays])

    def layer(self, scene: int, role: str) -> Layer:
        """Return a scene's layer, which each process opens once."""
        if (layer := self._layers.pop((scene, role), None)) is None:
            layer = self.open(scene, role)
            layer.latest = self._latest[role]
        self._layers[scene, role] = layer
        if len(self._layers) > _MOST_OPEN:
            self._layers.popitem(last=False)
        return layer

    def open(self, scene: int, role: str) -> Layer:
        """Open a scene's file in one of the `roles`."""
        size, field = self.size(scene), self._stored.get(role)
        if field and not field.is_image:
            in_parts = TiffWindows.of(self.source.store, scene, role, lambda data: _plain([field.decode(data)]))
            return in_parts or WholeLayer(size, lambda: [field.decode(self.source.member(scene, role))], _plain)
        opened = open_tiff(self.source.store, scene, role) if self.has_files else None
        if (
            opened
            and (opened[1].orientation if field else self._headers[scene, 2]) == 1
            and has_usable_blocks(opened[1])
        ):
            if opened[1].size != size:
                raise DataError("its size is not the one that it had at set-up")
            return TiffImage(*opened, self.source.pixel_format, lambda: self._is_full_range)
        return WholeLayer(size, functools.partial(self._decoded, scene, role), _pixels_of_whole)

    def _forget(self) -> None:
        self._layers: OrderedDict[tuple[int, str], Layer] = OrderedDict()
        self._latest: dict[str, list[Any]] = defaultdict(list)
        self._fields: OrderedDict[int, Sample] = OrderedDict()

    def _sample(self, scene: int) -> Sample:
        if not is_image_sample(sample := self.source[scene]):
            STANDARD_SCHEMA.validate(sample)  # which says what it lacks
        return dict(sample)

    def _plane_names(self, scene: int) -> list[str]:
        if scene not in self._planes:
            names = [name for name, own in self._stored.items() if own.is_image or isinstance(own, ClassMask)]
            headers = {name: header_in(self.source.store, scene, name) for name in names}
            self._planes[scene] = [name for name, header in headers.items() if header[:2] == self.size(scene)]
        return self._planes[scene]

    def _other_stored(self, scene: int) -> Sample:
        """Return the declared fields that are read whole: points, boxes, and planes of another resolution."""
        source, size, decoded = self.source, self.size(scene), {}
        for name, own in self._stored.items():
            if name not in self._plane_names(scene) and source.store.sizes[name][scene] >= 0:
                data = source.member(scene, name)
                with as_a_scene():
                    decoded[name] = source.decode(data, None) if own.is_image else Pixels(own.decode(data), size)
        if not decoded:
            return {}
        corner = self.read(scene, "image", Window(0, 0, 1, 1)).image
        first = Pixels(np.broadcast_to(corner, (*size, corner.shape[2])), size)
        return field_values(self._stored, decoded, first, source.pixel_format)

    def _decoded(self, scene: int, role: str) -> list[Image]:
        if role != "image":
            pixels = self.source.decode(self.source.member(scene, role), None)
        elif self.has_files:
            header = Header(*self._headers[scene].tolist())
            pixels = self.source.decode(self.source.image_bytes(scene), None, header if header.height else None)
        elif isinstance(self.source, ImageSource):
            pixels = self.source.pixels(scene)
        else:
            pixels = pixels_of_array(self._sample(scene)["image"], self._array_format)
        missing = np.broadcast_to(np.uint8(0), pixels.size) if pixels.missing is None else pixels.missing
        return [pixels.image, missing, *([] if pixels.mask is None else [pixels.mask])]

    @functools.cached_property
    def _headers(self) -> NDArray[np.int32]:
        if not self.has_files:
            return np.array([(*self._own_size(scene), 1) for scene in range(len(self))], np.int32)
        if (known := getattr(self.source, "headers", None)) is not None:
            return np.asarray(known)
        store = self.source.store

        def scan() -> Arrays:
            found = concurrently(functools.partial(header_in, store), range(len(self)), threads=not store.is_local)
            return {"headers": np.array(list(progress(found, "Reading image sizes", len(self), "image")), np.int32)}

        return cached_arrays("image-sizes", f"1-{derive('scenes', store.key):016x}", scan)["headers"]

    def _own_size(self, scene: int) -> Size:
        if isinstance(self.source, ImageSource):
            return self.source.pixels(scene).size
        return size_of(as_array(self._sample(scene)["image"]))

    @functools.cached_property
    def _is_full_range(self) -> bool:
        """Whether the 16-bit scenes use their range, judged by the same few pixels in every process."""
        files = []
        for scene in permutation(len(self), 0).take(np.arange(min(len(self), _RANGE_PROBES))).tolist():
            with contextlib.suppress(DataError):  # which is reported when that scene's turn comes
                if isinstance(layer := self.layer(scene, "image"), TiffImage):
                    values = layer.probe().values
                    files.append(as_npy(values[..., : 3 if values.shape[2] > 2 else 1]))
        return are_full_range(files)


def _plain(arrays: list[Image]) -> Pixels:
    return Pixels(arrays[0], size_of(arrays[0]))


def _pixels_of_whole(arrays: list[Image]) -> Pixels:
    image, missing, *mask = arrays
    return Pixels(image, size_of(image), mask[0] if mask else None, missing if missing.any() else None)


def _bytes_in(fields: Sample) -> int:
    return sum(getattr(value, "nbytes", 0) for value in fields.values()) + (1 << 18)
