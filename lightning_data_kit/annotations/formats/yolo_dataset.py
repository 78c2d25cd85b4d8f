"""The description of a YOLO dataset: its classes, and the images of each split."""

import functools
import itertools
import os
import posixpath
from typing import Any

from lightning_data_kit.annotations import keypoints
from lightning_data_kit.annotations.documents import Document, resolve
from lightning_data_kit.annotations.formats.yolo_lines import MOST_CLASSES, Legend
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import RefusedError
from lightning_data_kit.vision.folders import is_image_name

SPLITS = ("train", "val", "test")

_VAL = ["val", "valid", "validation"]
_KEYS = {"train": ["train"], "val": _VAL, "test": ["test"], "predict": ["test", *_VAL]}
_OTHER_IMAGES = (".avif", ".dng", ".heic", ".heif", ".jp2", ".mpo", ".pfm")  # which ultralytics also takes


def is_yolo_image(name: str) -> bool:
    """Tell whether a file counts as an image of the dataset, even if it is of a kind that cannot be decoded here."""
    return is_image_name(name) or name.lower().endswith(_OTHER_IMAGES)


class Dataset:
    """What a YAML says. Paths are whole paths in the file system of ``folder``.

    Args:
        document: The file or folder that describes it, for messages.
        settings: As a YAML has them, in text, lists and mappings.
        folder: Where its paths start.
        encoding: Of its text files.
    """

    def __init__(self, document: object, settings: dict[str, Any], folder: Location, encoding: str) -> None:
        self.document, self.settings, self.folder, self.encoding = document, settings, folder, encoding
        self.top = self.folder.path()
        self._located = functools.cache(self._locate_all)

    def _setting(self, key: str) -> Any:
        value = self.settings.get(key)
        return None if value in ("", "null", "None", "~") else value

    def seen_from(self, folder: Location) -> "Dataset":
        """Return the dataset with its paths starting elsewhere."""
        return Dataset(self.document, self.settings, folder, self.encoding)

    def has_validation(self) -> bool:
        """Tell whether it has validation images of its own. Reading names those that are missing."""
        train, val = (set(self.places(split).values()) for split in ("train", "val"))
        return bool(val - train or (train and self.missing("val")))

    def legend(self, with_keypoints: bool) -> Legend:
        """Return what its label files mean."""
        classes = self._classes() if self.settings.keys() & {"names", "nc"} else None
        if (shape := self._keypoint_shape()) is None or not with_keypoints:
            return Legend(self.document, classes, shape)
        if shape[1] not in (2, 3) or not shape[0]:
            raise DataError(f"`kpt_shape` in {self.document} must give each keypoint 2 or 3 numbers, as in [17, 3].")
        return Legend(self.document, classes, shape, self._keypoint_names(shape[0]), self._flip(shape[0]))

    def _classes(self) -> dict[int, str]:
        try:
            names = self._setting("names") or map(str, range(min(int(self.settings.get("nc", "")), MOST_CLASSES)))
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            classes = dict(sorted((int(number), str.strip(name)) for number, name in pairs))
        except (TypeError, ValueError):
            names, classes = None, {}
        if isinstance(names, str) or not classes:
            raise DataError(
                f"{self.document} is not a YOLO dataset whose `names` are a list, as in [cat, dog], or names by "
                "number, as in {0: cat, 1: dog}."
            )
        if len(set(classes.values())) < len(classes):
            raise DataError(f"`names` in {self.document} must be a list that names each class once.")
        return classes

    def _keypoint_shape(self) -> tuple[int, int] | None:
        if not (shape := self._setting("kpt_shape")):
            return None
        if not isinstance(shape, list) or len(shape) != 2 or not all(str(it).isdecimal() for it in shape):
            raise DataError(f"`kpt_shape` in {self.document} must be [keypoints, numbers for each], as in [17, 3].")
        return int(shape[0]), int(shape[1])

    def _keypoint_names(self, count: int) -> tuple[str, ...]:
        """Return the names in ``kpt_names``, if all classes have the same."""
        names = self._setting("kpt_names")
        first, *others = names.values() if names and isinstance(names, dict) else [names]
        fits = isinstance(first, list) and len(first) == count and all(isinstance(name, str) for name in first)
        return keypoints.distinct(first) if fits and all(other == first for other in others) else ()

    def _flip(self, count: int) -> tuple[int, ...] | None:
        if not (flip := self._setting("flip_idx")):
            return None
        is_list = isinstance(flip, list) and len(flip) == count and all(isinstance(it, str) for it in flip)
        if not is_list or set(flip) != set(keypoints.numbered(count)):
            raise DataError(f"`flip_idx` in {self.document} must list each number from 0 to {count - 1} once.")
        return tuple(map(int, flip))

    def written(self, split: str) -> list[str]:
        """Return a split's folders, images and lists of images, as the YAML has them."""
        value: Any = next(filter(None, map(self._setting, _KEYS[split])), [])
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str) for path in [*paths, self._setting("path") or ""]):
            raise DataError(f"`path` and `{split}` in {self.document} must be folders, or files that list images.")
        return paths

    def places(self, split: str) -> dict[str, str]:
        """Return where those of them are that exist. One that lost its folder on the way must hold no other split."""
        own = self._located(split)
        moved = {
            path
            for path, place in own.items()
            if not place.endswith(posixpath.normpath(path.replace("\\", "/")).lstrip("./"))
        }
        others = [place for s in SPLITS if moved for path, place in self._located(s).items() if path not in own]
        return {
            path: place
            for path, place in own.items()
            if path not in moved or not any(f"{other}/".startswith(f"{place}/") for other in others)
        }

    def missing(self, split: str) -> list[str]:
        """Return the paths of a split that are not found."""
        places = self.places(split)
        return [path for path in self.written(split) if path not in places]

    def images(self, place: str) -> list[str]:
        """Return the images that a place stands for: those in a folder, those that a file lists, or itself."""
        if is_yolo_image(place) and self.folder.at(place).is_file():
            return [place]
        if (location := self.folder.at(place)).is_folder() or (file := location.info()) is None:
            return [posixpath.join(place, it.name) for it in location.walk() if is_yolo_image(it.name)]
        listing = Document(self.folder, file, self.encoding)
        names = [line.strip() for line in listing.text().splitlines() if line.strip()]
        paths = [self.locate(posixpath.dirname(place), name) for name in names]
        if missing := [name for name, path in zip(names, paths, strict=True) if path is None]:
            raise DataError(
                f"{listing} lists images that do not exist:{first_few(missing, len(missing))}\n"
                "Fix or remove those lines, or pass the folder of the images as images=."
            )
        return list(filter(None, paths))

    def _locate_all(self, split: str) -> dict[str, str]:
        base = self._setting("path") or ""
        found = {path: self.locate(self.top, base, path) for path in self.written(split)}
        return {path: place for path, place in found.items() if place is not None}

    def locate(self, base: str, *written: str) -> str | None:
        """Find a path as it is written or, if the dataset was moved, by its longest ending below the top folder."""
        path = posixpath.normpath(posixpath.join(*(part.replace("\\", "/") for part in written)))
        parts = path.split("/")
        as_written = path if self.folder.is_local and os.path.isabs(path) else resolve(self.folder, base, path)
        endings = (resolve(self.folder, self.top, "/".join(parts[first:]).lstrip("/")) for first in range(len(parts)))
        refusal = None
        for candidate in itertools.chain([as_written], endings):
            try:
                if (location := self.folder.at(candidate)).is_file() or location.is_folder():
                    return candidate
            except RefusedError as error:  # which is also what many stores say of a wrong guess
                refusal = refusal or error
        if refusal:
            raise refusal
        return None
