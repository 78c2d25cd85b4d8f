"""Read annotation files and their images into a `BoxSource`, once a machine."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_data_kit.annotations.contents import Annotations, Request
from lightning_data_kit.annotations.finding import read_annotations
from lightning_data_kit.annotations.reading import Reader, Unclaimed
from lightning_data_kit.annotations.source import SOURCE_CLASSES, BoxSource, Provenance
from lightning_data_kit.messages import working
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.storage.parsed import parsed_once
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.stores.folders import FOLDER_CLASSES

_CLASSES = (*SOURCE_CLASSES, *FOLDER_CLASSES)


@dataclass
class AnnotationFiles:
    """One split's annotations.

    Attributes:
        images: The folder that the user gave for the images.
        argument: The path that the user gave, where images are looked for if a subclass has made a table of it.
    """

    data: Any
    request: Request
    images: Location | None
    argument: PathLike | None = None

    def source(self, reader: Reader, cache: Cache, unclaimed: Unclaimed | None, need_boxes: bool = True) -> BoxSource:
        """Return what `Reader.labeled` does, and leave the reader with the same lines for the summary.

        Unless it needs boxes, the source has just those of the reader's targets that the annotations have.
        """
        places = weakref.WeakKeyDictionary[BoxSource, Callable[[int], str]]()  # for a source that is not kept

        def parse(unclaimed: Unclaimed | None = None) -> tuple[BoxSource, Any, list[str], list[str]]:
            annotations = self._annotations()
            targets = [name for name in reader.targets if need_boxes or name in annotations.held]
            own = replace(reader, targets=targets)
            source = own.labeled(annotations, self.images, need_boxes or bool(targets), unclaimed)
            if self.request.in_layers:  # painting starts from these, which read every outline, so they are kept too
                _ = source.fingerprint, source.objects_key
            assert source.provenance
            (places[source], *rows), source.provenance = source.provenance, None
            return source, rows, own.notes, own.unused

        argument = self.argument and (self.argument, Location.of(self.argument))
        arguments = self.request, self.images and self.images.url, argument, reader.key, need_boxes, bool(unclaimed)
        questions = {"unclaimed": unclaimed} if unclaimed else {}
        source, rows, reader.notes, reader.unused = parsed_once(
            cache, self.data, arguments, parse, _CLASSES, questions, self.request.storage_options
        )
        source.provenance = Provenance(places.get(source, self._where), *rows)
        return source

    def _annotations(self) -> Annotations:
        with working("Reading annotations"):
            annotations = read_annotations(self.data, self.request)
        if annotations.folder is None and self.argument is not None:
            own = Location.of(self.argument, self.request.storage_options)
            annotations.folder = own if own.is_folder() else own.parent
        return annotations

    def _where(self, row: int) -> str:
        return self._table.where(row)

    @functools.cached_property
    def _table(self) -> Table:
        """Only a check's report names rows, so the cache lacks their places and the files are read again for that."""
        return self._annotations().table
