"""Servers on loopback for the tests to read from."""

import collections
import contextlib
import http.server
import re
import threading
import time

import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges of files, after acting out the server's next fault, if it has one."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        if self.server.head_faults:
            return self.send_error(self.server.head_faults.popleft())
        return super().do_HEAD()

    def do_GET(self):
        path = self.server.folder / self.path.partition("?")[0].lstrip("/")
        if not path.is_file():
            return super().do_GET()
        fault = self.server.faults.popleft() if self.server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if self.server.ranges else None
        start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (0, path.stat().st_size)
        with path.open("rb") as file:
            file.seek(start)
            data = file.read((stop - start) // 2 if fault == "short" else stop - start)
        self.server.served.append((path.name, len(data)))
        self.close_connection = fault in ("drop", "hang")
        if fault == "hang":
            return time.sleep(1)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "drop" else data)
        return None


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # a client that has hung up


@contextlib.contextmanager
def http_server(folder, ranges=True):
    """Yield a server with ``url``, ``served`` (name, bytes), and ``faults``: statuses, "drop", "short" or "hang"."""
    with Server(("127.0.0.1", 0), lambda *arguments: Handler(*arguments, directory=folder)) as server:
        server.folder, server.ranges, server.served = folder, ranges, []
        server.faults, server.head_faults = collections.deque(), collections.deque()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def s3_server(folder, faults=()):
    """Yield the ``storage_options`` of moto's S3, with a folder's files in ``s3://bucket``.

    Each ranged request takes the next of ``faults``, a list that may be filled later: 503, "drop" or None.
    """
    moto = DomainDispatcherApplication(create_backend_app)

    def application(request, start_response):
        fault = faults.pop(0) if faults and "HTTP_RANGE" in request else None
        if fault == 503:
            start_response("503 Slow Down", [])
            return [b"<Error><Code>SlowDown</Code></Error>"]
        body = b"".join(moto(request, start_response))
        return [body[: len(body) // 2] if fault == "drop" else body]

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    fs = s3fs.S3FileSystem(**options)
    try:
        fs.mkdir("bucket")
        fs.pipe(
            {f"bucket/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        )
        yield options
    finally:
        fs.rm("bucket", recursive=True)  # moto keeps its buckets for the whole process
        server.shutdown()
