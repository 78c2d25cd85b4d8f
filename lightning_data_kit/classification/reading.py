"""Tell what one split's data is, and read it as `LabeledImages`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.classification import folders, recording, shards, tables
from lightning_data_kit.classification.columns import TargetColumns
from lightning_data_kit.classification.source import LabeledImages
from lightning_data_kit.classification.targets import ClassTargets, NumberTargets, Targets, Task
from lightning_data_kit.engine.arguments import as_list, shown
from lightning_data_kit.engine.selection.groups import lookup_in
from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.parsed import parsed_once
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.tables import Table, read_table
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.folders import find_images, images_among
from lightning_data_kit.vision.stores import StoreRequest, open_store
from lightning_data_kit.vision.stores.cells import CellStore
from lightning_data_kit.vision.stores.folders import FOLDER_CLASSES, Folders
from lightning_data_kit.vision.stores.labeled_shards import LabeledShards

# Beside shards or Parquet files that are so many times larger, so many images only illustrate them.
_MOSTLY, _STRAY_IMAGES = 10, 5
_READING_ARGUMENTS = ("target", "image_key", "label_separator", "encoding", "column_names", "read_options")
_CLASSES = (LabeledImages, ClassTargets, NumberTargets, *FOLDER_CLASSES)


def top_level(data: Any, storage_options: dict[str, Any] | None) -> folders.Level | None:
    """Return the folder or archive that the data is, below any folders that only wrap it."""
    if not isinstance(data, str | os.PathLike) or not os.fspath(data):
        return None
    path = os.fspath(data).partition("?")[0]
    is_pattern = any(mark in path for mark in "*[{") and not os.path.exists(path)
    if is_pattern or (_is_table(path) and not os.path.isdir(path)):
        return None
    if TAR_ENDING.search(path) and shards.are_shards(find_shards(data, storage_options)):
        return None
    root = Location.of_folder(data, storage_options)
    return folders.Level.of(root).unwrapped() if root.is_folder() else None


class ClassificationReader:
    """Reads one split with a DataModule's arguments.

    Args:
        task: Returns the task, if anything but these columns tells it.
        classes: Those that the user has listed.
        expects_classes: Whether an argument has shown that numbers are classes.

    Attributes:
        notes: Lines for the summary.
        splits_found: The splits that the data has a folder for.
        has_matched_names: Whether the data was a table of names.
    """

    def __init__(
        self, module: Any, split: str, task: Callable[[], Task | None], classes: Sequence[str], expects_classes: bool
    ) -> None:
        self._module, self._split, self._task = module, split, task
        self._classes, self._expects_classes = classes, expects_classes
        self._wants_labels = split != "predict" and module.target is not False
        self._may_lack_labels = module.views is not None
        self._target = [str(name) for name in as_list(module.target)] if module.target is not False else []
        settings = lookup_in(module.group_by), module.order_by, module.split_column, module.stratify
        self._split_columns = [name for name in settings if isinstance(name, str)]
        self.notes: list[str] = []
        self.splits_found: list[str] = []
        self.has_matched_names = False

    def read(self, data: Any) -> LabeledImages:
        """Read shards, Parquet or Hugging Face data with images, a folder, or a table of names."""
        module = self._module
        request = StoreRequest(data, self._split, {"image": module.image_key}, may_name_files=True, notes=self.notes)
        request.storage_options, request.cache = module.storage_options, Cache(module.cache)
        request.disk_cache_gb = module.disk_cache_gb
        has_json = self._target and isinstance(data, str | os.PathLike) and TAR_ENDING.search(os.fspath(data))
        top = None if has_json else top_level(data, module.storage_options)
        if top and (source := self._once(data, top, lambda _: self._folder(top))) is not None:
            return source
        if any(map(TAR_ENDING.search, request.file_names)):
            return self._shards(find_shards(data, module.storage_options), request)
        if isinstance(store := open_store(request), CellStore):
            return self._cells(store)
        if not (self._wants_labels and (self._target or self._images())) and (found := self._loose_images(data)):
            return found
        source = self._once(data, None, lambda task: self._table(data, task))
        self.has_matched_names = True
        assert source is not None
        return source

    def _once(self, data: Any, top: folders.Level | None, read: Callable[..., Any]) -> LabeledImages | None:
        """Read a folder or a table of names once a machine. ``read`` is given the function that returns the task."""
        module, images, known = self._module, self._images(), len(self.notes)
        arguments = (
            *(top, self._split, self._classes, self._expects_classes, self._may_lack_labels, self._split_columns),
            *(images and images.url, module.val is module.data, module.test is module.data),
            module.stratify if isinstance(module.stratify, str) else None,
            *(getattr(module, name) for name in _READING_ARGUMENTS),
        )

        def parse(task: Callable[[], Task | None]) -> tuple[LabeledImages | None, list[str], list[str]]:
            return read(task), self.notes[known:], self.splits_found

        source, self.notes[known:], self.splits_found = parsed_once(
            Cache(module.cache), data, arguments, parse, _CLASSES, {"task": self._task}, module.storage_options
        )
        return source

    def _folder(self, top: folders.Level) -> LabeledImages | None:
        """Read a folder of images, or return ``None`` if it has none."""
        level = top if self._split == "predict" else self._own_level(top)
        images = images_among(files := level.root.walk())
        packed = [file for file in files if TAR_ENDING.search(file.name) or _is_table(file.name)]
        if not images or (_size(packed) > _MOSTLY * _size(images) and len(images) <= len(packed) + _STRAY_IMAGES):
            if tars := [file.name for file in packed if TAR_ENDING.search(file.name)]:
                if level is not top or all("/" in name for name in tars):
                    raise DataError(f"{top.root} has its shards in folders. Pass those as the data, val= and test=.")
            elif not packed:
                raise DataError(f"There are no images, tables or shards in {level.root}.")
            return None
        inside = sum("/" in file.name for file in images)
        is_labeled = self._wants_labels and 2 * inside > len(images)
        is_for_a_table = self._split == "train" and (self._target or self._images())
        if self._wants_labels and (is_for_a_table or not (is_labeled or self._may_lack_labels)):
            raise self._no_class_folders(top, level, is_labeled)
        return folders.read_folder(level, files, is_labeled, self.notes)

    def _own_level(self, top: folders.Level) -> folders.Level:
        """Return the folder of this split, if there is one for each."""
        module = self._module
        if not (levels := folders.split_folders(top, self._classes)):
            return top
        self.splits_found = list(levels)
        if self._split not in levels:
            raise DataError(f"{top.root} has no {self._split} folder with the classes of its training folder.")
        if self._split == "train":
            used = [own for split, own in levels.items() if split == "train" or getattr(module, split) is module.data]
            self.notes += folders.unread_folders(top, used)
        return levels[self._split]

    def _no_class_folders(self, top: folders.Level, level: folders.Level, has_classes: bool) -> DataError:
        if has_classes:
            return DataError(
                f"{level.root} has a folder for each class, but target= and images= are for tables. Leave them out, "
                "or pass the table as the data."
            )
        files = [*top.root.files(), *level.root.files()]
        found = sorted({file.name for file in files if _is_table(file.name)})
        example = f" ({some_of(found, 3)})" if found else ""
        return DataError(
            f"{level.root} has no folder for each class. Pass the table of labels{example} as the data, with this "
            "folder as images=. For images without labels, pass target=False."
        )

    def _loose_images(self, data: Any) -> LabeledImages | None:
        """Read a glob or a list of images, which have no labels."""
        items = data if isinstance(data, list | tuple) else [data]
        if not all(isinstance(it, str | os.PathLike) and not _is_table(os.fspath(it)) for it in items):
            return None
        if (found := find_images(data, self._module.storage_options)) is None:
            return None
        if self._wants_labels and not self._may_lack_labels:
            raise DataError(
                f"{shown(data)} gives images, but no labels. Pass the one folder that has a folder for each class, a "
                "table of labels, or target=False. To train on several such folders, pass [Part(one), Part(other)]."
            )
        return LabeledImages(Folders({"image": found}), None)

    def _table(self, data: Any, task: Callable[[], Task | None]) -> LabeledImages:
        module = self._module
        options = {name: getattr(module, name) for name in ("storage_options", "encoding", "column_names")}
        table = read_table(data, read_options=module.read_options, **options)
        given = [table.find(name) for name in self._target] if self._wants_labels else self._target
        column = tables.image_column(table, module.image_key, given)
        beside = tables.folder_of(data, module.storage_options)
        store, samples, endings = tables.match_files(table, column, self._images(), beside, self.notes)
        if not len(store.names):
            raise DataError(f"{shown(data)} names no images.")
        targets = self._targets(table, [name for name in table.names if name != column], samples, {}, task)
        rows = np.unique(samples, return_index=True)[1][-len(store.names) :]
        return LabeledImages(store, targets, _as_text(table).take(rows), endings)

    def _cells(self, store: CellStore) -> LabeledImages:
        others = store.other_columns()
        if not (self._wants_labels and (others.num_columns or self._target or not self._may_lack_labels)):
            return LabeledImages(store, None)
        table, samples = read_table(others), np.arange(len(store.names))
        return LabeledImages(store, self._targets(table, table.names, samples, store.catalog().class_names))

    def _shards(self, tars: list[Tar], request: StoreRequest) -> LabeledImages:
        disk_cache = DiskCache.open(request.cache, request.disk_cache_gb)
        if self._wants_labels and (found := recording.read_recorded(tars, self._module.image_key, disk_cache)):
            if self._target:
                raise DataError(f"The labels of {tars[0]} were chosen by `ldk shard`. Leave out target=.")
            return found
        role = shards.label_member(tars, self._target, self._may_lack_labels) if self._wants_labels else None
        members = shards.ClassMembers((("image", self._module.image_key), *([(role, role)] if role else [])))
        store = LabeledShards(tars, members, disk_cache)
        if role != "json":
            return LabeledImages(store, None if role is None else shards.class_numbers(store, role))
        columns = shards.json_columns(store, self._target, self._split_columns)
        targets = self._targets(read_table(columns), columns.column_names, np.arange(len(store)), {})
        return LabeledImages(store, targets, columns)

    def _targets(
        self,
        table: Table,
        candidates: list[str],
        samples: Ids,
        class_names: Mapping[str, Sequence[str]],
        task: Callable[[], Task | None] | None = None,
    ) -> Targets | None:
        """Read the target columns of a table, given its columns but for that of the images."""
        for_splits = {name.casefold() for name in self._split_columns if name != self._module.stratify}
        candidates = [name for name in candidates if name.casefold() not in for_splits]
        if not self._wants_labels or (self._may_lack_labels and not (candidates or self._target)):
            return None
        origin = table.runs[0].origin
        names = [table.find(name) for name in self._target] or [tables.target_column(candidates, class_names, origin)]
        if unused := [repr(name) for name in candidates if name not in names]:
            self.notes.append(f"labels from {some_of(list(map(repr, names)), 8)}, and not {some_of(unused, 8)}")
        separator = self._module.label_separator
        columns = TargetColumns(table, names, samples, class_names, separator, self._expects_classes)
        return columns.targets((task or self._task)())

    def _images(self) -> Location | None:
        """Return the folder that the user has given for this split's images."""
        module = self._module
        folder = (self._split != "train" and getattr(module, f"{self._split}_images")) or module.images
        return Location.of_folder(folder, module.storage_options) if folder else None


def _size(files: list[Entry]) -> int:
    return sum(file.size for file in files)


def _is_table(name: str) -> bool:
    return suffixes(name)[0][1:] in FORMATS


def _as_text(table: Table) -> pa.Table:
    """Return a table's plain columns, with those of a text file trimmed."""
    plain = [field for field in table.arrow.schema if not pa.types.is_nested(field.type)]
    return pa.table({it.name: (table.text if pa.types.is_string(it.type) else table.column)(it.name) for it in plain})
