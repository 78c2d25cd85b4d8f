"""Images with their boxes, in flat arrays that forked workers share without copying."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.identities import Basis
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, digest, hash_names, keyed
from lightning_data_kit.order.splits import Labels
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.fields.keypoints import within
from lightning_data_kit.vision.headers import Header
from lightning_data_kit.vision.identities import ImageFiles, identifying_bytes
from lightning_data_kit.vision.instances import Instances
from lightning_data_kit.vision.ragged import Ragged, offsets_of
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shapes import Outlines, Shapes
from lightning_data_kit.vision.sources import ImageSource, Pixels

_ROBOFLOW_COPY = r"\.rf\.[0-9A-Za-z]+\.\w+$"


class Provenance(NamedTuple):
    """Where a source's boxes are written."""

    where: Callable[[int], str]  # names a row of the annotations
    rows: NDArray[np.int64]  # each box's row
    empty: NDArray[np.int64]  # the (row, image) of each box that was dropped for having no area


@dataclass(eq=False, repr=False)
class BoxSource(ImageSource):
    """Image ``i`` is sample ``i`` of ``store``, with the boxes from ``offsets[i]`` to ``offsets[i + 1]``.

    A folder's images are sorted by name, so ids do not depend on the order of the table's rows. A sample's ``labels``
    are class names, which the DataModule numbers.
    """

    pixel_roles: ClassVar[tuple[str, ...]] = ("image", "json")  # what need not be fetched once `pixels` is cached

    store: Store = field()
    names: NDArray
    headers: NDArray[np.int32]
    cache_key: str
    offsets: NDArray[np.int64]
    boxes: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, 4), np.float32))
    codes: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))  # each box's place in `classes`
    classes: NDArray[np.str_] = field(default_factory=lambda: np.empty(0, str))
    iscrowd: NDArray[np.bool_] | None = None
    shapes: Shapes = field(default_factory=Shapes)  # a row for each box
    columns: Mapping[str, Any] = field(default_factory=dict)
    categories: dict[str, int] = field(default_factory=dict)  # the format's own id for each class, in its order
    image_ids: NDArray | None = None  # the format's own
    provenance: Provenance | None = None
    endings: NDArray | None = None  # of the names, where splits go by less than the whole
    original_sizes: NDArray | None = None  # of images that were stored smaller

    def __len__(self) -> int:
        return len(self.names)

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        data = (extra or {}).get((index, "image")) or self.image_bytes(index)
        return self.decode(data, wanted, Header(*self.headers[index].tolist()))

    def image_bytes(self, index: int) -> bytes:
        if (data := self.store.read_image(index)) is None:
            raise DataError(f"it has no image in {self.store.place(index)}")
        return data

    def original_size(self, index: int) -> Size | None:
        return None if self.original_sizes is None else tuple(self.original_sizes[index].tolist())

    def fields(self, index: int, extra: Any = None) -> Sample:
        own = slice(*self.offsets[index : index + 2])
        fields = {"boxes": self.boxes[own].copy(), "labels": self.classes[self.codes[own]]}
        if self.shapes.targets():
            fields |= fields_of(self.shapes, own, tuple(self.headers[index, :2].tolist()))
        if self.image_ids is not None:
            fields["image_id"] = self.image_ids[index].item()
        return fields if self.iscrowd is None else {**fields, "iscrowd": self.iscrowd[own].astype(np.int64)}

    def shapes_of(self, index: int) -> Shapes:
        """Return the shapes of one image's boxes, in the same order and pixels, as views that must not be changed."""
        return self.shapes[slice(*self.offsets[index : index + 2])]

    @property
    def keypoint_names(self) -> tuple[str, ...]:
        """What the annotations call their keypoints, if those were read."""
        return self.shapes.keypoint_names

    @property
    def keypoint_flip(self) -> tuple[int, ...] | None:
        """Which keypoint takes the place of each in a mirror image, if the annotations say."""
        return self.shapes.keypoint_flip

    def with_objects(self, kept: NDArray[np.bool_]) -> "BoxSource":
        """Return the source with all its images, and only some of its objects."""
        return replace(
            self,
            offsets=offsets_of(kept)[self.offsets],
            boxes=self.boxes[kept],
            codes=self.codes[kept],
            iscrowd=None if self.iscrowd is None else self.iscrowd[kept],
            shapes=self.shapes[kept],
            provenance=self.provenance and self.provenance._replace(rows=self.provenance.rows[kept]),
        )

    @property
    def cache_slot(self) -> str:
        """Names the files, whatever their state."""
        return self.store.slot

    @property
    def sizes(self) -> NDArray[np.int32]:
        """Each image's (height, width)."""
        return self.headers[:, :2]

    @property
    def labels(self) -> Labels:
        """The classes in each image."""
        return Labels(np.repeat(np.arange(len(self)), np.diff(self.offsets)), hash_names(self.classes)[self.codes])

    @property
    def split_names(self) -> NDArray:
        """What a fraction is cut by."""
        return self.names if self.endings is None else self.endings

    def as_in_format_1(self) -> "BoxSource":
        """Return the source as a checkpoint of format 1 split it: by the whole names."""
        return replace(self, endings=None)

    @property
    def groups(self) -> NDArray | None:
        """The photo that each of Roboflow's augmented copies was made from."""
        names = pa.array(self.split_names.tolist(), pa.string())
        photos = pc.replace_substring_regex(names, _ROBOFLOW_COPY, "")
        return None if photos.equals(names) else photos.to_numpy(zero_copy_only=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the images and their boxes, and not with their folder or the order of the rows."""
        labels = self.labels
        boxes = np.ascontiguousarray(self.boxes).view(np.uint64)
        marks = keyed(
            0, keyed(0, keyed(0, labels.classes + labels.samples.astype(np.uint64)) + boxes[:, 0]) + boxes[:, 1]
        )
        shapes = (array.ravel().view(np.uint32).sum(dtype=np.uint64) for array in self.shapes.values())
        return digest(hash_names(self.names), self.store.sizes["image"].astype(np.int64), [marks.sum(), *shapes])

    @functools.cached_property
    def objects_key(self) -> str:
        """Changes with any object's class or shape, and with their order."""
        return digest(self.offsets, hash_names(self.classes)[self.codes], *self.shapes.arrays())

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Know a sample by its image, so that it stays held out when its boxes are corrected."""
        return self._files().basis()

    def identities(self, basis: Basis) -> Hashes:
        """Hash each image."""
        return self._files().identities(basis)

    def _files(self) -> ImageFiles:
        names, read = self.names.tolist(), functools.partial(identifying_bytes, self.store)
        return ImageFiles(names, self.store.sizes["image"], read, self.cache_key, self.store.is_local)


def fields_of(shapes: Shapes, rows: slice, size: Size) -> Sample:
    """Return the shapes of one image's objects as a sample's fields."""
    fields: Sample = {}
    if shapes.masks is not None:
        fields["masks"] = Instances.of_outlines(shapes.masks[rows], size)
    if shapes.keypoints is not None:
        fields["keypoints"] = within(shapes.keypoints[rows], size)
    if shapes.rotated_boxes is not None:
        fields["rotated_boxes"] = shapes.rotated_boxes[rows].copy()
    return fields


@dataclass(eq=False, repr=False)
class ImageColumns(Mapping[str, pd.Series]):
    """A box table's columns with one value for each image, given the id of each row's image (-1 for none)."""

    arrow: pa.Table
    images: NDArray[np.int64]
    names: NDArray
    label: str | None

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrow.column_names)

    def __len__(self) -> int:
        return len(self.arrow.column_names)

    def __contains__(self, name: object) -> bool:
        return name in self.arrow.column_names

    def __getitem__(self, name: str) -> pd.Series:
        rows = pd.DataFrame({"image": self.images, "value": self.arrow[name].to_pandas()})
        values = rows[rows["image"] >= 0].dropna().drop_duplicates().set_index("image")["value"]
        if not values.index.is_unique:
            if name != self.label:
                image = values.index[values.index.duplicated()][0]
                raise DataError(
                    f"Splits go by image, but column {name!r} has several values for {self.names[image]!r}: "
                    f"{values[image].tolist()[:5]}. Give all rows of an image the same one."
                )
            values = values.groupby(level=0).agg(list)
        return values.reindex(range(len(self.names)))


SOURCE_CLASSES = (BoxSource, ImageColumns, Shapes, Outlines, Ragged)
"""What `parsed_once` needs to keep a `BoxSource`, beside its store."""
