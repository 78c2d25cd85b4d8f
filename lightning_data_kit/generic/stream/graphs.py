"""Prepare a copy of a stream's graph for one pass: seeded, and sharded or not."""

import copy
import functools
from collections import defaultdict, deque
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, IterDataPipe
from torch.utils.data.datapipes.iter import ShardingFilter

from lightning_data_kit.generic.stream import pipelines
from lightning_data_kit.generic.stream.levelling import WHOLE, Shard
from lightning_data_kit.order.hashing import derive


def prepared(stream: Any, epoch: int, key: int, shard: Shard = WHOLE, once: bool = False, open_tars: int = 1) -> Any:
    """Return a stream whose own shuffles follow from the key, and whose own sharding keeps this shard.

    Every pass has its own copy of the graph's nodes, so that passes can overlap and the user's objects do not change.
    With ``once``, webdataset's resampling and repeating are off. ``open_tars`` of its shards are read in turn.
    """
    nodes: dict[int, Any] = {}
    stream = _copied(stream, nodes)
    for number, node in enumerate(nodes.values()):
        own_key = derive(key, number) >> 2
        if once:
            pipelines.stop_repeating(node, shard)
        pipelines.prepare(node, own_key, shard, open_tars)
        if isinstance(node, ShardingFilter):
            node.groups, node.sharding_group_filter = {}, None
            node.apply_sharding(shard[1], shard[0])
        if hasattr(type(node), "set_seed"):
            node.set_seed(own_key)
        if hasattr(type(node), "set_epoch"):
            node.set_epoch(epoch)
    return stream


def _copied(value: Any, nodes: dict[int, Any]) -> Any:
    if type(value) in (list, tuple) and value and (_is_node(value[0]) or isinstance(value[0], deque)):
        return type(value)(_copied(item, nodes) for item in value)
    if not _is_node(value):  # buffers fill, and lists of files get shuffled in place
        is_index = type(value) is np.ndarray and value.ndim == 1
        return copy.copy(value) if nodes and (is_index or type(value) in (list, deque, dict, defaultdict)) else value
    if id(value) not in nodes:
        # A copy's finalizer would close what the original still needs. A datapipe's only empties its buffer.
        keeps_open = hasattr(value, "__del__") and not isinstance(value, IterDataPipe)
        kind: Any = type(value)
        node = nodes[id(value)] = object.__new__(_without_finaliser(kind) if keeps_open else kind)
        vars(node).update({name: _copied(item, nodes) for name, item in vars(value).items()})
    return nodes[id(value)]


@functools.cache
def _without_finaliser(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__del__": lambda _: None})


def _is_node(value: Any) -> bool:
    if isinstance(value, IterableDataset | IterDataPipe):
        return True
    is_own_iterator = hasattr(type(value), "__next__") and type(value).__new__ is object.__new__
    return (is_own_iterator or hasattr(type(value), "set_epoch")) and hasattr(value, "__dict__")
