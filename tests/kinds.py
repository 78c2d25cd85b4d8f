"""Toy data for every ready DataModule, and a way to train on any of them. It needs none of the test tools."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch

import lightning_data_kit as ldk
from lightning_data_kit.engine.content import content_digest
from tests.helpers import Rows, quiet_trainer
from tests.tars import pair_shards

SAMPLES = 30
KINDS = ("classification", "detection", "segmentation", "tabular", "text", "language", "dataset", "stream")


def write_data(folder):
    ldk.toy.shapes(folder, SAMPLES, 48)
    pair_shards(folder / "shards", [SAMPLES - 9, 9])
    numbers = np.arange(SAMPLES)
    words = [" ".join(f"word{word % 7}" for word in range(number, number + 4)) for number in numbers]
    pd.DataFrame({"size": np.sin(numbers), "words": words, "odd": numbers % 2}).to_csv(folder / "rows.csv", index=False)
    names = [f"{number:05d}.jpg" for number in numbers]
    pd.DataFrame({"image": names, "label": numbers % 2}).to_csv(folder / "classes.csv", index=False)
    (folder / "words.txt").write_text("\n".join(words))
    return folder


def rows():
    yield from map(Rows(SAMPLES).__getitem__, range(SAMPLES))


def make(kind, folder, **arguments):
    module, data, own = {
        "classification": (ldk.ImageClassificationDataModule, folder / "classes.csv", {"image_size": 16}),
        "detection": (ldk.DetectionDataModule, folder / "boxes.csv", {"image_size": 16}),
        "segmentation": (ldk.SegmentationDataModule, folder / "shards", {}),
        "tabular": (ldk.TabularDataModule, folder / "rows.csv", {"target": "odd"}),
        "text": (ldk.TextDataModule, folder / "rows.csv", {"text": "words", "target": "odd"}),
        "language": (ldk.LanguageModelDataModule, folder / "words.txt", {"sequence_length": 4}),
        "dataset": (ldk.DatasetDataModule, Rows(SAMPLES), {}),
        "stream": (ldk.StreamDataModule, rows, {}),
    }[kind]
    return module(data, **{"global_batch_size": 6, "num_workers": 1, **own, **arguments})


def digest(batch):
    """Return a fingerprint of all the values in a batch."""
    return content_digest(list(batch) if isinstance(batch, ldk.Batch) else batch)


class Watcher(pl.LightningModule):
    """Trains on any batch, and notes its fingerprint."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(digest(batch))
        return self.weight.square()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fitted(module, **arguments):
    """Return the fingerprints of this rank's batches in an epoch of a Trainer, validation included."""
    model = Watcher()
    quiet_trainer(max_epochs=1, **arguments).fit(model, module)
    return model.seen


def planned(module, rank=0, world_size=1):
    """Return what `fitted` must, from a plain loop."""
    loaders = (module.loader(split, rank=rank, world_size=world_size) for split in ("train", "val"))
    return [digest(batch) for loader in loaders for batch in loader]
