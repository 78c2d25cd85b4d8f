"""Declared fields stay on the pixels that they describe. Each image is painted with its own coordinates."""

import functools
import io

import albumentations as A
import cv2
import lightning.pytorch as pl
import numpy as np
import pytest
import tifffile
import torch
from albumentations.pytorch import ToTensorV2
from jsonargparse import ArgumentParser
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_data_kit import (
    Augment,
    DataError,
    DatasetDataModule,
    Dense,
    DetectionDataModule,
    ImageDataModule,
    SegmentationDataModule,
    ShardDataModule,
    ShardSource,
    StreamDataModule,
    write_shards,
)
from lightning_data_kit.testing import check_datamodule

HEIGHT, WIDTH = 48, 80
FIELDS = {"depth": "dense", "after": "image", "sharp": "image"}
QUICK = {"val": None, "batch_size": 4, "num_workers": 0, "shuffle": False}


def painted(ratio=1):
    """Return an image whose red is 3x and whose green is 4y, at any resolution."""
    y, x = (np.indices((round(HEIGHT * ratio), round(WIDTH * ratio))) + 0.5) / ratio
    return np.dstack([3 * x, 4 * y, np.full_like(x, 200)]).round().astype(np.uint8)


def sample(ratio=2):
    y, x = np.indices((HEIGHT, WIDTH))
    depth = (50_000 + 100 * y + x).astype(np.float32)
    depth[20:24, 30:40] = np.nan
    return {"image": painted(), "depth": depth, "after": painted(), "sharp": painted(ratio)}


SAMPLES = [sample()] * 4


def assert_in_step(images, targets, ratio=2, slack=1.3):
    depth, valid = targets["depth"], targets["depth_valid"]
    assert depth.dtype == torch.float32
    assert depth.shape == valid.shape == (len(images), 1, *images.shape[2:])
    assert not depth[~valid].any()
    assert np.isin(depth[valid], SAMPLES[0]["depth"]).all()
    padding = images[:, 2:] == 0
    inside = -torch.max_pool2d(-((images[:, 2:] * 255 - 200).abs() < 1).float(), 3, 1, 1) > 0
    assert not (valid & (-torch.max_pool2d(-padding.float(), 3, 1, 1) > 0)).any()
    assert (valid & inside).sum() > 0.8 * inside.sum() > 0
    x, y = (depth - 50_000) % 100 + 0.5, (depth - 50_000) // 100 + 0.5
    errors = torch.cat([images[:, :1] * 255 / 3 - x, images[:, 1:2] * 255 / 4 - y], 1).abs()
    assert errors.amax(1, keepdim=True)[valid & inside].quantile(0.97) < slack
    torch.testing.assert_close(targets["after"], images, atol=1.1 / 255, rtol=0)
    assert targets["sharp"].shape[2:] == tuple(round(side * ratio) for side in images.shape[2:])
    sharp = torch.nn.functional.interpolate(targets["sharp"], images.shape[2:], mode="bilinear")
    differences = (sharp - images).movedim(1, 3)[inside[:, 0]] * 255
    assert differences.median(0).values.abs().max() < 0.8  # a quarter of a pixel


MOVES = {
    "letterbox": {},
    "max_side": {"max_side": 40, "train_transforms": lambda sample: sample},
    "crop": {"resize": "crop", "image_size": 32},
    "padded": {"image_size": None, "pad_to": 32},
    "Augment": {"train_transforms": Augment(hflip=0.5, vflip=0.5, scale=0.3, translate=0.1, rotate=30)},
    "two Augments": {"train_transforms": [Augment(hflip=1), Augment(crop=(0.3, 0.6))]},
    "mosaic": {"train_transforms": Augment(mosaic=1)},
    "A crop": {"train_transforms": A.Compose([A.RandomCrop(16, 16), A.RandomRotate90(p=1), A.HorizontalFlip()])},
    "A affine": {"train_transforms": [A.Resize(70, 90), A.Affine(rotate=(20, 40), p=1), A.PadIfNeeded(100, 100)]},
    "v2": {"train_transforms": [v2.RandomResizedCrop(60), v2.RandomRotation(30, interpolation=2), v2.Pad(5)]},
    "batch": {
        "batch_transforms": v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop(48, padding=8), v2.Resize(56)])
    },
}


@pytest.mark.parametrize("name", MOVES)
def test_dense_values_and_second_images_stay_on_their_pixels(name):
    images, targets = ImageDataModule(SAMPLES, fields=FIELDS, **QUICK, **{"image_size": 64} | MOVES[name]).batch_at(
        0, 0
    )
    assert_in_step(images, targets, slack=2 if name in ("max_side", "batch") else 1.3)


