"""Tables that are objects of Polars, Arrow, NumPy and Hugging Face give what a pandas DataFrame gives."""

import tarfile

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch

import lightning_data_kit as ldk
from lightning_data_kit.tabular import store
from tests.kinds import digest

NAMES = ["world", "sports", "business"]
FORMS = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "dataset": lambda frame: pyarrow.dataset.dataset(pa.table(frame).to_batches(700)),
    "scanner": lambda frame: pyarrow.dataset.dataset(pa.table(frame)).scanner(),
    "hugging face": datasets.Dataset.from_pandas,
    "dict": lambda frame: datasets.DatasetDict(train=datasets.Dataset.from_pandas(frame)),
}
KINDS = {
    "table": lambda data: ldk.TabularDataModule(data, "label"),
    "text": lambda data: ldk.TextDataModule(data, "text", "label"),
    "series": lambda data: ldk.TimeSeriesDataModule(data, "day", "size", history=4, horizon=2, drop=["text"]),
}


def rows(count=60):
    numbers = np.arange(count)
    columns = {"day": pd.date_range("2020-01-01", periods=count), "size": np.sin(numbers)}
    columns |= {"text": [f"word{n % 7} and {n % 5}" for n in numbers], "price": [f"{n % 9}.10" for n in numbers]}
    return pd.DataFrame(columns | {"label": np.array(NAMES)[numbers % 3]})


def epoch(module, split="train"):
    return list(map(digest, module.loader(split)))


