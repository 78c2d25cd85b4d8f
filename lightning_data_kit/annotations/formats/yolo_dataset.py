"""The YAML of a YOLO dataset: its classes, and the images of each split."""

import functools
import itertools
import os
import posixpath
from typing import Any

import yaml

from lightning_data_kit.annotations.documents import Document, resolve
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import RefusedError
from lightning_data_kit.vision.folders import is_image_name

SPLITS = ("train", "val", "test")

_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"], "predict": ["test", "val"]}
_MOST_CLASSES = 100_000
_OTHER_IMAGES = (".avif", ".dng", ".heic", ".heif", ".jp2", ".mpo", ".pfm")  # which ultralytics also takes


def is_yolo_image(name: str) -> bool:
    """Tell whether a file counts as an image of the dataset, even if it is of a kind that cannot be decoded here."""
    return is_image_name(name) or name.lower().endswith(_OTHER_IMAGES)


class Dataset:
    """What a YAML says. Paths are whole paths in the file system of ``folder``.

    Args:
        document: The YAML.
        folder: Where its paths start, if not beside it.
    """

    def __init__(self, document: Document, folder: Location | None = None) -> None:
        with document.parsing("YAML", yaml.YAMLError):
            # This loader builds only text, lists and mappings, so a class called `no` or `007` also keeps its name.
            self.settings = yaml.load(document.text(), yaml.BaseLoader)
        if not isinstance(self.settings, dict) or not self.settings.keys() & {"names", "nc"}:
            raise DataError(f"{document} is not the YAML of a YOLO dataset: it has no `names`.")
        self.document, self.folder = document, folder or document.folder
        self.top = self.folder.path()
        self._located = functools.cache(self._locate_all)

    def _setting(self, key: str) -> Any:
        value = self.settings.get(key)
        return None if value in ("", "null", "None", "~") else value

    def classes(self) -> dict[int, str]:
        """Return the class names by number."""
        try:
            names = self._setting("names") or map(str, range(min(int(self.settings.get("nc")), _MOST_CLASSES)))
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

    def keypoint_values(self) -> int | None:
        """Return how many numbers of keypoints follow a box, if this is a pose dataset."""
        if not (shape := self._setting("kpt_shape")):
            return None
        if not isinstance(shape, list) or len(shape) != 2 or not all(str(it).isdecimal() for it in shape):
            raise DataError(f"`kpt_shape` in {self.document} must be [keypoints, numbers for each], as in [17, 3].")
        return int(shape[0]) * int(shape[1])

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
        listing = Document(self.folder, file, self.document.encoding)
        names = [line.strip() for line in listing.text().splitlines() if line.strip()]
        paths = [self._locate(posixpath.dirname(place), name) for name in names]
        if missing := [name for name, path in zip(names, paths, strict=True) if path is None]:
            raise DataError(
                f"{listing} lists images that do not exist:{first_few(missing, len(missing))}\n"
                "Fix or remove those lines."
            )
        return list(filter(None, paths))

    def _locate_all(self, split: str) -> dict[str, str]:
        base = self._setting("path") or ""
        found = {path: self._locate(self.top, base, path) for path in self.written(split)}
        return {path: place for path, place in found.items() if place is not None}

    def _locate(self, base: str, *written: str) -> str | None:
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
