"""Boxes, masks and keypoints against the pixels that they describe."""

import dataclasses

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, ImageDataModule
from lightning_data_kit.engine.arguments import savable
from lightning_data_kit.vision.fields import STANDARD_SCHEMA
from lightning_data_kit.vision.resampling import letterbox, warp_image
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline


def painted(size=(90, 120)):
    image, mask = np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8)
    image[30:50, 40:70], mask[30:50, 40:70] = 255, 1
    image[38:43, 53:58, 2] = 0
    return {"image": image, "mask": mask, "keypoints": np.array([[55, 40, 1]])}


def loader(transforms, count=12, **arguments):
    module = ImageDataModule([painted()] * count, val=None, train_transforms=transforms, num_workers=0, **arguments)
    return module.train_dataloader()


@pytest.mark.parametrize(
    "transforms",
    [
        Augment(hflip=0.5, vflip=0.5, scale=(0.6, 1.1), translate=0.1),
        Augment(rotate=180, crop=(0.8, 1)),
        [Augment(rotate=30), Augment(hflip=0.5)],
        A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-40, 40), scale=(0.6, 0.9), p=1)]),
        [v2.RandomHorizontalFlip(), v2.RandomAffine(40, scale=(0.6, 0.9))],
    ],
    ids=["upright", "turned", "twice", "albumentations", "v2"],
)
def test_masks_and_keypoints_follow_the_paint_and_padding_is_ignored(transforms):
    images, targets = next(iter(loader(transforms, image_size=128)))
    for image, mask, ((x, y, visible),) in zip(images, targets["mask"], targets["keypoints"], strict=True):
        paint = image[0] > 0.5
        assert set(mask.unique().tolist()) == {0, 1, 255}
        assert ((mask == 1) & paint).sum() > 0.88 * ((mask == 1) | paint).sum()
        assert (mask == 0).sum() < 24 * paint.sum()  # the picture has 17 times as much background as paint
        spot = torch.nonzero((image[0] > 0.9) & (image[2] < 0.5)).float().mean(dim=0)
        assert visible
        assert torch.dist(spot, torch.stack([y, x])) < 1.5


def test_a_mirror_image_swaps_paired_keypoints():
    sample = {"image": np.zeros((10, 20, 3), np.uint8), "keypoints": [[2, 3], [15, 4], [9, 9]]}
    assert Augment(hflip=1, keypoint_pairs=[(0, 1)])(sample)["keypoints"].tolist() == [[4, 4], [17, 3], [10, 9]]


def test_no_change_and_a_flip_are_exact():
    image = np.random.default_rng(0).integers(0, 256, (31, 47, 3), np.uint8)
    assert np.array_equal(Augment()(image), image)
    assert np.array_equal(Augment(hflip=1, vflip=1)(image), image[::-1, ::-1])


@pytest.mark.parametrize("shrink", [1.5, 1.9, 2.5, 3.3, 7.7, 15])
@pytest.mark.parametrize("angle", [0, 20])
def test_shrinking_does_not_alias(shrink, angle):
    side = round(64 * shrink)
    stripes = np.zeros((side, side, 3), np.uint8)
    stripes[:, ::2] = 255
    augment, rng = Augment(rotate=(angle, angle)), np.random.default_rng(0)
    image = augment.onto({"image": stripes}, (side, side), (64, 64), rng, STANDARD_SCHEMA)[0]["image"]
    assert image[16:-16, 16:-16].std() < 22  # one bilinear step gives about 70


@pytest.mark.parametrize(
    ("augment", "working"),
    [(Augment(scale=0.2), (270, 480)), (Augment(hflip=0.5), (288, 512)), (Augment(scale=(1, 1.4)), (323, 573))],
)
def test_a_halving_just_short_of_the_output_serves_only_where_pixels_are_resampled_anyway(augment, working):
    assert ImagePipeline([augment], (512, 512), None).working_size((1080, 1920)) == working


class Shifts(v2.RandomHorizontalFlip):
    def transform(self, item, params):
        return v2.functional.affine(item, 0, [30, 0], 1, [0])


