"""The kind of data whose samples are windows of running text."""

from typing import Any

import numpy as np

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.parts.layout import Joined, members
from lightning_data_kit.engine.parts.reading import refuse_weights
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.order.runs import in_stretches
from lightning_data_kit.text.assembler import Sample, stacked
from lightning_data_kit.text.language_model.batch import LanguageModelBatch
from lightning_data_kit.text.language_model.held_out import EndHeldOut, PassageRecorder
from lightning_data_kit.text.language_model.parts import JoinedWindows, token_counts
from lightning_data_kit.text.language_model.records import documents_of
from lightning_data_kit.text.language_model.source import Corpus, EncodedWindows
from lightning_data_kit.text.regrouping import BatchSize
from lightning_data_kit.text.token_kind import TokenKind
from lightning_data_kit.text.tokenizing import EOS
from lightning_data_kit.text.tokens import Lexicon, Tokens, Types


class WindowKind(TokenKind):
    """Cuts text into windows, and holds out its end."""

    takes_parts = True
    split_settings = EndHeldOut
    served_as = "language_model"
    preprocessing_defaults = TokenKind.preprocessing_defaults | {"eos_token": EOS}
    sample_arguments = TokenKind.sample_arguments | {"sequence_length"}

    def check_arguments(self) -> None:
        super().check_arguments()
        check_count("sequence_length", self.module.sequence_length or 0)
        if not self.module.shuffle:
            refuse_weights(self.module, "shuffle=False reads the text in its order")

    def open(self, data: Any, split: str) -> Source:
        self.check_arguments()
        documents = self.module.read(data)
        documents = [documents] if isinstance(documents, str) else documents
        return Corpus(
            documents, self.tokenizer, self.module.eos_token, int(self.module.sequence_length), self.module.cache
        )

    def read(self, data: Any, split: str) -> Any:
        module = self.module
        return documents_of(super().read(data, split), module.text, module.encoding, module.storage_options)

    def splits(self, earlier: State | None) -> Splits:
        return Splits(self.run.source, EndHeldOut.of(self.module), self.module.predict, earlier, PassageRecorder)

    def marks(self) -> list[str]:
        return [self.module.eos_token] if self.module.eos_token else []

    def count(self, subset: Any) -> tuple[Types, np.ndarray]:
        return token_counts(subset)

    def describe(self, subset: Any, fitted: State) -> str:
        corpora = members(subset.source)
        rows = sum(len(corpus.starts) for corpus in corpora if corpus.starts is not None)
        size = f"{sum(corpus.size for corpus in corpora):,} tokens" + f" in {rows:,} documents" * bool(rows)
        return f"{len(subset.ids):,} training windows of {self.module.sequence_length:,}, from {size}"

    def encoded(self, subset: Any) -> Split:
        if isinstance(subset.source, Joined):
            return Split(JoinedWindows(subset.source.part_layout, self.checked_vocab()), subset.ids)
        return Split(EncodedWindows(subset.source, self.checked_vocab()), subset.ids)

    def prompt(self, text: str) -> np.ndarray:
        """Return the ids of a text that is to be continued."""
        lexicon = Lexicon()
        codes = self.tokenizer.prompt(text, self.module.eos_token, lexicon)
        tokens = Tokens(codes, np.array([len(codes)]), None, self.tokenizer.types(lexicon))
        return tokens.ids(self.checked_vocab()).astype(np.int64)

    def collate(self, samples: list[Sample]) -> LanguageModelBatch:
        values = stacked(samples)
        return LanguageModelBatch(*map(values.pop, ("id", "inputs", "targets"))).replace(**values)

    def size(self, batching: Batching) -> BatchSize:
        split, size, world_size = batching[:3]
        if size < world_size and self._is_continuous(split):
            raise DataError(
                f"shuffle=False needs a row for each of {world_size} ranks, but the global batch size is {size}. "
                "Raise the batch size."
            )
        return int(size)

    def _is_continuous(self, split: str) -> bool:
        return not self.module.shuffle and (
            split in ("val", "test") or (split == "train" and self.module.sampler is None)
        )

    def grouped(self, split: str, key: int, order: Order, size: Any) -> Order | Batches:
        if not self._is_continuous(split):
            return order
        ids = np.sort(order) if isinstance(order, np.ndarray) else order
        # With cuts of its own, because evening out the last two batches would move windows to other rows.
        stop = len(ids) // size * size if self.module.drop_last and split == "train" else len(ids)
        return Batches(in_stretches(ids, size, size), np.append(np.arange(0, stop, size), stop))
