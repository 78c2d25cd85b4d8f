"""A field of one's own goes wherever the image goes, and a batch takes any numbers of boxes."""

import albumentations as A
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, DetectionDataModule, ImageDataModule, ShardDataModule, write_shards
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.fields.boxes import clip_boxes, hulls
from lightning_data_kit.vision.fields.keypoints import move_points
from lightning_data_kit.vision.shard_source import ShardSource

CENTERS = np.array([[20, 20], [70, 22], [44, 44]], np.float32)
DIAMOND = np.array([[-8, 0], [0, -8], [8, 0], [0, 8]], np.float32)
MAGENTA = 255, 0, 255


class Outlines(Field):
    """Four corners for each object."""

    per_object = True

    def warp(self, value, warp):
        return move_points(value, warp.matrix)

    def bounds(self, value, canvas):
        return clip_boxes(hulls(value + 0.5), canvas)

    def draw(self, value, overlay):
        for corners in value * overlay.zoom:
            PIL.ImageDraw.Draw(overlay.picture).polygon(corners.ravel().tolist(), MAGENTA)


class Stacked(ImageDataModule):
    def __init__(self, data, **kwargs):
        super().__init__(data, fields={"outlines": Outlines()}, **kwargs)


class Listed(DetectionDataModule):
    def __init__(self, data, **kwargs):
        super().__init__(data, fields={"outlines": Outlines()}, **kwargs)

    def read(self, data):
        return data


def sample(count):
    """Return so many diamonds, each as bright as its label says."""
    picture, outlines = PIL.Image.new("RGB", (96, 64)), CENTERS[:count, None] + DIAMOND
    for label, corners in enumerate(outlines):
        PIL.ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), (80 + 80 * label,) * 3)
    objects = {"boxes": hulls(outlines + 0.5), "labels": list(range(count)), "weight": np.arange(count) + 0.5}
    points = np.concatenate([CENTERS[:count, None], np.ones((count, 1, 1))], axis=2)
    return {"image": np.array(picture), **objects, "outlines": outlines, "keypoints": points}


SAMPLES = [sample(count) for count in (3, 0, 1, 2)]


def make(kind, samples=SAMPLES, **arguments):
    return kind(samples, **{"val": samples, "batch_size": 4, "shuffle": False, "num_workers": 0} | arguments)


def objects_of(batch):
    if isinstance(batch.targets, list):
        return batch.targets
    return [
        {name: own[index][kept] for name, own in batch.targets.items()} for index, kept in enumerate(batch.object_mask)
    ]


MOVES = {
    "letterbox": {"image_size": 128},
    "max_side": {"max_side": 72, "train_transforms": lambda sample: sample},
    "Augment": {"train_transforms": Augment(hflip=0.5, rotate=40, scale=(1, 1.6)), "image_size": 96},
    "mosaic": {"train_transforms": Augment(mosaic=1, vflip=0.5), "image_size": 96},
    "albumentations": {
        "train_transforms": [A.Crop(0, 0, 58, 64), A.Affine(rotate=(20, 30), p=1), A.HorizontalFlip(p=1)]
    },
    "v2": {"train_transforms": [v2.CenterCrop((64, 24)), v2.SanitizeBoundingBoxes(), v2.RandomVerticalFlip(1)]},
    "batch": {"batch_transforms": [v2.RandomHorizontalFlip(1), v2.Pad(9, fill=7), v2.RandomRotation((20, 30))]},
    "batch crop": {"batch_transforms": v2.Compose([v2.CenterCrop((64, 24)), v2.SanitizeBoundingBoxes()])},
}


@pytest.mark.parametrize("kind", [Stacked, Listed])
@pytest.mark.parametrize("move", MOVES)
def test_a_new_field_stays_on_its_pixels_and_in_step_with_its_box(kind, move):
    batch, seen = make(kind, **MOVES[move]).batch_at(0, 0), 0
    for image, target in zip(batch.images, objects_of(batch), strict=True):
        assert torch.equal(target["weight"], target["labels"].double() + 0.5)
        rows = zip(
            target["outlines"].mean(dim=1), target["keypoints"][:, 0], target["boxes"], target["labels"], strict=True
        )
        for center, point, box, label in rows:
            assert torch.dist(center, point[:2]) < 0.01
            if point[2]:
                seen += 1
                assert (box[:2] <= center + 0.5).all() and (center + 0.5 <= box[2:]).all()
                assert abs(image[0, round(center[1].item()), round(center[0].item())] * 255 - 80 - 80 * label) < 3
    assert seen
    if move in ("v2", "batch crop"):
        assert [target["labels"].tolist() for target in objects_of(batch)] == [[2], [], [], []]


