"""Pictures whose red tells their class, and whose green tells them apart."""

import io

import numpy as np
import PIL.Image
import torch

from lightning_data_kit import ImageClassificationDataModule

CLASSES = ["bird", "cat", "dog"]


def picture(label, number):
    image = np.zeros((20 + number % 3, 24, 3), np.uint8)
    image[...] = 40 + 80 * label, number, 0
    image[..., 2] = np.random.default_rng([label, number]).integers(0, 256, image.shape[:2])
    return image


def png(label, number):
    PIL.Image.fromarray(picture(label, number)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path, label, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(label, number))


def class_folders(root, names=CLASSES, each=10, first=0):
    for label, name in enumerate(names):
        for number in range(first, first + each):
            write(root / name / f"{number}.png", label, number)
    return root


def module(data, *arguments, **options):
    return ImageClassificationDataModule(data, *arguments, **{"image_size": 16, "num_workers": 0, **options})


def shown_classes(images):
    """Return each image's class by its pixels, which for a mixture is a fraction."""
    return (images[:, 0].mean((1, 2)) * 255 - 40) / 80


def labels_by_name(dm, split="train"):
    return {name: label.tolist() for it in dm.loader(split) for name, label in zip(it.names, it.labels, strict=True)}


def assert_labels_fit(dm, *splits):
    for split in splits or ("train", "val"):
        batches = list(dm.loader(split))
        assert batches
        for images, labels in batches:
            assert labels.dtype == torch.int64 and torch.equal(shown_classes(images).round().long(), labels)
