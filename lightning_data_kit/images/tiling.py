"""What the ``tiles`` argument changes in a kind of images, and in its workers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from lightning_data_kit.engine.kept import Kept
from lightning_data_kit.engine.loading.assembler import Job, Recipe
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import parts_in
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.assembler import Fetched, ImageAssembler
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.images.shards import SplitInRuns
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import listed
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.tiles import Tiles
from lightning_data_kit.tiles.scenes import Scenes
from lightning_data_kit.tiles.source import OwnedPixels, TileSource
from lightning_data_kit.tiles.splits import TiledSplits
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.footprints import footprint
from lightning_data_kit.vision.resampling import scaling, size_of
from lightning_data_kit.vision.samples import TILE, Sample
from lightning_data_kit.vision.sources import ImageSource, refuse_large_images
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline

_MOST_DRAWS = 8


class TileAssembler(ImageAssembler):
    """Draws each training window from its sample's key, and says where in its scene a sample lies."""

    source: TileSource
    has_fixed_pixels = False
    _key = 0

    def seed(self, key: int) -> None:
        super().seed(key)
        self._key = key

    def fetch(self, index: int, job: Job) -> Fetched:
        """A random window without any data is drawn again, as a batch of those would make a loss NaN."""
        for draw in range(_MOST_DRAWS):
            tile = self.source.tile(index, derive(self._key, "again", draw) if draw else self._key)
            fetched = super().fetch(index, dataclasses.replace(job, extra=tile))
            if tile.owned or fetched.missing is None or not fetched.missing.all():
                break
        return fetched

    def process(self, sample: Fetched, key: int) -> Sample:
        finished, (scene, window, owned) = super().process(sample, key), sample.job.extra
        scenes, matrix = self.source.scenes, finished["matrix"]
        if window.size != sample.size and not np.isnan(matrix).any():  # it is padded
            finished["footprint"] = footprint(window.size, matrix, size_of(finished["image"]))
        matrix, size = matrix @ window.translation, scenes.size(scene)
        places = np.array([window, owned or [np.nan] * 4], float)
        if isinstance(scenes.source, ImageSource) and (original := scenes.source.original_size(scene)):
            places *= np.tile(np.divide(original, size), 2)
            matrix, size = matrix @ scaling(original, size), original
        where = np.array([scene, *places.ravel()])
        return {**finished, "name": scenes.name(scene), "original_size": size, "matrix": matrix, TILE: where}


class TilingKind(ImageKind):
    """A kind whose DataModule takes ``tiles``. What is read and fitted stays whole scenes, and the splits are tiles."""

    sample_arguments = ImageKind.sample_arguments | {"tiles"}
    preprocessing_defaults = ImageKind.preprocessing_defaults | {"tiles": None, "apply_exif": True}
    takes_part_dicts = True
    predicts_any_batch = False
    scenes_class: ClassVar[type[Scenes]] = Scenes

    @property
    def tiles(self) -> Tiles | None:
        """The ``tiles`` argument."""
        return Tiles.of(self.module.tiles)

    def check_arguments(self) -> None:
        super().check_arguments()
        if self.tiles and parts_in(self.module.data, plain=True):
            raise DataError("tiles cannot be cut from a list of parts. Give the scenes as one dataset.")

    def joined(self, layout: Layout, split: str) -> Any:
        if self.tiles and len(layout.sources) > 1:
            raise DataError(f"With tiles, {split} can be one Part, but not several. Use {split}_sets.")
        return super().joined(layout, split)

    def splits(self, earlier: State | None) -> Splits:
        if (tiles := self.tiles) is None:
            return super().splits(earlier)
        settings = SplitInRuns.of(self.module)
        return TiledSplits(self._scenes, self.schema, tiles, settings, self.module.predict, earlier)

    def readable(self, subset: Split, split: str) -> Split:
        if not isinstance(source := subset.source, TileSource):
            return subset
        cache, schema = Cache(self.module.cache), self.schema()
        source.pixel_format, source.ignore_index = self.pixel_format, self.module.ignore_index
        scenes = source.scenes.cached(cache, self.run.shared, split in ("test", "predict") and cache.in_memory)
        if source.tiles.object_share and split == "train":
            scenes.find_objects(np.unique([region.scene for region in source.trained_regions]), schema)
        return Split(source.reading(scenes, schema), subset.ids)

    def counted_once(self, train: Split) -> Split:
        if not isinstance(source := (readable := super().counted_once(train)).source, TileSource):
            return readable
        return Split(OwnedPixels(source), source.grid_ids())

    def whole(self, subset: Split) -> Split:
        if not isinstance(source := subset.source, TileSource):
            return subset
        return Split(source.scenes.source, np.unique(source.scenes_of(listed(subset.ids))))

    def kept(self, subset: Split, names: Sequence[str]) -> Kept:
        return super().kept(self.whole(subset), names)

    def order_settings(self) -> State:
        return super().order_settings() | ({"tiles": self.tiles.draws} if self.tiles else {})

    def _scenes(self, split: str) -> Scenes:
        source, array_format = self.run.source(split), self.array_format
        if isinstance(source, ImageSource):
            source.pixel_format, source.ignore_index = self.pixel_format, self.module.ignore_index
        return self.scenes_class(source, array_format)

    def assembler_class(self) -> type[ImageAssembler]:
        return TileAssembler if self.tiles else ImageAssembler

    def check_files(self, source: Any, split: str) -> None:
        if not self.tiles:
            if self.module.on_error != "skip" and getattr(source, "checked_format", None) is None:
                refuse_large_images(source)
            super().check_files(source, split)
        elif (tiled := self.run.splits[split]).source.checked_format != self.pixel_format:  # type: ignore[attr-defined]
            super().check_files(self.readable(tiled, split).source, split)
            tiled.source.checked_format = self.pixel_format  # type: ignore[attr-defined]

    def decode_cache(self, recipe: Recipe, pipeline: ImagePipeline, part: str = "") -> DecodeCache | None:
        return None if self.tiles else super().decode_cache(recipe, pipeline, part)
