"""Binary, multi-label and regression masks are floats that a naive loss can take."""

import json

import albumentations as A
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
import torch
from albumentations.pytorch import ToTensorV2
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, PredictionWriter, SegmentationDataModule

HEIGHT, WIDTH = 24, 40
QUICK = {"val": None, "batch_size": 4, "num_workers": 0, "shuffle": False}

PLANES = np.zeros((3, HEIGHT, WIDTH), np.uint8)
PLANES[0, 4:16, 4:20] = PLANES[1, 8:20, 12:32] = PLANES[2, :2] = 1
IMAGE = PLANES.transpose(1, 2, 0) * np.uint8(200) + np.uint8(40)  # each channel shows its plane
VALUES = (40_000 + np.arange(HEIGHT * WIDTH)).reshape(HEIGHT, WIDTH)


def folders(root, mask, suffix=".png", **options):
    for kind in ("images", "masks"):
        (root / kind).mkdir()
    for number in range(4):
        PIL.Image.fromarray(IMAGE).save(root / "images" / f"{number}.png")
        path = root / "masks" / f"{number}{suffix}"
        if suffix == ".npy":
            np.save(path, mask)
        elif suffix == ".tif":
            tifffile.imwrite(path, mask, **options)
        elif mask is not None:
            PIL.Image.fromarray(mask).save(path)
    return {"images": root / "images", "masks": root / "masks", **QUICK}


def assert_shows(batch, planes):
    """The masks are these planes, wherever the image has gone."""
    images, masks = batch
    assert masks.dtype == torch.float32
    assert masks.shape == (4, len(planes), *images.shape[2:])
    assert set(masks.unique().tolist()) == {0, 1}
    counts = batch.pixel_mask[:, None].expand_as(masks)
    assert not masks[~counts].any()
    assert (batch.pixel_mask == (images.amin(1) > 20 / 255)).float().mean() > 0.97
    assert (masks.bool() == (images[:, planes] > 140 / 255))[counts].float().mean() > 0.97


@pytest.mark.parametrize(
    ("mask", "arguments"),
    [
        (PLANES[0], {}),
        (PLANES[0] * 255, {"num_classes": 1}),
        (PLANES[0].astype(bool), {"classes": ["tumour"]}),
        (PLANES[0] * (1 + PLANES[1]), {"num_classes": 3}),
        (PLANES[0] * 7 + 2, {"mask_map": {2: 0, 9: 1}}),
    ],
)
def test_binary_masks(tmp_path, mask, arguments):
    dm = SegmentationDataModule(**folders(tmp_path, mask), task="binary", image_size=40, **arguments)
    assert_shows(dm.batch_at(0, 0), [0])
    assert (dm.num_classes, dm.classes) == (1, arguments.get("classes", ["foreground"]))
    assert dm.class_frequencies().tolist() == pytest.approx([PLANES[0].mean()])


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [(PLANES, ".npy"), (PLANES.transpose(1, 2, 0) > 0, ".npy"), (PLANES * 255, ".tif"), (IMAGE // 200 * 255, ".png")],
)
def test_planes_may_overlap(tmp_path, mask, suffix):
    dm = SegmentationDataModule(
        **folders(tmp_path, mask, suffix, photometric="minisblack"), task="multilabel", num_classes=3
    )
    assert np.array_equal(dm.batch_at(0, 0).masks[0], PLANES)
    assert dm.class_frequencies().tolist() == pytest.approx(PLANES.mean(axis=(1, 2)).tolist())
    assert dm.check().classes.counts["train"] == (4 * PLANES.sum(axis=(1, 2))).tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": Augment(hflip=0.5, rotate=30, scale=0.2)},
        {"train_transforms": Augment(mosaic=1)},
        {"train_transforms": v2.RandomRotation(30), "ignore_index": -100},
        {"batch_transforms": v2.RandomRotation((20, 30))},
    ],
)
def test_planes_move_with_the_image(tmp_path, arguments):
    data = folders(tmp_path, PLANES, ".npy")
    dm = SegmentationDataModule(**data, task="multilabel", num_classes=3, image_size=96, **arguments)
    assert_shows(dm.batch_at(0, 0), [0, 1, 2])
    assert dm.preview().height > 256


