import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_data_kit import (
    DataError,
    DataModule,
    DatasetDataModule,
    LanguageModelDataModule,
    Part,
    ResumeError,
    StreamDataModule,
    TabularDataModule,
    TextDataModule,
)
from lightning_data_kit.testing import check_datamodule


def epochs(dm, count):
    loader = dm.train_dataloader()
    return [torch.cat(list(loader)).tolist() for _ in range(count)]


@pytest.mark.parametrize("seed", range(8))
def test_weights_are_shares_and_no_sample_repeats_before_its_part_is_through(seed):
    rng = np.random.default_rng(seed)
    sizes, weights = rng.integers(1, 60, 3).tolist(), rng.uniform(0.2, 1, 3)
    parts = [Part(range(100 * at, 100 * at + sizes[at]), weight=float(weights[at])) for at in range(3)]
    drawn = epochs(DataModule(parts, val=None, seed=seed, num_workers=0), 9)
    for at, size in enumerate(sizes):
        own = [[value for value in epoch if value // 100 == at] for epoch in drawn]
        assert all(abs(len(epoch) - weights[at] / weights.sum() * sum(sizes)) < 1 for epoch in own)
        line = [value for epoch in own for value in epoch]
        rounds = [line[start : start + size] for start in range(0, len(line), size)]
        assert all(len(set(each)) == len(each) for each in rounds)
        assert size < 8 or rounds[0] != rounds[1]
    assert [value // 100 for value in drawn[0]] != sorted(value // 100 for value in drawn[0])


def test_a_weighted_epoch_resumes_on_other_ranks_but_not_under_other_weights():
    def make(weight=3):
        parts = [Part(range(50), weight=1), Part(range(100, 110), weight=weight)]
        return DataModule(parts, global_batch_size=6, num_workers=0, seed=0)

    expected, loader = epochs(make(), 2)[1], make().train_dataloader()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    state, shares = json.loads(json.dumps(loader.state_dict())), []
    for rank in range(2):
        (dm := make()).load_state_dict(state)
        shares.append(torch.cat(list(dm.loader("train", rank=rank, world_size=2))))
    assert torch.stack(shares, 1).flatten().tolist() == expected[12:]
    (dm := make(1)).load_state_dict(state)
    with pytest.raises(ResumeError, match="another order"):
        list(dm.train_dataloader())


def test_lists_of_ids_run_on_from_part_to_part():
    dm = DataModule([Part(range(10)), Part(range(100, 110))], val=[3, 12], num_workers=0)
    assert next(iter(dm.val_dataloader())).tolist() == [3, 102]
    assert len(dm.indices("train")) == 18


def test_samples_that_look_like_parts_stay_samples():
    dm = DatasetDataModule([{"data": "a", "weight": 1.0}] * 4, val=None, num_workers=0)
    assert next(iter(dm.train_dataloader()))["data"] == ["a"] * 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DataModule([Part([1], weight=1), Part([2])]), "every Part or to none"),
        (lambda: DataModule([Part([1], weight=1)], sampler="balanced"), "so does sampler"),
        (lambda: DataModule([1], val=Part([2], weight=1)), "takes no weight"),
        (lambda: DataModule([1], predict=Part([2])), "predict takes one"),
        (lambda: DataModule([Part([1], name="a"), Part([2], name="a")]), "Two parts"),
        (lambda: DataModule([Part([1], images="folder")]).setup(), "takes no images"),
        (lambda: DatasetDataModule([Part([(1, 0)])], label_map={0: 1}).setup(), "cannot be applied"),
        (lambda: StreamDataModule([Part([1])]), "takes no Part"),
        (lambda: LanguageModelDataModule([Part("a.txt", weight=1)], 4, shuffle=False), "in its order"),
        (lambda: TabularDataModule([Part("a.csv", weight=1)], "y", batch_by="query"), "each group once"),
        (lambda: TextDataModule([Part("a.csv", weight=1)], max_tokens=99), "same texts"),
        (lambda: Part([1], weight=-1), "from 0 up"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(DataError, match=message):
        build()


def frame(count, first, labels):
    numbers = np.arange(first, first + count)
    columns = {"x": numbers / 2, "town": [f"t{first}"] * count, "words": [f"w{first} n{it}" for it in numbers]}
    return pd.DataFrame({**columns, "y": [labels[it % 2] for it in numbers]})


@pytest.fixture
def tables(tmp_path):
    frame(30, 0, ["no", "yes"]).to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    frame(20, 100, [0, 1]).rename(columns={"x": "X"}).iloc[:, ::-1].to_parquet(tmp_path / "b.parquet")
    return [Part(tmp_path / "a.csv"), Part(tmp_path / "b.parquet", label_map={0: "no", 1: "yes"})]


def test_tables_share_an_encoder_that_is_fitted_on_the_training_rows_of_all(tables):
    dm = TabularDataModule(tables, target="y", drop=["words"], batch_size=64, stratify=True)
    (batch,) = dm.train_dataloader()
    values = np.append(np.arange(30), np.arange(100, 120))[batch.ids] / 2
    assert dm.classes == ["no", "yes"] and batch.parts.bincount().tolist() == [24, 16]
    assert batch.numeric[:, 0].numpy() == pytest.approx((values - values.mean()) / values.std(), abs=0.02)
    assert batch[2].tolist() == (batch.ids % 2).tolist()
    assert len(batch.categorical[:, 0].unique()) == 2


def test_a_table_that_grows_keeps_its_held_out_rows(tables):
    first = TabularDataModule(tables, target="y", drop=["words"])
    state, before = first.state_dict(), first.indices("val")
    frame(40, 0, ["no", "yes"]).to_csv(tables[0].data, index=False)
    (dm := TabularDataModule(tables, target="y", drop=["words"])).load_state_dict(state)
    assert dm.indices("val").tolist() == (before + 10 * (before >= 30)).tolist()


def test_tables_with_other_columns_or_a_torn_group_are_refused():
    first, second = frame(30, 0, ["no", "yes"]), frame(30, 100, ["no", "yes"])
    with pytest.raises(DataError, match=r"has the columns \['town'\]"):
        TabularDataModule([Part(first), Part(second.drop(columns="town"))], target="y").setup()
    parts = [Part(first.assign(town=range(30))), Part(second.assign(town=np.arange(30) % 2))]
    with pytest.raises(DataError, match="holds out what"):
        TabularDataModule(parts, target="y", group_by="town", val=0.4, split_seed=1).setup()


def test_texts_share_a_vocabulary(tables, tmp_path):
    for label in ("no", "yes"):
        (tmp_path / "folder" / label).mkdir(parents=True)
        for number in range(5):
            (tmp_path / "folder" / label / f"{number}.txt").write_text(f"file {label}{number}")
    dm = TextDataModule([*tables, Part(tmp_path / "folder")], text="words", target="y", batch_size=64, num_workers=0)
    (batch,) = dm.train_dataloader()
    assert dm.classes == ["no", "yes"] and batch.parts.bincount().tolist() == [24, 16, 8]
    assert batch.target.tolist() == [int(it % 2 if it < 50 else it >= 55) for it in batch.ids.tolist()]
    assert all(word in dm.vocab for word in ("w0", "w100", "file"))
    assert f"n{dm.indices('val')[0]}" not in dm.vocab


@pytest.mark.parametrize("kind", ["table", "text", "dataset"])
def test_contract_and_check(tables, kind):
    sets = [Part(TensorDataset(torch.arange(first, first + 20.0), torch.arange(20) % 2)) for first in (0, 100)]
    make = {
        "table": functools.partial(TabularDataModule, tables, target="y", drop=["words"]),
        "text": functools.partial(TextDataModule, tables, target="y", text="words"),
        "dataset": functools.partial(DatasetDataModule, sets),
    }[kind]
    check_datamodule(make, world_sizes=())
    report = make(num_workers=0).check()
    assert report.samples["val"] and not [it for it in report.findings if it.kind in ("refused", "unreadable")]


@pytest.mark.parametrize("kind", ["table", "text"])
def test_the_shared_label_map_follows_a_parts_own_and_drops(tables, kind):
    frame(30, 0, ["no", "maybe"]).to_csv(tables[0].data, index=False)
    settings = {"target": "y", "label_map": {"maybe": None, "yes": "sure"}, "val": None, "batch_size": 64}
    if kind == "table":
        dm = TabularDataModule(tables, drop=["words"], **settings)
    else:
        dm = TextDataModule(tables, text="words", num_workers=0, **settings)
    (batch,) = dm.train_dataloader()
    assert dm.classes == ["no", "sure"] and batch.parts.bincount().tolist() == [15, 20]
    assert batch[2].tolist() == (batch.ids % 2).tolist()


def test_each_table_keeps_its_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n0,5;a\n1,5;b\n")
    pd.DataFrame({"x": [1.234, 2.125], "y": ["a", "b"]}).to_parquet(tmp_path / "b.parquet")
    parts = [Part(tmp_path / "a.csv"), Part(tmp_path / "b.parquet")]
    (batch,) = TabularDataModule(parts, target="y", val=None, shuffle=False).train_dataloader()
    assert batch.numeric[:, 0].argsort().tolist() == [0, 2, 1, 3]


def test_a_table_as_held_out_data_has_its_own_labels(tables):
    dm = TabularDataModule(tables[0].data, target="y", drop=["words"], val=tables[1])
    (batch,) = dm.val_dataloader()
    assert batch[2].tolist() == [0, 1] * 10


def test_a_table_that_is_divided_into_parts_holds_out_no_trained_row():
    whole = frame(100, 0, ["no", "yes"])
    first = TabularDataModule(whole, target="y", drop=["words"])
    dm = TabularDataModule([Part(whole[:50]), Part(whole[50:])], target="y", drop=["words"])
    dm.load_state_dict(first.state_dict())
    assert dm.indices("val").tolist() == first.indices("val").tolist()


def test_a_new_part_of_unnamed_samples_is_cut_afresh():
    first = DataModule([Part(range(50))])
    (dm := DataModule([Part(range(50)), Part(range(100, 120))])).load_state_dict(first.state_dict())
    assert dm.indices("val")[:10].tolist() == first.indices("val").tolist() and len(dm.indices("val")) == 14
