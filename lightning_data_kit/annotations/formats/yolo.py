"""YOLO: a YAML that names the classes and each split's images, and a text file of boxes for each image."""

import contextlib
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from urllib.parse import unquote

import yaml

from lightning_data_kit.annotations.contents import Annotations, Request, listed
from lightning_data_kit.annotations.documents import Document, Format, read_each, resolve
from lightning_data_kit.annotations.formats.yolo_dataset import SPLITS, Dataset, is_yolo_image
from lightning_data_kit.annotations.formats.yolo_lines import read_labels
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Entry
from lightning_data_kit.vision.folders import is_image_name

CLASS_LISTS = ("classes.txt", "labels.txt")
"""The files of class names that labeling tools leave among the labels."""


def read_dataset(dataset: Dataset, request: Request) -> Annotations:
    """Read one split of a dataset. An image without a label file has no objects."""
    notes: list[str] = []
    legend = dataset.legend("keypoints" in request.targets)
    dataset, places = _places(dataset, request, notes)
    paths, files = _labeled_images(dataset, places, request.split, notes)
    documents = [Document(dataset.folder, file, dataset.encoding) for file in dict.fromkeys(files.values())]
    texts = read_each(Document.text, documents)
    numbers = {document.entry: number for number, (document, _) in enumerate(texts)}
    top = posixpath.commonprefix([paths[0], paths[-1]]).rpartition("/")[0]
    images = [(path[len(top) :].lstrip("/"), numbers.get(files[path], -1) if path in files else -1) for path in paths]
    found = read_labels(images, [(str(document), text) for document, text in texts], legend, request)
    found.folder, found.images, found.notes = dataset.folder, dataset.folder.at(top), notes + found.notes
    if (count := dataset.settings.get("nc") or str(len(found.categories))) != str(len(found.categories)):
        found.notes.append(f"`nc` is {count}, but `names` has {len(found.categories):,} classes, so `nc` is ignored")
    return found


def _described(documents: list[Document]) -> Dataset:
    document, *others = documents
    if others:
        raise DataError(f"{document} and {others[0]} both describe a dataset. Pass one of them.")
    with document.parsing("YAML", yaml.YAMLError):
        # This loader builds only text, lists and mappings, so a class called `no` or `007` also keeps its name.
        settings = yaml.load(document.text(), yaml.BaseLoader)
    if not isinstance(settings, dict) or not settings.keys() & {"names", "nc"}:
        raise DataError(f"{document} is not the YAML of a YOLO dataset: it has no `names`.")
    return Dataset(document, settings, document.folder, document.encoding)


def _places(dataset: Dataset, request: Request, notes: list[str]) -> tuple[Dataset, list[str]]:
    """Return a split's folders, images and lists of images, and the dataset as seen from where they were found."""
    split, document = request.split, dataset.document
    argument = f"{split}_images" if split in ("val", "test") else "images"
    written, missing = dataset.written(split), dataset.missing(split)
    if written and not missing:
        notes += [f"{argument}= is not used, because the paths in {document} exist"] * bool(request.images)
    elif request.images:
        dataset = dataset.seen_from(request.images)
        if not written or dataset.missing(split):
            return dataset, [dataset.top]
    else:
        beside = resolve(dataset.folder, dataset.top, "images")
        if split == "train" and not any(map(dataset.places, SPLITS)) and dataset.folder.at(beside).is_folder():
            notes.append(f"the paths in {document} do not exist, so all of the folder 'images' beside it is read")
            return dataset, [beside]
        if split == "predict" and not written:
            raise DataError(f"{document} has no 'test' or 'val' images to predict on. Pass a folder as predict=.")
        fault = f"gives {written or 'no images'} for {split}"
        fault += f", but some of those paths do not exist relative to {dataset.folder}" * bool(written)
        otherwise = f" To hold out training images instead, pass {split}=0.2." * (argument != "images")
        raise DataError(f"{document} {fault}. Fix its paths, or pass the folder as {argument}=.{otherwise}")
    if split == "train" and (others := [s for s in SPLITS[1:] if dataset.written(s) not in ([], written)]):
        arguments = " and ".join(f"{other}={str(document)!r}" for other in others)
        notes.append(f"these are the train images of {document}. For its other splits, pass {arguments}")
    return dataset, list(dataset.places(split).values())


