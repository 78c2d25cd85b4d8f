"""What the kinds whose samples are tokens share: the tokenizer, the vocabulary, and orders that follow lengths."""

import functools
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.epochs import Batching, Epochs
from lightning_data_kit.engine.kind import Context, Kind
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.text import hugging_face
from lightning_data_kit.text.assembler import Retokenizing, WholeSteps
from lightning_data_kit.text.regrouping import BatchSize, Regrouping, Stages, regrouped
from lightning_data_kit.text.tokenizing import NAMED, Function, Tokenizer
from lightning_data_kit.text.tokens import Types
from lightning_data_kit.text.vocab import Vocab

_VERSION = 1


class TokenKind(Kind, ABC):
    """Fits a vocabulary to the training split, and encodes every split with it."""

    preprocessing_defaults = Kind.preprocessing_defaults | {"tokenizer": "simple"}
    fixed_arguments = frozenset({"tokenizer", "vocab", "min_freq", "max_size", "specials"})

    def __init__(self, module: Any, run: Context, tokenizer: Tokenizer, vocab: Any) -> None:
        super().__init__(module, run)
        self.tokenizer, self._given_vocab = tokenizer, vocab
        self._parsed: tuple[str, Vocab] | None = None

    @abstractmethod
    def marks(self) -> list[str]:
        """Return the special tokens that are put into the text."""

    @abstractmethod
    def count(self, subset: Any) -> tuple[Types, np.ndarray]:
        """Return the distinct tokens of the training source, and how often the training split holds each."""

    @abstractmethod
    def describe(self, subset: Any, fitted: State) -> str:
        """Say in a line what the training split holds."""

    @abstractmethod
    def encoded(self, subset: Any) -> Split:
        """Return a split with its source as ids of today's vocabulary."""

    @abstractmethod
    def size(self, batching: Batching) -> BatchSize:
        """Return the size of a global batch, in samples or in tokens."""

    @abstractmethod
    def grouped(self, split: str, key: int, order: Order, size: Any) -> Order | Batches:
        """Rearrange an epoch's order, or the rest of one, for global batches of a size."""

    def fit_targets(self, subset: Any) -> State:
        """Return what is fitted beside the vocabulary."""
        return {}

    @property
    def vocab(self) -> Vocab:
        """The vocabulary: the checkpoint's if one is loaded, else built from the training split alone."""
        if self.tokenizer.vocab is not None:
            return self.tokenizer.vocab
        saved = self.run.fitted()["vocab"]
        if self._parsed is None or self._parsed[0] != saved:
            self._parsed = saved, Vocab.loads(saved)
        return self._parsed[1]

    def checked_vocab(self) -> Vocab:
        """Return the vocabulary, which must have the special tokens that this DataModule puts into the text."""
        if self.tokenizer.vocab is None and (lacking := [mark for mark in self.marks() if mark not in self.vocab]):
            raise DataError(
                f"The vocabulary lacks {lacking[0]!r}. Add it, or change bos_token, eos_token or the number of texts."
            )
        return self.vocab

    def check_arguments(self) -> None:
        super().check_arguments()
        module = self.module
        check_count("min_freq", module.min_freq)
        check_count("max_size", module.max_size, least=0)
        is_shaped = bool(module.min_freq > 1 or module.max_size is not None or module.specials)
        if is_shaped + (self._given_vocab is not None) + (self.tokenizer.vocab is not None) > 1:
            raise DataError(
                "Pass only one of these: a Hugging Face tokenizer; vocab; or any of min_freq, max_size and specials."
            )

    def fit(self) -> State:
        subset = self.run.splits["train"]
        fitted = {"version": _VERSION, "tokenizer": self.tokenizer.name, "vocab": None, **self.fit_targets(subset)}
        if (vocab := self.tokenizer.vocab) is None:
            vocab = self._built_vocab(subset) if self._given_vocab is None else self._loaded_vocab(self._given_vocab)
            self._parsed = vocab.dumps(), vocab  # this one still has the counts of the tokens that it left out
            fitted["vocab"] = self._parsed[0]
        self.run.summarize(
            "fitted", f"{type(self.module).__name__}: {self.describe(subset, fitted)}; a vocabulary of {len(vocab):,}."
        )
        return fitted

    def restore(self, fitted: State) -> State:
        if fitted.get("version") != _VERSION:
            raise ResumeError(
                f"The checkpoint's vocabulary has version {fitted.get('version')}, but this release reads "
                f"{_VERSION}. Upgrade lightning_data_kit."
            )
        if fitted["tokenizer"] != self.tokenizer.name:
            raise ResumeError(
                f"The model was trained with another tokenizer: saved {fitted['tokenizer']}, now "
                f"{self.tokenizer.name}. Pass the same one."
            )
        return fitted

    def epochs(self, batching: Batching) -> Epochs:
        return Regrouping(batching, functools.partial(self._staged_order, batching), self.size(batching))

    def assembler(self, recipe: Recipe) -> Assembler:
        subset = self.encoded(recipe.subset)
        transforms: list[Transform] = [Retokenizing(it, subset.source) for it in recipe.transforms]
        recipe = recipe._replace(subset=subset, transforms=transforms)
        return Assembler(recipe) if transforms or recipe.own_collate else WholeSteps(recipe)

    def _staged_order(self, batching: Batching, epoch: int, stages: Stages) -> Order | Batches:
        if isinstance(order := self.order(batching, epoch, batching.size), Batches):
            return order
        key = batching.epoch_key(epoch) if batching.split == "train" else derive(batching.split)
        return regrouped(order, stages, functools.partial(self.grouped, batching.split, key))

    def _built_vocab(self, subset: Split) -> Vocab:
        types, counts = self.count(subset)
        if any(isinstance(token, int) for token in types):
            raise DataError("The tokenizer returns ids, so pass vocab=: its tokens in order, or their number.")
        freqs = {str(token): count for token, count in zip(types, counts.tolist(), strict=True) if count}
        return Vocab(
            freqs,
            min_freq=self.module.min_freq,
            max_size=self.module.max_size,
            specials=[*self.marks(), *self.module.specials],
        )

    def _loaded_vocab(self, given: Any) -> Vocab:
        if isinstance(given, str | os.PathLike):
            return Vocab.load(given, self.module.storage_options)
        if isinstance(given, Vocab):
            return given
        if isinstance(given, dict | set):
            raise DataError("vocab must list its tokens in the order of their ids.")
        return Vocab.from_tokens(map(str, range(given)) if isinstance(given, int) else given)


def tokenizer_of(given: Any, storage_options: dict[str, Any] | None) -> Tokenizer:
    """Return what a ``tokenizer`` argument stands for."""
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(given, str) and given in NAMED:
        return Function(NAMED[given], given)
    if own := hugging_face.adapted(given, storage_options):
        return own
    if callable(given):
        return Function(given)
    raise DataError(
        f"tokenizer={given!r} must be one of {', '.join(map(repr, NAMED))}, a function, a Hugging Face tokenizer, "
        "the path of a tokenizer.json, or 'hf:' and a model's name or folder."
    )
