import functools
import pickle

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.cli import LightningCLI
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_data_kit import DataError, ResumeError, TextDataModule, Vocab
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.text import source
from tests.helpers import quiet_trainer


def unpadded(batch):
    targets = [None] * len(batch.ids) if batch.target is None else batch.target
    return [(row[:length], target) for row, length, target in zip(batch.tokens, batch.lengths, targets, strict=True)]


def words(module, batch):
    return [" ".join(module.vocab.decode(row)) for row, _ in unpadded(batch)]


def one_batch(data, *columns, **arguments):
    module = TextDataModule(data, *columns, val=None, shuffle=False, batch_size=1000, num_workers=0, **arguments)
    return module, next(iter(module.train_dataloader()))


class WordDropout(TextDataModule):
    def augment(self, sample, rng):
        return {"tokens": sample["tokens"][rng.random(len(sample["tokens"])) < 0.7]}


class Bag(pl.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.scores = torch.nn.Embedding(size, 2)
        self.seen = []

    def training_step(self, batch):
        self.seen += batch.ids.tolist()
        return torch.nn.functional.cross_entropy(self.scores(batch.tokens).sum(1), batch.target)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("kind", "arguments", "world_sizes"),
    [(TextDataModule, {}, (2, 3)), (TextDataModule, {"max_tokens": 45}, (2, 3)), (WordDropout, {}, ())],
)
def test_the_contract(reviews, kind, arguments, world_sizes):
    make = functools.partial(kind, reviews(), "text", "label", test=0.15, predict=reviews(7, seed=1), **arguments)
    check_datamodule(make, unbatch=unpadded, world_sizes=world_sizes)


def test_a_batch():
    module, batch = one_batch({"Text": ["b a b", None, "A", " "], "y": ["no", "yes", "no", "yes"]}, "text", "y")
    tokens, lengths, target = batch
    assert tokens.tolist() == [[3, 2, 3], [1, 0, 0], [2, 0, 0], [1, 0, 0]]
    assert (lengths.tolist(), target.tolist(), batch.ids.tolist()) == ([3, 1, 1, 1], [0, 1, 0, 1], [0, 1, 2, 3])
    assert {tensor.dtype for tensor in batch} == {torch.int64} and batch.segments is None
    assert torch.equal(batch.mask, tokens != module.pad_id)
    assert (module.classes, module.num_classes, module.vocab_size) == (["no", "yes"], 2, 4)
    assert len(pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False).data) == 6
    moved = batch.to("meta")
    assert (moved.tokens.device.type, moved.mask.device.type, moved.lengths.device.type) == ("meta", "meta", "cpu")


texts = st.lists(st.sampled_from("abc"), max_size=9).map(" ".join)


@settings(max_examples=40)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6), st.none() | st.integers(5, 12), st.booleans())
def test_pairs_are_cut_from_the_longer_text_on_every_path(pairs, max_length, marked):
    expected, boundaries = [], []
    for first, second in ([text.split() for text in pair] for pair in pairs):
        while max_length and len(first) + len(second) + 1 + 2 * marked > max_length:
            (first if len(first) > len(second) else second).pop()
        expected.append(" ".join(["<s>"] * marked + [*first, "<sep>", *second] + ["</s>"] * marked))
        boundaries.append([0] * (marked + len(first) + 1) + [1] * (len(second) + marked))
    arguments = {"max_length": max_length} | ({"bos_token": "<s>", "eos_token": "</s>"} if marked else {})
    data = pd.DataFrame(pairs, columns=["a", "b"])
    module, fast = one_batch(data, ["a", "b"], **arguments)
    for batch in (fast, one_batch(data, ["a", "b"], train_transforms=dict.copy, **arguments)[1], module.encode(pairs)):
        assert words(module, batch) == expected
        assert batch.segments.tolist() == [row + [0] * (fast.tokens.shape[1] - len(row)) for row in boundaries]
        assert not batch.tokens[~batch.mask].any()


def test_the_vocabulary_comes_from_training_rows_alone():
    module = TextDataModule({"text": ["a a b", "a c", "held out"]}, val=[2], min_freq=2, specials=["<mask>"])
    assert module.vocab.itos == ["<pad>", "<unk>", "<mask>", "a"]
    assert module.vocab.freqs == {"a": 3, "b": 1, "c": 1}
    assert next(iter(module.val_dataloader())).tokens.tolist() == [[1, 1]]


def test_each_text_is_tokenized_once_for_all_folds_and_epochs(reviews):
    seen = []
    module = TextDataModule(reviews(), "text", "label", folds=2, tokenizer=lambda text: seen.append(text) or [text])
    vocabularies = []
    for fold in module.each_fold():
        loader = fold.train_dataloader()
        assert sum(len(batch.ids) for _ in range(2) for batch in loader) == 60
        vocabularies.append(fold.vocab)
    assert seen == reviews()["text"] and vocabularies[0] != vocabularies[1]


