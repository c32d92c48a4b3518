"""What keeping a tool to its hosts costs it: `python -m benchmarks.network`."""

import argparse
import socket
import statistics
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

from tests.sandbox.harness import Box, python_spec

ROUNDS = 5
MEASURE = """
import socket

def t(port, count):
    "The microseconds that a new connection takes, and that a send on an open one takes."
    began = time.perf_counter()
    for _ in range(count):
        socket.create_connection(("127.0.0.1", port)).close()
    connecting = time.perf_counter() - began
    with socket.create_connection(("127.0.0.1", port)) as connection:
        began = time.perf_counter()
        for _ in range(count * 100):
            connection.send(b"x")
        sending = time.perf_counter() - began
    return connecting / count * 1e6, sending / count * 1e4
"""


def discard(server):
    with suppress(OSError):
        while True:
            with server.accept()[0] as connection:
                while connection.recv(1 << 16):
                    pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=500)
    count = parser.parse_args().connections
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0), backlog=4096) as server,
    ):
        threading.Thread(target=discard, args=[server], daemon=True).start()
        root, port = Path(folder, "project"), server.getsockname()[1]
        root.mkdir()
        spec = python_spec(root, MEASURE, network=(f"127.0.0.1:{port}",))
        with closing(Box(root, spec).define()) as box:
            inside = [box.data(port=port, count=count) for _ in range(ROUNDS)]
        with closing(Box(root, spec, supervised=False).define()) as box:
            outside = [box.data(port=port, count=count) for _ in range(ROUNDS)]
    for name, rounds in (("hosts enforced", inside), ("ports only", outside)):
        connect, send = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:15} {connect:6.0f} µs for a connection, {send:5.2f} µs for a send")


if __name__ == "__main__":
    main()
