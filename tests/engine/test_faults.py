"""Faults in the middle of a run end in the right data or a prompt error, and leave no process behind."""

import contextlib
import functools
import gc
import multiprocessing
import os
import resource
import signal
import time
from itertools import islice

import numpy as np
import psutil
import pytest

from lightning_data_kit import DataError, DetectionDataModule, toy
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, flat, quiet_trainer
from tests.kinds import KINDS, Watcher, digest, fitted, make, planned, write_data

both = pytest.mark.parametrize("devices", [1, 2])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def rank():
    return int(os.environ["RANK"])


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


@both
def test_files_that_go_bad_are_named_or_skipped(damaged, devices):
    module, bad = damaged
    with pytest.raises(AssertionError, match=f"{DataError.__name__}: Could not read '({'|'.join(bad)})'"):
        run_ranks(functools.partial(fit, module, devices), devices, timeout=60)
    module.on_error = "skip"
    trained, evaluated = zip(*run_ranks(functools.partial(fit, module, devices), devices, timeout=60), strict=True)
    assert [[len(step) for step in steps] for steps in trained] == [[8 // devices] * 8] * devices
    assert len(set(flat(flat(trained))) - bad) == 62
    assert len(flat(evaluated)) == 15
    assert not bad & {*flat(flat(trained)), *flat(evaluated)}


@both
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


@both
def test_many_workers_and_kept_batches_need_few_descriptors(tmp_path, devices):
    table = toy.shapes(tmp_path, 200, 32)

    def load():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        module = DetectionDataModule(table, image_size=64, batch_size=1, num_workers=12 // devices)
        loaders = [module.loader(split, rank=rank(), world_size=devices) for split in ("train", "val")]
        return len([batch for loader in loaders for batch in loader])

    assert run_ranks(load, devices) == [200 // devices] * devices


def failure(model, module, devices):
    """Return the traceback of a fit that must fail on this rank."""
    with pytest.raises(Exception) as caught:
        quiet_trainer(devices=devices, strategy="ddp", max_epochs=3).fit(model, module)
    assert not multiprocessing.active_children()
    return str(caught.getrepr(style="native"))


@both
@pytest.mark.parametrize("kind", ["detection", "stream"])
def test_a_killed_worker_ends_every_rank(data, kind, devices):
    class Killing(Watcher):
        def on_train_batch_end(self, *_):
            if self.global_step == 1 and self.global_rank == 0:
                multiprocessing.active_children()[0].kill()

    first, *_ = run_ranks(lambda: failure(Killing(), make(kind, data, global_batch_size=2), devices), devices, 60)
    assert "worker" in first.splitlines()[-1]


def fails_on_the_first_rank(sample):
    return sample if rank() else 1 / 0


@both
@pytest.mark.parametrize("kind", ["detection", "segmentation", "dataset", "stream"])
def test_a_transform_that_fails_on_one_rank_ends_them_all(data, kind, devices):
    module = functools.partial(make, kind, data, train_transforms=fails_on_the_first_rank)
    first, *_ = run_ranks(lambda: failure(Watcher(), module(), devices), devices, 60)
    assert "DataError: Could not transform" in first and "else 1 / 0" in first


@both
@pytest.mark.parametrize("kind", ["detection", "segmentation", "dataset", "stream"])
def test_a_transform_that_returns_nothing_is_named(data, kind, devices):
    module = functools.partial(make, kind, data, train_transforms=lambda sample: None)
    for told in run_ranks(lambda: failure(Watcher(), module(), devices), devices, 60):
        assert "DataError" in told and "<lambda>" in told and "None" in told.rpartition("DataError")[2]


@both
@pytest.mark.parametrize("kind", KINDS)
def test_loops_left_early_side_by_side_and_fit_after_fit(data, kind, devices):
    def use():
        module, expected = make(kind, data), planned(make(kind, data, num_workers=0), rank(), devices)
        with contextlib.closing(module.loader("train", rank=rank(), world_size=devices)) as loader:
            abandoned = list(islice(loader, 2))
            loader.set_epoch(0)
            trained = list(map(digest, loader))
            assert trained == expected[: len(trained)] and list(map(digest, abandoned)) == expected[:2]
        with contextlib.closing(module.loader("val", rank=rank(), world_size=devices)) as loader:
            pairs = [(digest(one), digest(other)) for one, other in zip(loader, loader, strict=True)]
            assert pairs == [(batch, batch) for batch in expected[len(trained) :]]
        assert fitted(module, devices=devices, strategy="ddp", max_steps=2)[:2] == expected[:2]
        assert fitted(module, devices=devices, strategy="ddp") == expected
        return multiprocessing.active_children()

    assert run_ranks(use, devices, timeout=60) == [[]] * devices


def lasting_descriptors(process):
    """Count a process's descriptors but for those that another thread has open for a moment."""
    counts = []
    for _ in range(10):
        counts.append(process.num_fds())
        time.sleep(0.007)
    return min(counts)


class Weighing(Watcher):
    """Notes the id, descriptors, threads and MiB of each of this rank's processes, early in a fit and at its end."""

    def training_step(self, batch):
        return self.weight.square()

    validation_step = training_step

    def on_train_epoch_end(self):
        if self.current_epoch in (20, self.trainer.max_epochs - 1):
            gc.collect()
            processes = [psutil.Process(), *sorted(psutil.Process().children(), key=lambda child: child.pid)]
            self.seen.append(
                [(p.pid, lasting_descriptors(p), p.num_threads(), p.memory_info().rss >> 20) for p in processes]
            )


@pytest.mark.parametrize(("kind", "devices"), [("segmentation", 1), ("detection", 2)])
def test_two_hundred_epochs_of_a_trainer_stay_flat(data, kind, devices):
    def soak():
        model, module = Weighing(), make(kind, data, image_size=64, global_batch_size=24)
        quiet_trainer(devices=devices, strategy="ddp", max_epochs=220).fit(model, module)
        return model.seen

    for before, after in np.array(run_ranks(soak, devices)):
        assert len(before) == 3 and after[:, 0].tolist() == before[:, 0].tolist()
        descriptors, threads, mebibytes = (after - before)[:, 1:].max(axis=0)  # a library's idle thread may have ended
        assert descriptors <= 0 and threads <= 0 and mebibytes < 8
