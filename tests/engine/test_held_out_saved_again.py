"""Held-out samples are found again in files that another program has saved."""

import numpy as np
import pandas as pd
import pytest

import lightning_data_kit as ldk
from lightning_data_kit import ResumeError
from lightning_data_kit.vision.identities import ImageFiles
from tests.engine.test_held_out import assert_kept, detection, picture, restored, rows_of, saved, table, tabular


def sales():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(300) // 3, "D")
    return table().assign(
        day=days, price=rng.integers(-99_999, 999_999, 300) / 100, share=rng.integers(0, 99, 300) / 100
    )


def as_shown(frame):
    price = [f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}" for value in frame["price"]]
    return frame.assign(price=price, share=frame["share"].map("{:.0%}".format))


WRITERS = {
    "iso.csv": lambda frame, path: frame.to_csv(path, index=False),
    "us.csv": lambda frame, path: as_shown(frame).to_csv(path, index=False, date_format="%m/%d/%y"),
    "de.csv": lambda frame, path: frame.to_csv(path, index=False, date_format="%d.%m.%Y", sep=";", decimal=","),
    "typed.parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "typed.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("arguments", [{}, {"group_by": "day"}, {"order_by": "day"}])
@pytest.mark.parametrize("first", ["iso.csv", "us.csv", "typed.parquet"])
def test_dates_and_amounts_count_by_their_values(tmp_path, first, arguments):
    def written(name, frame):
        WRITERS[name](frame, tmp_path / name)
        return tabular(tmp_path / name, **arguments)

    module, frame = written(first, sales()), sales().drop(5).sort_values("size")
    before, state = rows_of(module, sales()), saved(module)
    for name in WRITERS:
        assert_kept(before, rows_of(restored(written(name, frame), state), frame))


@pytest.mark.parametrize("cells", [pd.date_range("2021-01-01", periods=300, freq="ms"), 10**17 + np.arange(300)])
@pytest.mark.parametrize("kind", [lambda cells: cells, lambda cells: cells.astype(str)])
def test_rows_that_differ_in_a_last_digit_are_told_apart(cells, kind):
    frame = pd.DataFrame({"key": kind(cells), "size": 1.0, "y": ["n", "y"] * 150})
    first = tabular(frame)
    assert_kept(rows_of(first, frame), rows_of(restored(tabular(frame[::-1]), saved(first)), frame[::-1]))


def test_unclear_dates_that_are_left_out_count_as_written():
    frame = table().assign(day=["01/02/2024", "03/04/2024"] * 150)
    first = tabular(frame, drop=["day"])
    second = restored(tabular(frame[::-1], drop=["day"]), saved(first))
    assert_kept(rows_of(first, frame), rows_of(second, frame[::-1]))


@pytest.mark.parametrize("index", [True, False])
def test_the_index_that_pandas_saves_may_be_renumbered_or_dropped(tmp_path, index):
    table().to_csv(tmp_path / "a.csv")
    (frame := table().drop(5).reset_index(drop=True)).to_csv(tmp_path / "b.csv", index=index)
    first = tabular(tmp_path / "a.csv")
    assert_kept(rows_of(first, table()), rows_of(restored(tabular(tmp_path / "b.csv"), saved(first)), frame))


@pytest.mark.parametrize(("written", "again"), [(["4.0", "2.5"], ["4", "2.5"]), (["True", "False"], ["TRUE", "FALSE"])])
def test_a_texts_target_counts_by_its_value(written, again):
    def make(targets):
        return ldk.TextDataModule(
            {"text": [f"word {n}" for n in range(300)], "y": targets * 150}, "text", "y", test=0.1
        )

    first = make(written)
    assert_kept(rows_of(first, table()), rows_of(restored(make(again), saved(first)), table()))


def test_renamed_groups_are_named_as_the_cause():
    state, frame = saved(tabular(table(), group_by="patient")), table().assign(patient=lambda it: it["patient"] + 100)
    with pytest.raises(ResumeError, match="none of the groups that it held out is left under the name"):
        restored(tabular(frame, group_by="patient"), state).indices("test")


def test_groups_that_are_renumbered_along_with_every_row_are_refused():
    frame = table().assign(patient=np.random.default_rng(0).integers(0, 40, 300))
    first = tabular(frame, group_by="patient")
    rounded = frame.round({"size": 2})
    second = restored(tabular(rounded, group_by="patient"), saved(first))
    assert rows_of(second, rounded) == rows_of(first, frame)
    anonymous = frame.assign(patient=(frame["patient"] + 7) % 40, key=frame["key"] + 1000)
    with pytest.raises(ResumeError, match="groups were renumbered"):
        restored(tabular(anonymous, group_by="patient"), saved(first)).indices("test")


def test_re_encoded_images_are_named_as_the_cause_and_go_on_with_the_ids_of_a_new_cut(tmp_path):
    def encode(offset):
        for number, path in enumerate(paths):
            picture(path, number + offset)

    paths = [tmp_path / f"{number}.png" for number in range(20)]
    encode(0)
    first = detection(paths)
    state, before = saved(first), first.indices("test").tolist()
    encode(100)
    with pytest.raises(ResumeError, match="re-encoded or resized"):
        restored(detection(paths), state).indices("test")
    ids = {split: detection(paths).indices(split) for split in ("val", "test")}
    assert restored(ldk.DetectionDataModule(first.data, **ids), state).indices("test").tolist() == before


def test_an_edited_passage_is_named_as_the_cause(tmp_path):
    def make(numbers):
        (path := tmp_path / f"{len(numbers)}.txt").write_text(" ".join(f"w{number}" for number in numbers))
        return ldk.LanguageModelDataModule(path, 8, test=0.1, tokenizer="whitespace")

    with pytest.raises(ResumeError, match="passage that it held out as test has been edited"):
        restored(make([*range(950), *range(951, 1000)]), saved(make(range(1000)))).indices("test")


@pytest.mark.parametrize("is_local", [True, False])
def test_a_read_that_failed_once_does_not_change_an_images_identity(tmp_path, is_local):
    def files(key, failing=None):
        def read(index):
            if index == failing:
                raise OSError("the share is not mounted")
            return bytes([index])

        return ImageFiles(list("abcd"), np.ones(4, int), read, f"{tmp_path}{key}", is_local)

    basis = files("first", failing=2).basis()
    files("first", failing=2).identities(basis)
    assert files("first").identities(basis).tolist() == files("other").identities(basis).tolist()
