"""Find texts that are in two splits, and draw tokens as words."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.inspection import (
    MOST_SAMPLES,
    Chart,
    Inspector,
    Links,
    Place,
    Pool,
    Survey,
    copies,
    table_picture,
)
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.overview import Glimpse, distribution, shortened
from lightning_data_kit.order.hashing import Hashes, keyed
from lightning_data_kit.order.orders import Ids, spans
from lightning_data_kit.text.batch import TextBatch
from lightning_data_kit.text.source import Texts
from lightning_data_kit.text.tokens import TOKENS_AT_ONCE, hashes_of, starts_of

_MINIMA, _MOST_BITS = 16, 300  # of 1,024 bits, of which unrelated texts differ in half
_MOST_TARGETS = 24
_LEAST_TOKENS, _LEAST_SHARED = 10, 0.7


class TextInspector(Inspector):
    """Checks and draws labeled texts."""

    noun, counts, stray_copies = "text", "Texts", 0.01
    examples = 3

    def survey(self, split: str) -> Survey:
        self.run.assembler(split)  # which refuses unknown labels and tokens
        texts, ids = self.source(split), self.ids(split)
        survey, classes = Survey(split, ids, glimpse=Glimpse.of(ids)), self.run.fitted()["classes"]
        if classes and (targets := texts.targets.encoded(ids, classes)) is not None:
            survey.classes.update(dict(enumerate(np.bincount(targets[ids]).tolist())))
            survey.glimpse = Glimpse.of(ids, targets[ids])
            survey.labels = targets[ids] + 1
        blocks = np.array_split(ids, min(texts.tokens.lengths[ids].sum() // TOKENS_AT_ONCE + 1, len(ids)))
        survey.marks = _text_hashes(texts, ids), np.concatenate(list(map(_Words(texts).sketches, blocks)))
        return survey

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        return dict(enumerate(self.run.fitted()["classes"] or ()))

    def examine(self, surveys: list[Survey]) -> None:
        lengths = {survey.split: self.source(survey.split).tokens.lengths[survey.ids] for survey in surveys}
        self.report.histograms.append(Chart.histogram("Texts by their number of tokens", lengths))
        for survey in surveys:
            sizes = np.sum([pc.binary_length(column).to_numpy() for column in self.source(survey.split).text], axis=0)
            ids = survey.ids[sizes[survey.ids] == 0]
            places = map(functools.partial(self.place, survey.split), ids.tolist())
            summary = f"{counted(len(ids), 'row')} with no text"
            self.add("empty_text", "warning", survey.split, summary, "Fill in or remove these.", ids, places)

    def links(self, pool: Pool) -> Links:
        """Match texts that are equal and too unusual to be so by chance, or that share most pairs of tokens."""
        same = copies.repeats(pool.gathered(lambda survey: survey.marks[0]))
        log_probabilities, lengths = np.zeros(len(pool)), np.zeros(len(pool), np.int64)
        for origin, own in self._words(pool).items():
            lengths[pool.origins == origin] = own.lengths[pool.ids[pool.origins == origin]]
            repeated = same[pool.origins[same[:, 0]] == origin, 0]
            log_probabilities[repeated] = own.log_probabilities(pool.ids[repeated])
        distinct = copies.others(len(pool), same)
        distinct = distinct[lengths[distinct] >= _LEAST_TOKENS]
        near = distinct[copies.close_pairs(pool.gathered(lambda survey: survey.marks[1])[distinct, None], _MOST_BITS)]
        is_copy = copies.beyond_chance(log_probabilities[same[:, 0]], len(pool))
        return Links.of(same[is_copy], near[self.are_alike(pool, near)])

    def are_alike(self, pool: Pool, pairs: NDArray) -> NDArray[np.bool_]:
        words = self._words(pool)
        each = ((set(words[pool.origins[at]].pairs(pool.ids[[at]]).tolist()) for at in pair) for pair in pairs)
        return np.array([len(one & other) >= _LEAST_SHARED * len(one | other) for one, other in each], bool)

    def place(self, split: str, index: int) -> Place:
        texts = self.source(split)
        return Place(f"{texts.where(index)} ({texts[index]!r:.60})", excerpts=[self.example(split, index, None).text])

    def example(self, split: str, index: int, label: Any) -> Place:
        own = self.source(split)[index]
        return Place(" \N{RIGHTWARDS ARROW} ".join(map(shortened, [own] if isinstance(own, str) else own)))

    def sections(self, surveys: list[Survey]) -> list[Section]:
        splits = {survey.split: (self.source(survey.split), survey.ids) for survey in surveys}
        lengths = {split: texts.tokens.lengths[ids] for split, (texts, ids) in splits.items()}
        figures = [distribution("Tokens per text", lengths)]
        if not self.run.fitted()["classes"]:
            known = {split: (texts.targets.encoded(ids, None), ids) for split, (texts, ids) in splits.items()}
            rows = {split: own[ids].reshape(len(ids), -1) for split, (own, ids) in known.items() if own is not None}
            for place, name in enumerate(self.source(surveys[0].split).targets.names[:_MOST_TARGETS]):
                figures.append(distribution(name, {split: own[:, place] for split, own in rows.items()}))
        return [Section("Lengths and targets" if len(figures) > 1 else "Lengths", list(figures))]

    def draw(self, batch: Any) -> PIL.Image.Image:
        if not isinstance(batch, TextBatch):
            return super().draw(batch)
        rows, classes, mask = [], self.module.classes, batch.mask
        for number, (index, length) in enumerate(zip(batch.ids[:MOST_SAMPLES], batch.lengths.tolist(), strict=False)):
            target = "" if batch.target is None else batch.target[number].tolist()
            label = classes[target] if classes and isinstance(target, int) else target
            padding = f" + {batch.tokens.shape[1] - length} padding" * (length < batch.tokens.shape[1])
            words = " ".join(self.module.vocab.decode(batch.tokens[number, mask[number]].tolist()))
            label = f"{label:.6g}" if isinstance(label, float) else label
            rows.append([int(index), label, f"{length}{padding}", words])
        return table_picture(["id", "target", "length", "tokens"], rows)

    def _words(self, pool: Pool) -> dict[int, "_Words"]:
        """Return the tokens of each origin."""
        splits = {pool.origins[pool.owners == at][0]: it.split for at, it in enumerate(pool.surveys)}
        return {origin: _Words(self.source(split)) for origin, split in splits.items()}


def _text_hashes(texts: Texts, ids: Ids) -> Hashes:
    """Hash texts or pairs, whatever their case and spacing."""
    hashes = np.zeros(len(ids), np.uint64)
    for column in texts.text:
        plain = pc.utf8_lower(pc.replace_substring_regex(column.take(ids), r"\s+", " "))
        hashes = keyed(0, hashes + pd.util.hash_array(plain.to_numpy(), categorize=False))
    return hashes


class _Words:
    """A source's tokens as hashes, which mean the same in every source."""

    def __init__(self, texts: Texts) -> None:
        self._codes, self.lengths, _, types = texts.tokens
        self._starts, self._hashes = starts_of(self.lengths), hashes_of(types, int(self._codes.max()) + 1)

    def pairs(self, ids: Ids) -> Hashes:
        """Hash each token of these texts with the one before it."""
        tokens = self._hashes[self._codes[spans(self._starts[ids], self.lengths[ids])]]
        before = np.roll(tokens, 1)
        before[starts_of(self.lengths[ids])] = 0
        return keyed(0, before) + tokens

    def sketches(self, ids: Ids) -> Hashes:
        """Return MinHash sketches. Each column holds two minima, so texts sort together if they share either pair."""
        pairs, starts = self.pairs(ids).astype(np.uint32), starts_of(self.lengths[ids])
        factors = keyed(0, np.arange(_MINIMA)).astype(np.uint32) | 1
        minima = keyed(0, np.column_stack([np.minimum.reduceat(pairs * factor, starts) for factor in factors])) >> 32
        return minima << 32 | np.roll(minima, 1, axis=1)

    def log_probabilities(self, ids: Ids) -> NDArray:
        """Return how likely these texts are as draws from all the tokens."""
        shares = np.bincount(self._codes)[self._codes[spans(self._starts[ids], self.lengths[ids])]] / len(self._codes)
        return np.add.reduceat(np.log(shares), starts_of(self.lengths[ids]))
