"""What is particular to having two Lightning packages. `make test-pytorch-lightning` runs the rest with the second."""

import functools
import os
import subprocess
import sys

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from lightning_data_kit import gather
from lightning_data_kit.testing import check_datamodule
from tests.helpers import Numbers

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Steps:
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(2)), []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return (batch["x"] @ self.weight).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class New(Steps, lightning.pytorch.LightningModule):
    package = lightning.pytorch


class Old(Steps, pytorch_lightning.LightningModule):
    package = pytorch_lightning


def fit(model, module, steps, **arguments):
    trainer = model.package.Trainer(max_steps=steps, **QUIET)
    trainer.fit(model, module, **arguments)
    return trainer


@pytest.mark.parametrize(("first", "second"), [(New, Old), (Old, New)])
def test_one_package_resumes_the_others_checkpoint_in_mid_epoch(tmp_path, first, second):
    whole, before, after = first(), first(), second()
    make = functools.partial(Numbers, batch_size=4, val=None, seed=3)
    fit(whole, make(), 12)
    fit(before, make(), 3).save_checkpoint(tmp_path / "a.ckpt")
    fit(after, make(), 12, ckpt_path=tmp_path / "a.ckpt")
    assert before.seen + after.seen == whole.seen
    assert torch.equal(after.weight, whole.weight)


@pytest.mark.parametrize("base", [New, Old])
@pytest.mark.parametrize("hook", ["transfer_batch_to_device", "on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("owner", ["model", "subclass", "later base"])
def test_a_batch_hook_runs_wherever_it_is_defined(base, hook, owner):
    marking = {hook: lambda self, batch, *_: {**batch, "id": torch.tensor([-1])}}
    mixin = type("Mixin", (base.package.LightningDataModule,), marking if owner == "later base" else {})
    module = type("Module", (Numbers, mixin), marking if owner == "subclass" else {})(val=None)
    fit(model := type("Model", (base,), marking if owner == "model" else {})(), module, 1)
    assert model.seen == [[-1]]


def test_the_contract_holds_in_pytorch_lightnings_trainers():
    check_datamodule(functools.partial(Numbers, test=0.2), trainer_class=pytorch_lightning.Trainer)


class Gathering(Old):
    def validation_step(self, batch):
        self.seen += gather(batch["id"]).tolist()

    def on_validation_epoch_end(self):
        self.log("distinct", float(len(set(self.seen))))
        self.log("all", float(len(self.seen)))


@pytest.mark.timeout(280)
def test_gather_under_ddp_spawn():
    strategy = pytorch_lightning.strategies.DDPStrategy(start_method="forkserver" if os.name == "posix" else "spawn")
    trainer = pytorch_lightning.Trainer(strategy=strategy, devices=2, **QUIET)
    assert trainer.validate(Gathering(), Numbers(val=list(range(7)), batch_size=2)) == [{"distinct": 7, "all": 7}]


QUIETED = """
import logging, os, sys
import lightning_data_kit as ldk
import pytorch_lightning
from lightning_utilities.core import rank_zero

del os.environ["NO_ALBUMENTATIONS_UPDATE"]
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
ldk.DataModule([1, 2, 3])
assert rank_zero.log.name.startswith("pytorch_lightning")
assert logging.getLogger("lightning.pytorch").level == logging.ERROR
assert "CombinedDataModule" in vars(ldk) and "lightning_data_kit.detection.datamodule" in sys.modules
pytorch_lightning.Trainer(accelerator="cpu", logger=False)
assert os.environ["NO_ALBUMENTATIONS_UPDATE"] == "1"
"""


def test_first_use_loads_every_datamodule_and_leaves_the_loggers_as_they_were():
    done = subprocess.run([sys.executable, "-c", QUIETED], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "available" not in done.stderr
