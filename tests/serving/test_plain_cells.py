"""The quick reader of single cells agrees with the table reader on seeded random cells."""

import random

import numpy as np
import pandas as pd
import pytest

import lightning_data_kit as ldk
from lightning_data_kit.tabular import plain_cells

MARKERS = ["?", -999, "0.5", "1e3", "-"]
EMPTY = ["", "NA", "n/a", "Null", "nan", "NaN", "None", "NaT", "?", "-", "-999", "-999.0", "1000", "0.50"]
WORDS = ["a", "B", "été", "straße", "İz", "ǆ", "Σας", "ﬁn", "K", "007", "7", "1.5", "True", "no", "x y", "NA"]


def digits(rng, most):
    return "".join(rng.choices("0123456789", k=rng.randint(1, most)))


def number(rng, point="."):
    fraction = rng.choice(["", point + digits(rng, 3), point + digits(rng, 20)])
    exponent = rng.choice(["", "", "", f"{rng.choice('eE')}{rng.choice(['', '+', '-'])}{digits(rng, 2)}"])
    return rng.choice(["", "-"]) + digits(rng, rng.choice([3, 17])) + fraction + exponent


def clock(rng):
    return f"{rng.randint(0, 24):0{rng.choice('122')}}:{rng.randint(0, 61):02}" + rng.choice(
        ["", f":{rng.randint(0, 61):02}"]
    )


def iso(rng):
    zone = rng.choice(["", "", "Z", f"{rng.choice('+-')}{rng.randint(0, 25):02}:{rng.choice([0, 30, 61]):02}"])
    time = rng.choice("T ") + clock(rng) + rng.choice(["", "", "." + digits(rng, 7)]) + zone
    return f"{rng.randint(1890, 2110)}-{rng.randint(0, 13):02}-{rng.randint(0, 32):02}" + rng.choice(["", time])


def year_last(rng):
    first, second = (f"{rng.randint(0, rng.choice([12, 32])):0{rng.choice('12')}}" for _ in range(2))
    return rng.choice("./-").join([first, second, str(rng.randint(1890, 2110))]) + rng.choice(["", " " + clock(rng)])


def word(rng):
    spell = rng.choice([str, str, str.lower, str.upper, str.title, str.casefold, "{} ".format, "{}.0".format])
    return spell(rng.choice([*WORDS, "other", "k", "i̇z", "σας", "fin", "false", "0"]))


DAYS = pd.date_range("2020-01-01", periods=60, freq="29h")
COLUMNS = {  # the training cells, what draws new ones, and the arguments
    "number": (np.arange(60) / 8, number, {}),
    "comma": ([f"{n},25" for n in range(60)], lambda rng: number(rng, ","), {}),
    "truth": ([True, False] * 30, word, {}),
    "iso": (DAYS.strftime("%Y-%m-%d %H:%M"), iso, {}),
    "zoned": (DAYS.strftime("%Y-%m-%dT%H:%M:%S+02:00"), iso, {}),
    "day first": (DAYS.strftime("%d/%m/%Y"), lambda rng: rng.choice([iso, year_last])(rng), {}),
    "month first": (DAYS.strftime("%m/%d/%Y"), year_last, {}),
    "clock": (DAYS.strftime("%H:%M"), clock, {"dates": ["x"]}),
    "words": ((WORDS * 4)[:60], word, {"categorical": ["x"]}),
    "cased words": ((["a", "A", "b", "true"] * 15), word, {"categorical": ["x"]}),
    "ascii words": ((["a", "K", "fin", "strasse", ""] * 12), word, {"categorical": ["x"]}),
    "codes": ([7, 0, 15, -1] * 15, lambda rng: rng.choice([word(rng), digits(rng, 2)]), {"categorical": ["x"]}),
}


def encoded(preprocessor, cell):
    try:
        batch = preprocessor([{"x": cell}])
    except ldk.DataError:
        return "refused"
    return batch.numeric.tolist(), batch.categorical.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COLUMNS)
def test_a_cell_is_read_as_the_table_reader_reads_it(name, tmp_path, monkeypatch):
    trained, draw, arguments = COLUMNS[name]
    pd.DataFrame({"x": trained, "y": [0, 1] * 30}).to_csv(tmp_path / "a.csv", index=False, sep=";")
    module = ldk.TabularDataModule(tmp_path / "a.csv", "y", val=None, missing=MARKERS, min_count=1, **arguments)
    assert bool(module.batch_at(0, 0).categorical.numel()) == ("categorical" in arguments)
    quick = ldk.Preprocessor.from_datamodule(module)
    monkeypatch.setattr(plain_cells, "reader", lambda *_: lambda cell: None)
    thorough, rng = ldk.Preprocessor.from_datamodule(module), random.Random(name)
    values = [None, float("nan"), True, False, 0, 7, 7.0, -0.0, 1.5, -999, 1000, np.float32(0.1), np.int64(7)]
    cells = [*EMPTY, *values, "-0", "i̇z", "iz", *(draw(rng) for _ in range(40))]
    found = {repr(cell): (encoded(quick, cell), encoded(thorough, cell)) for cell in cells}
    assert len({str(both) for both in found.values()}) > 1
    assert {cell: both for cell, both in found.items() if both[0] != both[1]} == {}
