"""What training, evaluation and a checkpoint must agree on."""

import functools

import albumentations as A
import numpy as np
import pandas as pd
import pytest
import torch
from torchvision.transforms import v2

from lightning_data_kit import DataError, DetectionDataModule, ResumeError, toy


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return toy.shapes(tmp_path_factory.mktemp("shapes"), 10, 300)


@pytest.fixture
def make(table):
    return functools.partial(DetectionDataModule, table, image_size=64, num_workers=0)


def first(module, split="train"):
    return next(iter(module.loader(split)))


def restored(module, trained):
    module.load_state_dict(trained.state_dict())
    return module


def test_color_batch_transforms_see_values_from_0_to_1(make):
    plain, normalized = (first(make(batch_transforms=v2.ColorJitter(0.3), normalize=n)) for n in (None, (0.5, 0.25)))
    assert torch.allclose(normalized.images, (plain.images - 0.5) / 0.25, atol=1e-4)


@pytest.mark.parametrize("argument", ["train_transforms", "batch_transforms"])
def test_sequential_and_other_box_formats(make, argument):
    flip = v2.RandomHorizontalFlip(1)
    expected = first(make(**{argument: flip}))
    converted = v2.Compose([v2.ConvertBoundingBoxFormat("CXCYWH"), flip, v2.ToPureTensor()])
    for transform in (torch.nn.Sequential(torch.nn.Sequential(flip)), converted):
        batch = first(make(**{argument: transform}))
        assert torch.equal(batch.images, expected.images)
        assert torch.allclose(batch.targets[0]["boxes"], expected.targets[0]["boxes"], atol=1e-3)


def cut(sample):
    return {**sample, "image": sample["image"][20:110, 30:], "boxes": sample["boxes"] - (30, 20, 30, 20)}


@pytest.mark.parametrize(
    ("transforms", "corner"),
    [
        (A.CenterCrop(40, 40), lambda height, width: ((width - 40) // 2, (height - 40) // 2)),
        (v2.CenterCrop(40), lambda height, width: (round((width - 40) / 2), round((height - 40) / 2))),
        (A.Crop(0, 0, 200, 120), lambda *_: (0, 0)),
        ([A.Crop(9, 7, 109, 107), A.PadIfNeeded(120, 120)], lambda *_: (-1, -3)),
        (cut, lambda *_: (30, 20)),
    ],
)
def test_the_way_back_through_a_crop(make, transforms, corner):
    batch = first(make(eval_transforms=transforms, image_size=None), "val")
    for index, size in enumerate(batch.original_sizes.tolist()):
        x, y = corner(*size)
        assert np.allclose(batch.matrix(index), [[1, 0, -x], [0, 1, -y], [0, 0, 1]], atol=0.01)


def test_there_is_no_way_back_through_a_crop_too_small_to_follow(make):
    with pytest.raises(DataError, match="Cannot map back"):
        first(make(eval_transforms=A.Crop(0, 0, 20, 20)), "val").matrix(0)


def test_prediction_is_normalized_as_training_was(make, table):
    trained, images = make(val=None, train_transforms=A.Normalize()), table.parent / "images"
    with pytest.raises(DataError, match=r"Training normalizes images with mean \[0.485"):
        first(restored(make(predict=images), trained), "predict")
    assert first(restored(make(predict=images, normalize="imagenet"), trained), "predict").images.min() < -1
    with pytest.raises(DataError, match=r"but evaluation with \[0.5"):
        first(make(train_transforms=A.Normalize(), eval_transforms=A.Normalize(0.5, 0.5)), "val")


def test_a_checkpoint_does_not_hide_test_images_that_were_trained_on(make, table):
    test = pd.read_csv(table)[:5]
    with pytest.raises(DataError, match="also trained on"):
        first(restored(make(images=table.parent, val=None, test=test), make(val=None)), "test")
    gone = DetectionDataModule(table.parent / "gone.csv", table.parent, test=test, num_workers=0)
    assert set(first(restored(gone, make()), "test").names) == set(test["filename"])


def test_a_checkpoint_keeps_its_background(make):
    with pytest.raises(ResumeError, match="background=True"):
        restored(make(background=False), make())


def test_repeat_factors_drop_no_image(make):
    data = make(val=None, sampler="repeat_factor", repeat_threshold=0.62, image_size=8)
    assert all(len(set(data.batch_at(epoch, 0).names)) == 10 for epoch in range(12))
