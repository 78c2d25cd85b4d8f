"""Money, percentages and accounting forms as numbers."""

import random

import pandas as pd
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage.tables import read_table


def numbers(cells, **read_options):
    return read_table(pd.DataFrame({"it": cells}), read_options=read_options).numbers("it").tolist()


@pytest.mark.parametrize(
    "values",
    [
        {"$1,137.25": 1137.25, " $-   ": 0, "($250.00)": -250, "$ (3.50)": -3.5, "-$4": -4, "$-5": -5, "7": 7},
        {"$1,137": 1137, "US$ 20": 20, "USD 3": 3, "$4 USD": 4},
        {"1.137,25 €": 1137.25, "-   €": 0, "2,50- €": -2.5, "2,50 €-": -2.5, "€ 5,-": 5, "1.000 EUR": 1000},
        {"1\N{NARROW NO-BREAK SPACE}137,5\N{NO-BREAK SPACE}zł": 1137.5, "\N{MINUS SIGN}3 zł": -3},
        {"CHF 1\N{RIGHT SINGLE QUOTATION MARK}137.25": 1137.25, "CHF 5.\N{EN DASH}": 5},
        {"₹1,23,456": 123456, "₹.50": 0.5},
        {"Rs.500": 500, "Rs 20.25": 20.25},
        {"R$ 1.137,25": 1137.25},
        {"5%": 0.05, "12.5 %": 0.125, "(2%)": -0.02, "+100%": 1, "0": 0},
        {"12,5%": 0.125, "05%": 0.05},
        {"(250)": -250, "1,000.50": 1000.5, "-": 0, "30.25-": -30.25},
    ],
)
def test_amounts_are_numbers(values):
    assert numbers(list(values)) == list(values.values())


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["$5", "$6", "€7"], r"row 2: '€7'.*mixes \$ and €"),
        (["5%", "6"], "row 1: '6'.*mixes % and plain numbers"),
        (["1.234 €", "999 €"], "row 0.*decimal mark"),
        (["5", "-"], "row 1: '-'"),
        *[(["$5", cell], "row 1") for cell in ("$1.2M", "$5-$10", "-($5)", "($5", "$", "$1,2,3", "CAD1", "(020)")],
    ],
)
def test_what_is_not_one_clear_amount_is_refused(cells, cause):
    with pytest.raises(DataError, match=f"(?s){cause}"):
        numbers(cells)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_the_decimal_mark_can_be_given_for_typed_files(tmp_path, name):
    frame, path = pd.DataFrame({"it": ["1.234 €"]}), tmp_path / name
    frame.to_parquet(path) if name == "a.parquet" else frame.to_json(path, orient="records", lines=True)
    assert read_table(path, read_options={"decimal": ","}).numbers("it").tolist() == [1234]


def test_amounts_and_other_columns_may_differ_in_their_decimal_mark(tmp_path):
    (path := tmp_path / "a.csv").write_text("lat;price\n52.52;1,50 €\n48.137;2.000,00 €\n", "utf-8")
    table = read_table(path)
    assert (table.numbers("lat").tolist(), table.numbers("price").tolist()) == ([52.52, 48.137], [1.5, 2000])


def test_amounts_show_a_missing_header_and_a_totals_row(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,$1.50\nb,$2.50\nTotal,$4.00\n")
    with pytest.raises(DataError, match="no header"):
        read_table(path)
    with pytest.raises(DataError, match="line 3 looks like a totals row"):
        read_table(path, column_names=["shop", "sold"])


@pytest.mark.parametrize("seed", range(20))
def test_any_format_of_money_is_read_back(seed):
    rng = random.Random(seed)
    marks = str.maketrans(",.", rng.choice([",.", ".,", " ,", "'."]))
    unit, loss = rng.choice(["${}", "£ {}", "{} €", "{}kr", "SEK {}"]), rng.choice(["-{}", "({})", "{}-"])
    outer, inner = rng.sample([unit, loss], 2)
    values = [rng.randint(-(10**size), 10**size) / 100 for size in range(1, 11)]
    digits = [f"{abs(value):,.2f}".translate(marks) for value in values]
    cells = [
        outer.format(inner.format(it)) if value < 0 else unit.format(it)
        for value, it in zip(values, digits, strict=True)
    ]
    assert numbers(cells) == values
