import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_data_kit import DataError, DataModule
from tests.helpers import Rows, flat, ids_of

SPLITS = ("train", "val", "test")


def cut(source, **arguments):
    module = DataModule(source, **arguments)
    return [module.indices(split) for split in SPLITS]


def named(count):
    return [f"cam{number % 7}/frame_{number}.jpg" for number in range(count)]


def test_orders_and_splits_never_change():
    """Checkpoints of every release count on these."""
    module = DataModule(Rows(12), batch_size=5, num_workers=0, seed=3)
    assert module.indices("val").tolist() == [8, 10]
    assert ids_of(module.train_dataloader()) == [[3, 4, 5, 0, 1], [7, 11, 2, 6, 9]]
    assert cut(Rows(20, names=named(20)), test=0.1)[2].tolist() == [3, 11]
    assert DataModule(Rows(10**5), batch_size=4).batch_at(2, 777)["id"].tolist() == [51891, 89689, 33673, 16384]
    assert DataModule(Rows(10**9), batch_size=4).batch_at(2, 777)["id"].tolist() == [
        443514175,
        994101418,
        40291581,
        715451447,
    ]
    assert cut(Rows(20, labels=np.arange(20) % 3), stratify=True)[1].tolist() == [3, 6, 8, 10]


@given(st.integers(3, 400), st.floats(0.01, 0.45), st.floats(0.01, 0.45), st.booleans(), st.booleans())
def test_fractions_partition_the_data(length, val, test, has_names, stratify):
    source = Rows(length, names=named(length) if has_names else None, labels=np.arange(length) % 2)
    parts = cut(source, val=val, test=test, stratify=stratify)
    assert sorted(np.concatenate(parts)) == list(range(length))
    assert all(len(part) for part in parts)
    assert abs(len(parts[1]) - val * length) <= 2
    assert abs(len(parts[2]) - test * length) <= 2


def test_the_split_seed_decides_and_the_training_seed_does_not():
    assert np.array_equal(cut(Rows(50), seed=1)[1], cut(Rows(50), seed=2)[1])
    assert not np.array_equal(cut(Rows(50))[1], cut(Rows(50), split_seed=1)[1])


def test_names_that_are_not_the_samples_do_not_matter():
    assert np.array_equal(cut(Rows(50, names=["cat", "dog"]))[1], cut(Rows(50))[1])


def test_val_and_test_do_not_move_each_other():
    assert np.array_equal(cut(Rows(100), test=0.1)[2], cut(Rows(100), val=0.4, test=0.1)[2])
    assert np.array_equal(cut(Rows(100), test=0.1)[1], cut(Rows(100))[1])


@pytest.mark.parametrize("arguments", [{}, {"stratify": True}, {"group_by": r"frame_(\d{1,3})"}, {"folds": 4}])
def test_named_splits_survive_reordering_and_new_data(arguments):
    def val_names(names):
        labels = [int(name[3]) for name in names]
        return {names[i] for i in cut(Rows(len(names), names=names, labels=labels), **arguments)[1]}

    names = named(5050)
    before = val_names(names[:5000])
    assert val_names(list(np.random.default_rng(0).permutation(names[:5000]))) == before
    assert len((val_names(names) ^ before) - set(names[5000:])) < 25


def test_stratify_keeps_shares_and_gives_rare_classes_to_both_sides():
    labels = np.repeat(["a", "b", "c", "pair", "single"], [700, 200, 97, 2, 1])
    train, val, _ = cut(Rows(1000, columns={"Kind": labels}), stratify="kind")
    counts = pd.Series(labels[val]).value_counts()
    assert all(abs(counts[name] - share) <= 1.5 for name, share in {"a": 140, "b": 40, "c": 19.4}.items())
    assert counts["pair"] == 1
    assert {"pair", "single"} <= set(labels[train])


@pytest.mark.parametrize("split_seed", range(8))
def test_multi_label_stratify_reaches_both_sides(split_seed):
    rng = np.random.default_rng(split_seed)
    labels = [[0] for _ in range(200)]
    for rare in range(1, 16):
        for sample in rng.choice(200, 3, replace=False):
            labels[sample].append(rare)
    labels[0] = []
    for side in cut(Rows(200, labels=labels), stratify=True, split_seed=split_seed)[:2]:
        assert {label for sample in side for label in labels[sample]} == set(range(16))


