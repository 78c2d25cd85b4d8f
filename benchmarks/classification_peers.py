"""Other ways to load ImageNet's training batches, each tuned as its own docs advise.

All of them end in normalized float32 [B, 3, S, S] images and int64 labels. Each returns a function that gives an epoch.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

MEAN, STD = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255
ERASE = 0.25


@dataclass
class Work:
    """The class folders and the settings that every contender gets. ``heavy`` adds TrivialAugment and erasing."""

    folder: Path
    size: int
    batch_size: int
    workers: int
    heavy: bool


def _normalized(images: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.tensor(values, dtype=torch.float32)[:, None, None] for values in (MEAN, STD))
    return images.float().sub_(mean).div_(std)


def _decoded(path: str) -> torch.Tensor:
    return decode_image(path, "RGB")


def with_v2(work: Work):
    """Workers that last, and uint8 until the batch has crossed to the main process."""
    steps = [v2.RandomResizedCrop(work.size), v2.RandomHorizontalFlip()]
    if work.heavy:
        steps += [
            v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
            v2.RandomErasing(ERASE, value=116),
        ]
    dataset = ImageFolder(work.folder, v2.Compose(steps), loader=_decoded)
    loader = DataLoader(dataset, work.batch_size, True, num_workers=work.workers, persistent_workers=work.workers > 0)
    return lambda: ((_normalized(images), labels) for images, labels in loader)


def with_dali(work: Work):
    """DALI's CPU operators, with the decoder that decodes only the crop."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.auto_aug import trivial_augment

    threads = max(work.workers, 1)

    @pipeline_def(batch_size=work.batch_size, num_threads=threads, device_id=None, enable_conditionals=work.heavy)
    def graph():
        files, labels = fn.readers.file(file_root=str(work.folder), shuffle_after_epoch=True, name="files")
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(images, size=[work.size] * 2, antialias=False)
        if work.heavy:
            images = trivial_augment.trivial_augment_wide(images, fill_value=0)
            sides = fn.random.uniform(range=[0.14, 0.57], shape=2) * fn.random.coin_flip(probability=ERASE)
            corner = fn.random.uniform(range=[0.0, 1.0], shape=2) * (1 - sides)
            images = fn.erase(images, anchor=corner, shape=sides, normalized=True, fill_value=116)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=list(MEAN), std=list(STD)), labels

    pipeline = graph()
    pipeline.build()

    def epoch():
        for _ in range(pipeline.epoch_size("files") // work.batch_size):
            images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())  # without a copy
            yield images, labels[:, 0].long()

    return epoch


def with_ffcv(work: Work):
    """FFCV at its fastest: raw pixels in the page cache, and images that stay channels-last. It first writes them."""
    from ffcv import transforms
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    path, threads = str(work.folder.with_suffix(".beton")), max(work.workers, 1)
    fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
    DatasetWriter(path, fields, num_workers=threads).from_indexed_dataset(ImageFolder(work.folder))
    image = [
        decoders.RandomResizedCropRGBImageDecoder((work.size,) * 2),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(MEAN, STD, np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    label = [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze()]
    pipelines = {"image": image, "label": label}
    return Loader(path, work.batch_size, threads, order=OrderOption.RANDOM, pipelines=pipelines).__iter__
