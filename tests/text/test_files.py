import functools
import shutil

import datasets
import pandas as pd
import pytest
import torch

from lightning_data_kit import DataError, LanguageModelDataModule, TextDataModule, Vocab
from tests.servers import http_server

TREC = r"(?P<label>\w+):\w+ (?P<text>.*)"
REVIEWS = [("bad", 0), ("very bad", 0), ("good", 1), ("so good", 1)]


def contents(module, split="train"):
    return [(sample["text"], sample.get("target")) for sample in module.datapipe(split)]


@pytest.fixture
def imdb(tmp_path):
    files = {
        "train/neg/0_1.txt": "\ufeffbad\r\n",
        "train/neg/1 [2].txt": "very bad",
        "train/pos/0_9.txt": "good",
        "train/pos/deeper/1": "so good",
        "train/pos/._0_9.txt": "\0",
        "train/pos/Thumbs.db": "\0",
        "train/unsup/0_0.txt": "unlabeled",
        "train/urls_pos.txt": "a list",
        "test/pos/0_8.txt": "fine",
    }
    for name, text in files.items():
        (path := tmp_path / "imdb" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return tmp_path / "imdb"


@pytest.fixture
def served(tmp_path):
    """The URL of the test's folder."""
    with http_server(tmp_path) as server:
        yield server.url


def test_a_folder_for_each_class(imdb):
    module = TextDataModule(imdb / "train", val=None, test=imdb / "test", predict=imdb / "train/neg")
    assert (contents(module), module.classes) == (REVIEWS, ["neg", "pos"])
    assert contents(module, "test") == [("fine", 1)]
    assert contents(module, "predict") == [("bad", None), ("very bad", None)]
    assert TextDataModule(imdb / "train", "text", "label", val=None, skip_labels=[]).num_classes == 3


def test_a_folder_that_cannot_be_right_is_refused(imdb):
    with pytest.raises(DataError, match="holds several splits: test, train"):
        TextDataModule(imdb).setup()
    (imdb / "train/pos/2.txt").write_bytes("café".encode("latin-1"))
    with pytest.raises(DataError, match=r"pos/2\.txt .* encoding="):
        TextDataModule(imdb / "train").setup()


@pytest.mark.parametrize(("protocol", "kind"), [("zip", "zip"), ("tar", "tar"), ("tar", "gztar")])
@pytest.mark.parametrize("remote", [False, True])
def test_archives_are_read_in_place(imdb, served, protocol, kind, remote):
    (imdb / "table.csv").write_text("text,label\nbad,neg\nvery bad,neg\ngood,pos\nso good,pos\n")
    (imdb / "corpus.txt").write_text("a b c\n")
    archive = shutil.make_archive(str(imdb), kind, imdb.parent, "imdb")
    if remote:
        archive = f"{served}/{archive.rpartition('/')[2]}"
    for inner in ("train", "table.csv"):
        assert contents(TextDataModule(f"{protocol}://imdb/{inner}::{archive}", "text", "label", val=None)) == REVIEWS
    module = LanguageModelDataModule(f"{protocol}://imdb/corpus.txt::{archive}", 3, val=None)
    assert module.vocab.decode(module.batch_at(0, 0).targets[0]) == ["b", "c", "<eos>"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_the_folder_that_it_holds(imdb, tmp_path, kind):
    def packed(root, inner):
        return shutil.make_archive(str(tmp_path / f"{root.name}-{inner}-packed"), kind, root, inner)

    for archive in (packed(imdb, "train"), packed(imdb / "train", ".")):
        module = TextDataModule(archive, val=packed(imdb, "test"))
        assert (contents(module), contents(module, "val")) == (REVIEWS, [("fine", 1)])
    with pytest.raises(DataError, match="holds several splits: test, train"):
        TextDataModule(packed(tmp_path, "imdb")).setup()
    (parts := tmp_path / "parts").mkdir()
    for name, row in {"a.csv": "bad,neg", "b.csv": "good,pos"}.items():
        (parts / name).write_text(f"text,label\n{row}\n")
        assert contents(TextDataModule(packed(parts, "."), "text", "label", val=None))[-1][0] == row[:-4]
        assert LanguageModelDataModule(packed(parts, "."), 3, val=None).vocab.freqs[row[:-4]] == 1


def test_tables_in_txt_files_are_not_taken_for_texts(tmp_path):
    (tmp_path / "rows.txt").write_text("text\tlabel\nbad\tneg\ngood\tpos\n")
    with pytest.raises(DataError, match="no folder for each class"):
        TextDataModule(tmp_path, "text", "label").setup()
    module = TextDataModule(tmp_path, "text", "label", val=None, read_options={"format": "csv"})
    assert contents(module) == [("bad", 0), ("good", 1)]


def test_an_accent_is_one_however_it_is_composed():
    module = TextDataModule({"text": ["a", "b"], "label": ["n\u00e9g", "ne\u0301g"]}, "text", "label", val=None)
    assert module.classes == ["n\u00e9g"]


def test_rows_in_memory():
    rows = [{"text": text, "label": label} for text, label in REVIEWS]
    for data in (rows, datasets.Dataset.from_list(rows[::-1]).select([3, 2, 1, 0])):
        assert contents(TextDataModule(data, "text", "label", val=None)) == REVIEWS
    module = TextDataModule(rows, "text", val=None, tokenizer=lambda text: torch.tensor([len(text)]), vocab=9)
    assert module.encode(["four"]).tokens.tolist() == [[4]]


def test_lists_and_records_are_not_read_as_their_json(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"words": ["a", "b"], "text": "a b", "tags": [0, 1]}\n' * 9)
    for text, target, refused in (("words", None, "words"), ("text", "tags", "tags")):
        with pytest.raises(DataError, match=f"'{refused}' holds lists"):
            TextDataModule(pd.read_json(path, lines=True), text, target).setup()
    with pytest.raises(DataError, match=r"'words' of rows\.jsonl must hold text"):
        LanguageModelDataModule(path, 4, text="words").setup()


def test_input_past_the_limits_is_refused(imdb, monkeypatch):
    monkeypatch.setattr("lightning_data_kit.storage.tables.limits.MOST_CHARACTERS", 7)
    with pytest.raises(DataError, match=r"0_0\.txt .* past the limit of 7 bytes"):
        TextDataModule(imdb / "train").setup()
    with pytest.raises(DataError, match="a line of over 7 characters"):
        TextDataModule(imdb / "train/unsup/0_0.txt", line_pattern="(?P<text>.*)").setup()
    (imdb / "vectors.txt").write_text("1 99999")
    with pytest.raises(DataError, match="vectors of 99,999 numbers, past the limit"):
        Vocab(["a"]).vectors(imdb / "vectors.txt")
    with pytest.raises(DataError, match="not a vocabulary"):
        Vocab.loads("[" * 100_000)


def test_a_folder_of_tables_is_one_table(tmp_path):
    for part, row in enumerate(["bad,neg", "good,pos"]):
        (tmp_path / f"part={part}").mkdir()
        (tmp_path / f"part={part}/rows.csv").write_text(f"text,label\n{row}\n")
    assert contents(TextDataModule(tmp_path, "text", "label", val=None)) == [("bad", 0), ("good", 1)]


def test_lines_that_follow_a_pattern(tmp_path, served):
    (path := tmp_path / "questions").write_bytes('LOC:city Où, "here" ?\r\n\r\nHUM:ind Who ?'.encode("latin-1"))
    make = functools.partial(TextDataModule, text="text", target="label", val=None, line_pattern=TREC)
    assert contents(make(f"{served}/questions", encoding="latin-1")) == [('Où, "here" ?', 1), ("Who ?", 0)]
    with pytest.raises(DataError, match="questions is not UTF-8"):
        make(path).setup()
    path.write_text("HUM:ind Who ?\n\nno label\n")
    with pytest.raises(DataError, match="questions line 3 does not match"):
        make(path).setup()


def test_a_headerless_file_to_predict_needs_no_target(tmp_path):
    (tmp_path / "train.tsv").write_text("bad , very\t0\ngood\t1\n")
    (tmp_path / "new.tsv").write_text("so , so\nfine , yes\n")
    module = TextDataModule(tmp_path / "train.tsv", "a", "b", column_names=["a", "b"], predict=tmp_path / "new.tsv")
    assert contents(module, "predict") == [("so , so", None), ("fine , yes", None)]


def test_snli_pairs_without_a_gold_label_are_left_out(summary):
    module = TextDataModule(
        {"a": list("xyz"), "gold_label": ["neutral", "-", "entailment"]}, "a", "gold_label", val=None
    )
    assert contents(module) == [("x", 1), ("z", 0)]
    assert "1 left out by skip_labels; 2 classes (entailment, neutral)" in summary()


@pytest.mark.parametrize(
    "pattern",
    [r"__label__(?P<label>\S+) (?P<text>.*)", r"(?P<label>\S+)\s+(?P<text>.*)", r"(?P<label>\S+) ?(?P<text>.+)"],
)
@pytest.mark.parametrize("line", ["__label__b __label__a\t__label__c boil it", "__label__b boil it __label__a"])
def test_a_second_fasttext_label_never_becomes_text(tmp_path, pattern, line):
    (path := tmp_path / "recipes.txt").write_text(f"__label__a beat it\n{line}\n")
    make = functools.partial(TextDataModule, path, "text", "label", val=None)
    with pytest.raises(DataError, match="line 2 has several labels") as error:
        make(line_pattern=pattern).setup()
    if line.endswith("it"):
        advised = str(error.value).split("line_pattern=r'")[1].partition("'")[0]
        assert contents(make(line_pattern=advised)) == [("beat it", 0), ("boil it", 1)]
        together = make(line_pattern=r"__label__(?P<label>\S+(\s__label__\S+)*) (?P<text>.*)")
        assert contents(together) == [("beat it", 0), ("boil it", 1)]


def test_each_file_of_a_folder_is_used_or_named(imdb, tmp_path, summary):
    (imdb / "train/pos/license.txt").write_text("to kill")
    assert contents(TextDataModule(imdb / "train", val=None)) == REVIEWS
    assert "\n  pos/license.txt\n  urls_pos.txt" in summary()
    (folder := tmp_path / "book").mkdir()
    for name in ("_preface.txt", "README.md", "one.txt"):
        (folder / name).write_text(f"{name} a b")
    assert LanguageModelDataModule(folder, 1, tokenizer="whitespace", val=None).vocab.freqs["a"] == 1
    assert "\n  README.md\n  _preface.txt" in summary()
    listed = LanguageModelDataModule(sorted(folder.iterdir()), 1, tokenizer="whitespace", val=None)
    assert listed.vocab.freqs["a"] == 3
    (folder / "_preface.txt").unlink()
    (folder / "rows.csv").write_text("text,label\nbad,neg\ngood,pos\n")
    assert len(contents(TextDataModule(folder, "text", "label", val=None))) == 2
    assert "\n  one.txt" in summary()


def test_class_folders_on_a_server_keep_their_names(imdb, served):
    (imdb / "train/pos").rename(imdb / "train/very good")
    module = TextDataModule(f"{served}/imdb/train/", val=None)
    assert (contents(module), module.classes) == (REVIEWS, ["neg", "very good"])


def test_a_link_to_nothing_is_named(imdb):
    (imdb / "train/pos/gone.txt").symlink_to(imdb / "nowhere")
    for module in (TextDataModule(imdb / "train"), LanguageModelDataModule(imdb / "train", 2)):
        with pytest.raises(DataError, match=r"gone\.txt"):
            module.setup()