def test_many_small_classes_do_not_skew_the_share():
    _, val, _ = cut(Rows(2100, labels=np.arange(2100) // 7), stratify=True)
    assert len(val) == 420


def test_stratify_by_a_measurement_uses_its_deciles():
    prices = np.random.default_rng(0).lognormal(size=1000)
    _, val, _ = cut(Rows(1000, columns={"price": prices}), stratify="price")
    assert abs((prices[val] > np.quantile(prices, 0.9)).sum() - 20) <= 1


@pytest.mark.parametrize("group_by", ["camera", r"^cam\d", lambda name: name[:4]])
@pytest.mark.parametrize("stratify", [False, True])
def test_no_group_straddles(group_by, stratify):
    cameras = np.arange(140) % 7
    source = Rows(140, names=named(140), columns={"camera": cameras}, labels=np.arange(140) % 3)
    sides = [set(cameras[ids]) for ids in cut(source, test=0.15, group_by=group_by, stratify=stratify)]
    assert all(sides)
    assert sum(map(len, sides)) == 7


def test_groups_with_mixed_classes_are_stratified_by_their_shares():
    rng, groups = np.random.default_rng(0), np.arange(10_000) // 100
    source = Rows(10_000, labels=rng.random(10_000) < rng.beta(0.5, 3, 100)[groups], columns={"g": groups})
    for split_seed in range(8):
        val = cut(source, stratify=True, group_by="g", split_seed=split_seed)[1]
        assert abs(source.labels[val].mean() - source.labels.mean()) < 0.035


@pytest.mark.parametrize("split_seed", range(8))
def test_a_large_group_is_not_held_out(split_seed):
    source = Rows(1000, columns={"g": np.arange(1000) < 900})
    assert len(cut(source, group_by="g", split_seed=split_seed)[1]) == 100


def test_the_sources_own_groups_hold_beside_group_by():
    own, asked = np.arange(200) // 2, (np.arange(200) + 1) // 2 + np.arange(200) // 10 * 1000
    parts = cut(Rows(200, groups=own, columns={"g": asked}), group_by="g")
    for groups in (own, asked):
        assert not set(groups[parts[0]]) & set(groups[parts[1]])


@pytest.mark.parametrize("write", [int, str, lambda day: str(np.datetime64("2020-01-01") + day)])
def test_order_by_holds_out_the_latest_whole_days(write):
    days = np.random.default_rng(0).permutation(99) // 3
    train, val, test = cut(Rows(99, columns={"day": [write(day) for day in days]}), test=0.1, order_by="day")
    assert days[train].max() < days[val].min() <= days[val].max() < days[test].min()


def test_split_column():
    column = ["Train", "train ", "VALID", "test", "training", "validation"]
    assert [ids.tolist() for ids in cut(Rows(6, columns={"set": column}), split_column="set")] == [
        [0, 1, 4],
        [2, 5],
        [3],
    ]


def test_true_marks_validation_unless_the_column_is_named_for_training():
    def cut_by(name):
        return cut(Rows(4, columns={name: [True, False, False, True]}), split_column=name)

    for name in ("is_valid", "new_strain"):
        assert [ids.tolist() for ids in cut_by(name)[:2]] == [[1, 2], [0, 3]]
    for name in ("is_train", "isTraining", "TRAIN"):
        with pytest.raises(DataError, match="True means validation"):
            cut_by(name)


def test_split_column_without_validation_rows_cuts_the_fraction_from_training():
    train, val, test = cut(Rows(15, columns={"set": ["train"] * 10 + ["test"] * 5}), split_column="set")
    assert (len(train), len(val), test.tolist()) == (8, 2, [10, 11, 12, 13, 14])


def test_id_lists():
    train, val, test = cut(Rows(6), val=[4, 1], test=np.array([0]))
    assert (train.tolist(), val.tolist(), test.tolist()) == ([2, 3, 5], [1, 4], [0])


def test_folds_validate_on_each_sample_once_and_never_on_the_test_split():
    module = DataModule(Rows(103, labels=np.arange(103) % 4), folds=4, test=0.1, stratify=True, num_workers=0)
    folds = list(module.each_fold())
    assert [fold.hparams["fold"] for fold in folds] == [0, 1, 2, 3]
    seen = [index for fold in folds for index in flat(ids_of(fold.val_dataloader()))]
    assert sorted(seen + module.indices("test").tolist()) == list(range(103))
    assert all(len(fold.indices("train")) + len(fold.indices("val")) == 93 for fold in folds)


def test_changing_an_argument_takes_effect():
    module = DataModule(Rows(10))
    assert len(module.indices("val")) == 2
    module.val, module.predict = 0.5, Rows(3)
    assert (len(module.indices("val")), len(module.indices("predict"))) == (5, 3)


COLUMNS = {"day": ["1/2/2020"] * 10, "set": ["train", "val"] * 5, "odd": ["x"] * 10, "gaps": [1, None] * 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"val": 20}, "fraction below 1"),
        ({"val": 0.6, "test": 0.4}, "nothing to train on"),
        ({"val": list(range(10))}, "nothing to train on"),
        ({"order_by": "day", "stratify": True}, "stratify contradicts order_by"),
        ({"order_by": "day", "folds": 3}, "folds contradicts order_by"),
        ({"order_by": "day"}, "'1/2/2020'.*neither a number nor"),
        ({"fold": 1}, "needs folds"),
        ({"folds": 3, "fold": 3}, "from 0 to one less"),
        ({"folds": 3, "val": 0.3}, "leave val out"),
        ({"split_column": "set", "val": 0.3}, "already marks val"),
        ({"split_column": "set", "stratify": "odd"}, "stratify contradicts split_column"),
        ({"split_column": "set", "group_by": "odd"}, "separate group 'x'"),
        ({"split_column": "odd"}, "holds 'x'"),
        ({"val": [1], "test": [1]}, "in both val and test"),
        ({"val": [10]}, "ids go from 0 to 9"),
        ({"val": [1], "stratify": "set"}, "no fraction to cut"),
        ({"group_by": "sett"}, "Did you mean 'set'"),
        ({"group_by": "gaps"}, "no value for"),
        ({"group_by": r"video(\d+)"}, "no value for"),
        ({"group_by": "odd"}, "only 1 samples, groups"),
        ({"stratify": True}, "no labels"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        cut(Rows(10, names=named(10), columns=COLUMNS), **arguments)
