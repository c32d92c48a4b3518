"""A loopback API that records what arrives and answers as a test tells it to."""

import contextlib
import json
import socket
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Seen = namedtuple("Seen", "method target headers body")
DROP = object()


def reply(body=b"", status=200, kind="application/json", **headers):
    """`body` is bytes, an iterator of bytes, or a value to send as JSON."""
    if isinstance(body, dict | list):
        body = json.dumps(body).encode()
    return status, {"Content-Type": kind} | {k.replace("_", "-"): v for k, v in headers.items()}, body


def closed_address():
    """Bound but not listening, so connecting is refused for as long as the socket is kept."""
    unused = socket.socket()
    unused.bind(("127.0.0.1", 0))
    return unused, f"127.0.0.1:{unused.getsockname()[1]}"


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"{host}:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.seen = []
        self.script = []  # answers to give first, in order
        self.answer = lambda request: reply({"ok": True})
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Sandboxes hang up in mid-answer on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Seen(self.command, self.path, self.headers, body)
        self.server.seen.append(request)
        answer = self.server.script.pop(0) if self.server.script else self.server.answer(request)
        if answer is DROP:
            self.close_connection = True
        else:
            self.write(*answer)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def write(self, status, headers, body):
        whole = isinstance(body, bytes)
        self.send_response(status)
        for item in (headers | ({"Content-Length": len(body)} if whole else {"Connection": "close"})).items():
            self.send_header(*item)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.writelines([body] if whole else body)

    def log_message(self, *arguments):
        pass
