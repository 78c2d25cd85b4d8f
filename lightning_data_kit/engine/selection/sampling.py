"""The ``sampler`` and ``batch_sampler`` arguments, turned into orders of training ids."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch.utils import data as torch_data

from lightning_data_kit.engine.randomness import own_random_state, seed_globals, seeded_like
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splitting import checked_ids
from lightning_data_kit.errors import DataError
from lightning_data_kit.order import samplers
from lightning_data_kit.order.orders import Ids, Order, Pick, listed, shuffled
from lightning_data_kit.order.plan import Batches, GroupedBatches

SamplerArgument = (  # in the order in which jsonargparse must try them
    Literal["balanced", "repeat_factor"]
    | Sequence[float]
    | torch_data.Sampler
    | Callable[[Sized], torch_data.Sampler]
    | None
)
BatchSamplerArgument = Sequence[Sequence[int]] | torch_data.Sampler | None

_Numbers = dict[tuple[int, str], Any]  # by the place of a sampler among those nested in one, and an attribute's name
_HISTORIES: weakref.WeakKeyDictionary[Any, list[_Numbers]] = weakref.WeakKeyDictionary()
"""What each epoch of a sampler starts with, so that no pass is replayed twice."""


def sampled(sampler: Any, subset: Split, epoch: int, key: int) -> Order:
    """Return one epoch's order under a sampler. Torch's own samplers are replaced by equivalents that never change."""
    ids = listed(subset.ids)
    if isinstance(sampler, str):
        if sampler != "balanced":
            raise DataError(f"sampler={sampler!r} is unknown. Pass 'balanced', a weight for each sample, or a sampler.")
        labels = sources.labels_of(subset.source, True, "sampler='balanced'", ids).among(ids)
        return samplers.weighted(ids, samplers.balanced_weights(labels, len(ids)), len(ids), key)
    if isinstance(sampler, list | tuple) or hasattr(sampler, "ndim"):
        return samplers.weighted(ids, _weights(sampler, subset, ids), len(ids), key)
    if isinstance(sampler, type) or not isinstance(sampler, Iterable):
        if not callable(sampler):
            raise DataError(f"sampler={sampler!r} must be 'balanced', weights, a sampler, or a sampler's class.")
        with own_random_state():
            seed_globals(0)
            built = sampler(
                range(len(ids)) if sampler is torch_data.SubsetRandomSampler else _Samples(subset.source, ids)
            )
        return Pick(ids, sampled(built, Split(range(len(ids)), np.arange(len(ids))), epoch, key))
    return _from_instance(sampler, subset, ids, epoch, key)


def batch_sampled(batch_sampler: Any, subset: Split, epoch: int, key: int, world_size: int) -> Batches:
    """Return one epoch's global batches under a batch sampler."""
    if type(batch_sampler) is torch_data.BatchSampler:
        inner, size = batch_sampler.sampler, batch_sampler.batch_size
        order = _from_instance(inner, subset, listed(subset.ids), epoch, key)
        length = len(order) // size * size if batch_sampler.drop_last else len(order)
        return Batches(order, np.append(np.arange(0, length, size), length))
    batches = [checked_ids(batch, len(subset.source), "batch_sampler") for batch in _drawn(batch_sampler, epoch, key)]
    least = world_size if isinstance(batch_sampler, list | tuple) else 1
    for number, batch in enumerate(batches):
        if len(batch) < least:
            raise DataError(
                f"Batch {number} of batch_sampler has {len(batch)} samples, fewer than the {world_size} ranks that "
                "share it. Each list is a global batch: merge it with another, or pass split_batches=False."
            )
    order = _training_only(np.concatenate([np.empty(0, np.int64), *batches]), subset, "batch_sampler")
    return Batches(order, np.cumsum([0, *map(len, batches)]))


def dealt_whole(batch_sampler: Any, subset: Split, epoch: int, key: int, world_size: int) -> GroupedBatches:
    """Return one epoch of a batch sampler whose batches go to the ranks in turn."""
    batches = batch_sampled(batch_sampler, subset, epoch, key, 1)
    return GroupedBatches(batches.order, np.unique(batches.edges), world_size)


class _Samples(Sequence):
    """The training samples, for a sampler that is built over a dataset."""

    def __init__(self, source: sources.Source, ids: Ids) -> None:
        self._source, self._ids = source, ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._source[int(self._ids[index])]


