"""Paths, bytes, arrays and Pillow images as the files of a store, so that they are decoded as any file is."""

import contextlib
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, redact
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.samples import as_array

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|[A-Za-z0-9+/=\s]{256,}$")


class InputStore(Store):
    """The inputs of one call. One that has several images is a dict of them by role.

    Args:
        roles: ``"image"`` and the declared fields.
        apply_exif: Whether a Pillow image is turned upright.
    """

    key = ""

    def __init__(self, inputs: Sequence[Any], roles: Sequence[str], apply_exif: bool) -> None:
        samples = [own if isinstance(own, Mapping) else {"image": own} for own in inputs]
        for sample in samples:
            if "image" not in sample or sample.keys() != samples[0].keys() or sample.keys() - set(roles):
                raise DataError(f"Each dict must have the same of {list(roles)}, and 'image', not {list(sample)}.")
        self._names = [name_of(sample["image"], index) for index, sample in enumerate(samples)]
        self._files = {role: [as_file(sample[role], apply_exif) for sample in samples] for role in samples[0]}
        self.sizes = {role: np.array(list(map(len, files))) for role, files in self._files.items()}

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def fingerprint(self) -> str:
        return ""

    @property
    def is_local(self) -> bool:
        return True

    def read(self, index: int, role: str) -> bytes | None:
        return self._files[role][index] if role in self._files else None

    def place(self, index: int) -> str:
        return self._names[index]

    def origins(self) -> list[str]:
        return []


def name_of(image: Any, index: int) -> str:
    """Return an input's path, or else its place in the list."""
    return redact(os.fspath(image)) if isinstance(image, str | os.PathLike) else f"input {index}"


def is_file(image: Any) -> bool:
    """Tell an input that is still encoded from one that is pixels."""
    if isinstance(image, np.ndarray | torch.Tensor):
        return image.ndim == 1 and image.dtype in (np.uint8, torch.uint8)
    return isinstance(image, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(image, "read")


def refuse_other_ranges(inputs: Sequence[Any]) -> None:
    """Refuse arrays whose type does not say what is white, for a model that was trained without ``value_range``."""
    for index, given in enumerate(inputs):
        image = given.get("image") if isinstance(given, Mapping) else given
        kind = str(getattr(image, "dtype", "")).removeprefix("torch.")
        if kind.startswith(("float", "bfloat", "int")):
            raise DataError(
                f"Input {index} is an array of {kind}, but the model was trained on ordinary pictures. Pass uint8 "
                "from 0 to 255, neither scaled nor normalized: the Preprocessor does that."
            )


def as_file(image: Any, apply_exif: bool = True) -> bytes:
    """Return an input's file, or else a file that holds its pixels without loss."""
    if isinstance(image, str) and _BASE64.match(image):
        raise DataError(f"A string is opened as a path or URL. Decode this one with base64.b64decode: {image[:40]}...")
    if isinstance(image, str | os.PathLike):
        location = Location.of(image)
        try:
            return location.read()
        except OSError as error:
            raise DataError(f"Could not read {location}: {redact(str(error))}") from None
    if is_file(image):
        return _content(image)
    if isinstance(image, PIL.Image.Image):
        return _unread_file(image) or _lossless(PIL.ImageOps.exif_transpose(image) if apply_exif else image)
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise DataError(f"An image must be a path, bytes, an array or a Pillow image, not a {type(image).__name__}.")
    np.save(file := io.BytesIO(), as_array(image), allow_pickle=False)
    return file.getvalue()


def _content(file: Any) -> bytes:
    """Return a buffer's bytes, or an open file's from its start, as Pillow reads it."""
    if not hasattr(file, "read"):
        return bytes(file.numpy(force=True) if isinstance(file, torch.Tensor) else file)
    with contextlib.suppress(AttributeError, OSError):  # a stream
        file.seek(0)
    return bytes(file.read())


def _unread_file(image: Any) -> bytes | None:
    """Return the file of an image that Pillow has opened but not decoded, and so cannot have changed."""
    is_unread = getattr(image, "tile", None) and image.fp is not None and not image.decoderconfig
    if not is_unread or image.tell() or image.format not in ("JPEG", "MPO", "PNG", "WEBP", "TIFF", "BMP"):
        return None
    place = image.fp.tell()
    image.fp.seek(0)
    content: bytes = image.fp.read()
    image.fp.seek(place)
    return content


def _lossless(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=0, exif=b"")
    else:
        np.save(file, as_array(image), allow_pickle=False)
    return file.getvalue()