def test_much_text_is_tokenized_in_blocks_and_cached(reviews, monkeypatch):
    expected = one_batch(reviews(), ["text", "other"])[1]
    monkeypatch.setattr(source, "_BYTES_AT_ONCE", 100)
    monkeypatch.setattr(source, "_CACHED_FROM", 0)
    first = one_batch(reviews(), ["text", "other"])[1]
    assert one_batch(reviews(), ["text", "other"], max_length=5)[1].tokens.shape[1] == 5
    monkeypatch.setattr(source, "Lexicon", None)
    for batch in (first, one_batch(reviews(), ["text", "other"])[1]):
        assert torch.equal(batch.tokens, expected.tokens) and torch.equal(batch.segments, expected.segments)


def test_a_given_vocabulary_and_a_function_that_returns_ids(tmp_path):
    Vocab.from_tokens(["b", "<unk>", "<pad>"]).save(tmp_path / "vocab.json")
    data = {"text": ["a b", "b"]}
    assert one_batch(data, vocab=tmp_path / "vocab.json")[1].tokens.tolist() == [[1, 0], [0, 2]]
    assert one_batch(data, tokenizer=str.encode, vocab=256)[1].tokens.tolist() == [[97, 32, 98], [98, 0, 0]]


@pytest.mark.parametrize(
    ("values", "arguments", "classes", "target"),
    [
        (["10", "2", "2.0"], {}, [2, 10], [1, 0, 0]),
        (["007", "7", "007"], {}, ["007", "7"], [0, 1, 0]),
        (["EU", "NA", "EU"], {}, ["EU", "NA"], [0, 1, 0]),
        ([True, False, True], {"classes": [True, False]}, ["true", "false"], [0, 1, 0]),
        (["b", "a", "b"], {"classes": ["c", "b", "a"]}, ["c", "b", "a"], [1, 2, 1]),
        (["b", None, "?"], {"skip_labels": ["", "?"]}, ["b"], [0]),
        ([0.5, 2, 3], {}, None, [0.5, 2, 3]),
        ([10, 200, 35], {}, None, [10, 200, 35]),
        ([1, 2, 3], {"task": "regression"}, None, [1, 2, 3]),
    ],
)
def test_targets(values, arguments, classes, target):
    module, batch = one_batch({"text": list("abc"), "y": values}, "text", "y", **arguments)
    assert (module.classes, batch.target.tolist()) == (classes, target)
    assert batch.target.dtype == (torch.int64 if classes else torch.float32)


def test_several_targets_are_a_matrix():
    module, batch = one_batch({"text": ["a", "b"], "x": [0, 1], "y": [True, True]}, "text", ["x", "y"])
    assert batch.target.tolist() == [[0, 1], [1, 1]] and module.num_classes == 2


def test_stratify_and_balanced_go_by_the_target():
    data = {"text": [f"w{row}" for row in range(100)], "y": ["rare"] * 10 + ["usual"] * 90}
    module = TextDataModule(data, "text", "y", stratify=True, sampler="balanced")
    assert np.count_nonzero(module.indices("val") < 10) == 2
    assert torch.cat([batch.target for batch in module.train_dataloader()]).sum() == 40


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (["a", "b", "c"], {"val": [2]}, r"one of the 2 classes(.|\n)*row 2: 'c'"),
        (["a", None, "a"], {}, r"row 1: ''(.|\n)*skip_labels"),
        ([0.5, None, 1.0], {}, "row 1"),
        (["0", "1"] * 10 + ["label"], {}, "row 20: 'label'"),
        ([1, 2, 3, 4, 5] * 2, {}, "task='classification' or task='regression'"),
        (["0.5", "about 1"], {}, "row 1: 'about 1'"),
        (["0", "1", "NA"], {}, "row 2: 'NA'"),
        (["pos", "neg", "Pos"], {}, "both 'Pos' and 'pos'"),
        (["a"], {"text": "txet"}, "Did you mean 'text'"),
        (["a"], {"text": None, "target": None}, "Pass text="),
        (["a"], {"tokenizer": "simpel"}, "must be one of 'simple'"),
        (["a"], {"tokenizer": str.lower}, "failed on 'x y'.*list of tokens"),
        (["a"], {"tokenizer": str.encode}, "returns ids, so pass vocab="),
        (["a"], {"tokenizer": str.encode, "vocab": 100}, "gave ids from 32 to 121"),
        (["a"], {"vocab": ["x", "y"], "eos_token": "</s>"}, "lacks '</s>'"),
        (["a"], {"vocab": ["x", "y"], "min_freq": 2}, "Pass only one of these"),
        (["a"], {"max_length": 1, "eos_token": "</s>"}, "leaves no room"),
        (["a"], {"max_tokens": 1}, "row 0 has 2 tokens"),
        (["a"], {"max_tokens": 9, "sampler": "balanced"}, "same number of steps"),
        (["a"], {"train_transforms": lambda sample: sample["tokens"]}, "must return the sample"),
    ],
)
def test_errors_name_their_cause(labels, arguments, message):
    arguments = {"text": "text", "target": "y", "val": None, "num_workers": 0} | arguments
    with pytest.raises(DataError, match=message):
        module = TextDataModule({"text": ["x y"] * len(labels), "y": labels}, **arguments)
        list(module.train_dataloader()), list(module.val_dataloader())


