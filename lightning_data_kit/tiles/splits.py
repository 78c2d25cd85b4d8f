"""Splits of tiles. They go by scene, and a single scene is cut into blocks that share no pixel."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.identities import Basis, identified
from lightning_data_kit.engine.selection.sources import LazyColumns, Source, Split, fingerprint
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_fraction
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, derive, keyed
from lightning_data_kit.order.orders import listed
from lightning_data_kit.order.splits import Labels
from lightning_data_kit.tiles.scenes import Scenes
from lightning_data_kit.tiles.settings import Tiles
from lightning_data_kit.tiles.source import SceneRegion, TileSource
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.resampling import Size

_MOST_BLOCKS_A_SIDE = 10
_ENOUGH_BLOCKS = 20


class Blocks:
    """What is split in place of some scenes: the blocks of those that are cut, and the others whole.

    Args:
        layouts: For each scene that is cut, its numbers of rows and columns.
    """

    def __init__(self, scenes: Scenes, layouts: dict[int, Size]) -> None:
        self._scenes, self._layouts = scenes, layouts
        self.regions = [
            SceneRegion(scene, block)
            for scene in range(len(scenes))
            for block in _blocks(scenes.size(scene), layouts.get(scene, (1, 1)))
        ]
        self._owners = np.array([region.scene for region in self.regions])
        self.names = [scenes.describe(*region) for region in self.regions]
        self.split_names = [str(region.window.box) for region in self.regions]  # the same under any name of the file
        self.fingerprint = f"{derive(fingerprint(scenes.source), str(layouts)):016x}"
        self.columns = LazyColumns(list(getattr(scenes.source, "columns", ())), self._column)

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: int) -> SceneRegion:
        return self.regions[index]

    @property
    def labels(self) -> Labels | None:
        """The classes of each block's scene."""
        return self._scenes.labels(self._owners)

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Record how each scene is cut, so that neither another tile size nor further scenes move a block."""
        known = identified(self._scenes.source)
        basis = known.identity_basis(ignored) if known else {}
        identities = _identities(self._scenes, basis)
        return {**basis, "blocks": {f"{identities[scene]:x}": list(own) for scene, own in self._layouts.items()}}

    def identities(self, basis: Basis) -> Hashes:
        """Know a block by its scene and its place there."""
        own = _identities(self._scenes, basis)[self._owners]
        places = np.array([derive(*region.window) for region in self.regions], np.uint64)
        return np.where(np.isin(self._owners, list(self._layouts)), keyed(0, own + places), own)

    def _column(self, name: str) -> pd.Series:
        return pd.Series(self._scenes.source.columns[name]).iloc[self._owners].reset_index(drop=True)


class TiledSplits(Splits):
    """Cuts and records scenes or `Blocks` as any samples are, and gives each split as the tiles of its own.

    Args:
        scenes: Returns those of ``"train"``, or of a split that is separate data.
        schema: Returns the fields that move with the image.
    """

    def __init__(
        self,
        scenes: Callable[[str], Scenes],
        schema: Callable[[], Schema],
        tiles: Tiles,
        settings: SplitSettings,
        predict: Any,
        earlier: State | None,
    ) -> None:
        super().__init__(self._units, settings, predict, earlier)
        self._scenes, self._schema, self._tiles = functools.cache(scenes), schema, tiles
        self._split_settings, self._record = settings, (earlier or {}).get("held_out")
        self._tiled: dict[str, TileSource] = {}

    def find(self, split: str) -> Split | None:
        if (part := super().find(split)) is None:
            return None
        origin = split if self.is_separate(split) else "train"
        if origin not in self._tiled:
            scenes, trained = self._scenes(origin), super().find("train") if origin == "train" else None
            regions = part.source.regions if isinstance(part.source, Blocks) else _whole(scenes)
            trained_ids = listed(trained.ids) if trained else ()
            self._tiled[origin] = TileSource(scenes, self._tiles, regions, trained_ids, self._schema)
        source = self._tiled[origin]
        return Split(source, source.drawn_ids if split == "train" else source.grid_ids(listed(part.ids)))

    def for_evaluation(self, split: str) -> Split:
        subset = self[split]
        return Split(subset.source, self._tiled["train"].grid_ids()) if split == "train" else subset

    def size_of(self, split: str) -> str:
        units = super().find(split)
        assert units is not None
        noun = "block" if isinstance(units.source, Blocks) else "scene"
        return f"{counted(len(self[split].ids), 'tile')} of {counted(len(units.ids), noun)}"

    def _units(self, split: str) -> Source:
        return (self._blocks if split == "train" else None) or self._scenes(split).source

    @functools.cached_property
    def _blocks(self) -> Blocks | None:
        scenes, settings, record = self._scenes("train"), self._split_settings, self._record
        if record and "blocks" not in record.get("basis", {}):
            return None
        if record and (layouts := _recorded_layouts(scenes, record["basis"])):
            return Blocks(scenes, layouts)
        if len(scenes) > 1 or settings.group_by or settings.order_by or not settings.cuts_fractions(scenes.source):
            return None
        return Blocks(scenes, {0: self._layout(scenes)})

    def _layout(self, scenes: Scenes) -> Size:
        """Choose blocks that are two tiles wide if that makes enough of them, and else one."""
        scenes.check(0)
        size, settings = np.array(scenes.size(0)), self._split_settings
        wide, narrow = ((size // self._tiles.shape // tiles).clip(1, _MOST_BLOCKS_A_SIDE) for tiles in (2, 1))
        rows, columns = (wide if wide.prod() >= _ENOUGH_BLOCKS else narrow).tolist()
        shares = [share for share in (settings.val, settings.test) if is_fraction(share) and share]
        if rows * columns < (settings.folds or 2) + len(shares) - 1:
            raise DataError(
                f"The only scene, of {size[1]:,} x {size[0]:,} pixels, is too small to be cut into a block for each "
                f"split with tiles of {self._tiles.size}. Use smaller tiles, give val as separate data, or val=None."
            )
        return rows, columns


def _whole(scenes: Scenes) -> list[SceneRegion]:
    return [SceneRegion(scene, Window(0, 0, *scenes.size(scene))) for scene in range(len(scenes))]


def _blocks(size: Size, layout: Size) -> Iterator[Window]:
    rows, columns = ([side * at // count for at in range(count + 1)] for side, count in zip(size, layout, strict=True))
    for (top, bottom), (left, right) in itertools.product(itertools.pairwise(rows), itertools.pairwise(columns)):
        yield Window.between(top, left, bottom, right)


def _identities(scenes: Scenes, basis: Basis) -> Hashes:
    known = identified(scenes.source)
    return known.identities(basis) if known else keyed(0, scenes.sizes @ np.array([1 << 32, 1]))


def _recorded_layouts(scenes: Scenes, basis: Basis) -> dict[int, Size]:
    try:
        names = [f"{identity:x}" for identity in _identities(scenes, basis).tolist()]
    except DataError:  # which following the record reports
        return {}
    return {scene: tuple(basis["blocks"][name]) for scene, name in enumerate(names) if name in basis["blocks"]}
