"""The operations against torchvision's, and the arguments of `Augment` that are made of them."""

import argparse
import collections

import cv2
import numpy as np
import pytest
import torch
import yaml
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_data_kit import Augment, DataError, DetectionDataModule, ImageDataModule, toy
from lightning_data_kit.cli import config
from lightning_data_kit.vision.transforms.algebra import operations
from lightning_data_kit.vision.transforms.algebra.colors import Colors
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.resizing import Resize
from tests.vision.pictures import distance, picture

SIZE = 96, 128
OPERATIONS = {
    "brightness": (lambda d: operations.multiply_add(d, 1.4), lambda x: F.adjust_brightness(x, 1.4)),
    "contrast": (lambda d: operations.contrast(d, 1.7), lambda x: F.adjust_contrast(x, 1.7)),
    "saturation": (lambda d: operations.saturation(d, 1.8), lambda x: F.adjust_saturation(x, 1.8)),
    "hue": (lambda d: operations.hue(d, -0.3), lambda x: F.adjust_hue(x, -0.3)),
    "posterize": (lambda d: operations.posterize(d, 3), lambda x: F.posterize(x, 3)),
    "solarize": (lambda d: operations.solarize(d, 0.7), lambda x: F.solarize(x, 0.7 if x.max() <= 1 else 178.5)),
    "autocontrast": (operations.autocontrast, F.autocontrast),
    "equalize": (operations.equalize, F.equalize),
    "blur": (lambda d: operations.blur(d, 1.5, (5, 7)), lambda x: F.gaussian_blur(x, [5, 7], [1.5])),
    "sharpness": (lambda d: operations.sharpness(d, 1.9), lambda x: F.adjust_sharpness(x, 1.9)),
}


def batches(augment, samples, **arguments):
    arguments = {"val": None, "num_workers": 0, "batch_size": 64, **arguments}
    return ImageDataModule(samples, train_transforms=augment, **arguments).batch_at(0, 0)


