"""Objects in a file whose arrays are mapped, so that a machine's processes share them.

A file is a run of arrays, then JSON that describes the objects, then the JSON's place and a checksum. It names no code:
an object is made only of a class that the reader lists, by setting its attributes.
"""

import functools
import io
import math
import mmap
import os
import struct
import sys
import weakref
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Self

import cloudpickle
import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.storage.posix import DupFd, pread

_FOOTER = struct.Struct("<QI")  # where the JSON starts, and the checksum of all before the footer
_ALIGNMENT, _AT_ONCE = 64, 1 << 20
_SHARED_FROM = 1 << 14  # bytes of an array, below which a worker gets a copy
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_PLAIN = (type(None), bool, int, str)

_open: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()


class UnstorableError(Exception):
    """A value is of a type that a snapshot cannot hold."""


def write(path: Path, values: dict[str, Any], classes: Iterable[type], given: Sequence[object] = ()) -> None:
    """Write plain values, NumPy and Arrow arrays, Arrow tables, and objects of some classes.

    Args:
        given: Objects that are only referred to, such as credentials. The reader gives its own in their places.
    """
    with path.open("wb") as file:
        writer = _Writer(file, set(classes), given)
        try:
            text = msgspec.json.encode({name: writer.node(value) for name, value in values.items()})
        except UnicodeError as error:  # a file's name that is not text
            raise UnstorableError(str(error)) from None
        file.write(_FOOTER.pack(writer.append(text)[0], writer.checksum))


class _Writer:
    def __init__(self, file: IO[bytes], classes: set[type], given: Sequence[object]) -> None:
        self._file, self._classes, self.checksum = file, classes, 0
        self._given = {id(value): place for place, value in enumerate(given)}

    def append(self, content: Any) -> tuple[int, int]:
        for part in (bytes(-self._file.tell() % _ALIGNMENT), content):
            start, self.checksum = self._file.tell(), zlib.crc32(part, self.checksum)
            self._file.write(part)
        return start, self._file.tell()

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if id(value) in self._given:
            return ["given", self._given[id(value)]]
        if kind in _CONTAINERS.values():
            return [kind.__name__, list(map(self.node, value))]
        if kind is dict:
            return ["dict", [[self.node(key), self.node(item)] for key, item in value.items()]]
        if kind is np.ndarray and value.dtype.kind == "T":
            return ["strings", value.tolist()]
        if kind is np.ndarray and value.dtype.kind in "biufU":
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return ["array", *self.append(content.data), value.dtype.str, value.shape]
        if isinstance(value, pa.Array):
            return ["column", self.node(pa.table([value], ["values"]))]
        if kind is pa.Table:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), value.schema) as stream:
                stream.write_table(value)
            return ["table", *self.append(sink.getvalue())]
        if kind in self._classes:
            return ["object", kind.__qualname__, self.node(value.__getstate__() or {})]
        raise UnstorableError(kind.__qualname__)


class Snapshot(mmap.mmap):
    """A mapped file, which outlasts its name. A write to one of its arrays changes only this process's copy."""

    def __new__(cls, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_COPY)

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._address = np.frombuffer(self, np.uint8).ctypes.data
        self._nodes: dict[str, Any] = {}
        _open.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (DupFd(self._descriptor),)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Map a file, or raise an ``OSError`` or a ``ValueError`` unless it is whole."""
        with path.open("rb") as file:
            snapshot = cls(file.fileno())
            if (end := len(snapshot) - _FOOTER.size) < 0:
                raise ValueError(f"{path} is cut short")
            start, checksum = _FOOTER.unpack(snapshot[end:])
            found, buffer = 0, memoryview(bytearray(_AT_ONCE))
            for at in range(0, end, _AT_ONCE):  # not through the map, whose pages would count as this process's
                found = zlib.crc32(buffer[: file.readinto(buffer[: end - at])], found)
        if found != checksum:
            raise ValueError(f"{path} is damaged")
        snapshot._nodes = msgspec.json.decode(snapshot[start:end], type=dict[str, msgspec.Raw])
        return snapshot

    def value(self, name: str, classes: Iterable[type] = (), given: Sequence[object] = ()) -> Any:
        """Return one of the values that were written. It can be taken once."""
        return self._made(msgspec.json.decode(self._nodes.pop(name)), {it.__qualname__: it for it in classes}, given)

    def place_of(self, address: int, size: int) -> int | None:
        """Return where in the file some memory lies, if it does and has not been written to."""
        if not 0 <= (start := address - self._address) <= len(self) - size:
            return None
        spans = ((at, min(_AT_ONCE, start + size - at)) for at in range(start, start + size, _AT_ONCE))
        return start if all(pread(self._descriptor, n, at) == self[at : at + n] for at, n in spans) else None

    def _made(self, node: Any, classes: dict[str, type], given: Sequence[object]) -> Any:
        made = functools.partial(self._made, classes=classes, given=given)
        match node:
            case ["given", place]:
                return given[place]
            case ["list" | "tuple" | "set" as kind, items]:
                return _CONTAINERS[kind](map(made, items))
            case ["dict", pairs]:
                return {made(key): made(item) for key, item in pairs}
            case ["strings", items]:
                return np.array(items, np.dtypes.StringDType())
            case ["array", start, _, dtype, shape]:
                return _array(self, start, dtype, shape)
            case ["column", table]:
                column = made(table).column(0)
                return column.chunk(0) if column.num_chunks else column.combine_chunks()
            case ["table", start, stop]:
                return pa.ipc.open_stream(_buffer(self, start, stop - start)).read_all()
            case ["object", name, state] if name in classes:
                instance: object = object.__new__(classes[name])
                vars(instance).update(made(state))
                return instance
            case list():
                raise ValueError(f"a snapshot cannot hold {node[:2]}")
        return node


def dumps_for_worker(value: Any) -> bytes:
    """Pickle by cloudpickle for a process that is being spawned. It maps what lies in a snapshot, and gets no copy."""
    with io.BytesIO() as file:
        _WorkerPickler(file).dump(value)
        return file.getvalue()


class _WorkerPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.flags.c_contiguous:
            if found := _find(value.ctypes.data, value.nbytes):
                return _array, (*found, value.dtype.str, value.shape)
        elif isinstance(value, pa.Buffer) and (found := _find(value.address, value.size)):
            return _buffer, (*found, value.size)
        return super().reducer_override(value)


def _find(address: int, size: int) -> tuple[Snapshot, int] | None:
    for snapshot in list(_open) if size >= _SHARED_FROM and sys.platform != "win32" else ():
        if (start := snapshot.place_of(address, size)) is not None:
            return snapshot, start
    return None


def _array(snapshot: Snapshot, start: int, dtype: str, shape: Sequence[int]) -> NDArray:
    return np.frombuffer(snapshot, dtype, math.prod(shape), start).reshape(shape)


def _buffer(snapshot: Snapshot, start: int, size: int) -> pa.Buffer:
    return pa.py_buffer(snapshot).slice(start, size)


def _reopened(handle: Any) -> Snapshot:
    with os.fdopen(handle.detach(), "rb") as file:
        return Snapshot(file.fileno())
