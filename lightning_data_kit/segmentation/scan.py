"""Look through masks: at a few to tell what 255 means, or at all to count their classes."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from lightning_data_kit.engine.sources import Source, describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive, digest
from lightning_data_kit.order.orders import Ids, permutation
from lightning_data_kit.segmentation.masks import MaskRules, greys, has_soft_edges
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.storage.shards.read_ahead import Stretch, read_ahead
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.shard_datamodule import shards_of

_FORMAT = 2
_ENOUGH = 64
_STEP = 64
_STRETCH = 1 << 16


def holds_only_black_and_white(source: MaskSource) -> bool:
    """Tell whether masks hold just 0 and 255, but for soft edges. Nearly always the first shows that they do not."""

    def look() -> Arrays:
        order, done, readable, white = permutation(len(source), 0), 0, 0, 0
        while done < len(source) and white < _ENOUGH and (readable or done < _ENOUGH):
            ids = order.take(np.arange(done, done := min(4 * done + 1, done + _STRETCH, len(source))))
            for mask in _masks(source, ids, lambda index, extra: source.mask(index, extra, as_stored=True), True):
                if len(greys(mask)) and not has_soft_edges(mask):
                    return {"only": np.array(False)}
                readable, white = readable + 1, white + int(mask.any())
        return {"only": np.array(white > 0)}

    return bool(cached_arrays("masks", _key("white", source.cache_key), look)["only"])


def pixel_counts(source: Source, ids: Ids, rules: MaskRules, skip: bool) -> NDArray[np.int64]:
    """Count the pixels of each class in some samples' masks, up to the highest class that they hold."""

    def read(index: int, extra: Any) -> Image:
        if isinstance(source, MaskSource):
            return source.mask(index, extra)
        return rules.checked(source[index]["mask"])

    def count() -> Arrays:
        counts = np.zeros(0, np.int64)
        for mask in tqdm(_masks(source, ids, read, skip), "Counting classes", len(ids), unit="mask", delay=1):
            flat = mask.ravel()
            starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))  # far fewer than the pixels
            kept = flat[starts] != rules.ignore_index
            own = np.bincount(flat[starts][kept], np.diff(starts, append=len(flat))[kept], len(counts)).astype(np.int64)
            own[: len(counts)] += counts
            counts = own
        return {"counts": counts}

    if not isinstance(source, MaskSource):
        return count()["counts"]
    return cached_arrays("masks", _key("counts", source.cache_key, digest(ids), skip), count)["counts"]


def _key(*parts: Any) -> str:
    return f"{derive(_FORMAT, *parts):016x}"


def _masks(source: Source, ids: Ids, read: Callable[[int, Any], Image], skip: bool) -> Iterator[Image]:
    """Yield masks without reading the images between them. ``skip`` leaves a bad one for the loader to report."""
    extras: Iterator[Any] = repeat(None)
    if (shards := shards_of(source)) is not None:
        is_mask = np.array(shards.members.roles) == "mask"
        parts = np.split(ids, range(_STRETCH, len(ids), _STRETCH))
        stretches = (
            Stretch(part, np.append(np.arange(0, len(part), _STEP), len(part)), np.tile(is_mask, (len(part), 1)))
            for part in parts
        )
        extras = read_ahead(shards, stretches, local_bytes=True)
    for first, extra in zip(range(0, len(ids), _STEP), extras, strict=False):
        for index in ids[first : first + _STEP].tolist():
            try:
                yield read(index, extra)
            except (DataError, OSError) as error:
                if not skip:
                    raise DataError(f"Could not read {describe(source, index)}: {error}") from None
