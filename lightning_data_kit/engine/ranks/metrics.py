"""Sync torchmetrics' list states when the ranks hold different numbers of items.

torchmetrics gathers a list one item at a time, so ranks with different counts hang or abort. Here all of a metric's
states travel at once, and are put in the order that one process would have given them.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.detection import MeanAveragePrecision
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_data_kit.engine.ranks.collectives import Group, gather_nested, gather_objects
from lightning_data_kit.engine.ranks.patching import patched

Sizes = list[int]
"""The number of samples in each batch that a rank has had in an epoch."""

ByRank = Sequence[Sequence[Any]]


def exact_metrics(group: Group = None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which torchmetrics' ``compute`` works when the ranks have seen different numbers of samples.

    It is for Fabric, Accelerate and plain loops. A Trainer that runs a DataModule does not need it.

    Args:
        group: The process group of metrics that have none of their own. By default all ranks.
    """
    return syncing_lists(group, ())


@contextlib.contextmanager
def syncing_lists(default_group: Group, epochs: Collection[Sizes]) -> Iterator[None]:
    """Replace the sync of every metric, wherever it is kept. ``epochs`` is a live view of the latest ones' batches."""
    original = Metric._sync_dist

    def sync(metric: Metric, dist_sync_fn: Callable = gather_all_tensors, process_group: Group = None) -> None:
        group = process_group or metric.process_group or default_group
        grows = (
            any(isinstance(s, list) for s in metric.metric_state.values())
            or dim_zero_cat in metric._reductions.values()
        )
        if not grows or dist_sync_fn is not gather_all_tensors:
            return original(metric, dist_sync_fn, group)
        return _sync(metric, group, epochs, type(metric)._sync_dist is not sync)

    def gather_masks(masks: list[Any], process_group: Group = None) -> list[Any]:
        return _gathered({"masks": masks}, (), process_group or default_group, epochs)["masks"]

    # Mean average precision sends its masks itself, by a function that assumes equal counts too.
    with (
        patched(Metric, "_sync_dist", sync),
        patched(MeanAveragePrecision, "_gather_tuple_list", staticmethod(gather_masks)),
    ):
        yield


def compute_unfinished(model: torch.nn.Module, group: Group) -> None:
    """Compute the metrics that torchmetrics could not sync by itself, so that they have their result cached."""
    metrics = {
        name: metric
        for name, metric in _metrics_in(model, "", set())
        if metric.sync_on_compute and metric._computed is None
    }
    counts = {
        name: [len(s) for key, s in m.metric_state.items() if isinstance(s, list) and m._reductions[key] is None]
        for name, m in metrics.items()
    }
    ranks = gather_objects(counts, group)
    for name in sorted(set(metrics).intersection(*ranks)):
        if any(other[name] != counts[name] for other in ranks):
            metrics[name].compute()


def _metrics_in(holder: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Metric]]:
    """Yield the metrics among a model's submodules and in the dicts and lists that they hold, each with its path."""
    if not isinstance(holder, torch.nn.Module | dict | list | tuple) or id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, Metric):
        yield name, holder
    items = vars(holder) if isinstance(holder, torch.nn.Module) else holder
    for key, item in items.items() if isinstance(items, dict) else enumerate(items):
        yield from _metrics_in(item, f"{name}/{key}", seen)


def _sync(metric: Metric, group: Group, epochs: Collection[Sizes], has_own_sync: bool) -> None:
    reductions = metric._reductions
    concatenated = [name for name, reduction in reductions.items() if reduction is dim_zero_cat]
    # Some built-in metrics fail on the tensor that torchmetrics makes of a list. A user's own may count on it.
    keeps_lists = type(metric).compute.__module__.startswith("torchmetrics.")
    for name, value in _gathered(metric.metric_state, concatenated, group, epochs).items():
        reduction: Any = reductions[name]
        if isinstance(value, list) and not all(isinstance(item, torch.Tensor) for item in value):
            if has_own_sync:  # torchmetrics sends tensors only, and leaves the rest to such a subclass
                continue
        elif isinstance(value, list) and not value:
            value = torch.tensor([], device=metric.device, dtype=metric.dtype) if name in concatenated else []
        elif reduction is not None and not (keeps_lists and name in concatenated):
            value = reduction(value)
        setattr(metric, name, value)


def _gathered(
    states: dict[str, Any], concatenated: Collection[str], group: Group, epochs: Collection[Sizes]
) -> dict[str, Any]:
    """Return each list with all ranks' items, and each tensor stacked over the ranks, as torchmetrics does."""
    lengths = {len(state) for state in states.values() if isinstance(state, list)}
    candidates = [sizes if lengths & {sum(sizes), len(sizes)} else [] for sizes in epochs]
    ranks, candidates_by_rank = zip(*gather_nested((states, candidates), group), strict=True)
    result: dict[str, Any] = {}
    lists = {}
    for name in states:
        parts = [rank[name] for rank in ranks]
        if any(isinstance(part, list) for part in parts):
            lists[name] = [part if isinstance(part, list) else [part] for part in parts]
        elif name in concatenated and len({part.shape for part in parts}) > 1:
            result[name] = [part for part in parts if part.numel()]
        else:
            result[name] = torch.stack(parts)
    filled = [parts for parts in lists.values() if any(parts)]
    for sizes in zip(*candidates_by_rank, strict=False):
        if len(set(map(len, sizes))) > 1 or not sizes[0]:
            continue
        for fits, join in ((_has_item_per_sample, _join_samples), (_has_item_per_batch, _join_batches)):
            if all(fits(parts, sizes) for parts in filled):
                return result | {name: join(parts, sizes) if any(parts) else [] for name, parts in lists.items()}
    for name, parts in lists.items():
        result[name] = list(itertools.chain(*parts)) if name in concatenated else _interleaved(parts)
    return result


def _has_item_per_sample(parts: ByRank, sizes: Sequence[Sizes]) -> bool:
    return list(map(len, parts)) == list(map(sum, sizes))


def _has_item_per_batch(parts: ByRank, sizes: Sequence[Sizes]) -> bool:
    """Tell whether each item is a tensor with a row for each sample of a batch."""
    shapes = [[item.shape if isinstance(item, torch.Tensor) else () for item in part] for part in parts]
    return all(
        [shape[:1] for shape in own] == [(size,) for size in own_sizes]
        for own, own_sizes in zip(shapes, sizes, strict=True)
    ) and all(len({shape[1:] for shape in step}) == 1 for step in zip(*shapes, strict=True))


def _join_samples(parts: ByRank, sizes: Sequence[Sizes]) -> list[Any]:
    items, joined = list(map(iter, parts)), []
    for step in zip(*sizes, strict=True):
        joined += _interleaved([list(itertools.islice(own, size)) for own, size in zip(items, step, strict=True)])
    return joined


def _join_batches(parts: ByRank, sizes: Sequence[Sizes]) -> list[Any]:
    joined = []
    for step in zip(*parts, strict=True):
        places = torch.cat([torch.arange(len(batch)) for batch in step])
        joined.append(torch.cat(step)[places.argsort(stable=True)])
    return joined


def _interleaved(parts: ByRank) -> list[Any]:
    """Take an item from each rank in turn, which is how a step's samples were dealt."""
    return [part[place] for place in range(max(map(len, parts))) for part in parts if place < len(part)]
