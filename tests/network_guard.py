"""Stop every name look-up and connection beyond loopback, in this process and its forks, before it is made."""

import ipaddress
import os
import socket
import tempfile

_ATTEMPTS = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - a file, so that forks can add to it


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
        _ATTEMPTS.write(f"{host}\n".encode())
        raise BeyondLoopbackError(f"A test reached for {host}.")


def take_attempts():
    """Return the hosts refused since the last call, also where the error was swallowed."""
    _ATTEMPTS.seek(0)
    hosts = _ATTEMPTS.read().decode().split()
    _ATTEMPTS.truncate(0)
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


def install():
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"):
        setattr(socket, name, _look_up(getattr(socket, name)))
    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _connection(getattr(socket.socket, name)))
