"""Masks, keypoints and rotated boxes stay on their objects' pixels through every transform."""

import contextlib
import functools

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, DetectionDataModule, ImageDataModule, Part, SegmentationDataModule
from lightning_data_kit.cli import main
from lightning_data_kit.testing import check_datamodule
from tests.detection.painted import ALL, LEVEL, NAMES, corners_of, module, rewritten, write

KERNEL = np.ones((5, 5), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("painted"))


class Samples(DetectionDataModule):
    def read(self, data):
        return data


def flip_image_and_masks(sample):
    boxes = np.abs(sample["boxes"][:, [2, 1, 0, 3]] - [sample["image"].shape[1], 0] * 2)
    return sample | {"image": sample["image"][:, ::-1], "masks": sample["masks"][..., ::-1], "boxes": boxes}


def assert_on_pixels(image, target, slack=1.6):
    levels, masks = image[0].numpy() * 255, target["masks"].numpy()
    assert (masks.dtype, masks.shape[1:]) == (np.uint8, levels.shape) and masks.max(initial=0) <= 1
    unmasked = levels * (cv2.dilate(masks.max(axis=0, initial=0), KERNEL, iterations=2) == 0)
    assert not unmasked[2:-2, 2:-2].any()  # a sliver at the edge is dropped
    for row, (mask, label) in enumerate(zip(masks, target["labels"].tolist(), strict=True)):
        assert np.allclose(levels[cv2.erode(mask, KERNEL, borderValue=0) > 0], LEVEL * label, atol=8)
        if mask.sum() > 30:
            around = masks_to_boxes(target["masks"][[row]])[0] + torch.tensor([0, 0, 1, 1])
            assert np.allclose(around, target["boxes"][row], atol=2 * slack)
        if "rotated_boxes" in target:
            corners = corners_of(target["rotated_boxes"][[row]])[0]
            pixels = (np.argwhere(mask)[::7, ::-1] + 0.5).tolist()
            assert all(cv2.pointPolygonTest(corners, point, True) > -slack for point in pixels)
        if "keypoints" in target:
            nose, left, right, tail = points = target["keypoints"][row].numpy()
            assert np.linalg.det([(left - nose)[:2], (right - nose)[:2]]) < 0 and not tail.any()
            for x, y, visibility in points[:3]:
                is_inside = -0.5 <= x <= levels.shape[1] - 0.5 and -0.5 <= y <= len(levels) - 0.5
                assert is_inside or not visibility
                assert visibility != 2 or cv2.dilate(mask, KERNEL)[round(y), round(x)]


def test_masks_are_those_of_pycocotools_in_the_files_order(path):
    coco, batch = COCO(path), module(path).batch_at(0, 0)
    for target, (height, width) in zip(batch.targets, batch.original_sizes.tolist(), strict=True):
        annotations = coco.imgToAnns[target["image_id"].item()]
        assert target["masks"].shape == (len(annotations), 160, 150)
        assert (target["keypoints"].shape, target["keypoints"].dtype) == ((len(annotations), 4, 3), torch.float32)
        assert (target["rotated_boxes"].shape, target["rotated_boxes"].dtype) == ((len(annotations), 5), torch.float32)
        assert target["masks"].sum() == sum(own["area"] for own in annotations)
        for mask, points, annotation in zip(target["masks"], target["keypoints"], annotations, strict=True):
            assert np.array_equal(mask[:height, :width], coco.annToMask(annotation))
            assert points.ravel().tolist() == annotation["keypoints"]


