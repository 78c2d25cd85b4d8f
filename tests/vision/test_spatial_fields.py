"""Every spatial field moves with its image, or is refused by name."""

import collections
import re

import albumentations as A
import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit import (
    Augment,
    DataError,
    DatasetDataModule,
    DetectionDataModule,
    ImageDataModule,
    SegmentationDataModule,
    ShardDataModule,
    StreamDataModule,
    write_shards,
)

SIZE = 32, 48
IMAGE, OTHER = np.random.default_rng(0).integers(0, 256, (2, *SIZE, 3), np.uint8)
DEPTH = np.random.default_rng(1).random(SIZE, np.float32)
MASKS = (OTHER.transpose(2, 0, 1) > 128).astype(np.uint8)
BOXES = {"boxes": np.array([[2, 4, 10, 12], [30, 4, 40, 20], [4, 20, 12, 30]], np.float32), "labels": [0, 1, 2]}

SPATIAL = {
    "masks": {"masks": MASKS},
    "masks[0]": {"masks": list(MASKS)},
    "depth": {"depth": DEPTH[:9, :9]},
    "z": {"z": DEPTH.tolist()},
    "half": {"half": torch.from_numpy(DEPTH[None, ::2, ::2].copy())},
    "after": {"after": OTHER},
    "reference": {"reference": PIL.Image.fromarray(OTHER[:20, :21])},
    "objects.bbox": {"objects": {"bbox": [[2.0, 4, 8, 8]], "category": [1]}},
    "annotation.object[0].bndbox.xmin": {"annotation": {"object": [{"bndbox": {"xmin": "2"}}]}},
    "faceLandmarks2d": {"faceLandmarks2d": np.ones(10)},
    "gt_boxes_xyxy": {"gt_boxes_xyxy": torch.ones(4)},
    "landmarks": {"landmarks": {"nose": (1, 2)}},
    "joints[0]": {"joints": [{"x": 1, "y": 2}]},
    "pose.points": {"pose": {"points": np.full((5, 2), 3.0)}},
}
NOT_SPATIAL = {
    "label": 3,
    "caption": "a cat",
    "embedding": DEPTH[:12, :16],
    "hidden": torch.ones(1, 77, 64),
    "attention_mask": torch.ones(9, 77),
    "camera": np.array([[50.0, 0, 24], [0, 50, 16], [0, 0, 1]]),
    "meta": {"num_boxes": 2, "box_scores": [0.5, 0.5], "coords": [51.5, 0.1], "size": [32, 48], "mask_path": "a.png"},
}
FLIPS = {
    "Augment": Augment(hflip=0.01),
    "albumentations": A.HorizontalFlip(p=0.01),
    "v2": v2.RandomHorizontalFlip(0.01),
}
COLORS = {
    "Augment": Augment(brightness=0.5),
    "albumentations": A.Compose([A.OneOf([A.InvertImg(p=1)], p=1), A.CoarseDropout()]),
    "v2": [v2.RandomApply([v2.ColorJitter(0.5)]), v2.RandomErasing()],
}


class Boxes(DetectionDataModule):
    def read(self, data):
        return data


class Masks(SegmentationDataModule):
    def read(self, data):
        return data


def first(kind, sample, transforms=None, split="train", **arguments):
    """Return the first batch of an image DataModule, or the first sample of any other."""
    if kind in (DatasetDataModule, StreamDataModule) and "batch_transforms" not in arguments:
        arguments["collate_fn"] = lambda samples: samples[0]
    arguments |= {"classes": list("abc")} if kind is Boxes else {"num_classes": 2} if kind is Masks else {}
    data = (lambda: [sample] * 2) if kind is StreamDataModule else [sample] * 2
    arguments |= {"train_transforms": transforms, "val": None} if split == "train" else {"eval_transforms": transforms}
    if split == "val":
        arguments["val"] = [sample] * 2
    return next(iter(kind(data, num_workers=0, **arguments).loader(split)))


def refused(name):
    return pytest.raises(DataError, match=f"without its .*'{re.escape(name)}'")


