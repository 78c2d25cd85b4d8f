"""Requests to file systems that may fail or hang: time-outs, bounded retries, and many at once."""

import contextlib
import random
import sys
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.addresses import Address, redact

ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds; it doubles with each attempt
TIMEOUT = 60.0
CONCURRENCY = 32

_TRY_LATER = (408, 429)
_LASTING = (FileNotFoundError, PermissionError, zipfile.BadZipFile, zlib.error)
_JITTER = random.SystemRandom()  # keeps ranks from retrying in step, and leaves the global generator alone

T = TypeVar("T")
R = TypeVar("R")


class _Thread(threading.local):
    abandoned = threading.Event()  # set once nobody waits for this thread's requests


_THREAD = _Thread()


class RefusedError(DataError):
    """The file is not there, has changed, or may not be read. Asking again would not help."""


def ask(location: Address, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method of a file's file system on its path, once, with a time-out where it has requests to time."""
    fs = location.connect()[0]
    limit = {"timeout": TIMEOUT} if fs.async_impl else {}
    return getattr(fs, method)(location.path(), *arguments, **limit, **options)


def with_retries(location: Address, request: Callable[[], T]) -> T:
    """Return a request's result, making it again after a growing pause while it fails in a way that may pass."""
    location.connect()  # an unknown protocol or option is no passing fault
    attempt = 1
    while True:
        try:
            return request()
        except DataError:
            raise
        except Exception as error:
            cause = error.__cause__ if hasattr(error.__cause__, "status") else error  # fsspec calls a 503 "not found"
            told = redact(f"{type(cause).__name__}: {cause}")
            if _is_refusal(cause):
                raise RefusedError(f"{location} does not exist or may not be read ({told}).") from None
            pause = FIRST_PAUSE * 2 ** (attempt - 1) * _JITTER.uniform(0.5, 1)
            if attempt == ATTEMPTS or location.is_local or _THREAD.abandoned.wait(pause):
                raise DataError(f"Could not read {location} in {attempt} attempts ({told}).") from None
        attempt += 1


@contextlib.contextmanager
def request_pool(threads: int = CONCURRENCY) -> Iterator[ThreadPoolExecutor]:
    """Yield threads that give up their retries when the block ends. Python would wait for them before it exits."""
    abandoned = threading.Event()
    pool = ThreadPoolExecutor(threads, "request", setattr, (_THREAD, "abandoned", abandoned))
    try:
        yield pool
    finally:
        abandoned.set()
        if not sys.is_finalizing():  # by then its threads have ended, and its module may be gone
            pool.shutdown(wait=False, cancel_futures=True)


def concurrently(function: Callable[[T], R], items: Iterable[T], threads: bool = True) -> Iterator[R]:
    """Like ``map``, with many calls waiting at once if ``threads`` is set. The first failure cancels the rest."""
    with request_pool() as pool:
        yield from (pool.map if threads else map)(function, items)


def _is_refusal(error: BaseException | None) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return 400 <= status < 500 and status not in _TRY_LATER
    return isinstance(error, _LASTING) or "Credentials" in type(error).__name__
