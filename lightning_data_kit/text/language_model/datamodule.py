"""The DataModule for predicting the next token."""

from typing import Any

import torch

from lightning_data_kit.text.base import TokenDataModule
from lightning_data_kit.text.language_model.checks import WindowInspector
from lightning_data_kit.text.language_model.kind import WindowKind
from lightning_data_kit.text.tokenizing import EOS


class LanguageModelDataModule(TokenDataModule):
    """Loads a corpus of any size as fixed-length windows for next-token prediction.

    A batch is a `LanguageModelBatch`, which unpacks as ``inputs, targets``. Windows are shuffled. With
    ``shuffle=False``, each row continues the same row of the previous batch, for truncated backpropagation through
    time. A fraction for ``val`` or ``test`` is taken from the end of the corpus.

    Transforms and `collate` receive dicts of ``id``, ``inputs`` and ``targets``. A subclass's `read` may return or
    yield one string per document.

    Args:
        data: Text files: a path, glob, folder or URL, or a list of them. Or a table with a document in each row: JSON
            Lines, Parquet, a DataFrame or a Hugging Face dataset. No row is in two splits.
        sequence_length: The number of tokens in a window, also called the context length or block size.
        text: A table's column of text. By default the one called ``text``, or else the only one.
        eos_token: The token added at the end of each line. A Hugging Face tokenizer instead keeps the line endings, and
            adds it after each file or row; the default then means its own end token. ``None`` adds nothing, and
            tokenizes the text as a whole.

    Example:
        >>> dm = LanguageModelDataModule("corpus/*.txt", sequence_length=256, tokenizer="hf:gpt2")  # doctest: +SKIP
        >>> inputs, targets = next(iter(dm.train_dataloader()))  # doctest: +SKIP
    """

    _kind: WindowKind

    def __init__(
        self,
        data: Any,
        sequence_length: int,
        *,
        text: str | None = None,
        eos_token: str | None = EOS,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.sequence_length, self.text, self.eos_token = sequence_length, text, eos_token
        self._compose_tokens(WindowKind, WindowInspector)

    def encode(self, text: str) -> torch.Tensor:
        """Return the ids of a prompt, as int64 ``[T]``."""
        return torch.from_numpy(self._kind.prompt(text))
