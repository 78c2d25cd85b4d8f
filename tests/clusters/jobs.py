"""Start the cluster examples as programs, and read what they print."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ALL_ONCE = "Of 301 samples, trained on exactly once in each epoch: [301, 301, 301]."
STEPS_IN_AN_EPOCH = 26


@contextlib.contextmanager
def job(log, *arguments, **environment):
    """Run Python with its output added to a log, and leave none of its processes behind."""
    with log.open("a") as output:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        kill(process)
        print(log.read_text())


def kill(process):
    """End a process and all below it without warning, as the loss of its node would."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def wait_for(condition, process, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None, "the job has ended"
        assert time.monotonic() < deadline, "the job hangs"
        time.sleep(0.05)
    return found


def starts_in(text):
    """Return the step and the number of ranks of each start."""
    return [(int(step), int(ranks)) for step, ranks in re.findall(r"Starting at step (\d+) on (\d+) ranks", text)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
