"""Each translation against the library itself. Under one seed the two draw alike, so every sample must agree."""

import warnings
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit import DataError, fuse
from lightning_data_kit.engine.randomness import own_random_state, seed_globals
from lightning_data_kit.vision.fields import STANDARD_SCHEMA
from lightning_data_kit.vision.transforms.adapters import adapted
from lightning_data_kit.vision.transforms.fusion import albumentations_rules, v2_rules
from lightning_data_kit.vision.transforms.traits import members
from tests.vision.pictures import distance, picture

BOXES = np.array([[10, 12, 50, 60], [60, 30, 120, 90], [2, 70, 30, 94], [100, 3, 110, 11]], np.float32)
FLOAT = v2.ToDtype(torch.float32, scale=True)
NORMALIZE = v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])
RED = 200, 30, 10

with warnings.catch_warnings(action="ignore"):
    V2 = [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(0.7),
        v2.Resize(50),
        v2.Resize((130, 70), interpolation=v2.InterpolationMode.BICUBIC),
        v2.Resize(None, max_size=77),
        v2.Resize(80, max_size=90),
        v2.RandomResize(40, 140),
        v2.RandomShortestSize([50, 70, 110], 130),
        v2.ScaleJitter((100, 140), (0.5, 1.5)),
        v2.RandomResizedCrop((60, 70)),
        v2.CenterCrop((61, 33)),
        v2.CenterCrop((101, 133)),  # padded by 7, its own boxes would be a pixel off its image
        v2.RandomCrop(64, padding=(20, 9), fill=RED),
        v2.RandomCrop(110, pad_if_needed=True, fill={tv_tensors.Image: 90, tv_tensors.Mask: 7}),
        v2.Pad((1, 20, 9, 4), fill=128),
        v2.Pad((11, 3)),
        v2.RandomZoomOut(RED, (1, 2), 0.8),
        v2.RandomRotation(170, fill=RED),
        v2.RandomRotation(30, center=(20, 30)),
        v2.RandomAffine(40, (0.2, 0.1), (0.6, 1.4), (-20, 20, -10, 10), v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.6, 0.6, 0.8, 0.4),
        v2.ColorJitter(contrast=0.9),
        v2.RandomPhotometricDistort(),
        v2.RandomChannelPermutation(),
        v2.Grayscale(3),
        [v2.Grayscale(), v2.RGB()],
        v2.RandomGrayscale(0.5),
        v2.RandomInvert(),
        v2.RandomPosterize(2),
        v2.RandomSolarize(130),
        v2.RandomAutocontrast(),
        v2.RandomEqualize(),
        v2.RandomAdjustSharpness(3),
        v2.GaussianBlur((15, 31), (1, 9)),
        v2.RandomErasing(0.8, value=RED),
        [v2.RandomCrop(70), v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes(min_size=12, min_area=400)],
        [v2.Identity(), v2.ConvertBoundingBoxFormat("XYXY"), v2.ToImage(), v2.PILToTensor(), v2.ToPureTensor()],
        [v2.ToDtype(torch.uint8, scale=True), v2.ConvertImageDtype(), v2.RandomSolarize(0.6), v2.Pad(9, fill=0.5)],
        [v2.ToTensor(), FLOAT, NORMALIZE, v2.RandomErasing(1), v2.Pad(9)],
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
        v2.RandomApply([v2.RandomCrop(50), v2.RandomInvert(1)]),
        v2.RandomChoice([v2.Resize(40), v2.Compose([v2.Pad(5), v2.RandomInvert()])], [1, 2]),
        v2.RandomOrder([v2.RandomSolarize(100, 1), v2.RandomInvert(1), v2.RandomPosterize(4, 1)]),
        # What one has cut off or padded, the next must see so.
        [v2.RandomCrop(60), v2.Pad(20, RED), v2.ColorJitter(0.5, 0.9), v2.Pad(10, 255), v2.RandomInvert()],
        [
            v2.RandomResizedCrop(90, (0.4, 1)),
            v2.SanitizeBoundingBoxes(),
            v2.RandomRotation(45),
            v2.SanitizeBoundingBoxes(),
            v2.RandomInvert(),
            v2.RandomRotation(45, fill=RED),
        ],
        [v2.CenterCrop(70), v2.RandomAffine(20, scale=(1.4, 1.5)), v2.RandomAffine(0, (0.3, 0.3))],
        [v2.ColorJitter((2, 3)), v2.ColorJitter((0.3, 0.5)), v2.RandomCrop(40), v2.RandomAutocontrast(1)],
    ]
    POLICIES = [v2.RandAugment(3, 15, fill=RED), v2.TrivialAugmentWide(), v2.AutoAugment()]
    ALBUMENTATIONS = [
        A.HorizontalFlip(),
        A.VerticalFlip(p=0.7),
        A.Transpose(),
        A.RandomRotate90(),
        A.D4(),
        A.SquareSymmetry(),
        A.Resize(130, 70, interpolation=cv2.INTER_CUBIC),
        A.LongestMaxSize([60, 150]),
        A.SmallestMaxSize(55),
        A.RandomScale(0.5, p=0.8),
        A.RandomCrop(50, 70),
        A.RandomCrop(110, 70, pad_if_needed=True, pad_position="random", fill=RED, fill_mask=7),
        A.CenterCrop(51, 33),
        A.Crop(20, 10, 100, 70),
        A.RandomResizedCrop((60, 70)),
        A.PadIfNeeded(120, 150, position="random", fill=114),
        A.PadIfNeeded(None, None, 50, 50, fill_mask=255),
        A.Affine((0.7, 1.3), (-0.2, 0.2), rotate=(-40, 40), shear=(-15, 15), fill=RED, p=0.9),
        A.Affine((0.5, 2), translate_px=(-20, 20), keep_ratio=True, balanced_scale=True, p=1),
        A.ShiftScaleRotate(0.1, 0.3, p=1),
        A.Rotate(170, fill=90, p=1),
        A.RandomBrightnessContrast(0.4, 0.6, p=0.9),
        A.RandomBrightnessContrast(0.4, 0.6, ensure_safe_range=True, p=1),
        A.ColorJitter(0.4, 0.4, 0.4, 0.3, p=1),
        A.ToGray(),
        A.ToGray(1, p=1),
        A.ChannelShuffle(p=1),
        A.HueSaturationValue(p=1),
        [A.RandomGamma((40, 200)), A.Solarize(), A.Posterize((2, 4)), A.InvertImg(), A.RGBShift()],
        [A.Blur((9, 21)), A.GaussianBlur(0, (3, 6)), A.MedianBlur((9, 21)), A.MotionBlur((9, 21))],
        [A.Sharpen(), A.CLAHE(), A.GaussNoise(), A.NoOp()],
        [A.ToFloat(), A.PadIfNeeded(120, 120, fill=0.5), A.ToTensorV2()],
        [A.Normalize(), A.PadIfNeeded(120, 120)],
        A.Normalize((120, 110, 100), (60, 50, 40), max_pixel_value=1),
        A.OneOf([A.RandomCrop(40, 40, p=0.2), A.Sequential([A.VerticalFlip(), A.InvertImg()], p=0.4)], p=0.8),
        [A.HorizontalFlip(), A.Compose([A.InvertImg(), A.Rotate()], p=0.7)],
    ]