def test_mixup_keeps_the_new_field_of_both():
    batch = make(Stacked, [sample(2)] * 4, train_transforms=Augment(mixup=1), image_size=(64, 96)).batch_at(0, 0)
    assert np.array_equal(batch.targets["outlines"][0].mean(dim=1), CENTERS[[0, 1, 0, 1]])


def test_a_rotated_box_shrinks_to_the_outline():
    batch = make(Listed, train_transforms=Augment(rotate=(45, 45), scale=(0.5, 0.5))).batch_at(0, 0)
    boxes = batch.targets[0]["boxes"]
    assert np.allclose(boxes[:, 2:] - boxes[:, :2], 8 / 2**0.5, atol=0.01)


@pytest.mark.parametrize("kind", [Stacked, Listed])
@pytest.mark.parametrize("transforms", [None, A.HorizontalFlip(p=1), v2.Resize((96, 96)), lambda sample: sample])
def test_a_new_field_is_mapped_back(kind, transforms):
    batch = next(iter(make(kind, image_size=160, eval_transforms=transforms).val_dataloader()))
    for original, given in zip(batch.to_original(objects_of(batch)), SAMPLES, strict=True):
        for name in ("boxes", "outlines"):
            assert np.allclose(original[name], given[name], atol=0.3)


@pytest.mark.parametrize("kind", [Stacked, Listed])
def test_a_new_field_is_drawn(kind):
    drawn = (np.array(make(kind).preview().convert("RGB")) == MAGENTA).all(axis=2).sum()
    assert drawn == pytest.approx(6 * 128 * (256 / 96) ** 2, rel=0.15)


def test_a_new_field_belongs_to_its_datamodule_and_needs_a_row_for_each_box():
    with pytest.raises(DataError, match="3 boxes but 2 outlines"):
        make(Stacked, [sample(3) | {"outlines": sample(2)["outlines"]}]).batch_at(0, 0)
    plain = make(ImageDataModule, image_size=128).batch_at(0, 0)
    assert np.array_equal(plain.targets["outlines"][0], SAMPLES[0]["outlines"])


@pytest.mark.parametrize("counts", [(2, 2), (2, 1), (0, 2), (0, 0), (1,)])
def test_the_form_of_a_batch_does_not_depend_on_the_counts(counts):
    samples = [sample(count) | {"size": np.array([64, 96]), "tags": np.array(["a"] * count, str)} for count in counts]
    batch, shape = make(Stacked, samples).batch_at(0, 0), (len(counts), max(counts))
    targets, padding = batch.targets, ~batch.object_mask
    assert list(targets) == list(samples[0])[1:]
    assert batch.object_mask.sum(dim=1).tolist() == list(counts)
    assert (targets["boxes"].shape, targets["keypoints"].shape) == ((*shape, 4), (*shape, 1, 3))
    assert (targets["labels"].shape, targets["labels"].dtype) == (shape, torch.int64)
    assert (targets["labels"][padding] == -1).all() and not targets["boxes"][padding].any()
    assert targets["size"].tolist() == [[64, 96]] * len(counts)
    assert targets["tags"] == [["a"] * count + [""] * (max(counts) - count) for count in counts]


def test_an_image_without_objects_need_not_say_so():
    empty = {"image": SAMPLES[0]["image"]}
    samples = [empty, sample(2), empty | {"boxes": [], "labels": [], "keypoints": []}]
    batch = make(Stacked, samples, train_transforms=Augment(hflip=1), image_size=64).batch_at(0, 0)
    assert batch.targets["labels"].tolist() == [[-1, -1], [0, 1], [-1, -1]]
    assert batch.targets["keypoints"].shape == (3, 2, 1, 3)


def test_a_new_field_may_be_an_empty_list():
    empty = {"image": SAMPLES[0]["image"], "boxes": [], "labels": [], "outlines": [], "keypoints": [], "weight": []}
    batch = make(Stacked, [empty, sample(2)], image_size=64).batch_at(0, 0)
    assert (batch.targets["outlines"].shape, batch.targets["outlines"].dtype) == ((2, 2, 4, 2), torch.float32)


