"""The numbers that a file stores for each pixel, such as depths. They are never converted as an image's are."""

import io

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC, decoded
from lightning_data_kit.vision.decoding import PNG_GRAY, upright
from lightning_data_kit.vision.headers import check_pixel_count, png_type, read_header, tiff_header
from lightning_data_kit.vision.no_data import with_nan
from lightning_data_kit.vision.rasters import open_picture, png_raster
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.tiff_reader import TIFF_MAGIC, TiffReader, bands_come_last


def stored_values(data: bytes, no_data_as_nan: bool = False) -> Image:
    """Decode an npy, TIFF or other image file as [H, W] or [H, W, C]. A TIFF may name a no-data value."""
    if data.startswith(NPY_MAGIC):
        values = decoded("npy", data)
        if values.dtype.kind not in "biuf" or values.ndim not in (2, 3) or not values.size:
            raise DataError(f"it is {values.dtype} {list(values.shape)}, and not numbers for each pixel")
        if values.ndim == 3 and not bands_come_last(values.shape):
            values = values.transpose(1, 2, 0)
    elif data.startswith(TIFF_MAGIC):
        header = tiff_header(tiff := TiffReader(io.BytesIO(data)))
        values = tiff.read_all(data)
        values = with_nan(values, tiff.nodata) if no_data_as_nan and tiff.nodata is not None else values
        values = upright(values, header.orientation)
    else:
        height, width, orientation = read_header(io.BytesIO(data))
        check_pixel_count(height, width)
        values = upright(_picture_values(data), orientation)
    values = values[..., 0] if values.shape[2:] == (1,) else values
    return np.ascontiguousarray(values, np.uint8 if values.dtype == bool else values.dtype.newbyteorder("="))


def _picture_values(data: bytes) -> Image:
    depth, kind = png_type(data) or (8, None)
    if depth == 16:  # Pillow would keep only the high byte of colors
        return png_raster(data).values
    try:
        picture = open_picture(io.BytesIO(data))
        values = np.array(picture)
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"it is cut short or damaged ({error})") from None
    if kind == PNG_GRAY and depth in (2, 4):  # which Pillow stretches to 255
        values //= 255 // (2**depth - 1)
    return values.astype(np.uint8, copy=False)
