"""What each column becomes."""

import datetime
import decimal
import re
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from lightning_data_kit import DataError, TabularDataModule


def test_kinds_are_inferred_and_summarized_once(from_csv, people, summary):
    module = from_csv(people(), "bought")
    waves = [f"joined:{cycle}_{wave}" for cycle in ("year", "month", "week") for wave in ("sin", "cos")]
    assert module.feature_names == ["age", "income", "member", "joined", "age:missing", *waves, "country", "agent"]
    assert (module.num_numeric, module.cardinalities, module.classes) == (11, [4, 4], ["no", "yes"])
    assert [column.values for column in module.encoder.categories] == [["DE", "NA", "NO"], ["007", "012", "7"]]
    numeric, categorical, target = next(iter(module.train_dataloader()))
    assert (numeric.dtype, categorical.dtype, target.dtype) == (torch.float32, torch.int64, torch.int64)
    assert summary().count("PersonId (an id), name (nearly unique)") == 1


@pytest.mark.parametrize("form", ["csv", "german.csv", "parquet", "jsonl", "xlsx", "arrow", "nullable", "reordered"])
def test_every_form_of_a_table_gives_the_same_batches(people, tmp_path, whole, form):
    frame, path = people(), tmp_path / f"people.{form}"
    data = {
        "csv": lambda: frame.to_csv(path),
        "german.csv": lambda: frame.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="NA"),
        "parquet": lambda: frame.to_parquet(path),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True, date_format="iso"),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "arrow": lambda: pa.table(frame),
        "nullable": lambda: frame.convert_dtypes().astype({"country": "category", "bought": "category"}),
        "reordered": lambda: frame.set_index(frame.index[::-1]).rename(columns=str.upper),
    }[form]()
    for split_by in ({"stratify": True}, {"group_by": "PersonId"}, {"order_by": "joined"}, {"stratify": "age"}):
        got = whole(TabularDataModule(path if data is None else data, "bought", **split_by), "val")
        expected = whole(TabularDataModule(frame, "bought", **split_by), "val")
        assert all(map(torch.equal, [*got, got.ids], [*expected, expected.ids]))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "2.5", "NA", "", "-3e2"], "numeric"),
        (["TRUE", "false", ""], "boolean"),
        (["0", "1", "2", "3+"], "categorical"),
        (["01234", "90210"], "categorical"),
        (["1.2.3", "1.10.0"], "categorical"),
        (["2024-01-31", "", "2024-02-01 10:00"], "date"),
        (["2024-01-31", "9999-12-31"], "date"),
        (["", "NA"], "empty"),
    ],
)
def test_a_kind_follows_from_the_cells(from_csv, cells, kind):
    encoder = from_csv(pd.DataFrame({"it": cells * 10, "other": 1.5})).encoder
    kinds = {column.name: getattr(column, "kind", "categorical") for column in encoder.numbers + encoder.categories}
    assert (kinds | encoder.left_out)["it"] == kind


def test_arrow_types(whole):
    columns = {
        "money": [decimal.Decimal("1.50"), None],
        "half": np.array([1, 2], np.float16),
        "huge": pa.array([2**64 - 1, 0], pa.uint64()),
        "wait": [datetime.timedelta(minutes=1), None],
        "day": [datetime.date(2024, 1, 1), None],
        "clock": [datetime.time(1), datetime.time(2)],
        "zone": pd.Categorical([10, 20]),
        "view": pa.array(["a", None], pa.string_view()),
        "tags": [["a"], []],
        "blob": [b"\xff", b""],
        "nothing": [None, None],
    }
    module = TabularDataModule(pa.table(columns), val=None, scale=None)
    assert whole(module).numeric[0, :5].tolist() == pytest.approx([1.5, 1, 2**64, 60, 2024])
    assert module.feature_names[-3:] == ["clock", "zone", "view"]
    assert list(module.encoder.left_out) == ["blob", "nothing"]
    assert module.state_dict()["data"]["samples"] == 2


def test_pandas_types(whole):
    columns = {
        "month": pd.period_range("2024-01", periods=2, freq="M"),
        "span": pd.interval_range(0, 2),
        "key": [uuid.UUID(int=1), uuid.UUID(int=2)],
        "broken": pd.Series(["a\ud800", "b"], dtype=object),
        "blob": pd.Series([b"\xff", b""], dtype=pd.ArrowDtype(pa.large_binary())),
        "band": pd.cut([1, 7], [0, 5, 10]),
    }
    module = TabularDataModule(pd.DataFrame(columns), "band", val=None)
    assert (module.feature_names, module.classes) == (["month", "span", "key", "broken"], ["(0, 5]", "(5, 10]"])
    assert whole(module).categorical.tolist() == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(("stray", "every"), [("twelve", 500), ("?", 4), ("unknown", 3)])
