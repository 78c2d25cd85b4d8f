import json
import pickle

import pytest
import tokenizers

from lightning_data_kit import DataError, LanguageModelDataModule, ResumeError, TextDataModule

TOKENS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "</s>", "play", "##ing", "we", "are"]


def word_pieces(tokens=TOKENS, pads="Right", cuts=None, pad_type_id=0):
    """Return a BERT-like tokenizer that is set to pad, and perhaps to truncate, on these sides."""
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({token: index for index, token in enumerate(tokens)}))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    padding = {"strategy": {"Fixed": 20}, "direction": pads, "pad_id": 3, "pad_token": "[PAD]"}
    padding["pad_type_id"] = pad_type_id
    truncation = cuts and {"direction": cuts, "max_length": 99, "strategy": "LongestFirst", "stride": 0}
    framing = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    settings = {**json.loads(made.to_str()), "padding": padding, "truncation": truncation, "post_processor": framing}
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


def test_texts_keep_the_tokenizers_ids(tmp_path):
    word_pieces().save(str(tmp_path / "tokenizer.json"))
    for given in (word_pieces(), tmp_path / "tokenizer.json"):
        module = TextDataModule({"text": ["we are playing", "", "new"]}, tokenizer=given, val=None, shuffle=False)
        batch = pickle.loads(pickle.dumps(module)).batch_at(0, 0)
        assert batch.tokens.tolist() == [[1, 7, 8, 5, 6, 2], [1, 2, 3, 3, 3, 3], [1, 0, 2, 3, 3, 3]]
        assert (batch.lengths.tolist(), module.pad_id, module.vocab.itos) == ([6, 2, 3], 3, TOKENS)


def test_pairs_are_cut_inside_the_special_tokens_and_the_tokenizer_is_left_alone():
    tokenizer, data = word_pieces(), {"a": ["we are playing", "we"], "b": ["play", "are"]}
    batch = TextDataModule(data, ["a", "b"], tokenizer=tokenizer, max_length=6, val=None, shuffle=False).batch_at(0, 0)
    assert batch.tokens.tolist() == [[1, 7, 8, 2, 5, 2], [1, 7, 2, 8, 2, 3]]
    assert batch.segments.tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]
    assert tokenizer.to_str() == word_pieces().to_str()


def test_the_side_of_truncation_is_kept_with_max_length():
    module = TextDataModule({"text": ["we are playing"]}, tokenizer=word_pieces(cuts="Left"), max_length=4, val=None)
    assert module.batch_at(0, 0).tokens.tolist() == [[1, 5, 6, 2]]


def test_a_language_model_gets_the_end_token_after_each_file(tmp_path):
    (tmp_path / "1.txt").write_text("we are\nplaying\n")
    (tmp_path / "2.txt").write_text("play")
    module = LanguageModelDataModule(tmp_path, 6, tokenizer=word_pieces(), val=None)
    assert module.batch_at(0, 0).targets.tolist() == [[8, 5, 6, 4, 5, 4]]
    assert module.encode("we play").tolist() == [7, 5]


def test_the_end_token_pads_where_there_is_no_padding_token():
    tokens = ["[UNK]", "[CLS]", "[SEP]", "we", *map(str, range(300)), "<|endoftext|>"]
    module = TextDataModule({"text": ["we we", "we"]}, tokenizer=word_pieces(tokens), val=None, shuffle=False)
    assert module.batch_at(0, 0).tokens.tolist() == [[1, 3, 3, 2], [1, 3, 2, 304]]


def test_other_ids_are_refused():
    state = TextDataModule({"text": ["we"]}, tokenizer=word_pieces(), val=None).state_dict()
    assert state["learned"]["vocab"] is None
    with pytest.raises(ResumeError, match="another tokenizer"):
        TextDataModule({"text": ["we"]}, tokenizer=word_pieces([*TOKENS[:-2], "are", "we"])).load_state_dict(state)
    with pytest.raises(DataError, match="Pass only one of these"):
        TextDataModule({"text": ["we"]}, tokenizer=word_pieces(), min_freq=2)


@pytest.mark.parametrize("transforms", [None, lambda sample: sample], ids=["many steps at once", "text by text"])
def test_left_padding_moves_tokens_mask_and_segments(transforms):
    data, tokenizer = (
        {"a": ["we", "we are playing", "are"], "b": ["are", "play", "playing"]},
        word_pieces(pads="Left", pad_type_id=2),
    )
    module = TextDataModule(data, ["a", "b"], tokenizer=tokenizer, val=None, shuffle=False, train_transforms=transforms)
    for batch in (module.batch_at(0, 0), module.encode(list(zip(*data.values(), strict=True)))):
        assert batch.tokens.tolist() == [[3, 3, 3, 1, 7, 2, 8, 2], [1, 7, 8, 5, 6, 2, 5, 2], [3, 3, 1, 8, 2, 5, 6, 2]]
        assert batch.segments.tolist() == [[2, 2, 2, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0, 1, 1], [2, 2, 0, 0, 0, 1, 1, 1]]
        assert (batch.lengths.tolist(), batch.padding_side) == ([5, 8, 6], "left")
        assert batch.mask.equal(batch.tokens != 3)


def test_left_padding_in_batches_of_many_widths():
    texts = ["we " * (number * 7 % 23) for number in range(50)]
    module = TextDataModule({"text": texts}, tokenizer=word_pieces(pads="Left"), val=None, batch_size=4, bucket=False)
    for batch in module.train_dataloader():
        rows = [[1, *[7] * texts[index].count("we"), 2] for index in batch.ids]
        assert batch.tokens.tolist() == [[3] * (max(map(len, rows)) - len(row)) + row for row in rows]


def test_documents_end_with_the_token_that_is_named_and_never_run_together_unasked():
    def targets(tokens=TOKENS, **arguments):
        rows, tokenizer = {"text": ["we are"] * 9}, word_pieces(tokens)
        module = LanguageModelDataModule(rows, 3, tokenizer=tokenizer, val=None, shuffle=False, **arguments)
        return module.vocab.decode(module.batch_at(0, 0).targets[0])

    assert targets(eos_token="[SEP]") == ["are", "[SEP]", "we"]
    without_end = [token for token in TOKENS if token != "</s>"]
    assert targets(without_end, eos_token=None) == ["are", "we", "are"]
    with pytest.raises(DataError, match="has no end token"):
        targets(without_end)
    with pytest.raises(DataError, match="not a token"):
        targets(eos_token="<end>")
