import functools
import gzip
import os
import pickle
from itertools import islice, pairwise

import pytest
import torch

from lightning_data_kit import CarriedState, DataError, LanguageModelDataModule
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.text.language_model import source
from tests.helpers import flat


def text_of(module, split="train"):
    """Return the first token, and then every target in the order of the text."""
    samples = list(module.datapipe(split))
    return module.vocab.decode([samples[0]["inputs"][0], *flat(sample["targets"] for sample in samples)])


class Masking(LanguageModelDataModule):
    def augment(self, sample, rng):
        sample["inputs"][rng.random(self.sequence_length) < 0.3] = self.vocab["<unk>"]
        return sample


@pytest.mark.parametrize(
    ("kind", "shuffle", "world_sizes"),
    [(LanguageModelDataModule, True, (2, 3)), (LanguageModelDataModule, False, (2, 3)), (Masking, True, ())],
)
def test_the_contract(counting, kind, shuffle, world_sizes):
    path, new = counting(190), counting(30, name="new.txt")
    make = functools.partial(kind, path, 4, test=0.15, predict=new, shuffle=shuffle)
    check_datamodule(make, world_sizes=world_sizes)


def test_targets_are_the_inputs_shifted(counting):
    module = LanguageModelDataModule(counting(7, per_line=3), 3, val=None, batch_size=4)
    assert text_of(module) == ["0", "1", "2", "<eos>", "3", "4", "5", "<eos>", "6", "<eos>"]
    inputs, targets = module.batch_at(0, 0)
    assert torch.equal(inputs[:, 1:], targets[:, :-1]) and inputs.dtype == targets.dtype == torch.int64
    assert inputs.is_contiguous() and targets.view(-1).shape == (9,)
    assert module.vocab.decode(module.encode("1 new\n2")) == ["1", "<unk>", "<eos>", "2"]


def test_the_end_is_held_out_and_the_vocabulary_has_none_of_it(counting):
    module = LanguageModelDataModule(counting(105), 10, val=0.2, test=0.1, eos_token=None)
    assert [module.indices(split).tolist() for split in ("train", "val", "test")] == [[*range(7)], [7, 8], [9]]
    assert module.vocab.freqs == dict.fromkeys(map(str, range(71)), 1)
    assert text_of(module, "val") == ["70"] + ["<unk>"] * 20
    assert len(LanguageModelDataModule(counting(105), 10, val=None, eos_token=None).vocab.freqs) == 105
    folds = LanguageModelDataModule(counting(65), 10, folds=3, eos_token=None).each_fold()
    assert [fold.indices("val").tolist() for fold in folds] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("at_once", [7, 1 << 20])
@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        ("whitespace", ["Ab", "cd", "ef", "gh", "ij", "<eos>", "<eos>", "é", "<eos>"]),
        ("characters", [*"Ab cd ef gh ij", "<eos>", "<eos>", "é", "<eos>"]),
    ],
)
def test_a_file_gives_the_same_tokens_however_it_is_saved_or_cut(tmp_path, monkeypatch, tokenizer, expected, at_once):
    monkeypatch.setattr(source, "_CHARACTERS_AT_ONCE", at_once)
    text = "Ab cd ef gh ij\n\né"
    for name, content, encoding in [
        ("plain.txt", text.encode() + b"\n", None),
        ("windows.txt", text.replace("\n", "\r\n").encode("utf-8-sig"), None),
        ("wide.txt", text.encode("utf-16"), "utf-16"),
        ("packed.txt.gz", gzip.compress(text.encode()), None),
    ]:
        (tmp_path / name).write_bytes(content)
        module = LanguageModelDataModule(tmp_path / name, 1, tokenizer=tokenizer, val=None, encoding=encoding)
        assert text_of(module) == expected


