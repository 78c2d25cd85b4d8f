"""Columns of vectors and of tags."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from lightning_data_kit import DataError, TabularDataModule, TabularEncoder
from lightning_data_kit.tabular import store

VECTORS = np.random.default_rng(0).normal(size=(30, 20)).astype(np.float32)
TAGS = [["drama", "sci fi"], ["children's"], [], ["drama", "drama", "children's"], ["sci fi"]] * 6
HOT = [[0, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]] * 6


def table(**columns):
    rows = len(next(iter(columns.values())))
    return pd.DataFrame({"x": np.arange(rows) / 2, **columns, "y": np.arange(rows) % 2})


@pytest.mark.parametrize(
    "written",
    [
        lambda it: json.dumps(it.tolist()),
        lambda it: json.dumps(it.tolist(), separators=(",", ":")),
        lambda it: "{" + ",".join(map(str, it)) + "}",
        lambda it: str(list(it)),
        lambda it: json.dumps(list(map(str, it))),
        lambda it: str(it[None]),
        str,
        repr,
    ],
)
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_printed_vectors(from_csv, whole, written, separator):
    module = from_csv(table(e=list(map(written, VECTORS))).to_csv(index=False, sep=separator), "y")
    np.testing.assert_allclose(whole(module).numeric[:, module.feature_slices["e"]], VECTORS, atol=1e-7)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(list(VECTORS)),
        pa.array(VECTORS.tolist(), pa.large_list(pa.float64())),
        pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 20),
        pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
    ],
)
def test_typed_vectors(tmp_path, whole, column):
    pyarrow.parquet.write_table(pa.table({"e": column, "y": np.arange(30) % 2}), tmp_path / "t.parquet")
    module = TabularDataModule(tmp_path / "t.parquet", "y", val=None)
    assert np.array_equal(whole(module).numeric, VECTORS) and module.state_dict()


@pytest.mark.parametrize("cell", [np.array, list, tuple, torch.tensor, lambda it: list(map(str, it))])
def test_vectors_in_a_dataframe(whole, cell):
    module = TabularDataModule(table(e=pd.Series(list(map(cell, VECTORS)), dtype=object)), "y", val=None)
    assert np.array_equal(whole(module).numeric[:, 1:], VECTORS)


def test_missing_vectors_get_the_mean_of_the_training_rows(from_csv, whole):
    frame = table(e=[[1.0, 2], None, [3, np.nan], [], [5.0, 6], [100.0, 100]])
    for module in (TabularDataModule(frame, "y", val=[5]), from_csv(frame, "y", val=[5])):
        assert module.feature_names == ["x", "e[0]", "e[1]", "e:missing"]
        assert whole(module).numeric[:, 1:].tolist() == [[1, 2, 0], [3, 4, 1], [3, 4, 1], [3, 4, 1], [5, 6, 0]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [("[1.5, 2.5]", "20 numbers in every list"), ("[1.5, x]", "lists of numbers"), ("?", "lists of")],
)
def test_a_wrong_vector_is_refused_with_its_line(from_csv, cell, message):
    cells = [json.dumps(it) for it in VECTORS.tolist()]
    cells[7] = cell
    with pytest.raises(DataError, match=f"(?s){message}.*table.csv line 9"):
        from_csv(table(e=cells), "y").setup()


def test_vectors_that_numpy_has_shortened_are_refused(from_csv):
    with pytest.raises(DataError, match="NumPy has shortened") as caught:
        from_csv(table(e=list(np.random.default_rng(0).normal(size=(5, 1536)))), "y").setup()
    assert len(str(caught.value)) < 1500


def test_lists_that_could_be_either_wait_for_an_argument(whole):
    frame = table(codes=[[1, 2], [2, 3]] * 2, prices=[[1.5], [1.5, 2], [1.0, 2, 3], [0.5] * 4])
    left_out = TabularDataModule(frame, "y", val=None).encoder.left_out
    assert "vectors= or tags=" in left_out["codes"] and "several lengths" in left_out["prices"]
    assert whole(TabularDataModule(frame, "y", val=None, vectors=["codes"])).numeric[0, 1:].tolist() == [1, 2]
    assert whole(TabularDataModule(frame, "y", val=None, tags=["codes"])).numeric[0, 1:].tolist() == [0, 1, 1, 0]


def test_brackets_alone_make_no_list(from_csv):
    frame = table(band=["[0-10)", "[10.5 - 20.5]"] * 5, note=["[draft] a", "[done]"] * 5, pair=["[1, 2]", "[3, 4]"] * 5)
    assert from_csv(frame, "y").cardinalities == [3, 3, 3]


@pytest.mark.parametrize(
    ("written", "tags"),
    [
        (json.dumps, None),
        (str, None),
        (lambda it: str(np.array(it)), None),
        (lambda it: str(set(it)), ["t"]),
        (lambda it: str(tuple(it)), ["t"]),
        (lambda it: f"[{', '.join(it)}]", ["t"]),
        ("|".join, ["t"]),
        (", ".join, ["t"]),
        (" / ".join, {"T": "/"}),
    ],
)
def test_printed_tags(from_csv, whole, written, tags):
    module = from_csv(table(t=list(map(written, TAGS))), "y", tags=tags)
    assert module.feature_names[1:] == ["t=<other>", "t=children's", "t=drama", "t=sci fi"]
    assert whole(module).numeric[:, module.feature_slices["t"]].tolist() == HOT


@pytest.mark.parametrize("cells", [["a b", "b c"], ["a, b; c", "c"]])
def test_an_unclear_separator_is_asked_for(from_csv, cells):
    with pytest.raises(DataError, match=r"could be separated by .* tags=\{'t': "):
        from_csv(table(t=cells), "y", tags=["t"]).setup()


def test_tags_are_those_of_enough_training_rows(whole):
    frame = table(t=[["a", "b", "b"], ["a"], None, ["A", "late"], ["late"]])
    module = TabularDataModule(frame, "y", val=[3, 4], min_count=2)
    assert module.feature_names[1:] == ["t=<other>", "t=a"]
    assert whole(module).numeric[:, 1:].tolist() == [[1, 1], [0, 1], [0, 0]]
    assert whole(module, "val").numeric[:, 1:].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    "arguments", [{}, {"encode": "one_hot"}, {"train_transforms": lambda row: row, "num_workers": 0}]
)
def test_the_saved_encoder_gives_the_same_features(tmp_path, whole, arguments):
    many = [[f"w{n}" for n in range(row % 11)] for row in range(30)]
    frame = table(t=TAGS, e=list(VECTORS), town=["a", "b"] * 15, many=many)
    module = TabularDataModule(frame, "y", val=None, **arguments)
    module.encoder.save(tmp_path / "encoder.json")
    encoder, numeric = TabularEncoder.load(tmp_path / "encoder.json"), whole(module).numeric
    assert torch.equal(encoder.encode(frame[frame.columns[::-1]]).numeric, numeric)
    assert numeric.shape[1] == module.num_numeric and numeric.dtype == torch.float32
    assert numeric[:, encoder.feature_slices["t"]].tolist() == HOT
    assert numeric[:, encoder.feature_slices["many"]].sum(1).tolist() == list(map(len, many))
    assert "e (20)" in str(encoder) and "drama, sci fi" in module.preview().info["text"]


def test_a_check_compares_vectors_by_value():
    frame = table(e=list(np.random.default_rng(1).normal(size=(200, 4))), t=(TAGS * 7)[:200]).drop(columns="x")
    assert not TabularDataModule(frame, "y").check().findings
    (finding,) = TabularDataModule(frame, "y", val=frame[:20]).check().findings
    assert (finding.kind, finding.count) == ("leak", 20)


def test_held_out_rows_are_found_again_by_their_vectors(from_csv):
    frame = table(e=VECTORS.tolist()).drop(columns="x")
    before, after = TabularDataModule(frame, "y"), from_csv(frame[::-1], "y", val=0.2)
    after.load_state_dict(before.state_dict())
    assert sorted(29 - after.indices("val")) == before.indices("val").tolist()


def test_long_vectors_count_towards_the_size_of_a_table(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 20_000)
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 1)
    vectors = np.random.default_rng(0).normal(size=(3000, 20)).astype(np.float32)
    table(e=list(vectors), t=TAGS * 100).to_parquet(tmp_path / "t.parquet")
    for _ in range(2):
        module = TabularDataModule(tmp_path / "t.parquet", "y", val=None, cache=tmp_path / "cache", batch_size=500)
        assert np.array_equal(whole(module).numeric[:, 1:], np.hstack([vectors, HOT * 100]))
    assert list((tmp_path / "cache").glob("*/*/cells"))


def test_a_format_1_state_from_when_vectors_were_left_out(request):
    frame = table(e=(np.arange(600).reshape(30, 20) / 4).tolist())
    saved = json.loads((request.path.parent / "state-v1-vectors.json").read_text())
    for is_read in (False, True):
        module = TabularDataModule(frame, "y", batch_size=4)
        if is_read:
            module.setup()
        module.load_state_dict(saved["state"])
        assert [batch.ids.tolist() for batch in module.train_dataloader()] == saved["rest"]
        assert module.num_numeric == 1
