"""The worker's end of the pipe, reduced to what the tests need. The sandboxes are real."""

import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import time

import msgspec

from reach_workers.catalog.definitions import Code, Operation, SandboxSpec, Shaping, Tool
from reach_workers.sandbox import protocol
from reach_workers.sandbox.network.supervisor import supervisor_for
from reach_workers.sandbox.output import FRAME_HEADER, FRAME_MARK

PRELUDE = "import asyncio, os, sys, time; from reach_workers import Context, ToolError, tool\n"


class Box:
    def __init__(
        self,
        root,
        spec,
        secrets=None,
        private=(),
        python=sys.executable,
        env=None,
        supervised=True,
        unconfined=True,
    ):
        self.root, self._ids = root, itertools.count(1)
        self.temp = root.parent / f"{root.name}-temp-{time.monotonic_ns()}"
        self.temp.mkdir()
        self._log = self.temp.with_suffix(".log")
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(30)
        self._incoming = self.channel.makefile("rb")
        env = {"PATH": os.environ["PATH"], "HOME": str(self.temp), "TMPDIR": str(self.temp), **(env or {})}
        with theirs, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [python, "-I", "-m", "reach_workers.sandbox", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        closed = [str(path) for path in private]
        self.refusals = []
        self.supervisor = supervisor_for(spec, self.refusals.append) if supervised else None
        address = self.supervisor and self.supervisor.address
        setup = protocol.Setup(spec, secrets or {}, str(root), closed, str(self.temp), supervisor=address)
        setup.unconfined = unconfined  # so that tests run on any kernel
        self.send(setup)
        self.learned = []
        self.greeting = self.receive()

    @property
    def output(self):
        """Without the labels that say which job printed what."""
        first, *frames = self._log.read_bytes().split(FRAME_MARK)
        texts = (each[FRAME_HEADER.size + FRAME_HEADER.unpack_from(each)[1] :] for each in frames)
        return b"".join([first, *texts]).decode()

    def send(self, *messages):
        frames = map(msgspec.msgpack.encode, messages)
        self.channel.sendall(b"".join(len(frame).to_bytes(4) + frame for frame in frames))

    def receive(self):
        size = int.from_bytes(self._incoming.read(4))
        assert size, f"the sandbox ended:\n{self.output}"
        message = msgspec.msgpack.decode(self._incoming.read(size), type=protocol.ToWorker)
        if not isinstance(message, protocol.NewSecret):
            return message
        self.learned.append(message.value)
        return self.receive()

    def define(self, name="t", config=None, shaping=None, **fields):
        assert isinstance(self.greeting, protocol.Ready), self.output
        tool = Tool(**{"name": name, "input_schema": {}, "level": "L1", "scope": name, **fields})
        self.send(protocol.define(Operation(tool=tool, config=config or {}, shaping=shaping or Shaping())))
        return self

    def job(self, arguments=None, tool="t", start_within=30):
        number, encoded = next(self._ids), json.dumps(arguments or {}).encode()
        start_by = time.monotonic() + start_within
        return protocol.Job(number, tool, encoded, f"call-{number}", "trace", "bot", "dana", start_by)

    def outcome(self):
        while not isinstance(message := self.receive(), protocol.Done):
            pass
        return message.outcome

    def run(self, **arguments):
        self.send(self.job(arguments))
        return self.outcome()

    def data(self, **arguments):
        outcome = self.run(**arguments)
        assert outcome.error is None, self.output
        return json.loads(outcome.data)

    def describe(self):
        """The description, or the message of `SetupFailed`."""
        answer = self.greeting
        if isinstance(answer, protocol.Ready):
            self.send(protocol.Describe())
            answer = self.receive()
        return answer.message if isinstance(answer, protocol.SetupFailed) else json.loads(answer.description)

    def hang_up(self):
        self._incoming.close()
        self.channel.close()

    def close(self):
        self.hang_up()
        self.process.kill()
        self.process.wait()
        if self.supervisor:
            self.supervisor.close()


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def http_spec(*upstreams, **server):
    return SandboxSpec(name="t", kind="http", config=server, network=tuple(u.address for u in upstreams))


def python_spec(root, source, files=None, file="tools.py", config=None, **fields):
    """The prelude is line 1, in place of the empty first line of a triple-quoted source."""
    texts = {file: PRELUDE + textwrap.dedent(source).removeprefix("\n"), **(files or {})}
    code = Code(folder=str(root / "registry"), files=texts)
    config = {"file": file, **({"function": "t"} if config is None else config)}
    return SandboxSpec(name="t", kind="python", config=config, code=code, **fields)
