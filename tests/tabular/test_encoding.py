"""Features and targets: their values, and that only training rows decide them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import impute, pipeline, preprocessing

from lightning_data_kit import DataError, TabularDataModule, TabularEncoder

SCALES = ["standard", "robust", "quantile", None]


@pytest.mark.parametrize(
    ("scale", "scaler", "tolerance"),
    [
        ("standard", preprocessing.StandardScaler(), 1e-6),
        ("robust", preprocessing.RobustScaler(), 1e-6),
        ("quantile", preprocessing.QuantileTransformer(n_quantiles=256, output_distribution="normal"), 0.05),
    ],
)
def test_scaling_agrees_with_scikit_learn_on_the_training_rows(people, whole, scale, scaler, tolerance):
    frame = people(2000)[["age", "income"]]
    module = TabularDataModule(frame, scale=scale)
    steps = pipeline.make_pipeline(impute.SimpleImputer(strategy="median"), scaler)
    expected = steps.fit(frame.iloc[module.indices("train")]).transform(frame.iloc[module.indices("val")])
    got = whole(module, "val").numeric.numpy()
    inner = np.abs(expected) < (2 if scale == "quantile" else np.inf)
    np.testing.assert_allclose(got[:, :2][inner], expected[inner], rtol=1e-6, atol=tolerance)
    assert got[:, 2].tolist() == frame["age"].iloc[module.indices("val")].isna().tolist()


@pytest.mark.parametrize("scale", SCALES)
def test_held_out_rows_change_nothing_that_is_fitted(people, scale):
    frame, arguments = people(), {"target": "income", "scale": scale, "scale_target": True, "test": 0.1}
    module = TabularDataModule(frame, **arguments)
    changed = frame.copy()
    held_out = ~frame.index.isin(module.indices("train"))
    changed.loc[held_out, ["age", "country", "income", "joined"]] = [1e6, "XX", -5.5, pd.NaT]
    assert TabularDataModule(changed, **arguments).encoder == module.encoder


def test_a_column_that_only_held_out_rows_fill_is_no_feature():
    late = pd.DataFrame({"x": range(100), "word": [None] * 80 + ["a", "b"] * 10, "size": [None] * 80 + [1.5] * 20})
    assert TabularDataModule(late, order_by="x").encoder.left_out == {"word": "empty", "size": "empty"}


@pytest.mark.parametrize("numbers", [list(range(80)), [1, 2] * 40])
def test_held_out_words_do_not_turn_numbers_into_categories(from_csv, numbers):
    frame = pd.DataFrame({"x": range(100), "size": numbers + list("SMLX") * 5})
    with pytest.raises(DataError, match=r"(?s)'size' must hold numbers.*line 82: 'S'.*categorical="):
        from_csv(frame, order_by="x", val=0.2).setup("fit")
    assert from_csv(frame, order_by="x", val=0.2, categorical=["size"]).feature_names == ["x", "size"]


def test_large_values_are_scaled_before_they_lose_digits(whole):
    numeric = whole(TabularDataModule(pd.DataFrame({"t": 1.7e12 + np.arange(3)}), val=None)).numeric
    assert numeric[:, 0].tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])


@settings(max_examples=80)
@given(st.lists(st.floats() | st.just(0.1), min_size=2, max_size=12), st.sampled_from(SCALES))
def test_features_are_always_finite(values, scale):
    module = TabularDataModule(pd.DataFrame({"x": values}), numeric=["x"], scale=scale, val=0.5)
    assert all(batch.numeric.isfinite().all() for split in ("train", "val") for batch in module.loader(split))
    json.dumps(module.encoder.state(), allow_nan=False)


def test_without_scaling_numeric_holds_the_files_values_in_its_order(from_csv, whole):
    batch = whole(from_csv("z,y,a\n1.5,0,-2\n3,1,40\n", "y", scale=None, numeric=["a", "z"]))
    assert batch.numeric.tolist() == [[1.5, -2], [3, 40]]
    assert batch.categorical.shape == (2, 0)


def test_unseen_and_rare_values_share_code_zero_and_one_hot_spreads_the_codes(whole):
    train, val = pd.DataFrame({"c": ["b", "a", None] * 50 + ["rare"]}), pd.DataFrame({"c": ["new", "rare", None, "b"]})
    module = TabularDataModule(train, val=val)
    assert (whole(module, "val").categorical[:, 0].tolist(), module.cardinalities) == ([0, 0, 1, 3], [4])
    assert TabularDataModule(train, val=None, min_count=1).cardinalities == [5]
    module = TabularDataModule(train.assign(d=["x"] * 151), val=val.assign(d="x"), encode="one_hot")
    assert module.feature_names == ["c=<other>", "c=", "c=a", "c=b", "d=<other>", "d=x"]
    assert whole(module, "val").numeric[2:].tolist() == [[0, 1, 0, 0, 0, 1], [0, 0, 0, 1, 0, 1]]
    assert (module.num_numeric, module.cardinalities, whole(module).categorical.shape) == (6, [], (151, 0))


def test_calendar_features(whole):
    frame = pd.DataFrame({"t": ["2024-01-01 06:00", "2023-07-02 18:00", None]})
    module = TabularDataModule(frame, val=None)
    got = dict(zip(module.feature_names, whole(module).numeric.T.tolist(), strict=True))
    assert got["t:day_sin"] == pytest.approx([1, -1, 0], abs=1e-6)
    assert got["t:year_cos"] == pytest.approx([1, -1, 0], abs=1e-3)
    assert got["t:week_sin"] == pytest.approx([0, np.sin(2 * np.pi * 6 / 7), 0], abs=1e-6)  # Monday and Sunday
    assert got["t:missing"] == [0, 0, 1]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["US", "NA", "DE"], ["DE", "NA", "US"]),
        (["10", "9.0"], [9, 10]),
        (["TRUE", "FALSE"], [False, True]),
        (["02", "01", "10"], ["01", "02", "10"]),
        (["0.5", "1.5"], None),
        ([str(7 * n) for n in range(30)], None),
    ],
)
def test_the_task_and_classes_follow_from_the_target(from_csv, whole, cells, classes):
    module = from_csv(pd.DataFrame({"x": 1.5, "y": cells * 5}), "y")
    target = whole(module).target
    assert (module.classes, module.num_classes) == (classes, classes and len(classes))
    assert target.dtype == (torch.int64 if classes else torch.float32)
    decoded = module.decode(target)[: len(cells)].tolist()
    assert [str(value).upper().removesuffix(".0") for value in decoded] == [c.upper().removesuffix(".0") for c in cells]


@pytest.mark.parametrize("values", [range(3, 9), range(50)])
def test_the_task_is_asked_for_where_it_could_be_either(from_csv, whole, values):
    frame = pd.DataFrame({"x": 1.5, "y": list(values) * 10})
    with pytest.raises(DataError, match="task='classification' or task='regression'"):
        from_csv(frame, "y").setup("fit")
    assert from_csv(frame, "y", task="classification").classes == list(values)
    assert whole(from_csv(frame, "y", task="regression")).target.tolist() == frame["y"].tolist()


def test_several_targets_weights_and_the_way_back(people, whole):
    frame = people().assign(cost=lambda frame: frame["income"] / 7, w=np.arange(200) / 8)
    module = TabularDataModule(frame, ["income", "cost"], weight="w", scale_target=True, val=None)
    batch = whole(module)
    assert batch.target.mean(0).abs().max() < 1e-5
    np.testing.assert_allclose(module.decode(list(batch.target.split(64))), frame[["income", "cost"]], rtol=1e-4)
    assert batch.weight.tolist() == frame["w"].tolist()
    assert not {"w", "cost"} & {*module.feature_names}
    module = TabularDataModule(frame, ["country", "member"], val=None)
    assert module.num_classes == [3, 2]
    assert module.decode(whole(module).target).tolist() == frame[["country", "member"]].to_numpy().tolist()


def test_decode_takes_scores_and_refuses_what_is_neither(people):
    module = TabularDataModule(people(), "bought")
    assert module.decode(torch.tensor([[0.2, 0.8], [3, 1]], dtype=torch.bfloat16)).tolist() == ["yes", "no"]
    assert module.decode([1, 0]).tolist() == ["yes", "no"]
    for wrong in ([0.7], [2], [-1], torch.zeros(2, 3)):
        with pytest.raises(DataError, match="decode"):
            module.decode(wrong)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("x,y\n1,a\n2,\n3,b\n", {}, r"(?s)a label in every row.*line 3"),
        ("x,y\n1,0\n2,NA\n3,1\n", {"task": "classification"}, r"(?s)a label in every row.*line 3"),
        ("x,y\n1,0.5\n2,\n3,1.5\n", {}, r"(?s)a finite number in every row.*line 3"),
        ("x,y\n1,TRUE\n2,NA\n3,FALSE\n", {}, r"(?s)line 3: 'NA'.*classes="),
        ("x,y\n1,cat\n2,nan\n3,dog\n", {}, r"(?s)like the others.*line 3"),
        ("x,y\n1,3\n2,four\n3,5\n", {"task": "classification"}, "line 3: 'four'"),
        ("x,y\n1,yes\n2,Yes\n3,no\n", {}, "both 'Yes' and 'yes'"),
        ("x,y\n1,a\n2,b\n", {"classes": ["a", "c"]}, r"(?s)one of the classes.*line 3"),
        ("x,y,w\n1,a,1\n2,b,-1\n", {"weight": "w"}, r"(?s)a weight from 0 up.*line 3"),
        ("x,y\n1,0\n2,1\n", {"scale_target": True}, "is for regression"),
    ],
)
def test_a_faulty_target_is_reported(from_csv, whole, text, arguments, message):
    with pytest.raises(DataError, match=message):
        whole(from_csv(text, "y", **arguments))


@pytest.mark.parametrize(("labels", "given"), [("DE NA", False), ("Mild None", False), ("EMEA NA", True)])
def test_a_label_like_a_gap_is_a_class_where_that_is_plain_or_said(from_csv, labels, given):
    frame = pd.DataFrame({"x": [1, 2], "y": (labels := labels.split())})
    assert from_csv(frame, "y", classes=labels if given else None).classes == labels


def test_a_label_that_only_validation_has_is_never_misnumbered(whole, summary):
    frame = pd.DataFrame({"x": range(4), "y": list("cabc")})
    module = TabularDataModule(frame, "y", val=[1])
    assert module.decode(whole(module, "val").target).tolist() == ["a"]
    assert "class 'a' has no training row" in summary()
    separate = {"data": frame[2:], "target": "y", "val": frame[:2]}
    with pytest.raises(DataError, match=r"(?s)classes 'b', 'c'.*row 1: 'a'"):
        next(iter(TabularDataModule(**separate).train_dataloader()))
    assert whole(TabularDataModule(**separate, classes=list("cba")), "val").target.tolist() == [0, 2]
    assert whole(TabularDataModule(**separate, label_map={"a": "b"}), "val").target.tolist() == [1, 0]


def test_prediction_and_serving_need_no_target_and_take_columns_in_any_order(people, from_csv, whole, tmp_path):
    frame = people()
    new = frame.drop(columns=["bought", "name"]).iloc[:, ::-1].assign(extra=1)
    module = from_csv(frame, "bought", predict=new, scale="quantile")
    module.encoder.save(tmp_path / "encoder.json")
    encoder, expected = TabularEncoder.load(tmp_path / "encoder.json"), whole(module)
    for batch, rows in ((whole(module, "predict"), 200), (encoder.encode(new), 200), (encoder.encode(new[:1]), 1)):
        assert torch.equal(batch.numeric, expected.numeric[:rows])
        assert torch.equal(batch.categorical, expected.categorical[:rows])
        assert batch.target is None
    with pytest.raises(DataError, match="no column 'age'"):
        encoder.encode(new.drop(columns="age"))
    with pytest.raises(DataError, match="goes in predict="):
        whole(from_csv(frame, "bought", test=new), "test")
    with pytest.raises(DataError, match="not a saved TabularEncoder"):
        TabularEncoder.load(tmp_path / "table.csv")


def test_an_encoder_of_format_version_1_opens():
    encoder = TabularEncoder.load(Path(__file__).with_name("encoder-v1.json"))
    batch = encoder.encode(pd.DataFrame({"size": [3, None], "day": "2024-01-01", "city": ["Rome", "Bern"]}))
    assert encoder.feature_names[:4] == ["size", "day", "size:missing", "day:year_sin"]
    np.testing.assert_allclose(batch.numeric[:, :5], [[0.967, -0.967, 0, 0, 1], [0, -0.967, 1, 0, 1]], atol=1e-3)
    assert batch.categorical.tolist() == [[2], [0]]
    assert encoder.decode([1, 0]).tolist() == ["yes", "no"]
    with pytest.raises(DataError, match="damaged"):
        TabularEncoder.from_state({**encoder.state(), "numbers": [{}]})


def test_a_headerless_file_to_predict_on_may_lack_the_target(from_csv, whole, tmp_path):
    (tmp_path / "new.csv").write_text("5,6\n")
    module = from_csv("1,a,2\n3,b,4\n", "y", column_names=list("xyz"), predict=tmp_path / "new.csv", scale=None)
    assert whole(module, "predict").numeric.tolist() == [[5, 6]]
