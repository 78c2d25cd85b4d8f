"""Tables that are kept on disk, with the sizes at which that begins turned down."""

import functools
import gc
import pickle
import resource
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_data_kit import DataError, TabularDataModule
from lightning_data_kit.engine.selection import splitting
from lightning_data_kit.order.orders import Span, listed
from lightning_data_kit.tabular import assembler, cache, fitting, orders, store
from lightning_data_kit.testing import check_datamodule, run_ranks

pytestmark = pytest.mark.slow


def turn_down(set_attribute=setattr):
    for module, name, value in [
        (store, "CELLS_IN_A_PART", 1),  # parts of 1,024 rows
        (store, "PARTS_IN_MEMORY", 1),
        (orders, "LARGE_FROM", 1000),
        (orders, "CELLS_IN_A_BLOCK", 100),
        (orders, "BLOCKS_IN_A_WINDOW", 16),
        (assembler, "BYTES_IN_A_JOB", 20_000),
        (assembler, "BYTES_MAPPED", 10_000),
        (splitting, "_STORED_UP_TO", 1000),
    ]:
        set_attribute(module, name, value)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    turn_down(monkeypatch.setattr)


def folders(root):
    return sorted(path for path in root.glob("*/*") if path.is_dir())


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_table_on_disk_gives_the_batches_of_one_in_memory(people, tmp_path, form):
    frame, path = people(3500), tmp_path / f"people.{form}"
    getattr(frame, f"to_{form}")(path, index=False)
    on_disk = TabularDataModule(path, "bought", cache=tmp_path / "cache", scale="robust", batch_size=100)
    in_memory = TabularDataModule(frame, "bought", scale="robust", batch_size=100)
    for split in ("train", "val"):
        for got, expected in zip(on_disk.loader(split), in_memory.loader(split), strict=True):
            assert all(map(torch.equal, [*got, got.ids], [*expected, expected.ids]))
    assert list((tmp_path / "cache").glob("*/*/cells"))
    rows = on_disk.encoder.rows(on_disk.read(path), labeled=True)
    rows.batch(np.arange(3))
    assert len(pickle.dumps(rows)) < 2000  # as a worker gets them


def test_the_contract(people, tmp_path):
    people(1100)[["age", "country", "bought"]].to_csv(path := tmp_path / "people.csv")

    def make(**arguments):
        turn_down()  # in each rank's process too
        return TabularDataModule(path, "bought", **arguments)

    check_datamodule(make, global_batch_size=64, world_sizes=(2,))


def test_fitting_in_parts_and_from_a_sample_is_close_to_exact(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_SAMPLED", 2000)
    values = np.sort(np.random.default_rng(0).normal(1e9, 3, 20_000))
    scaling = TabularDataModule(pd.DataFrame({"x": values}), val=None).encoder.numbers[0].scaling
    assert (scaling.center, scaling.spread) == pytest.approx((values.mean(), values.std()), rel=1e-7)
    assert 0 < abs(scaling.fill - np.median(values)) < 0.25


def test_what_only_a_late_part_shows_counts_for_the_whole_column(from_csv, whole):
    frame = pd.DataFrame({"code": ["1.10", "1.1"] * 1500 + ["007"] * 2, "size": [*range(3001), "tall"]})
    with pytest.raises(DataError, match="line 3003: 'tall'"):
        from_csv(frame).setup("fit")
    assert whole(from_csv(frame, missing="tall")).categorical[[0, 1, -1], 0].tolist() == [3, 2, 1]


def test_ranks_share_one_copy_and_a_changed_file_is_read_again(people, tmp_path):
    people(2500).to_csv(path := tmp_path / "people.csv")
    make = functools.partial(TabularDataModule, path, "bought", cache=tmp_path / "cache")

    def first_batch():
        turn_down()
        return next(iter(make().train_dataloader())).numeric

    first, second = run_ranks(first_batch, 2)
    assert torch.equal(first, second)
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("*/*/*")}
    assert len(folders(tmp_path / "cache")) == 4  # the cells, the encoder, the training ids and the encoded rows
    assert torch.equal(first_batch(), first)
    assert written == {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("*/*/*")}
    people(2500, seed=1).to_csv(path)
    assert not torch.equal(first_batch(), first)


