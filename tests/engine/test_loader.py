import gc
import multiprocessing
import os
import signal
import sys
import types
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data._utils import signal_handling

from lightning_data_kit import Batch, DataError, DataModule
from lightning_data_kit.engine.loading import placement, transport
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import one_ahead
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, Rows, flat, ids_of, quiet_trainer


def epoch(number):
    return [Numbers(batch_size=4).batch_at(number, step)["id"].tolist() for step in range(6)]


def test_each_pass_is_the_next_epoch_but_a_peek_is_not():
    module = Numbers(batch_size=4)
    next(iter(module.train_dataloader()))
    assert ids_of(module.train_dataloader()) == epoch(0)
    loader = module.train_dataloader()
    assert ids_of(islice(loader, 3)) == epoch(1)[:3]
    assert ids_of(loader) == epoch(2)
    loader.set_epoch(7)
    assert ids_of(loader) == epoch(7)


def test_workers_last_from_epoch_to_epoch_and_end_with_the_loader():
    loader = Numbers(batch_size=4, num_workers=2).train_dataloader()
    ids_of(islice(loader, 2))
    workers = set(multiprocessing.active_children())
    assert ids_of(loader) == epoch(1)
    assert set(multiprocessing.active_children()) == workers
    assert len(workers) == 2
    del loader
    assert not multiprocessing.active_children()


