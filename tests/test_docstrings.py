"""Every public class has an example in its docstring, and those that need no files of the user's run."""

import doctest
import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_data_kit as ldk
from tests.kinds import make, write_data

PUBLIC = {name: getattr(ldk, name) for name in ldk.__all__}
KIND_OF_BATCH = {
    "DetectionBatch": "detection",
    "SegmentationBatch": "segmentation",
    "LanguageModelBatch": "language",
    "CarriedState": "language",
}


class Detector(torch.nn.Module):
    def forward(self, images, targets=None):
        found = {"boxes": torch.tensor([[1.0, 1, 8, 8]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
        return {"loss": images.mean()} if self.training else [found] * len(images)


def taken_for_granted(name, folder):
    """Return the `batch` and the `model` of an example that begins with them."""
    if name == "ImageBatch":
        sample = {"image": np.zeros((8, 8, 3), np.uint8), "boxes": np.array([[1.0, 1, 5, 5]]), "labels": [1]}
        return {"batch": ldk.ImageDataModule([sample] * 5, num_workers=0).batch_at(0, 0)}
    if name in ("ClassificationBatch", "ViewsBatch"):
        views = 2 if name == "ViewsBatch" else None
        return {"batch": make("classification", write_data(folder), views=views, num_workers=0).batch_at(0, 0)}
    if (kind := KIND_OF_BATCH.get(name)) is None:
        return {}
    batch = next(iter(make(kind, write_data(folder), num_workers=0).val_dataloader()))
    return {"batch": batch, "model": Detector() if kind == "detection" else torch.nn.Conv2d(3, 3, 1)}


@pytest.mark.parametrize("name", [name for name, it in PUBLIC.items() if inspect.isclass(it) or ">>>" in it.__doc__])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {**PUBLIC, "np": np, "pd": pd, "torch": torch, "F": torch.nn.functional}
    names |= taken_for_granted(name, tmp_path)
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert test.examples, f"{name} has no example."
    for example in test.examples:
        compile(example.source, name, "exec")  # also those that are skipped
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed


def test_the_api_reference_lists_every_public_name():
    listed = (Path(__file__).parents[1] / "docs/api.rst").read_text().splitlines()
    assert set(PUBLIC) <= {line.strip().partition(".")[0] for line in listed}
