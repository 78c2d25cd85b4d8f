"""How a worker process starts and ends, by any of Python's start methods."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

from lightning_data_kit.errors import DataError

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5
_DEATH_SECONDS = 1


class Flag:
    """An Event without its lock. A worker killed while it held that would hang the loader."""

    def __init__(self) -> None:
        self._shared = multiprocessing.RawValue("b", 0)

    def set(self) -> None:
        self._shared.value = 1

    def is_set(self) -> bool:
        return bool(self._shared.value)


class WorkerProcess(multiprocessing.Process):
    """A process that can outlast a scheduler's SIGTERM, and whose death at the start hangs nothing.

    Python writes a spawned process's arguments to a pipe, and waits for ever if they fill it and the process dies
    first. Here they follow on a pipe of their own.

    Attributes:
        has_started: Set once the process has imported the main module.
    """

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.has_started, self._must_end = Flag(), Flag()
        self._call: Any = target, args
        self._pickled: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # Now, because locks and descriptors can be pickled only while a process is being spawned.
        self._pickled = bytes(ForkingPickler.dumps((self.has_started, self._must_end, self._call)))
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        kept_here = ("has_started", "_must_end", "_call", "_pickled", "_writer")
        return {**vars(self), **dict.fromkeys(kept_here)}

    def start(self) -> None:
        try:
            super().start()
        except (EOFError, ConnectionError) as error:  # of a fork server, which imports the main module too
            raise _failed_start() from error
        # At exit, Python signals its daemons without calling `terminate`, and then waits for them.
        Finalize(self, self._must_end.set, exitpriority=0)
        self._call = None
        if self._pickled is None:
            return
        self._reader.close()
        (sender := threading.Thread(target=self._send, daemon=True)).start()
        while sender.is_alive() and self.is_alive():
            sender.join(_POLL_SECONDS)
        if self._pickled is not None:
            self.join(_EXIT_SECONDS)
            check_start([self])

    def run(self) -> None:
        if self._call is None:
            with self._reader:
                self.has_started, self._must_end, self._call = pickle.loads(self._reader.recv_bytes())
        self.has_started.set()
        target, args = self._call
        target(*args)

    def terminate(self) -> None:
        self._must_end.set()
        super().terminate()

    def end_only_with_parent(self) -> None:
        """From now on, end by `terminate` or with the parent process, and ignore a SIGTERM from anyone else.

        A scheduler signals every process of a job. A worker that died of it would make torch raise in the middle of a
        training step, before Lightning can save a clean checkpoint. It takes a handler, since programs that the worker
        starts would inherit a blocked or an ignored signal. Slurm's warning before a time limit is ignored too.
        """
        if sys.platform != "win32":
            signal.signal(signal.SIGTERM, lambda *_: self._must_end.is_set() and os._exit(0))
            signal.siginterrupt(signal.SIGTERM, False)
            for warning in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(warning, lambda *_: None)
                signal.siginterrupt(warning, False)
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
            threading.Thread(target=self._watch_parent, daemon=True).start()

    def _watch_parent(self) -> None:
        parent = multiprocessing.parent_process()
        while parent is not None and parent.is_alive() and not self._must_end.is_set():
            parent.join(_POLL_SECONDS)
        os._exit(0)

    def _send(self) -> None:
        with self._writer, contextlib.suppress(OSError):
            self._writer.send_bytes(self._pickled)
            self._pickled = None


def check_start(processes: list[WorkerProcess]) -> None:
    """Say why, if one of these processes failed before it could start its work."""
    if any((process.exitcode or 0) > 0 and not process.has_started.is_set() for process in processes):
        raise _failed_start()


def check_alive(processes: list[WorkerProcess]) -> None:
    """Say so, if a connection has broken because one of these processes is ending."""
    ended = connection.wait([process.sentinel for process in processes], _DEATH_SECONDS)
    for process in processes:
        if process.sentinel in ended:
            process.join()
            raise RuntimeError(f"A worker (pid {process.pid}) exited unexpectedly, with code {process.exitcode}.")


def _failed_start() -> DataError:
    return DataError(
        "A worker process died at its start, with the error shown above. Under the "
        f"{multiprocessing.get_start_method()!r} start method each worker first imports your script, so put the code "
        'that loads batches or trains under `if __name__ == "__main__":`. Or pass num_workers=0.'
    )
