"""The source whose samples are windows of another's."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.randomness import generator
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive, digest
from lightning_data_kit.order.orders import Ids, Order, Span
from lightning_data_kit.order.splits import Labels
from lightning_data_kit.tiles.sampling import TrainingArea, centers_in
from lightning_data_kit.tiles.scenes import Scenes
from lightning_data_kit.tiles.settings import Tiles
from lightning_data_kit.tiles.windows import Grid, Window
from lightning_data_kit.vision.fields import Schema, Warp
from lightning_data_kit.vision.fields.boxes import areas, shorter_sides
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.ragged import offsets_of, ranges
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.sources import ImageSource
from lightning_data_kit.vision.spatial import refuse_left_behind

_MOST_TILES = 1 << 24


class SceneRegion(NamedTuple):
    """A scene, or a block of one, which belongs to one split."""

    scene: int
    window: Window


class Tile(NamedTuple):
    """Where a sample lies. One on a grid owns some of its pixels, and a drawn one has ``None``."""

    scene: int
    window: Window
    owned: Window | None = None


class TileSource(ImageSource):
    """The first ids are the grid tiles of each region. Each further one stands for a random window of one scene.

    `pixels` and `fields` take the `Tile` as their ``extra``. Without it, a random window is always the same one.
    Pixels always come at the scene's own resolution.

    Args:
        trained: The numbers of the regions that windows are drawn from.
        schema: Returns the fields that move with the image.
    """

    def __init__(
        self,
        scenes: Scenes,
        tiles: Tiles,
        regions: Sequence[SceneRegion],
        trained: Iterable[int],
        schema: Callable[[], Schema],
    ) -> None:
        self.schema, self.stored_fields = schema, getattr(scenes.source, "stored_fields", {})
        self.scenes, self.tiles, self._regions, self._shape = scenes, tiles, regions, tiles.shape
        _check_sizes(scenes, tiles)
        self._grids = [Grid(region.window, self._shape, tiles.stride) for region in regions]
        self._trained = np.sort(np.fromiter(trained, np.int64))
        self._region_scenes = np.array([region.scene for region in regions])
        counts = np.array(list(map(len, self._grids)))
        drawn = np.bincount(self._region_scenes[self._trained], counts[self._trained], len(scenes)).astype(np.int64)
        if tiles.per_image:
            drawn[drawn > 0] = tiles.per_image
        self._starts = offsets_of(np.append(counts, drawn))
        self._layout = digest([region.window for region in regions], self._trained)
        self.names = _Names(self)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def reading(self, scenes: Scenes, schema: Schema) -> Self:
        """Return a copy that reads through these scenes, and has all that it needs in a worker."""
        source = copy.copy(self)
        vars(source).update(scenes=scenes, schema=functools.partial(Schema, schema.fields), names=_Names(source))
        return source

    @property
    def cache_key(self) -> str:  # type: ignore[override]
        """Names the windows for what is fitted to them. It is the scenes' pixels that are cached."""
        key = getattr(self.scenes.source, "cache_key", "")
        return key and f"{key} {self.tiles.draws} {self._layout}"

    @property
    def has_blocks(self) -> bool:
        """Whether any scene is cut into blocks for the splits."""
        return len(self._regions) > len(self.scenes)

    @property
    def drawn_ids(self) -> Order:
        """The ids of training."""
        return Span(int(self._starts[len(self._regions)]), len(self))

    @property
    def trained_regions(self) -> list[SceneRegion]:
        """What training's windows are drawn from."""
        return [self._regions[number] for number in self._trained.tolist()]

    def grid_ids(self, regions: Ids | None = None) -> Ids:
        """Return the tiles that cover some regions, by default those of training."""
        regions = self._trained if regions is None else np.sort(regions)
        return ranges(self._starts[regions], np.diff(self._starts)[regions])

    def regions_of(self, ids: Ids) -> list[SceneRegion]:
        """Return the regions that some tiles of the grid lie in."""
        return [self._regions[number] for number in np.unique(self._starts.searchsorted(ids, "right") - 1).tolist()]

    def scenes_of(self, ids: Ids) -> Ids:
        """Return the scene that each of some samples lies in."""
        owners = np.append(self._region_scenes, np.arange(len(self.scenes)))
        return owners[self._starts.searchsorted(ids, "right") - 1]

    @property
    def labels(self) -> Labels | None:
        """The classes of each sample's scene."""
        return self.scenes.labels(self.scenes_of(np.arange(len(self))))

    @property
    def sizes(self) -> NDArray:
        """Each sample's (height, width)."""
        return np.broadcast_to(self._shape, (len(self), 2))

    def name(self, index: int) -> str:
        """Say where a sample lies, or for a random window in which scene."""
        if index >= self._starts[len(self._regions)]:
            return self.scenes.name(int(self.scenes_of(np.array([index]))[0]))
        return self.scenes.describe(*self.tile(index)[:2])

    def tile(self, index: int, key: int = 0) -> Tile:
        """Return where a sample lies. A random window follows from the id and the key alone."""
        group = int(self._starts.searchsorted(index, "right")) - 1
        if group < len(self._regions):
            grid, number = self._grids[group], index - int(self._starts[group])
            return Tile(self._regions[group].scene, grid.window(number), grid.owned(number))
        scene, rng = group - len(self._regions), generator(derive(key, "window", index))
        area = self._training_area(scene)
        if rng.random() < self.tiles.object_share:
            objects = area.own(self.scenes.objects(scene, self.schema()))
            if len(objects.boxes):
                return Tile(scene, area.on_object(objects, rng))
        return Tile(scene, area.anywhere(rng))

    def overlaps(self, index: int) -> Iterator[tuple[Window, int]]:
        """Return the `Grid.overlaps` of a tile of the grid."""
        region = int(self._starts.searchsorted(index, "right")) - 1
        return self._grids[region].overlaps(index - int(self._starts[region]))

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        scene, window, _ = extra or self.tile(index)
        return _padded(self.scenes.pixels(scene, window), self._shape)

    def field_pixels(self, index: int, first: Pixels, extra: Any, caches: Mapping[str, Any]) -> dict[str, Pixels]:
        scene, window, _ = extra or self.tile(index)
        found = self.scenes.planes(scene, window)
        if window.size == self._shape:
            return found
        warp = Warp(np.eye(3), window.size, self._shape, None)
        for name, pixels in found.items():
            if (field := self.stored_fields[name]).is_image:
                found[name] = _padded(pixels, self._shape)
            else:
                found[name] = Pixels(field.warp(field.validate(pixels.image, window.size), warp), self._shape)
        return found

    def fields(self, index: int, extra: Any = None) -> Sample:
        tile, schema = extra or self.tile(index), self.schema()
        sample, window = dict(self.scenes.fields(tile.scene, schema)), tile.window
        size = self.scenes.size(tile.scene)
        if window.size != size:
            refuse_left_behind(schema.undeclared(sample, size), "Cutting tiles")
        if sample.get("boxes") is not None:
            sample.setdefault("image_id", tile.scene)
            sample = schema.select(sample, np.flatnonzero(self._are_shown(sample["boxes"], tile)))
            if tile.owned:
                sample["owned"] = centers_in(sample["boxes"], tile.owned)
        sample = schema.warp(sample, Warp(window.translation, size, window.size, None))
        if window.size != self._shape:
            sample = schema.warp(sample, Warp(np.eye(3), window.size, self._shape, None))
        if sample.get("boxes") is not None:
            sample["boxes"] = sample["boxes"].astype(np.float32)
        plain = {name: copy.deepcopy(value) for name, value in sample.items() if name not in schema.fields}
        return sample | plain

    def _are_shown(self, boxes: NDArray, tile: Tile) -> NDArray[np.bool_]:
        """A grid keeps every piece of a box. Training drops slivers, and measures a large box by what could fit."""
        left, top, right, bottom = tile.window.box
        pieces = np.clip(boxes, (left, top, left, top), (right, bottom, right, bottom))
        if tile.owned:
            return areas(pieces) > 0
        most = np.minimum(boxes[:, 2:] - boxes[:, :2], tile.window.size[::-1]).prod(axis=1)
        is_enough = (shorter_sides(pieces) > 1) & (areas(pieces) >= self.tiles.min_visibility * most)
        shown: NDArray[np.bool_] = is_enough | (pieces == boxes).all(axis=1)
        return shown

    def _training_area(self, scene: int) -> TrainingArea:
        first, stop = self._region_scenes.searchsorted([scene, scene + 1]).tolist()
        trained = set(self._trained[slice(*self._trained.searchsorted([first, stop]))].tolist())
        own = [self._regions[number].window for number in range(first, stop) if number in trained]
        held_out = [self._regions[number].window for number in range(first, stop) if number not in trained]
        return TrainingArea(self.scenes.size(scene), self._shape, own, held_out)


