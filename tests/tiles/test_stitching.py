"""`PredictionWriter` puts tiles together again."""

import functools
import json
import tracemalloc

import cv2
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import torch

from lightning_data_kit import DetectionDataModule, PredictionWriter, Tiles
from lightning_data_kit.detection.merging import same_objects
from lightning_data_kit.testing.ranks import run_ranks
from tests.helpers import quiet_trainer
from tests.tiles.scenes import (
    BANDS,
    GEOTAGS,
    SIZES,
    classes,
    coordinates,
    detection,
    segmentation,
    write_boxes,
    write_scenes,
    write_sparse,
    write_tiff,
)


class Predicts(pl.LightningModule):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.zeros(()))

    def predict_step(self, batch):
        return self.function(batch)


def predict(module, function, path, split="predict", **arguments):
    trainer = quiet_trainer(callbacks=[PredictionWriter(path)], **arguments)
    trainer.predict(Predicts(function), module.loader(split), return_predictions=False)


def one_hot(batch):
    return torch.stack([batch.masks == number for number in range(3)], dim=1).float()


def with_masks(folder, *tiles, **arguments):
    pairs = {"images": folder / "images", "masks": folder / "masks"}
    return segmentation(folder, *tiles, val=None, test=pairs, batch_size=5, **arguments)


def sorted_boxes(table):
    return table.iloc[:, :6].sort_values(list(table.columns[:6])).reset_index(drop=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("scenes"))
    write_boxes(folder)
    return folder


@pytest.mark.parametrize("overlap", [0, 0.25, 0.7])
@pytest.mark.parametrize("function", [lambda batch: batch.masks, one_hot, lambda batch: batch.to_original(batch.masks)])
def test_true_masks_come_back_identical_and_georeferenced(folder, tmp_path, function, overlap):
    predict(with_masks(folder, Tiles((64, 48), overlap)), function, tmp_path, "test")
    assert pd.read_csv(tmp_path / "predictions.csv")["mask"].tolist() == [f"{scene}.tif" for scene in range(5)]
    for scene, size in enumerate(SIZES):
        with tifffile.TiffFile(tmp_path / f"{scene}.tif") as tiff:
            assert np.array_equal(tiff.asarray(), classes(size, scene))
            assert all(tiff.pages[0].tags[code].value == value for code, _, _, value, _ in GEOTAGS)


def test_scores_are_blended_by_their_distance_from_a_tiles_edge(tmp_path):
    PIL.Image.new("RGB", (96, 64)).save(tmp_path / "scene.png")
    module = segmentation(tmp_path, Tiles(64, 0.5), predict=tmp_path / "scene.png", channels=None, value_range=None)
    scores = torch.tensor([[3.0, 0], [0, 1.0]])[..., None, None].expand(
        2, 2, 16, 16
    )  # the first is three times as sure
    predict(module, lambda batch: scores, tmp_path / "out")
    mask = np.array(PIL.Image.open(tmp_path / "out/scene.png"))
    assert not mask[:, :56].any() and mask[:, 56:].all()


@pytest.mark.parametrize("task", ["regression", "binary", "multilabel"])
def test_float_tasks_come_back_identical(tmp_path, task):
    rng = np.random.default_rng(0)
    values = rng.random((90, 140, 3 if task == "multilabel" else 1), np.float32)
    values = values if task == "regression" else (values > 0.5).astype(np.uint8)
    write_tiff(tmp_path / "images/0.tif", coordinates((90, 140)))
    write_tiff(tmp_path / "masks/0.tif", values.squeeze())
    module = with_masks(tmp_path, task=task, num_classes=3 if task == "multilabel" else None)
    for function in (lambda batch: batch.masks, lambda batch: batch.masks > 0.5)[: 1 + (task != "regression")]:
        predict(module, function, tmp_path / "out", "test")
        assert np.array_equal(tifffile.imread(tmp_path / "out/0.tif"), values.squeeze())


def test_tiles_that_are_not_predicted_are_ignore_index(folder, tmp_path):
    predict(with_masks(folder), one_hot, tmp_path, "test", limit_predict_batches=1)
    mask = tifffile.imread(tmp_path / "0.tif")
    assert np.array_equal(mask[:64], classes(SIZES[0])[:64]) and (mask[112:] == 255).all()


@pytest.mark.parametrize(("overlap", "image_size"), [(0, None), (0.25, None), (0.6, None), (0.25, 128)])
def test_true_boxes_come_back_identical(folder, tmp_path, overlap, image_size):
    module = detection(folder, Tiles(64, overlap), val=None, test=folder / "boxes.csv", image_size=image_size)
    predict(module, lambda batch: batch.targets, tmp_path / "found.csv", "test")
    found, expected = (sorted_boxes(pd.read_csv(path)) for path in (tmp_path / "found.csv", folder / "boxes.csv"))
    pd.testing.assert_frame_equal(found, expected)


