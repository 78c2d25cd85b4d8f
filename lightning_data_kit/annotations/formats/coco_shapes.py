"""The ``segmentation`` and ``keypoints`` of COCO's annotations, which are decoded only when they are asked for."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations import keypoints, run_lengths
from lightning_data_kit.annotations.shape_columns import split_polygons
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.ragged import Ragged, offsets_of
from lightning_data_kit.vision.shapes import Outlines, Shapes

EMPTY = frozenset([b"", b"[]", b"[[]]", b"{}", b"null", b'""'])

_AT_ONCE = 4096  # annotations whose numbers are Python objects at one time


class _Runs(msgspec.Struct, gc=False):
    counts: list[int] | str
    size: tuple[int, int] | None = None


_SEGMENTATION = msgspec.json.Decoder(list[list[float]] | _Runs, strict=False)
_KEYPOINTS = msgspec.json.Decoder(list[float | None], strict=False)


def outlines_of(written: Sequence[msgspec.Raw], sizes: NDArray, faults: dict[int, str]) -> Outlines:
    """Decode each annotation's segmentation.

    Args:
        written: The JSON of each.
        sizes: The (height, width) of each one's image. That of its run lengths is written over it.
        faults: Gets what is wrong with an annotation, by its number.
    """
    parts = [Outlines.empty(0)]
    for first in range(0, len(written), _AT_ONCE):
        polygons, runs = [], []
        for number, raw in enumerate(written[first : first + _AT_ONCE], first):
            try:
                own, counted = _segmentation(raw, sizes[number])
            except DataError as error:
                own, counted, faults[number] = [], (), f"cannot be used: {error}"
            except (ValueError, TypeError, LookupError, OverflowError):
                own, counted, faults[number] = [], (), "has a `segmentation` that is neither polygons nor run lengths"
            polygons.append(own)
            runs.append(counted)
        flat = list(itertools.chain.from_iterable(polygons))
        points = np.fromiter(itertools.chain.from_iterable(flat), np.float32).reshape(-1, 2)
        each = Ragged(points, offsets_of([len(polygon) // 2 for polygon in flat]))
        spans = Ragged(Ragged.of_pairs(list(filter(len, runs)), np.int32).values, offsets_of(list(map(len, runs))))
        parts.append(Outlines(Ragged(each, offsets_of(list(map(len, polygons)))), spans))
    return Outlines.joined(parts)


def _segmentation(raw: msgspec.Raw, size: NDArray) -> tuple[list[Any], Any]:
    if len(raw) < 5 and bytes(raw) in EMPTY:
        return [], ()
    try:
        found = _SEGMENTATION.decode(raw)
    except msgspec.ValidationError:  # a bare polygon, or lists of points
        return [points.ravel() for points in split_polygons(msgspec.json.decode(raw))], ()
    if isinstance(found, _Runs):
        size[:] = found.size or size
        runs = run_lengths.from_counts(found.counts, int(size.prod()))
        return [], runs if len(runs) else [(0, 0)]
    if len(found) > 2 and all(len(polygon) == 2 for polygon in found):
        return [list(itertools.chain.from_iterable(found))], ()
    for polygon in found:
        if len(polygon) % 2:
            raise DataError("a polygon has an odd count of numbers")
    return list(filter(None, found)), ()


def keypoints_of(
    written: Sequence[msgspec.Raw], labels: Sequence[str], names: Mapping[str, Sequence[str]], faults: dict[int, str]
) -> Shapes:
    """Decode each annotation's keypoints. Classes with different ones each have their own places among all of them.

    Args:
        written: The JSON of each.
        labels: The class of each.
        names: The keypoints that each class lists. One that lists none has those of another with as many.
        faults: Gets what is wrong with an annotation, by its number.
    """
    by_count = {len(own): own for own in reversed(list(names.values()))}
    groups = defaultdict(list)
    for number, raw in enumerate(written):
        if bytes(raw) in EMPTY:
            continue
        try:
            values = np.array(_KEYPOINTS.decode(raw), np.float32).reshape(-1, 3)
        except ValueError:
            faults[number] = "has `keypoints` that are not an x, a y and a visibility for each"
            continue
        own = names.get(labels[number]) or by_count.get(len(values)) or keypoints.numbered(len(values))
        if len(own) == len(values):
            groups[tuple(own)].append((number, values))
        elif len(values):
            faults[number] = f"has {len(values)} keypoints, but its category lists {len(own)}"
    if not groups:
        return Shapes()
    every = tuple(dict.fromkeys(name for own in (*names.values(), *groups) for name in own))
    points = np.zeros((len(written), len(every), 3), np.float32)
    for own, found in groups.items():
        numbers, arrays = zip(*found, strict=True)
        points[np.ix_(numbers, list(map(every.index, own)))] = keypoints.with_visibility(np.array(arrays))
    return Shapes(keypoints=points, keypoint_names=every, keypoint_flip=keypoints.flip_of(every))
