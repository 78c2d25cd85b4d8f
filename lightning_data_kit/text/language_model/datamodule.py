"""The DataModule for predicting the next token."""

import dataclasses
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, Order, Pick, listed
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.text.assembler import Sample, stacked
from lightning_data_kit.text.base import TokenDataModule
from lightning_data_kit.text.files import text_files
from lightning_data_kit.text.language_model.batch import LanguageModelBatch
from lightning_data_kit.text.language_model.checks import WindowInspector
from lightning_data_kit.text.language_model.held_out import EndHeldOut, PassageRecorder
from lightning_data_kit.text.language_model.source import Corpus, EncodedWindows
from lightning_data_kit.text.regrouping import Size
from lightning_data_kit.text.tokens import Lexicon, Tokens, Types


@dataclasses.dataclass(frozen=True)
class _Streams:
    """``range(total)`` cut into so many consecutive streams, and read across them. The first are one longer."""

    total: int
    rows: int

    def __len__(self) -> int:
        return self.total

    def take(self, positions: Ids, /) -> Ids:
        (step, row), (steps, longer) = np.divmod(positions, self.rows), divmod(self.total, self.rows)
        return row * steps + np.minimum(row, longer) + step


class LanguageModelDataModule(TokenDataModule):
    """Plain text of any size, as windows of ``inputs`` and the ``targets`` that follow them.

    A batch is a `LanguageModelBatch`. Windows are shuffled. With ``shuffle=False`` they come in continuous order, for
    truncated backpropagation through time: each row goes on where that row of the batch before it ended. A fraction
    for ``val`` or ``test`` is taken from the end of the text. Transforms and `collate` get dicts of ``id``,
    ``inputs`` and ``targets``.

    Args:
        data: Text files: a path, glob, folder or URL, or a list of them.
        sequence_length: The tokens in each row.
        eos_token: Stands for the end of each line. A Hugging Face tokenizer gets the line ends themselves, and its own
            end token after each file. With ``None`` no token is added, and the tokenizer gets the text as a whole.
    """

    _split_settings = EndHeldOut
    _recorder = PassageRecorder
    _sample_arguments = TokenDataModule._sample_arguments | {"sequence_length"}
    _inspector = WindowInspector

    def __init__(self, data: Any, sequence_length: int, *, eos_token: str | None = "<eos>", **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        self.sequence_length, self.eos_token = sequence_length, eos_token
        self._check_own_arguments()

    def read(self, data: Any) -> Any:
        """Return the files. A subclass may return or yield a string for each document."""
        files = text_files(data, self.encoding, self.storage_options)
        if tables := [file for file in files if suffixes(str(file))[0] in (".jsonl", ".ndjson", ".parquet")]:
            raise DataError(f"{tables[0]} holds records, not plain text. Override read to yield the text of each.")
        return files

    def encode(self, text: str) -> torch.Tensor:
        """Return the ids of a prompt, as int64 ``[T]``."""
        lexicon = Lexicon()
        codes = self._tokenizer.prompt(text, self.eos_token, lexicon)
        tokens = Tokens(codes, np.array([len(codes)]), None, self._tokenizer.types(lexicon))
        return torch.from_numpy(tokens.ids(self._checked_vocab()).astype(np.int64))

    def _check_own_arguments(self) -> None:
        check_count("sequence_length", self.sequence_length or 0)

    def _read(self, split: str, data: Any) -> Source:
        self._check_own_arguments()
        documents = self.read(data)
        documents = [documents] if isinstance(documents, str) else documents
        return Corpus(documents, self._tokenizer, self.eos_token, int(self.sequence_length), self.cache)

    def _marks(self) -> list[str]:
        return [self.eos_token] if self.eos_token else []

    def _count(self, part: Any) -> tuple[Types, np.ndarray]:
        held_out = np.ones(len(part.source), bool)
        held_out[listed(part.ids)] = False
        return part.source.types, part.source.counts(np.flatnonzero(held_out))

    def _describe(self, part: Any, learned: State) -> str:
        return f"{len(part.ids):,} training windows of {self.sequence_length:,}, from {part.source.size:,} tokens"

    def _encoded(self, part: Any) -> EncodedWindows:
        return EncodedWindows(part.source, self._checked_vocab())

    def _collated(self, samples: list[Sample]) -> LanguageModelBatch:
        values = stacked(samples)
        return LanguageModelBatch(*map(values.pop, ("id", "inputs", "targets"))).replace(**values)

    def _size(self, split: str, world_size: int) -> Size:
        if (size := self._global_size(split, world_size)) < world_size and self._is_continuous(split):
            raise DataError(f"A global batch of {size} has no row for each of {world_size} ranks to go on with.")
        return int(size)

    def _is_continuous(self, split: str) -> bool:
        return not self.shuffle and (split in ("val", "test") or (split == "train" and self.sampler is None))

    def _grouped(self, split: str, key: int, order: Order, size: Any) -> Order | Batches:
        if not self._is_continuous(split):
            return order
        ids = np.sort(order) if isinstance(order, np.ndarray) else order
        # With cuts of its own, because evening out the last two batches would move windows to other rows.
        stop = len(ids) // size * size if self.drop_last and split == "train" else len(ids)
        return Batches(Pick(ids, _Streams(len(ids), size)), np.append(np.arange(0, stop, size), stop))
