"""`to_transformers` gives real models the loss that is computed by hand from texts without padding."""

import pandas as pd
import pytest
import torch
from torch.nn import functional

from lightning_data_kit import DataError, LanguageModelDataModule, TextDataModule
from tests.text.test_hugging_face import word_pieces

ROWS = pd.DataFrame(
    {
        "a": ["we are playing", "we", "are we playing we are", "play"],
        "b": ["play", "we are", "we", "are we playing"],
        "label": ["x", "y", "z", "x"],
        "score": [0.5, 1.25, -2.5, 3.5],
        "p": [0, 1, 1, 0],
        "q": [1, 1, 0, 0],
    }
)
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SMALL |= {"initializer_range": 0.5, "bos_token_id": None, "eos_token_id": None}


def model_of(task, name, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


@pytest.mark.parametrize("multiple", [None, 16])
@pytest.mark.parametrize(
    ("text", "target", "loss"),
    [
        ("a", "label", functional.cross_entropy),
        (["a", "b"], "label", functional.cross_entropy),
        ("a", ["p", "q"], functional.binary_cross_entropy_with_logits),
        ("a", "score", lambda logits, target: functional.mse_loss(logits[:, 0], target)),
    ],
)
def test_the_loss_of_texts(text, target, loss, multiple):
    module = TextDataModule(ROWS, text, target, tokenizer=word_pieces(), val=None)
    sizes = {"vocab_size": module.vocab_size, "num_labels": module.num_classes, "pad_token_id": module.pad_id}
    model, batch = model_of("SequenceClassification", "bert", **sizes), module.batch_at(0, 0)
    segments = torch.zeros_like(batch.tokens) if batch.segments is None else batch.segments
    alone = [
        model(input_ids=batch.tokens[row, None, :length], token_type_ids=segments[row, None, :length]).logits
        for row, length in enumerate(batch.lengths)
    ]
    torch.testing.assert_close(model(**batch.to_transformers(multiple)).loss, loss(torch.cat(alone), batch.target))


@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_loss_of_a_language_model(name, multiple):
    module = LanguageModelDataModule(ROWS, 5, text="a", tokenizer=word_pieces(), val=None)
    model, batch = model_of("CausalLM", name, vocab_size=module.vocab_size), module.batch_at(0, 0)
    losses = functional.cross_entropy(model(batch.inputs).logits.transpose(1, 2), batch.targets, reduction="none")
    inputs = batch.to_transformers(multiple)
    torch.testing.assert_close(model(**inputs).loss, losses.mean())
    del inputs["shift_labels"]
    torch.testing.assert_close(model(**inputs).loss, losses[:, :-1].mean())


def test_padding_goes_on_the_tokenizers_side_with_its_ids():
    module = TextDataModule(ROWS, ["a", "b"], tokenizer=word_pieces(pads="Left", pad_type_id=4), val=None)
    assert {name: it.tolist() for name, it in module.encode([("we", "are")]).to_transformers(4).items()} == {
        "input_ids": [[3, 3, 3, 1, 7, 2, 8, 2]],
        "attention_mask": [[0, 0, 0, 1, 1, 1, 1, 1]],
        "token_type_ids": [[4, 4, 4, 0, 0, 0, 1, 1]],
    }
    with pytest.raises(DataError, match="pad_to_multiple_of"):
        module.batch_at(0, 0).to_transformers(0)


def test_a_language_models_labels_are_not_shifted_twice():
    batch = LanguageModelDataModule(ROWS, 3, text="a", val=None).batch_at(0, 0)
    inputs = batch.to_transformers(4)
    assert inputs["labels"][:, 1:3].equal(batch.inputs[:, 1:]) and inputs["shift_labels"][:, :3].equal(batch.targets)
    assert inputs["shift_labels"][:, 3].unique().tolist() == [-100] and not inputs["attention_mask"][:, 3].any()
