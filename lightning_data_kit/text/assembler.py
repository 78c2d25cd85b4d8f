"""From ids to batches: many steps at once, or text by text where the user's code runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Loaded
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.text.batch import PackedText, TextBatch
from lightning_data_kit.text.source import Texts
from lightning_data_kit.text.tokenizing import Framing, Tokenizer
from lightning_data_kit.text.tokens import Lexicon, Padding, TokenRows, Tokens, starts_of
from lightning_data_kit.text.vocab import Vocab

Sample = dict[str, Any]

_TOKENS_IN_A_JOB = 1 << 18
_MOST_STEPS = 128


class WholeSteps(Assembler):
    """Makes many batches with a few array operations, faster than a worker could hand them over.

    The source has ``steps(ids, sizes)``, which returns `PackedText`, and the ``mean_length`` of its samples.
    """

    wants_workers = runs_user_code = False
    source: Any

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        samples = np.diff(plan.edges(0, _MOST_STEPS)).mean() / plan.world_size
        self.steps_per_job = int(np.clip(_TOKENS_IN_A_JOB / (samples * self.source.mean_length + 1), 1, _MOST_STEPS))
        return super().jobs(plan, rank, epoch, key)

    def load(self, job: Job, arena: Arena) -> Loaded:
        steps = self.source.steps(job.share.ids, np.diff(job.share.offsets))
        return Loaded(steps, steps.sizes, {})


class Retokenizing(Transform):
    """A transform of a text sample. Keys that it leaves out are kept, and a text that it changes is tokenized again."""

    may_write = False  # a sample's arrays are made for it

    def __init__(self, transform: Transform, source: Any) -> None:
        self._transform, self._source = transform, source

    def apply(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if not isinstance(changes := self._transform.apply(dict(sample), rng), Mapping):
            raise DataError(f"A transform must return the sample, a dict, not a {type(changes).__name__}.")
        changed = {**sample, **changes}
        if "text" in sample and changed["text"] != sample["text"]:
            changed |= self._source.tokenized(changed["text"])
        return changed


class EncodedTexts:
    """A source's texts as ids, with their targets as classes or numbers."""

    def __init__(
        self,
        texts: Texts,
        vocab: Vocab,
        targets: NDArray | None,
        tokenize: Callable[[Sequence[Any]], list[Sample]],
        padding: Padding,
    ) -> None:
        tokens = texts.tokens
        self._texts, self._targets, self._tokenize, self._lengths = texts, targets, tokenize, tokens.lengths
        self._rows, self._keywords = _rows_of(tokens, vocab, padding), {"padding": padding, "pad_id": vocab.pad_id}
        self.names, self.mean_length = texts.names, float(tokens.lengths.mean())

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Sample:
        sample = {"id": index, "text": self._texts[index], **{name: rows[index] for name, rows in self._rows.items()}}
        return sample if self._targets is None else {**sample, "target": self._targets[index].copy()}

    def tokenized(self, text: Any) -> Sample:
        """Return the tokens of a text that a transform has changed."""
        return {name: values for name, values in self._tokenize([text])[0].items() if name != "id"}

    def steps(self, ids: Ids, sizes: Ids) -> PackedText:
        """Return batches of these sizes."""
        lengths = self._lengths[ids]
        widths = np.maximum.reduceat(lengths, starts_of(sizes))
        rows = {"ids": ids, "lengths": lengths, "target": None if self._targets is None else self._targets[ids]}
        padded = [values.padded(ids, sizes, widths) for values in self._rows.values()]
        return PackedText(TextBatch, sizes.tolist(), rows, widths.tolist(), padded, self._keywords)


def samples_of(tokenizer: Tokenizer, framing: Framing, vocab: Vocab, width: int, texts: Sequence[Any]) -> list[Sample]:
    """Tokenize texts that are in no source. Each is ``width`` strings."""
    rows = [[text] if isinstance(text, str) else list(text) for text in texts]
    if any(len(row) != width for row in rows):
        raise DataError(f"Each text must be {'a pair of strings' if width == 2 else 'one string'}.")
    columns, lexicon = [[text.strip() for text in column] for column in zip(*rows, strict=True)], Lexicon()
    tokens = tokenizer.texts(columns, framing, lexicon)._replace(types=tokenizer.types(lexicon))
    values = _rows_of(tokens, vocab, tokenizer.padding)
    return [{"id": index, **{name: column[index] for name, column in values.items()}} for index in range(len(rows))]


def _rows_of(tokens: Tokens, vocab: Vocab, padding: Padding) -> dict[str, TokenRows]:
    """Return the ``tokens``, and for pairs the ``segments``, of tokenized texts."""
    rows = {"tokens": TokenRows(tokens.ids(vocab), tokens.lengths, vocab.pad_id, padding.side)}
    if tokens.segments is not None:
        rows["segments"] = TokenRows(tokens.segments, tokens.lengths, padding.segment, padding.side)
    return rows


def collated(samples: Sequence[Sample], vocab: Vocab, padding: Padding) -> TextBatch:
    """Pad samples into a batch. Keys that transforms have added become its attributes."""
    lengths = [max(len(sample["tokens"]), 1) for sample in samples]
    padded = {"tokens": np.full((len(samples), width := max(lengths)), vocab.pad_id, np.int64)}
    padded["tokens"][:, -1 if padding.side == "left" else 0] = vocab.blank_id
    if "segments" in samples[0]:
        padded["segments"] = np.full_like(padded["tokens"], padding.segment)
    for row, sample in enumerate(samples):
        length = len(sample["tokens"])
        start = width - length if padding.side == "left" else 0
        for name, values in padded.items():
            if len(sample[name]) != length:
                raise DataError("A transform that adds or removes a pair's tokens must do the same to its segments.")
            values[row, start : start + length] = sample[name]
    others = stacked(samples, "text", *padded)
    ids, target = others.pop("id"), others.pop("target", None)
    tensors = {name: torch.from_numpy(values) for name, values in padded.items()}
    batch = TextBatch(ids, torch.tensor(lengths), target, **tensors, padding=padding, pad_id=vocab.pad_id)
    return batch.replace(**others)


def stacked(samples: Sequence[Sample], *without: str) -> dict[str, Any]:
    """Collate the samples' keys in torch's way."""
    return {key: default_collate([sample[key] for sample in samples]) for key in samples[0] if key not in without}