@pytest.mark.parametrize("counts", [(2, 2), (0, 2, 1)])
def test_lists_with_a_row_for_each_box_are_indexed_by_image_first(counts):
    samples = [
        sample(count)
        | {"tags": [f"{image}{row}" for row in range(count)], "track": [10 * image + row for row in range(count)]}
        for image, count in enumerate(counts)
    ]
    targets = make(Stacked, samples).batch_at(0, 0).targets
    assert targets["tags"] == [own["tags"] + [""] * (2 - len(own["tags"])) for own in samples]
    assert targets["track"].tolist() == [own["track"] + [0] * (2 - len(own["track"])) for own in samples]
    assert targets["track"].dtype == torch.int64


class Radii(Field):
    per_object = True

    def warp(self, value, warp):
        return value * warp.matrix[0, 0]

    def draw(self, value, overlay):
        pass


@pytest.mark.parametrize(
    ("moves", "recolors"), [(A.HorizontalFlip(p=1), A.ToGray(p=1)), (v2.RandomHorizontalFlip(1), v2.RandomInvert(1))]
)
def test_libraries_do_not_take_other_numbers_for_points(moves, recolors):
    def radii(transform):
        own = {name: sample(2)[name] for name in ("image", "boxes")} | {"radii": [8, 9]}
        data = make(ImageDataModule, [own], fields={"radii": Radii()}, train_transforms=transform)
        return data.batch_at(0, 0).targets["radii"].tolist()

    assert radii(recolors) == [[8, 9]]
    with pytest.raises(DataError, match=r"Radii has values of shape \[2\].*to_primitive"):
        radii(moves)


def test_to_original_says_which_form_it_takes():
    batch = make(Stacked).batch_at(0, 0)
    for predictions in (batch.targets, batch.targets["boxes"]):
        with pytest.raises(DataError, match="a dict for each"):
            batch.to_original(predictions)


def test_values_of_the_whole_image_are_never_padded():
    samples = [{"image": SAMPLES[0]["image"], "keypoints": np.ones((count, 2))} for count in (2, 3)]
    with pytest.raises(DataError, match="'keypoints' cannot be stacked"):
        make(ImageDataModule, samples).batch_at(0, 0)


class BoxesInJson(ShardSource):
    def fields(self, index, extra=None):
        objects = super().fields(index, extra)["json"]
        return {
            "boxes": np.array(objects["boxes"], np.float32).reshape(-1, 4),
            "labels": np.array(objects["labels"], int),
        }


class BoxShards(ShardDataModule):
    def read(self, data):
        return BoxesInJson(self.open_shards(data, "json"))


def test_shards_give_differing_numbers_of_boxes(tmp_path):
    members = [
        {"png": own["image"], "json": {"boxes": own["boxes"].tolist(), "labels": own["labels"]}} for own in SAMPLES
    ]
    write_shards(members, tmp_path, shuffle=False)
    batch = BoxShards(tmp_path, val=None, batch_size=4, image_size=(128, 192), num_workers=0).batch_at(0, 0)
    for target, index in zip(objects_of(batch), batch.ids, strict=True):
        given = SAMPLES[index]
        assert np.array_equal(target["boxes"], given["boxes"] * 2) and target["labels"].tolist() == given["labels"]
    assert sorted(batch.object_mask.sum(dim=1).tolist()) == [0, 1, 2, 3]


def test_the_guarantees_hold():
    def unbatch(batch):
        return list(zip(batch.images, objects_of(batch), strict=True))

    samples = [own | {"image": own["image"] + number} for number, own in enumerate(SAMPLES * 4)]
    arguments = {"image_size": 64, "train_transforms": Augment(hflip=0.5, mosaic=0.5)}
    check_datamodule(lambda **kwargs: Stacked(samples, **arguments, **kwargs), unbatch=unbatch, world_sizes=())


@pytest.mark.parametrize("argument", ["train_transforms", "batch_transforms"])
def test_v2_moves_a_mask_of_several_channels(argument):
    mask = np.random.default_rng(0).integers(0, 2, (64, 96, 2), np.uint8)
    transforms = {argument: v2.Compose([v2.RandomHorizontalFlip(1), v2.Pad(2)])}
    batch = make(ImageDataModule, [{"image": SAMPLES[0]["image"], "mask": mask}], **transforms).batch_at(0, 0)
    assert np.array_equal(
        batch.targets["mask"][0], np.pad(mask[:, ::-1], [(2, 2), (2, 2), (0, 0)], constant_values=255)
    )
