"""Requests to file systems that may fail or hang: time-outs, bounded retries, and many at once."""

import contextlib
import random
import re
import ssl
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import watching
from lightning_data_kit.storage.urls import redact

ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds; it doubles with each attempt
TIMEOUT = 60.0  # seconds without a byte, however long the whole takes
CONCURRENCY = 32

_TRY_LATER = (408, 429)
_PERMANENT = (IsADirectoryError, NotImplementedError, TypeError, ssl.SSLCertVerificationError)  # TypeError: an option
# These come without a status, or with 400. gcsfs turns a 403 into OSError("Forbidden: ..."), and a 400 into ValueError.
_CREDENTIALS = re.compile(
    r"^(\w*(Credential|Token|Authentication|SSO)\w*|RefreshError|OSError: Forbidden):"
    r"|\((ExpiredToken|InvalidToken|TokenRefreshRequired)\)|refreshing credentials|token is either not valid"
)
_BAD_REQUEST = ("ValueError: Bad Request", "ValueError: Bucket is requester pays", "ParamValidationError")
_JITTER = random.SystemRandom()  # keeps ranks from retrying in step, and leaves the global generator alone

T = TypeVar("T")
R = TypeVar("R")


class RequestTarget(Protocol):
    """The file or folder that a request is for. It prints without credentials."""

    url: str

    @property
    def is_worth_retrying(self) -> bool:
        """Whether a failure may be temporary."""

    def connect(self) -> tuple[Any, str]:
        """Return the file system and the path inside it."""


class _Thread(threading.local):
    abandoned = threading.Event()  # set once nobody waits for this thread's requests


_THREAD = _Thread()


class RefusedError(DataError):
    """The file is not there, has changed, or may not be read. Asking again would not help."""


class MissingError(RefusedError):
    """The store has answered that nothing is there."""


class DeniedError(RefusedError):
    """The store wants other credentials. Whether anything is there is not known."""


def ask(location: RequestTarget, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method of a file's file system on its path, `with_retries`."""
    fs, path = location.connect()
    return with_retries(location, lambda: getattr(fs, method)(path, *arguments, **options))


def with_retries(location: RequestTarget, request: Callable[[], T]) -> T:
    """Return a request's result, making it again after a growing pause while it fails in a way that may pass."""
    attempt = 1
    while True:
        try:
            return request()
        except DataError:
            raise
        except Exception as error:
            if refused := refusal(location, error):
                raise refused from None
            if not location.is_worth_retrying:
                raise DataError(f"Could not read {location} ({_error_text(error)}).") from None
            pause = FIRST_PAUSE * 2 ** (attempt - 1) * _JITTER.uniform(0.5, 1)
            if attempt == ATTEMPTS or _THREAD.abandoned.wait(pause):
                raise DataError(f"Could not read {location} in {attempt} attempts ({_error_text(error)}).") from None
        attempt += 1


def refusal(location: RequestTarget, error: BaseException) -> RefusedError | None:
    """Return what to raise for a client's error, or ``None`` if asking again may help."""
    status, text = _status(error) or _status(error.__cause__), _error_text(error)
    if status >= 500 or status in _TRY_LATER or "RequestTimeout" in text:  # the last is a 400 from S3
        return None
    if status in (404, 410) or (not status and isinstance(error, FileNotFoundError | NotADirectoryError)):
        return MissingError(f"{location} does not exist ({text}).")
    if status in (401, 403) or isinstance(error, PermissionError) or _CREDENTIALS.search(text):
        advice = "The credentials are missing, refused or expired: renew them, or pass others in storage_options."
        return DeniedError(f"{location} may not be read ({text}).{f' {advice}' * ('://' in location.url)}")
    if status >= 400 or isinstance(error, _PERMANENT) or text.startswith(_BAD_REQUEST):
        return RefusedError(f"{location} cannot be read ({text}).")
    return None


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
        yield from pool.map(watching.for_other_threads(function), items) if threads else map(function, items)


def _status(error: BaseException | None) -> int:
    """Return the HTTP status in an error of aiohttp, gcsfs, Azure, requests or botocore, or else 0."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    found = [getattr(it, name, None) for it in (error, response) for name in ("status", "status_code")]
    if type(error).__name__ == "HttpError":  # gcsfs's; aiohttp gives a cut body the code 400
        found.append(getattr(error, "code", None))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), 0)


def _error_text(error: BaseException) -> str:
    """Quote an error, or the server's own where fsspec has put a vaguer one in front of it."""
    error = error.__cause__ if error.__cause__ and _status(error.__cause__) else error
    return redact(f"{type(error).__name__}: {str(error) or 'no answer'}")
