"""On a GPU every kind of data gives the batches that it gives on the CPU."""

import functools
from collections import UserDict

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device

import lightning_data_kit as ldk
from lightning_data_kit.engine.loading.devices import pinned


class Encoded(UserDict):
    """A mapping that moves itself and holds more than its items, as a tokenizer's result or a TensorDict does."""

    def to(self, device):
        return self


def makers(folder):
    rng = np.random.default_rng(0)
    pairs = [(rng.integers(0, 256, (32, 32, 3), np.uint8), rng.integers(0, 3, (32, 32), np.uint8)) for _ in range(40)]
    ldk.write_shards(pairs, folder / "shards")
    rows = pd.DataFrame({"x": rng.random(40), "words": ["a b", "c", "b c a", "a"] * 10, "y": ["no", "yes"] * 20})
    return {
        "masks": functools.partial(ldk.SegmentationDataModule, folder / "shards", num_classes=3, normalize="imagenet"),
        "table": functools.partial(ldk.TabularDataModule, rows, "y"),
        "text": functools.partial(ldk.TextDataModule, rows, "words", "y"),
        "dataset": functools.partial(ldk.DatasetDataModule, torch.utils.data.TensorDataset(torch.rand(40, 3))),
    }


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["masks", "table", "text", "dataset"])
@pytest.mark.parametrize("batch_transforms", [None, lambda batch: batch])
def test_the_same_batches(tmp_path, kind, batch_transforms):
    make = functools.partial(makers(tmp_path)[kind], batch_size=4, batch_transforms=batch_transforms)
    for ours, expected in zip(make().loader("train", device="cuda"), make().loader("train"), strict=True):
        assert ours[0].is_cuda or ours[0].is_pinned()
        torch.testing.assert_close(move_data_to_device(list(ours), "cpu"), list(expected))


def test_pinning_leaves_what_it_would_break(monkeypatch):
    if not torch.cuda.is_available():  # torch pins by a copy into new memory with the same strides
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: torch.empty_strided(x.shape, x.stride()).copy_(x))
    batch = {"plain": torch.rand(2, 3), "expanded": torch.arange(3).expand(2, 3), "own": Encoded(ids=torch.ones(2))}
    result = pinned(batch)
    assert result["plain"] is not batch["plain"] and torch.equal(result["plain"], batch["plain"])
    assert result["expanded"] is batch["expanded"] and result["own"] is batch["own"]
