import json
import math
import sys
from pathlib import Path

import pytest

from examples import language_model, text
from lightning_data_kit import TextDataModule

EXAMPLES = Path(text.__file__).parent


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Return a function that runs an example's configuration, as it is, in a folder of data."""
    monkeypatch.setattr(sys, "argv", sys.argv[:1])

    def run(example, config, folder, *more):
        monkeypatch.chdir(folder)
        quiet = ["accelerator=cpu", "enable_progress_bar=false", f"default_root_dir={tmp_path}"]
        return example.main(["fit", f"--config={EXAMPLES / config}", *(f"--trainer.{flag}" for flag in quiet), *more])

    return run


@pytest.fixture
def look_alikes(tmp_path, reviews):
    """A folder of made-up files in the forms of the real ones."""
    rows = list(zip(*reviews(300, longest=5).values(), strict=True))
    sst2 = "".join(f"{words}\t{int(label == 'pos')}\n" for words, _, label in rows)
    trec = "".join(f"{label.upper()}:fine {words} é ?\n" for words, _, label in rows)
    gold = {"pos": "entailment", "neg": "contradiction"}
    snli = "".join(
        json.dumps({"sentence1": a, "sentence2": b, "gold_label": gold[label]}) + "\n" for a, b, label in rows
    )
    files = {f"sst2/{split}.tsv": sst2 for split in ("train", "dev", "test")} | {"snli.jsonl": snli}
    files |= {"TREC.train": trec, "TREC.test": trec, "wikitext-2/valid.txt": " = a b c d = \n" * 1500}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "latin-1")
    return tmp_path


@pytest.mark.parametrize("config", ["text.yaml", "text_trec.yaml", "text_snli.yaml"])
def test_the_classifier_learns(fit, look_alikes, config):
    cli = fit(
        text, config, look_alikes, "--model.width=16", "--model.lr=0.05", "--data.val=0.2", "--data.batch_size=32"
    )
    assert cli.trainer.callback_metrics["val_accuracy"] > 0.9


class Splitter:
    def __init__(self, separator: str):
        self.separator = separator

    def __call__(self, text):
        return text.split(self.separator)


@pytest.mark.parametrize(
    ("tokenizer", "tokens"),
    [
        ("whitespace", ["<unk>", "awful"]),
        (json.dumps({"class_path": f"{__name__}.Splitter", "init_args": {"separator": "!"}}), ["great", "<unk>"]),
    ],
)
def test_a_tokenizer_comes_back_from_a_checkpoint(fit, look_alikes, tokenizer, tokens):
    cli = fit(text, "text.yaml", look_alikes, f"--data.tokenizer={tokenizer}", "--trainer.max_steps=1")
    loaded = TextDataModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert loaded.vocab.decode(loaded.encode(["great! awful"]).tokens[0]) == tokens


def test_the_language_model_learns(fit, look_alikes):
    cli = fit(language_model, "language_model.yaml", look_alikes, "--model.width=16", "--model.lr=0.05")
    assert cli.trainer.callback_metrics["val_loss"] < 0.3


@pytest.mark.parametrize(("config", "classes", "accuracy"), [("text.yaml", 2, 0.72), ("text_trec.yaml", 6, 0.7)])
def test_real_texts(fit, real_data, config, classes, accuracy):
    cli = fit(text, config, real_data / "text", "--model.width=32", "--model.lr=0.01", "--trainer.max_epochs=2")
    assert cli.datamodule.num_classes == classes
    assert cli.trainer.test(cli.model, cli.datamodule, verbose=False)[0]["test_accuracy"] > accuracy


def test_real_pairs(fit, real_data):
    module = fit(text, "text_snli.yaml", real_data / "text").datamodule
    first = next(iter(module.datapipe()))
    assert "airplane . <sep> a person is training" in " ".join(module.vocab.decode(first["tokens"]))
    assert module.classes[first["target"]] == "neutral"


def test_real_running_text(fit, real_data):
    cli = fit(language_model, "language_model.yaml", real_data / "text", "--model.width=32", "--trainer.max_steps=60")
    loss = cli.trainer.validate(cli.model, cli.datamodule, verbose=False)[0]["val_loss"]
    assert loss < math.log(cli.datamodule.vocab_size) - 2