class OwnedPixels(ImageSource):
    """What each tile of a grid owns, so that statistics count each pixel once."""

    def __init__(self, tiles: TileSource) -> None:
        self._tiles, self.pixel_format, self.cache_key = tiles, tiles.pixel_format, tiles.cache_key

    def __len__(self) -> int:
        return len(self._tiles)

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        scene, window, owned = self._tiles.tile(index)
        return self._tiles.scenes.pixels(scene, owned or window)


def _check_sizes(scenes: Scenes, tiles: Tiles) -> None:
    """Refuse a scene whose grid would fill the memory, as a damaged header's may."""
    counts = np.ceil(scenes.sizes / tiles.stride).prod(axis=1)
    if counts.max() > _MOST_TILES:
        height, width = scenes.size(scene := int(counts.argmax()))
        raise DataError(
            f"At {width:,} x {height:,} pixels, {scenes.name(scene)!r} has more than the {_MOST_TILES:,} tiles that a "
            "scene may have. Unless its header is damaged, use larger tiles or less overlap."
        )


def owned_part(sample: Sample, tile: Tile) -> Sample:
    """Return a grid tile's ``mask`` and ``labels`` without what its neighbors own, to be counted."""
    part = dict(sample)
    if tile.owned and sample.get("mask") is not None:
        part["mask"] = sample["mask"][tile.owned.within(tile.window)]
    if "owned" in sample and "labels" in sample:
        part["labels"] = sample["labels"][sample["owned"]]
    return part


class _Names(Sequence[str]):
    def __init__(self, source: TileSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        ids = range(len(self))[index]
        return list(map(self._source.name, ids)) if isinstance(ids, range) else self._source.name(ids)


def _padded(pixels: Pixels, size: Size) -> Pixels:
    """Fill a tile that is larger than its scene, at the bottom and the right, with pixels that have no data."""
    if pixels.size == size:
        return pixels

    def padded(array: Image, fill: int = 0) -> Image:
        grown = np.full((*size, *array.shape[2:]), fill, array.dtype)
        grown[: array.shape[0], : array.shape[1]] = array
        return grown

    missing = np.zeros(pixels.size, np.uint8) if pixels.missing is None else pixels.missing
    return Pixels(padded(pixels.image), size, None if pixels.mask is None else padded(pixels.mask), padded(missing, 1))
