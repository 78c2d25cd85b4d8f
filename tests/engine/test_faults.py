"""Faults in the middle of a run end in the right data or a prompt error, and leave no process behind."""

import functools
import multiprocessing
import os
import resource
import signal
import time

import psutil
import pytest

from lightning_data_kit import DataError, DetectionDataModule, toy
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, flat, quiet_trainer


class Names(Model):
    def training_step(self, batch):
        self.trained.append(batch.names)
        return self.weight.sum()

    def validation_step(self, batch):
        self.evaluated += batch.names


@pytest.fixture
def damaged(tmp_path):
    """Return a function that makes a DataModule, three of whose files go bad after set-up."""
    table = toy.shapes(tmp_path, 80, 48)
    module = DetectionDataModule(table, image_size=16, global_batch_size=8, num_workers=1)
    paths = [tmp_path / f"images/{index:05}.jpg" for index in (*module.indices("train")[:2], module.indices("val")[0])]
    module.setup()
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:-200])
    paths[2].write_bytes(b"junk" * 99)
    return module, {path.name for path in paths}


def fit(module, devices):
    model = Names()
    try:
        quiet_trainer(devices=devices, strategy="ddp", max_epochs=1).fit(model, module)
    finally:
        assert not multiprocessing.active_children()
    return model.trained, model.evaluated


@pytest.mark.parametrize("devices", [1, 2])
def test_files_that_go_bad_are_named_or_skipped(damaged, devices):
    module, bad = damaged
    with pytest.raises(AssertionError, match=f"{DataError.__name__}: Could not read '({'|'.join(bad)})'"):
        run_ranks(functools.partial(fit, module, devices), devices, timeout=60)
    module.on_error = "skip"
    trained, evaluated = zip(*run_ranks(functools.partial(fit, module, devices), devices, timeout=60), strict=True)
    assert [[len(step) for step in rank] for rank in trained] == [[8 // devices] * 8] * devices
    assert len(set(flat(flat(trained))) - bad) == 62
    assert len(flat(evaluated)) == 15
    assert not bad & {*flat(flat(trained)), *flat(evaluated)}


@pytest.mark.parametrize("devices", [1, 2])
def test_ctrl_c(devices):
    class Interrupted(Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.trainer.strategy.barrier()
                os.killpg(0, signal.SIGINT)
                time.sleep(30)

    def interrupted():
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trainer = quiet_trainer(devices=devices, strategy="ddp")
        with pytest.raises(SystemExit):
            trainer.fit(Interrupted(), Numbers(400, batch_size=2, num_workers=2))
        return multiprocessing.active_children()

    assert run_ranks(interrupted, devices, timeout=60) == [[]] * devices


def test_workers_end_when_their_process_is_killed(tmp_path):
    def killed():
        loader = Numbers(400, batch_size=2, num_workers=2).train_dataloader()
        next(iter(loader))
        (tmp_path / "pids").write_text(" ".join(str(child.pid) for child in multiprocessing.active_children()))
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError, match="died"):
        run_ranks(killed, 1, timeout=60)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    workers = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    assert len(pids) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 3)[1])


def test_many_workers_need_few_descriptors_and_no_dev_shm(tmp_path):
    def load():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        module = DetectionDataModule(toy.shapes(tmp_path, 200, 32), image_size=256, batch_size=2, num_workers=12)
        loaders = module.train_dataloader(), module.val_dataloader()
        kept = [batch for loader in loaders for batch in loader]
        in_dev_shm = sum(region.rss for region in psutil.Process().memory_maps() if region.path.startswith("/dev/shm"))
        return len(kept), in_dev_shm < 1 << 20

    assert run_ranks(load, 1, timeout=120) == [(100, True)]
