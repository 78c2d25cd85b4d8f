"""Accelerate runs a loader as it does a DataLoader, without sharding it again."""

import contextlib
import io
import itertools
import os
import runpy
import sys

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from lightning_data_kit import CombinedDataModule, DataError, ResumeError, StreamDataModule
from lightning_data_kit.testing import run_ranks
from tests.clusters.jobs import ALL_ONCE
from tests.helpers import Numbers, Rows, flat, ids_of


@pytest.fixture(autouse=True)
def no_accelerator_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def numbers(**arguments):
    return Numbers(30, **({"val": None, "batch_size": 4, "seed": 1} | arguments))


def stream(steps=8):
    rows = Rows(30)
    arguments = {"steps_per_epoch": steps, "val": None, "batch_size": 4, "seed": 1, "num_workers": 0}
    return StreamDataModule(lambda: (rows[index] for index in range(30)), **arguments)


def epochs_of(data, count=3):
    loader = data.train_dataloader()
    return [ids_of(loader) for _ in range(count)]


@pytest.mark.parametrize("make", [numbers, stream])
@pytest.mark.parametrize("steps", [0, 3, 7, 8, 20])
def test_skipping_gives_the_rest_of_the_epoch_and_then_the_next(make, steps):
    expected, loader = epochs_of(make()), make().train_dataloader()
    loader.set_epoch(1)
    assert ids_of(skip_first_batches(loader, steps)) == expected[1][steps:]
    assert ids_of(loader) == expected[2]


def test_skipping_in_an_unknown_epoch_is_refused():
    loader = Accelerator(cpu=True).prepare(numbers().train_dataloader())
    for _ in range(2):
        with pytest.raises(ResumeError, match="set_epoch"):
            list(skip_first_batches(loader, 3))
        next(iter(loader))
    assert ids_of(skip_first_batches(loader, 0)) == epochs_of(numbers())[0]


def test_skipped_samples_are_not_read_and_draws_are_the_same(monkeypatch):
    expected, read, get = list(numbers().train_dataloader())[5:], [], Rows.__getitem__
    loader = numbers().train_dataloader()
    loader.module.state_dict()  # fingerprints the data
    monkeypatch.setattr(Rows, "__getitem__", lambda rows, index: read.append(index) or get(rows, index))
    loader.set_epoch(0)
    before, rest = torch.get_rng_state(), skip_first_batches(loader, 5)
    assert len(rest) == 3
    torch.testing.assert_close(list(rest), expected, rtol=0, atol=0)
    assert read == flat(ids_of(expected))
    assert torch.equal(torch.get_rng_state(), before)


def test_skipping_with_workers_in_evaluation_and_in_a_combination():
    data = numbers(val=0.4, num_workers=1)
    assert ids_of(skip_first_batches(data.val_dataloader(), 1)) == ids_of(data.val_dataloader())[1:]
    data.teardown()
    whole, rest = (CombinedDataModule({"a": numbers(), "b": numbers(batch_size=7)}).train_dataloader() for _ in "12")
    rest.set_epoch(0)
    torch.testing.assert_close(list(skip_first_batches(rest, 5)), list(whole)[5:], rtol=0, atol=0)


@pytest.mark.parametrize("make", [numbers, stream])
@pytest.mark.parametrize("habit", ["nothing", "skip", "set_epoch and skip", "register and skip"])
@pytest.mark.parametrize("steps", [1, 3, 8])
def test_load_state_goes_on_with_the_next_batch_whatever_the_script_does(tmp_path, make, habit, steps):
    def prepared():
        accelerator, data = Accelerator(cpu=True), make()
        if "register" in habit:
            accelerator.register_for_checkpointing(data)
        return accelerator, accelerator.prepare(data.train_dataloader())

    accelerator, loader = prepared()
    trained = ids_of(loader) + ids_of(itertools.islice(loader, steps))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    if "set_epoch" in habit:
        loader.set_epoch(1)
    if "skip" in habit:
        trained += ids_of(accelerator.skip_first_batches(loader, steps))
    for _ in range(loader.epoch, 3):
        trained += ids_of(loader)
    assert trained == flat(epochs_of(make()))


