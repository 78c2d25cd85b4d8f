"""Epochs whose order depends on the size of a batch, also when that changes at a resume.

The layout of such an epoch is a tuple of stages: from which offset on its samples are grouped for which size.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_data_kit.engine.epochs import Batching, IndexedEpochs, Position
from lightning_data_kit.order.orders import Ids, Order, listed
from lightning_data_kit.order.plan import Batches, Plan
from lightning_data_kit.text.bucketing import Budget

BatchSize = int | tuple[int, int | None, int]
"""A global batch size, or a `Budget` as the plain tuple that a checkpoint can hold."""
Stages = tuple[tuple[int, BatchSize], ...]


class Regrouping(IndexedEpochs):
    """Adds a stage when it goes on from a position that was reached at another size. Its ``layout`` is `Stages`."""

    def __init__(self, batching: Batching, order: Callable[[int, Stages], Order | Batches], size: BatchSize) -> None:
        super().__init__(batching, order)
        self.layout = ((0, size),)

    def plan(self, start: Position) -> Plan:
        return super().plan(self._onward(start))

    def after(self, start: Position, steps: int) -> Position:
        return super().after(self._onward(start), steps)

    def _onward(self, at: Position) -> Position:
        size = self.layout[0][1]
        if not at.layout or at.layout[-1][1] == size:
            return at
        return dataclasses.replace(at, layout=(*at.layout, (at.offset, size)))


def regrouped(order: Order, stages: Stages, group: Callable[[Order, BatchSize], Order | Batches]) -> Order | Batches:
    """Group an order, and then at each further stage what was left of it."""
    result = group(order, stages[0][1])
    for (_, before), (offset, size) in itertools.pairwise(stages):
        if not _serves(result, before, size):
            ids = _ids(result)
            rest = group(ids[offset:], size)
            ids[offset:] = _ids(rest)
            result = Batches(ids, rest.edges + offset) if isinstance(rest, Batches) else ids
    return result


def _serves(batches: Any, before: BatchSize, size: BatchSize) -> bool:
    """Tell whether only the ranks have changed, and each batch has a text for all of them."""
    if not (isinstance(before, tuple) and isinstance(size, tuple)):
        return False
    return before[:2] == size[:2] and np.diff(batches.edges).min() >= Budget(*size).least


def _ids(order: Order | Batches) -> Ids:
    return listed(order.order if isinstance(order, Batches) else order)
