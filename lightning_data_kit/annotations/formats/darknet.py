"""Darknet: a ``.data`` file that points to the class names and to a list of images for each split."""

import posixpath
import re
from typing import Any

from lightning_data_kit.annotations.contents import Annotations, Request, listed
from lightning_data_kit.annotations.documents import Document, Format
from lightning_data_kit.annotations.formats.yolo import label_paths, read_dataset
from lightning_data_kit.annotations.formats.yolo_dataset import SPLITS, Dataset
from lightning_data_kit.annotations.formats.yolo_folder import class_list, read_by_name
from lightning_data_kit.errors import DataError

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*)", re.MULTILINE)


def read(documents: list[Document], request: Request) -> Annotations:
    """Read one split. CVAT exports the labels without their images, which are then found by name in ``images``."""
    dataset = _described(documents)
    if not request.images or dataset.missing(request.split) or not dataset.written(request.split):
        return read_dataset(dataset, request)
    files = {path: _label_file(dataset, path) for path in _listed(dataset, request.split)}
    if not any(files.values()):
        return read_dataset(dataset, request)
    found = read_by_name(list(files.items()), dataset.legend(False), request)
    if bare := [path for path, file in files.items() if file is None]:
        found.notes.append(listed("images have no label file, and count as having no objects", bare))
    named = {posixpath.splitext(posixpath.basename(path))[0] for split in SPLITS for path in _listed(dataset, split)}
    folders = {file.folder.url: file.folder for file in files.values() if file}
    beside = [file.name for folder in folders.values() for file in folder.files() if file.name.endswith(".txt")]
    if spare := [name for name in beside if name[:-4] not in named]:
        found.notes.append(listed(f"text files are left out, as they belong to no image of {dataset.document}", spare))
    return found


def _described(documents: list[Document]) -> Dataset:
    document, *others = documents
    if others:
        raise DataError(f"{document} and {others[0]} both describe a dataset. Pass one of them.")
    written = {key: value.strip() for key, value in _SETTING.findall(document.text())}
    settings: dict[str, Any] = {key: written[key] for key in ("train", "valid", "test") if key in written}
    dataset = Dataset(document, settings, document.folder, document.encoding)
    if "names" in written:
        if (names := _file(dataset, written["names"])) is None:
            raise DataError(f"{document} gives {written['names']!r} for `names`, which is not found. Fix that path.")
        settings["names"] = class_list(names)
    if "classes" in written:
        settings["nc"] = written["classes"]
    return dataset


def _file(dataset: Dataset, written: str) -> Document | None:
    path = dataset.locate(dataset.top, written)
    entry = dataset.folder.at(path).info() if path else None
    return entry and Document(dataset.folder, entry, dataset.encoding)


def _listed(dataset: Dataset, split: str) -> list[str]:
    lists = filter(None, (_file(dataset, path) for path in dataset.written(split)))
    return [line.strip().replace("\\", "/") for file in lists for line in file.text().splitlines() if line.strip()]


def _label_file(dataset: Dataset, image: str) -> Document | None:
    return next(filter(None, (_file(dataset, path) for path in dict.fromkeys(label_paths(image)))), None)


FORMAT = Format(
    "Darknet's .data file",
    ".data",
    lambda document: any(key == "train" for key, _ in _SETTING.findall(document.head)),
    read,
    has_validation=lambda documents: _described(documents).has_validation(),
    includes=(".txt",),
)
