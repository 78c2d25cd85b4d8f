"""Tell from their names which files are images, which are masks, and which belong together."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from lightning_data_kit.segmentation.source import MASK_WORDS, PHOTOS
from lightning_data_kit.storage.files import Entry

ByKey = dict[str, list[Entry]]
Separated = tuple[list[Entry], list[Entry]]  # images and masks

_SEPARATOR = re.compile(r"[-_. ]")
_DIGIT = re.compile(r"\d")
_FIRST_WORD = re.compile(r"[^-_. \d]*")


def grouped(files: list[Entry], suffix: str) -> ByKey:
    """Group the files that have a suffix by their names without it and without their extensions."""
    found = defaultdict(list)
    for file in files:
        stem = posixpath.splitext(file.name)[0]
        if stem.endswith(suffix):
            found[stem.removesuffix(suffix)].append(file)
        elif file.name.endswith(suffix):
            found[file.name.removesuffix(suffix)].append(file)
    return found


def matching(files: Separated, image_suffix: str | None, mask_suffix: str | None) -> tuple[ByKey, ByKey]:
    """Return the plainest reading of the names under which the most images have a mask."""
    images, masks = grouped(files[0], image_suffix or ""), grouped(files[1], mask_suffix or "")
    if not masks or images.keys() <= masks.keys():
        return images, masks
    readings = itertools.product(_readings(images, image_suffix), _readings(masks, mask_suffix))
    return max(readings, key=_pair_count)


def _readings(by_key: ByKey, given: str | None) -> Iterator[ByKey]:
    """Yield the files by key, and then by key without the last words, or the first, that they all have."""
    name = posixpath.basename(next(iter(by_key)))
    cuts = [found.start() for found in _SEPARATOR.finditer(name)]
    for suffix in ["", *(name[cut:] for cut in reversed(cuts) if given is None)]:
        if all(key.endswith(suffix) for key in by_key):
            yield {key.removesuffix(suffix): files for key, files in by_key.items()}
    shared = os.path.commonprefix(list(map(posixpath.basename, by_key)))  # noqa: RUF071
    words = _DIGIT.split(name)[0]  # all before the number, as in ground_truth_1.png or mask1.png
    for prefix in dict.fromkeys([*(name[: cut + 1] for cut in cuts if cut == cuts[0] or cut < len(words)), words]):
        if prefix not in ("", name) and shared.startswith(prefix):
            split = ((*posixpath.split(key), files) for key, files in by_key.items())
            yield {posixpath.join(folder, base.removeprefix(prefix)): files for folder, base, files in split}


def _pair_count(both: tuple[ByKey, ByKey]) -> int:
    return len(both[0].keys() & both[1].keys())


def separated(files: list[Entry], image_suffix: str | None, mask_suffix: str | None) -> Separated | None:
    """Separate the images from the masks in one folder, or return ``None`` if their names do not show how."""
    if image_suffix is not None or mask_suffix is not None:
        return _by_suffixes(files, image_suffix, mask_suffix)
    counted = [(_pair_count(matching(way, None, None)), way) for way in _separations(files)]
    usable = [(count, way) for count, way in counted if count or not way[1]]  # a folder may have no masks at all
    return max(usable, key=lambda both: both[0])[1] if usable else None


def _separations(files: list[Entry]) -> Iterator[Separated]:
    """Yield the ways to tell masks: by a last word that says so, by not being photos, and by a first word."""
    last = {_SEPARATOR.split(posixpath.splitext(file.name)[0])[-1] for file in files}
    said = [word for word in last if word.lower() in MASK_WORDS]
    if len(said) == 1:
        yield _by_suffixes(files, None, said[0])
    elif not said and (photos := [file for file in files if file.name.lower().endswith(PHOTOS)]):
        yield photos, sorted(set(files) - set(photos))
    first = {file: _FIRST_WORD.findall(posixpath.basename(file.name))[0] for file in files}
    if len(said := [word for word in set(first.values()) if word.lower() in MASK_WORDS]) == 1:
        masks = {file for file in files if first[file] == said[0]}
        yield sorted(set(files) - masks), sorted(masks)


def _by_suffixes(files: list[Entry], image_suffix: str | None, mask_suffix: str | None) -> Separated:
    images, masks = (
        {file for some in grouped(files, suffix).values() for file in some} if suffix else None
        for suffix in (image_suffix, mask_suffix)
    )
    masks = set(files) - (images or set()) if masks is None else masks
    return sorted((set(files) if images is None else images) - masks), sorted(masks)