def test_a_stream_of_unknown_length_is_skipped_only_to_a_restored_place(tmp_path):
    with pytest.raises(DataError, match="unknown length"):
        ids_of(skip_first_batches(stream(None).train_dataloader(), 3))
    first, later = Accelerator(cpu=True), Accelerator(cpu=True)
    trained = ids_of(itertools.islice(first.prepare(stream(None).train_dataloader()), 3))
    first.save_state(tmp_path)
    loader = later.prepare(stream(None).train_dataloader())
    later.load_state(tmp_path)
    assert trained + ids_of(skip_first_batches(loader, 3)) + ids_of(loader) == flat(epochs_of(stream(None), 2))


@pytest.mark.parametrize(("saved", "skipped"), [(3, 2), (3, 0), (3, 8), (8, 4)])
def test_a_skip_that_contradicts_the_checkpoint_is_refused(saved, skipped):
    first, later = numbers(), numbers()
    list(itertools.islice(first.train_dataloader(), saved))
    later.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match="without skip_first_batches"):
        list(skip_first_batches(later.train_dataloader(), skipped))


@pytest.mark.parametrize("make", [numbers, stream])
def test_an_epoch_ends_its_last_accumulation_window_and_none_is_saved_half_done(tmp_path, make):
    accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=3), []
    loader = accelerator.prepare(make().train_dataloader())
    for _ in itertools.chain(loader, skip_first_batches(loader, 6)):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
        if not accelerator.sync_gradients:
            with pytest.raises(DataError, match="sync_gradients"):
                accelerator.save_state(tmp_path)
    assert synced == [False, False, True, False, False, True, False, True, False, True]
    assert not accelerator.gradient_state.in_dataloader


def test_to_others_the_loader_is_no_dataloader():
    loader = Accelerator(cpu=True).prepare(numbers().train_dataloader())
    assert not isinstance(loader, DataLoader)
    assert not any(hasattr(loader, name) for name in ("sampler", "batch_sampler", "batch_size", "collate_fn"))


def test_two_ranks_get_each_sample_once():
    def run():
        accelerator = Accelerator(cpu=True)
        data = Numbers(43, val=list(range(21)), batch_size=4, seed=0)
        train, val = accelerator.prepare(data.train_dataloader(), data.val_dataloader())
        trained = [accelerator.gather_for_metrics(batch["id"]) for batch in accelerator.prepare(train)]
        scored = [accelerator.gather_for_metrics((batch["id"], batch["x"])) for batch in val]
        ids, x = map(torch.cat, zip(*scored, strict=True))
        torch.testing.assert_close(x[:, 0], ids / 10)
        objects = [accelerator.gather_for_metrics(batch["id"].tolist()) for batch in val]
        padded = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(DataLoader(range(21), 4))]
        assert sorted(torch.cat(trained).tolist()) == data.indices("train").tolist()
        return sorted(ids.tolist()), sorted(flat(objects)), torch.cat(padded).tolist()

    assert run_ranks(run, 2) == [(list(range(21)),) * 3] * 2


def test_what_would_go_wrong_on_two_ranks_is_refused():
    def run():
        accelerator, loader = Accelerator(cpu=True), numbers().train_dataloader()
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=len(loader))
        with pytest.raises(DataError, match="2 times too early"):
            accelerator.prepare(optimizer, loader, scheduler)
        with pytest.raises(DataError, match="sharded already"):
            prepare_data_loader(loader)
        uneven = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(even_batches=False))
        with pytest.raises(DataError, match="sharded already"):
            list(uneven.prepare(skip_first_batches(loader, 1)))
        splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
        with pytest.raises(DataError, match="global_batch_size"):
            splitting.prepare(loader)
        return ids_of(splitting.prepare(numbers(batch_size=None, global_batch_size=4).train_dataloader()))

    assert run_ranks(run, 2) == [[ids[rank::2] for ids in epochs_of(numbers())[0]] for rank in range(2)]


def test_the_example_goes_on_after_a_failure_on_more_ranks(tmp_path):
    def run(failing_batch):
        os.environ["ACCELERATE_USE_CPU"], sys.argv[1:] = "true", [str(tmp_path), "--pause=0"]
        backward, calls = Accelerator.backward, itertools.count()

        def failing(accelerator, loss):
            if next(calls) == failing_batch:
                raise InterruptedError
            backward(accelerator, loss)

        Accelerator.backward = failing
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(InterruptedError):
            runpy.run_module("examples.clusters.accelerate_loop", run_name="__main__")
        return output.getvalue()

    assert ALL_ONCE not in run_ranks(lambda: run(45), 2)[0]
    output = run_ranks(lambda: run(None), 3)[0]
    assert output.startswith("Starting in epoch 1 on 3 ranks.") and output.endswith(f"{ALL_ONCE}\n")
