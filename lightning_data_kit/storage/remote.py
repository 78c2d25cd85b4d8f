"""Requests to file systems that may fail or hang: time-outs, bounded retries, and many at once."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, redact

ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds; it doubles with each attempt
TIMEOUT = 60.0
CONCURRENCY = 32

_TRY_LATER = (408, 429)
_JITTER = random.SystemRandom()  # keeps ranks from retrying in step, and leaves the global generator alone

T = TypeVar("T")
R = TypeVar("R")


class RefusedError(DataError):
    """The file is not there, has changed, or may not be read. Asking again would not help."""


def ask(location: Location, method: str, *arguments: Any, name: str = "", **options: Any) -> Any:
    """Call a method of a file's file system on its path, once, with a time-out where it has requests to time."""
    fs = location.connect()[0]
    limit = {"timeout": TIMEOUT} if fs.async_impl else {}
    return getattr(fs, method)(location.path(name), *arguments, **{**limit, **options})


def with_retries(location: Location, request: Callable[[], T]) -> T:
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
            if attempt == ATTEMPTS or location.is_local:
                raise DataError(f"Could not read {location} in {attempt} attempts ({told}).") from None
        time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * _JITTER.uniform(0.5, 1))
        attempt += 1


def concurrently(function: Callable[[T], R], items: Iterable[T], threads: bool = True) -> Iterator[R]:
    """Like ``map``, with many calls waiting at once if ``threads`` is set. The first failure cancels the rest."""
    pool = ThreadPoolExecutor(CONCURRENCY)
    try:
        yield from (pool.map if threads else map)(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_refusal(error: BaseException | None) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return 400 <= status < 500 and status not in _TRY_LATER
    return isinstance(error, FileNotFoundError | PermissionError) or "Credentials" in type(error).__name__
