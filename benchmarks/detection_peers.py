"""Other ways to load a detection batch, each tuned as its own docs advise, with the same augmentation as the kit.

All of them letterbox, flip, zoom, shift and change brightness and contrast, and end in float32 [B, 3, S, S] images
with a list of box targets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import albumentations as A
import cv2
import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

CPU = torch.device("cpu")
SCALE, SHIFT, COLOR = (0.8, 1.2), 0.1, 0.2


@dataclass
class Work:
    """The images and the settings that every contender gets."""

    paths: list[str]
    boxes: list[np.ndarray]
    labels: list[np.ndarray]
    sizes: list[tuple[int, int]]
    size: int
    batch_size: int
    workers: int

    def share(self, rank: int, ranks: int) -> "Work":
        stop = len(self.paths) // ranks * ranks
        lists = {name: getattr(self, name)[rank:stop:ranks] for name in ("paths", "boxes", "labels", "sizes")}
        return replace(self, **lists)


def albumentations_list(size: int) -> list:
    """Shrink first and stay in uint8, as its performance guide says."""
    return [
        A.LongestMaxSize(size),
        A.RandomBrightnessContrast(COLOR, COLOR, p=1),
        A.PadIfNeeded(size, size),
        A.HorizontalFlip(),
        A.Affine(scale=SCALE, translate_percent=(-SHIFT, SHIFT), keep_ratio=True, p=1),
    ]


def v2_list(size: int) -> list:
    """Stay in uint8, as its performance guide says."""
    return [
        v2.Resize(None, max_size=size),
        v2.ColorJitter(COLOR, COLOR),
        v2.CenterCrop(size),  # which pads
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(0, (SHIFT, SHIFT), SCALE, interpolation=v2.InterpolationMode.BILINEAR),
        v2.ClampBoundingBoxes(),
        v2.SanitizeBoundingBoxes(),
    ]


def ssd_list(size: int) -> list:
    """The transforms of torchvision's SSD preset, and the resize that its model does."""
    return [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill=(123, 117, 104)),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.Resize((size, size)),
        v2.SanitizeBoundingBoxes(),
    ]


class _WithAlbumentations(Dataset):
    def __init__(self, work: Work, augment: bool = True) -> None:
        self.work = work
        plain = [A.LongestMaxSize(work.size), A.PadIfNeeded(work.size, work.size)]
        self.transform = A.Compose(
            albumentations_list(work.size) if augment else plain, A.BboxParams("pascal_voc", clip=True)
        )

    def __len__(self) -> int:
        return len(self.work.paths)

    def __getitem__(self, index: int):
        image = cv2.imread(self.work.paths[index], cv2.IMREAD_COLOR_RGB)
        out = self.transform(image=image, bboxes=np.column_stack([self.work.boxes[index], self.work.labels[index]]))
        return torch.from_numpy(out["image"]).permute(2, 0, 1), out["bboxes"].reshape(-1, 5).astype(np.float32)


class _WithV2(_WithAlbumentations):
    def __init__(self, work: Work, transforms: list) -> None:
        self.work, self.transform = work, v2.Compose(transforms)

    def __getitem__(self, index: int):
        image = tv_tensors.Image(torchvision.io.decode_image(self.work.paths[index], "RGB"))
        boxes = tv_tensors.BoundingBoxes(self.work.boxes[index], format="XYXY", canvas_size=image.shape[-2:])
        image, target = self.transform(image, {"boxes": boxes, "labels": torch.from_numpy(self.work.labels[index])})
        rows = np.column_stack([target["boxes"].numpy(), target["labels"].numpy()]).astype(np.float32)
        return image.as_subclass(torch.Tensor), rows


def _collate(samples):
    """Stack straight into shared memory. Boxes travel as arrays, which need no shared segment each."""
    images, rows = zip(*samples, strict=True)
    return torch.utils.data.default_collate(images), _Rows(rows)


