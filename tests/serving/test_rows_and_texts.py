"""Rows, series and texts equal the same ones read from a file."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_data_kit as ldk
from tests.serving.serving_tools import assert_same, evaluated, served
from tests.text.test_hugging_face import word_pieces


def customers(count, seed=0):
    rng = np.random.default_rng(seed)
    moments = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 10**8, count), "s")
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 90, count),
            "spend": rng.lognormal(3, 2, count).round(4),
            "price": [f"${value:,}" for value in rng.integers(1, 9000, count)],
            "member": rng.random(count) < 0.5,
            "plan": rng.choice(["basic", "Plus", "été", "NA"], count),
            "zip code": rng.choice(["007", "012", "345"], count),
            "grade": rng.integers(1, 4, count),
            "joined": moments.strftime("%Y-%m-%d"),
            "seen": moments.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
            "born": (moments - pd.Timedelta(days=9000)).strftime("%d/%m/%Y"),
            "at": moments.strftime("%H:%M:%S"),
        }
    ).astype(object)
    return table.mask(rng.random(table.shape) < 0.1).assign(churned=rng.choice(["yes", "no"], count))


def table_module(folder, predict, **arguments):
    customers(300).to_csv(folder / "train.csv", index=False)
    predict.to_csv(folder / "new.csv", index=False)
    arguments = {
        "categorical": ["grade"],
        "missing": ["?", -999],
        "eval_batch_size": 500,
        "num_workers": 0,
        **arguments,
    }
    return ldk.TabularDataModule(folder / "train.csv", "churned", predict=folder / "new.csv", **arguments)


def doubled(row):
    return {**row, "numeric": row["numeric"] * 2}


@pytest.mark.parametrize(
    "arguments", [{}, {"scale": "quantile", "encode": "one_hot"}, {"scale": None}, {"eval_transforms": doubled}]
)
def test_rows_as_json_gives_them_equal_the_file(arguments, tmp_path):
    module = table_module(tmp_path, new := customers(30, seed=1), **arguments)
    again = {name: value for name, value in arguments.items() if callable(value)}
    preprocessor, expected = served(module, tmp_path, **again), evaluated(module)
    typed = json.loads(new.to_json(orient="records"))
    as_text = pd.read_csv(tmp_path / "new.csv", dtype=str, keep_default_na=False).to_dict("records")
    sparse = [{f" {key.upper()}": it for key, it in row.items() if it is not None} | {"more": [1]} for row in typed]
    for inputs in (typed, as_text, sparse, new, tmp_path / "new.csv"):
        assert_same(preprocessor(inputs), expected)
    for name in ("numeric", "categorical"):
        assert torch.equal(
            torch.cat([getattr(preprocessor([it]), name) for it in typed[:9]]), getattr(expected, name)[:9]
        )


ODD_CELLS = {
    "spend": [
        " 5 ",
        "+5",
        "1e3",
        ".5",
        "5.",
        "1,234.5",
        "N/A",
        "?",
        -999,
        "-999.0",
        "inf",
        1e300,
        2**60,
        float("nan"),
        "007",
    ],
    "member": [True, "TRUE", "false", False, "null"],
    "plan": ["PLUS", " basic", "ÉTÉ", "e\u0301te\u0301", "new", "", "?", "na", "日本", 5, True, 1.5, float("nan")],
    "zip code": ["007", "7", "345.0", 345, 345.0],
    "grade": ["2", 2, 2.0, "2.0", 9, -999],
    "joined": ["2020-02-29 23:59:59.25", "2021-03-04T05:06Z", "2021/3/4", "4 Mar 2021", "1850-01-01", "NaT", "?"],
    "born": ["3/4/1999", "03.04.1999 10:30", "13/04/1999", "1999-04-03", pd.Timestamp("1999-04-03"), pd.NaT],
    "at": ["7:05", "7:05 pm", "23:59:59.5", "24:00", "none"],
}


@pytest.mark.parametrize("column", ODD_CELLS)
def test_cells_of_every_form_equal_the_file(column, tmp_path):
    new = customers(len(ODD_CELLS[column]), seed=2).assign(**{column: pd.Series(ODD_CELLS[column], dtype=object)})
    module = table_module(tmp_path, new)
    assert_same(served(module, tmp_path)(new.to_dict("records")), evaluated(module))


def test_a_code_that_has_lost_its_zeros_and_a_decimal_comma(tmp_path):
    (tmp_path / "a.csv").write_text("x;zip;y\n" + "".join(f"{n},5;00{n % 3};{n % 2}\n" for n in range(40)))
    preprocessor = served(ldk.TabularDataModule(tmp_path / "a.csv", "y", scale=None), tmp_path)
    batch = preprocessor([{"x": "1,234", "zip": "002"}, {"x": 1.234, "zip": 2}, {"x": "1.234,5"}])
    assert batch.numeric[:, 0].tolist() == pytest.approx([1.234, 1.234, 1234.5])
    assert batch.categorical[0] == batch.categorical[1] != 0


def test_vectors_tags_and_groups(tmp_path):
    rows = [{"v": [n, 1.5], "t": ["a", "b"][: n % 3], "query": n // 4, "y": n * 1.5} for n in range(60)]
    arguments = {"vectors": ["v"], "tags": ["t"], "batch_by": "query", "scale_target": True}
    module = ldk.TabularDataModule(pd.DataFrame(rows), "y", predict=pd.DataFrame(rows[:8]), **arguments)
    preprocessor = served(module, tmp_path)
    assert_same(preprocessor(rows[:8]), evaluated(module))
    batch = next(iter(module.val_dataloader()))
    assert preprocessor.decode(batch.target) == pytest.approx(batch.ids.numpy() * 1.5, abs=1e-4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"age": 3}, "even of one"),
        ([[3, 4]], "must be a dict"),
        ([{"row": {"age": 3}}], "and none of"),
        ([{"age": 3, "zip_code": "007"}], "is called 'zip code'"),
        ([{"age": 3}, {"age": "old"}], "(?s)'age' must hold numbers.*row 1: 'old'"),
        ([{"joined": "2021-02-30"}], "must hold dates"),
    ],
)
def test_a_wrong_row_is_named(inputs, message, tmp_path):
    with pytest.raises(ldk.DataError, match=message):
        served(table_module(tmp_path, customers(2)), tmp_path)(inputs)


def test_forecasts(tmp_path):
    days = pd.date_range("2024-01-01", periods=60).strftime("%Y-%m-%d")
    rows = [
        {"day": day, "shop": shop, "sales": n * size, "price": n % 5}
        for shop, size in (("a", 1), ("b", 9))
        for n, day in enumerate(days)
    ]
    recent = [row | {"sales": row["sales"] if row["day"] < days[57] else None} for row in rows if row["day"] > days[40]]
    arguments = {"history": 7, "horizon": 3, "known": ["price"], "calendar": True, "scale_per_series": True}
    module = ldk.TimeSeriesDataModule(
        pd.DataFrame(rows), "day", "sales", "shop", predict=pd.DataFrame(recent), **arguments
    )
    preprocessor = served(module, tmp_path)
    assert_same(batch := preprocessor(recent), evaluated(module))
    output = batch.past[:, -3:, 0]
    found = preprocessor.decode(output, batch)
    assert found.to_dict("list") == module.forecasts(output).to_dict("list")
    with pytest.warns(UserWarning, match="no target value"):
        assert len(preprocessor([*recent, recent[-1] | {"shop": "c"}]).ids) == 2
    with pytest.raises(ldk.DataError, match="latest 7 steps"):
        preprocessor([row for row in recent if row["sales"] is None])


def shouted(sample):
    return {"text": sample["text"] + " !"}


REVIEWS = pd.DataFrame(
    {"a": ["A fine film !", "dull , dull"] * 10, "b": ["yes", "not at all"] * 10, "y": ["good", "bad"] * 10}
)


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "a", "bos_token": "<s>", "max_length": 4},
        {"text": ["a", "b"]},
        {"text": "a", "tokenizer": str.split, "eval_transforms": shouted},
    ],
)
def test_texts_and_pairs(arguments, tmp_path):
    new = pd.DataFrame({"a": [" an unseen fine film , dull ", "", "film"], "b": ["yes", "not", ""]})
    module = ldk.TextDataModule(REVIEWS, target="y", predict=new, num_workers=0, **arguments)
    preprocessor = served(module, tmp_path, **{name: it for name, it in arguments.items() if callable(it)})
    for inputs in (new[arguments["text"]].to_numpy().tolist(), new.to_dict("records"), new):
        assert_same(preprocessor(inputs), evaluated(module))
    assert preprocessor.decode(torch.tensor([[0.0, 1]])).tolist() == ["good"]
    with pytest.raises(ldk.DataError, match="Each text must be"):
        preprocessor([None])


def test_prompts(tmp_path):
    (tmp_path / "a.txt").write_text("one two three\nfour five\n" * 20)
    module = ldk.LanguageModelDataModule(tmp_path / "a.txt", 5, shuffle=False, batch_size=1)
    preprocessor = served(module, tmp_path)
    inputs = preprocessor(["One two three\nfour"]).inputs
    assert torch.equal(inputs, module.batch_at(0, 0).inputs)
    assert preprocessor.decode(inputs) == [["one", "two", "three", "<eos>", "four"]]
    with pytest.raises(ldk.DataError, match="never seen padding"):
        preprocessor(["one", "one two"])


def test_a_hugging_face_tokenizer_keeps_its_ids_and_padding(tmp_path):
    word_pieces(pads="Left").save(path := str(tmp_path / "tokenizer.json"))
    new = pd.DataFrame({"a": ["we are playing", "we"]})
    module = ldk.TextDataModule(REVIEWS, "a", "y", tokenizer=path, predict=new)
    assert_same(pickle.loads(pickle.dumps(served(module, tmp_path)))(new["a"]), evaluated(module))
