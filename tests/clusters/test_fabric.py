"""``fabric.setup_dataloaders`` takes a loader, and leaves its batches as they are."""

import itertools

import lightning as L
import pytest
from lightning.fabric.strategies import ModelParallelStrategy

from lightning_data_kit import DataError
from lightning_data_kit.testing import run_ranks
from tests.helpers import Numbers, ids_of


def test_set_up_loaders_are_sharded_once_and_resume(tmp_path):
    def run():
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        first, later = (Numbers(30, val=list(range(5)), batch_size=4, seed=0) for _ in range(2))
        train, val = fabric.setup_dataloaders(first.train_dataloader(), first.val_dataloader())
        trained = ids_of(train) + ids_of(itertools.islice(train, 2))
        fabric.save(tmp_path / "a.ckpt", {"loader": train})
        train = fabric.setup_dataloaders(later.train_dataloader())
        fabric.load(tmp_path / "a.ckpt", {"loader": train})
        (batch,) = val
        with pytest.raises(DataError, match="same shape on every rank"):
            fabric.all_gather(batch["id"])
        assert fabric.all_gather(batch["id"][:2]).tolist() == [[0, 2], [1, 3]]
        return trained + ids_of(train) + ids_of(train)

    whole = Numbers(30, val=list(range(5)), batch_size=8, seed=0).train_dataloader()
    steps = ids_of(whole) + ids_of(whole) + ids_of(whole)
    assert run_ranks(run, 2) == [[ids[rank::2] for ids in steps] for rank in range(2)]


def test_tensor_parallel_peers_get_the_same_batches():
    def run():
        strategy = ModelParallelStrategy(lambda model, mesh: model, data_parallel_size=1, tensor_parallel_size=2)
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        return ids_of(fabric.setup_dataloaders(Numbers(batch_size=4, seed=0).train_dataloader()))

    assert run_ranks(run, 2) == [ids_of(Numbers(batch_size=4, seed=0).train_dataloader())] * 2
