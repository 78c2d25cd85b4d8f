"""batch_by: a query's rows stay in one split, one batch and one rank."""

import copy
import decimal
import functools
import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_data_kit import DataError, TabularDataModule
from lightning_data_kit.tabular import orders, store
from lightning_data_kit.testing import check_datamodule


def searches(queries=40, seed=0, longest=9):
    """Make queries of several sizes, with their rows in no order."""
    rng = np.random.default_rng(seed)
    query = rng.permutation(np.repeat(np.arange(queries), rng.integers(1, longest, queries)))
    columns = {"query": [f"q{it}" for it in query], "day": query // 4, "x": rng.normal(size=len(query))}
    return pd.DataFrame(columns | {"clicked": rng.integers(0, 2, len(query))})


def module(frame, **arguments):
    return TabularDataModule(frame, "clicked", **{"batch_by": "query", **arguments})


def groups_in(batch):
    return [ids.tolist() for ids in batch.ids.split(batch.group_bounds.diff().tolist())]


def steps_of(module, split, ranks):
    """Return each step's groups, by rank."""
    for rank in range(ranks):
        yield [groups_in(batch) for batch in copy.copy(module).loader(split, rank=rank, world_size=ranks)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(
    "arguments", [{}, {"eval_transforms": lambda row: row, "train_transforms": lambda row: row, "num_workers": 0}]
)
def test_each_group_comes_once_and_whole(ranks, arguments):
    frame = searches()
    made = module(frame, test=0.2, predict=frame.drop(columns="clicked"), batch_size=2, **arguments)
    expected, found = sorted(it.tolist() for it in frame.groupby("query").indices.values()), {}
    for split in ("train", "val", "test", "predict"):
        by_rank = list(steps_of(made, split, ranks))
        assert len(set(map(len, by_rank))) == 1
        assert {len(step) for steps in by_rank for step in steps[:-2]} <= {2}
        found[split] = [group for steps in by_rank for step in steps for group in step]
    assert sorted(found.pop("predict")) == sorted(itertools.chain(*found.values())) == expected
    assert made.feature_names == ["day", "x"]


def test_group_numbers_follow_the_table_and_epochs_differ():
    frame = searches()
    made = module(frame, batch_size=4)
    first, second = (made.batch_at(epoch, 0) for epoch in range(2))
    assert first.group.tolist() == pd.factorize(frame["query"])[0][first.ids].tolist()
    assert set(first.group.tolist()) != set(second.group.tolist())
    assert len(module(frame, batch_size=5, drop_last=True, val=None).train_dataloader()) == 8
    assert "group" in made.preview().info["text"] and made.check().ok


def test_the_contract():
    make = functools.partial(module, searches(), test=0.2, predict=searches(9, 1).drop(columns="clicked"))
    check_datamodule(make)


@pytest.mark.parametrize(("ranks", "size"), [(1, 7), (2, 3), (3, 1)])
def test_a_resume_on_other_ranks_gives_the_groups_that_are_left(ranks, size):
    frame = searches()
    stopped = module(frame, batch_size=4)
    seen = [group for batch in itertools.islice(stopped.train_dataloader(), 3) for group in groups_in(batch)]
    by_rank = []
    for rank in range(ranks):
        resumed = module(frame, batch_size=size)
        resumed.load_state_dict(stopped.state_dict())
        by_rank.append([groups_in(batch) for batch in resumed.loader("train", rank=rank, world_size=ranks)])
    assert len(by_rank[0][0]) == size
    seen += [group for steps in by_rank for step in steps for group in step]
    assert sorted(seen) == sorted(group for step in next(steps_of(module(frame), "train", 1)) for group in step)


@pytest.mark.parametrize("arguments", [{"order_by": "x"}, {"group_by": "day"}, {"folds": 3}, {"stratify": True}])
def test_no_way_of_cutting_separates_a_group(arguments):
    frame = searches()
    made = module(frame, **arguments)
    assert not set(frame["query"][made.indices("train")]) & set(frame["query"][made.indices("val")])


def test_groups_of_several_columns():
    frame = pd.DataFrame({"user": [1, 2, 1, 2, 1], "day": [2, 1, 2, 2, 1], "x": range(5), "clicked": [0, 1, 0, 1, 0]})
    batch = module(frame, batch_by=["user", "day"], val=None, shuffle=False).batch_at(0, 0)
    assert groups_in(batch) == [[0, 2], [1], [3], [4]]


def test_without_batch_by_a_transform_may_add_a_group_of_its_own():
    made = module(searches(), batch_by=None, train_transforms=lambda row: {**row, "group": "a"}, batch_size=2)
    batch = made.batch_at(0, 0)
    assert batch.group == ["a", "a"] and batch.group_bounds is None


@pytest.mark.parametrize("batch_by", ["query", ["query", "day"]])
def test_a_check_finds_groups_that_two_tables_share(batch_by):
    frame = searches().sort_values("query", ignore_index=True)
    start = frame.index[frame["query"].duplicated()][-10]
    torn = frame.index[start:][frame["query"][start:] == frame["query"][start]] - start
    findings = module(frame[:start], val=frame[start:], batch_by=batch_by).check().findings
    assert [(it.split, it.ids) for it in findings if it.kind == "torn_group"] == [("val", torn.tolist())]
    assert "torn_group" not in [it.kind for it in module(frame, batch_by=batch_by).check().findings]


def test_a_table_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1)
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 1)
    monkeypatch.setattr(orders, "LARGE_FROM", 1000)
    frame = searches(100, longest=50)
    frame.to_parquet(tmp_path / "t.parquet")
    loaders = (module(data, cache=tmp_path / "cache").train_dataloader() for data in (frame, tmp_path / "t.parquet"))
    for expected, got in zip(*loaders, strict=True):
        assert groups_in(got) == groups_in(expected) and torch.equal(got.numeric, expected.numeric)
    assert list((tmp_path / "cache").glob("*/*/group"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"val": list(range(20))}, r"row \d+ is in train, and row \d+ of the same group is in val"),
        ({"sampler": "balanced"}, "leave sampler out"),
        ({"batch_by": "qury"}, "Did you mean 'query'"),
        ({"batch_by": "session"}, "a group in every row, but has:\n  row 3"),
        ({"val": 0.03}, "whole groups or batches cannot be shared among 2 ranks"),
    ],
)
def test_refusals(arguments, message):
    frame = searches().assign(session=lambda it: it["query"].where(it.index != 3))
    with pytest.raises(DataError, match=message):
        len(module(frame, **arguments).loader("val", rank=0, world_size=2))


def test_a_whole_prediction_is_decoded_only_in_the_order_of_its_table():
    frame = pd.DataFrame({"query": np.arange(60) % 20, "x": np.arange(60) / 7, "y": np.arange(60) / 3})

    def decoded(predict):
        module = TabularDataModule(frame, "y", batch_by="query", predict=predict, eval_batch_size=4)
        return module.decode([batch.ids.float() for batch in module.predict_dataloader()])

    assert decoded(frame.sort_values("query")).tolist() == list(range(60))
    with pytest.raises(DataError, match="not in the order of the table"):
        decoded(frame)


@pytest.mark.parametrize(
    "queries",
    [
        2**60 + np.arange(20),
        np.uint64(2**63) + np.arange(20, dtype=np.uint64),
        [decimal.Decimal(10**25 + number) for number in range(20)],
        [f"1.{number + 1}" for number in range(20)],
    ],
)
def test_ids_that_are_equal_as_floats_are_different_groups(queries):
    frame = pd.DataFrame({"query": np.repeat(queries, 2), "x": np.arange(40.0), "clicked": [0, 1] * 20})
    batch = module(frame, missing="?", val=None, shuffle=False).batch_at(0, 0)
    assert batch.group.tolist() == np.repeat(range(20), 2).tolist()