class _Rows:
    def __init__(self, rows) -> None:
        self.rows = rows


def _targets(rows) -> list[dict]:
    return [{"boxes": own[:, :4], "labels": own[:, 4].long()} for own in map(torch.as_tensor, rows)]


def _as_float(images: torch.Tensor) -> torch.Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def _one_thread(_: int) -> None:
    cv2.setNumThreads(0)


def _data_loader(dataset: _WithAlbumentations, device: torch.device = CPU):
    """Workers that last, with one OpenCV thread each. uint8 crosses to the main process, which is faster than float."""
    work = dataset.work
    options = {"persistent_workers": work.workers > 0, "worker_init_fn": _one_thread, "collate_fn": _collate}
    loader = DataLoader(
        dataset, work.batch_size, shuffle=True, num_workers=work.workers, pin_memory=device != CPU, **options
    )
    return lambda: ((_as_float(images.to(device, non_blocking=True)), _targets(rows.rows)) for images, rows in loader)


def with_albumentations(work: Work, augment: bool = True, device: torch.device = CPU):
    return _data_loader(_WithAlbumentations(work, augment), device)


def with_v2(work: Work, transforms: list):
    return _data_loader(_WithV2(work, transforms))


def with_spdl(work: Work):
    """SPDL's threads, around the albumentations pipeline, whose OpenCV calls release the GIL."""
    from spdl.pipeline import PipelineBuilder

    datasets = [_WithAlbumentations(work) for _ in range(max(work.workers, 1))]  # a Compose is not thread-safe
    threads = len(datasets)

    def load(indices):
        dataset = datasets.pop()
        images, rows = zip(*(dataset[index] for index in indices), strict=True)
        datasets.append(dataset)
        return _as_float(torch.stack(images)), _targets(rows)

    def epoch() -> Iterator:
        batches = [batch.tolist() for batch in torch.randperm(len(work.paths)).split(work.batch_size)]
        builder = PipelineBuilder().add_source(batches).pipe(load, concurrency=threads).add_sink(4)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def with_dali(work: Work):
    """DALI's CPU operators. Its warp is slow there, so one resize zooms and one crop shifts, pads and converts."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.types import INT32

    size, sizes = work.size, np.array(work.sizes, np.float32)[:, ::-1]

    @pipeline_def(batch_size=work.batch_size, num_threads=max(work.workers, 1), device_id=None, exec_dynamic=True)
    def graph():
        files, ids = fn.readers.file(files=work.paths, labels=list(range(len(work.paths))), shuffle_after_epoch=True)
        side, flip = size * fn.random.uniform(range=SCALE), fn.random.coin_flip()
        images = fn.resize(fn.decoders.image(files), resize_longer=side, antialias=False)
        brightness, contrast = (fn.random.uniform(range=(1 - COLOR, 1 + COLOR)) for _ in range(2))
        images = fn.brightness_contrast(images, brightness=brightness, contrast=contrast)
        shape = images.shape()
        start = (fn.stack(shape[1], shape[0]) - size) / 2 + size * fn.random.uniform(range=(-SHIFT, SHIFT), shape=2)
        images = fn.slice(images, start=fn.cast(start, dtype=INT32), shape=(size, size), out_of_bounds_policy="pad")
        return fn.crop_mirror_normalize(images, mirror=flip, std=255.0, output_layout="CHW"), ids, side, start, flip

    pipeline = graph()

    def epoch() -> Iterator:
        for _ in range(-(-len(work.paths) // work.batch_size)):
            images, *draws = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())  # without a copy
            rows = []
            for (index,), side, start, flip in zip(*(draw.tolist() for draw in draws), strict=True):
                boxes = (work.boxes[index] * (side / sizes[index].max()) - start * 2).clip(0, size)
                if flip:
                    boxes[:, [0, 2]] = size - boxes[:, [2, 0]]
                rows.append(np.column_stack([boxes, work.labels[index]])[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)])
            yield images, _targets(rows)

    return epoch
