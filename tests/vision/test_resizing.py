import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import lightning_data_kit as ldk

SIZES = [(40, 100), (90, 30), (64, 64), (20, 26)]


def painted(size):
    """Return a gray picture with a white box, which its mask also marks."""
    height, width = size
    box = [width // 4, height // 4, width * 3 // 4, height * 3 // 4]
    image, mask = np.full((height, width, 3), 100, np.uint8), np.zeros(size, np.uint8)
    image[box[1] : box[3], box[0] : box[2]], mask[box[1] : box[3], box[0] : box[2]] = 255, 1
    return {"image": image, "mask": mask, "boxes": np.array([box], np.float32), "labels": np.array([1])}


class Boxes(ldk.DetectionDataModule):
    def read(self, data):
        return [{name: value for name, value in painted(size).items() if name != "mask"} for size in data]


def images(sizes=SIZES, **arguments):
    samples = list(map(painted, sizes))
    return ldk.ImageDataModule(samples, val=samples, shuffle=False, batch_size=4, num_workers=0, **arguments)


def boxes(sizes=SIZES, batch_size=4, **arguments):
    shared = {"classes": ["thing"], "val": None, "shuffle": False, "batch_size": batch_size, "num_workers": 0}
    return Boxes(sizes, **shared, **arguments)


def first(loader):
    return next(iter(loader))


def real_sizes(batch):
    return [(int(mask.any(1).sum()), int(mask.any(0).sum())) for mask in batch.pixel_mask]


@pytest.mark.parametrize(
    ("arguments", "shape", "real"),
    [
        ({"image_size": 50}, (50, 50), [(20, 50), (50, 17), (50, 50), (38, 50)]),
        ({"image_size": 50, "pad_to": 32}, (64, 64), [(20, 50), (50, 17), (50, 50), (38, 50)]),
        ({"pad_to": (96, 128)}, (96, 128), SIZES),
        ({"image_size": (30, 50), "resize": "stretch"}, (30, 50), [(30, 50)] * 4),
        ({"image_size": 50, "resize": "cover"}, (50, 50), [(50, 50)] * 4),
        ({"image_size": 32, "resize": "crop"}, (32, 32), [(32, 32), (32, 30), (32, 32), (20, 26)]),
        (
            {"image_size": 60, "resize": "shortest_side", "max_side": 120},
            (120, 120),
            [(48, 120), (120, 40), (60, 60), (60, 78)],
        ),
    ],
)
@pytest.mark.parametrize("transforms", [None, ldk.Augment(hflip=1), [v2.RandomVerticalFlip(1)]])
def test_sizes_targets_and_the_pixel_mask_agree_with_the_pixels(arguments, shape, real, transforms):
    batch = first(images(train_transforms=transforms, **arguments).train_dataloader())
    assert batch.images.shape[-2:] == shape
    assert real_sizes(batch) == real
    assert torch.equal(batch.pixel_mask, batch.images[:, 0] > 0)
    assert torch.equal(batch.pixel_mask, batch.targets["mask"] != 255)
    white = batch.images[:, 0] > 0.7
    assert (batch.targets["mask"][batch.images[:, 0] > 0.9] == 1).all()
    assert (batch.targets["mask"][batch.images[:, 0] < 0.5] != 1).all()
    for own, box, is_there in zip(white, batch.targets["boxes"][:, 0], batch.object_mask[:, 0], strict=True):
        if is_there:
            rows, columns = own.numpy().nonzero()
            assert box.tolist() == pytest.approx(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5
            )


@pytest.mark.parametrize("resize", ["letterbox", "stretch", "crop", "shortest_side"])
def test_evaluation_maps_back_to_the_file(resize):
    batch = first(images(image_size=48, resize=resize, pad_to=32).val_dataloader())
    found = batch.to_original([{"boxes": own} for own in batch.targets["boxes"]])
    assert np.allclose([own["boxes"] for own in found], [painted(size)["boxes"] for size in SIZES], atol=0.01)


def test_evaluation_has_a_size_of_its_own():
    assert first(images(image_size=32, eval_image_size=48).val_dataloader()).image_size == (48, 48)
    assert real_sizes(first(images(image_size=32, eval_image_size=None).val_dataloader())) == SIZES
    assert real_sizes(first(images(image_size=32, resize="crop").val_dataloader())) == SIZES


def test_a_crop_scales_from_the_files_size_and_reaches_every_part_of_it():
    module = images([(120, 160)] * 4, image_size=48, resize="crop", train_transforms=ldk.Augment(scale=(0.5, 2)))
    batches = [module.batch_at(epoch, 0) for epoch in range(40)]
    matrices = np.array([batch.matrix(index) for batch in batches for index in range(4)])
    assert all(batch.pixel_mask.all() for batch in batches)
    assert 0.5 <= matrices[:, 0, 0].min() < 0.6 and 1.9 < matrices[:, 0, 0].max() <= 2
    lefts = -matrices[:, 0, 2] / (160 * matrices[:, 0, 0] - 48)
    assert lefts.min() < 0.05 and lefts.max() > 0.95


def test_an_unscaled_crop_copies_pixels():
    image = np.random.default_rng(0).integers(0, 256, (41, 57, 3), np.uint8)
    module = ldk.ImageDataModule([{"image": image}], val=None, image_size=20, resize="crop", num_workers=0)
    batch = module.batch_at(0, 0)
    left, top = -batch.matrix(0)[:2, 2].astype(int)
    assert np.array_equal((batch.images[0].permute(1, 2, 0) * 255).round(), image[top : top + 20, left : left + 20])


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": ldk.Augment(rotate=(30, 30), translate=0.2)},
        {"batch_transforms": v2.Compose([v2.Pad([9, 3, 0, 0]), v2.SanitizeBoundingBoxes(min_size=14)])},
    ],
)
def test_the_pixel_mask_moves_with_the_image(arguments):
    batch = boxes(image_size=64, **arguments).batch_at(0, 0)
    assert 0.2 < batch.pixel_mask.float().mean() < 0.8
    assert (batch.pixel_mask != (batch.images[:, 0] > 0.2)).float().mean() < 0.02


