"""Pair a folder of images with a folder of masks."""

import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.order.hashing import digest, hash_names
from lightning_data_kit.segmentation.source import MASK_WORDS, PHOTOS
from lightning_data_kit.storage.files import Entry, Location, PathLike
from lightning_data_kit.storage.shards.table import Names
from lightning_data_kit.vision.decoding import IMAGE_SUFFIXES
from lightning_data_kit.vision.folders import files_key, is_image_name

ByKey = dict[str, list[Entry]]
Listed = tuple[Location, list[Entry]]

_MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".gif")
_SEPARATOR = re.compile(r"[-_. ]")


class Folders:
    """Reads a file for each sample and role.

    Args:
        files: For each role, the folder and each sample's file below it.
    """

    def __init__(self, files: dict[str, tuple[Location, Sequence[Entry | None]]]) -> None:
        self.roots = {role: root for role, (root, _) in files.items()}
        self.files = {
            role: Names(pa.array([file and os.fsencode(file.name) for file in some]))
            for role, (_, some) in files.items()
        }
        present = [(root, [file for file in some if file]) for root, some in files.values()]
        self.names = Names(pa.array([os.fsencode(file.name).decode(errors="replace") for file in present[0][1]]))
        self.key = "".join(files_key(root, some) for root, some in present)
        self.fingerprint = digest(hash_names(self.names), *([file.size for file in some] for _, some in present))

    def name(self, index: int, role: str) -> str | None:
        """Return the name of a sample's file below its folder."""
        name = self.files[role][index]
        return name and os.fsdecode(name)

    def read(self, index: int, role: str) -> bytes | None:
        """Return the bytes of a sample's file, or ``None`` if it has none."""
        root, name = self.roots[role], self.name(index, role)
        return None if name is None else root.read(name)

    def origins(self) -> list[str]:
        """Return one spelling for each image's file."""
        return self.roots["image"].resolved(map(os.fsdecode, self.files["image"][:]))

    def place(self, index: int) -> str:
        """Name the folders, for a message."""
        return " and ".join(dict.fromkeys(map(str, self.roots.values())))


def paired_folders(
    images: PathLike,
    masks: PathLike,
    image_suffix: str | None = None,
    mask_suffix: str | None = None,
    storage_options: dict[str, Any] | None = None,
    may_lack_masks: bool = False,
) -> Folders:
    """Pair each image with the mask of the same subfolder and stem, or of the same stem but for a suffix or prefix.

    A suffix is the end of a file's name, with or without its extension. Masks that no image has are left out.
    """
    image_root, mask_root = (Location.of_folder(folder, storage_options) for folder in (images, masks))
    (image_root, image_files), (mask_root, mask_files) = _listed(image_root, mask_root, image_suffix, mask_suffix)
    by_key = [_by_key(image_files, image_suffix or ""), _by_key(mask_files, mask_suffix or "")]
    for root, found, kind in zip((image_root, mask_root), by_key, ("images", "masks"), strict=True):
        if not found:
            raise DataError(f"There are no {kind} in {root}{' with that suffix' * bool(image_suffix or mask_suffix)}.")
    image_keys, mask_keys = _matching(by_key[0], by_key[1], image_suffix, mask_suffix)
    pairs = sorted((image, mask_keys.get(key, [])) for key, some in image_keys.items() for image in some)
    advice = "Say what their names end in with image_suffix= and mask_suffix=."
    if several := [some for key, own in image_keys.items() for some in (own, mask_keys.get(key, [])) if len(some) > 1]:
        raise DataError(f"{' and '.join(file.name for file in several[0])} could be the same sample's. {advice}")
    lacking = [image.name for image, found in pairs if not found]
    if len(lacking) == len(pairs) or (lacking and not may_lack_masks):
        raise DataError(
            f"{len(lacking):,} of the {len(pairs):,} images in {image_root} have no mask in {mask_root}:"
            f"{first_few(lacking, len(lacking))}\nThe masks have names such as {mask_files[0].name!r}. {advice}"
        )
    chosen = [found[0] if found else None for _, found in pairs]
    return Folders({"image": (image_root, [image for image, _ in pairs]), "mask": (mask_root, chosen)})