def _from_instance(sampler: Any, subset: Split, ids: Ids, epoch: int, key: int) -> Order:
    kind = type(sampler)
    if isinstance(sampler, torch_data.DistributedSampler):
        raise DataError("The DataModule shares samples among ranks itself. Pass a sampler that is not distributed.")
    if kind is torch_data.SubsetRandomSampler:
        return shuffled(_training_only(sampler.indices, subset, "sampler"), key)
    if kind is torch_data.WeightedRandomSampler:
        weights = _weights(sampler.weights, subset, ids)
        if sampler.replacement:
            return samplers.weighted(ids, weights, sampler.num_samples, key)
        return samplers.weighted_without_repeats(ids, weights, min(sampler.num_samples, int((weights > 0).sum())), key)
    if kind not in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return _training_only(_drawn(sampler, epoch, key), subset, "sampler")
    length = len(sampler.data_source)
    if length not in (len(subset.source), len(ids)):
        raise DataError(
            f"The {kind.__name__} is over {length:,} samples, but the data has {len(subset.source):,}, of which "
            f"{len(ids):,} are for training. Pass the class itself, or a SubsetRandomSampler of ids."
        )
    if kind is torch_data.SequentialSampler:
        return ids
    count = len(ids) if len(sampler) == length else len(sampler)
    if sampler.replacement:
        return samplers.independent(ids, count, key)
    return samplers.weighted(ids, np.ones(len(ids)), count, key)


def _drawn(sampler: Any, epoch: int, key: int) -> list[Any]:
    """Return what the user's sampler yields in an epoch, whichever epochs were drawn before.

    The numbers that a sampler without ``set_epoch`` stores, such as a count of epochs or a cursor, carry over from each
    pass to the next. They are found by replaying the earlier passes.
    """
    drawn, changed = _one_pass(sampler, epoch, key, {})
    if not (epoch and changed):
        return drawn
    history = _HISTORIES.setdefault(sampler, [{}]) if isinstance(sampler, Hashable) else [{}]
    while len(history) <= epoch and history[-1] not in history[-2:-1]:  # until a pass changes nothing more
        history.append(_one_pass(sampler, len(history) - 1, 0, history[-1])[1])
    return _one_pass(sampler, epoch, key, history[min(epoch, len(history) - 1)])[0]


def _one_pass(sampler: Any, epoch: int, key: int, carried: _Numbers) -> tuple[list[Any], _Numbers]:
    """Iterate a copy that starts with these numbers. Return its ids, and the numbers that have changed."""
    with own_random_state():
        seed_globals(key)
        copies: list[Any] = []
        fresh = _fresh(sampler, epoch, key, copies)
        states = [] if hasattr(sampler, "set_epoch") else [vars(it) for it in copies if not hasattr(it, "set_epoch")]
        original = _numbers(states)
        for (place, name), value in carried.items():
            states[place][name] = value
        drawn = list(fresh)
    return drawn, {where: value for where, value in _numbers(states).items() if value != original.get(where, value)}


def _numbers(states: list[dict[str, Any]]) -> _Numbers:
    attributes = (((place, name), value) for place, state in enumerate(states) for name, value in state.items())
    return {where: value for where, value in attributes if isinstance(value, Real) and not isinstance(value, bool)}


def _fresh(value: Any, epoch: int, key: int, copies: list[Any], top: bool = True) -> Any:
    """Copy what iterating a sampler may change: its lists, arrays and inner samplers, which are added to ``copies``.

    Generators are seeded again.
    """
    if (generator := seeded_like(value, key)) is not None:
        return generator
    if isinstance(value, np.ndarray | torch.Tensor):
        return copy.deepcopy(value)
    if isinstance(value, list | dict):
        value = copy.copy(value)
        for place, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) is not int:
                value[place] = _fresh(item, epoch, key, copies, top=False)
    elif isinstance(value, torch_data.Sampler) or (top and hasattr(value, "__dict__")):
        copies.append(value := copy.copy(value))
        for name in sorted(vars(value).keys() - {"data_source", "dataset"}):
            setattr(value, name, _fresh(getattr(value, name), epoch, key, copies, top=False))
        if hasattr(value, "set_epoch"):
            value.set_epoch(epoch)
    return value


def _weights(values: Any, subset: Split, ids: Ids) -> samplers.Weights:
    weights = np.asarray(values, np.float64)
    if weights.shape != (len(subset.source),):
        raise DataError(
            f"sampler has {weights.size:,} weights, but the data has {len(subset.source):,} samples. Give one for each "
            "id; those of held-out samples are ignored."
        )
    weights = weights[ids]
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise DataError("The sampler's weights must be finite, not negative, and above zero for some training sample.")
    return weights


def _training_only(values: Any, subset: Split, argument: str) -> Ids:
    ids = checked_ids(values, len(subset.source), argument)
    if len(held_out := ids[~np.isin(ids, listed(subset.ids))]):
        raise DataError(
            f"{argument} lists {sources.describe(subset.source, held_out[0])}, which is held out from training. "
            "Take ids from indices('train'), or pass val=None."
        )
    return ids
