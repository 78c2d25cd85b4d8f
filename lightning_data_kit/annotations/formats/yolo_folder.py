"""YOLO's label files without a YAML, as labelImg and Label Studio write them, with or without a list of classes."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_data_kit.annotations.contents import Annotations, Request
from lightning_data_kit.annotations.documents import Document, Format, below_top, read_each
from lightning_data_kit.annotations.formats.yolo import CLASS_LISTS, read_dataset
from lightning_data_kit.annotations.formats.yolo_dataset import SPLITS, Dataset, is_yolo_image
from lightning_data_kit.annotations.formats.yolo_lines import Legend, read_labels
from lightning_data_kit.annotations.label_files import image_folders, images_of, label_files
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import RefusedError

_LINE = re.compile(r"\d+(\.0*(e\+0+)?)?(\s+-?([01](\.\d*)?(e\+0+)?|\.\d+|\d(\.\d*)?e-\d+)){4}(\s|$)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(ing|id|idation)?(?![a-z])", re.IGNORECASE)
_CLASS_LISTS = (*CLASS_LISTS, "obj.names", "classes.names", "_darknet.labels")


def read(documents: list[Document], request: Request) -> Annotations:
    """Read a folder as a YAML would describe it or, if its images are elsewhere, each label file by its name."""
    documents, notes = label_files(documents, _recognizes)
    top, splits = below_top(documents)[0], _by_split(documents)
    names = _class_names(documents, request, notes)
    if not request.images and (dataset := _dataset(splits, names, documents[0])):
        found = read_dataset(dataset, request)
    else:
        if not (own := splits.get("test" if request.split == "predict" else request.split)):
            raise DataError(f"{top} has no folder of labels for {request.split}. Pass that folder itself.")
        folder, files = below_top(own)
        legend = Legend(top, dict(enumerate(names)) if names else None)
        found = read_by_name([(files[it.entry.name][:-4], it) for it in own], legend, request)
        found.folder = images_of(folder, "images")
        notes += [f"only the labels of {request.split} are read, in {folder}"] * (len(own) < len(documents))
    found.notes += notes
    return found


def read_by_name(images: Sequence[tuple[str, Document | None]], legend: Legend, request: Request) -> Annotations:
    """Read each image's label file, if it has one."""
    texts = read_each(Document.text, [document for _, document in images if document])
    numbers = {document.entry: number for number, (document, _) in enumerate(texts)}
    named = [(name, numbers.get(document.entry, -1) if document else -1) for name, document in images]
    return read_labels(named, [(str(document), text) for document, text in texts], legend, request)


def class_list(document: Document) -> list[str]:
    """Read a file that names a class on each line."""
    names = [line.strip() for line in document.text().rstrip().splitlines()]
    if not all(names) or len(set(names)) < len(names):
        raise DataError(f"{document} must name each class once, on a line of its own, without blank lines between.")
    return names


def _by_split(documents: list[Document]) -> dict[str, list[Document]]:
    """Sort label files by the folders that they are in. Without folders of several splits, all serve any split."""
    found, files = defaultdict(list), below_top(documents)[1]
    for document in documents:
        word = _SPLIT.search(files[document.entry.name].rpartition("/")[0])
        found[word[1].lower() if word else "train"].append(document)
    return found if len(found) > 1 else dict.fromkeys(SPLITS, documents)


def _folders(documents: list[Document]) -> list[Location]:
    paths = dict.fromkeys(document.entry.name.rpartition("/")[0] for document in documents)
    return list(map(documents[0].location.at, paths))


def _class_names(documents: list[Document], request: Request, notes: list[str]) -> list[str]:
    """Return the names in the lists beside or above the labels, or else the user's."""
    encoding = documents[0].encoding
    files = {file.entry: file for folder in _folders(documents) if (file := _nearest_list(folder, encoding))}
    lists = sorted(((class_list(file), file.entry.name) for file in files.values()), key=lambda it: -len(it[0]))
    for names, path in lists[1:]:
        if names != lists[0][0][: len(names)]:
            raise DataError(f"{path} and {lists[0][1]} number the classes differently. Renumber one folder's labels.")
    if lists and lists[0][0]:
        return lists[0][0]
    if request.classes and not all(name.isdecimal() for name in request.classes):
        return list(request.classes)
    notes.append("no classes.txt names the classes, so they are called by their numbers (classes=[...] names them)")
    return []


def _nearest_list(folder: Location, encoding: str) -> Document | None:
    parts = folder.path().split("/")
    below_labels = next((up for up in (1, 2) if up < len(parts) and parts[-up - 1].casefold() == "labels"), 0)
    is_in_split = len(parts) > 1 and _SPLIT.fullmatch(parts[-2])
    for _ in range(2 + max(below_labels, bool(is_in_split))):
        for name in _CLASS_LISTS:
            with contextlib.suppress(RefusedError):  # which is what many stores say of a wrong guess
                if entry := folder.info(name):
                    return Document(folder, entry, encoding)
        folder = folder.parent
    return None


def _dataset(splits: dict[str, list[Document]], names: list[str], any_file: Document) -> Dataset | None:
    """Describe whole folders of labels whose images are beside them, or below ``images`` in place of ``labels``."""
    if not any_file.location.is_folder():
        return None
    labels = {split: _folders(documents) for split, documents in splits.items()}
    images = {}
    for folder in (folder for own in labels.values() for folder in own if folder.path() not in images):
        if "labels" in folder.path().split("/") and (found := next(image_folders(folder, "images"), None)):
            images[folder.path()] = found.path()
        elif any(is_yolo_image(file.name) for file in folder.files()):
            images[folder.path()] = folder.path()
        else:
            return None
    top = posixpath.commonprefix([f"{path}/" for path in [*images, *images.values()]]).rpartition("/")[0]
    settings: dict[str, Any] = {"names": names} if names else {}
    for split, own in labels.items():
        settings[split] = [images[folder.path()][len(top) :].lstrip("/") or "." for folder in own]
    root = any_file.location.at(top)
    return Dataset(root, settings, root, any_file.encoding)


def _has_validation(documents: list[Document]) -> bool:
    splits = _by_split(label_files(documents, _recognizes)[0])
    return "val" in splits and splits["val"] is not splits.get("train")


def _recognizes(document: Document) -> bool:
    return bool(_LINE.match(document.first_line))


FORMAT = Format("a folder of YOLO's label files", ".txt", _recognizes, read, True, _has_validation)
