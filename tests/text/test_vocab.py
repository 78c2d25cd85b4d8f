import gzip
import pickle
import zipfile
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_data_kit import DataError, Vocab, simple_tokenize

GLOVE = 'the 1 2\n. . . 7 7\n" 3 4\n. 5 6\nthe 9 9\nno\u00a0break 8 8\n'


def test_the_order_is_specials_then_count_then_spelling():
    vocab = Vocab(["b", "a", "c", "c", "d", "d", "<mask>"], specials=["<mask>"])
    assert vocab.itos == ["<pad>", "<unk>", "<mask>", "c", "d", "a", "b"]
    assert (vocab.pad_id, vocab.unk_id, vocab["d"], vocab.freqs["c"]) == (0, 1, 4, 2)
    assert vocab.decode(torch.tensor(vocab.encode(["a", "new"]))) == ["a", "<unk>"]
    assert "new" not in vocab and len(vocab.stoi) == len(vocab) == 7
    assert pickle.loads(pickle.dumps(vocab))["new"] == 1


def test_min_freq_and_max_size_leave_the_counts_whole():
    counts = Counter(a=5, b=3, c=3, d=1)
    assert Vocab(counts, min_freq=3).itos[2:] == ["a", "b", "c"]
    assert Vocab(counts, max_size=2).itos[2:] == ["a", "b"]
    assert Vocab(counts, max_size=2).freqs == counts


@given(st.lists(st.text(max_size=3)))
def test_any_tokens_survive_saving_and_their_order_does_not_matter(tokens):
    vocab, loaded = Vocab(tokens), Vocab.loads(Vocab(reversed(tokens)).dumps())
    assert (loaded.itos, loaded.freqs) == (vocab.itos, vocab.freqs)


def test_the_stored_format(tmp_path):
    stored = '{"version":1,"pad_id":0,"unk_id":1,"tokens":["<pad>","<unk>","é"],"counts":[0,0,2]}'
    Vocab(["é", "é"]).save(tmp_path / "vocab.json")
    assert (tmp_path / "vocab.json").read_text("utf-8") == stored
    assert Vocab.load(tmp_path / "vocab.json") == Vocab(["é", "é"])
    with pytest.raises(DataError, match="version 2, so upgrade"):
        Vocab.loads(stored.replace(":1,", ":2,", 1))


def test_a_vocabulary_without_unk_refuses_new_tokens():
    with pytest.raises(DataError, match="has no 'c'"):
        Vocab.from_tokens(["a", "b"]).encode("abc")


@pytest.mark.parametrize(
    "content", [GLOVE, "6 2\n" + GLOVE.replace("\n", " \n"), "\ufeff" + GLOVE.replace("\n", "\r\n\r\n")]
)
def test_vectors_of_glove_and_word2vec(tmp_path, content):
    (tmp_path / "v.txt").write_bytes(content.encode())
    vocab = Vocab.from_tokens(["<pad>", "the", '"', ".", "no", "no\u00a0break"])
    assert vocab.vectors(tmp_path / "v.txt").tolist() == [[0, 0], [1, 2], [3, 4], [5, 6], [0, 0], [8, 8]]


def test_vectors_from_archives_and_draws_for_missing_words(tmp_path):
    (tmp_path / "v.txt.gz").write_bytes(gzip.compress(GLOVE.encode()))
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("other.txt", "the 0 0")
        archive.writestr("v.txt", GLOVE)
    vocab = Vocab(["the", "the", "new"])
    drawn = vocab.vectors(tmp_path / "v.txt.gz", missing="normal")
    assert drawn[[0, 2]].tolist() == [[0, 0], [1, 2]] and drawn[[1, 3]].all()
    assert torch.equal(drawn, vocab.vectors(f"zip://v.txt::{tmp_path}/glove.zip", missing="normal"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nthe 1\n", "line 2 must be a word and 2 numbers"),
        (b"a 1 2\nthe 1 nan\n", "line 2"),
        (b"a 1 2\n", "no vector for any"),
        (b"", "no vector for any"),
        (b"1 2\nthe \xff\xfe\x00\x80", "is not UTF-8"),
    ],
)
def test_bad_vectors_are_named(tmp_path, content, message):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(DataError, match=message):
        Vocab(["the"]).vectors(tmp_path / "v.txt")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don\u2019t STOP, it's (fine)!<br />ok", "don't stop , it's ( fine ) ! ok"),
        ("a <unk> b<c", "a <unk> b < c"),
        ("cafe\u0301\u00a0CAFÉ", "café café"),
        ("हिन्दी भाषा।", "हिन्दी भाषा ।"),
        ("我爱nlp。", "我 爱 nlp 。"),
        (" \t\n", ""),
    ],
)
def test_the_default_tokenizer(text, tokens):
    assert simple_tokenize(text) == tokens.split()


def test_one_special_token_needs_no_list():
    assert Vocab(["a"], specials="<mask>").itos == ["<pad>", "<unk>", "<mask>", "a"]