def test_transforms_change_the_text_or_the_tokens_and_add_fields():
    steps = [
        lambda sample: {**sample, "text": sample["text"] + " b"},
        lambda sample: {"tokens": sample["tokens"][1:], "weight": 0.5},
    ]
    module, batch = one_batch({"text": ["a b", "a"], "y": [1.5, 2.5]}, "text", "y", train_transforms=steps)
    assert words(module, batch) == ["b b", "b"]
    assert (batch.ids.tolist(), batch.weight.tolist(), batch.target.dtype) == ([0, 1], [0.5, 0.5], torch.float32)


def test_a_subclass_reads_and_collates_in_its_own_way():
    class ForTransformers(TextDataModule):
        def read(self, data):
            return [{"text": text, "y": len(text)} for text in data.split(",")]

        def collate(self, samples):
            batch = super().collate(samples)
            return {"input_ids": batch.tokens, "attention_mask": batch.mask, "labels": batch.target}

    batch = next(iter(ForTransformers("a a,b", "text", "y", val=None, shuffle=False).train_dataloader()))
    assert [value.tolist() for value in batch.values()] == [[[2, 2], [3, 0]], [[True, True], [True, False]], [1, 0]]


def test_a_trainer_resumes_within_an_epoch_under_another_budget(reviews, tmp_path):
    model, path = Bag(50), tmp_path / "model.ckpt"
    trainer = quiet_trainer(max_steps=3)
    trainer.fit(model, datamodule=TextDataModule(reviews(200), "text", "label", val=None, max_tokens=50))
    trainer.save_checkpoint(path)
    resumed = TextDataModule(reviews(200), "text", "label", val=None, max_tokens=200)
    quiet_trainer(max_epochs=1).fit(model, datamodule=resumed, ckpt_path=path)
    assert sorted(model.seen) == list(range(200))


def test_a_token_budget_from_a_config_comes_back_from_a_checkpoint_without_a_cap(reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    pd.DataFrame(reviews(200)).to_csv(tmp_path / "train.csv", index=False)
    data = {"data": str(tmp_path / "train.csv"), "text": "text", "target": "label", "max_tokens": 1000}
    cli = LightningCLI(
        pl.LightningModule, TextDataModule, run=False, seed_everything_default=False, args={"data": data}
    )
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Bag(cli.datamodule.vocab_size), datamodule=cli.datamodule)
    trainer.save_checkpoint(path := tmp_path / "model.ckpt")
    assert [len(batch.ids) for batch in TextDataModule.load_from_checkpoint(path).val_dataloader()] == [40]


def test_a_checkpoint_predicts_without_the_training_file(reviews, tmp_path):
    pd.DataFrame(reviews()).to_csv(tmp_path / "train.csv", index=False)
    module = TextDataModule(tmp_path / "train.csv", "text", "label", max_size=10, val=None)
    trainer, model = quiet_trainer(max_epochs=1), Bag(module.vocab_size)
    trainer.fit(model, datamodule=module)
    trainer.save_checkpoint(path := tmp_path / "model.ckpt")
    (tmp_path / "train.csv").unlink()
    assert len(pickle.dumps(torch.load(path, weights_only=True)["TextDataModule"]["learned"])) < 400
    new = {"text": ["great new awful", "awful"]}
    loaded = TextDataModule.load_from_checkpoint(path, predict=new)
    other = TextDataModule(reviews(seed=5), "text", "label", predict=new)
    for restored in (loaded, other):
        (batch,) = quiet_trainer().predict(model, datamodule=restored, ckpt_path=path)
        assert words(module, batch) == ["great <unk> awful", "awful"] and batch.target is None
        assert (restored.vocab, restored.classes) == (module.vocab, ["neg", "pos"])
    assert torch.equal(loaded.encode(new["text"]).tokens, batch.tokens)
    with pytest.raises(ResumeError, match="saved simple, now whitespace"):
        TextDataModule.load_from_checkpoint(path, tokenizer="whitespace")
    with pytest.raises(ResumeError, match="differs from the checkpoint's"):
        TextDataModule.load_from_checkpoint(path, classes=["pos", "neg"])
    with pytest.raises(ResumeError, match="version 2"):
        loaded.load_state_dict({**loaded.state_dict(), "learned": {"version": 2}})


def test_a_list_of_dicts_has_the_keys_that_its_first_row_lacks():
    rows = [{"text": "unlabeled"}, *({"text": "a", "label": label} for label in "xy" * 10)]
    assert TextDataModule(rows, "text", "label", skip_labels=[""]).classes == ["x", "y"]
