"""Sources whose images are files, so that they can be decoded at a smaller size and cached."""

import contextlib
import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import permutation
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision import no_data
from lightning_data_kit.vision.decoding import are_full_range, decode
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX, Field
from lightning_data_kit.vision.fields.schema import validated
from lightning_data_kit.vision.fields.second_image import Reduced
from lightning_data_kit.vision.folders import header_of_file
from lightning_data_kit.vision.headers import Header, check_pixel_count, read_header
from lightning_data_kit.vision.partial_decoding import Deferrable, can_stop_early, decode_deferred
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Size, size_of
from lightning_data_kit.vision.samples import Sample

_RANGE_PROBES = 32
_LONG_FILE, _LONG_FILES = 1 << 24, 8


class ImageSource(ABC):
    """A source that keeps decoding apart from the rest of a sample.

    Attributes:
        cache_key: Changes whenever a file, or a setting that affects `pixels`, does. Without one nothing is cached.
        cache_slot: Optional. Names the files whatever their state, so that a cache of an earlier state is removed.
        store: Where the files are. It decides the order of an epoch, and what is read ahead.
        pixel_format: The DataModule's ``channels`` and ``value_range``, which it sets with its ``ignore_index``.
        checked_format: The one that set-up has found to suit the files.
        has_16_bits: Whether set-up has met a 16-bit image that the format suits.
        stored_fields: The declared fields that are files of their own.
    """

    cache_key: str
    store: Store | None = None
    pixel_format: PixelFormat = RGB
    checked_format: PixelFormat | None = None
    has_16_bits = False
    ignore_index: int = DEFAULT_IGNORE_INDEX
    stored_fields: Mapping[str, Field] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        """Decode a sample, always to the same values.

        Args:
            index: The sample's id.
            wanted: Given the image's own size, returns the size to decode it to.
            extra: The job's ``extra``, where the loader's process has read ahead.
        """

    def fields(self, index: int, extra: Any = None) -> Sample:
        """Return the rest of a sample, in new arrays and in the form that `Schema.validate` gives."""
        return {}

    def field_pixels(self, index: int, first: Pixels, extra: Any, caches: Mapping[str, Any]) -> dict[str, Pixels]:
        """Decode a sample's `stored_fields`, unless they are cached. A second image is reduced as ``first`` is."""
        return {}

    def original_size(self, index: int) -> Size | None:
        """Return the size that predictions are mapped back to, if the file is a smaller copy of the image."""
        return None

    def decode(self, data: bytes, wanted: Callable[[Size], Size] | None, header: Header | None = None) -> Pixels:
        """Decode one of this source's image files or npy arrays."""
        if isinstance(wanted, Deferrable) and can_stop_early(data) and self.pixel_format == RGB:
            return decode_deferred(data, wanted, header)
        return decode(data, wanted, header, self.pixel_format, lambda: self.is_full_range)

    def image_bytes(self, index: int) -> bytes:
        """Return a sample's image file, for `is_full_range`."""
        return b""

    @functools.cached_property
    def is_full_range(self) -> bool:
        """Whether the 16-bit images use their range, judged by the same few files in every process."""
        ids = permutation(len(self), 0).take(np.arange(min(len(self), _RANGE_PROBES)))
        return are_full_range(map(self.image_bytes, ids.tolist()), self.pixel_format)

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        pixels = self.pixels(index)
        if (mask := pixels.mask) is not None and pixels.missing is not None:
            mask = no_data.ignoring(mask, pixels.missing, np.nan if mask.dtype.kind == "f" else self.ignore_index)
        stored = field_values(self.stored_fields, self.field_pixels(index, pixels, None, {}), pixels, self.pixel_format)
        return sample_of(Pixels(pixels.for_user(self.pixel_format), pixels.size, mask), stored | self.fields(index))


def is_decoded_by_us(source: object) -> bool:
    """Tell whether a source's pixels are those of its files, with no code of the user's in between."""
    methods = (getattr(type(source), name, None) for name in ("pixels", "decode"))
    return isinstance(source, ImageSource) and all(it.__module__.startswith("lightning_data_kit.") for it in methods)


def store_of(source: object) -> Store | None:
    """Return the store that a source reads, if it has one."""
    return source.store if isinstance(source, ImageSource) else None


def header_of(data: bytes) -> Header:
    """Return the header of an image file or npy array, or zeros if it is neither."""
    try:
        return read_header(io.BytesIO(data))
    except DataError:
        return Header(0, 0, 0)


def header_in(store: Store, index: int, role: str = "image") -> Header:
    """Return `header_of` a sample's file, of which as little is read as its store allows."""
    if (file := store.ranged(index, role)) is None:
        return header_of(store.read(index, role) or b"")
    return header_of_file(file)


def refuse_large_images(source: Any) -> None:
    """Refuse an image that cannot be decoded whole, if the known sizes or the headers of the longest files show one."""
    if (headers := getattr(source, "headers", None)) is not None:
        sizes = {index: headers[index] for index in np.argsort(headers[:, :2].prod(axis=1, dtype=np.int64))[-1:]}
    elif (store := store_of(source)) is not None:
        sizes, lengths = {}, store.sizes["image"]
        long = np.flatnonzero(lengths >= (0 if store.is_local else _LONG_FILE))
        for index in long[np.argsort(lengths[long])[-_LONG_FILES:]].tolist():
            with contextlib.suppress(DataError, OSError):  # which the loader reports
                sizes |= {index: header_of_file(file)} if (file := store.ranged(index, "image")) else {}
    else:
        return
    for index, (height, width, _) in sizes.items():
        try:
            check_pixel_count(int(height), int(width))
        except DataError as error:
            raise DataError(f"Could not read {describe(source, int(index))}: {error}.") from None


def why_no_image(data: bytes) -> str:
    """Say what is wrong with a file for which `header_of` gave zeros."""
    try:
        read_header(io.BytesIO(data))
    except DataError as error:
        return str(error)
    return "it changed during the scan"


def field_values(
    fields: Mapping[str, Field], decoded: Mapping[str, Pixels], first: Pixels, pixel_format: PixelFormat
) -> Sample:
    """Return decoded fields as a valid sample has them. Second images are uint8, or else float32 from 0 to 1."""
    values = {}
    for name, pixels in decoded.items():
        if not fields[name].is_image:
            values[name] = validated(fields[name], name, {name: pixels.image}, first.size)
            continue
        like, image = pixel_format.for_user(first.image[:1]), pixels.for_user(pixel_format)
        image = image if like.dtype == np.uint8 else pixel_format.as_float(image)
        image = validated(fields[name], name, {"image": like, name: image}, size_of(first.image))
        values[name] = image if size_of(first.image) == first.size else Reduced(image, pixels.size)
    return values


def sample_of(pixels: Pixels, fields: Sample) -> Sample:
    """Join the two parts of a sample."""
    return {"image": pixels.image, **({} if pixels.mask is None else {"mask": pixels.mask}), **fields}