@pytest.mark.parametrize("ratio", [0.5, 1.5, 4])
@pytest.mark.parametrize("name", ["Augment", "A crop"])
def test_a_second_image_keeps_its_ratio(name, ratio):
    dm = ImageDataModule([sample(ratio)] * 4, fields=FIELDS, image_size=64, **QUICK, **MOVES[name])
    assert_in_step(*dm.batch_at(0, 0), ratio)


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": A.Compose([A.RandomCrop(8, 8), A.Transpose(p=1)])},
        {"train_transforms": v2.RandomCrop(8)},
        {"resize": "crop", "image_size": 16},
        {"resize": "crop", "image_size": 15},
    ],
)
def test_a_crop_copies_a_sharper_images_pixels(arguments):
    sharp = np.random.default_rng(0).integers(0, 256, (188, 320, 3), np.uint8)
    samples = [{"image": sharp[::4, ::4].copy(), "sharp": sharp}] * 4
    images, targets = ImageDataModule(samples, fields=FIELDS, **arguments, **QUICK).batch_at(0, 0)
    assert torch.equal(targets["sharp"][..., ::4, ::4], images)


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": Augment(brightness=(0.3, 0.7), hue=0.3), "normalize": "imagenet"},
        {"train_transforms": [A.RandomBrightnessContrast(0.4, 0, p=1), A.Normalize(), ToTensorV2()]},
        {"train_transforms": [v2.ColorJitter(0.7), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.2])]},
        {"train_transforms": [v1.ColorJitter(0.7), v1.ToTensor()]},
        {"batch_transforms": v2.ColorJitter((0.3, 0.7)), "normalize": "imagenet"},
    ],
)
def test_second_images_get_the_same_colors_and_normalization(arguments):
    images, targets = ImageDataModule(SAMPLES, fields=FIELDS, **QUICK, **arguments).batch_at(0, 0)
    assert (images[:, 2] - 200 / 255).abs().mean() > 0.03
    torch.testing.assert_close(targets["after"], images)
    assert (torch.nn.functional.avg_pool2d(targets["sharp"], 2) - images).abs().max() < 0.04
    assert np.array_equal(targets["depth"][0, 0], np.nan_to_num(SAMPLES[0]["depth"]))


@pytest.mark.parametrize("eval_transforms", [None, A.Resize(96, 160)])
def test_to_original_blends_in_no_padding(eval_transforms):
    arguments = {"fields": FIELDS, "image_size": 32, "eval_transforms": eval_transforms, **QUICK, "val": SAMPLES}
    batch = next(iter(ImageDataModule(SAMPLES, **arguments).val_dataloader()))
    depth = batch.targets["depth"].clone()  # whose padding is 0
    depth[..., 12:18, :][~batch.targets["depth_valid"][..., 12:18, :]] = torch.nan
    back = batch.to_original([{"depth": depth[0], "sharp": batch.targets["sharp"][0]}] * 4)[0]
    assert back["depth"].shape == (1, HEIGHT, WIDTH)
    assert back["depth"][0, 21:23, 33:37].isnan().all()
    assert np.nanmax(np.abs(back["depth"][0].numpy() - SAMPLES[0]["depth"])) < 300  # three rows
    assert np.abs(back["sharp"].movedim(0, 2).numpy() * 255 - painted(2))[6:-6].max() < 4


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.fixture
def shards(tmp_path):
    own = SAMPLES[0]
    depth = np.nan_to_num(own["depth"])
    members = {
        "png": own["image"],
        "mask.png": np.ones((HEIGHT, WIDTH), np.uint8),
        "after.png": own["after"],
        "sharp.png": own["sharp"],
        "depth.png": depth.astype(np.uint16),
        "height.tif": tiff(np.where(depth, depth, -9999), extratags=[(42113, "s", 0, "-9999")]),
        "flow.npy": np.stack([own["depth"]] * 2),
    }
    write_shards([members] * 8, tmp_path / "shards")
    return str(tmp_path / "shards")


IN_SHARDS = FIELDS | {"depth": Dense(no_data=0), "height": "dense", "flow": "dense"}


@pytest.mark.parametrize("image_size", [24, 96])
def test_members_are_found_by_name_keep_their_levels_and_are_cached(shards, image_size, monkeypatch):
    dm = SegmentationDataModule(shards, fields=IN_SHARDS, image_size=image_size, **QUICK)
    first = dm.batch_at(0, 0)
    assert_in_step(first.images, first.extras, slack=1.5)
    assert torch.equal(first.extras["height"], first.extras["depth"])
    assert torch.equal(first.extras["flow"][:, 1:], first.extras["depth"])
    monkeypatch.setattr(ShardSource, "decode_member", None)
    torch.testing.assert_close(dm.batch_at(0, 0).extras, first.extras, atol=0, rtol=0)


