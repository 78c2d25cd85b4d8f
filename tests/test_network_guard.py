"""Nothing here could leave the process without the guard: the sockets are closed, and the look-ups only parse."""

import contextlib
import multiprocessing
import socket
import subprocess
import sys

import pytest

from tests.network_guard import BeyondLoopbackError, take_attempts


def parse(host):
    return socket.getaddrinfo(host, 80, flags=socket.AI_NUMERICHOST)


def test_a_look_up_is_stopped():
    with pytest.raises(BeyondLoopbackError):
        parse("images")
    assert parse("127.0.0.1")
    assert take_attempts() == ["images"]


@pytest.mark.parametrize(("method", "before"), [("connect", ()), ("connect_ex", ()), ("sendto", (b"",))])
def test_a_connection_is_stopped(method, before):
    (closed := socket.socket()).close()
    with pytest.raises(BeyondLoopbackError):
        getattr(closed, method)(*before, ("192.0.2.1", 80))
    assert take_attempts() == ["192.0.2.1"]


def test_an_attempt_that_a_fork_swallows_is_noted():
    def swallow():
        with contextlib.suppress(Exception):
            parse("images")

    (process := multiprocessing.get_context("fork").Process(target=swallow)).start()
    process.join(30)
    assert take_attempts() == ["images"]


def test_a_program_that_a_test_starts_is_guarded():
    code = "import socket; socket.getaddrinfo('images', 80, flags=socket.AI_NUMERICHOST)"
    assert (
        b"BeyondLoopbackError" in subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stderr
    )
    assert take_attempts() == ["images"]
