"""`fuse` in DataModules: the same batches as without it, from less work."""

import argparse
import json
import pickle

import albumentations as A
import cv2
import numpy as np
import PIL.Image
import pytest
import torch
import yaml
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit import (
    Augment,
    DataError,
    DatasetDataModule,
    DetectionDataModule,
    ImageClassificationDataModule,
    ImageDataModule,
    SegmentationDataModule,
    fuse,
)
from lightning_data_kit.cli import config
from lightning_data_kit.vision import jpeg
from lightning_data_kit.vision.transforms import pipeline
from lightning_data_kit.vision.transforms.algebra import draft
from tests.vision.pictures import distance, picture

FLOAT = v2.ToDtype(torch.float32, scale=True)
NORMALIZE = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
PREPARE = [v2.ToImage(), FLOAT, NORMALIZE]
PIPELINES = {
    "classification": [v2.RandomResizedCrop(48, (0.5, 1)), v2.RandomHorizontalFlip(), *PREPARE, v2.RandomErasing()],
    "center": [v2.Resize(50), v2.CenterCrop(40), *PREPARE],
    "zoom out": v2.Compose([v2.RandomPhotometricDistort(), v2.RandomZoomOut(120, (1, 2)), v2.SanitizeBoundingBoxes()]),
    "jitter": [v2.ScaleJitter((64, 64), (0.8, 1.5)), v2.RandomCrop(64, pad_if_needed=True), *PREPARE],
    "in part": [v2.Resize(60), FLOAT, v2.RandomPerspective(0.2), v2.RandomVerticalFlip(), NORMALIZE],
    "albumentations": A.Compose([A.LongestMaxSize(64), A.Rotate(20), A.ColorJitter(), A.Normalize(), A.ToTensorV2()]),
}


