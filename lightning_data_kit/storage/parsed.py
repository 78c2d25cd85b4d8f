"""Parse a dataset once a machine. Other ranks and later runs map the result for as long as no file of it changes."""

import contextlib
import functools
import gc
import hashlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from filelock import FileLock, Timeout

from lightning_data_kit.messages import working
from lightning_data_kit.storage import snapshots, stamps, watching
from lightning_data_kit.storage.cache import Cache, atomic
from lightning_data_kit.storage.files import Location, paths_in
from lightning_data_kit.storage.housekeeping import remove
from lightning_data_kit.storage.room import Room
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.urls import redact

MOST_BYTES = 16 << 30
"""What all entries may take, and at most half of their disk's room. The least recently used give way."""

_PARSERS = ("numpy", "pyarrow", "pandas", "msgspec", "pillow", "tifffile", "pyyaml", "clevercsv", "python-calamine")

T = TypeVar("T")
Questions = Mapping[str, Callable[..., Any]]


def parsed_once(
    cache: Cache,
    data: Any,
    arguments: object,
    parse: Callable[..., T],
    classes: Collection[type] = (),
    questions: Questions | None = None,
    storage_options: dict[str, Any] | None = None,
) -> T:
    """Return what ``parse`` does, from the cache if none of the files and folders that it looked at has changed.

    One process parses while the others wait. Errors are not kept, nor is anything read from memory.

    Args:
        data: The paths or URLs to read, or a `Store`, which goes by its ``catalog_key`` and not by its files.
        arguments: Its ``repr`` has all else that the result depends on.
        classes: Those of the objects in the result. See `snapshots.write`.
        questions: Functions that ``parse`` gets as keywords, to learn what neither files nor arguments say. They are
            asked again each time, and other answers mean another result.
        storage_options: Those that ``parse`` opens URLs with. They are never written to the cache.
    """
    questions, store = questions or {}, data if isinstance(data, Store) else None
    name = [(os.fspath(path), Location.of(path).url) for path in paths_in(data)] if store is None else store.catalog_key
    if not (cache.enabled and name) or redact(repr(name)) != repr(name):  # a signature is new in each run
        return parse(**questions)
    key = hashlib.sha256(repr((name, arguments)).encode()).hexdigest()[:32]
    try:
        path = cache.folder("datasets") / f"{key}.arrays"
    except OSError:
        return parse(**questions)
    entry = _CacheEntry(path, (*classes, Location), questions, storage_options or {}, store)
    with contextlib.ExitStack() as held:
        found: list[T] = entry.wait_for_turn(held)
        return found[0] if found else entry.build(parse, held.close)


@dataclass
class _CacheEntry:
    """One dataset's file. A value comes in a list, which is empty if there is none."""

    _path: Path
    _classes: Collection[type]
    _questions: Questions
    _options: dict[str, Any]
    _store: Store | None

    @property
    def _given(self) -> tuple[object, ...]:
        return self._options, self._store

    def wait_for_turn(self, held: contextlib.ExitStack) -> list[Any]:
        """Return the value, or else take the lock. Ranks check the files at the same time, outside it.

        Those that have waited in vain go on together, or each in turn would find that it cannot keep its result.
        """
        seen, lock = self._state(), FileLock(self._path.with_suffix(".lock"), thread_local=False)
        if found := self._current():
            return found
        with contextlib.suppress(OSError, NotImplementedError):  # a file system without room, or without locks
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                with working("Waiting for another process to read the data"), lock:
                    pass
        if self._state() == seen:
            return []
        held.close()
        return self._current()

    def build(self, parse: Callable[..., T], unlock: Callable[[], None]) -> T:
        """Parse, and return the mapped result if it can be kept."""
        watch, answers = watching.Watch(unlock, stamps.stamp_of if self._store is None else None, self._options), []

        def ask(name: str, *arguments: Any) -> Any:
            with watching.reporting_to(None):
                answers.append((name, arguments, answer := self._questions[name](*arguments)))
            return answer

        with watching.reporting_to(watch), _without_collections():
            value = parse(**{name: functools.partial(ask, name) for name in self._questions})
        with contextlib.suppress(OSError, ValueError, snapshots.UnstorableError):
            if watch.is_complete:
                value = self._saved({"code": _code(), "stamps": watch.stamps, "answers": answers, "value": value})
                pa.default_memory_pool().release_unused()
        return value

    def _state(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            return (status := self._path.stat()).st_ino, status.st_size
        return None

    def _current(self) -> list[Any]:
        try:
            snapshot = snapshots.Snapshot.open(self._path)
            if snapshot.value("code") != _code():
                return []
            stamped, answers, value = (
                snapshot.value(name, self._classes, self._given) for name in ("stamps", "answers", "value")
            )
        except (OSError, ValueError, KeyError):
            return []
        if not stamps.are_unchanged(stamped, self._options):
            return []
        with contextlib.suppress(OSError):
            os.utime(self._path)  # eviction goes by the last use
        return [value] if all(self._questions[name](*given) == answer for name, given, answer in answers) else []

    def _saved(self, values: dict[str, Any]) -> Any:
        path = self._path
        for remains in path.parent.glob(f".{path.name}.*"):  # of a killed process
            remove(remains)
        room = Room(path.parent, "datasets", time.time(), MOST_BYTES)
        with atomic(path) as temporary:
            snapshots.write(temporary, values, self._classes, self._given)
            os.utime(temporary)
            if room.free_up() < 0:
                raise OSError("the cache has no room")
            snapshot = snapshots.Snapshot.open(temporary)
        return snapshot.value("value", self._classes, self._given)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A parse makes several objects for each file and keeps them, so looking for garbage is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _version(distribution: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # it has another name, as Pillow-SIMD does
        return importlib.metadata.version(distribution)
    return None


@functools.cache
def _code() -> str:
    """Return what changes with this package's source, and with the versions of Python and the parsers."""
    state = hashlib.sha256(repr((sys.version, list(map(_version, _PARSERS)))).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        state.update(path.read_bytes())
    return state.hexdigest()
