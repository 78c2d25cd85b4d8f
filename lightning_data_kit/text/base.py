"""What the DataModules of texts and of language models share: the tokenizer and the vocabulary."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.datapipe import SamplesPipe
from lightning_data_kit.inspection import Inspector
from lightning_data_kit.text.token_kind import TokenKind, tokenizer_of
from lightning_data_kit.text.vocab import Vocab


class TokenDataModule(DataModule):
    """The base of the DataModules whose samples are tokens.

    Args:
        data: The training data.
        tokenizer: ``"simple"`` (lowercase words and punctuation), ``"whitespace"``, ``"characters"``, a function from a
            text to its tokens, or a Hugging Face tokenizer. Give a Hugging Face tokenizer as the object, the path of a
            ``tokenizer.json``, or ``"hf:"`` followed by a model's name or folder. It keeps its own ids.
        vocab: An existing vocabulary: a `Vocab`, the path of a saved one, or a list of tokens. For a function that
            returns ids, it can be the vocabulary size. By default, one is built from the training split.
        min_freq: Tokens that occur less often in the training split become ``<unk>``.
        max_size: Keep only this many of the most frequent tokens, not counting special tokens.
        specials: Extra special tokens, such as ``<mask>``.
        encoding: The encoding of text files. UTF-8 by default.
    """

    _kind: TokenKind

    def __init__(
        self,
        data: Any,
        *,
        tokenizer: str | Callable | Any = "simple",  # str first, or jsonargparse cannot save a name
        vocab: Any = None,
        min_freq: int = 1,
        max_size: int | None = None,
        specials: Sequence[str] = (),
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.tokenizer, self._given_vocab, self.encoding = tokenizer, vocab, encoding
        self.min_freq, self.max_size = min_freq, max_size
        self.specials = as_list(specials)
        self._run.unsaved -= {"vocab"}  # the state holds it

    @property
    def vocab(self) -> Vocab:
        """The vocabulary: the checkpoint's if one is loaded, else built from the training split alone."""
        return self._kind.vocab

    @property
    def vocab_size(self) -> int:
        """The number of rows that an embedding needs."""
        return len(self.vocab)

    @property
    def pad_id(self) -> int:
        """The id of the padding token."""
        return self.vocab.pad_id

    def datapipe(self, split: str = "train") -> SamplesPipe:
        """Return a split's samples, as transforms get them, as an ``IterDataPipe``."""
        self._run.splits.check(split)
        return SamplesPipe(self._kind.encoded(self._run.splits[split]))

    def _compose_tokens(self, kind: type[TokenKind], inspector: type[Inspector], **fixed: Any) -> None:
        tokenizer = tokenizer_of(self.tokenizer, self.storage_options)
        self._compose(kind, inspector, tokenizer=tokenizer, vocab=self._given_vocab, **fixed)
