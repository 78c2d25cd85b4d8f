"""Amounts, stray words, short dates, times and lists, as features and as targets."""

import ast
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_data_kit import DataError, TabularDataModule, TabularEncoder
from lightning_data_kit.tabular import store


def column(cells, name="it"):
    return pd.DataFrame({name: cells, "other": 1.5})


def kind_of(module):
    encoder = module.encoder
    kinds = {it.name: getattr(it, "kind", "categorical") for it in encoder.numbers + encoder.categories}
    return (kinds | encoder.left_out)["it"]


def years(module, frame):
    return (module.encoder.encode(frame).numeric[:, 0] + 0.01).floor().int().tolist()


@pytest.fixture
def in_parts(monkeypatch):
    """Keep a table in the cache, in parts of 1,024 rows."""
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1)
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 1)


@pytest.mark.parametrize("form", ["frame", "file", "large"])
def test_amounts_give_the_batches_of_plain_numbers(from_csv, whole, request, tmp_path, form):
    rows = np.arange(2100)
    clean = pd.DataFrame({"price": rows % 3 * 1000.0, "off": rows % 4 / 20, "profit": (rows - 9) * 10.25})
    written = pd.DataFrame(
        {
            "price": [f"${it:,.0f}" for it in clean["price"]],
            "off": [f"{it:.0%}" for it in clean["off"]],
            "profit": [f"(${-it:,.2f})" if it < 0 else f"${it:,.2f} " if it else " $-   " for it in clean["profit"]],
        }
    )
    if form == "large":
        request.getfixturevalue("in_parts")
    arguments = {"val": 0.2, "stratify": True, "predict": written[:2], "batch_size": 5000}
    make = TabularDataModule if form == "frame" else from_csv
    module = make(written, "profit", cache=tmp_path / "cache", **arguments)
    expected = TabularDataModule(clean, "profit", **{**arguments, "predict": clean[:2]})
    assert module.task == "regression"
    assert all(map(torch.equal, whole(module, "val"), whole(expected, "val")))
    assert torch.equal(whole(module, "predict").numeric, whole(expected, "predict").numeric)


@pytest.mark.parametrize(("late", "cause"), [("€5", "€"), ("5%", "%")])
def test_units_may_not_change_between_the_parts_of_a_table(from_csv, in_parts, tmp_path, late, cause):
    with pytest.raises(DataError, match=rf"mixes \$ and {cause}"):
        from_csv(column(["$5"] * 1024 + [late] * 1024), cache=tmp_path / "cache").setup("fit")


@pytest.mark.parametrize(
    "cells",
    [
        ["25", "35", "40", "thirty"],
        ["0", "1", "unknown"],
        ["$5", "$6", "$7", "free"],
        ["25", "35", "40", "30 years"],
        [*"123456", "one", "two", "ten", "six"],
    ],
)
def test_a_word_among_a_few_numbers_is_an_error_whose_advice_works(from_csv, cells):
    frame = column(cells * 10)
    with pytest.raises(DataError, match=f"line .*'{cells[-1]}'") as raised:
        from_csv(frame).setup("fit")
    advice = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=(\[.*?\])", str(raised.value))}
    outcomes = {name: kind_of(from_csv(frame, **{name: value})) for name, value in advice.items()}
    assert outcomes == {"missing": "numeric", "categorical": "categorical", "drop": "dropped"}
    with pytest.raises(DataError, match="task='classification'"):
        from_csv(frame, "it").setup("fit")
    assert from_csv(frame, "it", task="classification").num_classes == len(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["2", "3", "4", "5more"],
        ["2", "4", "more"],
        ["1", "2", "3-5", ">5"],
        ["38", "40", "42", "L", "XL"],
        ["347082", "1601", "2666", "PC 17599", "A/5 21171"],
        ["1", "2", "3", "4a"],
        ["(1)", "(2)", "(3)"],
        ["2018", "2019", "2019-"],
        ["$10,000", "$20,000", "$30,000+"],
        ["12-34-56", "40-47-84", "20-10-10"],
        ["3.10.12", "3.11.10", "3.9.18"],
        ["18.00.00", "19.00.00", "09.00.00"],
        ["10.05.00", "10.10.00", "10.15.00"],
        ["18.45.10", "07.03.22", "23.59.59"],
    ],
)
def test_codes_and_times_are_categories(from_csv, cells):
    assert kind_of(from_csv(column(cells * 10))) == "categorical"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["13/03/55", "14/03/68", "15/03/69", "16/03/91"], [1955, 1968, 1969, 1991]),
        (["3/13/40", "3/14/60", "3/15/80", "3/16/00"], [1940, 1960, 1980, 2000]),
        (["13-03-99", "1-4-14"], [1999, 2014]),
        (["13.3.24", "1.4.24"], [2024, 2024]),
        (["13.03.24 18.00.00", "01.04.23 9.30.00"], [2024, 2023]),
        (["04-Mar-62", "05-Apr-75", "06-May-80"], [1962, 1975, 1980]),
        (["Mar 4, 24", "Apr 5, 98"], [2024, 1998]),
        (["98-03-15", "02-11-30"], [1998, 2002]),
    ],
)
def test_two_digit_years_get_their_century(from_csv, cells, expected):
    module = from_csv(column(cells), scale=None)
    assert years(module, column(cells)) == expected
    latest = from_csv(column(cells), order_by="it", val=1 / len(cells)).indices("val")
    assert [expected[row] for row in latest] == [max(expected)]