FILTERS = [{"min_visibility": 0.6}, {"min_area": 500}, {"min_width": 15, "min_height": 25}, {"max_accept_ratio": 1.5}]


def named(transforms):
    return "-".join(type(own).__name__ for own in members(transforms) if not isinstance(own, list))[:60]


def labeled(dtype=np.uint8):
    mask = np.zeros((96, 128), np.uint8)
    for number, (left, top, right, bottom) in enumerate(BOXES.astype(int), 1):
        mask[top:bottom, left:right] = number
    image = picture() if dtype == np.uint8 else picture() / np.float32(255)
    keypoints = np.array([[64, 48, 1], [20, 30, 1]], np.float32)
    return {"image": image, "mask": mask, "boxes": BOXES, "labels": np.arange(4), "keypoints": keypoints}


def outputs(transforms, sample, seeds):
    (transform,) = adapted(transforms)
    for seed in seeds:
        with own_random_state():
            seed_globals(seed)
            result = transform.on_sample(dict(sample), np.random.default_rng(seed), STANDARD_SCHEMA)
        yield STANDARD_SCHEMA.validate(result)


def assert_alike(ours, theirs):
    assert ours["image"].dtype == theirs["image"].dtype
    white = 255 if ours["image"].dtype == np.uint8 else max(np.ptp(theirs["image"]), 1)
    assert distance(ours["image"], theirs["image"]) < 3.2 / 255 * white  # a step of one pixel is about 5
    if "boxes" in theirs:
        assert ours["labels"].tolist() == theirs["labels"].tolist()
        assert np.allclose(ours["boxes"], theirs["boxes"], atol=0.01)
        nearby = sliding_window_view(np.pad(theirs["mask"], 1, "edge"), (3, 3))
        assert (nearby == ours["mask"][..., None, None]).any(axis=(2, 3)).mean() > 0.99
        shown = (ours["keypoints"][:, 2] * theirs["keypoints"][:, 2]) > 0
        assert np.allclose(ours["keypoints"][shown], theirs["keypoints"][shown], atol=1.6)