@pytest.mark.parametrize("transform", [Augment(rotate=30), A.Compose([A.Affine(rotate=30, p=1), ToTensorV2()])])
def test_many_planes_at_another_resolution_move_too(tmp_path, transform):
    data = folders(tmp_path, np.tile(PLANES[:, ::2, ::2], (2, 1, 1)), ".npy")
    dm = SegmentationDataModule(**data, task="multilabel", num_classes=6, image_size=96, train_transforms=transform)
    assert_shows(dm.batch_at(0, 0), [0, 1, 2] * 2)


def test_class_masks_become_planes_and_ignored_pixels_do_not_count(tmp_path):
    mask = np.where(PLANES[2], 255, PLANES[0] * (1 + PLANES[1])).astype(np.uint8)
    dm = SegmentationDataModule(**folders(tmp_path, mask), task="multilabel", classes=["background", "a", "b"])
    batch = dm.batch_at(0, 0)
    assert (dm.num_classes, dm.classes) == (2, ["a", "b"])
    assert np.array_equal(batch.masks[0], [mask == 1, mask == 2])
    assert np.array_equal(batch.pixel_mask[0], mask != 255)


def test_label_map_merges_and_drops_planes(tmp_path):
    arguments = {"task": "multilabel", "classes": [*"abcd"], "label_map": {"b": "a", "d": None}}
    dm = SegmentationDataModule(**folders(tmp_path, np.concatenate([PLANES, PLANES[:1]]), ".npy"), **arguments)
    assert np.array_equal(dm.batch_at(0, 0).masks[0], [PLANES[0] | PLANES[1], PLANES[2]])


def run_lengths(plane):
    edges = np.flatnonzero(np.diff(plane.T.ravel(), prepend=0, append=0)).reshape(-1, 2)
    return " ".join(f"{start + 1} {stop - start}" for start, stop in edges)


@pytest.mark.parametrize("form", ["coco", "csv"])
def test_annotations_may_overlap(tmp_path, form):
    data = folders(tmp_path, None) | {"masks": tmp_path / ("train.csv" if form == "csv" else "objects.json")}
    if form == "csv":
        rows = [(f"{at}.png", label + 1, run_lengths(PLANES[label])) for at in range(4) for label in range(2)]
        pd.DataFrame(rows, columns=["ImageId", "ClassId", "EncodedPixels"]).to_csv(data["masks"], index=False)
    else:
        outlines = [4, 4, 20, 4, 20, 16, 4, 16], [12, 8, 32, 8, 32, 20, 12, 20]
        objects = [
            {"id": 2 * at + label, "image_id": at, "category_id": label + 1, "segmentation": [outlines[label]]}
            for at in range(4)
            for label in range(2)
        ]
        images = [{"id": at, "file_name": f"{at}.png", "height": HEIGHT, "width": WIDTH} for at in range(4)]
        categories = [{"id": 1, "name": "1"}, {"id": 2, "name": "2"}]
        data["masks"].write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    dm = SegmentationDataModule(**data, task="multilabel")
    assert np.array_equal(dm.batch_at(0, 0).masks[0], PLANES[:2])
    assert dm.classes == ["1", "2"]
    assert dm.class_frequencies().tolist() == pytest.approx(PLANES[:2].mean(axis=(1, 2)).tolist())
    binary = SegmentationDataModule(**data, task="binary")
    assert np.array_equal(binary.batch_at(0, 0).masks[0, 0], PLANES[0] | PLANES[1])


HOLE = PLANES[0] > 0


