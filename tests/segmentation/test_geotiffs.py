"""Scenes and masks as GIS tools save them: with no-data values, as single files, and in a folder for each date."""

import lightning.pytorch as pl
import numpy as np
import PIL.Image
import pytest
import torch

from lightning_data_kit import DataError, PredictionWriter, SegmentationDataModule, Tiles
from tests.tiles.scenes import BANDS, coordinates, write_tiff

SIZE = 64, 96
CLASSES = (np.indices(SIZE).sum(axis=0) // 9 % 3).astype(np.uint8)
HOLE = np.s_[:40, :50]  # which covers a whole tile
WHOLE = {"image_size": None, "val": None, **BANDS}


def no_data(value):
    return [(42113, "s", 0, str(value), True)]


def write_pair(folder, mask, **arguments):
    write_tiff(folder / "images/a.tif", coordinates(SIZE))
    write_tiff(folder / "masks/a.tif", mask, **arguments)
    return {"images": folder / "images", "masks": folder / "masks"}


def holed(values, value, dtype):
    values = values.astype(dtype)
    values[HOLE] = value
    return values


def whole_mask(dm):
    found = np.zeros(SIZE)
    for batch in dm.val_dataloader():
        windows = [(0, 0, *SIZE)] if batch.windows is None else batch.windows.tolist()
        for mask, (top, left, height, width) in zip(batch.masks, windows, strict=True):
            found[top : top + height, left : left + width] = mask
    return found


@pytest.mark.parametrize("tiles", [None, Tiles(32)])
@pytest.mark.parametrize(
    ("value", "dtype", "ignored"),
    [
        (15, "u1", 255),
        (255, "u1", -100),
        (65535, "u2", 255),
        (-9999, "i2", 255),
        (-9999, "f4", -1),
        (np.nan, "f4", 255),
    ],
)
def test_no_data_in_a_mask_is_ignored(tmp_path, value, dtype, ignored, tiles):
    folders = write_pair(tmp_path, holed(CLASSES, value, dtype), extratags=no_data(value))
    dm = SegmentationDataModule(**folders, **WHOLE | {"val": folders}, tiles=tiles, ignore_index=ignored)
    assert dm.num_classes == 3
    assert np.array_equal(whole_mask(dm), holed(CLASSES, ignored, int))


@pytest.mark.parametrize(
    ("stored", "tag", "arguments", "expected"),
    [
        (CLASSES, 0, {}, CLASSES),
        ((CLASSES > 0) * np.uint8(255), 255, {"num_classes": 2}, CLASSES > 0),
        (holed((CLASSES > 0) * 255, -1, "i2"), -1, {"num_classes": 2}, holed(CLASSES > 0, 255, int)),
        (holed(CLASSES, 15, "u1"), 15, {"mask_map": {15: 0}}, holed(CLASSES, 0, int)),
        (holed(CLASSES, 15, "u1"), 15, {"mask_map": {255: 1}}, holed(CLASSES, 255, int)),
    ],
)
def test_a_no_data_tag_takes_no_class_away(tmp_path, stored, tag, arguments, expected):
    folders = write_pair(tmp_path, stored, extratags=no_data(tag))
    dm = SegmentationDataModule(**folders, **WHOLE | {"val": folders}, **arguments)
    assert np.array_equal(whole_mask(dm), expected)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_check_counts_the_float_masks_of_16_bit_images(tmp_path, task):
    report = SegmentationDataModule(**write_pair(tmp_path, CLASSES), **WHOLE, task=task, num_classes=3).check()
    assert report.ok
    assert f"{np.count_nonzero(CLASSES if task == 'binary' else CLASSES == 2):,}" in str(report)


def test_one_scene_may_be_two_files(tmp_path):
    write_tiff(tmp_path / "scene.tif", coordinates(SIZE))
    write_tiff(tmp_path / "cover.tif", CLASSES)
    write_tiff(tmp_path / "other.tif", CLASSES * 0)
    files = {"images": tmp_path / "scene.tif", "masks": tmp_path / "cover.tif"}
    assert np.array_equal(whole_mask(SegmentationDataModule(**files, val=files, tiles=Tiles(32), **BANDS)), CLASSES)
    with pytest.raises(DataError, match="two files or two folders"):
        SegmentationDataModule(**files | {"masks": tmp_path}).setup("fit")


def test_shapes_in_map_coordinates_get_advice(tmp_path):
    (tmp_path / "roofs.geojson").write_text("{}")
    with pytest.raises(DataError, match="gdal_rasterize"):
        SegmentationDataModule(**write_pair(tmp_path, CLASSES) | {"masks": tmp_path / "roofs.geojson"}).setup("fit")


@pytest.mark.parametrize("tiles", [None, Tiles(32)])
def test_a_second_date_has_a_folder_of_its_own(tmp_path, tiles):
    for scene in range(3):
        write_tiff(tmp_path / f"A/{scene}_pre.tif", coordinates(SIZE, scene))
        write_tiff(tmp_path / f"B/{scene}_post.tif", coordinates(SIZE, scene) + 100)
        write_tiff(tmp_path / f"label/{scene}.tif", CLASSES)
    dates = {"images": tmp_path / "A", "after": tmp_path / "B"}
    arguments = {"predict": dates, "fields": {"after": "image"}, "tiles": tiles, **WHOLE}
    dm = SegmentationDataModule({**dates, "masks": tmp_path / "label"}, **arguments)
    for loader in dm.train_dataloader(), dm.predict_dataloader():
        changes = torch.cat([(batch.extras["after"] - batch.images).flatten() for batch in loader])
        assert (changes * 4096).round().unique().tolist() == [100]
    (tmp_path / "B/1_post.tif").unlink()
    with pytest.raises(DataError, match=r"1 of the 3 images have no 'after' file(.|\n)*1_pre.tif"):
        SegmentationDataModule({**dates, "masks": tmp_path / "label"}, **arguments).setup("fit")


class Constant(pl.LightningModule):
    def __init__(self, values):
        super().__init__()
        self.values = torch.tensor(values)

    def predict_step(self, batch):
        return self.values[:, None, None].expand(len(batch.ids), -1, *batch.image_size)


@pytest.mark.parametrize("sizing", [{"tiles": Tiles(32)}, {"tiles": Tiles(128)}, {"image_size": (201, 192)}])
@pytest.mark.parametrize(
    ("task", "output", "blank"),
    [("multiclass", [0.0, 2.0], 255), ("multiclass", [1], 255), ("binary", [True], 255), ("regression", [1.0], np.nan)],
)
def test_nothing_is_predicted_where_a_scene_has_no_data(tmp_path, sizing, task, output, blank):
    unlabeled = (CLASSES > 0).astype("f4")
    unlabeled[-9:] = np.nan  # where there is still a prediction
    folders = write_pair(tmp_path, unlabeled)
    write_tiff(tmp_path / "images/a.tif", holed(coordinates(SIZE), 0, "u2"), extratags=no_data(0))
    dm = SegmentationDataModule(**folders, **WHOLE | sizing | {"val": folders}, task=task)
    trainer = pl.Trainer(accelerator="cpu", logger=False, callbacks=[PredictionWriter(tmp_path / "out")])
    trainer.predict(Constant(output), dm.loader("val"))
    with PIL.Image.open(next((tmp_path / "out").glob("a.*"))) as written:
        np.testing.assert_allclose(np.array(written), holed(np.ones(SIZE), blank, float), rtol=1e-5)
