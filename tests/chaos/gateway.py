"""The hosts' way to the S3 server on loopback. It passes each request on unchanged, unless a fault says otherwise."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.object_store import s3_server

FULL = b"<Error><Code>StorageFull</Code><Message>There is no room for the object.</Message></Error>"


class Gateway(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.delay_seconds = 0
        self.is_absent = False
        self.is_full = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the host has given up, or has been killed
            super().handle()

    def log_message(self, *_):
        pass

    def _pass_on(self):
        size_bytes = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size_bytes)
        if self.server.is_absent or len(body) < size_bytes:
            self.close_connection = True
            return
        if self.server.is_full and self.command == "PUT":
            self._answer(507, [], FULL)
            return
        time.sleep(self.server.delay_seconds)  # so a write may land after its sender has given up
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", s3_server.PORT)) as onward:
            onward.request(self.command, self.path, body, dict(self.headers))
            reply = onward.getresponse()
            self._answer(reply.status, reply.getheaders(), reply.read())

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = _pass_on
