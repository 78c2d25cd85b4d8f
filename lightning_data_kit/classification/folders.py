"""A folder for each class, perhaps below a folder for each split."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lightning_data_kit.classification.source import LabeledImages
from lightning_data_kit.classification.targets import ClassTargets
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.storage import listing
from lightning_data_kit.storage.files import Entry, Location, is_hidden
from lightning_data_kit.vision.folders import images_among, is_image_or_array
from lightning_data_kit.vision.stores.folders import Folders

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?:set)?(?![a-z])", re.IGNORECASE)
_OTHER_PICTURES = (".gif", ".ppm", ".pgm", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm")
_MOST_SHOWN = 8
_MOST_WRAPPERS = 8


class Level(NamedTuple):
    """A folder, the names of those in it, and whether it holds images itself."""

    root: Location
    folders: list[str]
    has_images: bool

    @classmethod
    def of(cls, root: Location) -> "Level":
        """List one folder."""
        files, folders = listing.contents(root)
        has_images = any(is_image_or_array(file.name) and not is_hidden(file.name) for file in files)
        return cls(root, sorted(name for name in folders if not is_hidden(name)), has_images)

    def unwrapped(self) -> "Level":
        """Go down past lone folders that hold only folders, as an archive's top folder does."""
        level = self
        for _ in range(_MOST_WRAPPERS):
            if level.has_images or len(level.folders) != 1:
                break
            inner = Level.of(level.root.below(level.folders[0]))
            if not inner.folders or (inner.has_images and len(inner.folders) < 2):
                break
            level = inner
        return level


def split_folders(top: Level, classes: Collection[str]) -> dict[str, Level]:
    """Return ``"train"`` and each other split that has class folders, or nothing if the folders are classes.

    A class may be called "train" too. Its folder holds images, where a split's holds folders.
    """
    named: dict[str, list[str]] = {}
    for name in top.folders:
        if (word := _SPLIT_WORD.search(name)) and name not in classes:
            named.setdefault(word[1].lower().replace("dev", "val"), []).append(name)
    if "train" not in named:
        return {}
    train = Level.of(top.root.below(named["train"][0])).unwrapped()
    are_all_splits = sum(map(len, named.values())) == len(top.folders)
    if not are_all_splits and (not train.folders or (train.has_images and len(named) == 1)):
        return {}
    if any(len(names) > 1 for names in named.values()) or (len(named) == 1 and not are_all_splits):
        raise DataError(
            f"Cannot tell the splits among the folders of {top.root}: {_some(top.folders)}. Pass the one to train on "
            "as the data, and others as val= and test=. If they are classes, list them in classes=[...]."
        )
    others = {
        split: Level.of(top.root.below(names[0])).unwrapped() for split, names in named.items() if split != "train"
    }
    return {"train": train} | {split: own for split, own in others.items() if set(own.folders) & set(train.folders)}


def unread_folders(top: Level, used: Collection[Level]) -> list[str]:
    """Return a line for the summary about the folders beside the splits that are read."""
    paths = [f"{level.root.path()}/" for level in used]
    unread = [name for name in top.folders if not any(path.startswith(f"{top.root.path(name)}/") for path in paths)]
    return [f"folders that are not read as a split: {_some(unread)}"] * bool(unread)


def read_folder(level: Level, files: list[Entry], is_labeled: bool, notes: list[str]) -> LabeledImages:
    """Return the images among a folder's files. If they are labeled, the first folder in a name is its class."""
    images = images_among(files)
    if len(images) < len(files):
        taken = {file.name for file in images}
        notes.append(_about_other_files(level.root, [file.name for file in files if file.name not in taken], taken))
    if not is_labeled:
        return LabeledImages(Folders({"image": (level.root, images)}), None)
    inside = [file for file in images if "/" in file.name]
    if len(inside) < len(images):
        notes.append(f"{counted(len(images) - len(inside), 'image')} outside the class folders left out")
    labels = [file.name.partition("/")[0].encode(errors="replace").decode() for file in inside]
    names = sorted(set(labels))  # as text, like ImageFolder
    if empty := sorted(set(level.folders) - set(names)):
        notes.append(f"folders without images are no classes: {_some(empty)}")
    targets = ClassTargets.of("classification", np.arange(len(inside)), labels, names)
    targets = replace(targets, are_folders=True)
    columns = pa.table({"label": pa.array(labels).dictionary_encode()})
    return LabeledImages(Folders({"image": (level.root, inside)}), targets, columns)


def _about_other_files(root: Location, others: list[str], images: Collection[str]) -> str:
    """Count the files that are no images. Refuse pictures of another format if a whole class would be lost."""
    folders = {name.partition("/")[0] for name in images}
    for name in others:
        if name.lower().endswith(_OTHER_PICTURES) and "/" in name and name.partition("/")[0] not in folders:
            raise DataError(
                f"The folder of {name!r} in {root} has no image that can be read. Save them as PNG or JPEG."
            )
    suffixes = Counter(posixpath.splitext(name)[1].lower() or "without a suffix" for name in others)
    return f"other files left out: {some_of([f'{count:,} {it}' for it, count in suffixes.most_common()], _MOST_SHOWN)}"


def _some(names: list[str]) -> str:
    return some_of(list(map(repr, names)), _MOST_SHOWN)
