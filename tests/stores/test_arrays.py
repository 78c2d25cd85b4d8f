"""Images and masks in arrays give the batches of files with the same pixels."""

import numpy as np
import pytest
import torch

from lightning_data_kit import DataError, ImageClassificationDataModule, SegmentationDataModule

IMAGES = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
LABELS = np.array(["cat", "dog"] * 6)


def pixels_of(batch):
    return (batch.images * 255).round().permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("images", [IMAGES, torch.from_numpy(IMAGES).permute(0, 3, 1, 2), IMAGES[..., 0]])
def test_classification(images):
    expected = IMAGES if images.ndim == 4 else IMAGES[..., :1].repeat(3, 3)
    module = ImageClassificationDataModule((images, LABELS), image_size=8, predict=images[:3], num_workers=0)
    batch = next(iter(module.val_dataloader()))
    assert np.array_equal(pixels_of(batch), expected[batch.ids]) and batch.labels.equal(batch.ids % 2)
    assert module.classes == ["cat", "dog"]
    assert np.array_equal(pixels_of(next(iter(module.predict_dataloader()))), expected[:3])


def test_segmentation():
    masks = IMAGES[..., 0].astype(np.int64) % 3
    batch = SegmentationDataModule((IMAGES, masks), num_classes=3, num_workers=0).batch_at(0, 0)
    assert np.array_equal(pixels_of(batch), IMAGES[batch.ids]) and np.array_equal(batch.masks, masks[batch.ids])


@pytest.mark.parametrize(("data", "message"), [((IMAGES / 255, LABELS), "must be uint8"), ((IMAGES, LABELS[1:]), "11")])
def test_arrays_that_do_not_fit(data, message):
    with pytest.raises(DataError, match=message):
        ImageClassificationDataModule(data).setup()