def test_shards_cross_from_workers_and_are_checked_and_drawn(shards):
    def make(**kwargs):
        arguments = {"image_size": 32, "train_transforms": Augment(hflip=0.5), **QUICK, "shuffle": True}
        return ShardDataModule(shards, fields=IN_SHARDS | {"mask": "mask"}, **arguments | kwargs)

    images, targets = make(num_workers=1).batch_at(0, 0)
    assert_in_step(images, targets, slack=1.5)
    assert set(targets["mask"].unique().tolist()) == {1, 255}
    assert not [finding for finding in make().check().findings if finding.severity == "error"]
    plain = ShardDataModule(shards, image_key="after.png", image_size=32, **QUICK).preview()
    assert make().preview().height > 6 * plain.height
    with pytest.raises(DataError, match=r"has no normals.*fields="):
        ShardDataModule(shards, fields=IN_SHARDS | {"mask": "mask", "normals": "dense"}).setup("fit")


def test_a_photo_and_its_copy_are_decoded_alike_beside_an_unnamed_mask(tmp_path):
    photo = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (301, 403, 3), np.uint8))[1].tobytes()
    write_shards([{"jpg": photo, "after.jpg": photo, "png": np.eye(301, 403, dtype=np.uint8)}] * 4, tmp_path / "a")
    augment = Augment(rotate=20, contrast=0.5)
    arguments = {"task": "binary", "fields": {"after": "image"}, "image_size": 48, "train_transforms": augment}
    batch = SegmentationDataModule(tmp_path / "a", **arguments, **QUICK).batch_at(0, 0)
    torch.testing.assert_close(batch.extras["after"], batch.images, atol=1.1 / 255, rtol=0)


def test_the_guarantees_hold(shards):
    arguments = {"fields": IN_SHARDS, "task": "binary", "image_size": 32, "train_transforms": Augment(rotate=20)}
    make = functools.partial(SegmentationDataModule, shards, val=None, **arguments)
    check_datamodule(make, global_batch_size=4, world_sizes=())


def test_fields_come_from_yaml_and_from_checkpoints(shards, tmp_path):
    parser = ArgumentParser()
    parser.add_class_arguments(SegmentationDataModule, "data")
    config = parser.parse_string(f"""
        data:
          shards: {shards}
          fields:
            after: image
            sharp: image
            depth: {{class_path: lightning_data_kit.Dense, init_args: {{no_data: 0}}}}
          num_workers: 0
          val: null
    """)
    dm = parser.instantiate(config).data

    class Model(pl.LightningModule):
        def training_step(self, batch, _):
            return None

        def configure_optimizers(self):
            return None

    trainer = pl.Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Model(), dm)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    batch = SegmentationDataModule.load_from_checkpoint(tmp_path / "last.ckpt").batch_at(0, 0)
    assert_in_step(batch.images, batch.extras)


def test_second_images_are_converted_as_the_first_is():
    wide = painted().astype(np.uint16) * 16
    holed = wide.astype(np.float32)
    holed[:4] = np.nan
    samples = [{"image": wide, "after": holed, "depth": np.ones((HEIGHT, WIDTH))}] * 4
    images, targets = ImageDataModule(samples, fields=FIELDS, value_range=(0, 4080), **QUICK).batch_at(0, 0)
    torch.testing.assert_close(targets["after"][..., 4:, :], images[..., 4:, :])
    assert not targets["after"][..., :4, :].any()
    assert targets["depth_valid"].sum() == 4 * (HEIGHT - 4) * WIDTH


def test_nothing_counts_where_the_image_has_no_data():
    image = np.ones((HEIGHT, WIDTH, 3), np.float32)
    image[:, :10] = np.nan
    samples = [{"image": image, "depth": np.ones((HEIGHT, WIDTH))}] * 4
    batch = ImageDataModule(samples, fields=FIELDS, image_size=80, train_transforms=Augment(hflip=1), **QUICK).batch_at(
        0, 0
    )
    assert batch.pixel_mask[:, 16:64, :70].all()
    assert batch.pixel_mask.sum() == 4 * HEIGHT * 70
    assert torch.equal(batch.targets["depth_valid"][:, 0], batch.pixel_mask)