def generators(count):
    return map(np.random.default_rng, range(count))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("white", [255, 1])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_torchvisions(name, white, channels):
    image = picture(channels=channels) // 2 + np.random.default_rng(0).integers(30, 80, (*SIZE, channels), np.uint8)
    image = image if white == 255 else image / np.float32(255)
    ours, theirs = OPERATIONS[name]
    before, draft = image.copy(), Draft({"image": image}, SIZE)
    ours(draft)
    expected = theirs(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()
    assert draft.pixels().dtype == image.dtype
    assert distance(draft.pixels(), expected) < 1.2 * white / 255
    assert np.array_equal(image, before)


def test_matrices_join_unless_one_cuts_off_and_curves_always_do():
    colors, image = Colors(np.dtype(np.uint8), 3), picture()
    for factor in (0.5, 0.9, 4, 0.5):
        colors.add_matrix(np.eye(3, 4) * factor)
    for curve in (np.invert, lambda values: values // 3, lambda values: values + 7):
        colors.add_curve(curve)
    assert [own.kind for own in colors.passes] == ["matrix", "matrix", "table"]
    assert distance(colors(image), (255 - np.minimum(image * 1.8, 255) / 2) // 3 + 7) < 0.6


@pytest.mark.parametrize("size", [(300, 400), (40, 500)])
@pytest.mark.parametrize("mode", ["letterbox", "stretch", "cover", "crop", "shortest_side"])
def test_imagenet_draws_the_windows_of_random_resized_crop(size, mode):
    augment, theirs = Augment.imagenet(hflip=0), v2.RandomResizedCrop(64)
    corners = np.array([[0, 64], [0, 64], [1, 1]])
    matrices = [augment.draws.draw(size, (64, 64), rng, Resize(mode, True)).matrix for rng in generators(600)]
    ours = np.array([(np.linalg.inv(matrix) @ corners)[:2].T.ravel() for matrix in matrices])
    ours[:, 2:] -= ours[:, :2]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        draws = [theirs.make_params([torch.empty(1, *size)]) for _ in range(600)]
    expected = np.array([[own[name] for name in ("left", "top", "width", "height")] for own in draws])
    quantiles = [np.quantile(own, [0.1, 0.5, 0.9], axis=0) for own in (ours, expected)]
    assert np.abs(quantiles[0] - quantiles[1]).max() < 0.06 * max(size)


@pytest.mark.parametrize("mode", ["letterbox", "stretch", "cover", "crop", "shortest_side"])
def test_a_crop_with_an_aspect_fills_the_output_with_its_window(mode):
    image = picture((200, 300))
    batch = batches(Augment.imagenet(hflip=0), [{"image": image}] * 8, image_size=48, resize=mode)
    assert batch.pixel_mask.all()
    for index, own in enumerate(batch.images):
        corners = np.linalg.inv(batch.matrix(index)) @ [[0, own.shape[2]], [0, own.shape[1]], [1, 1]]
        (left, right), (top, bottom) = corners[:2].round().astype(int)
        expected = cv2.resize(image[top:bottom, left:right], own.shape[:0:-1], interpolation=cv2.INTER_AREA)
        assert distance(own.permute(1, 2, 0) * 255, expected) < 1


@pytest.mark.parametrize(
    "augment",
    [Augment(shear=25), Augment(rotate90=1, hflip=0.5), Augment.imagenet(crop=(0.7, 1), rotate90=1, shear=10)],
    ids=repr,
)
def test_targets_follow_the_paint(augment):
    image, mask = np.full((*SIZE, 3), 40, np.uint8), np.zeros(SIZE, np.uint8)
    image[35:55, 45:80], mask[35:55, 45:80] = 255, 1
    sample = {"image": image, "mask": mask, "boxes": np.array([[45, 35, 80, 55]])}
    batch = batches(augment, [sample] * 16, image_size=112)
    assert len({tuple(box.flatten().tolist()) for box in batch.targets["boxes"]}) > 3
    for own, mask, (box,), real in zip(
        *map(list, (batch.images, *map(batch.targets.get, ("mask", "boxes")), batch.pixel_mask)), strict=True
    ):
        paint = own[0] > 0.58
        assert ((mask == 1) != paint).sum() < 0.05 * paint.sum()
        assert (real != (own[0] > 0.08)).float().mean() < 0.02
        points = paint.nonzero().flip(1)
        assert torch.allclose(box, torch.cat([points.amin(0), points.amax(0) + 1]).float(), atol=1.6)


def test_a_quarter_turn_is_fitted_whole_and_loses_no_pixel():
    image = picture()
    batch, seen = batches(Augment(rotate90=1), [{"image": image}] * 32, image_size=128), set()
    for own, real in zip(batch.images, batch.pixel_mask, strict=True):
        shown = (own[:, real].T * 255).round().numpy()
        (count,) = (k for k in range(4) if np.array_equal(shown, np.rot90(image, k).reshape(-1, 3)))
        seen.add(count)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Augment(trivial_augment=True), v2.TrivialAugmentWide()), (Augment(rand_augment=(1, 20)), v2.RandAugment(1, 20))],
    ids=["trivial", "rand"],
)
def test_a_policy_changes_images_as_much_as_torchvisions(ours, theirs):
    image = picture((48, 48))
    tensor = torch.from_numpy(image).permute(2, 0, 1)
    found = [distance(ours.apply(image, rng), image) for rng in generators(700)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = [distance(theirs(tensor), tensor) for _ in range(700)]
    for level in (2, 10, 25, 45, 65):
        assert np.mean(np.less(found, level)) == pytest.approx(np.mean(np.less(expected, level)), abs=0.08)


def test_chances_are_kept_and_no_new_argument_moves_another_draw():
    plain = {"hflip": 0.5, "scale": 0.2, "brightness": 0.3}
    more, counts = Augment(**plain, grayscale=0.2, blur=0.5, erase=0.7), collections.Counter()
    for seed in range(500):
        first, second, third = (np.random.default_rng(seed) for _ in range(3))
        before, after = Augment(**plain).draws.draw(SIZE, SIZE, first), more.draws.draw(SIZE, SIZE, second)
        assert np.allclose(before.matrix, after.matrix)
        assert (before.values["brightness"], first.random()) == (after.values["brightness"], second.random())
        alone = Augment(erase=0.7).draws.draw(SIZE, SIZE, third).retouching
        _, sigma, erased = after.retouching or (0, 0, None)
        assert erased == (alone and alone.erased)
        counts.update(gray=after.values["saturation"] == 0, blur=sigma > 0, erase=erased is not None)
    assert counts == pytest.approx({"gray": 100, "blur": 250, "erase": 350}, abs=35)


def test_grayscale_blur_and_erasing():
    image, rng = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8), np.random.default_rng(0)
    assert (
        distance(Augment(grayscale=1).apply(image, rng), np.dstack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)] * 3)) < 0.5
    )
    assert np.array_equal(Augment(blur=1, blur_sigma=(2, 2)).apply(image, rng), cv2.GaussianBlur(image, (0, 0), 2))
    erased = Augment(erase=1).apply({"image": image, "mask": np.ones(SIZE, np.uint8)}, rng)
    changed = (erased["image"] != image).any(axis=2)
    assert 0.02 <= changed.mean() <= 0.33
    assert np.abs(erased["image"][changed] - 127.5).max() < 5
    assert (erased["mask"] == 1).all()


