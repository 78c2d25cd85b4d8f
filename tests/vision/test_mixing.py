"""Mosaic, mixup, multi-scale steps and the least visible share."""

import functools
from unittest import mock

import albumentations as A
import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from lightning_data_kit import (
    Augment,
    DataError,
    DetectionDataModule,
    ImageDataModule,
    SegmentationDataModule,
    Tiles,
    toy,
    write_shards,
)
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.vision import sources
from tests.helpers import quiet_trainer


class Painted:
    """Each sample's box is painted with a value that tells which sample it is."""

    def __init__(self, without=()):
        self.without = without

    def __len__(self):
        return 20

    def __getitem__(self, index):
        image = np.full((60 + 2 * index, 100 - index, 3), 5, np.uint8)
        image[4:-4, 6:-6] = 50 + 10 * index
        box = [[6, 4, image.shape[1] - 6, image.shape[0] - 4]]
        sample = {"image": image, "boxes": np.array(box), "labels": [0], "owner": np.array([index])}
        sample["mask"] = image[..., 0].copy()
        return {name: value for name, value in sample.items() if name not in self.without}


class Boxes(DetectionDataModule):
    def read(self, data):
        return data


def painted(*transforms, without=("mask",), **arguments):
    settings = {"image_size": (64, 96), "batch_size": 5, "num_workers": 0, "val": 0.25} | arguments
    return Boxes(Painted(without), train_transforms=list(transforms), **settings)


def samples(data):
    return [sample for batch in data.train_dataloader() for sample in zip(batch.ids, *batch, strict=True)]


@pytest.mark.parametrize(
    "transforms",
    [
        [Augment(mosaic=1)],
        [Augment(mosaic=1, hflip=0.5, vflip=0.5, scale=(0.7, 1.3), translate=0.1)],
        [A.HorizontalFlip(), Augment(mosaic=1), A.VerticalFlip()],
    ],
)
def test_a_mosaics_boxes_lie_on_their_own_pixels_from_the_training_split(transforms):
    data, owners = painted(*transforms), []
    for index, image, target in samples(data):
        assert index in target["owner"] and len(target["owner"]) == len(target["labels"]) <= 4
        owners += target["owner"].tolist()
        for (left, top, right, bottom), owner in zip(target["boxes"].round().int(), target["owner"], strict=True):
            inside = image[:, top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0)] * 255
            assert ((inside - 50 - 10 * owner).abs() < 3).all()
    assert len(owners) > 50 and set(owners) == set(data.indices("train"))
    assert all(len(target["owner"]) == 1 for batch in data.val_dataloader() for target in batch.targets)


@pytest.mark.parametrize("rotate", [0, 30])
def test_a_mosaics_mask_follows_its_image(rotate):
    transforms = Augment(mosaic=1, hflip=0.5, rotate=rotate)
    data = ImageDataModule(Painted(("boxes",)), image_size=96, train_transforms=transforms, num_workers=0)
    images, targets = next(iter(data.train_dataloader()))
    expected = targets["mask"].float().masked_fill(targets["mask"] == 255, 0)
    assert ((images[:, 0] * 255 - expected).abs() < 2).float().mean() > 0.85
    assert len(targets["mask"][0].unique()) > 3


def test_partners_come_from_shards_that_were_not_read_ahead(tmp_path):
    write_shards([{"png": Painted()[n]["image"], "mask.png": Painted()[n]["mask"]} for n in range(20)], tmp_path)
    data = SegmentationDataModule(
        tmp_path, image_size=48, train_transforms=Augment(mosaic=1), batch_size=2, cache=False
    )
    masks = torch.cat([batch.masks for batch in data.train_dataloader()])
    assert len(masks.unique()) - 2 == len(data.indices("train")) and len(masks[0].unique()) > 3


def test_partners_within_a_batch_are_the_same_on_any_number_of_ranks():
    data = painted(Augment(mosaic=1, mix_within_batch=True), batch_size=None, global_batch_size=8)
    whole = data.batch_at(0, 0)
    for place, target in enumerate(whole.targets):
        assert sorted(target["owner"].tolist()) == sorted(whole.ids[place % 2 :: 2].tolist())
    assert torch.equal(whole.images[1::2], data.batch_at(0, 0, rank=1, world_size=2).images)
    too_few = data.batch_at(0, 0, rank=0, world_size=4)
    assert {owner for target in too_few.targets for owner in target["owner"].tolist()} > set(too_few.ids.tolist())


