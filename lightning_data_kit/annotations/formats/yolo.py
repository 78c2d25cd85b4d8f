"""YOLO: a YAML that names the classes and each split's images, and a text file of boxes for each image."""

import contextlib
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from lightning_data_kit.annotations.contents import Annotations, Request, box_table, listed
from lightning_data_kit.annotations.documents import Document, find_documents, read_each, resolve, suffix_of
from lightning_data_kit.annotations.formats import yolo_lines
from lightning_data_kit.annotations.formats.yolo_dataset import SPLITS, Dataset, is_yolo_image
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Entry
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.vision.folders import is_image_name

_SIXTH = "sixth number"
_NOT_LABELS = {"classes.txt", "labels.txt"}  # the class names, which labelling tools leave among the labels


def has_validation(data: Any, storage_options: dict[str, Any] | None) -> bool:
    """Tell whether annotations are a YAML with validation images of their own."""
    if not isinstance(data, str | os.PathLike) or not data or (suffix := suffix_of(os.fspath(data)))[1:] in FORMATS:
        return False
    try:
        if (found := find_documents(data, Request(storage_options=storage_options))).suffix != ".yaml":
            return False
        dataset = Dataset(found.documents[0])
        train, val = (set(dataset.places(split).values()) for split in ("train", "val"))
        return bool(val - train or (train and dataset.missing("val")))  # reading names what is missing
    except (DataError, OSError):
        # Reading reports the fault, unless only predictions are wanted. A server may be back by then, and its
        # failure must not have chosen other validation images.
        return suffix == ".yaml" and "://" in os.fspath(data)


def read(document: Document, request: Request) -> Annotations:
    """Read one split of a dataset. An image without a label file has no objects."""
    notes: list[str] = []
    dataset = Dataset(document)
    categories = {name: number for number, name in dataset.classes().items()}
    dataset, places = _places(dataset, request, notes)
    paths, files = _labelled_images(dataset, places, request.split, notes)
    documents = [Document(dataset.folder, file, document.encoding) for file in dict.fromkeys(files.values())]
    texts = {file.entry.name: (str(file), text) for file, text in read_each(Document.text, documents)}
    objects = yolo_lines.parse(texts, dataset, request.box_format)
    top, rows = posixpath.commonprefix(paths).rpartition("/")[0], list[tuple]()
    for path in paths:
        name, lines = path[len(top) :].lstrip("/"), objects.get(files[path].name, ()) if path in files else ()
        rows += [(line.place, name, line.label, *line.box, line.extra) for line in lines] or [(name, name)]
    extras = {line.extra or 0 for lines in objects.values() for line in lines} - {0}
    are_scores = all(0 < extra <= 1 for extra in extras)
    if extras and are_scores:
        notes.append("the sixth number of a line is taken for a confidence score, and not used")
    if dataset.keypoint_values():
        notes.append("keypoints are not read")
    if (count := dataset.settings.get("nc") or str(len(categories))) != str(len(categories)):
        notes.append(f"`nc` is {count}, but `names` has {len(categories):,} classes, and those are used")
    table = box_table(rows, ("filename", "label", "cx", "cy", "w", "h", *[_SIXTH] * (not are_scores)), document)
    roles = {} if are_scores else {"angle": _SIXTH}
    return Annotations(table, dataset.folder, "cxcywhn", dataset.folder.at(top), categories, notes=notes, roles=roles)


def _places(dataset: Dataset, request: Request, notes: list[str]) -> tuple[Dataset, list[str]]:
    """Return a split's folders, images and lists of images, and the dataset as seen from where they were found."""
    split, document = request.split, dataset.document
    argument = f"{split}_images" if split in ("val", "test") else "images"
    written, missing = dataset.written(split), dataset.missing(split)
    if written and not missing:
        notes += [f"{argument}= is not used, because the paths in {document} exist"] * bool(request.images)
    elif request.images:
        dataset = Dataset(document, request.images)
        if not written or dataset.missing(split):
            return dataset, [dataset.top]
    else:
        beside = resolve(dataset.folder, dataset.top, "images")
        if split == "train" and not any(map(dataset.places, SPLITS)) and dataset.folder.at(beside).is_folder():
            notes.append(f"the paths in {document} do not exist, so all of the folder 'images' beside it is read")
            return dataset, [beside]
        fault = f"gives {written or 'no images'} for {split}"
        fault += f", and not all of that is found from {dataset.folder}" * bool(written)
        otherwise = f" To hold out training images instead, pass {split}=0.2." * (argument != "images")
        raise DataError(f"{document} {fault}. Fix its paths, or pass the folder as {argument}=.{otherwise}")
    if split == "train" and (others := [s for s in SPLITS[1:] if dataset.written(s) not in ([], written)]):
        arguments = " and ".join(f"{other}={str(document)!r}" for other in others)
        notes.append(f"these are the train images of {document}, whose others are read by {arguments}")
    return dataset, list(dataset.places(split).values())