@pytest.mark.parametrize(
    ("transforms", "values"),
    [
        ([v2.RandomResizedCrop(64, (0.9, 1)), v2.ColorJitter(0.2)], {0, 1}),
        ([A.RandomResizedCrop((64, 64), (0.9, 1)), A.HorizontalFlip()], {0, 1}),
        (v2.RandomApply([v2.RandomHorizontalFlip(), v2.CenterCrop(150)], p=1), {0, 1, 255}),
        (A.OneOf([A.PadIfNeeded(150, 150)], p=1), {0, 1, 255}),
        (Shifts(p=1), {0, 1, 255}),
        (v2.Pad(9, fill=114), {0, 1, 255}),
        ([v2.RandomZoomOut((124, 116, 104), (1.2, 1.5), p=1), v2.RandomRotation(30, fill=1)], {0, 1, 255}),
        (v2.Pad(9, fill={tv_tensors.Image: 114, tv_tensors.Mask: 7}), {0, 1, 7}),
    ],
)
def test_what_a_transform_fills_into_a_mask_is_ignored(transforms, values):
    assert set(next(iter(loader(transforms))).targets["mask"].unique().tolist()) == values


@pytest.mark.parametrize("fill", [0, 114, 255])
def test_what_a_batch_transform_fills_into_a_mask_is_ignored(fill):
    samples = [{name: painted()[name] for name in ("image", "mask")}] * 2
    module = ImageDataModule(samples, val=None, batch_transforms=v2.Pad(9, fill=fill), num_workers=0)
    images, targets = module.batch_at(0, 0)
    assert list(targets) == ["mask"] and (images[..., :9] == fill).all()
    assert np.array_equal(targets["mask"][0], np.pad(samples[0]["mask"], 9, constant_values=255))


def test_a_transform_that_others_share_is_never_changed():
    def meanwhile(*sample):
        seen.update(pad(tv_tensors.Mask(torch.ones(2, 2, dtype=torch.uint8))).unique().tolist())
        return sample

    pad, seen = v2.Pad(9, fill=7), set()
    next(iter(loader(v2.Compose([pad, meanwhile]))))
    assert seen == {1, 7}


def test_the_letterbox_is_centered_and_its_padding_keeps_out_of_the_color():
    color = np.hstack([np.eye(3), np.full((3, 1), 50.0)])
    image = warp_image(np.full((10, 20, 3), 100, np.uint8), (10, 20), letterbox((10, 20), (40, 40)), (40, 40), color)
    assert image[:, 0, 0].tolist() == [0] * 10 + [150] * 20 + [0] * 10


@pytest.mark.parametrize(
    ("name", "value", "tolerance"),
    [("brightness", 1.3, 1), ("contrast", 0.6, 1.5), ("saturation", 0.3, 1), ("hue", 0.1, 13)],
)
def test_color_agrees_with_torchvision(name, value, tolerance):
    image = np.random.default_rng(0).integers(70, 180, (40, 40, 3), np.uint8)
    expected = getattr(v2.functional, f"adjust_{name}")(torch.from_numpy(image).permute(2, 0, 1), value)
    ours = Augment(**{name: (value, value)})(image).astype(int)
    assert np.abs(ours - expected.permute(1, 2, 0).numpy()).mean() < tolerance
    assert np.abs(ours - image).mean() > 8


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_crop_keeps_its_share_of_the_area(share):
    batch = next(iter(loader(Augment(crop=(share, share)), image_size=100)))
    for index, mask in enumerate(batch.targets["mask"]):
        shown = (mask != 255).sum() / abs(np.linalg.det(batch.matrix(index)))
        assert shown / (90 * 120) == pytest.approx(share, rel=0.04)


@pytest.mark.parametrize(
    "arguments", [{"hflip": 2}, {"scale": (1.2, 0.8)}, {"scale": 1.5}, {"crop": 0.5}, {"translate": 30}, {"hue": 20}]
)
def test_bad_ranges_are_refused(arguments):
    with pytest.raises(DataError, match=next(iter(arguments))):
        Augment(**arguments)


def test_transforms_that_would_leave_the_targets_behind_are_refused():
    with pytest.raises(DataError, match=r"Use torchvision\.transforms\.v2"):
        list(loader(v1.RandomHorizontalFlip()))


def test_a_subclass_of_augment_is_not_saved_as_a_plain_one():
    @dataclasses.dataclass(repr=False)
    class Flipping(Augment):
        hflip: float = 0.5

    saved, unsaved = savable({"plain": Augment(hflip=0.5), "own": Flipping()})
    assert saved["plain"]["init_args"] == {"hflip": 0.5}
    assert unsaved == {"own"}


@pytest.mark.parametrize("method", ["apply", "__call__"])
def test_an_override_that_would_never_run_is_refused(method):
    own = type("Own", (Augment,), {method: lambda self, sample, *others: sample})
    with pytest.raises(DataError, match="Own overrides"):
        list(loader([own(hflip=0.5), Augment()]))