def test_two_iterators_over_one_loader():
    loader = Numbers(60, batch_size=2, num_workers=1).val_dataloader()
    pairs = [(a["id"].tolist(), b["id"].tolist()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [(ids, ids) for ids in ids_of(loader)]


class Growing(Rows):
    def __getitem__(self, index):
        size = 3000 * (index + 1) ** 2
        bits = torch.arange(size) % (index + 2)
        return {"array": np.full(size, index), "half": bits.bfloat16(), "flags": (bits == 0)[::2], "none": bits[:0]}


class Unbatched(DataModule):
    def collate(self, samples):
        return samples[0]


@pytest.mark.parametrize("nameless", [True, False])
def test_any_result_crosses_from_a_worker_and_is_never_overwritten(monkeypatch, nameless):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as under conda
    if not nameless:
        monkeypatch.setattr(transport, "sys", types.SimpleNamespace(platform="darwin"))
    source = Growing(12)
    loader = Unbatched(source, val=None, shuffle=False, batch_size=1, num_workers=1).train_dataloader()
    for number, batch in enumerate([*loader, *loader]):
        torch.testing.assert_close(batch, source[number % 12])


def test_pooled_memory_is_used_again_only_when_every_view_is_gone():
    pool = BufferPool()
    tensor = torch.from_numpy(pool.empty((512, 512), np.float32))
    address, view = tensor.data_ptr(), tensor.numpy()[3:].T
    del tensor
    other = pool.empty((512, 512), np.float32)
    assert other.ctypes.data != address
    del view
    assert pool.empty((512, 512), np.float32).ctypes.data == address


def test_spawned_workers_take_lambdas():
    def load():
        multiprocessing.set_start_method("spawn", force=True)
        module = Numbers(batch_size=4, num_workers=1, train_transforms=lambda sample: {**sample, "x": -sample["x"]})
        return all(torch.equal(b["x"], module.batch_at(0, step)["x"]) for step, b in enumerate(module.loader("train")))

    assert run_ranks(load, 1) == [True]


def test_hooks_never_get_the_trainer():
    class Looking(Numbers):
        def augment(self, sample, rng):
            assert self.trainer is None
            return sample

    model = Model()
    quiet_trainer(max_steps=1).fit(model, Looking(num_workers=1))
    assert model.trained


def test_batch_transforms_run_in_training_only_and_repeat():
    class Mixing(Numbers):
        def augment_batch(self, batch, generator):
            return {**batch, "mix": torch.rand((), generator=generator) + batch["noise"]}

    def make():
        return Mixing(batch_size=4, batch_transforms=lambda batch: {**batch, "noise": torch.rand(())})

    state = torch.get_rng_state()
    draws = [batch["mix"].item() for batch in make().train_dataloader()]
    assert torch.equal(torch.get_rng_state(), state)
    assert len(set(draws)) == 6
    assert make().batch_at(0, 4)["mix"].item() == draws[4]
    assert "noise" not in next(iter(make().val_dataloader()))


def fails(sample):
    return 1 / 0


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_transforms_error_names_the_sample_and_keeps_the_traceback(num_workers):
    module = DataModule(Rows(1, names=["a.jpg"]), val=None, train_transforms=fails, num_workers=num_workers)
    with pytest.raises(DataError, match=r"'a\.jpg'.*ZeroDivisionError") as caught:
        list(module.train_dataloader())
    assert "return 1 / 0" in str(caught.getrepr(style="native"))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_transforms": lambda sample: None}, "returned None"),
        ({"batch_transforms": lambda batch: None}, "returned None"),
        ({"train_transforms": dict}, "Pass an instance"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"cache": "ram"}, "'auto' for memory"),
        ({"length": 0}, "holds no samples"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        list(Numbers(**arguments).train_dataloader())


def test_a_killed_worker_is_an_error_and_the_next_pass_works():
    loader = Numbers(400, batch_size=4, num_workers=2).train_dataloader()
    with pytest.raises(RuntimeError, match="worker"):
        for step, _ in enumerate(loader):
            if step == 2:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    assert len(flat(ids_of(loader))) == 320


def test_a_worker_that_is_killed_while_it_hands_its_memory_over_is_named(monkeypatch):
    def cut_off(*_):
        patch.setattr(signal_handling, "_error_if_any_worker_fails", lambda: None)  # which may come too late
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        raise ConnectionResetError

    loader = DataModule([torch.zeros(4096)] * 8, val=None, batch_size=2, num_workers=1).train_dataloader()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="worker"):
        patch.setattr(transport.Segment, "__setstate__", cut_off)
        list(loader)
    assert len(list(loader)) == 4
    loader.close()


def test_a_worker_that_is_killed_while_it_looks_whether_to_stop_hangs_nothing():
    def dies_in_the_next_look(sample):
        def watch(frame, event, _):
            if event == "return" or frame.f_lineno > frame.f_code.co_firstlineno + 1:  # inside any lock that it takes
                os.kill(os.getpid(), signal.SIGKILL)
            return watch

        look = ("_worker_loop", "is_set")
        sys.settrace(lambda frame, *_: watch if (frame.f_back.f_code.co_name, frame.f_code.co_name) == look else None)
        return sample

    def load():
        with pytest.raises(RuntimeError, match="worker"):
            list(Numbers(400, batch_size=4, num_workers=1, train_transforms=dies_in_the_next_look).train_dataloader())
        return multiprocessing.active_children()

    assert run_ranks(load, 1, timeout=30) == [[]]


class Damaged(Rows):
    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        return super().__getitem__(index)


def test_skipping_keeps_training_level_and_shrinks_evaluation(caplog):
    train, val = (DataModule(Rows(100)).indices(split).tolist() for split in ("train", "val"))
    bad = {train[0], train[9], val[0]}

    def make(**arguments):
        return DataModule(Damaged(100, bad=bad), global_batch_size=8, num_workers=0, **arguments)

    loader = make(on_error="skip").train_dataloader()
    batches = ids_of(loader)
    assert [len(batch) for batch in batches] == [8] * 10
    assert set(flat(batches)) == set(train) - bad
    assert ids_of(make(on_error="skip").loader("train", rank=1, world_size=2)) == [batch[1::2] for batch in batches]
    assert set(loader.skipped) == {train[0], train[9]}
    assert f"sample {train[9]}: OSError: unreadable" in caplog.text
    assert flat(ids_of(make(on_error="skip").val_dataloader())) == val[1:]
    with pytest.raises(DataError, match="No sample of this batch"):
        list(make(on_error="skip", eval_batch_size=1).val_dataloader())
    with pytest.raises(DataError, match="pass on_error='skip'"):
        list(make().train_dataloader())
    bad.update(train[:10])
    with pytest.raises(DataError, match="More than 5% of the train split"):
        list(make(on_error="skip").train_dataloader())


def test_a_substitute_is_never_a_sample_that_the_sampler_leaves_out():
    sampler = torch.utils.data.SubsetRandomSampler(range(8))
    module = DataModule(Damaged(100, bad={0, 1, 2}), val=None, sampler=sampler, on_error="skip", num_workers=0)
    assert set(flat(ids_of(module.train_dataloader()))) == set(range(3, 8))


@pytest.mark.slow
def test_two_hundred_epochs_leave_memory_descriptors_and_processes_flat():
    loader = Unbatched(Growing(4), val=None, batch_size=1, num_workers=2).train_dataloader()

    def footprint(epochs):
        for _ in range(epochs):
            list(loader)
        gc.collect()
        processes = [psutil.Process(), *(psutil.Process(child.pid) for child in multiprocessing.active_children())]
        return np.array(
            [(p.pid, p.num_fds(), p.memory_info().rss >> 20) for p in sorted(processes, key=lambda p: p.pid)]
        )

    before, after = footprint(40), footprint(200)
    assert np.array_equal(after[:, :2], before[:, :2])
    assert (after[:, 2] - before[:, 2]).max() < 8


@pytest.mark.parametrize(
    ("cpus", "quota", "ranks", "workers"), [(64, 1e9, 8, 8), (64, 8.5, 2, 4), (2, 1e9, 3, 0), (96, 1e9, 1, 16)]
)
def test_auto_workers_share_the_usable_cpus(monkeypatch, cpus, quota, ranks, workers):
    monkeypatch.setattr(placement, "allowed_cpus", lambda: cpus)
    monkeypatch.setattr(placement, "cpu_quota", lambda: quota)
    assert placement.auto_workers(ranks) == workers


def test_cpus_that_slurm_gave_to_one_rank_are_not_shared_again(monkeypatch):
    monkeypatch.setattr(placement, "allowed_cpus", lambda: 6)
    monkeypatch.setattr(placement, "process_group_rank", lambda: (1, 8))
    os.environ.update(SLURM_CPUS_PER_TASK="6", SLURM_NTASKS="8")
    assert placement.auto_workers(4) == 6


def test_one_ahead_keeps_the_order():
    made = []
    items = one_ahead((made.append(number) or number for number in range(3)), torch.device("cpu"))
    assert [(item, len(made)) for item in items] == [(0, 2), (1, 3), (2, 3)]


def test_the_workers_of_a_dropped_loader_stop_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        before = set(multiprocessing.active_children())
        batches = iter(Numbers(40, num_workers=1, batch_size=2).train_dataloader())
        next(batches)
        assert set(multiprocessing.active_children()) - before
        del batches
        assert not set(multiprocessing.active_children()) - before
    finally:
        gc.enable()


def test_a_batch_that_is_taken_for_a_dict_names_its_fields():
    pair = type("Pair", (Batch,), {"fields": ("inputs", "labels")})()
    with pytest.raises(TypeError, match="Unpack it as inputs, labels"):
        pair["inputs"]
