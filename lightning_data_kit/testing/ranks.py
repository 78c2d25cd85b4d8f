"""Run a function in real processes that a Trainer or ``init_process_group`` joins over gloo on loopback."""

import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import torch

T = TypeVar("T")


def run_ranks(function: Callable[[], T], world_size: int, timeout: float = 120) -> list[T]:
    """Call a function in one process for each rank, with the environment of a launcher, and return their results.

    Raises:
        AssertionError: With its traceback if a rank fails, or if they are not all done in time.
    """
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(
        ["lightning", "lightning_data_kit.testing.contract"]
    )  # so that each rank starts at once
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": 0}
    shared |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    pipes, processes = [], []
    try:
        for rank in range(world_size):
            environment = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            receiver, sender = context.Pipe(duplex=False)
            processes.append(context.Process(target=_run, args=(cloudpickle.dumps(function), environment, sender)))
            processes[-1].start()
            sender.close()
            pipes.append(receiver)
        results = _collect(pipes, time.monotonic() + timeout)
        for process in processes:
            process.join(10)
        return results
    finally:
        for process in processes:
            process.kill()


def _collect(pipes: list[Connection], deadline: float) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready: list[Any] = wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            raise AssertionError(f"Ranks {[pipes.index(pipe) for pipe in waiting]} hang.")
        rank = pipes.index(ready[0])
        try:
            failure, results[rank] = pickle.loads(ready[0].recv_bytes())
        except EOFError:
            raise AssertionError(f"Rank {rank} died.") from None
        if failure:
            raise AssertionError(f"Rank {rank} failed:\n{failure}")
    return [results[rank] for rank in range(len(pipes))]


def _run(function: bytes, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # workers start as they would under a launcher
    torch.set_num_threads(1)
    outcome: tuple[str | None, Any]
    try:
        outcome = None, pickle.loads(function)()
    except BaseException:
        outcome = traceback.format_exc(), None
    pipe.send_bytes(cloudpickle.dumps(outcome))
