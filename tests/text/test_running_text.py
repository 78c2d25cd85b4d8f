"""A language model's ids are those that the tokenizer gives for the whole file."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from lightning_data_kit import LanguageModelDataModule, ResumeError
from lightning_data_kit.text import running_text
from lightning_data_kit.text.language_model import source
from tests.helpers import flat

PARTS = ["ab", "a", " ", "  ", "\n", "\n\n", "\n  ", "b a"]
TEXT = "".join(random.Random(0).choices(PARTS, k=4000))


def byte_pairs(marks_start=False):
    """Return a tokenizer with tokens that span lines, as GPT-2 has. It may mark a text's start, as Llama's does."""
    merges = [("\n", "\n"), ("a", "b"), (" ", " "), ("\n", "  "), (" ", "ab"), ("a", "\n")]
    tokens = ["</s>", *"ab \n", *map("".join, merges)]
    made = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    if marks_start:
        made.normalizer = normalizers.Prepend(" ")
    else:
        made.pre_tokenizer = pre_tokenizers.Split("b ", "merged_with_previous")
    return made


def whole(tokenizer, text):
    return (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode(text).ids


def ids_of(module):
    samples = list(module.datapipe())
    return [samples[0]["inputs"][0], *flat(sample["targets"] for sample in samples)]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(running_text, "PIECE", 300)
    monkeypatch.setattr(source, "_CHARACTERS_AT_ONCE", 1000)
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("marks_start", [False, True])
def test_a_file_in_pieces_has_the_ids_of_the_whole(corpus, marks_start):
    tokenizer = byte_pairs(marks_start)
    module = LanguageModelDataModule(corpus, 1, tokenizer=tokenizer, val=None)
    assert ids_of(module) == [*whole(tokenizer, TEXT), 0]
    assert module.encode(TEXT).tolist() == whole(tokenizer, TEXT)


def test_a_function_gets_the_same_where_no_token_stands_for_line_ends(corpus):
    tokenizer, lengths = byte_pairs(True), []

    def encode(text):
        lengths.append(len(text))
        return whole(tokenizer, text)

    module = LanguageModelDataModule(corpus, 1, tokenizer=encode, vocab=11, eos_token=None, val=None)
    assert ids_of(module) == whole(tokenizer, TEXT)
    assert max(lengths) < 1000


FUNCTIONS = [
    str.split,
    re.compile(r"\d{1,3}|\s+(?!\S)|\s?[a-z]+|\s").findall,
    lambda text: ["<s>", *text.strip()],
    lambda text: [*text.split(), "</s>"],
]


@given(st.lists(st.sampled_from([*PARTS, "1234567" * 99, "a" * 700, "ab a\n" * 80]), max_size=30), st.integers(1, 999))
def test_any_text_in_any_blocks(parts, size):
    text = "".join(parts)
    blocks = [text[start : start + size] for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running_text, "PIECE", 300)
        for function in FUNCTIONS:
            rows = running_text.as_a_whole(blocks, lambda texts, function=function: list(map(function, texts)))
            assert flat(flat(rows)) == function(text)


def test_text_with_no_safe_cut_is_cut_at_line_ends_rather_than_held_whole(corpus, monkeypatch):
    monkeypatch.setattr(running_text, "LONGEST_PIECE", 900)
    rows = flat(running_text.as_a_whole([TEXT], lambda texts: [[text] for text in texts]))
    assert "".join(flat(rows)) == TEXT
    assert all(piece.endswith("\n") for (piece,) in rows[:-1]) and max(len(piece) for (piece,) in rows) < 1500


def test_an_epoch_over_ids_by_line_does_not_resume_over_those_of_the_file(corpus):
    class ByLine(LanguageModelDataModule):
        def read(self, data):
            return data.read_text().splitlines(keepends=True)

    arguments = {"tokenizer": byte_pairs(), "val": None, "eos_token": None}
    trained = ByLine(corpus, 8, **arguments)
    next(iter(trained.train_dataloader()))
    module = LanguageModelDataModule(corpus, 8, **arguments)
    with pytest.raises(ResumeError, match="changed"):
        module.load_state_dict(trained.state_dict())
        next(iter(module.train_dataloader()))
