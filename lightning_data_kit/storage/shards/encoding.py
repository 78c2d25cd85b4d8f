"""A member's bytes and the value that they stand for, by the conventions of WebDataset. Nothing is ever pickled."""

import contextlib
import io
import json
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from lightning_data_kit.errors import DataError

NPY_MAGIC = b"\x93NUMPY"
MOST_NESTING = 100

_PICTURES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF", "tiff": "TIFF", "bmp": "BMP"}
_DEEP = ("png", "tif", "tiff")  # which can hold 16 bits
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_EXTENSIONS = {*_PICTURES, *_INTEGERS, *_TEXTS, "json", "npy"}


def decoded(field: str, data: bytes) -> Any:
    """Return a number, text, JSON value or array by the field's extension, and anything else as its bytes."""
    extension = field.rpartition(".")[2].lower()
    if extension == "json":
        return _json(data)
    if extension == "npy":
        try:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except Exception as error:  # its header is parsed as Python is, and may claim any size
            raise DataError(f"it is not a whole npy file of plain values ({error})") from None
    return int(data) if extension in _INTEGERS else data.decode() if extension in _TEXTS else data


def _json(data: bytes) -> Any:
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(data)]
        for _ in range(MOST_NESTING + 1):
            if not (nested := [item for item in level if type(item) in (list, dict)]):
                return value
            level = [inner for item in nested for inner in (item.values() if type(item) is dict else item)]
    raise DataError(f"it is nested more than {MOST_NESTING} levels deep")


def members_of(sample: Any) -> dict[str, bytes | Path]:
    """Return the content of each of a sample's members, by field. Files and bytes stay as they are."""
    if isinstance(sample, tuple | list) and len(sample) == 2:
        is_label = not isinstance(sample[1], str | bytes | os.PathLike) and not np.ndim(sample[1])
        sample = {"image": sample[0], "label" if is_label else "mask": sample[1]}
    if not isinstance(sample, Mapping):
        raise DataError(f"it must be a dict, an (image, mask) or an (image, label), not a {type(sample).__name__}")
    members = dict(_member(name, value) for name, value in sample.items() if name[:2] != "__" and value is not None)
    if not members:
        raise DataError("it is empty")
    return members


def _member(name: str, value: Any) -> tuple[str, bytes | Path]:
    extension = name.rpartition(".")[2].lower()
    is_picture = name in ("image", "mask") or extension in _PICTURES
    if isinstance(value, os.PathLike) or (isinstance(value, str) and is_picture):
        value = Path(value)
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        is_planar = is_picture and array.ndim == 3 and not isinstance(value, np.ndarray)  # a tensor is CHW
        value = array.transpose(1, 2, 0) if is_planar else array if array.ndim else array.item()
    if "." in name or extension in _EXTENSIONS:
        return name, _content(value, extension, keeps_depth="mask" not in name)
    extension = _extension_for(value, is_picture)
    if name == "image" and isinstance(value, np.ndarray) and value.dtype != np.uint8:
        raise DataError(f"its image must be uint8, not {value.dtype}")
    is_bare = (name == "image" and extension != "npy") or (name, extension) == ("label", "cls")  # as is customary
    return extension if is_bare else f"{name}.{extension}", _content(value, extension)


def _extension_for(value: Any, is_picture: bool) -> str:
    if isinstance(value, Path):
        return value.suffix[1:].lower().replace("jpeg", "jpg") or "bin"
    if isinstance(value, bytes) and is_picture:
        return "npy" if value.startswith(NPY_MAGIC) else _format_of(value)
    if isinstance(value, np.ndarray):
        fits = value.dtype == np.uint8 and value.ndim > 1 and value.shape[2:] in ((), (1,), (3,), (4,))
        return "png" if is_picture and (fits or (value.ndim == 2 and _fits_16_bits(value))) else "npy"
    kinds = {PIL.Image.Image: "png", bytes: "bin", str: "txt", numbers.Integral: "cls"}
    return next((extension for kind, extension in kinds.items() if isinstance(value, kind)), "json")


def _format_of(picture: bytes) -> str:
    found = PIL.Image.open(io.BytesIO(picture), formats=sorted(set(_PICTURES.values()))).format
    return next((extension for extension, name in _PICTURES.items() if name == found), "jpg")  # or its variant, MPO


def _fits_16_bits(array: np.ndarray) -> bool:
    return bool(array.dtype.kind in "biu" and array.min() >= 0 and array.max() < 1 << 16)


def _content(value: Any, extension: str, keeps_depth: bool = False) -> bytes | Path:
    if isinstance(value, bytes | Path):
        return value
    out = io.BytesIO()
    if extension in _PICTURES:
        if isinstance(value, np.ndarray):
            value = value[..., 0] if value.shape[2:] == (1,) else value
            if not _fits_16_bits(value):
                raise DataError(f"{value.dtype} values from {value.min()} to {value.max()} do not fit a {extension}")
            # In 8 bits, a dark frame of a 16-bit dataset would be read as a bright one.
            is_deep = keeps_depth and value.dtype.type is np.uint16 and value.ndim == 2 and extension in _DEEP
            value = PIL.Image.fromarray(value.astype(np.uint16 if is_deep or value.max() > 255 else np.uint8))
        value.save(out, _PICTURES[extension], quality=95, lossless=True)
    elif extension == "npy":
        np.save(out, value, allow_pickle=False)
    elif extension == "json":
        out.write(json.dumps(value, default=lambda array: array.tolist()).encode())
    elif isinstance(value, str | numbers.Integral):
        out.write((value if isinstance(value, str) else str(int(value))).encode())
    else:
        raise DataError(f"a {type(value).__name__} cannot be written as {extension!r}: encode it to bytes first")
    return out.getvalue()
