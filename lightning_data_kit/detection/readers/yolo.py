"""YOLO: a YAML that names the classes and each split's images, and a text file of boxes for each image."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

import yaml

from lightning_data_kit.detection.readers.annotations import Annotations, Request, around, box_table, refuse_all
from lightning_data_kit.detection.readers.documents import Document, find_documents, read_each, suffix_of
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.files import Entry, entry
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.vision.folders import is_image_name

_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"], "predict": ["test", "val"]}
_MOST_CLASSES = 100_000


class Dataset:
    """What a YAML says."""

    def __init__(self, document: Document) -> None:
        with document.parsing("YAML", yaml.YAMLError):
            # This loader builds only text, lists and mappings, so a class called `no` or `007` also keeps its name.
            self.settings = yaml.load(document.text(), yaml.BaseLoader)
        if not isinstance(self.settings, dict) or not self.settings.keys() & {"names", "nc"}:
            raise DataError(f"{document} is not the YAML of a YOLO dataset: it has no `names`.")
        self.document, self.folder = document, document.folder
        self.fs, self.top = self.folder.connect()

    def classes(self) -> dict[int, str]:
        """Return the class names by number."""
        with self.document.parsing("a YOLO dataset whose `names` are a list, or names by number", TypeError):
            names = self.settings.get("names") or map(str, range(min(int(self.settings.get("nc")), _MOST_CLASSES)))
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            classes = dict(sorted((int(number), str.strip(name)) for number, name in pairs))
        if isinstance(names, str) or len(set(classes.values())) < len(classes):
            raise DataError(f"`names` in {self.document} must be a list that names each class once.")
        return classes

    def written(self, split: str) -> list[str]:
        """Return a split's folders and lists of images, as the YAML has them."""
        value: Any = next((self.settings[key] for key in _KEYS[split] if self.settings.get(key)), [])
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str) for path in [*paths, self.settings.get("path", "")]):
            raise DataError(f"`path` and `{split}` in {self.document} must be folders, or files that list images.")
        return [path for path in paths if path not in ("null", "~")]

    def places(self, split: str) -> list[str]:
        """Return those of them that exist. One that lost its own folder on the way must not hold another split."""
        own = self._located(split)
        others = [place for s in ("train", "val") for path, place in self._located(s).items() if path not in own]
        return [
            place
            for path, place in own.items()
            if place.endswith(posixpath.normpath(path.replace("\\", "/")).lstrip("./"))
            or not any(f"{other}/".startswith(f"{place}/") for other in others)
        ]

    def _located(self, split: str) -> dict[str, str]:
        base = self.settings.get("path", "")
        return {path: place for path in self.written(split) if (place := self.locate(self.top, base, path))}

    def locate(self, base: str, *written: str) -> str | None:
        """Find a path as it is written or, if the dataset was moved, by its longest ending below the YAML's folder."""
        path = posixpath.normpath(posixpath.join(*(part.replace("\\", "/") for part in written)))
        parts = path.split("/")
        endings = (posixpath.join(self.top, *parts[first:]) for first in range(len(parts)))
        tried = [posixpath.join(base, path), *endings]
        return next((path for path in map(posixpath.normpath, tried) if self.fs.exists(path)), None)

    def images(self, place: str) -> list[str]:
        """Return the paths of the images in a folder, or in a file that lists them."""
        if self.fs.isdir(place):
            return [
                posixpath.join(place, file.name) for file in self.folder.at(place).walk() if is_image_name(file.name)
            ]
        listing = Document(self.folder, entry(place, self.fs.info(place)), self.document.encoding)
        names = [line.strip() for line in listing.text().splitlines() if line.strip()]
        paths = [self.locate(posixpath.dirname(place), name) for name in names]
        if missing := [name for name, path in zip(names, paths, strict=True) if path is None]:
            raise DataError(f"{listing} lists images that do not exist:{first_few(missing, len(missing))}")
        return list(filter(None, paths))


def has_validation(data: Any, storage_options: dict[str, Any] | None) -> bool:
    """Tell whether annotations are a YAML with validation images of their own."""
    if not isinstance(data, str | os.PathLike) or not data or suffix_of(os.fspath(data))[1:] in FORMATS:
        return False
    try:
        dataset = Dataset(find_documents(data, Request(storage_options=storage_options))[".yaml"][0])
        train, val = dataset.places("train"), dataset.places("val")
        is_missing = train and len(val) < len(dataset.written("val"))  # reading says so
        return bool(is_missing or set(val) - set(train))
    except Exception:  # no YAML, or a fault that reading will report, unless only predictions are wanted
        return False