MOVES = {
    "letterbox": {"image_size": (200, 260)},
    "max_side": {"max_side": 110, "train_transforms": lambda sample: sample},
    "Augment": {"train_transforms": Augment(hflip=0.5, vflip=0.5, rotate=180, scale=(1, 1.8), translate=0.2)},
    "quarter turns": {"train_transforms": Augment(rotate90=1, shear=15, hflip=0.5), "image_size": 160},
    "crop": {"train_transforms": Augment(hflip=0.5, crop=(0.3, 0.6)), "image_size": 110},
    "two": {"train_transforms": [Augment(scale=(1.7, 1.7), rotate=20), Augment(scale=(0.6, 0.6), hflip=1)]},
    "mosaic": {"train_transforms": Augment(mosaic=1, hflip=0.5, scale=0.2), "image_size": 160},
    "rotated mosaic": {"train_transforms": Augment(mosaic=1, rotate=30), "image_size": 160},
    "copy_paste": {"train_transforms": Augment(copy_paste=1, mosaic=0.5, hflip=0.5, translate=0.1), "image_size": 160},
    "albumentations": {"train_transforms": [A.Affine(rotate=(20, 70), p=1), A.RandomCrop(90, 100), A.D4(p=1)]},
    "crop and pad": {"train_transforms": [A.HorizontalFlip(), A.CenterCrop(70, 80), A.Pad(20, fill_mask=255)]},
    "stretch": {"train_transforms": [A.Resize(200, 140), A.HorizontalFlip(), Augment(hflip=0.5)]},
    "color": {"train_transforms": [v2.ColorJitter(), A.NoOp(), Augment(hflip=0.5, rotate=30)]},
    "v2": {
        "train_transforms": [
            *(v2.RandomHorizontalFlip(), v2.RandomRotation((20, 70)), v2.RandomCrop(70), v2.SanitizeBoundingBoxes()),
        ]
    },
    "batch": {"batch_transforms": [v2.RandomHorizontalFlip(1), v2.Pad(9), v2.RandomRotation((20, 30))]},
    "batch crop and pad": {"batch_transforms": v2.Compose([v2.CenterCrop(80), v2.Pad(20)])},
    "batch crop": {"batch_transforms": v2.Compose([v2.CenterCrop((150, 50)), v2.SanitizeBoundingBoxes()])},
    "function": {"train_transforms": flip_image_and_masks, "targets": ["masks"], "image_size": 200},
}


@pytest.mark.parametrize("move", MOVES)
def test_targets_stay_on_their_pixels(path, move):
    images, targets = module(path, **MOVES[move]).batch_at(0, 0)
    for image, target in zip(images, targets, strict=True):
        assert_on_pixels(image, target)
    assert sum(len(target["boxes"]) for target in targets) > 4


@pytest.mark.parametrize("transform", [Augment(rotate=(33, 33), scale=(0.6, 0.6), hflip=1), v2.RandomHorizontalFlip(1)])
def test_a_rotated_box_keeps_its_sides_and_turns_with_the_image(path, transform):
    before = module(path).batch_at(0, 0).targets[1]["rotated_boxes"]
    after = module(path, targets=["rotated_boxes"], train_transforms=transform).batch_at(0, 0).targets[1]
    scale, turn = (0.6, 33) if isinstance(transform, Augment) else (1, 0)
    assert np.allclose(after["rotated_boxes"][:, 2:4], scale * before[:, 2:4], atol=0.01)
    assert np.allclose(after["rotated_boxes"][:, 4], turn - before[:, 4], atol=0.01)
    corners = corners_of(after["rotated_boxes"])
    if turn:
        assert np.allclose(after["boxes"], np.hstack([corners.min(axis=1), corners.max(axis=1)]), atol=0.01)


def test_mixup_has_the_targets_of_both(path):
    images, targets = module(path, train_transforms=Augment(mixup=1), image_size=160).batch_at(0, 0)
    assert max(len(target["keypoints"]) for target in targets) == 8
    for image, target in zip(images, targets, strict=True):
        assert ((image[0] > 0.04) != target["masks"].any(dim=0)).float().mean() < 0.03


def test_pasted_objects_cover_others_and_are_no_crowds(path):
    data = module(path, train_transforms=Augment(copy_paste=1, translate=0.1), image_size=160)
    targets = data.batch_at(0, 0).targets
    assert all(target["masks"].sum(dim=0).max() <= 1 and target["iscrowd"].sum() <= 1 for target in targets)
    assert max(len(target["masks"]) for target in targets) > 4
    assert any((target["keypoints"][..., 2] == 1).any() for target in targets)
    with pytest.raises(DataError, match="needs instance masks"):
        module(path, targets=[], train_transforms=Augment(copy_paste=0.1), image_size=160).batch_at(0, 0)