def test_a_detector_s_rough_duplicates_merge_but_neighbors_and_other_classes_do_not():
    windows = np.array([[0, 0, 100, 100], [70, 0, 170, 100]])
    boxes = np.array(
        [[60, 10, 90, 30], [75, 50, 95, 70], [76, 51, 96, 71], [71, 12, 92, 29], [75, 49, 96, 70], [75, 50, 95, 70]]
    )
    groups = same_objects(boxes.astype(float), np.array([0, 0, 0, 0, 0, 1]), np.arange(2).repeat(3), windows)
    assert sorted(map(sorted, groups)) == [[0, 3], [1, 4], [2], [5]]


def test_instance_masks_and_keypoints_of_cut_objects_are_joined(tmp_path):
    write_tiff(tmp_path / "0.tif", coordinates((150, 210)))
    shape = {"segmentation": [[20, 30, 170, 30, 170, 120, 20, 120]], "keypoints": [22, 33, 2, 160, 110, 1]}
    objects = [{"id": 1, "image_id": 7, "category_id": 4, "bbox": [20, 30, 150, 90], **shape}]
    coco = {
        "images": [{"id": 7, "file_name": "0.tif"}],
        "categories": [{"id": 4, "name": "a", "keypoints": ["p", "q"]}],
    }
    (path := tmp_path / "coco.json").write_text(json.dumps({**coco, "annotations": objects}))
    for name, tiles in (("tiled", Tiles(64)), ("whole", None)):
        module = DetectionDataModule(path, targets=["masks", "keypoints"], tiles=tiles, val=None, test=path, **BANDS)
        predict(module, lambda batch: batch.targets, tmp_path / f"out/{name}.json", "test")
    tiled, whole = (json.loads((tmp_path / f"out/{name}.json").read_text()) for name in ("tiled", "whole"))
    assert tiled == whole and tiled[0]["image_id"] == 7 and "segmentation" in tiled[0]


def test_crossing_rotated_boxes_are_told_apart_by_their_outlines(folder, tmp_path):
    rng = np.random.default_rng(0)
    ships = [(tuple(rng.uniform(40, 110, 2)), rng.uniform((20, 4), (70, 12)), rng.uniform(0, 180)) for _ in range(30)]
    lines = [" ".join(f"{value:.1f}" for value in cv2.boxPoints(ship).ravel()) + " ship 0" for ship in ships]
    (labels := tmp_path / "labels").mkdir()
    (labels / "0.txt").write_text("\n".join(lines))
    found = []
    for tiles in (None, Tiles(48)):
        arguments = {"targets": ["rotated_boxes"], "tiles": tiles, "val": None, "test": labels, **BANDS}
        module = DetectionDataModule(labels, folder / "images", **arguments)
        predict(module, lambda batch: batch.targets, tmp_path / "found.csv", "test")
        found.append(pd.read_csv(tmp_path / "found.csv").sort_values("x1").iloc[:, 2:10])
    assert found[0].shape == found[1].shape == (30, 8) and np.allclose(*found, atol=1e-3)


def test_a_scene_without_detections_keeps_its_row(folder, tmp_path):
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0), "scores": torch.zeros(0)}
    predict(detection(folder, predict=folder / "images"), lambda batch: [nothing] * len(batch.ids), tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv")["filename"].tolist() == [f"{scene}.tif" for scene in range(5)]


def stitch_both(folder, out, **ranks):
    def noise(batch):
        return torch.stack(
            [torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(n)) for n in batch.ids.tolist()]
        )

    for module, function, name in (
        (segmentation(folder, predict=folder / "images", batch_size=3), noise, "masks"),
        (detection(folder, predict=folder / "boxes.csv", batch_size=3), lambda batch: batch.targets, "boxes.csv"),
    ):
        trainer = quiet_trainer(callbacks=[PredictionWriter(out / name)], **ranks)
        trainer.predict(Predicts(function), datamodule=module, return_predictions=False)


@pytest.mark.slow
def test_ranks_stitch_what_one_process_does(folder, tmp_path):
    stitch_both(folder, tmp_path / "one")
    run_ranks(functools.partial(stitch_both, folder, tmp_path / "two", devices=2, strategy="ddp"), 2)
    files = [path.relative_to(tmp_path / "one") for path in (tmp_path / "one").rglob("*.*")]
    assert len(files) == 7 and len(pd.read_csv(tmp_path / "two/boxes.csv")) == 125
    assert all((tmp_path / "one" / file).read_bytes() == (tmp_path / "two" / file).read_bytes() for file in files)


@pytest.mark.slow
def test_a_large_scene_is_stitched_in_little_memory(tmp_path):
    write_sparse(tmp_path / "scene.tif", 14_000, {(20, 3): 200})
    module = segmentation(
        tmp_path, Tiles(512, 0.125), predict=tmp_path / "scene.tif", channels=1, value_range=None, batch_size=2
    )
    tracemalloc.start()
    predict(module, lambda batch: batch.images[:, 0] > 0.5, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14_000**2 / 3
    mask = tifffile.imread(tmp_path / "out/scene.tif")
    assert np.count_nonzero(mask) == 512**2 and mask[20 * 512 : 21 * 512, 3 * 512 : 4 * 512].all()
