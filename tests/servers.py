"""Servers on loopback for the tests to read from."""

import collections
import contextlib
import http.server
import re
import threading
import time
from urllib.parse import unquote

import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges of files, after acting out the server's next fault, if it has one."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def send_header(self, keyword, value):
        if keyword == "Content-Length" and not self.server.lengths:
            keyword, value = "Connection", "close"
        super().send_header(keyword, value)

    def is_diverted(self):
        """Note the request, and give the answer that the test has set for its path, if any."""
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        if (answer := next(self.server.answers.get(self.path.partition("?")[0], iter(())), None)) is None:
            return False
        self.send_response(answer if isinstance(answer, int) else 302)
        self.send_header("Location", answer)
        self.send_header("Content-Length", "0")
        self.end_headers()
        return True

    def do_HEAD(self):
        if self.server.head_faults:
            return self.send_error(self.server.head_faults.popleft())
        return self.is_diverted() or super().do_HEAD()

    def do_GET(self):
        if self.is_diverted():
            return None
        path = self.server.folder / unquote(self.path.partition("?")[0]).lstrip("/")
        if not path.is_file():
            return super().do_GET()
        fault = self.server.faults.popleft() if self.server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.ranges else None
        start = int(asked[1]) if asked else 0
        stop = int(asked[2]) + 1 if asked and asked[2] else path.stat().st_size
        if asked and start >= path.stat().st_size:
            return self.send_error(416)
        with path.open("rb") as file:
            file.seek(start)
            data = file.read((stop - start) // 2 if fault == "short" else stop - start)
        self.server.served.append((path.name, len(data)))
        self.close_connection = fault in ("drop", "hang", "cut")
        if fault == "hang":
            return time.sleep(1)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Type", self.guess_type(path))
        if fault != "cut":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        for place in range(len(data) if fault == "slow" else 0):
            time.sleep(1 / len(data))
            self.wfile.write(data[place : place + 1])
        self.wfile.write(b"" if fault == "slow" else data[: len(data) // 2] if fault in ("drop", "cut") else data)
        return None


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # a client that has hung up


@contextlib.contextmanager
def http_server(folder, ranges=True, lengths=True):
    """Yield a server with ``url``, ``served`` (name, bytes) and ``requests`` (method, path, headers).

    Each GET of a file takes the next of its ``faults``: a status, "drop", "cut" (the same without a length), "short",
    "hang" or "slow". ``answers`` may hold for a path an iterator of statuses, or of URLs to redirect to.
    """
    with Server(("127.0.0.1", 0), lambda *arguments: Handler(*arguments, directory=folder)) as server:
        server.folder, server.ranges, server.served = folder, ranges, []
        server.lengths, server.requests, server.answers = lengths, [], {}
        server.faults, server.head_faults = collections.deque(), collections.deque()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def s3_server(folder, faults=(), refusal=lambda method, url: None):
    """Yield the ``storage_options`` of moto's S3, with a folder's files in ``s3://bucket``.

    Each ranged request takes the next of ``faults``, a list that may be filled later: 503, "drop" or None.
    ``refusal`` may return a status and an error code to answer any request with.
    """
    moto, is_filled = DomainDispatcherApplication(create_backend_app), False

    def application(request, start_response):
        url = unquote(f"{request['PATH_INFO']}?{request['QUERY_STRING']}")
        if is_filled and (refused := refusal(request["REQUEST_METHOD"], url)):
            start_response(f"{refused[0]} Refused", [])
            body = f"<Error><Code>{refused[1]}</Code><Message>No</Message></Error>".encode()
            return [] if request["REQUEST_METHOD"] == "HEAD" else [body]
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
        is_filled = True
        yield options
    finally:
        is_filled = False
        fs.rm("bucket", recursive=True)  # moto keeps its buckets for the whole process
        server.shutdown()


@contextlib.contextmanager
def ftp_server(folder, refused=()):
    """Yield the URL, with its user and password, of a folder. Some of its subfolders may be ``refused``."""
    from pyftpdlib import authorizers, handlers, ioloop, servers

    users = authorizers.DummyAuthorizer()
    users.add_user("me", "secret", str(folder), perm="elrwmd")
    for name in refused:
        users.override_perm("me", str(folder / name), "", recursive=True)
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users, "auth_failed_timeout": 0})
    server, stopped = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not stopped.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield f"ftp://me:secret@127.0.0.1:{server.address[1]}"
    finally:
        stopped.set()
        thread.join()
