"""Small data for every kind of DataModule, and the configurations whose results are pinned.

The data follows from arithmetic and is stored without compression, so its bytes depend on no library's release.
"""

import contextlib
import functools
import json
import os
import tarfile
from unittest import mock

import albumentations as A
import numpy as np
import torch
from torchvision.transforms import v2

import lightning_data_kit as ldk
from lightning_data_kit.tabular import orders
from tests.tars import encoded, write_tar

SAMPLES = 24
GEOMETRY = {"hflip": 0.5, "vflip": 0.3, "scale": (0.7, 1.3), "translate": 0.1, "rotate": 20}
COLOUR = {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3, "hue": 0.1}


def picture(number, zoom=1):
    """Return an image that no flip or turn leaves alike, its mask, and the boxes of its one to three objects."""
    height, width = zoom * (40 + number % 3 * 8), zoom * (64 - number % 4 * 8)
    y, x = np.mgrid[:height, :width]
    image = np.dstack([x * 200 // width, y * 150 // height, np.full_like(x, number * 37 % 256)]).astype(np.uint8)
    mask, boxes = np.zeros((height, width), np.uint8), []
    for index in range(1 + number % 3):
        left, top = (number * 5 + index * 11) % 24, (number * 3 + index * 7) % 24
        boxes.append([zoom * side for side in (left, top, left + 14, top + 11)])
        inside = np.s_[boxes[-1][1] : boxes[-1][3], boxes[-1][0] : boxes[-1][2]]
        image[inside], mask[inside] = (250, 90 * index, 30), 1 + index % 2
    return image, mask, boxes


def png(array):
    return encoded(array, compress_level=0)


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


def write_pictures(folder):
    for name in ("images", "masks", "photos"):
        (folder / name).mkdir()
    tables = {name: ["filename,class,xmin,ymin,xmax,ymax"] for name in ("images", "photos")}
    pairs, labelled = [], []
    for number in range(SAMPLES):
        image, mask, boxes = picture(number)
        (folder / f"images/{number:02d}.png").write_bytes(png(image))
        (folder / f"masks/{number:02d}.png").write_bytes(png(mask))
        photo = encoded(picture(number, zoom=4)[0], "JPEG", quality=95, subsampling=0)
        (folder / f"photos/{number:02d}.jpg").write_bytes(photo)
        for index, box in enumerate(boxes):
            label = ("cat", "ant", "bee")[(number + index) % 3]
            for name, suffix, zoom in (("images", "png", 1), ("photos", "jpg", 4)):
                corners = ",".join(str(zoom * side) for side in box)
                tables[name].append(f"{name}/{number:02d}.{suffix},{label},{corners}")
        pairs += [(f"{number:02d}.png", png(image)), (f"{number:02d}.mask.png", png(mask))]
        labelled += [(f"{number:02d}.png", png(image)), (f"{number:02d}.cls", str(number % 3).encode())]
    for name, lines in tables.items():
        write_lines(folder / f"{name}.csv", lines)
    for name, members in (("pairs", pairs), ("labelled", labelled)):
        write_tar(folder / name / "0.tar", members[:30])
        write_tar(folder / name / "1.tar", members[30:])
    dot = png(np.zeros((2, 2, 3), np.uint8))
    for shard in range(30):
        write_tar(folder / f"many/{shard:02d}.tar", [(f"{shard:02d}_{row:02d}.png", dot) for row in range(20 + shard)])


def write_large_shards(folder):
    """Write enough bytes for splits to hold out whole runs. Nearly all of them are holes in the files."""
    folder.mkdir()
    dot, hole = png(np.zeros((2, 2, 3), np.uint8)), 1 << 19
    for shard in range(4):
        with (folder / f"{shard}.tar").open("wb") as file:
            for row in range(130):
                for suffix, size, data in (("png", len(dot), dot), ("bin", hole, b"")):
                    member = tarfile.TarInfo(f"{shard}_{row:03d}.{suffix}")
                    member.size = size
                    file.write(member.tobuf() + data)
                    file.seek(size + -size % tarfile.BLOCKSIZE - len(data), os.SEEK_CUR)
            file.write(bytes(2 * tarfile.BLOCKSIZE))


def sentence(number):
    return " ".join(f"word{(number + place * place) % 13}" for place in range(2 + number * 5 % 9))


def write_data(folder):
    write_pictures(folder)
    write_large_shards(folder / "large")
    for name, count in (("rows", 40), ("long", 900)):
        rows = [
            f"{n * 37 % 101 / 8},{n * n % 53 if n % 7 else ''},{'xyz'[n * n % 5 % 3]},u{n // 3},"
            + ("yes" if n % 3 else "no")
            for n in range(count)
        ]
        write_lines(folder / f"{name}.csv", ["size,age,town,user,bought", *rows])
    write_lines(
        folder / "texts.csv", ["words,mood", *(f"{sentence(n)},{'up' if n % 3 else 'down'}" for n in range(40))]
    )
    write_lines(folder / "words.txt", map(sentence, range(40)))
    write_lines(folder / "events.jsonl", (json.dumps({"id": number, "x": number / 8}) for number in range(40)))
    return folder


class Points:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        image, _, boxes = picture(index)
        return {"image": image, "keypoints": np.array(boxes[0], np.float32).reshape(2, 2)}


class PointsDataModule(ldk.ImageDataModule):
    def read(self, data):
        return Points()


class Numbered:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index, "x": torch.tensor([index % 100 / 8, 1.0])}


class Named(Numbered):
    def __init__(self, length):
        super().__init__(length)
        self.names = [f"user{index // 2}/{index}" for index in range(length)]
        self.labels = [int(index % 4 == 0) for index in range(length)]


def noisy(sample):
    return {**sample, "x": sample["x"] + torch.rand(()) + np.random.rand()}  # noqa: NPY002


class NumberedDataModule(ldk.DataModule):
    def read(self, data):
        return Numbered(data)

    def augment(self, sample, rng):
        return {**sample, "x": sample["x"] + rng.random()}

    def augment_batch(self, batch, generator):
        return {**batch, "x": batch["x"] + torch.rand((), generator=generator)}


class NamedDataModule(ldk.DataModule):
    def read(self, data):
        return Named(data)


def events(path):
    yield from map(json.loads, path.read_text().splitlines())


def detection(folder, table="images.csv", **arguments):
    return ldk.DetectionDataModule(folder / table, **{"image_size": 32, **arguments})


def segmentation(folder, **arguments):
    return ldk.SegmentationDataModule(folder / "pairs", image_size=32, num_classes=3, **arguments)


def mask_folders(folder, **arguments):
    return ldk.SegmentationDataModule(images=folder / "images", masks=folder / "masks", image_size=32, **arguments)


def shards(folder, name="labelled", **arguments):
    return ldk.ShardDataModule(folder / name, **{"image_size": 32, **arguments})


def keypoints(folder, **arguments):
    return PointsDataModule("points", image_size=32, **arguments)


def table(folder, name="rows.csv", target="bought", **arguments):
    return ldk.TabularDataModule(folder / name, target, drop=["user"], **arguments)


def text(folder, **arguments):
    return ldk.TextDataModule(folder / "texts.csv", text="words", target="mood", **arguments)


def text_by_tokens(folder, global_batch_size, **arguments):
    return text(folder, max_tokens=20, **arguments)


def language_model(folder, **arguments):
    return ldk.LanguageModelDataModule(folder / "words.txt", sequence_length=5, **arguments)


def dataset(folder, **arguments):
    return ldk.DatasetDataModule(Numbered(40), **arguments)


def stream(folder, **arguments):
    return ldk.StreamDataModule(functools.partial(events, folder / "events.jsonl"), buffer_size=8, **arguments)


def subclass(folder, length=40, **arguments):
    return NumberedDataModule(length, **arguments)


def named(folder, **arguments):
    return NamedDataModule(40, **arguments)


def albumentations():
    return [A.HorizontalFlip(), A.RandomCrop(36, 36), A.Affine(rotate=(-20, 20)), A.RandomBrightnessContrast()]


def torchvision():
    return [v2.RandomHorizontalFlip(), v2.RandomCrop(36), v2.ColorJitter(0.3, 0.3)]


def augmented(build, **settings):
    return build, {"train_transforms": ldk.Augment(**settings)}


# One for each way of ordering an epoch. Their checkpoint states are pinned too.
KINDS = {
    "detection": augmented(detection, **GEOMETRY, **COLOUR),
    "segmentation_shards": augmented(segmentation, hflip=0.5, crop=(0.4, 1.0), rotate=10),
    "segmentation_folders": augmented(mask_folders, **GEOMETRY),
    "shards": (shards, {"extra_keys": ["cls"], "normalize": "imagenet", "train_transforms": ldk.Augment(hflip=0.5)}),
    "shard_runs": (shards, {"name": "many", "image_size": 2, "global_batch_size": 24}),
    "keypoints": augmented(keypoints, **GEOMETRY, keypoint_pairs=[(0, 1)]),
    "table": (table, {"test": 0.1}),
    "table_small_shuffle": (table, {"name": "long.csv", "global_batch_size": 96}),
    "table_on_disk": (table, {"name": "long.csv", "global_batch_size": 96}),
    "text": (text, {}),
    "text_max_tokens": (text_by_tokens, {}),
    "language_model": (language_model, {}),
    "dataset": (dataset, {"train_transforms": noisy}),
    "stream": (stream, {"train_transforms": noisy}),
    "subclass": (subclass, {"train_transforms": noisy}),
}

CASES = {
    **KINDS,
    "detection_jpeg": (detection, {"table": "photos.csv", "train_transforms": ldk.Augment(crop=(0.3, 1.0))}),
    "detection_mosaic": augmented(detection, mosaic=0.7, hflip=0.5, scale=(0.8, 1.2), min_visibility=0.2),
    "detection_mixup": augmented(detection, mosaic=0.5, mixup=0.6, mix_until=1, brightness=0.2),
    "detection_multi_scale": (detection, {"image_size": 64, "train_transforms": ldk.Augment(multi_scale=(0.5, 1.5))}),
    "detection_albumentations": (detection, {"train_transforms": albumentations()}),
    "detection_v2": (detection, {"train_transforms": torchvision()}),
    "detection_batch_v2": (detection, {"batch_transforms": v2.RandomHorizontalFlip()}),
    "detection_grouped": (detection, {"image_size": None, "aspect_grouping": True, "target_format": "cxcywh"}),
    "detection_repeated": (detection, {"repeat_threshold": 0.9}),
    "segmentation_mosaic": augmented(segmentation, mosaic=1, hflip=0.5),
    "segmentation_albumentations": (segmentation, {"train_transforms": albumentations()}),
    "segmentation_v2": (mask_folders, {"train_transforms": torchvision()}),
    "shard_split_in_runs": (shards, {"name": "large", "image_size": 2, "global_batch_size": 24}),
    "keypoints_albumentations": (keypoints, {"train_transforms": albumentations()}),
    "keypoints_v2": (keypoints, {"train_transforms": torchvision()}),
    "table_regression": (table, {"target": "size", "scale_target": True, "encode": "one_hot", "scale": "robust"}),
    "table_groups": (table, {"group_by": "user"}),
    "table_latest": (table, {"order_by": "size", "shuffle": False}),
    "text_unbucketed": (text, {"bucket": False, "max_length": 6, "bos_token": "<s>"}),
    "stream_keyed": (stream, {"key": "id", "steps_per_epoch": 3}),
    "stratified": (named, {"stratify": True, "test": 0.2, "split_seed": 5}),
    "grouped_folds": (named, {"group_by": r"user\d+", "folds": 4, "fold": 1}),
    "balanced": (named, {"sampler": "balanced", "drop_last": True}),
    "weighted": (subclass, {"sampler": [1 + index % 5 for index in range(40)]}),
}


@contextlib.contextmanager
def case(name, folder):
    """Give a function that builds the case's DataModule."""
    build, arguments = CASES[name]
    with contextlib.ExitStack() as stack:
        if name == "table_on_disk":  # no argument asks for this order, and a table that gets it takes 1 GiB
            stack.enter_context(
                mock.patch.multiple(orders, LARGE_FROM=1000, CELLS_IN_A_BLOCK=100, BLOCKS_IN_A_WINDOW=8)
            )
        yield functools.partial(build, folder, **{"global_batch_size": 6, "num_workers": 0, "seed": 7, **arguments})
