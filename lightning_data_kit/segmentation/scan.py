"""Look through masks: at a few to tell what 255 and palettes mean, or at all to count their classes."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.sources import Source, describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.shards import shards_of
from lightning_data_kit.messages import inform, progress
from lightning_data_kit.order.hashing import derive, digest
from lightning_data_kit.order.orders import Ids, permutation
from lightning_data_kit.segmentation.mask_files import stored_mask
from lightning_data_kit.segmentation.masks import MOST_CLASSES, MaskRules, is_black_and_white, runs_of
from lightning_data_kit.segmentation.palettes import Numbering, check_agreement
from lightning_data_kit.segmentation.scenes import mask_parts
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.storage.shards.read_ahead import Stretch, read_ahead
from lightning_data_kit.vision.fields.dense import channels_last
from lightning_data_kit.vision.headers import as_a_scene
from lightning_data_kit.vision.resampling import Image, size_of
from lightning_data_kit.vision.samples import as_image

_FORMAT = 5
_ENOUGH = 64
_ENOUGH_WITHOUT_PALETTE = 8
_STEP = 64
_STRETCH = 1 << 16
_RARE = 0.01  # of the masks
_SPECK = 8  # pixels

T = TypeVar("T")


class Counts(NamedTuple):
    """What some masks hold, by class number."""

    pixels: NDArray[np.int64]
    masks: NDArray[np.int64]
    example: NDArray[np.int64]  # the id of a sample that has the class


def is_binary(source: MaskSource) -> bool:
    """Tell whether 255 is the foreground, where the arguments have not. Masks of just 0 and 255 need two classes."""
    rules = source.rules
    if not rules.leaves_white_open or not holds_only_black_and_white(source):
        return False
    if rules.num_classes != 2:
        raise DataError(
            f"The masks in {source.store.place(0)} hold only 0 and 255. Is 255 the foreground? Then pass "
            "num_classes=2, also for a model with one logit. If it marks pixels to ignore, pass "
            f"mask_map={{255: {rules.ignore_index}}}."
        )
    return True


def numberings(source: MaskSource) -> tuple[Numbering, ...]:
    """Return how a few masks number their colors. Refuse palette files whose indexes cannot be class numbers."""

    def read(index: int, extra: Any) -> Numbering:
        return Numbering.of(source.decode_member(index, "mask", extra, stored_mask), repr(source.names[index]))

    def look() -> Arrays:
        ids = permutation(len(source), 0).take(np.arange(min(len(source), _ENOUGH)))
        found = [own for _, own in _masks(source, ids[:_ENOUGH_WITHOUT_PALETTE], read, skip=True, most_parts=1)]
        if any(own.palette for own in found):
            found += [own for _, own in _masks(source, ids[_ENOUGH_WITHOUT_PALETTE:], read, skip=True, most_parts=1)]
        return {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    if source.rules.palette:
        return ()
    saved = json.loads(
        cached_arrays("masks", _key("palettes", source.store.key, source.rules.in_parts), look)["json"].tobytes()
    )
    found = tuple(Numbering(*own) for own in saved)
    try:
        for count, own in enumerate(found):
            check_agreement(own, found[:count], dict(source.rules.mask_map), found)
    except DataError as error:
        raise DataError(f"The masks in {source.store.place(0)} cannot be used: {error}") from None
    return found


def number_of_classes(sources: Sequence[Source], rules: MaskRules, skip: bool) -> int:
    """Return one more than the highest value in all the masks. Refuse to let one that looks stray decide it."""
    counts = [count_classes(source, np.arange(len(source)), rules, skip) for source in sources]
    pixels, masks, _ = np.sum(counts, axis=0)
    met = np.flatnonzero(masks)
    is_common = (masks > max(1, _RARE * sum(map(len, sources)))) & (pixels > _SPECK * masks)
    count = int(np.flatnonzero(is_common if is_common.any() else masks).max(initial=0)) + 1
    while count in met:
        count += 1
    if len(strays := met[met > count]):
        value = int(strays[0])
        source, found = next(both for both in zip(sources, counts, strict=True) if both[1].masks[value])
        raise DataError(
            f"The masks' classes seem to end at {count - 1}, but {describe(source, int(found.example[value]))} holds "
            f"{value}, as only {pixels[value]:,} pixels in {masks[value]:,} masks do. If it is a class, pass "
            f"num_classes={met[-1] + 1}. If not, fix those masks or pass mask_map={{{value}: {rules.ignore_index}}}."
        )
    inform(f"num_classes={count}: the masks hold {np.array2string(met, separator=', ', threshold=24)}")
    return count


def count_classes(source: Source, ids: Ids, rules: MaskRules, skip: bool) -> Counts:
    """Count the classes in some samples' masks. The result is cached where the masks are files."""

    def read(index: int, extra: Any) -> Image:
        if isinstance(source, MaskSource):
            return source.mask(index, extra)
        if not isinstance(sample := source[index], Mapping) or sample.get("mask") is None:
            raise DataError("it has no mask. The samples that `read` returns must be dicts of 'image' and 'mask'.")
        return rules.checked(sample["mask"])

    def count() -> Arrays:
        counts = Counts(*np.zeros((3, rules.num_classes or MOST_CLASSES), np.int64))
        for index, mask in progress(_masks(source, ids, read, skip), "Counting classes", len(ids), unit="mask"):
            values, lengths = runs_of(mask)
            labeled = values != rules.ignore_index
            pixels = np.bincount(values[labeled], lengths[labeled]).astype(np.int64)
            met = np.flatnonzero(pixels)
            counts.pixels[met] += pixels[met]
            counts.masks[met] += 1
            counts.example[met] = index
        return counts._asdict()

    if not isinstance(source, MaskSource):
        return Counts(**count())
    return Counts(**cached_arrays("masks", _key("counts", source.cache_key, digest(ids), skip), count))