def test_partners_within_a_batch_are_decoded_once_and_changed_apart(tmp_path):
    def darkened(sample):
        sample["image"] //= 2
        return sample

    def darkened_copy(sample):
        return {**sample, "image": sample["image"] // 2}

    table, images = toy.shapes(tmp_path, 8, 64), []
    for transform in (darkened, darkened_copy):
        transforms = [transform, Augment(mosaic=1, mix_within_batch=True)]
        settings = {"val": None, "image_size": 64, "batch_size": 8, "cache": False, "num_workers": 0}
        data = DetectionDataModule(table, train_transforms=transforms, **settings)
        images.append(data.batch_at(0, 0).images)
        with mock.patch.object(sources, "decode", wraps=sources.decode) as decode:
            assert torch.equal(next(iter(data.train_dataloader())).images, images[0])
        assert decode.call_count == 8


def test_a_tile_keeps_its_own_window_when_its_scene_is_a_partner_too(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    write_shards([{"png": image, "mask.png": image[..., 0] % 3}], tmp_path)
    settings = {"val": None, "tiles": Tiles(32), "image_size": 32, "batch_size": 8, "num_workers": 0}
    plain, mixed = (
        SegmentationDataModule(tmp_path, train_transforms=Augment(**mixing), **settings).batch_at(0, 0).images
        for mixing in ({}, {"mosaic": 0.5, "mix_within_batch": True})
    )
    apart = SegmentationDataModule(tmp_path, train_transforms=Augment(mosaic=0.5), **settings).batch_at(0, 0).images
    unmixed = (apart == plain).flatten(1).all(dim=1)
    assert unmixed.any() and torch.equal(mixed[unmixed], plain[unmixed])


def test_mixup_blends_two_and_keeps_all_their_boxes():
    for _, image, target in samples(painted(Augment(mixup=1))):
        low, high = sorted((50 + 10 * target["owner"]).tolist())
        assert 0.6 * low + 0.4 * high - 1 <= image[0, 32, 48] * 255 <= 0.4 * low + 0.6 * high + 1
    assert {len(target["owner"]) for _, _, target in samples(painted(Augment(mosaic=1, mixup=1)))} == {8}


def test_samples_that_are_not_mixed_keep_their_draws():
    plain, mixed = (samples(painted(Augment(hflip=0.5, scale=0.3, mosaic=chance))) for chance in (0, 0.5))
    same = [torch.equal(one[1], other[1]) for one, other in zip(plain, mixed, strict=True)]
    assert same == [len(target["owner"]) == 1 for _, _, target in mixed] and 0 < sum(same) < len(same)


class Counter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.counts = torch.nn.Parameter(torch.ones(1)), {}

    def training_step(self, batch):
        self.counts[self.current_epoch] = len(batch.targets[0]["boxes"])
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("until", [2, -1])
def test_the_last_epochs_are_not_mixed(until):
    quiet_trainer(max_epochs=3).fit(model := Counter(), datamodule=painted(Augment(mixup=1, mix_until=until)))
    assert model.counts == {0: 2, 1: 2, 2: 1}


def test_each_step_has_one_size_on_all_ranks():
    data = painted(Augment(multi_scale=(0.5, 2)), image_size=(64, 128), batch_size=None, global_batch_size=7)
    sizes = set()
    for epoch, step in np.ndindex(4, 3):
        whole = data.batch_at(epoch, step)
        assert torch.equal(whole.images[2::3], data.batch_at(epoch, step, rank=2, world_size=3).images)
        assert (whole.to_original(whole.targets)[0]["boxes"][0, :2] - torch.tensor([6, 4])).abs().max() < 0.01
        sizes.add(whole.images.shape[2:])
    assert len(sizes) > 3 and all(h % 32 == w % 32 == 0 and 32 <= h <= 128 and 64 <= w <= 256 for h, w in sizes)
    assert next(iter(data.val_dataloader())).images.shape[2:] == (64, 128)


@pytest.mark.parametrize("rotate", [0, (90, 90)])
def test_the_least_visible_share(rotate):
    sample = {"image": np.zeros((100, 100, 3), np.uint8), "labels": [0, 1, 2]}
    sample["boxes"] = [[40, 40, 60, 60], [15, 40, 35, 60], [10, 40, 30, 60]]  # a zoom leaves all, a half and a quarter
    for share, labels in {0: [0, 1, 2], 0.3: [0, 1], 0.6: [0], 1: [0]}.items():
        assert Augment(scale=(2, 2), rotate=rotate, min_visibility=share)(sample)["labels"].tolist() == labels


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: samples(painted(Augment(mosaic=1), image_size=None)), "needs image_size"),
        (lambda: samples(painted(Augment(mosaic=1), Augment(mixup=1))), "one Augment"),
        (lambda: samples(painted(Augment(mixup=0.1), without=())), "no mask"),
        (lambda: list(painted(eval_transforms=Augment(mosaic=1)).val_dataloader()), "never augmented"),
        (lambda: Augment(mosaic=1)(Painted()[0]), "only in the train_transforms"),
        (lambda: Augment(mixup=2), "from 0 to 1"),
    ],
)
def test_what_cannot_be_mixed_is_refused(make, message):
    with pytest.raises(DataError, match=message):
        make()


def test_the_guarantees_hold_with_and_without_the_cache(tmp_path):
    augment = Augment(hflip=0.5, scale=0.3, brightness=0.2, mosaic=0.7, mixup=0.3, multi_scale=0.5, min_visibility=0.2)
    make = functools.partial(
        DetectionDataModule, toy.shapes(tmp_path, 24, 160), image_size=64, train_transforms=augment
    )
    check_datamodule(make, world_sizes=(2,))
    cached, fresh = (make(cache=cache, num_workers=0).batch_at(1, 0) for cache in ("auto", False))
    assert torch.equal(cached.images, fresh.images)
