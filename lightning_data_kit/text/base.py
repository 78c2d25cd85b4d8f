"""What the DataModules of texts and of language models share: the tokenizer and the vocabulary."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.datapipe import SamplesPipe
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.progress.schedule import Schedule
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.text import hugging_face
from lightning_data_kit.text.assembler import EachSample, Sample, WholeSteps
from lightning_data_kit.text.regrouping import Regrouping, Size, regrouped
from lightning_data_kit.text.tokenizing import NAMED, Function, Tokenizer
from lightning_data_kit.text.tokens import Types
from lightning_data_kit.text.vocab import Vocab

_VERSION = 1


class TokenDataModule(DataModule):
    """The base of the DataModules whose samples are tokens.

    Args:
        data: The training data.
        tokenizer: ``"simple"`` (lower-case words and marks), ``"whitespace"``, ``"characters"``, a function from a
            text to its tokens, or a Hugging Face tokenizer, which keeps its own ids: the object, the path of a
            ``tokenizer.json``, or ``"hf:"`` and a model's name or folder.
        vocab: In place of one built from the training split: a `Vocab`, the path of a saved one, a list of tokens, or
            for a function that returns ids, their number.
        min_freq: Tokens that the training split holds less often become ``<unk>``.
        max_size: Keep only so many of the most frequent tokens, beside the special ones.
        specials: More tokens to give an id, such as ``<mask>``.
        encoding: Of text files. UTF-8 by default.
    """

    _fixed_arguments = frozenset({"tokenizer", "vocab", "min_freq", "max_size", "specials"})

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
        self.specials = [specials] if isinstance(specials, str) else list(specials)
        self._parsed: tuple[str, Vocab] | None = None
        self._unsaved.discard("vocab")  # the state holds it
        check_count("min_freq", min_freq)
        check_count("max_size", max_size, least=0)
        is_shaped = bool(min_freq > 1 or max_size is not None or specials)
        if is_shaped + (vocab is not None) + (self._tokenizer.vocab is not None) > 1:
            raise DataError(
                "Only one can decide the ids: a Hugging Face tokenizer, vocab, or min_freq, max_size and specials."
            )

    @property
    def vocab(self) -> Vocab:
        """The vocabulary: the checkpoint's if one is loaded, else built from the training split alone."""
        if self._tokenizer.vocab is not None:
            return self._tokenizer.vocab
        saved = self._learned["vocab"]
        if self._parsed is None or self._parsed[0] != saved:
            self._parsed = saved, Vocab.loads(saved)
        return self._parsed[1]

    @property
    def vocab_size(self) -> int:
        """The number of rows that an embedding needs."""
        return len(self.vocab)

    @property
    def pad_id(self) -> int:
        """What batches are padded with."""
        return self.vocab.pad_id

    def datapipe(self, split: str = "train") -> SamplesPipe:
        """Return a split's samples, as transforms get them, as an ``IterDataPipe``."""
        return SamplesPipe(self._recipe(split).part)

    def collate(self, samples: list[Sample]) -> Any:
        """Return the samples, which are dicts, as a `TextBatch` or a `LanguageModelBatch`."""
        return self._collated(samples)

    def _collated(self, samples: list[Sample]) -> Batch:
        raise NotImplementedError

    def _count(self, part: Split) -> tuple[Types, np.ndarray]:
        """Return the distinct tokens of the training source, and how often the training split holds each."""
        raise NotImplementedError

    def _marks(self) -> list[str]:
        """Return the special tokens that are put into the text."""
        raise NotImplementedError

    def _encoded(self, part: Split) -> Any:
        """Return a split's source as ids of today's vocabulary."""
        raise NotImplementedError

    def _describe(self, part: Split, learned: State) -> str:
        """Say in a line what the training split holds."""
        raise NotImplementedError

    def _grouped(self, split: str, key: int, order: Order, size: Size) -> Order | Batches:
        """Rearrange an epoch's order, or the rest of one, for global batches of a size."""
        raise NotImplementedError

    def _learn_more(self, part: Split) -> State:
        return {}

    def _size(self, split: str, world_size: int) -> Size:
        return self._global_size(split, world_size)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        given = os.fspath(self.tokenizer) if isinstance(self.tokenizer, os.PathLike) else self.tokenizer
        if isinstance(given, str) and given in NAMED:
            return Function(NAMED[given], given)
        if own := hugging_face.adapted(given, self.storage_options):
            return own
        if callable(given):
            return Function(given)
        raise DataError(
            f"tokenizer={given!r} must be one of {', '.join(map(repr, NAMED))}, a function, a Hugging Face tokenizer, "
            "the path of a tokenizer.json, or 'hf:' and a model's name or folder."
        )

    def _learn(self) -> State:
        part = self._part("train")
        learned = {"version": _VERSION, "tokenizer": self._tokenizer.name, "vocab": None, **self._learn_more(part)}
        if (vocab := self._tokenizer.vocab) is None:
            vocab = self._built_vocab(part) if self._given_vocab is None else self._loaded_vocab(self._given_vocab)
            self._parsed = vocab.dumps(), vocab  # this one still has the counts of the tokens that it left out
            learned["vocab"] = self._parsed[0]
        self._summarize(
            "fitted", f"{type(self).__name__}: {self._describe(part, learned)}; a vocabulary of {len(vocab):,}."
        )
        return learned

    def _built_vocab(self, part: Split) -> Vocab:
        types, counts = self._count(part)
        if any(isinstance(token, int) for token in types):
            raise DataError("The tokenizer returns ids, so pass vocab=: its tokens in order, or their number.")
        freqs = {str(token): count for token, count in zip(types, counts.tolist(), strict=True) if count}
        return Vocab(freqs, min_freq=self.min_freq, max_size=self.max_size, specials=[*self._marks(), *self.specials])

    def _loaded_vocab(self, given: Any) -> Vocab:
        if isinstance(given, str | os.PathLike):
            return Vocab.load(given, self.storage_options)
        if isinstance(given, Vocab):
            return given
        if isinstance(given, dict | set):
            raise DataError("vocab must list its tokens in the order of their ids.")
        return Vocab.from_tokens(map(str, range(given)) if isinstance(given, int) else given)

    def _adopt(self, learned: State) -> None:
        if learned.get("version") != _VERSION:
            raise ResumeError(
                f"The checkpoint's vocabulary has version {learned.get('version')}, but this release reads "
                f"{_VERSION}. Upgrade lightning_data_kit."
            )
        if learned["tokenizer"] != self._tokenizer.name:
            raise ResumeError(
                f"The model was trained with another tokenizer: saved {learned['tokenizer']}, now "
                f"{self._tokenizer.name}. Pass the same one."
            )
        super()._adopt(learned)

    def _checked_vocab(self) -> Vocab:
        """Return the vocabulary, which must have the special tokens that this DataModule puts into the text."""
        if self._tokenizer.vocab is None and (lacking := [mark for mark in self._marks() if mark not in self.vocab]):
            raise DataError(
                f"The vocabulary lacks {lacking[0]!r}. Add it, or change bos_token, eos_token or the number of texts."
            )
        return self.vocab

    def _schedule(self, split: str, world_size: int) -> Schedule:
        self._part(split)
        arrange, size = functools.partial(self._arrange, split, world_size), int(self._global_size(split, world_size))
        schedule = Regrouping(split, arrange, self._seed, size, world_size, self.drop_last and split == "train")
        schedule.layout = ((0, self._size(split, world_size)),)
        return schedule

    def _arrange(self, split: str, world_size: int, epoch: int, layout: Any) -> Order | Batches:
        if isinstance(order := super()._arrange(split, world_size, epoch, layout), Batches):
            return order
        key = self._epoch_key(epoch) if split == "train" else derive(split)
        return regrouped(order, layout, functools.partial(self._grouped, split, key))

    def _recipe(self, split: str) -> Recipe:
        recipe = super()._recipe(split)
        return recipe._replace(part=recipe.part._replace(source=self._encoded(recipe.part)))

    def _assembler(self, recipe: Recipe) -> Assembler:
        runs_user_code = recipe.steps or self._overrides("collate", TokenDataModule)
        return EachSample(recipe) if runs_user_code else WholeSteps(recipe)