def summed(source: Source, ids: Ids, tally: Callable[[Image], NDArray[np.int64]], name: str, skip: bool) -> NDArray:
    """Add up the tallies of some samples' masks. The result is cached, by this name, where the masks are files."""

    def read(index: int, extra: Any) -> NDArray[np.int64]:
        if isinstance(source, MaskSource):
            return tally(source.mask(index, extra))
        sample = source[index]
        return tally(channels_last(sample["mask"], size_of(as_image(sample["image"]))))

    def count() -> Arrays:
        found = progress(_masks(source, ids, read, skip), "Counting classes", len(ids), unit="mask")
        return {"sums": np.asarray(sum(own for _, own in found))}

    if not isinstance(source, MaskSource):
        return count()["sums"]
    return cached_arrays("masks", _key("sums", name, source.rules.names, source.cache_key, digest(ids), skip), count)[
        "sums"
    ]


def holds_only_black_and_white(source: MaskSource) -> bool:
    """Look at more and more masks, in a random order. Nearly always the first shows that they hold other values."""

    def look() -> Arrays:
        order, done, readable, white = permutation(len(source), 0), 0, 0, 0
        while done < len(source) and white < _ENOUGH and (readable or done < _ENOUGH):
            ids = order.take(np.arange(done, min(4 * done + 1, done + _STRETCH, len(source))))
            done += len(ids)
            for _, mask in _masks(source, ids, source.stored_values, skip=True):
                if not is_black_and_white(mask):
                    return {"only": np.array(False)}
                readable, white = readable + 1, white + int(mask.any())
        return {"only": np.array(white > 0)}

    return bool(cached_arrays("masks", _key("white", source.cache_key), look)["only"])


def _key(scan: str, *parts: Any) -> str:
    return f"{scan}-{derive(_FORMAT, *parts):016x}"


def _masks(
    source: Source, ids: Ids, read: Callable[[int, Any], T], skip: bool, most_parts: int | None = None
) -> Iterator[tuple[int, T]]:
    """Yield ids and masks without reading the images between. ``skip`` leaves a bad one for the loader to report.

    The mask of a large scene comes in several parts.
    """
    extras: Iterator[Any] = repeat(None)
    scenes = source if isinstance(source, MaskSource) and source.rules.in_parts else None
    if scenes is None and (shards := shards_of(source)) is not None:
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
                for part in [extra] if scenes is None else islice(mask_parts(scenes, index), most_parts):
                    with contextlib.nullcontext() if scenes is None else as_a_scene():
                        found = read(index, part)
                    yield index, found
            except (DataError, OSError) as error:
                if not skip:
                    raise DataError(f"Could not read {describe(source, index)}: {error}") from None
