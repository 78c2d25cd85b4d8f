"""Find passages that are in two splits, and draw windows as words."""

import itertools
from collections import Counter
from typing import Any, cast

import numpy as np
import PIL.Image

from lightning_data_kit.engine.parts.layout import members
from lightning_data_kit.inspection import MOST_SAMPLES, Inspector, Links, Place, Pool, Survey, copies, table_picture
from lightning_data_kit.inspection.figures import Bars, Section
from lightning_data_kit.inspection.overview import Glimpse, sampled, shortened
from lightning_data_kit.order.hashing import keyed
from lightning_data_kit.text.language_model.batch import LanguageModelBatch
from lightning_data_kit.text.language_model.kind import WindowKind
from lightning_data_kit.text.tokens import TOKENS_AT_ONCE, hashes_of

_PASSAGE, _SMALL_VOCABULARY, _ONE_PASSAGE_IN = 32, 1000, 16
_WINDOWS_COUNTED, _COMMONEST = 200, 16


class WindowInspector(Inspector):
    """Checks and draws running text. A copy need not start where a window does."""

    noun, stray_copies = "window", 0.01
    has_groups = links_all_copies = False
    remedy = (
        "Windows run across documents, so remove the repeated passages from the text itself. Drop a table's repeated "
        "documents first, as with `table.drop_duplicates('text')`, or pass val= a file that is free of them."
    )

    def survey(self, split: str) -> Survey:
        """Keep the hashes of some passages. The hash picks them, so they are the same ones in every copy."""
        self.run.assembler(split)  # which refuses a vocabulary that does not fit
        ids, start = self.ids(split), 0
        kept: list[tuple[Any, Any]] = []
        for corpus in members(self.source(split)):
            kept += ((hashes, windows + start) for hashes, windows in self._passages(corpus, ids - start))
            start += len(corpus)
        return Survey(split, ids, tuple(map(np.concatenate, zip(*kept, strict=True))), glimpse=Glimpse.of(ids))

    def _passages(self, corpus: Any, ids: Any) -> list[tuple[Any, Any]]:
        """Return the picked passages in some windows of a corpus: their hashes and their windows, block by block."""
        hashes = hashes_of(corpus.types, self.module.vocab_size)
        length = _PASSAGE * (2 if self.module.vocab_size < _SMALL_VOCABULARY else 1)  # characters say less than words
        is_own, kept = np.append(np.isin(np.arange(len(corpus)), ids), False), []
        for start in range(0, corpus.size, TOKENS_AT_ONCE):
            passages, reach = hashes[corpus.codes[start : start + TOKENS_AT_ONCE + length - 1]], 1
            while reach < length:
                passages, reach = keyed(reach, passages[:-reach]) + passages[reach:], 2 * reach
            windows = (start + (picked := np.flatnonzero(passages % _ONE_PASSAGE_IN == 0))) // corpus.length
            kept.append((passages[picked[is_own[windows]]], windows[is_own[windows]]))
        return kept

    def links(self, pool: Pool) -> Links:
        pairs = [self._shared(pool, *surveys) for surveys in itertools.combinations(pool.surveys, 2)]
        return Links.of(np.concatenate(pairs) if pairs else None)

    def _shared(self, pool: Pool, known: Survey, held_out: Survey) -> Any:
        """Match the windows of which most passages are in the other split."""
        found, windows = copies.equal(known.marks[0], held_out.marks[0]), held_out.marks[1]
        ids, first, counts = np.unique(windows[found >= 0], return_index=True, return_counts=True)
        kept = 2 * counts > np.bincount(windows)[ids]
        originals = known.marks[1][found[found >= 0][first[kept]]]
        return np.column_stack([pool.places(held_out, ids[kept]), pool.places(known, originals)])

    def place(self, split: str, index: int) -> Place:
        (words,) = self._words(split, [index])
        return Place(f"window {index} ({' '.join(words[:_PASSAGE])!r:.80})", excerpts=[shortened(" ".join(words))])

    def example(self, split: str, index: int, label: Any) -> Place:
        return Place(shortened(" ".join(*self._words(split, [index]))))

    def sections(self, surveys: list[Survey]) -> list[Section]:
        windows = {it.split: self._words(it.split, sampled(it.ids, _WINDOWS_COUNTED).tolist()) for it in surveys}
        tallies = {split: Counter(word for words in own for word in words) for split, own in windows.items()}
        top = [word for word, _ in sum(tallies.values(), Counter()).most_common(_COMMONEST)]
        counts = {split: [tally[word] for word in top] for split, tally in tallies.items()}
        totals = {split: tally.total() for split, tally in tallies.items()}
        bars = Bars("The commonest", list(map(repr, top)), counts, totals=totals)
        return [Section("Tokens", [bars], f"In up to {_WINDOWS_COUNTED} random windows of each split.")]

    def _words(self, split: str, ids: list[int]) -> list[list[str]]:
        windows = cast(WindowKind, self.run.kind).encoded(self.run.splits[split]).source
        return [self.module.vocab.decode(windows[index]["inputs"]) for index in ids]

    def draw(self, batch: Any) -> PIL.Image.Image:
        if not isinstance(batch, LanguageModelBatch):
            return super().draw(batch)
        fields = (field[:MOST_SAMPLES].tolist() for field in (batch.ids, batch.targets[:, -1:], batch.inputs))
        decode = self.module.vocab.decode
        rows = [[index, *(" ".join(decode(ids)) for ids in both)] for index, *both in zip(*fields, strict=True)]
        return table_picture(["window", "last target", "inputs"], rows)
