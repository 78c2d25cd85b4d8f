"""Texts with classes or scores, and running text for language models."""

from lightning_data_kit.text.batch import TextBatch
from lightning_data_kit.text.datamodule import TextDataModule
from lightning_data_kit.text.language_model import CarriedState, LanguageModelBatch, LanguageModelDataModule
from lightning_data_kit.text.tokenizing import simple_tokenize
from lightning_data_kit.text.vocab import Vocab

__all__ = [
    "CarriedState",
    "LanguageModelBatch",
    "LanguageModelDataModule",
    "TextBatch",
    "TextDataModule",
    "Vocab",
    "simple_tokenize",
]
