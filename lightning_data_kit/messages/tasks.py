"""Progress of work that takes long: a bar in a terminal or a notebook, and now and then a line in a log file.

A thread draws it, so that one long call shows too. Of tasks inside each other, the innermost long one is shown.
"""

import contextlib
import math
import multiprocessing
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from lightning_data_kit.messages.logs import inform, is_informing, status_line

QUIET_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
SECONDS_BETWEEN_LINES = 30.0
SECONDS_BETWEEN_FRAMES = 0.2

T = TypeVar("T")


def progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "it") -> Iterator[T]:
    """Yield the items, and show how far they have come if that takes long."""
    with working(title, len(items) if total is None and isinstance(items, Sized) else total, unit) as advance:
        for item in items:
            yield item
            advance(1)


@contextlib.contextmanager
def working(title: str, total: int | None = None, unit: str = "it") -> Iterator[Callable[[int], None]]:
    """Show that a block is at work if it takes long. It may call the yielded function with each amount done."""
    task = _Task(title, total, unit)
    if is_informing() and not multiprocessing.current_process().daemon:  # a loader's workers are daemons
        _display.add(task)
    try:
        yield task.advance
    finally:
        _display.remove(task)


@dataclass(eq=False)
class _Task:
    title: str
    total: int | None
    unit: str
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    thread: int = field(default_factory=threading.get_ident)

    def advance(self, amount: int) -> None:
        self.done += amount

    def line(self, width: int | None) -> str:
        """Describe the task, with a bar if it has a width to fill."""
        elapsed = time.monotonic() - self.started
        title = "".join(filter(str.isprintable, self.title))
        if not (self.done or self.total):
            return f"{title} [{tqdm.format_interval(elapsed)}]"[:width]
        style = {"unit": self.unit, "unit_scale": self.unit == "B" or max(self.done, self.total or 0) >= 100_000}
        return str(tqdm.format_meter(self.done, self.total, elapsed, width or 0, title, True, **style))


class _Display:
    """The running tasks, and the thread that lives as long as there are any."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._tasks: list[_Task] = []
        self._finished = threading.Event()

    def add(self, task: _Task) -> None:
        with self.lock:
            if not self._tasks:
                self._finished = threading.Event()
                threading.Thread(target=self._show, args=(self._finished,), name="progress", daemon=True).start()
            self._tasks.append(task)

    def remove(self, task: _Task) -> None:
        """End a task and those inside it, whose iterators a traceback may keep alive."""
        with self.lock:
            if task in self._tasks:
                inside = self._tasks[self._tasks.index(task) :]
                self._tasks = [each for each in self._tasks if each not in inside or each.thread != task.thread]
                if not self._tasks:
                    self._finished.set()
                    status_line.show("")

    def _show(self, finished: threading.Event) -> None:
        last_line = -math.inf
        while not finished.wait(SECONDS_BETWEEN_FRAMES):
            with self.lock, contextlib.suppress(OSError, ValueError):  # the output may have been closed
                now = time.monotonic()
                long = [task for task in self._tasks if now - task.started >= QUIET_SECONDS]
                if _can_redraw():
                    status_line.show(long[-1].line(shutil.get_terminal_size().columns - 1) if long else "")
                elif long and now - last_line >= SECONDS_BETWEEN_LINES:
                    counted = [task for task in self._tasks if task.done or task.total]
                    last_line = now
                    inform((counted or long)[-1].line(None))


def _can_redraw() -> bool:
    """Tell whether standard error is a terminal or a notebook's cell."""
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


_display = _Display()
if sys.platform != "win32":  # a child must not inherit a stream that the thread is writing to
    os.register_at_fork(
        before=lambda: _display.lock.acquire(),
        after_in_parent=lambda: _display.lock.release(),
        after_in_child=_display.reset,
    )
