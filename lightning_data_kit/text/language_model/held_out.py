"""Which windows of a text are held out, now and once the text or the windows' length has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.selection.held_out import Record, SplitIds
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_fraction, is_id_list
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import digest, hash_contents
from lightning_data_kit.order.orders import Order, Span, listed
from lightning_data_kit.order.splits import split_ends

_MOST_PASSAGES = 1 << 10
_BLOCKS, _BLOCK = 256, 64


class EndHeldOut(SplitSettings):
    """Takes plain fractions from the end of the text. Scattered windows would share their articles with training."""

    def cut(self, source: Any) -> SplitIds:
        lookups = self.stratify, self.group_by, self.order_by, self.split_column
        if any(lookups) or is_id_list(self.val) or is_id_list(self.test):
            return documents_apart(source, super().cut(source))
        val, test = (float(share) if is_fraction(share) else 0.0 for share in (self.val, self.test))
        val = 0.0 if self.folds else val
        edges = [0, *split_ends(len(source), [1 - val - test, val, test]).tolist()]
        edges = _at_documents(source, edges)
        found: SplitIds = dict(zip(("train", "val", "test"), map(Span, edges, edges[1:]), strict=True))
        if self.folds:
            folds = np.array_split(np.arange(edges[1]), self.folds)
            ends = _at_documents(source, [0, *np.cumsum(list(map(len, folds))).tolist()])
            folds = list(map(np.arange, ends, ends[1:]))
            if source.starts is not None and (fold := self.fold or 0) < self.folds - 1:
                folds[fold] = folds[fold][:-1]  # which would take the next fold's first document from training
            found["val"], found["train"] = folds.pop(self.fold or 0), np.concatenate(folds)
        found = documents_apart(source, {name: ids for name, ids in found.items() if len(ids)})
        wanted = {"train": True, "val": bool(val or self.folds), "test": bool(test)}
        if source.starts is not None and (empty := [name for name in wanted if wanted[name] and name not in found]):
            raise DataError(
                f"The table's {len(source.starts):,} documents stay whole, and none is left for {empty[0]}. Give "
                "val and test other fractions, data of their own, or None."
            )
        return found


class PassageRecorder:
    """Records held-out passages by their place and content, and finds them as far from the start or from the end."""

    def __init__(self, settings: SplitSettings) -> None:
        pass

    def record(self, source: Any, splits: Mapping[str, Order]) -> Record | None:
        runs = [(split, run) for split, ids in splits.items() if split != "train" for run in _runs(ids)]
        if len(runs) > _MOST_PASSAGES:
            return None
        places = [(split, run.start * source.length, len(run) * source.length) for split, run in runs]
        return {"tokens": source.size, "passages": [[*place, _digest(source, *place[1:])] for place in places]}

    def follow(self, source: Any, record: Record) -> SplitIds:
        runs = []
        for split, start, size, content in record.get("passages", ()):
            tried = (at for at in (start, start + source.size - record["tokens"]) if 0 <= at < source.size - size)
            if (at := next((at for at in tried if _digest(source, at, size) == content), None)) is not None:
                runs.append((-(-at // source.length), (at + size) // source.length, split))
        if lost := sorted({split for split, *_ in record.get("passages", ())} - {split for *_, split in runs}):
            raise DataError(
                f"the passage that it held out as {lost[0]} has been edited, or the text has changed in length both "
                "before and after it"
            )
        found: dict[str, list[Span]] = {"train": []}
        done = 0
        for first, stop, split in sorted(runs):
            if (first := max(first, done)) < stop:
                found["train"].append(Span(done, first))
                found.setdefault(split, []).append(Span(first, stop))
                done = stop
        found["train"].append(Span(done, len(source)))
        filled = {split: list(filter(len, spans)) for split, spans in found.items()}
        return documents_apart(source, {split: _joined(spans) for split, spans in filled.items() if spans})


def _at_documents(corpus: Any, edges: list[int]) -> list[int]:
    """Move each cut between windows to the nearest one at which a document begins. The ends stay."""
    if corpus.starts is None or len(corpus.starts) < 2:
        return edges
    cuts = -(-corpus.starts[1:] // corpus.length)
    cuts = cuts[cuts < edges[-1]]
    return [int(cuts[np.abs(cuts - edge).argmin()]) if 0 < edge < edges[-1] and len(cuts) else edge for edge in edges]


def documents_apart(corpus: Any, splits: SplitIds) -> SplitIds:
    """Leave out each window that shares a table's document with test, and those of training that share one with val."""
    if corpus.starts is None or len(splits) < 2:
        return splits
    kept, taken = dict(splits), np.zeros(len(corpus.starts), bool)
    for split in (name for name in ("test", "val", "train") if name in splits):
        ids = listed(splits[split])
        firsts, stops = (np.searchsorted(corpus.starts, at * corpus.length, "right") for at in (ids, ids + 1))
        before = np.concatenate([[0], np.cumsum(taken)])
        is_own = before[stops] == before[firsts - 1]
        opened, closed = (np.bincount(at[is_own], minlength=len(before)) for at in (firsts - 1, stops))
        taken |= np.cumsum(opened - closed)[:-1] > 0
        if is_own.any():
            kept[split] = _joined(_runs(ids[is_own]))
        else:
            del kept[split]
    return kept


def _runs(ids: Order) -> list[Span]:
    if isinstance(ids, Span):
        return [ids]
    ids = np.sort(listed(ids))
    return [Span(int(run[0]), int(run[-1]) + 1) for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)]


def _joined(spans: list[Span]) -> Order:
    return spans[0] if len(spans) == 1 else np.concatenate(list(map(listed, spans)))


def _digest(corpus: Any, start: int, size: int) -> str:
    """Fingerprint the tokens that follow a place: all, or blocks spread over a long passage."""
    places = np.linspace(0, max(size - _BLOCK, 0), _BLOCKS).astype(np.int64)[:, None] + np.arange(min(size, _BLOCK))
    codes = corpus.codes[start + 1 + np.unique(places)].tolist()
    return digest(hash_contents(str(code if corpus.types is None else corpus.types[code]) for code in codes))
