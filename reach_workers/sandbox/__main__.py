"""The start of a sandbox: it reads its `Setup`, confines itself, and only then loads any tool.

A fork of the `template` calls `main` with a socket that speaks `protocol`.
"""

import os
import socket
import sys
import threading

import msgspec

from reach_workers.sandbox.confinement import confine
from reach_workers.sandbox.failures import ErrorReporter
from reach_workers.sandbox.jobs import JobServer, SandboxLoop, exit_sandbox, tie_to_worker
from reach_workers.sandbox.output import capture_tool_code, open_streams
from reach_workers.sandbox.protocol import Setup
from reach_workers.sandbox.runtime import Sandbox, runtime_for


def main(descriptor: int) -> None:
    tie_to_worker()
    open_streams()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    channel.setblocking(True)
    setup = _read_setup(channel)
    os.environ.update(setup.env)
    sandbox = Sandbox(setup)
    try:
        runtime_class = runtime_for(sandbox.spec.kind)
        sandbox.spec = sandbox.setup.spec = runtime_class.grant(sandbox.setup)
        confine(sandbox.setup, runtime_class)
        os.chdir(sandbox.setup.root)
        if sandbox.spec.code or sandbox.spec.kind == "installed":
            capture_tool_code(sandbox.spec)
        runtime = runtime_class(sandbox)
    except BaseException as error:  # noqa: BLE001 - a tool's file may raise anything as it is imported, even SystemExit
        frame = msgspec.msgpack.encode(ErrorReporter(sandbox).setup_failed(error))
        channel.sendall(len(frame).to_bytes(4) + frame)
        _receive(channel, sys.maxsize)  # the worker reads the message, then ends this process
        return
    serving = JobServer(sandbox, runtime).serve(channel)
    if runtime.main_thread:
        threading.Thread(target=SandboxLoop.serve, args=[serving], daemon=True).start()
        runtime.main_thread()
    else:
        SandboxLoop.serve(serving)


def _read_setup(channel: socket.socket) -> Setup:
    size = int.from_bytes(_receive(channel, 4))
    return msgspec.msgpack.decode(_receive(channel, size), type=Setup)


def _receive(channel: socket.socket, size: int) -> bytearray:
    """Exactly `size` bytes. The sandbox ends if the worker hangs up first."""
    received = bytearray()
    while len(received) < size:
        received += channel.recv(min(size - len(received), 1 << 16)) or exit_sandbox()
    return received


if __name__ == "__main__":
    main(int(sys.argv[1]))
