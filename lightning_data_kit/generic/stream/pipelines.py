"""What is particular to webdataset: its shuffles, its sharding, its epochs and its tars."""

import copy
import functools
import gc
import itertools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.stream.levelling import Shard
from lightning_data_kit.order.hashing import derive

_ONE_FOR_ONE = {"_decode", "_to_tuple", "_map_tuple", "_map_dict", "_rename"}
_SPLITTERS = ("split_by_node", "single_node_only")
_GROUPERS = ("group_by_keys", "tarfile_samples")
_TAR_READERS = ("StreamingOpen", "FileCache", "url_opener", "tar_file_expander", *_GROUPERS)
_LONGEST_TRAILER = 1024  # bytes that a compressor may leave after a tar's end marker
_ENDLESS = 1 << 60


def prepare(node: Any, key: int, shard: Shard, open_tars: int) -> None:
    """Make a copy of a pipeline or of a list of shards follow the key, keep this shard, and refuse a cut tar."""
    if _is_pipeline(node):
        _keep_pipes_from_forks()
        reading = _stages_to_interleave(node) if open_tars > 1 else None
        node.pipeline = [_stage(stage, derive(key, place), shard) for place, stage in enumerate(node.pipeline)]
        if reading:
            node.pipeline[reading] = [functools.partial(_interleaved, node.pipeline[reading], open_tars)]
    elif _name(node) == "ResampledShards":  # each rank draws shards of its own
        node.deterministic, node.epoch, node.seed, node.worker_seed = True, -1, derive(key, shard[0]), int
    elif _name(node) == "SimpleShardList" and node.seed is not None:
        node.seed = key


def stop_repeating(node: Any, shard: Shard) -> None:
    """Make a copy of a pipeline read each of its shards once. ``with_epoch`` then only sets a limit."""
    if not _is_pipeline(node):
        return
    if _name(node.pipeline[0]) == "ResampledShards":
        is_split = any(_name(stage) in _SPLITTERS for stage in node.pipeline)
        urls = node.pipeline[0].urls if is_split else node.pipeline[0].urls[shard[0] :: shard[1]]
        node.pipeline[0] = [{"url": url} for url in dict.fromkeys(urls)]
    if node.repetitions != 1 and (most := node.nsamples) > 0:
        node.pipeline.append(lambda samples: itertools.islice(samples, most))
    node.repetitions = 1


def is_endless(stream: Any) -> bool:
    """Tell whether this is a pipeline that resamples or repeats its shards, and has nothing that would stop it."""
    if not _is_pipeline(stream) or (stream.repetitions != 1 and stream.nsamples > 0):
        return False
    first, *later = stream.pipeline
    resamples = _name(first) == "ResampledShards" and first.nshards > _ENDLESS
    return stream.repetitions > _ENDLESS or (resamples and all(map(_name, later)))  # another stage may stop it


def without_decoding(stream: Any) -> tuple[Any, list[Callable[[Any], Any]]]:
    """Take from the end of a pipeline the stages that turn one sample into one, as functions for the workers."""
    if not _is_pipeline(stream):
        return stream, []
    rest, decoding = copy.copy(stream), []
    rest.pipeline = list(stream.pipeline)
    while _is_one_for_one(rest.pipeline[-1]):
        decoding.append(functools.partial(_through, rest.pipeline.pop()))
    return rest, list(reversed(decoding))


@functools.cache
def _keep_pipes_from_forks() -> None:
    """Have a forked worker close its copy of each ``pipe:`` URL that is being read.

    webdataset leaves a shard by closing its pipe and waiting for the command, which ends only when no copy is open.
    """
    from webdataset.gopen import Pipe

    def close_copies() -> None:
        for pipe in gc.get_referrers(Pipe):
            if isinstance(pipe, Pipe) and hasattr(pipe, "proc") and pipe.proc.stdout:
                pipe.proc.stdout.raw.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close_copies)


def _name(value: Any) -> str:
    """Return the name of one of webdataset's classes or functions, or of the function in one of its filters."""
    owner = value.f if type(value).__name__ == "FilterFunction" else value
    owner = owner if hasattr(owner, "__qualname__") else type(owner)
    return str(owner.__qualname__) if str(owner.__module__).startswith("webdataset.") else ""