@pytest.mark.parametrize("mosaic", [0, 1])
def test_padding_stays_black_and_every_image_is_retouched(mosaic):
    samples = [{"image": picture((40, 128)), "boxes": np.array([[5, 5, 30, 30]])}] * 24
    settings = {"mosaic": mosaic, "scale": (0.6, 0.6)}
    plain, retouched = (batches(Augment(**settings, blur=blur, erase=blur), samples, image_size=64) for blur in (0, 1))
    assert not retouched.images[plain.images == 0].any()
    assert (retouched.images != plain.images).flatten(1).any(dim=1).float().mean() > 0.9


def test_a_policy_takes_its_statistics_from_the_image_and_not_from_the_padding():
    image, augment = picture((32, 64)) // 3 + 100, Augment(rand_augment=(1, 0))
    bare, padded = (batches(augment, [{"image": image}] * 64, image_size=size).images for size in ((32, 64), 64))
    assert bare.amax() == 1  # some were stretched
    assert distance(padded[:, :, 16:48], bare) < 0.001


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_deep_images_get_what_8_bit_ones_get(channels):
    policy = {"rand_augment": (2, 5)} if channels <= 3 else {}
    augment, image = Augment.imagenet(shear=5, rotate90=1, blur=0.5, erase=0.5, **policy), picture(channels=channels)
    shallow = batches(augment, [{"image": image}] * 32, image_size=48, channels="all")
    deep = [{"image": image.astype(np.uint16) * 16}] * 32
    found = batches(augment, deep, image_size=48, channels="all", value_range=(0, 4080))
    assert distance(found.images, shallow.images) < 0.005


@pytest.mark.parametrize("arguments", [{"grayscale": 0.01}, {"trivial_augment": True}, {"rand_augment": True}])
def test_color_operations_refuse_bands_at_the_first_sample(arguments):
    with pytest.raises(DataError, match="for RGB"):
        Augment(**arguments).apply(picture(channels=4), np.random.default_rng(0))


def test_a_policy_refuses_normalized_values():
    with pytest.raises(DataError, match="from 0 to 1"):
        Augment(rand_augment=(9, 9)).apply(picture() / np.float32(60) - 2, np.random.default_rng(0))


@pytest.mark.parametrize(
    "arguments",
    [
        {"aspect": (0.5, 2)},
        {"aspect": 1.3, "crop": (0.5, 1)},
        {"shear": 90},
        {"rotate90": 2},
        {"blur_sigma": 1},
        {"rand_augment": 2},
        {"rand_augment": (2, 31)},
        {"trivial_augment": 0.5},
        {"rand_augment": True, "trivial_augment": True},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(DataError, match=next(iter(arguments))):
        Augment(**arguments)


@pytest.mark.parametrize("arguments", [{"shear": 5}, {"rotate90": 1}, {"erase": 1}, {"blur": 1}, {"grayscale": 0.5}])
def test_evaluation_refuses_a_random_argument(arguments):
    with pytest.raises(DataError, match="never augmented"):
        list(ImageDataModule([{"image": picture()}] * 9, eval_transforms=Augment(**arguments)).loader("val"))


@pytest.mark.filterwarnings("ignore:mix_until")
@pytest.mark.parametrize("recipe", ["imagenet", "yolo", "cityscapes"])
def test_a_recipe_comes_from_yaml_and_from_saved_arguments(tmp_path, recipe):
    transform = {"class_path": f"lightning_data_kit.Augment.{recipe}", "init_args": {"erase": 0.5}}
    data = {"annotations": str(toy.shapes(tmp_path, 8, 48)), "image_size": 32, "num_workers": 0}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": {**data, "train_transforms": transform}}))
    loaded = config.datamodule(argparse.Namespace(configs=[tmp_path / "run.yaml"], config=[], data=None, flags=[]))
    own = DetectionDataModule(**data, train_transforms=getattr(Augment, recipe)(erase=0.5))
    torch.save(dict(own.hparams), tmp_path / "saved.pt")
    saved = DetectionDataModule(**torch.load(tmp_path / "saved.pt", weights_only=True))
    for other in (loaded, saved):
        assert torch.equal(other.batch_at(0, 0).images, own.batch_at(0, 0).images)
