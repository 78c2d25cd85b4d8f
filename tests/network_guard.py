"""Stop every name look-up and connection beyond loopback, in Python and the Pythons it starts, before it is made."""

import ipaddress
import os
import socket
from pathlib import Path

_LOG = "LDK_TEST_REACHED"  # names a file, so that other processes can add to it


class BeyondLoopbackError(RuntimeError):
    """No OSError, which clients would take for a reason to try again."""


def check(host):
    """Note and refuse a host that is not this machine's loopback."""
    host = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        allowed = address.is_loopback or address.is_unspecified
    except ValueError:
        allowed = host == "localhost"
    if not allowed:
        with open(os.environ.get(_LOG, os.devnull), "a") as log:
            print(host, file=log)
        raise BeyondLoopbackError(f"A test reached for {host}.")


def take_attempts():
    """Return the hosts refused since the last call, also where the error was swallowed."""
    hosts = (log := Path(os.environ[_LOG])).read_text().split()
    log.write_text("")
    return hosts


def _look_up(function):
    def guarded(host, *arguments, **options):
        check(host[0] if isinstance(host, tuple) else host)
        return function(host, *arguments, **options)

    return guarded


def _connection(method):
    def guarded(self, *arguments):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            check(arguments[-1][0])
        return method(self, *arguments)

    return guarded


def start(log):
    """Guard this process and those it starts."""
    os.environ[_LOG] = str(log)
    log.touch()
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    install()


def install():
    socket.getfqdn = lambda name="": name or socket.gethostname()  # torchrun asks, for its log
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"):
        setattr(socket, name, _look_up(getattr(socket, name)))
    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _connection(getattr(socket.socket, name)))