def compare(transforms, sample, seeds=range(8)):
    fused = fuse(transforms)
    assert "unchanged" not in repr(fused)
    before = sample["image"].copy()
    for pair in zip(outputs(fused, sample, seeds), outputs(transforms, sample, seeds), strict=True):
        assert_alike(*pair)
    assert np.array_equal(sample["image"], before)


def test_every_rule_has_a_case_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/augmentation.md").read_text()
    for rules, cases in ((v2_rules, [*V2, *POLICIES, v2.RandomIoUCrop()]), (albumentations_rules, ALBUMENTATIONS)):
        names = {name.partition("(")[0] for name in rules.RULES}
        assert names <= {type(own).__name__ for own in members(cases)}
        assert not [name for name in names if f"`{name}`" not in manual]


@pytest.mark.parametrize("transforms", V2, ids=named)
def test_torchvision(transforms):
    compare(transforms, labeled())


@pytest.mark.parametrize("policy", POLICIES, ids=named)
def test_torchvisions_policies(policy):
    sample, seeds = {"image": picture()}, range(80)
    pairs = zip(outputs(fuse(policy), sample, seeds), outputs(policy, sample, seeds), strict=True)
    distances = [distance(ours["image"], theirs["image"]) for ours, theirs in pairs]
    assert "unchanged" not in repr(fuse(policy))
    assert np.mean(distances) < 1.5
    assert max(distances) < 6  # solarize and equalize magnify a difference of one level


@pytest.mark.parametrize("transforms", ALBUMENTATIONS, ids=named)
def test_albumentations(transforms):
    compare(A.Compose(transforms if isinstance(transforms, list) else [transforms]), labeled())


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_box_filters_of_a_compose(filters):
    steps = [A.RandomCrop(80, 100), A.Rotate(20), A.RandomScale(0.3)]
    compose = A.Compose(steps, A.BboxParams("coco", label_fields=["classes"], **filters))
    compare(compose, labeled(), range(20))
    counts = ([len(own["boxes"]) for own in outputs(fuse(them), labeled(), range(20))] for them in (compose, steps))
    assert np.less(*map(sum, counts))


@pytest.mark.parametrize(
    "transforms",
    [
        [
            v2.RandomResizedCrop(64),
            v2.RandomPhotometricDistort(),
            v2.RandomEqualize(),
            v2.Pad(4, 0.5),
            FLOAT,
            NORMALIZE,
        ],
        [v2.ToDtype(torch.uint8, scale=True), v2.RandomSolarize(130)],
        [A.Rotate(), A.ColorJitter(), A.RandomBrightnessContrast(), A.RandomGamma(), A.Normalize(max_pixel_value=1)],
    ],
    ids=named,
)
def test_float_images(transforms):
    compare(transforms, labeled(np.float32))


@pytest.mark.parametrize(
    "transforms",
    [
        [
            v2.RandomRotation(30),
            v2.RandomPhotometricDistort(),
            v2.RandomEqualize(),
            v2.RandomErasing(),
            v2.Grayscale(3),
        ],
        [A.Rotate(), A.ColorJitter(), A.RandomGamma(), A.Blur(), A.Normalize(0.5, 0.2)],
    ],
    ids=named,
)
def test_gray_images(transforms):
    compare(transforms, {"image": picture(channels=1)})


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomAdjustSharpness(2),
        v2.GaussianBlur((3, 9)),
        v2.RandomCrop(50, 9),
        v2.CenterCrop(33),
        A.Sharpen(),
        A.D4(),
    ],
    ids=named,
)
def test_what_does_not_resample_agrees_on_noise(transform):
    compare(transform, {"image": np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)})


