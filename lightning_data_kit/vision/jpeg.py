"""Decode a JPEG at no more than the size that is needed, and no further down than is shown."""

import operator

import numpy as np
import simplejpeg

from lightning_data_kit.vision.resampling import Image, Size, scaled

MAGIC = b"\xff\xd8"

_END = b"\xff\xd9"
_BLOCK = 8
# By a frame's marker, how many rows above a lowered height come out differently, at full size and for each step.
# Color is interpolated from the next row, and a progressive file that lacks detail is smoothed over two rows of MCUs.
_UNSURE_ROWS = {0xC0: (0, 2), 0xC1: (0, 2), 0xC2: (96, 2)}
_START_OF_SCAN = 0xDA


def ended(data: bytes) -> bytes:
    """Add the end marker, which some writers leave out. A file that lacks pixels is still refused."""
    return data if data.endswith(_END) else data + _END


def step_for(size: Size, target: Size) -> int:
    """Return the greatest of 1, 2, 4 and 8 by which an image can be shrunk and still cover the target."""
    if 2 * target[0] > size[0] + 1:
        return 1
    return next((step for step in (8, 4, 2) if all(map(operator.ge, scaled(size, 1 / step), target))), 1)


def reduced(size: Size, step: int) -> Size:
    """Return the size that the decoder gives at a step."""
    return -(-size[0] // step), -(-size[1] // step)


def decode_whole(data: bytes, size: Size, step: int) -> Image:
    """Return RGB at the `reduced` size.

    Raises:
        ValueError: If the file is damaged, or odd in any way.
    """
    image: Image = simplejpeg.decode_jpeg(data, **_least_size(size, step))
    return image


def decode_top(data: bytes, size: Size, step: int, rows: int) -> Image:
    """Return what `decode_whole` does, but with anything at all below so many rows.

    Decoding takes time in proportion to the rows, and stops at the height that the header gives. The decoder then
    complains of the data that is left, so it is told to ignore faults. Only a call for all rows notices damage.
    """
    if (rows + 1) * step >= size[0] or (frame := _frame_start(data)) is None:
        return decode_whole(data, size, step)
    at_full_size, for_each_step = _UNSURE_ROWS[data[frame + 1]]
    height = (rows + for_each_step) * step + at_full_size
    if (height := height + -height % _BLOCK) >= size[0]:
        return decode_whole(data, size, step)
    lowered = bytearray(data)
    lowered[frame + 5 : frame + 7] = height.to_bytes(2)
    image = np.empty((*reduced(size, step), 3), np.uint8)
    simplejpeg.decode_jpeg(lowered, **_least_size((height, size[1]), step), buffer=image.reshape(-1), strict=False)
    return image


def _least_size(size: Size, step: int) -> dict[str, int]:
    height, width = reduced(size, step)
    return {"min_height": height, "min_width": width} if step > 1 else {}


def _frame_start(data: bytes) -> int | None:
    """Find the header of a Huffman-coded frame, past any thumbnail's."""
    at = len(MAGIC)
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] in _UNSURE_ROWS:
            return at
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
