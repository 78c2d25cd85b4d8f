import functools
import shutil
import warnings

import albumentations as A
import cv2
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torchmetrics.detection import MeanAveragePrecision
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, DetectionBatch, DetectionDataModule, ResumeError, toy
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import quiet_trainer

COLORS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Black pictures of several sizes, with a rectangle in each of the three channels. The blue ones are crowds."""
    folder, rng, rows = tmp_path_factory.mktemp("painted"), np.random.default_rng(0), []
    for number in range(24):
        height, width = rng.integers(100, 400, 2)
        image = np.zeros((height, width, 3), np.uint8)
        for channel, color in enumerate(COLORS):
            (x, w), (y, h) = ((rng.integers(side // 2), rng.integers(side // 5, side // 2)) for side in (width, height))
            image[y : y + h, x : x + w, channel] = 255
            rows.append((f"{number:02}.png", color, x, y, x + w, y + h, int(color == "blue")))
        PIL.Image.fromarray(image).save(folder / f"{number:02}.png")
    header = ["image", "label", "x1", "y1", "x2", "y2", "iscrowd"]
    pd.DataFrame(rows, columns=header).to_csv(folder / "boxes.csv", index=False)
    return folder / "boxes.csv"


@pytest.fixture
def make(table):
    return functools.partial(DetectionDataModule, table, classes=COLORS, image_size=96, batch_size=24, num_workers=0)


def first(module, split="train"):
    return next(iter(module.loader(split)))


def crop_left(sample):
    return {**sample, "image": sample["image"][:, 40:], "boxes": sample["boxes"] - (40, 0, 40, 0)}


GEOMETRY = {
    "none": {},
    "own size": {"image_size": None},
    "max_side": {"image_size": None, "max_side": 80},
    "oblong": {"image_size": (60, 150)},
    "upright": {"train_transforms": Augment(hflip=0.5, vflip=0.5, scale=(0.5, 2), translate=0.3, crop=(0.2, 1))},
    "turned": {"train_transforms": Augment(hflip=0.5, rotate=180, scale=(0.7, 1.8), translate=0.3)},
    "albumentations": {"train_transforms": [A.RandomCrop(70, 70), A.HorizontalFlip(), A.RandomRotate90()]},
    "compose": {"train_transforms": A.Compose([A.RandomCrop(70, 70)], A.BboxParams("coco", label_fields=["y"]))},
    "v2": {"train_transforms": v2.Compose([v2.RandomCrop(70), v2.RandomVerticalFlip(), v2.SanitizeBoundingBoxes()])},
    "v2 iou crop": {"train_transforms": [v2.RandomZoomOut(side_range=(1, 1.5)), v2.Resize((90, 120))]},
    "mixed": {"train_transforms": [A.VerticalFlip(), crop_left, v2.RandomHorizontalFlip(), Augment(scale=0.3)]},
    "shrunk first": {"max_side": 120, "train_transforms": crop_left},
    "on the batch": {"batch_transforms": [v2.RandomHorizontalFlip(1), v2.RandomCrop(64)]},
}


@pytest.mark.parametrize("arguments", GEOMETRY.values(), ids=GEOMETRY)
def test_each_box_bounds_its_paint(make, arguments):
    images, targets = first(make(val=None, **arguments))
    checked = 0
    for image, target in zip(images, targets, strict=True):
        assert target["iscrowd"].tolist() == (target["labels"] == 3).tolist()
        assert torch.allclose(target["area"], (target["boxes"][:, 2:] - target["boxes"][:, :2]).prod(dim=1), atol=0.1)
        for channel in range(3):
            x, y, w, h = cv2.boundingRect((image[channel] > 0.4).byte().numpy())
            if min(w, h) > 4:
                (box,) = target["boxes"][target["labels"] == channel + 1].tolist()
                assert box == pytest.approx([x, y, x + w, y + h], abs=2.5 if "rotate" in repr(arguments) else 1.3)
                checked += 1
            elif not w:
                boxes = target["boxes"][target["labels"] == channel + 1]
                assert ((boxes[:, 2:] - boxes[:, :2]).min(dim=1).values < 4).all()
    assert checked > 20


def test_a_batch(make):
    batch = first(make(train_transforms=A.Crop(0, 0, 1, 1), batch_size=4))
    assert isinstance(batch, DetectionBatch)
    assert (batch.images.shape, batch.images.dtype, batch.images.is_contiguous()) == (
        (4, 3, 96, 96),
        torch.float32,
        True,
    )
    assert batch.names == [f"{index:02}.png" for index in batch.ids]
    assert {name: (value.dtype, value.shape) for name, value in batch.targets[0].items()} == {
        "boxes": (torch.float32, (0, 4)),
        "labels": (torch.int64, (0,)),
        "iscrowd": (torch.int64, (0,)),
        "area": (torch.float32, (0,)),
        "image_id": (torch.int64, ()),
    }
    assert [target["image_id"] for target in batch.targets] == batch.ids.tolist()
    images = first(make()).images
    assert (images.min(), images.max()) == (0, 1)


def test_target_formats(make):
    x1, y1, x2, y2 = first(make(image_size=(50, 100))).targets[0]["boxes"][0].tolist()
    expected = {
        "xywh": [x1, y1, x2 - x1, y2 - y1],
        "cxcywh": [(x1 + x2) / 200, (y1 + y2) / 100, (x2 - x1) / 100, (y2 - y1) / 50],
    }
    for name, box in expected.items():
        assert first(make(image_size=(50, 100), target_format=name)).targets[0]["boxes"][0].tolist() == pytest.approx(
            box
        )


def halve(sample):
    height, width = sample["image"].shape[:2]
    return {
        **sample,
        "image": cv2.resize(sample["image"], (width * 2, height)),
        "boxes": sample["boxes"] * (2, 1, 2, 1),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"image_size": None, "max_side": 90, "target_format": "cxcywh"},
        {"target_format": "xywh", "eval_transforms": Augment(hflip=1)},
        {"eval_transforms": [A.LongestMaxSize(80), A.PadIfNeeded(100, 100), A.HorizontalFlip(p=1)]},
        {"eval_transforms": [v2.Resize((64, 80)), halve]},
    ],
)
def test_to_original(make, table, arguments):
    rows = pd.read_csv(table).set_index("image")[["x1", "y1", "x2", "y2"]]
    module = make(predict=table.parent, **arguments)
    batch = first(module, "val")
    for name, boxes in zip(batch.names, batch.to_original([t["boxes"] for t in batch.targets]), strict=True):
        assert np.allclose(boxes, rows.loc[name], atol=0.02)
    unlabeled = first(module, "predict")
    assert np.allclose(unlabeled.matrix(batch.ids[0]), batch.matrix(0), atol=1e-3)
    assert batch.to_original([{"boxes": torch.zeros(0, 4), "scores": 1}] * len(batch.ids))[0]["scores"] == 1


def test_there_is_no_silently_wrong_way_back(make):
    batch = first(make(train_transforms=A.RandomCrop(50, 50)))
    with pytest.raises(DataError, match="Cannot map back"):
        batch.to_original(batch.targets)


def scale_by_hand(sample):
    return {**sample, "image": sample["image"] / 127.5 - 1}


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    "transforms",
    [
        A.Compose([A.Normalize(), ToTensorV2()]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*IMAGENET)]),
    ],
)
@pytest.mark.parametrize("num_workers", [0, 1])
def test_float_output_is_never_rescaled(make, transforms, num_workers):
    make = functools.partial(make, image_size=None, batch_size=1)
    expected = first(make(normalize="imagenet")).images
    assert torch.allclose(expected, v2.functional.normalize(first(make()).images, *IMAGENET), atol=1e-5)
    own = make(train_transforms=transforms, eval_transforms=transforms, num_workers=num_workers)
    assert torch.allclose(first(own).images, expected, atol=1e-5)
    assert torch.allclose(first(make(train_transforms=A.ToFloat(), normalize=IMAGENET)).images, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_transforms": A.Normalize(), "eval_transforms": A.Normalize(), "normalize": "imagenet"}, "twice"),
        ({"train_transforms": scale_by_hand, "normalize": (0.5, 0.5)}, "twice"),
        ({"train_transforms": A.Compose([A.Normalize(), ToTensorV2()])}, "but eval_transforms does not"),
        ({"train_transforms": scale_by_hand}, "but eval_transforms does not"),
        ({"batch_transforms": v2.Normalize(*IMAGENET)}, "but eval_transforms does not"),
        ({"eval_transforms": A.Normalize(), "train_transforms": Augment()}, "but train_transforms does not"),
        ({"normalize": ([123, 116, 103], [58, 57, 57])}, "values from 0 to 1"),
        ({"eval_transforms": Augment(hflip=0.5)}, "never augmented"),
        ({"train_transforms": lambda sample: sample["image"]}, "must be a dict with an 'image'"),
        ({"train_transforms": lambda sample: {**sample, "boxes": sample["boxes"][:1]}}, "1 boxes but 3"),
        ({"train_transforms": lambda sample: {"image": sample["image"]}}, "lost its 'boxes'"),
        ({"image_size": 0}, "image_size=0"),
        ({"target_format": "yolo"}, "target_format='yolo'"),
    ],
)
def test_what_would_go_silently_wrong_is_refused(make, arguments, message):
    with pytest.raises(DataError, match=message):
        module = make(**arguments)
        first(module), first(module, "val")


def test_albumentations_decisions_are_independent_and_its_box_filters_hold(make):
    module = make(val=None, train_transforms=A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=1))
    plain, flipped = first(make(val=None)), first(module)
    same = [
        (a["boxes"][0, :2] - b["boxes"][0, :2]).abs() < 0.01
        for a, b in zip(plain.targets, flipped.targets, strict=True)
    ]
    assert len({tuple(axes.tolist()) for axes in same}) == 4
    filtered = make(train_transforms=A.Compose([A.HorizontalFlip()], A.BboxParams("pascal_voc", min_area=1e6)))
    assert not any(len(target["boxes"]) for target in first(filtered).targets)


@pytest.mark.parametrize(
    ("transforms", "world_sizes"),
    [
        (Augment(0.5, 0.5, (0.8, 1.2), (0.5, 1), 0.1, 10, 0.2, 0.2, 0.2, 0.1), (2, 3)),
        ([A.Affine(rotate=(-9, 9), p=1), v2.ColorJitter(0.3, 0.3), v2.RandomCrop(30)], (2,)),
    ],
)
def test_the_contract(tmp_path, transforms, world_sizes):
    arguments = {"test": 0.15, "predict": tmp_path / "images", "image_size": 32, "train_transforms": transforms}
    make = functools.partial(DetectionDataModule, toy.shapes(tmp_path, 31, 64), **arguments)
    check_datamodule(make, world_sizes=world_sizes)


class Watcher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.batches, self.transfers = torch.nn.Conv2d(3, 1, 1), [], 0

    def training_step(self, batch):
        self.batches.append(batch)
        self.log("id", batch.ids.float().mean(), on_step=False, on_epoch=True)
        return self.layer(batch.images).mean()

    validation_step = test_step = training_step

    def predict_step(self, batch):
        return batch.names

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.float32)])
def test_only_images_follow_the_precision_and_lightning_knows_the_batch_size(make, precision, dtype):
    model, trainer = Watcher(), quiet_trainer(max_epochs=1, precision=precision)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "You have overridden")  # Lightning's word on any model with such a hook
        trainer.fit(model, make(val=None, batch_size=7))
    assert {(batch.images.dtype, batch.targets[0]["boxes"].dtype) for batch in model.batches} == {
        (dtype, torch.float32)
    }
    assert model.transfers == 4
    assert trainer.callback_metrics["id"] == pytest.approx(11.5)


def test_a_checkpoint_outlives_its_folder(tmp_path):
    make = functools.partial(DetectionDataModule, image_size=32, batch_size=4, num_workers=0)
    table, path = toy.shapes(tmp_path / "old", 20, 48), tmp_path / "a.ckpt"
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Watcher(), make(table, classes=toy.SHAPES[::-1], train_transforms=Augment(hflip=0.5)))
    trainer.save_checkpoint(path)
    assert DetectionDataModule.load_from_checkpoint(path).batch_at(0, 1).names == make(table).batch_at(0, 1).names
    table = shutil.move(tmp_path / "old", tmp_path / "new") / "boxes.csv"

    model = Watcher()
    quiet_trainer(max_epochs=1, limit_val_batches=0).fit(model, make(table), ckpt_path=path)
    assert [batch.names for batch in model.batches] == [make(table).batch_at(0, step).names for step in (1, 2, 3)]

    rows, model = pd.read_csv(table), Watcher()
    circles = make("gone.csv", tmp_path / "new", val=rows[rows["class"] == "circle"])
    quiet_trainer().validate(model, datamodule=circles, ckpt_path=path, verbose=False)
    assert {label for batch in model.batches for t in batch.targets for label in t["labels"].tolist()} == {3}

    module = DetectionDataModule.load_from_checkpoint(path, predict=tmp_path / "new/images")
    assert module.classes == ["__background__", "triangle", "square", "circle"]
    assert quiet_trainer().predict(Watcher(), datamodule=module)[0] == [f"0000{number}.jpg" for number in range(4)]

    with pytest.raises(ResumeError, match="Leave classes out"):
        quiet_trainer().fit(Watcher(), make(table, classes=toy.SHAPES), ckpt_path=path)
    rows.loc[0, "xmin"] += 1
    with pytest.raises(ResumeError, match="the data has changed"):
        quiet_trainer().fit(Watcher(), make(rows, tmp_path / "new"), ckpt_path=path)


def test_repeat_factor_sampling_and_stratifying(table):
    rows = pd.read_csv(table)
    rows = rows[(rows["label"] == "red") | rows["image"].isin(["00.png", "01.png"])]
    make = functools.partial(DetectionDataModule, rows, table.parent, image_size=8, batch_size=99, num_workers=0)
    counts = first(make(val=None, sampler="repeat_factor", repeat_threshold=0.75)).ids.bincount()
    assert counts.tolist() == [3, 3] + [1] * 22
    for stratify, split_seed in ((True, 0), (True, 1), ("label", 2)):
        assert len({0, 1} & set(make(stratify=stratify, split_seed=split_seed).indices("val"))) == 1


def test_aspect_grouping_pads_less_and_resumes_at_another_batch_size(make):
    def spread(module):
        return np.mean([(b.original_sizes[:, 0] / b.original_sizes[:, 1]).log().std() for b in module.loader("train")])

    make = functools.partial(make, val=None, batch_size=4, image_size=8)
    assert spread(make(aspect_grouping=True)) < spread(make()) / 2
    stopped, resumed = make(aspect_grouping=True), make(aspect_grouping=True, batch_size=3)
    seen = first(stopped).ids.tolist()
    resumed.load_state_dict(stopped.state_dict())
    assert sorted(seen + [index for batch in resumed.loader("train") for index in batch.ids.tolist()]) == list(
        range(24)
    )


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_subclasss_hooks(make, table, num_workers):
    class Hooked(DetectionDataModule):
        def augment(self, sample, rng):
            return {**sample, "weights": sample["labels"] / 10}

        def collate(self, samples):
            return super().collate(samples).replace(count=len(samples))

        def augment_batch(self, batch, generator):
            return 1 - batch.images, batch.targets

    batch = first(Hooked(table, image_size=96, batch_size=24, classes=COLORS, num_workers=num_workers))
    assert batch.count == 19
    assert batch.targets[0]["weights"].tolist() == [0.1, 0.2, 0.3]
    assert torch.allclose(batch.images, 1 - first(make(train_transforms=lambda sample: sample)).images)


def test_a_source_of_ones_own():
    class Own(DetectionDataModule):
        def read(self, data):
            return [
                {"image": np.zeros((8, 8, 3), np.uint8), "boxes": [[1, 2, 3, 4]], "labels": [name]} for name in data
            ]

    module = Own(["b", "a"], val=None, shuffle=False, classes=["a", "b"], num_workers=0)
    assert [target["labels"].item() for target in first(module).targets] == [2, 1]


class Scoring(Watcher):
    def __init__(self):
        super().__init__()
        self.precision = MeanAveragePrecision()

    def validation_step(self, batch):
        found = [
            {"boxes": t["boxes"] + t["image_id"] % 5, "labels": t["labels"], "scores": t["area"]} for t in batch.targets
        ]
        self.precision.update(found, batch.targets)

    def on_validation_epoch_end(self):
        self.log("map", self.precision.compute()["map"])


def test_mean_average_precision_is_exact_on_ranks_with_different_numbers_of_images(make):
    def score(devices):
        trainer = quiet_trainer(devices=devices, strategy="ddp" if devices > 1 else "auto")
        return trainer.validate(Scoring(), datamodule=make(val=list(range(7)), batch_size=2), verbose=False)[0]["map"]

    alone = score(1)
    assert 0.3 < alone < 0.95
    assert run_ranks(lambda: score(3), 3, timeout=60) == [pytest.approx(alone)] * 3