def test_an_unclear_century_is_asked_for_by_column(from_csv):
    frame = pd.DataFrame({"start": ["13/03/55", "14/03/61"], "end": ["13/03/55", "14/03/58"]})
    with pytest.raises(DataError, match=r"'start'.*61 could be 1961 or 2061.*'first_year': \{'start'"):
        from_csv(frame).setup("fit")
    module = from_csv(frame, scale=None, read_options={"first_year": {"START": 1930, "end": 2000}})
    assert module.encoder.encode(frame).numeric[0, :2].floor().tolist() == [1955, 2055]


@pytest.mark.parametrize("trained", [["13/03/60", "14/03/75", "15/03/91"], ["1960-03-13", "1991-03-15"]])
def test_new_dates_take_the_century_of_the_training_data(from_csv, tmp_path, trained):
    from_csv(column(trained), scale=None).encoder.save(tmp_path / "new" / "encoder.json")
    batch = TabularEncoder.load(tmp_path / "new" / "encoder.json").encode(column(["20/06/45", "20/06/05"]))
    assert batch.numeric[:, 0].floor().tolist() == [1945, 2005]


def test_a_year_that_may_come_first_is_asked_for(from_csv):
    frame = column([f"24/03/{day:02}" for day in range(1, 31)])
    with pytest.raises(DataError, match="'yearfirst': True"):
        from_csv(frame).setup("fit")
    assert set(years(from_csv(frame, scale=None, read_options={"yearfirst": True}), frame)) == {2024}
    frame = column(["01-06-14", "01-10-13"])
    with pytest.raises(DataError, match="'dayfirst': True"):
        from_csv(frame).setup("fit")
    assert years(from_csv(frame, scale=None, read_options={"dayfirst": True}), frame) == [2014, 2013]


@pytest.mark.parametrize("cells", [["18.00.00", "0.30.00"], ["18:00", "00:30"], ["6:00 PM", "12:30:00 am"]])
def test_times_of_day_are_hours_on_request(from_csv, whole, cells):
    module = from_csv(column([*cells, None]), dates=["it"], scale=None)
    assert module.feature_names == ["it", "other", "it:missing", "it:day_sin", "it:day_cos"]
    assert whole(module).numeric[0].tolist() == pytest.approx([18, 1.5, 0, -1, 0], abs=1e-6)
    assert whole(module).numeric[1:, [0, 2]].tolist() == [[0.5, 0], [9.25, 1]]


@pytest.mark.parametrize("cells", [["$10", "($20)", "$9"], ["10%", "2%", "9%"], ["18.00.00", "9.30.00", "10.00.00"]])
def test_amounts_and_times_order_the_rows(from_csv, cells):
    assert from_csv(column(cells), order_by="it", val=1 / 3).indices("val").tolist() == [0]


def test_a_checkpoint_keeps_a_target_as_classes(whole):
    frame = column(["1", "2", "unknown"] * 10)
    saved = TabularDataModule(frame, "it", task="classification", stratify=True)
    module = TabularDataModule(frame, "it", stratify=True)
    module.load_state_dict(saved.state_dict())
    assert all(map(torch.equal, whole(module, "val"), whole(saved, "val")))


@pytest.mark.parametrize("form", ["frame", "file"])
def test_the_order_within_a_list_makes_no_new_category(from_csv, form):
    frame = column([["a", "b"], ["b", "a"], ["c", "dé"], ["dé", "c"], ["a"], None, None])
    module = (TabularDataModule if form == "frame" else from_csv)(frame, categorical=["it"], val=None, min_count=2)
    assert module.encoder.encode(frame).categorical[:, 0].tolist() == [2, 2, 3, 3, 0, 1, 1]


def test_an_encoder_of_version_1_keeps_its_categories_classes_and_century(tmp_path):
    saved = TabularEncoder.load(Path(__file__).with_name("encoder-v1-text.json"))
    saved.save(tmp_path / "again.json")
    frame = pd.DataFrame({"price": ["$5", "$10"], "tags": [["a", "b"], ["b", "a"]], "day": ["13/03/55", "14/03/91"]})
    for encoder in (saved, TabularEncoder.load(tmp_path / "again.json")):
        batch = encoder.encode(frame)
        assert batch.categorical.tolist() == [[2, 1], [1, 2]]
        assert batch.numeric[:, 0].floor().tolist() == [2055, 1991]
        assert encoder.decode([1, 0]).tolist() == ["5%", "10%"]


def test_an_encoder_that_is_absent_or_incomplete_is_named(tmp_path):
    with pytest.raises(DataError, match=r"Could not read .*absent\.json"):
        TabularEncoder.load(tmp_path / "absent.json")
    with pytest.raises(DataError, match="it has no 'numbers'"):
        TabularEncoder.from_state({"format": "lightning_data_kit.TabularEncoder", "version": 2})
