"""A real S3 server on loopback, rclone's, behind a relay that delays each request."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

KEY = SECRET = "benchmark"


@contextlib.contextmanager
def delayed_s3(folder: Path, rclone: str, delay: float) -> Iterator[str]:
    """Serve each subfolder as a bucket, point every S3 client of this process at it, and yield the endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [rclone, "serve", "s3", folder, f"--addr=127.0.0.1:{address[1]}", f"--auth-key={KEY},{SECRET}"]
    with socket.create_server(("127.0.0.1", 0), backlog=256) as front:
        endpoint = f"http://127.0.0.1:{front.getsockname()[1]}"
        os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_ENDPOINT_URL=endpoint)
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
        # Without these options rclone would hash a whole file, and read ahead in it, for each request.
        server = subprocess.Popen([*command, "--etag-hash=", "--buffer-size=0", "--config=", "--quiet"])
        relay = multiprocessing.get_context("fork").Process(target=_relay, args=(front, address, delay))
        relay.start()
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                time.sleep(0.1)
            yield endpoint
        finally:
            relay.kill()
            server.kill()
            server.wait()


def _relay(front: socket.socket, address: tuple[str, int], delay: float) -> None:
    while True:
        client, server = front.accept()[0], socket.create_connection(address)
        for source, target, pause in ((client, server, delay), (server, client, 0)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=(source, target, pause), daemon=True).start()


def _pump(source: socket.socket, target: socket.socket, pause: float) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while size := source.recv_into(buffer):
            if pause:
                time.sleep(pause)
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_WR)
