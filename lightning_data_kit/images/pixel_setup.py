"""What set-up learns from a few images: whether their format needs arguments, and their mean and deviation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.sources import Split, names_of
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.messages import warn, working
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import permutation
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.storage.remote import RefusedError, concurrently
from lightning_data_kit.vision.pixel_checks import PixelFormatError
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.pixels import Pixels, pixels_of_array
from lightning_data_kit.vision.resampling import Size, scaled
from lightning_data_kit.vision.sources import ImageSource, store_of

_MOST_PROBES, _MOST_PROBED_PIXELS, _PROBE_SIDE = 16, 1 << 25, 64
_ALWAYS_8_BIT = (".jpg", ".jpeg", ".webp", ".bmp")
_NEARLY_BLACK = 0.002
_MOST_FITTED, _FITTED_TOGETHER, _ENOUGH_PIXELS = 1024, 32, 1 << 26
_MOST_PIXELS_EACH = 1 << 18
_STATISTICS_FORMAT = 1
_DIGITS = 7  # so that ranks agree, in whatever order their CPUs add


def check_pixel_format(source: ImageSource, split: str) -> None:
    """Ask for ``channels`` or ``value_range`` if most of a few images need them. An ordinary 8-bit one settles it."""
    own, names = source.pixel_format, names_of(source)
    questions: dict[Any, PixelFormatError] = {}
    fine = pixel_count = 0
    is_wasted = own.value_range is not None
    for index in permutation(len(source), 0).take(np.arange(min(len(source), _MOST_PROBES))).tolist():
        if own == RGB and not pixel_count and names is not None and str(names[index]).lower().endswith(_ALWAYS_8_BIT):
            return
        try:
            pixels = source.pixels(index, _probe_size)
        except PixelFormatError as error:
            questions[index if names is None else names[index]] = error
            pixel_count += math.prod(error.found.size)
        except (DataError, OSError):  # which the loader reports, or skips
            return
        else:
            fine, pixel_count = fine + 1, pixel_count + math.prod(pixels.size)
            source.has_16_bits |= pixels.image.dtype == np.uint16
            if is_wasted:
                image = own.as_float(pixels.image)
                is_wasted = bool(image.max() < _NEARLY_BLACK or image.min() >= 1)
            if not (questions or is_wasted) and (pixels.image.dtype == np.uint8 or own.value_range):
                return
        if pixel_count > _MOST_PROBED_PIXELS and len(questions) + fine > 2:
            break
    if len(questions) > fine:
        found = first_few((f"{name}: {error.found}" for name, error in questions.items()), len(questions))
        advice = next(iter(questions.values())).advice([error.found for error in questions.values()])
        raise DataError(
            f"The images of {split} cannot be read with {own}. Of {len(questions) + fine} that were looked at, these "
            f"hold:{found}\n{advice}."
        )
    if is_wasted:
        warn(f"With {own}, the {fine} images of {split} that were looked at are all black or all white.")


def fit_statistics(subset: Split, pixel_format: PixelFormat) -> dict[str, list[float]]:
    """Return each channel's ``mean`` and ``std`` over a fixed choice of a split's images, without missing pixels.

    Args:
        pixel_format: For a source that returns arrays. One that reads files has its own.
    """
    source, store = subset.source, store_of(subset.source)
    ids = subset.ids.take(permutation(len(subset.ids), 0).take(np.arange(min(len(subset.ids), _MOST_FITTED)))).tolist()
    pixel_format = source.pixel_format if isinstance(source, ImageSource) else pixel_format
    faults: list[DataError] = []

    def sums_of(index: int) -> NDArray | None:
        try:
            if isinstance(source, ImageSource):
                return _sums(source.pixels(index), pixel_format)
            return _sums(pixels_of_array(source[index]["image"], pixel_format), pixel_format)
        except RefusedError:  # which another rank may not meet
            raise
        except DataError as error:  # the loader reports it, or skips it
            faults.append(error)
            return None

    @working("Measuring the pixels' mean and deviation")
    def fit() -> Arrays:
        found: list[NDArray] = []
        for first in range(0, len(ids), _FITTED_TOGETHER):
            some = ids[first : first + _FITTED_TOGETHER]
            with_threads = store is not None and not store.is_local
            found += [sums for sums in concurrently(sums_of, some, threads=with_threads) if sums is not None]
            if first and sum(sums[0, 0] for sums in found) >= _ENOUGH_PIXELS:
                break
        if len(counts := {sums.shape[1] for sums in found}) > 1:
            raise DataError(f"normalize='fit' needs one number of channels, but the images have {sorted(counts)}.")
        if not any(sums[0, 0] for sums in found):
            raise DataError("normalize='fit' found no training pixels to fit" + (f": {faults[0]}." if faults else "."))
        return {"sums": np.sum(found, axis=0)}

    if key := getattr(source, "cache_key", None) if isinstance(source, ImageSource) else None:
        name = derive(_STATISTICS_FORMAT, key, str(pixel_format), str(ids))
        count, total, squares = cached_arrays("pixel-statistics", f"{name:016x}", fit)["sums"]
    else:
        count, total, squares = fit()["sums"]
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0)).round(_DIGITS)
    return {"mean": mean.round(_DIGITS).tolist(), "std": np.where(std > 1e-6, std, 1).tolist()}


def _probe_size(size: Size) -> Size:
    return scaled(size, min(_PROBE_SIDE / max(size), 1))


def _sums(pixels: Pixels, pixel_format: PixelFormat) -> NDArray:
    """Return the number, sum and sum of squares of each channel's values. Of a large image, some rows stand for all."""
    step = math.prod(pixels.size) // _MOST_PIXELS_EACH | 1
    image = pixel_format.as_float(pixels.image[::step])
    values = image.reshape(-1, image.shape[2]) if pixels.missing is None else image[pixels.missing[::step] == 0]
    planes = np.ascontiguousarray(values.T, float)
    return step * np.array([np.full(len(planes), len(values)), planes.sum(axis=1), np.square(planes).sum(axis=1)])
