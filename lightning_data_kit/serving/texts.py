"""Serves texts, and the prompts of language models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.classes import as_values
from lightning_data_kit.serving.labels import labels_or_values, only_output
from lightning_data_kit.serving.server import ONE_AT_A_TIME, Server, checked_list, whole_batch
from lightning_data_kit.serving.tables import table_of
from lightning_data_kit.text.assembler import Retokenizing, Sample, stacked
from lightning_data_kit.text.kind import TextKind
from lightning_data_kit.text.language_model.batch import LanguageModelBatch
from lightning_data_kit.text.language_model.kind import WindowKind
from lightning_data_kit.text.token_kind import TokenKind, tokenizer_of
from lightning_data_kit.text.vocab import Vocab


class _Fitted(TokenKind):
    """Has the server's vocabulary, which is parsed once for all calls."""

    @property
    def vocab(self) -> Vocab:
        vocab: Vocab = self.module.vocab
        return vocab


class _FittedTextKind(_Fitted, TextKind):
    pass


class _PromptKind(_Fitted, WindowKind):
    def collate(self, samples: list[Sample]) -> LanguageModelBatch:
        values: dict[str, Any] = {"targets": None, **stacked(samples)}
        return LanguageModelBatch(*map(values.pop, ("id", "inputs", "targets"))).replace(**values)


class _TokenServer(Server):
    """Tokenizers need not be thread-safe, so calls take turns."""

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        if arguments["tokenizer"] is None:
            raise DataError("A model of texts cannot go without its tokenizer. Pass the one that it was trained with.")
        self.tokenizer = tokenizer_of(arguments["tokenizer"], None)
        super().__init__(arguments, learned, trained)
        TokenKind.restore(self.request(None).kind, learned)  # which refuses another tokenizer
        self.arguments["vocab"] = Vocab.loads(learned["vocab"]) if learned["vocab"] else self.tokenizer.vocab


class TextServer(_TokenServer):
    """Texts or pairs, with classes or scores."""

    kind_class = TextKind
    fixed = {"target": [], "skip_labels": None}  # noqa: RUF012

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        super().__init__({**arguments, "text": as_list(arguments["text"])}, learned, trained)

    @property
    def classes(self) -> Any:
        return self.learned["classes"] and as_values(self.learned["classes"])

    def kind(self, request: Any) -> Any:
        return _FittedTextKind(request, request, self.tokenizer, None, None, None)

    def batch(self, inputs: Any) -> Any:
        table = inputs if hasattr(inputs, "columns") else self._table(inputs)
        with ONE_AT_A_TIME:
            return self.loaded(self.request(table))

    def decode(self, output: Any, batch: Any) -> Any:
        return labels_or_values(output, self.classes)

    def _table(self, inputs: Any) -> pa.Table:
        texts = checked_list(inputs.tolist() if hasattr(inputs, "tolist") else inputs, "texts")
        if all(isinstance(text, Mapping) for text in texts):
            return table_of(texts)
        names, rows = self.arguments["text"] or ["text"], [[it] if isinstance(it, str) else it for it in texts]
        for row in rows:
            if not (isinstance(row, Sequence) and len(row) == len(names) and all(isinstance(it, str) for it in row)):
                raise DataError(f"Each text must be {'a pair of strings' if names[1:] else 'a string'}: {row!r:.80}")
        return table_of([dict(zip(names, row, strict=True)) for row in rows])


class PromptServer(_TokenServer):
    """Texts that a language model is to continue."""

    kind_class = WindowKind

    def kind(self, request: Any) -> Any:
        return _PromptKind(request, request, self.tokenizer, None)

    def batch(self, inputs: Any) -> Any:
        if not all(isinstance(text, str) for text in checked_list(inputs, "prompts")):
            raise DataError("Each prompt must be a string.")
        kind = self.request(None).kind
        with ONE_AT_A_TIME:
            samples = [{"id": index, "inputs": kind.prompt(text)} for index, text in enumerate(inputs)]
        lengths = sorted({len(sample["inputs"]) for sample in samples})
        if not lengths[0]:
            raise DataError("A prompt must have at least one token.")
        if len(lengths) > 1 and not self.arguments["collate"]:
            raise DataError(
                f"The prompts have {lengths} tokens, but the model has never seen padding. Pass one at a time, or "
                "give the Preprocessor a collate= that pads."
            )
        recipe = self.recipe(kind, Split(samples, np.arange(len(samples))))
        return whole_batch(Assembler(recipe._replace(transforms=[Retokenizing(it, None) for it in recipe.transforms])))

    def decode(self, output: Any, batch: Any) -> Any:
        ids, vocab = torch.as_tensor(only_output(output)), self.arguments["vocab"]
        ids = ids.argmax(dim=-1) if ids.is_floating_point() else ids
        if ids.ndim not in (1, 2) or ids.min() < 0 or ids.max() >= len(vocab):
            raise DataError(f"decode takes ids below {len(vocab):,}, of shape [B] or [B, T], or scores for them.")
        return vocab.decode(ids) if ids.ndim == 1 else list(map(vocab.decode, ids))