@pytest.mark.parametrize(
    "arguments", [{}, {"image_size": 80}, {"image_size": 40, "resize": "shortest_side", "pad_to": 32}]
)
@pytest.mark.parametrize("target_format", ["xyxy", "cxcywh"])
def test_boxes_for_transformers_count_neither_padding_nor_batch_mates(arguments, target_format):
    batch = boxes(target_format=target_format, normalize="imagenet", **arguments).batch_at(0, 0)
    inputs, results = batch.to_transformers(), []
    for size, label, image, mask in zip(SIZES, *map(inputs.get, ("labels", "pixel_values", "pixel_mask")), strict=True):
        corners = painted(size)["boxes"] / (size[::-1] * 2)
        (left, top, right, bottom), (height, width) = corners[0], label["size"]
        expected = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        assert label["boxes"][0].tolist() == pytest.approx(expected, abs=1e-5)
        assert label["class_labels"].tolist() == [1] and label["orig_size"].tolist() == list(size)
        assert mask[:height, :width].all() and mask.sum() == height * width
        assert image[0, height // 2, width // 2] > 2 and not image[:, mask == 0].any()
        results.append({"boxes": torch.from_numpy(corners), "labels": torch.tensor([1])})
    found = batch.to_original(batch.from_transformers(results))
    assert np.allclose([own["boxes"] for own in found], [painted(size)["boxes"] for size in SIZES], atol=0.01)
    with pytest.raises(ldk.DataError, match="target_sizes"):
        batch.from_transformers([{**own, "boxes": own["boxes"] * 100} for own in results])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resize": "stretch"}, "needs image_size"),
        ({"resize": "squash", "image_size": 8}, "must be one of"),
        ({"resize": "shortest_side", "image_size": (800, 1333)}, "max_side"),
        ({"pad_to": 0}, "pad_to=0"),
        ({"pad_to": (50, 50)}, "too small for a batch of 90 by 100"),
        ({"resize": "crop", "image_size": 8, "train_transforms": ldk.Augment(mosaic=1)}, "cannot be mixed"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(ldk.DataError, match=message):
        boxes(**arguments).batch_at(0, 0)