def test_a_corpus_is_tokenized_once_mapped_and_never_stale(counting, tmp_path, monkeypatch):
    make = functools.partial(
        LanguageModelDataModule, path := counting(50_000), 8, val=None, max_size=5, cache=tmp_path / "c"
    )
    expected = make().batch_at(0, 0).inputs
    (stored,) = (tmp_path / "c").glob("*.tokens")
    assert stored.stat().st_size == 55_000 * 4
    with monkeypatch.context() as patch:
        patch.setattr(source, "Lexicon", None)
        assert torch.equal(make().batch_at(0, 0).inputs, expected)
    stored.unlink()
    assert torch.equal(make().batch_at(0, 0).inputs, expected)
    path.write_text("x" + path.read_text()[1:])
    os.utime(path, (1, 1))
    assert "x" in make().vocab.freqs
    assert make(tokenizer=lambda line: ["a"]).vocab != make(tokenizer=lambda line: ["b"]).vocab


def test_workers_get_the_path_of_a_corpus_and_not_its_tokens(tmp_path):
    (tmp_path / "long.txt").write_text("a b c\n" * 50_000)
    module = LanguageModelDataModule(tmp_path / "long.txt", 100)
    expected, pickled = module.batch_at(0, 0).inputs, pickle.dumps(module)
    assert len(pickled) < 10_000 and torch.equal(pickle.loads(pickled).batch_at(0, 0).inputs, expected)


def test_a_subclass_yields_documents():
    class TokenRows(LanguageModelDataModule):
        def read(self, data):
            yield from data

    assert text_of(TokenRows(["a b", "c"], 2, val=None, cache=False)) == ["a", "b", "<eos>", "c", "<eos>"]


def test_errors_name_their_cause(counting, tmp_path):
    with pytest.raises(DataError, match="4 tokens, too few for sequence_length=4"):
        LanguageModelDataModule(counting(3, name="wiki.train.tokens"), 4).setup()
    with pytest.raises(DataError, match="a row for each of 3 ranks"):
        LanguageModelDataModule(counting(99, name="wiki.valid.tokens"), 2, shuffle=False, global_batch_size=2).loader(
            "train", world_size=3
        )
    with pytest.raises(DataError, match="holds several splits"):
        LanguageModelDataModule(tmp_path, 4).setup()


@pytest.mark.parametrize(
    ("world_size", "drop_last", "sizes"), [(1, False, [6, 6, 6, 3]), (3, False, [2, 2, 2, 1]), (2, True, [3, 3, 3])]
)
def test_in_continuous_order_each_row_goes_on(counting, world_size, drop_last, sizes):
    module = LanguageModelDataModule(
        counting(64), 3, val=None, eos_token=None, shuffle=False, global_batch_size=6, drop_last=drop_last
    )
    batches = list(module.loader("train", rank=world_size - 1, world_size=world_size))
    assert [len(batch.ids) for batch in batches] == sizes
    for before, batch in pairwise(batches):
        assert torch.equal(before.targets[: len(batch.ids), -1], batch.inputs[:, 0])


def test_continuous_order_goes_on_at_another_batch_size(counting):
    make = functools.partial(LanguageModelDataModule, counting(601), 2, val=None, eos_token=None, shuffle=False)
    module, resumed = make(batch_size=4), make(batch_size=6)
    seen = [batch.ids for batch in islice(module.train_dataloader(), 10)]
    resumed.load_state_dict(module.state_dict())
    rest = [batch.ids for batch in resumed.train_dataloader()]
    assert sorted(torch.cat(seen + rest).tolist()) == list(range(300))
    assert sum(int((before[: len(ids)] + 1 != ids).sum()) for before, ids in pairwise(rest)) <= 3


def test_a_carried_state_equals_reading_each_stream_whole(counting):
    module = LanguageModelDataModule(counting(34), 3, val=None, eos_token=None, shuffle=False, batch_size=4)
    embedding, lstm, carried = torch.nn.Embedding(40, 3), torch.nn.LSTM(3, 5, 2, batch_first=True), CarriedState()
    loader = module.train_dataloader()
    for _ in range(2):
        inputs, outputs = [], []
        for batch in loader:
            features, state = lstm(embedding(batch.inputs), carried.before(batch))
            features.sum().backward()
            carried.keep(batch, state)
            inputs.append(batch.inputs[1]), outputs.append(features[1])
        assert len(batch.ids) == 3
        torch.testing.assert_close(torch.cat(outputs), lstm(embedding(torch.cat(inputs)))[0])