@pytest.fixture(scope="module")
def annotations(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("photos"), ["filename,xmin,ymin,xmax,ymax,class"]
    for number in range(8):
        size = (400, 520) if number % 2 else (480, 360)
        cv2.imwrite(str(folder / f"{number}.jpg"), picture(size, number), [cv2.IMWRITE_JPEG_QUALITY, 98])
        rows.append(f"{number}.jpg,{100 + number},120,260,300,thing")
    (folder / "boxes.csv").write_text("\n".join(rows))
    return folder / "boxes.csv"


def module_of(annotations, transforms, **arguments):
    arguments = {"val": None, "num_workers": 0, "batch_size": 8, "cache": False, **arguments}
    return DetectionDataModule(annotations, train_transforms=transforms, **arguments)


def assert_alike(ours, theirs):
    assert distance(ours.images, theirs.images) < 0.012 * max(theirs.images.max() - theirs.images.min(), 1)
    assert torch.equal(ours.pixel_mask, theirs.pixel_mask)
    for first, second in zip(ours.targets, theirs.targets, strict=True):
        assert torch.allclose(first["boxes"], second["boxes"], atol=0.01)


def recorded(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def record(*args, **kwargs):
        calls.append(function(*args, **kwargs))
        return calls[-1]

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.mark.parametrize(
    "settings",
    [{"image_size": 56}, {"image_size": (40, 56), "resize": "cover"}, {"max_side": 90, "pad_to": 32}],
    ids=["letterbox", "cover", "padded"],
)
@pytest.mark.parametrize("name", PIPELINES)
def test_a_batch_is_what_it_is_unfused(annotations, name, settings):
    transforms = PIPELINES[name]
    assert_alike(*(module_of(annotations, own, **settings).batch_at(0, 0) for own in (fuse(transforms), transforms)))


@pytest.mark.parametrize("name", ["classification", "center", "zoom out", "jitter", "albumentations"])
def test_it_decodes_small_and_resamples_8_bits_once(annotations, monkeypatch, name):
    decoded, warped = (
        recorded(monkeypatch, jpeg.simplejpeg, "decode_jpeg"),
        recorded(monkeypatch, draft, "warp_image"),
    )
    packed = recorded(monkeypatch, pipeline.ImagePipeline, "placed")
    module_of(annotations, fuse(PIPELINES[name]), image_size=48).batch_at(0, 0)
    assert 0 < max(max(image.shape) for image in decoded) <= 130
    assert {sample["image"].dtype for sample, *_ in packed} == {np.dtype(np.uint8)}
    means = 8 * (name in ("zoom out", "albumentations"))  # for contrast, of thumbnails
    assert 8 <= len(warped) <= 8 + means


@pytest.mark.parametrize(
    "transforms",
    [
        [v2.RandomCrop(64)],
        [v2.RandomResizedCrop(64, (0.02, 0.03))],
        [v2.GaussianBlur(3), v2.RandomCrop(100), v2.Resize(64)],
        [v2.RandomChoice([v2.Resize(20), v2.CenterCrop(64)])],
        [A.OneOf([A.RandomCrop(64, 64)]), A.Resize(64, 64)],
        [A.Resize(32, 32, p=0.5), A.CenterCrop(32, 32)],
    ],
    ids=str,
)
def test_it_decodes_all_the_detail_that_some_draw_needs(annotations, monkeypatch, transforms):
    decoded = recorded(monkeypatch, jpeg.simplejpeg, "decode_jpeg")
    module_of(annotations, fuse(transforms), image_size=64).batch_at(0, 0)
    assert {image.shape[:2] for image in decoded} == {(400, 520), (480, 360)}


def test_the_cache_changes_no_value_and_is_not_shared_with_other_sizes(annotations, tmp_path, monkeypatch):
    for size in (30, 200):
        transforms = fuse([v2.Resize(size), v2.RandomRotation(10), *PREPARE])
        expected = module_of(annotations, transforms).batch_at(1, 0).images
        cached = module_of(annotations, transforms, cache=tmp_path)
        cached.batch_at(0, 0)
        with monkeypatch.context() as patch:
            decoded = recorded(patch, jpeg.simplejpeg, "decode_jpeg")
            assert torch.equal(cached.batch_at(1, 0).images, expected)
        assert not decoded


@pytest.mark.timeout(120)
def test_workers_and_pickles_give_the_same_batch(annotations):
    transforms = fuse([v2.RandomIoUCrop(), v2.Resize(40), A.Rotate(), A.Normalize()])
    expected = module_of(annotations, transforms).batch_at(0, 0).images
    restored = pickle.loads(pickle.dumps(transforms))
    assert repr(restored) == repr(transforms)
    assert torch.equal(next(iter(module_of(annotations, restored, num_workers=1).train_dataloader())).images, expected)


def test_predictions_map_back_through_it(annotations):
    transforms = fuse([v2.Resize(60), v2.CenterCrop(56), *PREPARE])
    batch = next(iter(module_of(annotations, transforms, val=annotations, eval_transforms=transforms).loader("val")))
    boxes = [own["boxes"] for own in batch.to_original([{"boxes": target["boxes"]} for target in batch.targets])]
    assert np.allclose(torch.cat(boxes), [[100 + number, 120, 260, 300] for number in range(8)], atol=0.01)


@pytest.mark.parametrize(
    ("train", "arguments", "message"),
    [
        (PREPARE, {"eval_transforms": fuse(PREPARE), "normalize": "imagenet"}, "twice"),
        (PREPARE, {}, "but eval_transforms does not"),
        ([FLOAT], {"eval_transforms": fuse(A.Normalize())}, "but train_transforms does not"),
        (PREPARE, {"eval_transforms": fuse(A.Normalize(0.5, 0.5))}, "but evaluation with"),
        ([lambda sample: {**sample, "image": sample["image"] / 64 - 2}, FLOAT], {}, "but eval_transforms does not"),
    ],
)
def test_normalization_is_still_checked(annotations, train, arguments, message):
    module = module_of(annotations, fuse(train), val=0.25, image_size=32, **arguments)
    with pytest.raises(DataError, match=message):
        [next(iter(module.loader(split))) for split in ("train", "val")]


def test_a_function_may_normalize_training_and_a_fused_list_evaluation(annotations):
    def normalize(sample):
        return {**sample, "image": sample["image"] / 63.75 - 2}

    evaluation = fuse([FLOAT, v2.Normalize([0.5], [0.25])])
    assert module_of(annotations, normalize, val=0.25, eval_transforms=evaluation).batch_at(0, 0).images.min() < -1


def test_hooks_and_mosaics_get_normalized_images(annotations):
    class Own(DetectionDataModule):
        def collate(self, samples):
            return torch.from_numpy(np.stack([sample["image"] for sample in samples])).permute(0, 3, 1, 2)

    settings = {"val": None, "num_workers": 0, "batch_size": 8, "image_size": 48}
    expected = module_of(annotations, PREPARE, **settings).batch_at(0, 0).images
    assert distance(Own(annotations, train_transforms=fuse(PREPARE), **settings).batch_at(0, 0), expected) < 0.03
    mosaics = ([Augment(mosaic=0.5), own] for own in (fuse(PREPARE), PREPARE))
    assert_alike(*(module_of(annotations, own, **settings).batch_at(0, 0) for own in mosaics))


class Mirror(v2.RandomHorizontalFlip):
    def transform(self, item, params):
        return v2.functional.vertical_flip(item)


def darken(image, target):
    return tv_tensors.Image(image // 2), target


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (Mirror(1), "Mirror (it cannot be fused)"),
        (v2.Compose([darken]), "darken (it cannot be fused)"),
        (v2.RandomRotation((30, 30), expand=True), "RandomRotation (expand=True)"),
        (v2.Resize(20, "nearest"), "Resize (interpolation='nearest')"),
        (v2.RandomErasing(0, value="random"), "RandomErasing (value=None)"),
        (v2.RandomApply([Mirror(1)], 1), "RandomApply (it holds Mirror: it cannot be fused)"),
        (v1.RandomInvert(1), "RandomInvert (only torchvision.transforms.v2 is fused)"),
        (A.PadIfNeeded(70, 70, border_mode=cv2.BORDER_REPLICATE), "PadIfNeeded (border_mode=1)"),
        (A.Compose([A.InvertImg(p=1)], additional_targets={"b": "image"}), "Compose (it has additional_targets)"),
        (Augment(vflip=1), "Augment (it is of neither library)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_known_runs_unchanged_in_its_place(annotations, transform, reason):
    transforms = [v2.Resize(50), transform, v2.Pad(3)]
    fused = fuse(transforms)
    assert repr(fused) == f"fuse(\n  fused      Resize\n  unchanged  {reason}\n  fused      Pad\n)"
    assert_alike(*(module_of(annotations, own).batch_at(0, 0) for own in (fused, transforms)))


@pytest.mark.parametrize(
    "transforms",
    [
        [v2.ToDtype(torch.float32), v2.RandomInvert(1)],
        [v2.ConvertBoundingBoxFormat("CXCYWH"), v2.RandomHorizontalFlip(1)],
        [FLOAT, NORMALIZE, v2.RandomInvert(1)],
        [FLOAT, NORMALIZE, v2.Pad(5, fill=1)],
        [v2.RandomApply([FLOAT], 1), v2.RandomInvert(1)],
    ],
    ids=str,
)
def test_nothing_is_fused_on_values_that_it_would_misread(annotations, transforms):
    fused = fuse(transforms)
    assert f"unchanged  {type(transforms[-1]).__name__}" in repr(fused)
    assert_alike(*(module_of(annotations, own, max_side=40).batch_at(0, 0) for own in (fused, transforms)))


@pytest.mark.parametrize("declared", [True, False])
def test_further_images_are_left_to_the_library(declared):
    after = picture(seed=1) if declared else tv_tensors.Image(picture(seed=1).transpose(2, 0, 1))
    transforms = [v2.RandomCrop(64), v2.RandomInvert(), *PREPARE]
    settings = {"val": None, "num_workers": 0, "fields": {"after": "image"} if declared else None}
    samples = [{"image": picture(), "after": after}] * 4
    with pytest.warns(UserWarning, match="fuse leaves samples with 'after' to the library"):
        ours = ImageDataModule(samples, train_transforms=fuse(transforms), **settings).batch_at(0, 0)
    theirs = ImageDataModule(samples, train_transforms=transforms, **settings).batch_at(0, 0)
    assert torch.equal(ours.images, theirs.images)
    assert torch.equal(ours.targets["after"], theirs.targets["after"])


@pytest.mark.parametrize("transforms", [[v2.RandomCrop(64)], [FLOAT]], ids=str)
def test_a_field_that_would_stay_behind_is_refused(transforms):
    samples = [{"image": picture(), "depth": np.ones((96, 128))}] * 4
    with pytest.raises(DataError, match="depth"):
        ImageDataModule(samples, val=None, image_size=64, train_transforms=fuse(transforms)).batch_at(0, 0)


def test_deep_images_keep_their_levels_and_their_checks():
    samples = [{"image": picture().astype(np.uint16) * 16 + 5}] * 4
    settings = {"val": None, "num_workers": 0, "value_range": (0, 4095), "image_size": 80}
    ours, theirs = (
        ImageDataModule(samples, train_transforms=own, **settings).batch_at(0, 0).images
        for own in (fuse([v2.RandomCrop((60, 80)), *PREPARE]), [v2.RandomCrop((60, 80)), *PREPARE])
    )
    assert torch.allclose(ours, theirs, atol=1e-4)
    with pytest.raises(DataError, match="max_pixel_value"):
        ImageDataModule(samples, train_transforms=fuse(A.Normalize()), **settings).batch_at(0, 0)


@pytest.mark.parametrize(
    ("form", "transforms"),
    [
        (PIL.Image.fromarray, PIPELINES["classification"]),
        (lambda image: torch.from_numpy(image).permute(2, 0, 1), [v2.RandomCrop(40), v2.RandomInvert()]),
        (np.asarray, PIPELINES["albumentations"]),
    ],
    ids=["pillow", "tensor", "array"],
)
def test_a_dataset_gets_the_types_that_the_library_gives(form, transforms):
    dataset = [(form(picture(seed=seed)), seed) for seed in range(8)]
    (ours, labels), (theirs, expected) = (
        DatasetDataModule(dataset, val=None, num_workers=0, train_transforms=own).batch_at(0, 0)
        for own in (fuse(transforms), transforms)
    )
    assert (type(ours), ours.dtype, labels.tolist()) == (type(theirs), theirs.dtype, expected.tolist())
    assert distance(ours, theirs) < 0.05


def test_it_can_be_called_as_a_compose_can():
    fused = fuse([v2.CenterCrop(20)])
    assert fused(PIL.Image.fromarray(picture())).size == (20, 20)
    with pytest.warns(UserWarning, match="fuse leaves tv_tensors"):
        image, mask = fused(tv_tensors.Image(torch.zeros(3, 30, 30)), tv_tensors.Mask(torch.zeros(30, 30)))
    assert (image.shape, mask.shape) == ((3, 20, 20), (20, 20))
    assert repr(fuse(fused)) == repr(fused)


def test_misuse_is_refused(annotations):
    with pytest.raises(DataError, match="not a transform"):
        fuse([v2.Resize])
    with pytest.raises(DataError, match="one sample at a time"):
        next(iter(module_of(annotations, None, batch_transforms=fuse(v2.Resize(9))).train_dataloader()))


def test_instance_masks_and_keypoints_are_what_they_are_unfused(annotations):
    path = annotations.with_name("people.json")
    person = {"category_id": 1, "bbox": [60, 80, 240, 260], "segmentation": [[60, 80, 300, 100, 120, 340]]}
    coco = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(8)],
        "categories": [{"id": 1, "name": "person", "keypoints": ["left_eye", "right_eye"]}],
        "annotations": [{**person, "image_id": n, "keypoints": [130, 150, 2, 200, 160, 2]} for n in range(8)],
    }
    path.write_text(json.dumps(coco))
    transforms = [v2.Resize(100), v2.RandomCrop(70), v2.RandomHorizontalFlip(), v2.Pad(9), v2.RandomRotation(30)]
    ours, theirs = (
        module_of(path, own, targets=["masks", "keypoints"]).batch_at(0, 0) for own in (fuse(transforms), transforms)
    )
    for first, second in zip(ours.targets, theirs.targets, strict=True):
        assert (first["masks"] != second["masks"]).sum() < 0.1 * second["masks"].sum()
        assert torch.allclose(first["keypoints"], second["keypoints"], atol=1.5)
        assert torch.allclose(first["boxes"], second["boxes"], atol=4)


def test_a_segmentation_preset_is_what_it_is_unfused(tmp_path):
    for number in range(6):
        for folder, pixels in (("images", picture((200, 260), number)), ("masks", picture((200, 260), 9, 1) // 128)):
            (tmp_path / folder).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / folder / f"{number}.png"), pixels)
    crop = v2.RandomCrop(80, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    types = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True)
    transforms = [v2.RandomResize(50, 120), v2.RandomHorizontalFlip(), crop, types, NORMALIZE, v2.ToPureTensor()]
    settings = {"masks": tmp_path / "masks", "val": None, "num_workers": 0, "image_size": 80}
    (images, masks), expected = (
        tuple(SegmentationDataModule(images=tmp_path / "images", train_transforms=own, **settings).batch_at(0, 0))
        for own in (fuse(transforms), transforms)
    )
    assert "unchanged" not in repr(fuse(transforms))
    assert distance(images, expected[0]) < 0.03
    assert (masks != expected[1]).float().mean() < 0.04
    assert torch.equal(masks == 255, expected[1] == 255)


@pytest.mark.parametrize("split", ["train", "val"])
def test_classification_is_what_it_is_unfused(tmp_path, split):
    for number in range(8):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / f"{number % 2}/{number}.jpg"), picture((200, 260), number))
    batches = []
    for wrap in (fuse, list):
        transforms = {
            "train_transforms": wrap(PIPELINES["classification"]),
            "eval_transforms": wrap(PIPELINES["center"]),
        }
        module = ImageClassificationDataModule(tmp_path, val=0.5, num_workers=0, image_size=48, **transforms)
        batches.append(next(iter(module.loader(split))))
    assert distance(batches[0].images, batches[1].images) < 0.05


def test_yaml(annotations, tmp_path):
    steps = [
        {"class_path": "torchvision.transforms.v2.RandomResizedCrop", "init_args": {"size": 32}},
        {"class_path": "albumentations.HorizontalFlip"},
    ]
    fused = {"class_path": "lightning_data_kit.fuse", "init_args": {"transforms": steps}}
    data = {"annotations": str(annotations), "val": None, "num_workers": 0, "batch_size": 8, "train_transforms": fused}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": data}))
    loaded = config.datamodule(argparse.Namespace(configs=[tmp_path / "run.yaml"], config=[], data=None, flags=[]))
    expected = module_of(annotations, fuse([v2.RandomResizedCrop(32), A.HorizontalFlip()]))
    assert repr(loaded.train_transforms) == repr(expected.train_transforms)
    assert torch.equal(loaded.batch_at(0, 0).images, expected.batch_at(0, 0).images)


def test_the_successor_of_albumentations_is_left_unchanged(monkeypatch):
    monkeypatch.delattr(A.BasicTransform, "should_apply")
    assert "unchanged  HorizontalFlip (AlbumentationsX" in repr(fuse([A.HorizontalFlip()]))
