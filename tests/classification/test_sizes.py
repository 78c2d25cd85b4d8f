"""The default ``image_size`` does not undo the size that transforms give."""

import re

import albumentations as A
import PIL.Image
import pytest
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, ImageClassificationDataModule, fuse


@pytest.fixture
def pets(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        PIL.Image.new("RGB", (40, 30)).save(tmp_path / name / "0.png")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"train_transforms": fuse([v2.RandomResizedCrop(384), v2.RandomHorizontalFlip()])}, "image_size=(384, 384)"),
        ({"train_transforms": v1.Compose([v1.RandomCrop(32, padding=4)])}, "image_size=(32, 32)"),
        ({"eval_transforms": [A.SmallestMaxSize(320), A.CenterCrop(299, 299)]}, "eval_image_size=(299, 299)"),
        ({"views": [v2.RandomResizedCrop(224), v2.RandomResizedCrop(96)]}, "transforms=..., image_size=(96, 96)"),
    ],
)
def test_another_size_is_asked_for(pets, options, advice):
    with pytest.raises(DataError, match=re.escape(advice)):
        ImageClassificationDataModule(pets, **options)


@pytest.mark.parametrize(
    ("options", "side"),
    [
        ({"train_transforms": v2.RandomResizedCrop(32), "image_size": 32}, 32),
        ({"train_transforms": [v2.Resize((256, 256)), v2.RandomCrop(224)]}, 224),
        ({"train_transforms": [v2.Resize((256, 256)), Augment.imagenet()]}, 224),
        ({"train_transforms": [v2.Resize((200, 200)), v2.Pad(12)]}, 224),
        ({"train_transforms": v2.Resize(256)}, 224),
    ],
)
def test_sizes_that_agree_are_taken(pets, options, side):
    module = ImageClassificationDataModule(pets, val=None, num_workers=0, batch_size=2, **options)
    assert module.batch_at(0, 0).images.shape == (2, 3, side, side)
