"""Processes that are forked from a busy parent, and those that get everything by pickle, as on macOS and Windows."""

import multiprocessing
import os

import cv2
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from lightning_data_kit import DatasetDataModule, PredictionWriter, TextDataModule
from lightning_data_kit.testing import run_ranks
from tests.helpers import quiet_trainer
from tests.kinds import KINDS, SAMPLES, Watcher, make, planned, write_data


def test_a_forked_worker_does_not_come_to_copy_the_data():
    def growth():
        texts = pd.DataFrame({"text": [f"words {n % 999} and {n % 77}" for n in range(200_000)]})
        loader = TextDataModule(texts, text="text", val=None, batch_size=1000, num_workers=1).train_dataloader()
        private = [
            psutil.Process(multiprocessing.active_children()[0].pid).memory_full_info().uss
            for step, _ in enumerate(loader)
            if step in (10, len(loader) - 1)
        ]
        return private[1] - private[0]

    assert run_ranks(growth, 1)[0] < 8 << 20


def test_thread_pools_that_ran_before_the_fork_hang_no_worker():
    def blurred(value):
        image = cv2.GaussianBlur(np.full((1000, 1000, 3), value, np.uint8), (9, 9), 0)
        return torch.from_numpy(image).double().mean()

    def load():
        cv2.setNumThreads(4)
        torch.set_num_threads(4)
        blurred(0)
        module = DatasetDataModule(range(4), val=None, shuffle=False, num_workers=2, train_transforms=blurred)
        return [batch.tolist() for batch in module.train_dataloader()], cv2.getNumThreads(), torch.get_num_threads()

    assert run_ranks(load, 1, timeout=60) == [([[0, 1, 2, 3]], 4, 4)]


def test_every_kind_reaches_workers_that_are_not_forked_with_its_lambdas(tmp_path):
    def batches(kind, num_workers):
        own = {"tokenizer": lambda text: text.split()} if kind in ("text", "language") else {}
        if kind in ("detection", "segmentation", "dataset", "stream"):
            own["train_transforms"] = lambda sample: sample
        return planned(make(kind, tmp_path, num_workers=num_workers, **own))

    def compare():
        multiprocessing.set_start_method("forkserver", force=True)
        multiprocessing.set_forkserver_preload(["lightning", "lightning_data_kit"])
        return [kind for kind in KINDS if batches(kind, 1) != batches(kind, 0)]

    write_data(tmp_path)
    assert run_ranks(compare, 1) == [[]]


class Reporting(Watcher):
    """Leaves each rank's training batches in a file, as the launcher's processes return nothing."""

    def validation_step(self, batch):
        self.log("mean_id", batch.ids.float().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return torch.zeros(len(batch.ids), 2)

    def on_fit_end(self):
        with open(f"{self.trainer.default_root_dir}/{self.global_rank}.txt", "a") as file:
            print(*self.seen, file=file)


def test_every_stage_and_a_resume_under_the_launcher_of_ddp_spawn(tmp_path):
    """A fork server pickles as spawning does, but imports torch once, and not for each rank of each stage."""

    def trainer(**arguments):
        strategy = DDPStrategy(start_method="forkserver")
        return quiet_trainer(devices=2, strategy=strategy, default_root_dir=tmp_path, **arguments)

    def module():
        return make("tabular", tmp_path, val=0.17, test=0.1, predict=tmp_path / "rows.csv", num_workers=0)

    def stages():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        multiprocessing.set_forkserver_preload(["lightning", "lightning_data_kit"])
        data, saver = module(), ModelCheckpoint(tmp_path, "saved", every_n_train_steps=3)
        trainer(max_steps=3, enable_checkpointing=True, callbacks=saver).fit(Reporting(), data)
        runner, saved = trainer(max_epochs=1, callbacks=PredictionWriter(tmp_path / "out.csv")), tmp_path / "saved.ckpt"
        runner.fit(Reporting(), data, ckpt_path=saved)
        runner.predict(Reporting(), data, ckpt_path=saved, return_predictions=False)
        return [stage(Reporting(), data, saved, False)[0]["mean_id"] for stage in (runner.validate, runner.test)]

    write_data(tmp_path)
    assert run_ranks(stages, 1)[0] == pytest.approx([module().indices(split).mean() for split in ("val", "test")])
    for rank in range(2):
        assert (tmp_path / f"{rank}.txt").read_text().split() == planned(module(), rank, 2)[:4]
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == list(range(SAMPLES))
