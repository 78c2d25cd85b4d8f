"""The order of a training epoch that draws from several parts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Ids, Order, listed, permutation

_POOL = 1 << 48


class Ingredient(NamedTuple):
    """A part's training samples, by their ids in its own source, which begins at ``start``."""

    name: str
    subset: Split
    start: int
    weight: float | None
    earlier: State | None = None  # its entry in the `state` of the mixture that this one takes over from


class Mixture:
    """Each part is an endless line of whole passes over its samples, of which each epoch takes the next stretch.

    Args:
        first_epoch: The epoch in which it takes over, if it does from an earlier one.

    Attributes:
        counts: How many draws each part has in an epoch. They add up to the number of training samples.
        state: For each part by name, the ``key`` of its line, its ``count``, and the ``shift`` by which its stretches
            are moved so that they go on where those of earlier counts ended.
    """

    def __init__(self, ingredients: Sequence[Ingredient], first_epoch: int) -> None:
        self._ingredients = ingredients
        sizes = [len(each.subset.ids) for each in ingredients]
        self.is_weighted = ingredients[0].weight is not None
        weights = np.array([each.weight for each in ingredients], float)
        self.counts: list[int] = _shared_out(sum(sizes), weights).tolist() if self.is_weighted else sizes
        self.state = {
            each.name: self._line(each, count, first_epoch)
            for each, count in zip(ingredients, self.counts, strict=True)
        }

    def _line(self, ingredient: Ingredient, count: int, first_epoch: int) -> State:
        earlier = ingredient.earlier or {"key": ingredient.name, "count": 0, "shift": 0}
        if not self.is_weighted:  # a whole pass begins with each epoch
            return {**earlier, "count": count, "shift": 0}
        return {**earlier, "count": count, "shift": earlier["shift"] + first_epoch * (earlier["count"] - count)}

    def order(
        self, epoch: int, key_of: Callable[[int], int], one_pass: Callable[[Split, int], Order], mix: bool
    ) -> Ids:
        """Return an epoch's ids.

        Args:
            key_of: Returns an epoch's key.
            one_pass: Returns a part's samples in the order that suits its storage, given a key.
            mix: Whether to deal the parts' draws among each other. Each part's keep their order.
        """
        key, run_key = key_of(epoch), key_of(0)
        epoch = 0 if key == run_key else epoch  # a Trainer that overfits repeats the first
        drawn = []
        for (_, subset, start, *_), own in zip(self._ingredients, self.state.values(), strict=True):
            if count := own["count"]:
                first, skipped = divmod(epoch * count + own["shift"], size := len(subset.ids))
                rounds = range(first, first + -(-(skipped + count) // size))
                keys = (derive(run_key, own["key"], turn % _POOL) for turn in rounds)
                line = np.concatenate([listed(one_pass(subset, key_of_pass)) for key_of_pass in keys])
                drawn.append(line[skipped : skipped + count] + start)
        ids = np.concatenate(drawn)
        if mix:
            owners = np.repeat(np.arange(len(self.counts)), self.counts)[listed(permutation(len(ids), key))]
            ids[np.argsort(owners, kind="stable")] = ids.copy()
        return ids

    def __len__(self) -> int:
        return _POOL

    def take(self, positions: Ids, /) -> Ids:
        """As an `Order`, it holds all samples by their parts' weights: the partners for mosaics, and substitutes."""
        ends = np.cumsum(self.counts)
        owners = np.searchsorted(ends / ends[-1], positions / _POOL, side="right")
        ids = np.empty(len(positions), np.int64)
        for owner in np.unique(owners).tolist():
            _, subset, start, *_ = self._ingredients[owner]
            ids[owners == owner] = subset.ids.take(positions[owners == owner] % len(subset.ids)) + start
        return ids


def _shared_out(total: int, weights: np.ndarray) -> Ids:
    """Share a number by weights, by the largest remainders. Any weight above zero gets at least one."""
    exact = weights / weights.sum() * total
    counts = np.maximum(exact.astype(np.int64), weights > 0)
    while (missing := total - counts.sum()) != 0:
        counts[np.argmax(exact - counts) if missing > 0 else np.argmax(counts)] += np.sign(missing)
    return counts
