"""Several corpora as one. Each keeps its own file of tokens, so no window spans two."""

from collections import Counter
from typing import Any

import numpy as np

from lightning_data_kit.engine.parts.layout import Layout, divided
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.order.orders import Ids, listed
from lightning_data_kit.text.language_model.source import EncodedWindows
from lightning_data_kit.text.tokens import Types
from lightning_data_kit.text.vocab import Vocab


def token_counts(subset: Split) -> tuple[Types, np.ndarray]:
    """Return the distinct tokens of a split's corpora, and how often the split holds each."""
    total: Counter[Any] = Counter()
    corpus: Any
    for corpus, ids in divided(subset):
        held_out = np.ones(len(corpus), bool)
        held_out[listed(ids)] = False
        total.update(dict(zip(corpus.types, corpus.counts(np.flatnonzero(held_out)).tolist(), strict=True)))
    return list(total), np.array(list(total.values()))


class JoinedWindows(EncodedWindows):
    """The windows of several corpora, end to end, as ids of one vocabulary."""

    def __init__(self, layout: Layout, vocab: Vocab) -> None:
        self._each = [EncodedWindows(corpus, vocab) for corpus in layout.sources]
        self._edges, self.mean_length = np.array(layout.edges), self._each[0].mean_length

    def __len__(self) -> int:
        return int(self._edges[-1])

    def windows(self, index: Any) -> np.ndarray:
        ids: Ids = np.atleast_1d(index)
        owners = self._edges.searchsorted(ids, "right") - 1
        found = np.empty((len(ids), self.mean_length + 1), np.int64)
        for owner in np.unique(owners).tolist():
            found[owners == owner] = self._each[owner].windows(ids[owners == owner] - self._edges[owner])
        return found if np.ndim(index) else found[0]
