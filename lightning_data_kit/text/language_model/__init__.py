"""Running text, for predicting the next token."""

from lightning_data_kit.text.language_model.batch import CarriedState, LanguageModelBatch
from lightning_data_kit.text.language_model.datamodule import LanguageModelDataModule

__all__ = ["CarriedState", "LanguageModelBatch", "LanguageModelDataModule"]
