"""Generated data for every kind and target, and the DataModules over it."""

import json

import numpy as np
import pandas as pd
import PIL.Image
import torch
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

import lightning_data_kit as ldk
from tests import kinds

TARGETS = ["masks", "keypoints", "rotated_boxes"]
COUNT = kinds.SAMPLES


def write_data(folder):
    kinds.write_data(folder)
    rng = np.random.default_rng(0)
    (folder / "masks").mkdir()
    images, objects = [], []
    for number, path in enumerate(sorted((folder / "images").iterdir())):
        with PIL.Image.open(path) as picture:
            width, height = picture.size
        PIL.Image.fromarray(rng.integers(0, 2, (height, width), np.uint8)).save(folder / f"masks/{path.stem}.png")
        images.append({"id": number, "file_name": f"images/{path.name}", "width": width, "height": height})
        for x, y in (rng.random((number % 4, 2)) * [width - 12, height - 10]).round().tolist():
            shapes = {"bbox": [x, y, 12, 10], "segmentation": [[x, y, x + 12, y + 2, x + 5, y + 10]]}
            shapes["keypoints"] = [x + 3, y + 3, 2, x + 8, y + 3, 2]
            objects.append({"id": len(objects) + 1, "image_id": number, "category_id": 1, **shapes})
    categories = [{"id": 1, "name": "face", "keypoints": ["left_eye", "right_eye"]}]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    days = pd.DataFrame({"day": np.tile(np.arange(40), 2), "shop": np.repeat(["a", "b"], 40), "sold": rng.random(80)})
    days.assign(weather=["sun", "rain"] * 40).to_csv(folder / "days.csv", index=False)
    return folder


class Scenes:
    """Samples with each kind of field, and a plain value for each box."""

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        rng, count = np.random.default_rng(index), 1 + index % 3
        image, after = rng.integers(0, 256, (2, 40, 48, 3), np.uint8)
        boxes = np.array([[2, 2, 9, 9], [15, 12, 30, 28], [34, 20, 46, 38]], np.float32)[:count]
        objects = {"boxes": boxes, "labels": np.arange(count), "keypoints": boxes.reshape(count, 2, 2)}
        return {"image": image, "after": after, "depth": rng.random((40, 48), np.float32), **objects}


class ScenesDataModule(ldk.ImageDataModule):
    def read(self, data):
        return Scenes()


class Numbered:
    """Large samples that are filled with their number."""

    def __init__(self, length=COUNT, size=1 << 14):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), float(index)), index


def unchanged(sample):
    return sample


def own_collate(samples):
    return {"x": torch.stack([x for x, _ in samples]), "as_array": np.stack([x.numpy() for x, _ in samples])}


def of_kind(kind, **own):
    return lambda folder, **arguments: kinds.make(kind, folder, **own | arguments)


def of_class(module, data=None, **own):
    def make(folder, **arguments):
        given = {"global_batch_size": 6, "num_workers": 1, **own, **arguments}
        if data is None:
            return module(images=folder / "images", masks=folder / "masks", **given)
        return module(folder / data if isinstance(data, str) else data, **given)

    return make


def parts(folder, **arguments):
    halves = [ldk.Part(half) for _, half in pd.read_csv(folder / "rows.csv").groupby(np.arange(COUNT) < 15)]
    return ldk.TabularDataModule(halves, "odd", global_batch_size=6, **arguments)


def combined(folder, **arguments):
    members = {kind: kinds.make(kind, folder, **arguments) for kind in ("detection", "text", "dataset")}
    return ldk.CombinedDataModule(members)


def moving():
    return v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop(20), v2.Pad(2)])


SERIES = {"time": "day", "target": "sold", "series": "shop", "history": 4, "horizon": 2, "known": ["weather"]}
FIELDS = {"fields": {"after": "image", "depth": "dense"}, "image_size": 32, "normalize": "imagenet"}
instances = of_class(ldk.DetectionDataModule, "coco.json", targets=TARGETS, image_size=40, normalize="imagenet")

MODULES = {
    **{kind: of_kind(kind) for kind in kinds.KINDS},
    "views": of_kind("classification", views=2, train_transforms=ldk.Augment(hflip=0.5)),
    "mixed labels": of_kind("classification", train_transforms=ldk.Augment(mixup=1)),
    "instances": instances,
    "detection tiles": of_class(ldk.DetectionDataModule, "coco.json", tiles=ldk.Tiles(40), global_batch_size=16),
    "binary masks": of_class(ldk.SegmentationDataModule, task="binary", image_size=144),  # 3x: no ties in rounding
    "mask tiles": of_class(ldk.SegmentationDataModule, num_classes=2, tiles=ldk.Tiles(40), global_batch_size=16),
    "shards": of_class(ldk.ShardDataModule, "shards", image_size=16),
    "fields": of_class(ScenesDataModule, "images", **FIELDS),
    "one-hot table": of_kind("tabular", encode="one_hot", num_workers=0),
    "transformed table": of_kind("tabular", train_transforms=unchanged),
    "transformed text": of_kind("text", train_transforms=unchanged),
    "time series": of_class(ldk.TimeSeriesDataModule, "days.csv", **SERIES, encode="one_hot", num_workers=0),
    "large samples": of_class(ldk.DatasetDataModule, Numbered()),
    "own collate": of_class(ldk.DatasetDataModule, Numbered(), collate_fn=own_collate),
    "tensors": of_class(ldk.DatasetDataModule, TensorDataset(torch.rand(COUNT, 1 << 14)), num_workers=0),
    "parts": parts,
    "combined": combined,
}

WITH_V2 = ("classification", "views", "detection", "instances", "segmentation", "binary masks", "fields")
