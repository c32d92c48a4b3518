"""`python -I -m reach_workers.sandbox FD`, where FD is a socket that speaks `protocol`."""

import io
import os
import socket
import sys
import threading

import msgspec

from reach_workers.sandbox import lifetime
from reach_workers.sandbox.confinement import confine
from reach_workers.sandbox.connector import Sandbox, runtime_for
from reach_workers.sandbox.failures import Explainer
from reach_workers.sandbox.jobs import Jobs
from reach_workers.sandbox.loop import Loop
from reach_workers.sandbox.protocol import Setup


def main(descriptor: int) -> None:
    lifetime.tie_to_worker()
    _unbuffer_output()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    channel.setblocking(True)
    sandbox = Sandbox(_read_setup(channel))
    try:
        kind = runtime_for(sandbox.spec.kind)
        sandbox.spec = sandbox.setup.spec = kind.grant(sandbox.setup)
        confine(sandbox.setup)
        os.chdir(sandbox.setup.root)
        connector = kind(sandbox)
    except BaseException as error:
        frame = msgspec.msgpack.encode(Explainer(sandbox).broken(error))
        channel.sendall(len(frame).to_bytes(4) + frame)
        _receive(channel, sys.maxsize)
        return
    serving = Jobs(sandbox, connector).serve(channel)
    if connector.main_thread:
        threading.Thread(target=Loop.serve, args=[serving], daemon=True).start()
        connector.main_thread()
    else:
        Loop.serve(serving)


def _unbuffer_output() -> None:
    # `-I` ignores PYTHONUNBUFFERED, and what a tool printed last matters most when it is killed.
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))


def _read_setup(channel: socket.socket) -> Setup:
    size = int.from_bytes(_receive(channel, 4))
    return msgspec.msgpack.decode(_receive(channel, size), type=Setup)


def _receive(channel: socket.socket, size: int) -> bytearray:
    """Exactly `size` bytes. The sandbox ends if the worker hangs up first."""
    received = bytearray()
    while len(received) < size:
        received += channel.recv(min(size - len(received), 1 << 16)) or lifetime.end()
    return received


if __name__ == "__main__":
    main(int(sys.argv[1]))