@pytest.mark.parametrize("move", ["letterbox", "mosaic", "copy_paste", "albumentations", "batch"])
def test_a_stride_changes_nothing_but_the_size_of_masks(path, move):
    full, small = (module(path, mask_stride=stride, **MOVES[move]).batch_at(0, 0) for stride in (1, 3))
    assert torch.equal(full.images, small.images)
    for large, target in zip(full.targets, small.targets, strict=True):
        assert target["masks"].shape[1:] == tuple(-(-side // 3) for side in full.images.shape[2:])
        assert move == "batch" or torch.equal(large["boxes"], target["boxes"])
        centers = large["masks"][:, 1::3, 1::3].any(dim=0)
        differing = centers != target["masks"].any(dim=0)[: len(centers), : centers.shape[1]]
        assert differing.sum() <= (0.2 if move == "batch" else 0.08) * centers.sum()


def test_what_overshoots_the_image_stays_out_of_the_padding():
    objects = {"boxes": [[0, 0, 20, 10]], "labels": [0], "masks": [[[-9, -4, 20, -4, 20, 10, -9, 10]]]}
    sample = {"image": np.zeros((20, 40, 3), np.uint8), "keypoints": [[[5, -3, 2], [40, 20, 2]]], **objects}
    target = module([sample], Samples, targets=ALL[:2], image_size=40).batch_at(0, 0).targets[0]
    assert target["masks"].sum() == target["masks"][0, 10:20, :20].sum() == 200
    assert target["keypoints"][0, :, 2].tolist() == [0, 2]


def test_an_object_whose_box_is_left_but_not_its_mask_is_dropped():
    sample = {"image": np.zeros((40, 40, 3), np.uint8), "boxes": [[0, 0, 30, 30]], "labels": [0]}
    sample["masks"] = [[[0, 0, 30, 0, 0, 30]]]
    for transform in (Augment(translate=(-0.5, -0.5)), A.Crop(20, 20, 40, 40)):
        target = module([sample], Samples, targets=["masks"], train_transforms=transform).batch_at(0, 0).targets[0]
        assert len(target["boxes"]) == len(target["masks"]) == 0


@pytest.mark.parametrize("form", [np.array, list, lambda own: tv_tensors.Mask(own > 0), lambda own: own * 255])
def test_a_subclass_gives_them_as_arrays(path, form):
    source = module(path).read(path)
    samples = [sample | {"masks": form(np.asarray(sample["masks"]))} for sample in source]
    assert np.array_equal(list(source[0]["masks"]), source[0]["masks"])
    samples[2] = {"image": samples[2]["image"]}
    arguments = {"classes": source.classes.tolist(), "keypoint_pairs": [(1, 2)], **MOVES["copy_paste"]}
    for image, target in zip(*module(samples, Samples, **arguments).batch_at(0, 0), strict=True):
        assert_on_pixels(image, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": None}, "needs 'masks' too"),
        ({"masks": np.zeros((4, 9, 9))}, r"must have shape \(n, 121, 150\)"),
        ({"masks": np.zeros((3, 121, 150))}, "4 boxes but 3 masks"),
        ({"masks": [[1, 2, 3, 4, 5, 6]] * 4}, "a list of polygons"),
        ({"keypoints": np.ones((4, 4, 5))}, r"shape \(n, 4, 3\)"),
        ({"rotated_boxes": np.ones((4, 8))}, r"shape \(n, 5\)"),
    ],
)
def test_a_subclass_is_told_what_is_wrong(path, change, message):
    source = module(path).read(path)
    with pytest.raises(DataError, match=message):
        module([source[0] | change], Samples, classes=source.classes.tolist()).batch_at(0, 0)


def test_collate_gets_arrays(path):
    class Collating(DetectionDataModule):
        def collate(self, samples):
            assert all(isinstance(sample["masks"], np.ndarray) for sample in samples)
            return super().collate(samples)

    own, usual = (module(path, kind, image_size=160).batch_at(0, 0) for kind in (Collating, DetectionDataModule))
    assert torch.equal(own.targets[0]["masks"], usual.targets[0]["masks"])


def test_libraries_move_hundreds_of_masks():
    masks = np.zeros((600, 24, 32), np.uint8)
    masks[np.arange(600), np.arange(600) // 30, np.arange(600) % 30] = 1
    sample = {"image": np.zeros((24, 32, 3), np.uint8), "boxes": [[0, 0, 32, 24]] * 600, "labels": [0] * 600}
    steps = [A.HorizontalFlip(p=1), A.Resize(48, 64), A.Affine(scale=1, p=1), v2.RandomVerticalFlip(1)]
    batch = module([sample | {"masks": masks}], Samples, targets=["masks"], train_transforms=steps).batch_at(0, 0)
    assert np.array_equal(batch.targets[0]["masks"][:, ::2, ::2], masks[:, ::-1, ::-1])


def test_a_reflecting_border_is_refused(path):
    with pytest.raises(DataError, match="copied or split objects"):
        module(path, train_transforms=A.PadIfNeeded(300, 300, border_mode=cv2.BORDER_REFLECT)).batch_at(0, 0)


def renamed(path, name, names):
    return rewritten(path, name, lambda contents: [own.update(keypoints=names) for own in contents["categories"]])


@pytest.mark.parametrize(
    "flip",
    [
        {"train_transforms": Augment(hflip=1)},
        {"train_transforms": A.HorizontalFlip(p=1)},
        {"train_transforms": v2.RandomHorizontalFlip(1)},
        {"batch_transforms": v2.RandomHorizontalFlip(1)},
    ],
)
def test_a_flip_is_refused_where_the_pairs_are_not_known(path, flip):
    unnamed = renamed(path, "unnamed.json", list("abcd"))
    with pytest.raises(DataError, match="keypoint_pairs"):
        module(unnamed, **flip).batch_at(0, 0)
    named, given, none = (
        module(own, keypoint_pairs=pairs, **flip).batch_at(0, 0).targets[0]["keypoints"]
        for own, pairs in ((path, None), (unnamed, [(1, 2)]), (unnamed, []))
    )
    assert torch.equal(named, given) and torch.equal(named, none[:, [0, 2, 1, 3]])


def test_two_flips_swap_nothing(path):
    flips = [A.HorizontalFlip(p=1), A.VerticalFlip(p=1)]
    assert module(renamed(path, "unnamed.json", list("abcd")), train_transforms=flips).batch_at(0, 0).targets


def test_yolo_pose_flips_by_flip_idx(path, tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), np.zeros((50, 100, 3), np.uint8))
    (tmp_path / "labels/a.txt").write_text("0 .5 .5 .8 .8 .2 .2 2 .6 .4 1 0 0 0")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [face]\nkpt_shape: [3, 3]\nflip_idx: [1, 0, 2]")
    data = module(tmp_path / "data.yaml", val=None, targets=["keypoints"], train_transforms=Augment(hflip=1))
    assert np.allclose(data.batch_at(0, 0).targets[0]["keypoints"], [[[39, 20, 1], [79, 10, 2], [0, 0, 0]]])


def test_splits_and_checkpoints_must_agree_on_the_keypoints(path):
    other = renamed(path, "other.json", NAMES[::-1])
    assert (module(path).keypoint_names, module(path).num_keypoints) == (NAMES, 4)
    later = module(other)
    later.load_state_dict(module(path).state_dict())
    with pytest.raises(DataError, match=r"but the checkpoint has \['nose'"):
        next(iter(later.val_dataloader()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": "masks"}, "must be a list"),
        ({"targets": ["mask"]}, "must be one of"),
        ({"mask_stride": 0}, "whole number"),
        ({"mask_stride": 4, "targets": []}, "needs targets"),
        ({"keypoint_pairs": [(1, 4)]}, "from 0 to 3"),
        ({"keypoint_pairs": [0, 2, 1, 3]}, "must be pairs"),
    ],
)
def test_wrong_arguments_are_refused(path, arguments, message):
    with pytest.raises(DataError, match=message):
        module(path, **arguments).batch_at(0, 0)


def test_shards_give_the_same_targets(path, tmp_path):
    assert main(["shard", str(path), str(tmp_path / "shards"), "--no-shuffle"]) == 0
    folder, shards = (module(own, **MOVES["copy_paste"]).batch_at(0, 0) for own in (path, tmp_path / "shards"))
    torch.testing.assert_close(tuple(shards), tuple(folder), rtol=0, atol=0)


def test_masks_may_be_declared_as_fields_of_any_images(path):
    samples = [sample | {"labels": np.arange(len(sample["boxes"]))} for sample in module(path).read(path)]
    arguments = {"fields": {"masks": "masks", "rotated_boxes": "rotated_boxes"}, "batch_size": 6, "num_workers": 0}
    turns = {"train_transforms": Augment(rotate=40), "batch_transforms": v2.RandomRotation(20), "image_size": 160}
    batch = ImageDataModule(samples, val=None, **arguments, **turns).batch_at(0, 0)
    assert batch.targets["masks"].shape == (6, 4, 160, 160)
    assert ((batch.images[:, 0] > 0.1) != batch.targets["masks"].any(dim=1)).float().mean() < 0.03


def test_the_guarantees_hold(tmp_path):
    arguments = {"image_size": 48, "mask_stride": 2, "train_transforms": Augment(hflip=0.5, mosaic=0.5, copy_paste=0.5)}
    path = write(tmp_path, 16)
    check_datamodule(lambda **kwargs: DetectionDataModule(path, targets=ALL, **arguments, **kwargs), world_sizes=())


def without_first(contents):
    for annotation in contents["annotations"]:
        annotation["segmentation"] = annotation["segmentation"] if annotation["category_id"] > 1 else []


def test_a_class_that_is_dropped_needs_no_masks(path):
    partly, label_map = rewritten(path, "partly.json", without_first), {"class 1": None}
    found, expected = (module(own, label_map=label_map).batch_at(0, 0).targets for own in (partly, path))
    torch.testing.assert_close(found, expected)
    with pytest.raises(DataError, match=r"(?s)a box but no mask.*label_map"):
        module(partly, label_map={"class 2": None}).setup("fit")


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(DetectionDataModule, targets=["masks"]),
        functools.partial(SegmentationDataModule, classes=["background", *(f"class {n}" for n in range(1, 5))]),
    ],
    ids=["detection", "segmentation"],
)
@pytest.mark.parametrize(
    ("own", "shared", "is_dropped"),
    [
        ({"class 1": None}, None, True),
        ({"class 1": "class 2"}, {"class 2": None}, True),
        ({"class 1": "class 2", "class 2": "class 1"}, {"class 1": None}, False),
    ],
)
def test_a_parts_label_map_and_the_shared_one_together_say_what_needs_masks(path, make, own, shared, is_dropped):
    part = Part(rewritten(path, "partly.json", without_first), path.parent, label_map=own)
    with contextlib.nullcontext() if is_dropped else pytest.raises(DataError, match="a box but no mask"):
        make([part], label_map=shared, val=None, num_workers=0).batch_at(0, 0)