def splits(**sizes):
    """Return a DatasetDict whose test labels are withheld if that split is called hidden."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=NAMES))
    made = {}
    for name, size in sizes.items():
        labels = [-1 if name == "hidden" else n % 3 for n in range(size)]
        columns = {"text": [f"{name} {label}" for label in labels], "label": labels}
        made[name.replace("hidden", "test")] = datasets.Dataset.from_dict(columns, features)
    return datasets.DatasetDict(made)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_batches_of_a_dataframe(kind, form):
    assert epoch(KINDS[kind](FORMS[form](rows()))) == epoch(KINDS[kind](rows()))


def test_polars_categories_and_lists():
    frame = pl.from_pandas(rows()).with_columns(
        pl.col("text", "label").cast(pl.Categorical), v=pl.concat_list("size", 1)
    )
    for data in (frame, frame.lazy()):
        assert epoch(KINDS["table"](data)) == epoch(KINDS["table"](frame.to_pandas()))


@pytest.mark.parametrize("form", ["lazy", "dataset", "hugging face"])
def test_a_large_lazy_table_goes_to_disk_and_is_never_mistaken_for_another(form, monkeypatch):
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1024)
    for frame in (rows(6000), rows(6000)[::-1].reset_index(drop=True)):
        module = KINDS["table"](FORMS[form](frame))
        assert module.read(module.data).store.on_disk
        assert epoch(module, "val") == epoch(KINDS["table"](frame), "val")


def test_a_failing_query_is_named():
    with pytest.raises(ldk.DataError, match=r"LazyFrame.*absent"):
        KINDS["table"](pl.from_pandas(rows()).lazy().select("absent")).setup()


def test_files_of_several_splits_are_not_joined_by_a_pattern_or_a_dataset(tmp_path):
    (folder := tmp_path / "train_run").mkdir()
    for name in ("train-0", "train-1", "test-0"):
        rows().to_parquet(folder / f"{name}.parquet")
    for data in (folder / "*.parquet", tmp_path / "**/*.parquet", pyarrow.dataset.dataset(folder)):
        with pytest.raises(ldk.DataError, match=r"several splits: test-0\.parquet, train-1\.parquet"):
            KINDS["table"](data).setup()
    assert len(KINDS["table"](folder / "train-*.parquet").indices()) == 96
    assert len(KINDS["table"](sorted(folder.iterdir())).indices()) == 144


def test_nor_are_shards(tmp_path):
    for split in ("train", "val"):
        with tarfile.open(tmp_path / f"{split}-0.tar", "w") as tar:
            tar.addfile(tarfile.TarInfo("a.jpg"))
    for data in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(ldk.DataError, match=r"several splits: train-0\.tar, val-0\.tar"):
            ldk.ShardDataModule(data).setup()


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_arrays_as_a_table(wrap):
    inputs, labels = np.random.default_rng(0).normal(size=(50, 2)), np.arange(50) % 2
    module = ldk.TabularDataModule((wrap(inputs), wrap(labels)), predict=inputs[:5])
    frame = pd.DataFrame({"x0": inputs[:, 0], "x1": inputs[:, 1], "y": labels})
    assert epoch(module) == epoch(ldk.TabularDataModule(frame, "y"))
    assert next(iter(module.predict_dataloader())).numeric.shape == (5, 2)


def test_pairs_of_other_shapes_and_for_other_kinds():
    frame, inputs = rows(), np.random.default_rng(0).normal(size=(60, 3))
    assert epoch(ldk.TabularDataModule((frame.drop(columns="label"), frame.label))) == epoch(KINDS["table"](frame))
    assert ldk.TabularDataModule((inputs, inputs[:, :2])).batch_at(0, 0).target.shape == (32, 2)
    assert epoch(ldk.TextDataModule((frame.text.tolist(), frame.label.to_numpy()))) == epoch(KINDS["text"](frame))
    assert ldk.TimeSeriesDataModule(inputs, "index", "x0", history=4, horizon=2).batch_at(0, 0).target.shape[1] == 2
    module = ldk.DatasetDataModule((inputs, np.arange(60) % 3), stratify=True, num_workers=0)
    values, labels = next(iter(module.val_dataloader()))
    assert np.array_equal(values, inputs[module.indices("val")]) and labels.bincount().tolist() == [4, 4, 4]


def test_arrays_that_do_not_fit():
    inputs, frame = np.ones((9, 2)), rows()
    for data, message in [((inputs, np.ones(8)), "9 rows, but y has 8"), ((frame, frame.label), "also the name of y")]:
        with pytest.raises(ldk.DataError, match=message):
            ldk.TabularDataModule(data).setup()
    with pytest.raises(ldk.DataError, match=r"\(\(X, y\)\)"):
        ldk.TabularDataModule(inputs, np.arange(9))


@pytest.mark.parametrize("kind", [KINDS["table"], KINDS["text"], ldk.DatasetDataModule])
def test_a_dataset_dict_brings_its_splits_and_names(kind):
    module = kind(splits(train=30, validation=9, test=6))
    assert [len(module.indices(split)) for split in ("train", "val", "test")] == [30, 9, 6]
    assert module.classes == NAMES and "not read" not in str(module)
    module = kind(splits(train=30, validation_matched=9, hidden=6))
    assert not module.has_split("test") and "not read: 'validation_matched', 'test'" in str(module)


@pytest.mark.parametrize("kind", ["table", "text"])
def test_class_numbers_are_the_datasets_own(kind):
    batch = next(iter(KINDS[kind](splits(train=30, validation=9)).val_dataloader()))
    assert batch.target.tolist() == (batch.ids % 3).tolist()


def test_splits_that_arguments_replace_or_use():
    data = splits(train=30, validation=9, extra=3, hidden=6)
    module = ldk.TextDataModule(data, target="label", val=0.1, test_sets={"extra": data["extra"]}, predict=data)
    assert "not read: 'validation'." in str(module) and len(module.indices("predict")) == 6
    for kind in (KINDS["text"], KINDS["table"], ldk.DatasetDataModule):
        parts = kind([ldk.Part(splits(train=30, validation=9, test=3)), ldk.Part(splits(train=60))])
        assert len(parts.indices("val")) == 9 + 12 and "not read: 'test'." in str(parts) and parts.num_classes == 3
    with pytest.raises(ldk.DataError, match="split by time"):
        KINDS["series"](data).setup()


def test_a_dict_of_streams():
    streams = datasets.IterableDatasetDict({k: v.to_iterable_dataset() for k, v in splits(train=8, dev=3).items()})
    module = ldk.StreamDataModule(streams, num_workers=0)
    assert [text for batch in module.val_dataloader() for text in batch["text"]] == ["dev 0", "dev 1", "dev 2"]


def test_texts_classes_go_by_name_or_by_number():
    data = splits(train=30)["train"]
    assert ldk.TextDataModule(data, target="label", label_map={"world": "sports"}).classes == NAMES[1:]
    assert ldk.TextDataModule(data, target="label", label_map={0: 1}).classes == [1, 2]
    assert len(ldk.TextDataModule(data, target="label", skip_labels=[0, "sports"], val=None).indices()) == 10
    by_number, by_name = (ldk.TextDataModule(data, target="label", classes=it) for it in ([2, 1, 0], None))
    by_name.load_state_dict(by_number.state_dict())
    assert epoch(by_name) == epoch(by_number)