def test_a_stray_word_among_numbers_is_an_error_with_its_line(from_csv, whole, stray, every):
    frame = pd.DataFrame({"size": [stray if row % every == 2 else row for row in range(60)], "other": 1})
    with pytest.raises(DataError, match=rf"(?s)'size'.*table.csv line 4: '{re.escape(stray)}'.*missing="):
        from_csv(frame).setup("fit")
    assert whole(from_csv(frame, missing=stray)).numeric[:3, 2].tolist() == [0, 0, 1]


def test_numbers_with_units_are_not_taken_for_text(from_csv):
    with pytest.raises(DataError, match=r"line 2: '0 kg'"):
        from_csv(pd.DataFrame({"mass": [f"{row} kg" for row in range(60)], "other": 1})).setup("fit")


def test_a_number_can_mark_gaps(whole):
    module = TabularDataModule(pd.DataFrame({"x": [1.0, -999, 3]}), missing=[-999], val=None, scale=None)
    assert whole(module).numeric.tolist() == [[1, 0], [2, 1], [3, 0]]


def test_a_numeric_column_is_an_id_only_by_both_name_and_values(from_csv):
    rows = np.arange(50)
    frame = pd.DataFrame({"user_id": rows, "store_id": rows % 5, "paid": rows, "price_index": rows, "ID": rows / 7})
    assert from_csv(frame).feature_names == ["store_id", "paid", "price_index", "ID"]
    assert from_csv(frame, numeric=["user_id"]).feature_names[0] == "user_id"


def test_arguments_override_and_keep_the_spelling_of_codes(from_csv, whole):
    text = "version,zip,day,big,x\n1.1,007,20240131,9007199254740992,1\n1.10,012,20240201,9007199254740993,2\n"
    module = from_csv(text, categorical=["Version", "big"], numeric=["zip"], dates=["day"], drop=["x"], scale=None)
    batch = whole(module)
    assert batch.categorical.tolist() == [[1, 1], [2, 2]]
    assert batch.numeric[0, :2].tolist() == pytest.approx([7, 2024 + 30 / 365], abs=0.01)


def test_spellings_of_one_category_share_a_code(from_csv, whole):
    text = "a,b\n3.0,Köln Süd\n3,Ko\u0308ln\u00a0Süd\n"
    assert whole(from_csv(text, categorical=["a"])).categorical.tolist() == [[1, 1], [1, 1]]


def test_an_unlisted_spelling_finds_its_category_where_only_one_can_be_meant(from_csv, summary):
    encoder = from_csv("sex,unit,zip,agent\nMale,mW,01234,007\nFemale,MW,90210,07\n").encoder
    new = pd.DataFrame({"sex": ["MALE", "other"], "unit": ["Mw", "mW"], "zip": [1234, 5], "agent": 7})
    assert encoder.encode(new).categorical.tolist() == [[2, 0, 1, 0], [0, 2, 0, 0]]
    assert encoder.encode(new.astype(str)).categorical[0, 2] == 0
    assert "case matters unit\n" in summary() + "\n"


def test_numbers_with_separators_order_the_rows(from_csv):
    frame = pd.DataFrame({"at": [f"{row * 300.5:,}" for row in range(10)], "x": 1})
    assert from_csv(frame, order_by="at", val=0.2).indices("val").tolist() == [8, 9]


def test_dates_that_could_be_either_way_are_not_guessed(from_csv, whole):
    text = "day,x\n01/02/2024,1\n03/02/2024,2\n"
    with pytest.raises(DataError, match="could be day-first or month-first"):
        from_csv(text).setup("fit")
    with pytest.raises(DataError, match="both day-first and month-first"):
        from_csv(text + "13/02/2024,3\n02/13/2024,4\n").setup("fit")
    told = whole(from_csv(text, read_options={"dayfirst": True}, scale=None)).numeric
    shown = from_csv(text + "13/02/2024,3\n", scale=None)
    assert told[:, 0].tolist() == pytest.approx([2024.085, 2024.09], abs=0.003)
    assert torch.equal(shown.encoder.encode(pd.DataFrame({"day": ["01/02/2024"], "x": 1})).numeric, told[:1])


def test_columns_that_decide_the_splits_are_no_features(people):
    frame = people().assign(part=["train", "val"] * 100)
    assert "part" not in TabularDataModule(frame, "bought", split_column="part").feature_names
    assert "agent" not in TabularDataModule(frame, "bought", group_by="agent").feature_names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "bougt"}, "Did you mean 'bought'"),
        ({"categorical": ["contry"]}, "Did you mean 'country'"),
        ({"target": "age", "numeric": ["age"]}, "both target and numeric"),
        ({"numeric": ["country"]}, "must hold numbers"),
        ({"dates": ["country"]}, "must hold dates"),
        ({"scale": "minmax"}, "must be one of"),
    ],
)
def test_a_wrong_argument_is_named(people, arguments, message):
    with pytest.raises(DataError, match=message):
        TabularDataModule(people(), **arguments).setup("fit")


def test_a_table_with_nothing_to_learn_from_is_refused(people):
    with pytest.raises(DataError, match=r"(?s)no column to learn from.*name: nearly unique"):
        TabularDataModule(people()[["name", "bought"]], "bought").setup("fit")