@pytest.mark.parametrize("library", FLIPS)
@pytest.mark.parametrize("kind", [ImageDataModule, DatasetDataModule])
def test_a_field_that_would_stay_behind_is_refused_whatever_the_draw(kind, library):
    for name, fields in SPATIAL.items():
        if library != "albumentations" or "masks" not in fields:
            with refused(name):
                first(kind, {"image": IMAGE, **fields}, FLIPS[library])


@pytest.mark.parametrize("library", FLIPS)
def test_so_it_is_in_every_datamodule_and_in_evaluation(library):
    sample = {"image": IMAGE, "depth": DEPTH}
    for kind, more in ((Boxes, BOXES), (Masks, {"mask": MASKS[0]}), (StreamDataModule, {})):
        with refused("depth"):
            first(kind, sample | more, FLIPS[library])
    with refused("depth"):
        first(Boxes, sample | BOXES, Augment(hflip=1) if library == "Augment" else FLIPS[library], "val")


@pytest.mark.parametrize("flip", [*FLIPS.values(), v1.RandomHorizontalFlip()], ids=[*FLIPS, "v1"])
def test_so_it_is_in_a_tuple(flip):
    picture, row = PIL.Image.fromarray(IMAGE), collections.namedtuple("Row", "image label depth")
    for name, sample in {
        "sample[1]": (picture, BOXES["boxes"], [0, 1, 2]),
        "sample[2]": (picture, MASKS[0], DEPTH),
        "sample[1][0].bbox": (picture, [{"bbox": [2, 4, 8, 8], "category_id": 1}]),
        "sample[1].depth": [picture, {"depth": DEPTH}],
        "depth": row(picture, 1, DEPTH),
    }.items():
        with refused(name):
            first(DatasetDataModule, sample, flip)


@pytest.mark.parametrize(
    "arguments",
    [
        {"image_size": 64},
        {"max_side": 24},
        {"max_side": 24, "transforms": lambda sample: sample},
        {"image_size": 64, "transforms": Augment(brightness=0.1)},
        {"image_size": SIZE, "transforms": Augment(mosaic=0.01)},
        {"image_size": SIZE, "transforms": Augment(mixup=1)},
    ],
)
def test_so_it_is_by_the_letterbox_and_by_mixing(arguments):
    with refused("masks"):
        first(Boxes, {"image": IMAGE, "masks": MASKS, **BOXES}, **arguments)


def test_so_are_further_members_of_shards(tmp_path):
    png = cv2.imencode(".png", OTHER)[1].tobytes()
    members = {"jpg": cv2.imencode(".jpg", IMAGE)[1].tobytes(), "right.png": png, "json": {"bbox": [1, 2, 3, 4]}}
    write_shards([{**members, "cls": 1}] * 2, tmp_path)

    def batch(key):
        return ShardDataModule(tmp_path, extra_keys=key, image_size=16, val=None, num_workers=0).batch_at(0, 0)

    for key, name in (("right.png", "right.png"), ("json", "json.bbox")):
        with refused(name):
            batch(key)
    assert batch("cls").targets["cls"].tolist() == [1, 1]


@pytest.mark.parametrize("library", FLIPS)
def test_other_fields_and_color_transforms_are_left_alone(library):
    sample = {"image": IMAGE, **NOT_SPATIAL}
    assert first(DatasetDataModule, sample, FLIPS[library])["meta"] == NOT_SPATIAL["meta"]
    assert first(DatasetDataModule, (IMAGE, *NOT_SPATIAL.values()), FLIPS[library])[2] == "a cat"
    batch = first(ImageDataModule, sample, FLIPS[library], image_size=64, batch_transforms=FLIPS["v2"])
    assert np.array_equal(batch.targets["embedding"][0], sample["embedding"])
    sample = {"image": IMAGE, "depth": DEPTH, "keypoints": [[1, 2]], **SPATIAL["objects.bbox"]}
    batch = first(ImageDataModule, sample, COLORS[library], image_size=SIZE, batch_transforms=v2.ColorJitter(0.5))
    assert np.array_equal(batch.targets["depth"][0], DEPTH)
    assert np.array_equal(first(DatasetDataModule, sample, COLORS[library])["depth"], DEPTH)