def test_detection_targets_hold_them_too():
    class Own(DetectionDataModule):
        def read(self, data):
            return [own | {"boxes": [[10, 10, 60, 40]], "labels": [1]} for own in SAMPLES]

    flip = v2.Compose([v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])
    dm = Own("data", classes=["a"], fields=FIELDS, image_size=64, batch_transforms=flip, **QUICK)
    images, targets = dm.batch_at(0, 0)
    assert_in_step(images, {name: torch.stack([own[name] for own in targets]) for name in targets[0]})


TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": [Augment(hflip=0.5, rotate=30), *TO_FLOAT]},
        {"train_transforms": A.Compose([A.RandomCrop(32, 32), A.PadIfNeeded(40, 40), A.ToFloat(), ToTensorV2()])},
        {"train_transforms": TO_FLOAT, "batch_transforms": v2.RandomCrop(40, padding=8)},
    ],
)
@pytest.mark.parametrize("form", ["row", "pair"])
def test_datasets_move_what_they_declare(arguments, form):
    others = [{name: own[name] for name in FIELDS} for own in SAMPLES]
    data = [{"before": painted(), **own} if form == "row" else (painted(), own) for own in others]
    dm = DatasetDataModule(data, fields=FIELDS, **QUICK, **arguments)
    assert dm.preview().height > 4 * 150  # a row of pictures for the image, and one for each field
    batch = dm.batch_at(0, 0)
    assert_in_step(*((batch["before"], batch) if form == "row" else batch))


def test_streams_move_them_too():
    transforms = [Augment(hflip=0.5, rotate=30), *TO_FLOAT]
    dm = StreamDataModule(lambda: iter(SAMPLES), fields=FIELDS, train_transforms=transforms, **QUICK)
    batch = next(iter(dm.train_dataloader()))
    assert_in_step(batch["image"], batch)


def test_the_refusal_names_the_argument_that_then_works():
    data = [(painted(), 7, torch.from_numpy(SAMPLES[0]["depth"])[None])] * 4
    arguments = {"train_transforms": Augment(hflip=1), **QUICK}
    with pytest.raises(DataError, match=r"sample\[2\].*fields=\{1: 'dense'\}"):
        DatasetDataModule(data, **arguments).batch_at(0, 0)
    _, labels, depths = DatasetDataModule(data, fields={2: "dense"}, **arguments).batch_at(0, 0)
    assert labels.tolist() == [7] * 4
    assert np.array_equal(depths[0, 0], np.nan_to_num(SAMPLES[0]["depth"])[:, ::-1])


@pytest.mark.parametrize("flip", [Augment(hflip=1), A.HorizontalFlip(p=1), v2.RandomHorizontalFlip(1)])
def test_the_standard_kinds_go_by_other_names(flip):
    parts = cv2.rectangle(np.zeros((HEIGHT, WIDTH), np.uint8), (10, 5), (29, 19), 3, -1)
    own = {"image": painted(), "parts": parts, "landmarks": [[10, 5]]}
    samples = [own | {"bbox": [[10, 5, 30, 20]] * count} for count in (1, 2, 0, 1)]
    with pytest.raises(DataError, match=r"without its 'parts'.*fields="):
        ImageDataModule(samples, train_transforms=flip, **QUICK).batch_at(0, 0)
    fields = {"parts": "mask", "bbox": "boxes", "landmarks": "keypoints"}
    _, targets = ImageDataModule(samples, fields=fields, train_transforms=flip, **QUICK).batch_at(0, 0)
    assert targets["bbox"][0].tolist() == [[50, 5, 70, 20], [0, 0, 0, 0]]
    assert targets["landmarks"][0].tolist() == [[69, 5]]
    assert (targets["parts"][0, 5:20, 50:70] == 3).all()


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"fields": {"depth": "map"}}, "must be one of 'boxes', 'dense'"),
        ({}, {"fields": {"name": "dense"}}, "cannot declare 'name'"),
        ({"depth": np.ones((40, 40))}, {}, "'depth' cannot be used: it is 40x40, but the image is 80x48"),
        ({"depth_valid": np.ones((HEIGHT, WIDTH))}, {}, "makes 'depth_valid' itself"),
        ({"sharp": painted(3)}, {}, "resolution ratios"),
        ({}, {"train_transforms": lambda own: own | {"image": own["image"] / 255}}, "Convert the two alike"),
        ({}, {"train_transforms": A.ElasticTransform(200, 5, p=1)}, "cannot follow ElasticTransform"),
    ],
)
def test_what_cannot_stay_in_step_is_refused(change, arguments, message):
    with pytest.raises(DataError, match=message):
        ImageDataModule([*SAMPLES[:3], sample() | change], **{"fields": FIELDS} | arguments, **QUICK).batch_at(0, 0)
