"""Running text, for predicting the next token."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.text.language_model.batch import CarriedState, LanguageModelBatch
    from lightning_data_kit.text.language_model.datamodule import LanguageModelDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["CarriedState", "LanguageModelBatch", "LanguageModelDataModule"]