def _is_pipeline(value: Any) -> bool:
    return any(_name(base) == "DataPipeline" for base in type(value).__mro__)


def _raises_errors(stage: Any) -> bool:
    """Tell whether a stage has no handler that carries on after an error."""
    return "handler" not in getattr(stage, "kw", ()) or _name(stage.kw["handler"]) == "reraise_exception"


def _is_one_for_one(stage: Any) -> bool:
    name = _name(stage)  # a map of the user's own may drop samples, by returning None
    decodes = name == "_map" and list(map(_name, stage.args)) == ["Decoder"]
    return (decodes or name in _ONE_FOR_ONE) and _raises_errors(stage)


def _through(stage: Callable[[Iterator[Any]], Iterator[Any]], sample: Any) -> Any:
    return next(stage(iter([sample])))


def _stage(stage: Any, key: int, shard: Shard) -> Any:
    match _name(stage):
        case name if name in _SPLITTERS:
            return lambda source: itertools.islice(source, shard[0], None, shard[1])
        case "split_by_worker" | "check_empty":  # a rank with no shard of its own is handed samples
            return iter
        case "_shuffle":
            return type(stage)(stage.f, *stage.args, **{**stage.kw, "seed": None, "rng": random.Random(key)})
        case "detshuffle":
            return type(stage)(stage.bufsize, stage.initial, key)
        case "tar_file_expander" if _raises_errors(stage):
            return functools.partial(_members, stage)
        case "tarfile_samples" if _raises_errors(stage) and not getattr(stage, "args", ()):
            return functools.partial(_tar_samples, getattr(stage, "kw", {}))
    return stage


def _stages_to_interleave(node: Any) -> slice | None:
    """Return the stages that open tars and turn them into samples, if several tars may be read in turn.

    They may not before a stage of the user's own, which could rely on neighbors, or under ``with_epoch``, which would
    then never reach the ends of the tars.
    """
    names = list(map(_name, node.pipeline))
    places = [place for place, name in enumerate(names) if name in _TAR_READERS]
    if not places or names[places[-1]] not in _GROUPERS or not all(names[places[0] :]) or node.nsamples > 0:
        return None
    return slice(places[0], places[-1] + 1)


def _interleaved(stages: list[Any], most: int, tars: Iterator[Any]) -> Iterator[Any]:
    """Yield a sample of each open tar in turn. A tar that comes again waits until it has been read to its end."""
    reading: dict[str, Iterator[Any]] = {}
    tars = ({"url": tar} if isinstance(tar, str) else tar for tar in tars)
    waiting = next(tars, None)
    while waiting or reading:
        while waiting and len(reading) < most and waiting["url"] not in reading:
            reading[waiting["url"]] = functools.reduce(lambda items, stage: stage(items), stages, iter([waiting]))
            waiting = next(tars, None)
        for url, samples in list(reading.items()):
            if (sample := next(samples, None)) is None:
                del reading[url]
            else:
                yield sample


def _tar_samples(options: dict[str, Any], urls: Iterator[Any]) -> Any:
    from webdataset.tariterators import group_by_keys, tar_file_expander, url_opener

    return group_by_keys(_members(functools.partial(tar_file_expander, **options), url_opener(urls)))


def _members(expand: Callable[[Any], Iterator[Any]], tars: Iterator[dict[str, Any]]) -> Iterator[Any]:
    """Yield the members of open tars, which must be whole: ``tarfile`` takes a missing or bad header for the end."""
    for tar in tars:
        try:
            yield from expand([{**tar, "stream": _EndIsAnError(tar["stream"])}])
        except EOFError:
            tar["stream"].close()  # which raises if a pipe's command has failed
            raise DataError(f"{tar['url']} is cut short: it has no end marker. Fetch or write it again.") from None
        if len(tar["stream"].read(1 << 16).strip(b"\0")) > _LONGEST_TRAILER:
            raise DataError(f"{tar['url']} is damaged: data follows a bad header or its end marker. Write it again.")


class _EndIsAnError:
    """A file for ``tarfile``, which stops at a whole tar's end marker and so never asks for more than there is."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, size: int) -> Any:
        if not (data := self._file.read(size)):
            raise EOFError
        return data