@pytest.mark.parametrize("split", ["train", "val"])
def test_albumentations_moves_masks_and_additional_targets_in_step_with_the_boxes(split):
    compose = A.Compose(
        [A.HorizontalFlip(p=1), A.Crop(24, 0, 48, 32), ToTensorV2()],
        additional_targets={"depth": "mask", "after": "image", "eyes": "keypoints", "absent": "mask"},
    )
    sample = {"image": IMAGE, "depth": DEPTH, "after": OTHER, "masks": MASKS > 0, "eyes": [[3, 5], [40, 5]], **BOXES}
    batch = first(Boxes, sample, compose, split, image_size=(32, 24))
    target = batch.targets[0]
    assert np.allclose(target["boxes"], [[14, 4, 22, 12], [12, 20, 20, 30]])
    assert np.array_equal(target["masks"], MASKS[[0, 2], :, 23::-1])
    assert target["masks"].dtype == torch.bool
    assert np.array_equal(target["depth"], DEPTH[:, 23::-1])
    assert np.array_equal(target["after"].permute(1, 2, 0), OTHER[:, 23::-1])
    assert target["eyes"].tolist() == [[20, 5], [-17, 5]]
    if split == "val":
        assert np.allclose(batch.to_original([target["boxes"]] * 2)[0], BOXES["boxes"][[0, 2]])


def test_albumentations_moves_a_tensor_of_one_plane_and_no_kind_that_it_does_not_know():
    sample = {"image": IMAGE, "depth": torch.from_numpy(DEPTH)[None]}
    known, unknown = (A.Compose([A.HorizontalFlip(p=1)], additional_targets={"depth": k}) for k in ("mask", "dense"))
    assert np.array_equal(first(DatasetDataModule, sample, known)["depth"], DEPTH[None, :, ::-1])
    with refused("depth"):
        first(DatasetDataModule, sample, unknown)


def test_albumentations_moves_its_own_bboxes_in_their_format():
    compose = A.Compose([A.HorizontalFlip(p=1), A.Crop(24, 0, 48, 32)], A.BboxParams("coco", label_fields=["names"]))
    target = {"bboxes": [[2, 4, 8, 8], [30, 4, 10, 16]], "names": ["cat", "dog"], "masks": MASKS[:0]}
    _, moved = first(DatasetDataModule, (IMAGE, target), compose)
    assert np.allclose(moved["bboxes"], [[14, 4, 8, 8]])
    assert (moved["names"], moved["masks"].shape) == (["cat"], (0, 32, 24))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("last", [v2.Identity(), v2.SanitizeBoundingBoxes()], ids=["", "sanitized"])
def test_v2_moves_tv_tensors_in_step_with_the_boxes(last, split):
    after = tv_tensors.Image(OTHER.transpose(2, 0, 1))
    sample = {"image": IMAGE, "masks": tv_tensors.Mask(MASKS), "more": {"after": after, "id": 3}, **BOXES}
    steps = [v2.CenterCrop((32, 40)), v2.CenterCrop((32, 24)), last, lambda sample: sample, v2.RandomHorizontalFlip(1)]
    target = first(Boxes, sample, steps, split).targets[0]
    assert target["boxes"].tolist() == [[0, 4, 6, 20]]
    assert np.array_equal(target["masks"], MASKS[1:2, :, 35:11:-1])
    assert np.array_equal(target["more"]["after"], after[..., 12:36].flip(-1))


def test_v2_on_a_wrapped_sample_moves_what_is_wrapped_and_refuses_the_rest():
    image, flip = tv_tensors.Image(IMAGE.transpose(2, 0, 1)), v2.RandomHorizontalFlip(1)
    for sample in ((image, image), {"left": image, "right": image}, {"image": image, "after": image}):
        moved = first(DatasetDataModule, sample, flip)
        assert all(torch.equal(own, image.flip(-1)) for own in (moved.values() if type(moved) is dict else moved))
    sample = {"image": image, "masks": tv_tensors.Mask(MASKS), "depth": DEPTH}
    with refused("depth"):
        first(DatasetDataModule, sample, flip)
    assert np.array_equal(first(DatasetDataModule, sample, [v2.ToImage(), flip])["depth"][0], DEPTH[:, ::-1])


