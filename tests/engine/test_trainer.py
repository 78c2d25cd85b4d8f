"""Lightning's features, strategies and launchers with a DataModule."""

import multiprocessing
import os
import socket
import subprocess
import sys
import warnings

import lightning as L
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner

from lightning_data_kit import DataError
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, flat, ids_of, quiet_trainer


def reference(epochs=1, **arguments):
    loader = Numbers(**arguments).loader("train", rank=0, world_size=1)
    return [(epoch, ids) for epoch in range(epochs) for ids in ids_of(loader)]


def check_flags(devices, strategy):
    """Run one fit for each of the Trainer's flags that limit an epoch, and compare this rank's batches."""
    rank = int(os.environ.get("RANK", "0"))
    plan = [(epoch, ids[rank::devices]) for epoch, ids in reference(2, batch_size=6)]
    for flags, expected, validated in (
        ({"fast_dev_run": True}, plan[:1], 1),
        ({"limit_train_batches": 2, "limit_val_batches": 0}, plan[:2] + plan[4:6], 0),
        ({"limit_train_batches": 0.75, "limit_val_batches": 1}, plan[:3] + plan[4:7], 2),
        ({"overfit_batches": 2}, plan[:2] + [(1, ids) for _, ids in plan[:2]], 2),
        ({"val_check_interval": 0.5, "num_sanity_val_steps": 2}, plan, 5),
        ({"reload_dataloaders_every_n_epochs": 1}, plan, 2),
    ):
        model = Model()
        trainer = quiet_trainer(devices=devices, strategy=strategy, max_epochs=2, **flags)
        trainer.fit(model, Numbers(global_batch_size=6, num_workers=1))
        assert model.trained == expected, flags
        assert model.evaluated == Numbers().indices("val").tolist()[rank::devices] * validated, flags
        assert not multiprocessing.active_children()


def test_flags_on_one_device():
    check_flags(1, "auto")


def test_flags_under_ddp():
    run_ranks(lambda: check_flags(2, "ddp"), 2)


def check_tuner(**arguments):
    model, module = Model(), Numbers(batch_size=2, num_workers=1)
    trainer = quiet_trainer(max_epochs=1, **arguments)
    Tuner(trainer).lr_find(model, datamodule=module, num_training=15, early_stop_threshold=None, update_attr=False)
    if trainer.world_size == 1:  # Lightning refuses this under a distributed strategy
        assert 16 <= Tuner(trainer).scale_batch_size(model, datamodule=module) <= 32
        assert module.batch_size >= 16
    model.trained.clear()
    trainer.fit(model, module)
    world, rank = trainer.world_size, trainer.global_rank
    assert model.trained == [(0, ids[rank::world]) for _, ids in reference(batch_size=module.batch_size * world)], (
        model.trained
    )


def test_the_tuner(tmp_path):
    check_tuner(default_root_dir=tmp_path)
    run_ranks(lambda: check_tuner(default_root_dir=tmp_path, devices=2, strategy="ddp"), 2)


class TrainsOnly(pl.LightningModule):
    training_step, configure_optimizers = Model.training_step, Model.configure_optimizers

    def __init__(self):
        super().__init__()
        self.lr, self.trained, self.weight = 0.01, [], torch.nn.Parameter(torch.ones(2))


@pytest.mark.parametrize(("model_type", "val"), [(Model, 0.2), (Model, None), (Model, 0), (TrainsOnly, None)])
def test_a_default_run_prints_no_warning(model_type, val):
    model = model_type()
    with warnings.catch_warnings(record=True, action="always") as caught:
        quiet_trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, Numbers(val=val, num_workers="auto"))
    own = [w for w in caught if not issubclass(w.category, DeprecationWarning | FutureWarning)]  # Lightning's of torch
    assert [str(warning.message) for warning in own] == []
    assert len(flat(ids for _, ids in model.trained)) == (48 if val else 60)


def test_a_missing_split_names_its_argument():
    with pytest.raises(DataError, match=r"There is no test split\. Pass test="):
        quiet_trainer().test(Model(), datamodule=Numbers())


def test_loaders_that_are_handed_to_the_trainer_follow_its_ranks_and_epochs():
    def fit():
        module, model = Numbers(global_batch_size=6), Model()
        loaders = module.train_dataloader(), module.val_dataloader()
        quiet_trainer(devices=2, strategy="ddp", max_epochs=2, limit_train_batches=1).fit(model, *loaders)
        return model.trained, model.evaluated

    for rank, (trained, evaluated) in enumerate(run_ranks(fit, 2)):
        assert trained == [(epoch, ids[rank::2]) for epoch, ids in reference(2, batch_size=6)[::4]]
        assert evaluated == Numbers().indices("val").tolist()[rank::2] * 2