def test_the_cache_keeps_nothing_half_made_and_prunes_only_what_is_old(tmp_path, monkeypatch):
    def fill(folder):
        (folder / "cells").write_text("a")

    def fail(folder):
        fill(folder)
        raise OSError("No space left on device")

    kept = cache.TableCache(tmp_path)
    with pytest.raises(DataError, match="more room"):
        kept.get("key", fail)
    assert not folders(tmp_path)
    monkeypatch.setattr(cache, "SHARE_OF_DISK", 0)
    kept.get("first", fill), kept.get("second", fill)
    assert len(folders(tmp_path)) == 2
    monkeypatch.setattr(cache, "IN_USE_SECONDS", -1)
    assert [kept.get("third", fill)] == folders(tmp_path)


def test_a_damaged_cache_is_made_again(from_csv, people, whole, tmp_path):
    expected = whole(from_csv(people(2500), cache=tmp_path / "cache")).numeric
    for name in ("cells", "index.json", "value.json", "numeric"):
        next((tmp_path / "cache").glob(f"*/*/{name}")).write_bytes(b"{")
        module = TabularDataModule(tmp_path / "table.csv", val=None, cache=tmp_path / "cache")
        assert torch.equal(whole(module).numeric, expected)


def test_a_cache_that_cannot_be_written_is_named_and_a_small_table_needs_none(from_csv, people, whole, tmp_path):
    (tmp_path / "file").touch()
    assert len(whole(from_csv(people(), cache=tmp_path / "file/cache")).ids) == 200
    with pytest.raises(DataError, match="a folder that you can write to"):
        from_csv(people(2500), cache=tmp_path / "file/cache").setup("fit")


def test_a_disk_that_fills_up_stops_every_rank_and_leaves_nothing_half_made(people, tmp_path):
    people(2500).to_csv(path := tmp_path / "people.csv")

    def fit():
        turn_down()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(DataError, match="more room"):
            TabularDataModule(path, "bought", cache=tmp_path / "cache").setup("fit")

    run_ranks(fit, 2)
    assert not folders(tmp_path / "cache")


def test_nothing_is_written_beside_the_data(people, whole, tmp_path):
    (folder := tmp_path / "data").mkdir()
    people(2500).to_csv(folder / "people.csv")
    written = folder.stat().st_mtime_ns
    assert len(whole(TabularDataModule(folder, "bought", val=None)).ids) == 2500
    assert folder.stat().st_mtime_ns == written


def test_without_a_cache_nothing_is_left(from_csv, people, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module = from_csv(people(2500), cache=False)
    assert len(whole(module).ids) == 2500
    assert folders(tmp_path)
    del module
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(0, 2**64 - 1))
def test_a_disk_order_is_a_permutation_whose_windows_are_announced(length, block, key):
    order = orders.DiskOrder(Span(0, length), block, key)
    ids = listed(order)
    assert sorted(ids.tolist()) == list(range(length))
    position = key % length
    assert order.take(np.array([position])) == ids[position]
    stretches = order.stretches(order.window_start(position), position + order.window)
    assert any(first <= ids[position] < stop for first, stop in stretches)


def test_a_disk_order_mixes_a_sorted_file_and_reads_few_stretches(monkeypatch):
    monkeypatch.undo()
    length, block = 50_000_000, 3000
    first, second = (orders.DiskOrder(Span(0, length), block, key) for key in (1, 2))
    batch = first.take(np.arange(256))
    assert len(set(batch * 100 // length)) > 80  # of 100 classes; a full permutation gives 92
    assert len(set(first.take(np.arange(10**6)) // block)) <= 2 * orders.BLOCKS_IN_A_WINDOW
    assert np.isin(batch, second.take(np.arange(10**6))).mean() < 0.1