def test_a_field_that_annotations_cannot_give_is_refused(path):
    with pytest.raises(DataError, match=r"fields names 'masks'.*targets="):
        module(path, targets=[], fields={"masks": "masks"}).setup("fit")


def test_shards_of_backgrounds_go_with_shards_of_keypoints(path, tmp_path):
    empty = rewritten(path, "backgrounds.json", lambda contents: contents.update(annotations=[]))
    for prefix, annotations in (("a", empty), ("b", path)):
        assert main(["shard", str(annotations), str(tmp_path / prefix)]) == 0
    data = module([tmp_path / "a", tmp_path / "b"], val=None, batch_size=12)
    assert data.keypoint_names == NAMES
    assert sum(len(target["keypoints"]) for target in data.batch_at(0, 0).targets) == 20


@pytest.mark.parametrize(
    "arguments",
    [{}, {"mask_stride": 4}, {"mask_stride": 2, "batch_transforms": v2.RandomResizedCrop(100)}],
    ids=["plain", "strided", "batch transform"],
)
def test_the_area_is_the_masks(path, arguments):
    batch = next(iter(module(path, image_size=200, **arguments).train_dataloader()))
    if "batch_transforms" in arguments:
        batch = batch.transformed(arguments["batch_transforms"])
    areas, masks = (torch.cat([target[name] for target in batch.targets]) for name in ("area", "masks"))
    assert areas.dtype == torch.float32 and areas.any()
    assert areas.tolist() == (masks.sum(dim=(1, 2)) * arguments.get("mask_stride", 1) ** 2).tolist()


def test_points_that_a_distortion_loses_follow_their_neighbors():
    sample = {"image": np.zeros((100, 100, 3), np.uint8), "boxes": [[0, 20, 40, 70]], "labels": [1]}
    sample |= {"rotated_boxes": [[15, 45, 50, 20, 45]], "keypoints": [[[20, 40, 2], [20, 40, 2], [0, 0, 0]]]}
    arguments = {"targets": ["keypoints", "rotated_boxes"], "keypoint_pairs": [], "val": None, "num_workers": 0}
    moves = [A.ElasticTransform(p=1), A.HorizontalFlip(p=1)]
    target = Samples([sample], batch_size=1, train_transforms=moves, **arguments).batch_at(0, 0).targets[0]
    assert np.allclose(target["rotated_boxes"], [[85, 45, 50, 20, -45]], atol=2.5)
    assert np.allclose(target["keypoints"], [[[79, 40, 2], [79, 40, 2], [0, 0, 0]]], atol=1.5)