def read(document: Document, request: Request) -> Annotations:
    """Read one split of a dataset. An image without a file of labels has no objects."""
    dataset = Dataset(document)
    classes, (paths, notes) = dataset.classes(), _images(dataset, request)
    top = posixpath.commonprefix(paths).rpartition("/")[0]
    files = _label_files(dataset, paths)
    if not files and request.split != "predict":
        raise DataError(f"No image of {document} has labels. Those of {paths[0]} would be {_label_paths(paths[0])[0]}.")
    texts = {file.entry.name: text for file, text in read_each(Document.text, list(files.values()))}
    rows, faults = list[tuple](), list[str]()
    for path in paths:
        name, file = path[len(top) :].lstrip("/"), files.get(path)
        boxes = _boxes(str(file), texts.get(file.entry.name, ""), classes, dataset, faults) if file else ()
        rows += [(place, name, *cells) for place, *cells in boxes] or [(name, name)]
    refuse_all(faults)
    if files and len(files) < len(paths):
        notes.append(f"{len(paths) - len(files):,} images have no file of labels, and count as having no objects")
    table = box_table(rows, ("filename", "label", "cx", "cy", "w", "h"), document)
    categories = {name: number for number, name in classes.items()}
    return Annotations(table, dataset.folder, "cxcywhn", dataset.folder.at(top), categories, notes=notes)


def _images(dataset: Dataset, request: Request) -> tuple[list[str], list[str]]:
    """Return the paths of a split's images, and lines for the summary."""
    split, notes = request.split, []
    places, written = dataset.places(split), dataset.written(split)
    if not places and request.images:
        places = [request.images.path()]
    elif not places and split == "train" and not dataset.places("val"):
        places = list(filter(dataset.fs.isdir, [posixpath.join(dataset.top, "images")]))
        notes.append(f"the paths in {dataset.document} do not exist, so all of the folder 'images' beside it is read")
    paths = sorted({path for place in places for path in dataset.images(place)})
    if not paths or len(places) < len(written):
        argument = f"{split}_images" if split in ("val", "test") else "images"
        otherwise = " To hold out training images instead, pass val=0.2." if split == "val" else ""
        raise DataError(
            f"{dataset.document} gives {written or 'no images'} for {split}, and not all of that is found from "
            f"{dataset.folder}. Mend its paths, or pass the folder as {argument}=.{otherwise}"
        )
    return paths, notes


def _label_paths(image: str) -> list[str]:
    """Return where an image's labels may be: in ``labels`` in place of ``images``, or beside it."""
    beside = f"{image.rpartition('.')[0]}.txt"
    return ["/labels/".join(f"/{beside}".rsplit("/images/", 1))[1:], beside]


def _label_files(dataset: Dataset, images: list[str]) -> dict[str, Document]:
    listed: dict[str, Entry] = {}
    for folder in {posixpath.dirname(path) for image in images for path in _label_paths(image)}:
        for info in dataset.fs.ls(folder, detail=True) if dataset.fs.isdir(folder) else ():
            path = posixpath.join(folder, posixpath.basename(info["name"]))
            if path.lower().endswith(".txt"):
                listed[f"{path[:-4]}.txt"] = entry(path, info)
    found = ((image, listed[path]) for image in images for path in reversed(_label_paths(image)) if path in listed)
    return {image: Document(dataset.folder, file, dataset.document.encoding) for image, file in found}


def _boxes(file: str, text: str, classes: dict[int, str], dataset: Dataset, faults: list[str]) -> Iterator[tuple]:
    """Yield each line's place, class and box. A polygon gives the box around it, and keypoints or a score are left."""
    for number, line in enumerate(text.splitlines(), 1):
        if not (cells := line.split()):
            continue
        place = f"{file} line {number}"
        try:
            label, *values = map(float, cells)
            if len(values) > 5 and "kpt_shape" not in dataset.settings:
                xs, ys = zip(*zip(values[::2], values[1::2], strict=True), strict=True)
                left, top, right, bottom = around(xs, ys)
                values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            x, y, width, height = values[:4]
        except ValueError:
            faults.append(f"{place} must be a class's number and a box or a polygon, not {line[:80]!r}.")
            continue
        if label in classes:
            yield place, classes[int(label)], x, y, width, height
        else:
            faults.append(f"{place} has class {cells[0]}, which `names` in {dataset.document} lacks.")