def test_batch_transforms_refuse_what_they_would_leave_behind():
    flip, points = v2.RandomHorizontalFlip(1), {"image": IMAGE, "landmarks": np.ones((3, 2, 3))}
    for kind, sample in ((ImageDataModule, points), (Boxes, points | BOXES), (Masks, points | {"mask": MASKS[0]})):
        with pytest.raises(DataError, match=r"without its 'landmarks.*train_transforms"):
            first(kind, sample, batch_transforms=flip)
    image = torch.from_numpy(IMAGE).permute(2, 0, 1)
    for name, sample in {"sample[1]": (image, MASKS[0]), "bbox": {"x": image, "bbox": [1, 2, 3, 4]}}.items():
        with refused(name):
            first(DatasetDataModule, sample, batch_transforms=torch.nn.Sequential(flip))
    wrapped = [lambda batch: (batch[0], tv_tensors.Mask(batch[1])), flip]
    assert np.array_equal(
        first(DatasetDataModule, (image, MASKS[0]), batch_transforms=wrapped)[1][0], MASKS[0, :, ::-1]
    )


def test_a_batch_of_vectors_is_not_taken_for_a_map():
    data = [(torch.zeros(3, 16, 16), torch.full((16,), 2.0), torch.full((4,), 3.0))] * 16
    module = DatasetDataModule(data, val=None, batch_size=16, batch_transforms=v2.RandomCrop(8), num_workers=0)
    assert [list(field.shape) for field in module.batch_at(0, 0)] == [[16, 3, 8, 8], [16, 16], [16, 4]]


def test_a_batch_transform_that_returns_two_batches_is_refused():
    with pytest.raises(DataError, match=r"transform batch\.images"):
        first(ImageDataModule, {"image": IMAGE}, batch_transforms=lambda x: [FLIPS["v2"](x), FLIPS["v2"](x)])


def test_boxes_that_say_they_are_not_xyxy_are_refused():
    boxes = tv_tensors.BoundingBoxes([[2, 4, 8, 8]], format="XYWH", canvas_size=SIZE)
    with pytest.raises(DataError, match="XYXY, not XYWH"):
        Augment(hflip=1)({"image": IMAGE, "boxes": boxes})


@pytest.mark.parametrize("target_format", ["xyxy", "cxcywh"])
def test_to_original_maps_every_field(target_format):
    points = np.array([[[5, 6, 1]], [[33, 9, 1]], [[6, 25, 0]]], np.float32)
    sample = {"image": IMAGE, "keypoints": points, **BOXES}
    batch = first(Boxes, sample, split="val", image_size=96, target_format=target_format)
    masks = torch.zeros(3, 1, 96, 96, dtype=torch.uint8)
    masks[..., 16:80, :] = torch.from_numpy(MASKS.repeat(2, 1).repeat(2, 2))[:, None]
    original = batch.to_original([target | {"masks": masks} for target in batch.targets])[0]
    assert np.allclose(original["area"], [64, 160, 80], atol=0.01)
    assert np.allclose(original["keypoints"], points, atol=0.01)
    assert np.array_equal(original["masks"][:, 0], MASKS)
    assert np.allclose(batch.targets[0]["area"], [256, 640, 320], atol=0.01)
    outputs = [target | {"depth": torch.ones(96, 96)} for target in batch.targets]
    with refused("depth"):
        batch.to_original(outputs)
    assert batch.to_coco(outputs)[0]["bbox"] == pytest.approx([2, 4, 8, 8], abs=0.01)


def test_a_sample_without_a_mask_among_others_is_named():
    data = [{"image": IMAGE, "mask": MASKS[0]}, {"image": IMAGE}]
    with pytest.raises(DataError, match="'1' has no mask"):
        Masks(data, num_classes=2, val=None, num_workers=0).batch_at(0, 0)


def test_a_deep_pillow_image_is_not_clipped_to_white():
    assert np.array_equal(Augment(hflip=1)(PIL.Image.fromarray(DEPTH))[..., 0], DEPTH[:, ::-1])
    with pytest.raises(DataError, match="not uint16"):
        Augment(hflip=1)(PIL.Image.fromarray(np.full(SIZE, 4000, np.uint16)))
