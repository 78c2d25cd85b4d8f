"""Summaries and warnings, through the standard ``logging`` and ``warnings``."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from lightning_utilities.core import rank_zero

log = logging.getLogger("lightning_data_kit")
"""Takes what any rank has to report. `inform` is for what all ranks would say alike."""

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")


class _StatusLine:
    """The last line of standard error, which is written over."""

    def __init__(self) -> None:
        self._text = ""

    def show(self, text: str) -> None:
        """Replace the line. An empty text leaves it free for other output."""
        if text != self._text:
            print("\r" + text.ljust(len(self._text)), end="" if text else "\r", file=sys.stderr, flush=True)
            self._text = text


status_line = _StatusLine()


class _UnlessConfigured(logging.Handler):
    """Writes to standard error as long as the program has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        status_line.show("")
        has_other = len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers)
        if not has_other:
            logging.StreamHandler().emit(record)


log.addHandler(_UnlessConfigured())


def inform(text: str) -> None:
    """Log a summary on the first rank."""
    if is_informing():
        file, line, function, _ = log.findCaller(stacklevel=2)
        log.handle(log.makeRecord(log.name, logging.INFO, file, line, text, (), None, function))


def warn(text: str) -> None:
    """Give a ``UserWarning`` on the first rank."""
    if _rank() == 0:
        status_line.show("")
        warnings.warn(text, stacklevel=2)


def is_informing() -> bool:
    """Tell whether this process shows summaries and progress. Until our logger has a level, Lightning's decide."""
    level = log.level or _lightning_level()
    return _rank() == 0 and log.manager.disable < logging.INFO and level <= logging.INFO


def passes_lightning_levels(record: logging.LogRecord) -> bool:
    """Tell whether a message of Lightning's is to show, whichever of its packages the user has quieted."""
    return record.levelno < logging.INFO or record.levelno >= _lightning_level()


@contextlib.contextmanager
def keeping_loggers() -> Iterator[None]:
    """Undo what importing a Lightning package does: it resets its level, and takes the other package's messages."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LIGHTNING_PACKAGES) if logger.level}
    is_taken = rank_zero.log.name != rank_zero.__name__
    shared = {name: getattr(rank_zero, name) for name in ("log", "rank_zero_deprecation_category") if is_taken}
    yield
    vars(rank_zero).update(shared)
    for logger, level in levels.items():
        logger.setLevel(level)


def _lightning_level() -> int:
    """Return the level of the quieter of Lightning's two packages."""
    return max(map(_level_of, _LIGHTNING_PACKAGES))


def _level_of(package: str) -> int:
    """Return the level of a Lightning package's own summaries, which the root logger has no say in."""
    names = (f"{package}.utilities.rank_zero", f"{package}.utilities", package)
    return next(filter(None, (logging.getLogger(name).level for name in names)), logging.INFO)


def _rank() -> int:
    """Return the process group's rank, else the one that Lightning has worked out, else the launcher's."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    launched = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), 0)
    return int(getattr(rank_zero.rank_zero_only, "rank", launched))