def _listed(
    images: Location, masks: Location, image_suffix: str | None, mask_suffix: str | None
) -> tuple[Listed, Listed]:
    """Return the files that may be images, and those that may be masks."""
    image_files = [file for file in _own_files(images, masks) if is_image_name(file.name)]
    mask_files = [file for file in _own_files(masks, images) if file.name.lower().endswith(_MASK_SUFFIXES)]
    if images.url == masks.url:
        image_files, mask_files = _told_apart(mask_files, image_suffix, mask_suffix, images)
    if _tops(image_files) & _tops(mask_files):
        return (images, image_files), (masks, mask_files)
    return _unwrapped(images, image_files), _unwrapped(masks, mask_files)


def _own_files(root: Location, other: Location) -> list[Entry]:
    """List a folder without the other one, which may lie inside it."""
    top, inner = (f"{folder.path().rstrip('/')}/".lstrip("/") for folder in (root, other))
    if inner == top or not inner.startswith(top):
        return root.walk()
    return [file for file in root.walk() if not file.name.startswith(inner[len(top) :])]


def _tops(files: list[Entry]) -> set[str]:
    return {file.name.partition("/")[0] if "/" in file.name else "" for file in files}


def _unwrapped(root: Location, files: list[Entry]) -> Listed:
    """Go down into the one folder at the top of an archive."""
    if root.path() or len(tops := _tops(files)) != 1 or not (top := tops.pop()):
        return root, files
    return root.at(top), [file._replace(name=file.name[len(top) + 1 :]) for file in files]


def _by_key(files: list[Entry], suffix: str) -> ByKey:
    """Group the files that have a suffix by their names without it and without their extensions."""
    found = defaultdict(list)
    for file in files:
        stem = posixpath.splitext(file.name)[0]
        if stem.endswith(suffix):
            found[stem.removesuffix(suffix)].append(file)
        elif file.name.endswith(suffix):
            found[file.name.removesuffix(suffix)].append(file)
    return found


def _matching(images: ByKey, masks: ByKey, image_suffix: str | None, mask_suffix: str | None) -> tuple[ByKey, ByKey]:
    """Return the plainest reading of the names under which the most images have a mask."""
    if images.keys() <= masks.keys():
        return images, masks
    readings = itertools.product(_readings(images, image_suffix), _readings(masks, mask_suffix))
    return max(readings, key=lambda both: len(both[0].keys() & both[1].keys()))


def _readings(by_key: ByKey, given: str | None) -> Iterator[ByKey]:
    """Yield the files by key, and then by key without the last words, or the first, that they all have."""
    name = posixpath.basename(next(iter(by_key)))
    cuts = [found.start() for found in _SEPARATOR.finditer(name)]
    for suffix in ["", *(name[cut:] for cut in reversed(cuts) if given is None)]:
        if all(key.endswith(suffix) for key in by_key):
            yield {key.removesuffix(suffix): files for key, files in by_key.items()}
    if cuts and all(posixpath.basename(key).startswith(prefix := name[: cuts[0] + 1]) for key in by_key):
        split = ((*posixpath.split(key), files) for key, files in by_key.items())
        yield {posixpath.join(folder, base.removeprefix(prefix)): files for folder, base, files in split}


def _told_apart(
    files: list[Entry], image_suffix: str | None, mask_suffix: str | None, root: Location
) -> tuple[list[Entry], list[Entry]]:
    """Separate the images from the masks in one folder."""
    if image_suffix is None and mask_suffix is None:
        words = Counter(_SEPARATOR.split(posixpath.splitext(file.name)[0])[-1] for file in files)
        said = [word for word in words if word.lower() in MASK_WORDS]
        if len(said) == 1:
            mask_suffix = said[0]
        elif not said and (photos := [file for file in files if file.name.lower().endswith(PHOTOS)]):
            return photos, sorted(set(files) - set(photos))
        else:
            raise DataError(f"Images and masks are both in {root}. Tell them apart with mask_suffix=.")
    images, masks = (
        {file for some in _by_key(files, suffix).values() for file in some} if suffix else None
        for suffix in (image_suffix, mask_suffix)
    )
    masks = set(files) - (images or set()) if masks is None else masks
    return sorted((set(files) if images is None else images) - masks), sorted(masks)