def test_one_datamodule_through_several_folds(tmp_path):
    module = Numbers(folds=3)
    for fold in range(3):
        module.fold, trainer, model = fold, quiet_trainer(max_epochs=1), Model()
        trainer.fit(model, module)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        trainer.validate(model, datamodule=module, ckpt_path=tmp_path / "a.ckpt", verbose=False)
        assert model.evaluated == Numbers(folds=3, fold=fold).indices("val").tolist() * 2


class Reporting(Model):
    """Leaves each rank's batches in a file, for launchers whose processes return nothing."""

    def on_fit_end(self):
        torch.save(self.trained, f"{self.trainer.default_root_dir}/{self.global_rank}.pt")


def assert_reported(folder, world_size, **arguments):
    for rank in range(world_size):
        expected = [(epoch, ids[rank::world_size]) for epoch, ids in reference(2, batch_size=6, **arguments)]
        assert torch.load(folder / f"{rank}.pt") == expected


def test_ddp_spawn_with_spawned_workers(tmp_path):
    trainer = quiet_trainer(devices=2, strategy="ddp_spawn", max_epochs=2, default_root_dir=tmp_path)
    trainer.fit(Reporting(), Numbers(24, global_batch_size=6, num_workers=1, val=None))
    assert_reported(tmp_path, 2, length=24, val=None)


TWO_NODES = """
import sys
from tests.engine.test_trainer import *
trainer = quiet_trainer(devices=1, num_nodes=2, strategy="ddp", max_epochs=2, default_root_dir=sys.argv[1])
trainer.fit(Reporting(), Numbers(batch_size=3))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_two_nodes(tmp_path, pytestconfig):
    (tmp_path / "train.py").write_text(TWO_NODES)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), os.environ["PYTHONPATH"]])}
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", tmp_path / "train.py", tmp_path], env=environment)
        for node in range(2)
    ]
    try:
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_reported(tmp_path, 2)


class Sharded(Model):
    """Shards itself with FSDP2 over the data-parallel dimension."""

    def forward(self, x):
        return x @ self.weight

    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch["id"].tolist()))
        return self(batch["x"]).square().mean()

    def validation_step(self, batch):
        self(batch["x"])


def test_tensor_parallel_peers_share_batches_and_a_sharded_model_resumes(tmp_path):
    def fit():
        import torch.distributed.fsdp  # noqa: F401

        trained = []
        for steps in (3, 8):
            strategy = ModelParallelStrategy(2, 2, save_distributed_checkpoint=False)
            trainer, model = quiet_trainer(devices=4, strategy=strategy, max_steps=steps), Sharded()
            trainer.fit(model, Numbers(batch_size=3), ckpt_path=tmp_path / "a.ckpt" if trained else None)
            trainer.save_checkpoint(tmp_path / "a.ckpt")
            trained += model.trained
        return trained

    for rank, trained in enumerate(run_ranks(fit, 4)):
        assert trained == [(epoch, ids[rank // 2 :: 2]) for epoch, ids in reference(2, batch_size=6)]


def test_ranks_with_seeds_of_their_own_share_one_order_and_other_data_is_refused():
    def fit():
        rank, model = int(os.environ["RANK"]), Model()
        pl.seed_everything(5 + rank)
        quiet_trainer(devices=2, strategy="ddp", max_epochs=1).fit(model, Numbers(batch_size=3))
        with pytest.raises(DataError, match="do not see the same training data"):
            quiet_trainer(devices=2, strategy="ddp", max_epochs=1).fit(Model(), Numbers(30 + rank))
        return model.trained

    for rank, trained in enumerate(run_ranks(fit, 2)):
        assert trained == [(0, ids[rank::2]) for _, ids in reference(batch_size=6, seed=5)]


def test_fabric_saves_and_restores_the_position(tmp_path):
    def train():
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        trained = []
        for stop in (5, None):
            module = Numbers(batch_size=3)
            if trained:
                fabric.load(tmp_path / "a.ckpt", {"data": module})
            loader = module.loader("train", device=fabric.device)
            for epoch, batch in ((epoch, batch) for epoch in range(loader.epoch, 2) for batch in loader):
                trained.append((epoch, batch["id"].tolist()))
                if len(trained) == stop:
                    fabric.save(tmp_path / "a.ckpt", {"data": module})
                    break
        return trained

    for rank, trained in enumerate(run_ranks(train, 2)):
        assert trained == [(epoch, ids[rank::2]) for epoch, ids in reference(2, batch_size=6)]
