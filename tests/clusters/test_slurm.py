"""A Slurm job gets SIGUSR1, saves Lightning's hpc checkpoint, requeues itself, and goes on in mid-epoch."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_data_kit.testing import run_ranks
from tests.clusters.jobs import ALL_ONCE, starts_in
from tests.helpers import Model, Numbers, quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Slurm runs on Unix")


@pytest.fixture
def scontrol(tmp_path):
    """Put a stand-in on the PATH, and return the file that it adds its arguments to."""
    (script := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
    script.chmod(0o755)
    os.environ["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    return tmp_path / "calls"


def become_task():
    """Replace a launcher's variables with those of srun."""
    rank, tasks = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"], os.environ["NODE_RANK"]
    os.environ.update(SLURM_JOB_ID="42", SLURM_JOB_NAME="train", SLURM_NNODES="1", SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS=tasks, SLURM_NTASKS_PER_NODE=tasks, SLURM_PROCID=rank, SLURM_LOCALID=rank)
    return int(rank), int(tasks)


class Signalled(Model):
    """Gets the signal, as its workers do, at the nth pass through one place. It trains on, as a requeued job does."""

    def __init__(self, place=None, nth=0):
        super().__init__()
        self.place, self.left = place, nth

    def reach(self, place):
        self.left -= place == self.place
        if place == self.place and not self.left:
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGUSR1)

    def on_before_backward(self, loss):
        self.reach("backward")

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.reach("uncounted step")

    def on_validation_batch_end(self, *_):
        self.reach("validation")

    def on_train_epoch_end(self):
        self.reach("epoch end")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trained"] = self.trained

    def on_load_checkpoint(self, checkpoint):
        self.trained = checkpoint["trained"]


def test_workers_outlast_the_signal():
    data, ids = Numbers(200, val=None, batch_size=2, num_workers=1), []
    for batch in (loader := data.train_dataloader()):
        if not ids:
            (worker,) = multiprocessing.active_children()
            os.kill(worker.pid, signal.SIGUSR1)
        ids += batch["id"].tolist()
    assert sorted(ids) == list(range(200)) and worker.is_alive()
    loader.close()


@pytest.mark.parametrize(
    ("places", "workers", "saved_step"),
    [
        ([("uncounted step", 2)], 1, 2),
        ([("backward", 7), ("uncounted step", 7)], 0, 7),
        ([(), ("validation", 2)], 0, 5),
        ([("epoch end", 1), ()], 0, 5),
    ],
)
def test_a_requeued_job_ends_as_an_unbroken_one(tmp_path, scontrol, places, workers, saved_step):
    def task(is_first):
        rank, tasks = become_task()
        model = Signalled(*places[rank]) if is_first else Signalled()
        data = Numbers(54, val=list(range(24)), global_batch_size=6, seed=0, num_workers=workers * is_first)
        trainer = quiet_trainer(devices=tasks, strategy="ddp", max_epochs=2, default_root_dir=tmp_path)
        trainer.fit(model, datamodule=data)
        return model.trained, model.weight.tolist(), trainer.ckpt_path and Path(trainer.ckpt_path).name

    trained, weight, _ = run_ranks(lambda: task(True), len(places), timeout=120)[0]
    assert scontrol.read_text() == "requeue 42\n"
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == saved_step
    assert run_ranks(lambda: task(False), len(places))[0] == (trained, weight, "hpc_ckpt_1.ckpt")


def test_the_example_is_requeued_on_more_tasks(tmp_path, scontrol):
    def task(signalled_step):
        rank, _ = become_task()

        def on_after_backward(model):
            if model.global_step == signalled_step:
                signal.raise_signal(signal.SIGUSR1)

        pl.LightningModule.on_after_backward = on_after_backward
        sys.argv[1:] = [str(tmp_path), "--pause=0"]
        with open(tmp_path / f"{rank}.log", "a") as sys.stdout:
            runpy.run_module("examples.clusters.slurm", run_name="__main__")
        sys.stdout = sys.__stdout__

    run_ranks(lambda: task(30), 2)
    run_ranks(lambda: task(None), 3)
    assert starts_in(log := (tmp_path / "0.log").read_text()) == [(0, 2), (31, 3)]
    assert log.endswith(f"{ALL_ONCE}\n")