def _labeled_images(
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
        expected = dataset.folder.at(label_paths(paths[0])[0])
        raise DataError(
            f"No image of {dataset.document} has labels. For {dataset.folder.at(paths[0])}, expected {expected}."
        )

    def note(found: Collection[str], what: str) -> None:
        if found:
            notes.append(listed(what, [path.removeprefix(f"{dataset.top}/") for path in sorted(found)]))

    note(set(paths) - set(files) if files else (), "images have no label file, and count as having no objects")
    note(others, "images without a label file are left out, as their formats are not read")
    spare = texts.keys() - {file.name for file in files.values()} - set(places)
    spare = {path for path in spare if posixpath.basename(path).lower() not in CLASS_LISTS}
    for other in SPLITS if spare else ():  # lists of images may share one folder of labels
        with contextlib.suppress(DataError):  # reading that split reports it, and until then more files are named
            own = set(dataset.places(other).values()) - set(places)
            theirs = _paired([path for place in own for path in dataset.images(place)], texts)
            spare -= own | {file.name for file in theirs.values()}
    note(spare, f"label files are left out, as they belong to no image of {dataset.document}")
    return paths, files


def _in_labels(path: str) -> str:
    """Return a path with ``labels`` in place of its last folder called ``images``, or else ``JPEGImages``."""
    path = f"/{path}"
    return "/labels/".join(path.rsplit("/images/" if "/images/" in path else "/JPEGImages/", 1))[1:]


def label_paths(image: str) -> list[str]:
    """Return where an image's labels may be: below ``labels``, or beside it."""
    beside = f"{image.rpartition('.')[0]}.txt"
    return [_in_labels(beside), beside]


def _text_files(dataset: Dataset, places: list[str], images: list[str]) -> dict[str, Entry]:
    """List the text files where these images' labels may be, by their whole paths."""
    known = set(images)
    trees = {_in_labels(f"{place}/")[:-1] for place in places if place not in known}
    trees = {tree for tree in trees - set(places) if dataset.folder.at(tree).is_folder()}
    folders = {posixpath.dirname(path) for image in images for path in label_paths(image)}
    listings = [(tree, dataset.folder.at(tree).walk()) for tree in trees]
    walked = tuple(f"{tree}/" for tree in trees)
    listings += [(it, dataset.folder.at(it).files()) for it in folders if not f"{it}/".startswith(walked)]
    files = (file._replace(name=posixpath.join(folder, file.name)) for folder, own in listings for file in own)
    return {file.name: file for file in files if file.name.lower().endswith(".txt")}


def _paired(images: list[str], texts: dict[str, Entry]) -> dict[str, Entry]:
    """Give each image the label file of its name or else, if that is unambiguous, of another spelling of it."""
    exact = {f"{path[:-4]}.txt": file for path, file in texts.items()}
    files = {image: exact[path] for image in images for path in reversed(label_paths(image)) if path in exact}
    spare, wanting = defaultdict(list), defaultdict(set)
    for path in texts.keys() - {file.name for file in files.values()}:
        spare[_loosely(path)].append(texts[path])
    for image in (image for image in images if spare and image not in files):
        for path in (*label_paths(image), _in_labels(f"{image}.txt"), f"{image}.txt"):
            wanting[_loosely(path)].add(image)
    return {own.pop(): spare[key][0] for key, own in wanting.items() if len(own) == len(spare[key]) == 1} | files


def _loosely(path: str) -> str:
    """Undo what other systems and downloads do to a name."""
    return unicodedata.normalize("NFC", unquote(path)).casefold()


FORMAT = Format(
    "the YAML of a YOLO dataset",
    ".yaml",
    lambda document: True,
    lambda documents, request: read_dataset(_described(documents), request),
    has_validation=lambda documents: _described(documents).has_validation(),
    includes=(".txt", ".data"),
)