@pytest.mark.parametrize(
    ("values", "suffix", "arguments", "options"),
    [
        (np.where(HOLE, 0, VALUES).astype(np.uint16), ".png", {"ignore_index": 0}, {}),
        (np.where(HOLE, -9999, VALUES).astype(np.float32), ".tif", {}, {"extratags": [(42113, "s", 0, "-9999")]}),
        (np.where(HOLE, np.nan, VALUES), ".npy", {}, {}),
    ],
)
def test_regression_keeps_every_level_and_counts_no_hole(tmp_path, values, suffix, arguments, options):
    data = folders(tmp_path, values, suffix, **options)
    dm = SegmentationDataModule(**data, task="regression", image_size=40, **arguments)
    batch = dm.batch_at(0, 0)
    expected = np.pad(np.where(HOLE, 0, VALUES), ((8, 8), (0, 0)))
    assert np.array_equal(batch.masks[0], expected[None])
    assert np.array_equal(batch.pixel_mask[0], expected > 0)
    assert dm.num_classes == 1
    assert [finding.kind for finding in dm.check().findings] == ["duplicate"]  # one image, four times
    assert dm.preview().height > 512
    with pytest.raises(DataError, match="no class frequencies"):
        dm.class_frequencies()


def test_255_is_an_ordinary_value_in_regression(tmp_path):
    batch = SegmentationDataModule(**folders(tmp_path, PLANES[0] * 255), task="regression").batch_at(0, 0)
    assert batch.pixel_mask.all()
    assert batch.masks.max() == 255


def test_mask_map_makes_255_a_hole_in_regression(tmp_path):
    data = folders(tmp_path, PLANES[0] * 255)
    batch = SegmentationDataModule(**data, task="regression", mask_map={255: 255}).batch_at(0, 0)
    assert np.array_equal(batch.pixel_mask[0], PLANES[0] == 0)


@pytest.mark.parametrize(
    ("task", "mask", "threshold", "written"),
    [
        ("binary", PLANES[:1], True, "0.png"),
        ("multilabel", PLANES, True, "0.tif"),
        ("multilabel", PLANES, False, "0.tif"),
        ("regression", VALUES[None] / 8, False, "0.tif"),
    ],
)
def test_ground_truth_is_written_back_as_it_was(tmp_path, task, mask, threshold, written):
    data = folders(tmp_path, mask, ".npy") | {"image_size": 40, "num_classes": 3 if task == "multilabel" else None}
    dm = SegmentationDataModule(**data, task=task, predict=data["images"])
    truth = dm.batch_at(0, 0).masks

    class Model(pl.LightningModule):
        def predict_step(self, batch, _):
            return truth > 0.5 if threshold else truth

    pl.Trainer(logger=False, accelerator="cpu", callbacks=PredictionWriter(tmp_path / "out")).predict(Model(), dm)
    path = tmp_path / "out" / written
    assert np.array_equal(tifffile.imread(path) if path.suffix == ".tif" else PIL.Image.open(path), mask.squeeze())


def test_a_subclass_gives_planes_and_is_asked_about_255():
    class Own(SegmentationDataModule):
        def read(self, data):
            return [{"image": IMAGE, "mask": data[0]}] * 4

    dm = Own([torch.from_numpy(PLANES).bool()], task="multilabel", num_classes=3, image_size=40, **QUICK)
    assert_shows(dm.batch_at(0, 0), [0, 1, 2])
    assert dm.class_frequencies().tolist() == pytest.approx(PLANES.mean(axis=(1, 2)).tolist())
    with pytest.raises(DataError, match="return mask > 127"):
        Own([PLANES[0] * 255], task="binary", **QUICK).batch_at(0, 0)


@pytest.mark.parametrize(
    ("mask", "arguments", "message"),
    [
        (PLANES[0] + 1, {"task": "binary"}, "it holds 2, but classes go from 0 to 1"),
        (PLANES, {"task": "multilabel"}, "needs num_classes or classes"),
        (PLANES, {"task": "multilabel", "num_classes": 4}, "3 planes, but there are 4 classes"),
        (PLANES * 3, {"task": "multilabel", "num_classes": 3}, "planes hold 3"),
        (VALUES, {"task": "regression", "num_classes": 3}, "has no classes"),
        (VALUES, {"task": "depth"}, "must be one of"),
        (PLANES[0], {"fields": {"depth": "dense"}}, "has no such files"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, mask, arguments, message):
    with pytest.raises(DataError, match=message):
        SegmentationDataModule(**folders(tmp_path, mask, ".npy"), **arguments).batch_at(0, 0)
