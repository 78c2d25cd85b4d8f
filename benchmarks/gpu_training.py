"""Images a second of ResNet-50 and Faster R-CNN in a Trainer, for `benchmarks.gpu`.

The DataLoader has pinned memory and lasting workers. It decodes with torchvision, transforms uint8 images, and leaves
the conversion to the GPU. Each contender's first epoch is not timed, and the pauses between later ones are.
"""

import gc
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.timing import report
from lightning_data_kit import Augment, DetectionDataModule, ImageClassificationDataModule

LIMIT = "ready-made batches"
GOAL = 0.95
SECONDS_AN_EPOCH = 4
TIMED_EPOCHS = 2
IMAGES_A_WORKER = 400  # a second, about; it keeps a DataLoader's epoch short on a machine with few cores


def decoded(path: str) -> torch.Tensor:
    return torchvision.io.decode_image(torchvision.io.read_file(path))


def with_boxes_apart(samples):
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


class Pictures:
    """The DataLoader's dataset."""

    def __init__(self, task, table: Path) -> None:
        rows = pd.read_csv(table)
        self.task, self.transform = task, task.transform()
        self.boxes = rows[["xmin", "ymin", "xmax", "ymax"]].to_numpy("float32")
        self.files = [(str(table.parent / name), own) for name, own in rows.groupby("filename").indices.items()]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int):
        path, rows = self.files[index]
        return self.task.sample(self.transform, decoded(path), self.boxes[rows])


@dataclass
class Classification:
    side: int = 224
    batch_size: int = 128
    title = "ResNet-50"
    collate = None

    def network(self):
        return torchvision.models.resnet50()

    def loss(self, network, images, labels):
        return torch.nn.functional.cross_entropy(network(images.contiguous(memory_format=torch.channels_last)), labels)

    def datamodule(self, table: Path, **arguments):
        labels = table.with_name("labels.csv")
        pd.read_csv(table).drop_duplicates("filename")[["filename", "class"]].to_csv(labels, index=False)
        augment = Augment(crop=(0.08, 1.0), hflip=0.5)
        return ImageClassificationDataModule(labels, target="class", train_transforms=augment, **arguments)

    def transform(self):
        return v2.Compose([v2.RandomResizedCrop(self.side), v2.RandomHorizontalFlip()])

    def sample(self, transform, image, boxes):
        return transform(image), len(boxes)


@dataclass
class Detection:
    side: int = 512
    batch_size: int = 16
    title = "Faster R-CNN"
    collate = staticmethod(with_boxes_apart)

    def network(self):
        sizes = {"min_size": self.side, "max_size": self.side, "box_batch_size_per_image": self.side}
        return torchvision.models.detection.fasterrcnn_resnet50_fpn(num_classes=4, weights_backbone=None, **sizes)

    def loss(self, network, images, targets):
        return sum(network(list(images), targets).values())

    def datamodule(self, table: Path, **arguments):
        return DetectionDataModule(table, resize="stretch", train_transforms=Augment(hflip=0.5), **arguments)

    def transform(self):
        return v2.Compose([v2.Resize((self.side, self.side)), v2.RandomHorizontalFlip()])

    def sample(self, transform, image, boxes):
        image, boxes = transform(image, tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]))
        return image, {"boxes": boxes.as_subclass(torch.Tensor), "labels": torch.ones(len(boxes), dtype=torch.int64)}


TASKS = {"ResNet-50": Classification, "detector": Detection}


class Timed(pl.LightningModule):
    """Notes when each epoch has ended on the device, and keeps one batch."""

    def __init__(self, task, gpu) -> None:
        super().__init__()
        self.task, self.gpu, self.network = task, gpu, task.network().to(memory_format=torch.channels_last)

    def on_fit_start(self):
        self.images, self.ends = 0, []

    def training_step(self, batch):
        images, targets = batch
        self.batch = images / 255 if images.dtype == torch.uint8 else images, targets
        self.images += len(images)
        return self.task.loss(self.network, *self.batch)

    def on_train_epoch_end(self):
        self.gpu.synchronize()
        self.ends.append((self.images, time.perf_counter()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0, momentum=0.9)  # a detector's work depends on its weights

    def rate(self, data, epochs: int = TIMED_EPOCHS) -> float:
        """Train on a DataModule or a loader, and return the images a second after the first epoch."""
        gc.collect()  # or a DataLoader's worker might collect a CUDA tensor, and fail
        self.gpu.trainer(max_epochs=1 + epochs, precision=self.gpu.mixed_precision, benchmark=True).fit(self, data)
        (first, start), (last, end) = self.ends[0], self.ends[-1]
        return (last - first) / (end - start)


class Repeated:
    """Gives one batch for a whole epoch. A list would be taken for several loaders."""

    def __init__(self, batch, steps: int) -> None:
        self.batches = [batch] * steps

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def linked(table: Path, folder: Path, count: int) -> Path:
    """Write a table of the boxes of this many links to a table's pictures."""
    pictures = list(pd.read_csv(table).groupby("filename"))
    rows = []
    folder.mkdir()
    for number in range(count):
        name, own = pictures[number % len(pictures)]
        (folder / f"{number}.jpg").hardlink_to(table.parent / "images" / Path(name).name)
        rows.append(own.assign(filename=f"{number}.jpg"))
    pd.concat(rows).to_csv(folder / "boxes.csv", index=False)
    return folder / "boxes.csv"


def compare(task, gpu, pictures: Path, workers: int, is_tiny: bool) -> None:
    """Print each contender's rate, in epochs whose length follows the speed of this GPU."""
    model, epochs = Timed(task, gpu), 1 if is_tiny else TIMED_EPOCHS
    shared = {"batch_size": task.batch_size, "num_workers": workers, "drop_last": True}

    def ours(table: Path, cache):
        return task.datamodule(table, image_size=task.side, val=None, cache=cache, **shared)

    with tempfile.TemporaryDirectory(dir=pictures.parent.parent) as folder:
        model.rate(ours(linked(pictures, Path(folder, "few"), task.batch_size), False), 1)
        ready = model.batch
        pace = 0 if is_tiny else min(model.rate(Repeated(ready, 5), 1), IMAGES_A_WORKER * workers)
        steps = max(round(SECONDS_AN_EPOCH * pace / task.batch_size), 1)
        table = linked(pictures, Path(folder, "all"), steps * task.batch_size)
        tuned = {"shuffle": True, "pin_memory": True, "persistent_workers": True, "collate_fn": task.collate}
        contenders = {
            "kit, no cache": lambda: ours(table, False),
            "kit, later epochs": lambda: ours(table, "auto"),
            "DataLoader + v2": lambda: DataLoader(Pictures(task, table), **tuned, **shared),
            LIMIT: lambda: Repeated(ready, steps),
        }
        rates = {name: model.rate(make(), epochs) for name, make in contenders.items()}
    gc.collect()  # stops the DataLoader's workers
    report(f"{task.title}: {task.side} px, {steps} batches of {task.batch_size}", rates, "images/s", limits=(LIMIT,))
    for name in ("kit, no cache", "kit, later epochs"):
        share = rates[name] / rates[LIMIT]
        print(
            f"  {name}: {share:.1%} of {LIMIT}, which {'meets' if share >= GOAL else 'misses'} the goal of {GOAL:.0%}"
        )
