"""Prepare a copy of a datapipe graph or a webdataset pipeline for one pass: seeded, and sharded or not."""

import copy
import functools
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, IterDataPipe
from torch.utils.data.datapipes.iter import ShardingFilter

from lightning_data_kit.order.hashing import derive

Shard = tuple[int, int]  # a rank and the number of ranks
WHOLE: Shard = (0, 1)

_ONE_FOR_ONE = {"_decode", "_to_tuple", "_map_tuple", "_map_dict", "_rename"}


def prepared(stream: Any, epoch: int, key: int, shard: Shard = WHOLE) -> Any:
    """Return a stream whose own shuffles follow from the key, and whose own sharding keeps this shard.

    Every pass has its own copy of the graph's nodes, so that passes can overlap and the user's objects do not change.
    """
    nodes: dict[int, Any] = {}
    stream = _copied(stream, nodes)
    for number, node in enumerate(nodes.values()):
        own_key = derive(key, number) >> 2
        if isinstance(node, ShardingFilter):
            node.groups, node.sharding_group_filter = {}, None
            node.apply_sharding(shard[1], shard[0])
        elif _is_pipeline(node):
            stages = enumerate(node.pipeline)
            node.pipeline = [_stage(stage, derive(own_key, place), shard) for place, stage in stages]
        elif _webdataset_name(node) == "ResampledShards":  # each rank draws shards of its own
            node.deterministic, node.epoch, node.seed, node.worker_seed = True, -1, derive(own_key, shard[0]), int
        elif _webdataset_name(node) == "SimpleShardList" and node.seed is not None:
            node.seed = own_key
        elif hasattr(type(node), "set_seed"):
            node.set_seed(own_key)
        if hasattr(type(node), "set_epoch"):
            node.set_epoch(epoch)
    return stream


def without_decoding(stream: Any) -> tuple[Any, list[Callable[[Any], Any]]]:
    """Take from the end of a webdataset pipeline the stages that turn one sample into one, as functions for workers."""
    if not _is_pipeline(stream):
        return stream, []
    count = len(list(itertools.takewhile(_is_one_for_one, reversed(stream.pipeline))))
    rest = copy.copy(stream)
    rest.pipeline, last = (
        stream.pipeline[: len(stream.pipeline) - count],
        stream.pipeline[len(stream.pipeline) - count :],
    )
    return rest, [functools.partial(_through, stage) for stage in last]


def _copied(value: Any, nodes: dict[int, Any]) -> Any:
    if type(value) in (list, tuple) and value and (_is_node(value[0]) or isinstance(value[0], deque)):
        return type(value)(_copied(item, nodes) for item in value)
    if not _is_node(value):  # buffers fill, and lists of files get shuffled in place
        is_index = type(value) is np.ndarray and value.ndim == 1
        return copy.copy(value) if nodes and (is_index or type(value) in (list, deque, dict, defaultdict)) else value
    if id(value) not in nodes:
        # A copy's finaliser would close what the original still needs. A datapipe's only empties its buffer.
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


def _webdataset_name(value: Any) -> str:
    """Return the name of one of webdataset's classes or functions, or of the function in one of its filters."""
    owner = value.f if type(value).__name__ == "FilterFunction" else value
    owner = owner if hasattr(owner, "__qualname__") else type(owner)
    return str(owner.__qualname__) if str(owner.__module__).startswith("webdataset.") else ""


def _is_pipeline(value: Any) -> bool:
    return any(_webdataset_name(base) == "DataPipeline" for base in type(value).__mro__)


def _stage(stage: Any, key: int, shard: Shard) -> Any:
    name = _webdataset_name(stage)
    if name in ("split_by_node", "single_node_only"):
        return lambda source: itertools.islice(source, shard[0], None, shard[1])
    if name in ("split_by_worker", "check_empty"):  # a rank with no shard of its own is handed samples
        return iter
    if name == "_shuffle":
        return type(stage)(stage.f, *stage.args, **{**stage.kw, "seed": None, "rng": random.Random(key)})
    return type(stage)(stage.bufsize, stage.initial, key) if name == "detshuffle" else stage


def _is_one_for_one(stage: Any) -> bool:
    name = _webdataset_name(stage)  # a map of the user's own may drop samples, by returning None
    if name not in _ONE_FOR_ONE and not (name == "_map" and list(map(_webdataset_name, stage.args)) == ["Decoder"]):
        return False
    return "handler" not in stage.kw or _webdataset_name(stage.kw["handler"]) == "reraise_exception"


def _through(stage: Callable[[Iterator[Any]], Iterator[Any]], sample: Any) -> Any:
    return next(stage(iter([sample])))
