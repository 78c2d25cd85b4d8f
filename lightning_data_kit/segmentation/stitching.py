"""Stitch the masks that are predicted for tiles into one file for each scene."""

from typing import IO, Any

import cv2
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.masks import MaskRules
from lightning_data_kit.segmentation.predictions import are_classes, check_folder, class_numbers, file_stem, masks_in
from lightning_data_kit.tiles.canvas import Blender, Canvas
from lightning_data_kit.tiles.source import TileSource
from lightning_data_kit.tiles.stitching import SceneStitcher, TilePrediction
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.headers import MOST_SCENE_PIXELS


class MaskStitcher(SceneStitcher):
    """Blends scores where tiles overlap. Class numbers are taken from the tile that owns a pixel."""

    def __init__(self, subset: Split, suffix: str, rules: MaskRules, field: Field) -> None:
        super().__init__(subset)
        check_folder(suffix)
        self._rules, self._field = rules, field

    def contents(self, batch: SegmentationBatch, output: Any) -> list[NDArray]:
        assert batch.windows is not None
        if isinstance(output, list) and [list(np.shape(it)[-2:]) for it in output] == batch.original_sizes.tolist():
            pairs = zip(output, batch.windows.tolist(), strict=True)
            output = [mask[..., y : y + height, x : x + width] for mask, (y, x, height, width) in pairs]
        masks = [mask.reshape(-1, *mask.shape[-2:]) for mask in masks_in(batch.within_windows(), output)]
        return [(mask.float() if mask.is_floating_point() else mask.int()).numpy(force=True) for mask in masks]

    def whole_masks(self, pieces: list[TilePrediction]) -> list[torch.Tensor]:
        """Return each scene's class numbers as [H, W], or else its planes as [C, H, W], given all its pieces."""
        scenes: dict[int, _SceneMask] = {}
        for piece in pieces:
            if piece.scene not in scenes:
                scenes[piece.scene] = self.begin(piece)
            scenes[piece.scene].add(piece)
        return [scene.as_tensor() for scene in scenes.values()]

    def begin(self, first: TilePrediction) -> "_SceneMask":
        return _SceneMask(self.source, first, self._rules, are_classes(torch.from_numpy(first.content), self._field))


class _SceneMask:
    """Class numbers, or else the planes of a float task as they are given."""

    def __init__(self, source: TileSource, first: TilePrediction, rules: MaskRules, is_classes: bool) -> None:
        self._source, self._scene, self._is_classes = source, first.scene, is_classes
        self._blender, planes = Blender(), first.content
        self._no_data: float | None = None
        if is_classes:
            is_wide = max(rules.num_classes or 0, rules.ignore_index + 1, len(planes)) > 256
            self._most = 65535 if is_wide else 255
            self._ignored = self._most if rules.ignore_index < 0 else rules.ignore_index
            self._no_data = self._ignored if self._ignored >= (rules.num_classes or 0) else None
            layout: tuple[int, Any, float] = 1, np.min_scalar_type(self._most), self._ignored
        elif planes.dtype.kind == "f":
            layout, self._no_data = (len(planes), np.float32, np.nan), np.nan
        else:
            layout = len(planes), np.uint8, 0
        self._canvas = Canvas(source.scenes.size(first.scene), *layout)

    def add(self, piece: TilePrediction) -> None:
        (_, window, owned), planes = self._source.tile(piece.id), piece.content
        assert owned is not None
        if planes.dtype.kind == "f":
            self._write(self._blender.add(window, planes, self._source.overlaps(piece.id)))
        else:
            self._write([(owned, planes[:, *owned.within(window)])])

    def as_tensor(self) -> torch.Tensor:
        self._write(self._blender.rest())
        planes = np.atleast_3d(self._canvas.as_array()).transpose(2, 0, 1)
        return torch.from_numpy(planes[0].astype(np.int64) if self._is_classes else planes.copy())

    def finished(self) -> Predicted:
        self._write(self._blender.rest())
        scenes, scene = self._source.scenes, self._scene
        name, geotags = scenes.name(scene), scenes.geotags(scene)
        file: tuple[str, bytes | IO[bytes]]
        if self._is_classes and geotags is None and np.prod(scenes.size(scene)) <= MOST_SCENE_PIXELS:
            file = f"{file_stem(name)}.png", cv2.imencode(".png", self._canvas.as_array())[1].tobytes()
        else:
            file = f"{file_stem(name)}.tif", self._canvas.as_tiff(geotags or [], self._no_data)
        return Predicted(pd.DataFrame({"id": scene, "name": name, "mask": file[0]}, [scene]), (file,))

    def _write(self, parts: list[tuple[Window, NDArray]]) -> None:
        for part, planes in parts:
            self._canvas.write(part, self._classes(planes) if self._is_classes else planes.transpose(1, 2, 0))

    def _classes(self, planes: NDArray) -> NDArray:
        classes = class_numbers(torch.from_numpy(planes), self._ignored)
        if classes.max() > self._most:
            raise DataError(f"A predicted mask holds {classes.max():,}, which is no class. Check num_classes.")
        return np.where(classes < 0, self._ignored, classes)[..., None]
