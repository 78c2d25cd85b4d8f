"""Formats that have a text file for each image, of the image's name, and a line for each object."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from lightning_data_kit.annotations.contents import Annotations, box_table, listed, refuse_all
from lightning_data_kit.annotations.documents import (
    Document,
    below_top,
    images_near,
    probes,
    read_each,
    refuse_several_splits,
)
from lightning_data_kit.storage.files import Location

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"

_ABOUT = re.compile(r"(classes|labels|readme.*|license.*)\.txt", re.IGNORECASE)


def label_files(documents: list[Document], recognizes: Callable[[Document], bool]) -> tuple[list[Document], list[str]]:
    """Pick the files of the folders that hold labels, and return a line for the summary about the others."""
    candidates = [it for it in documents if not _ABOUT.fullmatch(posixpath.basename(it.entry.name))] or documents
    verdicts = dict.fromkeys((_folder_of(it) for it in candidates if it.entry.size), False)
    for document in probes(candidates, most=None):
        verdicts[_folder_of(document)] = verdicts.get(_folder_of(document)) or recognizes(document)
    names = below_top(documents)[1]
    others = [names[it.entry.name] for it in candidates if not verdicts.get(_folder_of(it), True)]
    notes = [listed("text files do not hold labels, and are not read", others)] if others else []
    return [it for it in candidates if verdicts.get(_folder_of(it), True)] or documents, notes


def _folder_of(document: Document) -> str:
    return document.entry.name.rpartition("/")[0]


def image_folders(labels: Location, *usual: str) -> Iterator[Location]:
    """Yield the folders that have one of the usual names where the path of some labels has one like ``labels``."""
    parts = labels.path().split("/")
    for place in reversed(range(max(len(parts) - 3, 0), len(parts))):
        for name in usual if parts[place].casefold().startswith("label") else ():
            if (folder := labels.at("/".join([*parts[:place], name, *parts[place + 1 :]]))).is_open_folder():
                yield folder


def images_of(labels: Location, *usual: str) -> Location:
    """Return where the images of a folder of labels are most likely to be."""
    return next(image_folders(labels, *usual), None) or images_near(labels, *usual)


def read_lines(
    documents: list[Document],
    recognizes: Callable[[Document], bool],
    parse: Callable[[str], Sequence[str] | None],
    columns: Sequence[str],
    wanted: str,
    usual: Sequence[str],
) -> Annotations:
    """Make a table of label files.

    Args:
        documents: Text files, some of which hold labels.
        recognizes: Tells whether one does.
        parse: Gives a line's cells, none for a line that is no object, or ``None`` for one that is wrong.
        columns: The names of the cells.
        wanted: Words for what a line must be.
        usual: The usual names of the images' folder.
    """
    documents, notes = label_files(documents, recognizes)
    refuse_several_splits(documents)
    top, files = below_top(documents)
    rows, faults = list[tuple](), []
    for document, text in read_each(Document.text, documents):
        file, own = files[document.entry.name], []
        for number, line in enumerate(text.splitlines(), 1):
            if (cells := parse(line.strip()) if line.strip() else ()) is None:
                faults.append(f"{file} line {number} must be {wanted}, not {line[:80]!r}.")
            elif cells:
                own.append((f"{file} line {number}", file[:-4], *cells))
        rows += own or [(file, file[:-4])]
    refuse_all(faults)
    return Annotations(box_table(rows, ("filename", *columns), top), images_of(top, *usual), "xyxy", notes=notes)