def test_many_bands():
    transforms = [v2.RandomCrop(80), v2.RandomChannelPermutation(), v2.RandomRotation(20, fill=50), v2.RandomInvert()]
    compare(
        [*transforms, v2.GaussianBlur(3), FLOAT, v2.Normalize([0.5] * 6, [0.3] * 6)], {"image": picture(channels=6)}
    )


@pytest.mark.parametrize("channels", [5, 13])
def test_any_number_of_bands_can_be_turned_and_resized_bicubically(channels):
    compare(v2.Resize(120, v2.InterpolationMode.BICUBIC), {"image": (image := picture(channels=channels))})
    (turned,) = outputs(fuse(A.Transpose(p=1)), {"image": image}, [0])
    assert np.array_equal(turned["image"], image.swapaxes(0, 1))


@pytest.mark.parametrize("transform", [v2.RandomChannelPermutation(), v2.Grayscale(3), v2.RandomInvert()], ids=named)
def test_values_that_a_function_has_normalized_are_not_cut_off(transform):
    compare(transform, {"image": picture() / np.float32(64) - 2})


@pytest.mark.parametrize(
    ("transform", "image", "message"),
    [
        (v2.Pad(3, RED), picture(channels=1), "each of 1 channels"),
        (A.PadIfNeeded(140, 140, fill=RED), picture(channels=5), "each of 5 channels"),
        (v2.RandomSolarize(130, 1), picture() / np.float32(255), "from 0 to 1"),
    ],
    ids=["gray", "bands", "float"],
)
def test_an_argument_for_8_bit_rgb_is_refused_on_other_images(transform, image, message):
    with pytest.raises(DataError, match=message):
        list(outputs(fuse(transform), {"image": image}, [0]))


@pytest.mark.parametrize("size", [(96, 16), (12, 128)], ids=str)
def test_shrinking_one_side_neither_aliases_it_nor_blurs_the_other(size):
    noise = {"image": np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)}
    (ours,) = outputs(fuse(v2.Resize(size)), noise, [0])
    assert distance(ours["image"], cv2.resize(noise["image"], size[::-1], interpolation=cv2.INTER_AREA)) < 1


def test_iou_crop_draws_as_torchvision_does_and_moves_as_it_would():
    crop, sample, seeds = v2.RandomIoUCrop(trials=8), labeled(), range(400)
    ours, theirs = list(outputs(fuse(crop), sample, seeds)), list(outputs(crop, sample, seeds))
    features = [
        np.array([[*np.divide(own["mask"].shape, (96, 128)), *np.isin(range(4), own["labels"])] for own in found])
        for found in (ours, theirs)
    ]
    assert np.allclose(*(own.mean(axis=0) for own in features), atol=0.08)
    assert np.allclose(*(np.quantile(own[:, :2], [0.1, 0.3, 0.5], axis=0) for own in features), atol=0.08)
    assert np.mean(features[0][:, 0] == 1) == pytest.approx(np.mean(features[1][:, 0] == 1), abs=0.09)
    for own in ours[:40]:
        height, width = own["mask"].shape
        left, top = cv2.minMaxLoc(cv2.matchTemplate(sample["image"], own["image"], cv2.TM_SQDIFF))[2]
        centers = (BOXES[:, :2] + BOXES[:, 2:]) / 2 - (left, top)
        inside = ((centers > 0) & (centers < (width, height))).all(axis=1)
        window = v2.Lambda(lambda it, at=(top, left, height, width): v2.functional.crop(it, *at), tv_tensors.TVTensor)
        assert_alike(own, *outputs(window, {**sample, "boxes": BOXES[inside], "labels": inside.nonzero()[0]}, [0]))


def test_detail_that_a_list_throws_away_stays_lost():
    noise = {"image": np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)}
    transforms = [v2.Resize(12), v2.Resize(96)]
    (ours,), (theirs,) = (outputs(own, noise, [0]) for own in (fuse(transforms), transforms))
    assert distance(ours["image"], theirs["image"]) < 5 < distance(ours["image"], noise["image"]) / 10
