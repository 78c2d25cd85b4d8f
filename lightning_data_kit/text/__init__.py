"""Texts with classes or scores, and running text for language models."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.text.batch import TextBatch
    from lightning_data_kit.text.datamodule import TextDataModule
    from lightning_data_kit.text.language_model import CarriedState, LanguageModelBatch, LanguageModelDataModule
    from lightning_data_kit.text.tokenizing import simple_tokenize
    from lightning_data_kit.text.vocab import Vocab
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "CarriedState",
    "LanguageModelBatch",
    "LanguageModelDataModule",
    "TextBatch",
    "TextDataModule",
    "Vocab",
    "simple_tokenize",
]
