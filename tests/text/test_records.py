"""Language models over a table with a document in each row."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest

from lightning_data_kit import DataError, LanguageModelDataModule, Part
from tests.text.test_hugging_face import word_pieces


def documents(seed=0, count=60):
    """Return documents that each repeat their own number."""
    lengths = np.random.default_rng(seed).integers(1, [3, 12, 40][seed % 3], count)
    return pd.DataFrame({"url": "u", "text": [" ".join([str(n)] * length) for n, length in enumerate(lengths)]})


def module_of(data, **arguments):
    own = {"tokenizer": "whitespace", "vocab": ["<pad>", "<unk>", "<eos>", *map(str, range(99))], "batch_size": 999}
    return LanguageModelDataModule(data, 4, **(own | arguments))


def seen(module, split):
    ids = {
        token for inputs, targets in module.loader(split) for row in (inputs, targets) for token in row.ravel().tolist()
    }
    return set(module.vocab.decode(sorted(ids))) - {"<eos>"}


def test_every_form_gives_the_same_windows(tmp_path):
    frame = pd.concat([documents(), pd.DataFrame({"text": ["", None]})], ignore_index=True)
    (tmp_path / "folder").mkdir()
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_parquet(tmp_path / "folder" / "a.parquet", row_group_size=7)
    frame.rename(columns={"text": "body"}).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.txt").write_text("\n".join(documents().text) + "\n")
    expected = module_of(tmp_path / "a.txt", val=None).batch_at(0, 0)
    forms = [tmp_path / "a.jsonl.gz", tmp_path / "folder", frame, pl.scan_parquet(tmp_path / "folder" / "a.parquet")]
    forms += [datasets.Dataset.from_pandas(frame)]
    for data, text in [*((form, None) for form in forms), (tmp_path / "a.csv", "body")]:
        assert module_of(data, text=text, val=None).batch_at(0, 0).targets.equal(expected.targets)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize(
    "splits", [{"test": 0.15}, {"test": 0.15, "folds": 3, "fold": 1}, {"val": [2, 3], "test": [9]}]
)
def test_no_document_is_in_two_splits_before_or_after_a_resume(seed, splits):
    first = module_of(documents(seed), **splits)
    resumed, grown = module_of(documents(seed), **splits), module_of(documents(seed, 70), **splits)
    for module in (resumed, grown):
        module.load_state_dict(first.state_dict())
    names = ("train", "val", "test")
    assert all(np.array_equal(first.indices(split), resumed.indices(split)) for split in names)
    for module in (first, grown):
        train, val, test = (seen(module, split) for split in names)
        assert train and val and test and not (train & val or train & test or val & test)
        assert not (val | test) & seen(first, "train")
    if not isinstance(splits["test"], list):
        assert sum(len(first.indices(split)) for split in names) >= first.state_dict()["data"]["samples"] - 3


def test_a_hugging_face_tokenizer_ends_each_row():
    rows = pd.DataFrame({"text": ["we are", "playing", "we " * 30_000]})
    module = LanguageModelDataModule(rows, 6, tokenizer=word_pieces(), val=None, shuffle=False, batch_size=1)
    assert module.batch_at(0, 0).inputs.tolist() == [[7, 8, 4, 5, 6, 4]]
    assert "30,007 tokens in 3 documents" in str(module)


def test_a_dataset_dict_brings_its_splits():
    parts = {"train": documents()[:40], "validation": documents()[40:]}
    module = module_of(datasets.DatasetDict({name: datasets.Dataset.from_pandas(it) for name, it in parts.items()}))
    assert (min(map(int, seen(module, "val"))), min(map(int, seen(module, "train")))) == (40, 0)


def test_another_column_of_a_file_is_not_taken_from_the_cache(tmp_path):
    pd.DataFrame({"a": ["1 1 1"] * 9, "b": ["2 2 2"] * 9}).to_parquet(path := tmp_path / "rows.parquet")
    assert [seen(module_of(path, text=name, val=None), "train") for name in "ab"] == [{"1"}, {"2"}]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"title": ["a"], "body": ["b"]}, "Pass text=.*'title', 'body'"),
        ({"text": [[1, 2]]}, "must hold text"),
        ({"text": ["1 " * 99]}, "none is left for train"),
    ],
)
def test_tables_that_cannot_be_used(columns, message):
    with pytest.raises(DataError, match=message):
        module_of(columns).setup()


def test_parts_keep_their_documents_whole():
    module = module_of([Part(documents(2)[:30]), Part(documents(1)[30:])])
    train, val = seen(module, "train"), seen(module, "val")
    assert {"29", "58"} <= val and not train & val


@pytest.mark.parametrize(("name", "lines"), [("c4.json.gz", True), ("array.json", False)])
def test_json_files_are_tables_and_not_text(tmp_path, name, lines):
    documents().to_json(tmp_path / name, orient="records", lines=lines)
    assert seen(module_of(tmp_path / name), "train") == seen(module_of(documents()), "train")


def test_a_table_among_texts_does_not_hide_them(tmp_path):
    (tmp_path / "book.md").write_text("1 2 3 " * 20)
    documents().to_json(tmp_path / "index.jsonl", orient="records", lines=True)
    with pytest.raises(DataError, match=r"book\.md is plain text"):
        module_of(tmp_path).setup("fit")
    (tmp_path / "book.md").rename(tmp_path / "download.py")
    assert seen(module_of(tmp_path), "train") == seen(module_of(documents()), "train")
