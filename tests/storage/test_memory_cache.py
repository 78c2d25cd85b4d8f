"""``cache="auto"`` has one budget, gives memory back, and never changes a value. The limit is simulated."""

import contextlib
import functools
import gc
import multiprocessing
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from lightning_data_kit import DetectionDataModule, SegmentationDataModule, toy
from lightning_data_kit.storage import budget, memory_cache, records
from lightning_data_kit.storage.memory_cache import MemoryCache
from lightning_data_kit.testing import run_ranks
from tests.servers import http_server
from tests.tars import pair_shards

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"), pytest.mark.timeout(120)]

CAP = 3_000_000
RECORD = np.ones(20_000, np.uint8)


def sizes():
    return sorted(status.st_size for file in budget.search() if (status := file.status()))


def limit(patch, name, cap=CAP):
    """Put the caches of a test under a limit of their own. Return a list of what else takes memory."""
    taken = []
    patch.setattr(budget, "PREFIX", name)
    patch.setattr(budget, "RESERVE", 0)
    patch.setattr(budget, "free_memories", lambda: {Path("/"): max(cap - sum(sizes()) - sum(taken), 0)})
    patch.setattr(records, "_FULL_FOR", 0)
    return taken


@pytest.fixture
def taken(monkeypatch, request):
    return limit(monkeypatch, f"test{os.getpid()}{abs(hash(request.node.name))}")


@pytest.fixture
def make(tmp_path):
    table = toy.shapes(tmp_path / "data", 12, 200)
    return functools.partial(DetectionDataModule, table, val=None, num_workers=0, seed=0)


def images(module):
    return torch.cat([batch.images for batch in module.train_dataloader()])


def filled(key, count=100):
    cache = MemoryCache.open(key, count)
    for number in range(count):
        cache.put(number, [RECORD * number])
        if number not in cache:
            break
    return cache


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_six_modules_share_a_third_which_goes_to_the_one_in_use(make, taken):
    modules = [make(image_size=200 - number) for number in range(6)]
    for number, module in enumerate(modules):
        assert torch.equal(images(module), images(make(image_size=200 - number, cache=False)))
        assert CAP / 4 < sum(sizes()) <= CAP / 3
    assert modules[-1].train_dataloader().assembler.is_cached(np.arange(12)).sum() >= 8


def test_caches_that_are_both_in_use_take_nothing_from_each_other(taken):
    first, second = filled("a"), MemoryCache.open("b", 100)
    size = first.size
    time.sleep(0.02)
    first.get(0)
    second.put(0, [np.tile(RECORD, 2)])
    assert first.size == size and 0 not in second


def test_processes_share_the_budget():
    name = f"test{os.getpid()}ranks"

    def job():
        limit(pytest.MonkeyPatch(), name)
        torch.distributed.init_process_group("gloo")
        for turn in range(3):
            if turn == torch.distributed.get_rank():
                cache = filled(f"own{turn}")
            torch.distributed.barrier()
        found = sum(sizes()), cache.size
        torch.distributed.barrier()
        return found

    totals, own = zip(*run_ranks(job, 3, timeout=90), strict=True)
    assert set(totals) == {sum(own)} and CAP / 4 < sum(own) <= CAP / 3


def test_a_cache_under_another_control_group_is_neither_counted_nor_shrunk(taken, monkeypatch):
    theirs = filled("a")
    size, job = theirs.size, Path("job")
    ours = MemoryCache.open("b", 100)
    monkeypatch.setattr(budget, "search", list)
    for file in budget._known:
        file.groups |= {job} if "-b-" in file.name else set()
    monkeypatch.setattr(budget, "free_memories", lambda: {Path("/"): 1 << 40, job: CAP // 2 - ours.size})
    for number in range(30):
        ours.put(number, [RECORD])
    assert theirs.size == size and CAP / 7 < ours.size <= CAP / 6


def test_an_idle_cache_gives_memory_back_and_grows_again(taken):
    cache = filled("a")
    taken.append(CAP * 0.6)
    until(lambda: cache.size <= CAP * 0.4 / 3)
    kept = [number for number in range(100) if number in cache]
    assert kept and all(np.array_equal(cache.get(number)[0], RECORD * number) for number in kept)
    cache.put(99, [np.tile(RECORD, 9)])
    assert 99 not in cache
    taken.clear()
    assert filled("a").size > CAP / 4


def test_a_reader_never_gets_the_record_that_has_taken_anothers_place(taken, monkeypatch):
    def late_read(*arguments, read=os.preadv):
        cache.shrink(0)
        cache.put(1, [RECORD * 7])
        return read(*arguments)

    cache = MemoryCache.open("a", 2)
    cache.put(0, [RECORD])
    monkeypatch.setattr("lightning_data_kit.storage.records.preadv", late_read)
    assert cache.get(0) is None


def test_values_hold_while_the_cache_is_emptied_under_workers_that_read_ahead(tmp_path, taken):
    with http_server(pair_shards(tmp_path)) as server:
        make = functools.partial(SegmentationDataModule, server.url, image_size=32, batch_size=1, val=None, seed=0)
        cached, plain = make(num_workers=1).train_dataloader(), make(num_workers=0, cache=False).train_dataloader()
        for epoch in range(3):
            for ours, expected in zip(cached, plain, strict=True):
                assert torch.equal(ours.images, expected.images) and torch.equal(ours.masks, expected.masks)
                if epoch:
                    cached.assembler.cache.records.shrink(0)
        cached.close()


@pytest.fixture
def roomy(monkeypatch, request):
    """Plenty of memory, and no garbage collection but what the library asks for."""
    limit(monkeypatch, f"test{os.getpid()}{abs(hash(request.node.name))}", 1 << 40)
    monkeypatch.setattr(memory_cache, "COLLECT_FROM", 100_000)
    gc.disable()
    yield lambda: sum(size > 1000 for size in sizes())
    gc.enable()


@pytest.mark.slow
def test_a_sweep_keeps_only_its_latest_cache(make, roomy):
    names = {}  # as at a script's top level: before Python 3.13, save_hyperparameters copies a function's locals
    for size in (200, 199, 198):
        names["dm"] = make(image_size=size)
        images(names["dm"])
        assert roomy() == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_trainer_that_has_ended_keeps_no_cache(make, roomy, fails):
    class Model(pl.LightningModule):
        def validation_step(self, batch):
            assert roomy() == 1
            if fails:
                raise MemoryError

    trainer = pl.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        trainer.validate(Model(), make(image_size=200, val=0.5), verbose=False)
    assert roomy() == 0


def test_a_fork_does_not_keep_a_torn_down_cache(make, roomy):
    images(module := make(image_size=200))
    (fork := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
    try:
        module.teardown()
        assert len(sizes()) == 1 and roomy() == 0
    finally:
        fork.kill()


def test_a_cache_lasts_until_its_last_owner_drops_it():
    def job():
        torch.distributed.init_process_group("gloo")
        cache = filled(key, 3)
        torch.distributed.barrier()
        if torch.distributed.get_rank():
            cache = None
        torch.distributed.barrier()
        return cache and int(cache.get(2)[0][0])

    key = f"owners{os.getpid()}"
    assert run_ranks(job, 2, timeout=90) == [2, None]