def _labelled_images(
    dataset: Dataset, places: list[str], split: str, notes: list[str]
) -> tuple[list[str], dict[str, Entry]]:
    """Return the paths of a split's images, and the label file of those that have one. Note the files left over."""
    images = sorted({path for place in places for path in dataset.images(place)})
    texts = _text_files(dataset, places, images)
    files = _paired(images, texts)
    others = {path for path in images if path not in files and is_yolo_image(path) and not is_image_name(path)}
    if not (paths := [path for path in images if path not in others]):
        shown = ", ".join(repr(dataset.folder.at(place)) for place in places[:3])
        raise DataError(f"There are no images in {shown}, which is read for {split} in {dataset.document}.")
    if not files and split != "predict":
        expected = dataset.folder.at(_label_paths(paths[0])[0])
        raise DataError(
            f"No image of {dataset.document} has labels. Those of {dataset.folder.at(paths[0])} would be {expected}."
        )

    def note(found: Collection[str], what: str) -> None:
        if found:
            notes.append(listed(what, [path.removeprefix(f"{dataset.top}/") for path in sorted(found)]))

    note(set(paths) - set(files) if files else (), "images have no label file, and count as having no objects")
    note(others, "images without a label file are left out, as their formats are not read")
    spare = texts.keys() - {file.name for file in files.values()} - set(places)
    spare = {path for path in spare if posixpath.basename(path).lower() not in _NOT_LABELS}
    for other in SPLITS if spare else ():  # lists of images may share one folder of labels
        with contextlib.suppress(DataError):  # reading that split reports it, and until then more files are named
            own = set(dataset.places(other).values()) - set(places)
            theirs = _paired([path for place in own for path in dataset.images(place)], texts)
            spare -= own | {file.name for file in theirs.values()}
    note(spare, f"label files are left out, as they belong to no image of {dataset.document}")
    return paths, files


def _in_labels(path: str) -> str:
    """Return a path with ``labels`` in place of its last folder called ``images``."""
    return "/labels/".join(f"/{path}".rsplit("/images/", 1))[1:]


def _label_paths(image: str) -> list[str]:
    """Return where an image's labels may be: below ``labels``, or beside it."""
    beside = f"{image.rpartition('.')[0]}.txt"
    return [_in_labels(beside), beside]


def _text_files(dataset: Dataset, places: list[str], images: list[str]) -> dict[str, Entry]:
    """List the text files where these images' labels may be, by their whole paths."""
    known = set(images)
    trees = {_in_labels(f"{place}/")[:-1] for place in places if place not in known}
    trees = {tree for tree in trees - set(places) if dataset.folder.at(tree).is_folder()}
    folders = {posixpath.dirname(path) for image in images for path in _label_paths(image)}
    listings = [(tree, dataset.folder.at(tree).walk()) for tree in trees]
    walked = tuple(f"{tree}/" for tree in trees)
    listings += [(it, dataset.folder.at(it).files()) for it in folders if not f"{it}/".startswith(walked)]
    files = (file._replace(name=posixpath.join(folder, file.name)) for folder, own in listings for file in own)
    return {file.name: file for file in files if file.name.lower().endswith(".txt")}


def _paired(images: list[str], texts: dict[str, Entry]) -> dict[str, Entry]:
    """Give each image the label file of its name or else, if that is unambiguous, of another spelling of it."""
    exact = {f"{path[:-4]}.txt": file for path, file in texts.items()}
    files = {image: exact[path] for image in images for path in reversed(_label_paths(image)) if path in exact}
    spare, wanting = defaultdict(list), defaultdict(set)
    for path in texts.keys() - {file.name for file in files.values()}:
        spare[_loosely(path)].append(texts[path])
    for image in (image for image in images if spare and image not in files):
        for path in (*_label_paths(image), _in_labels(f"{image}.txt"), f"{image}.txt"):
            wanting[_loosely(path)].add(image)
    return {own.pop(): spare[key][0] for key, own in wanting.items() if len(own) == len(spare[key]) == 1} | files


def _loosely(path: str) -> str:
    """Undo what other systems and downloads do to a name."""
    return unicodedata.normalize("NFC", unquote(path)).casefold()
