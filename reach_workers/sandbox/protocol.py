"""What a worker and its sandbox say to each other, over a socket pair.

The worker sends `Setup` and waits for `Ready` or `SetupFailed`; after `Ready`, messages flow both ways.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_RESULT_BYTES, CallError, Outcome, Progress
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.file import Handle

# Among the secrets of a sandbox that only lists tools: the user's token to ask with. No alias has this form.
LISTING_TOKEN = "(listing)"


class SandboxMessage(Struct, tag=True, array_like=True):
    pass


class Setup(SandboxMessage):
    """The first message: what the sandbox runs, and all that it may reach."""

    spec: SandboxSpec
    secrets: dict[str, str]
    root: str  # the project folder, whose Python code a tool may import
    private: list[str]  # files and folders that must stay unreadable, whatever else is granted
    temp: str  # the one folder that it may always write; the worker removes it
    unconfined: bool = False  # tool code may run even if the kernel cannot confine it
    env: dict[str, str] = {}  # added to the template's variables, which every sandbox shares
    supervisor: str | None = None  # the address of its network's supervisor


class RotateSecrets(SandboxMessage):
    """New values, for the jobs that follow."""

    values: dict[str, str]


class Describe(SandboxMessage):
    """Asks for the tools on offer. The answer is `Described` or `SetupFailed`."""


class Define(SandboxMessage):
    """Sent once, before a tool's first job, so that a sandbox for 1,000 tools still starts quickly."""

    operation: bytes  # an `Operation` as JSON, which keeps large integers


class Job(SandboxMessage):
    """One attempt of a call."""

    id: int  # unique within the worker
    tool: str
    arguments: bytes  # JSON
    call_id: str
    trace_id: str
    agent_id: str
    user_id: str | None
    start_by: float  # on `time.monotonic()`: the end of the lease, the deadline, or what a rate limit allows
    traceparent: str | None = None  # names this attempt's span, for upstreams
    token: str | None = None  # the user's own, for an upstream whose `auth` is per user


class Cancel(SandboxMessage):
    """Stop the job. The sandbox answers with `Done` once the work has really ended."""

    id: int


class CallReply(SandboxMessage):
    number: int
    result: bytes  # JSON: a `Result`, or the answer to an `HostCall`


class Ready(SandboxMessage):
    replace_after_cancel: bool = False  # see `Runtime`


class SetupFailed(SandboxMessage):
    """`Setup` or `Describe` failed; the message is for the tool's author."""

    message: str
    not_confined: bool = False  # the kernel is at fault, not the tool


class Described(SandboxMessage):
    description: bytes  # JSON, as the connector's `describe()` gave it


class Done(SandboxMessage):
    id: int
    outcome: Outcome


class Declined(SandboxMessage):
    """The job missed `start_by`, or needs a new sandbox, and has done nothing."""

    id: int
    outgrown: bool = False  # this sandbox should get no more jobs


class ProgressUpdate(SandboxMessage):
    id: int
    progress: Progress


class ChildCall(SandboxMessage):
    """`ctx.call`. The worker, not the sandbox, says who is calling."""

    id: int
    number: int  # unique within the sandbox
    tool: str
    arguments: bytes  # JSON


class HostCall(SandboxMessage):
    """An agent's request to its worker, such as to save a step. The answer is a `CallReply`."""

    id: int
    number: int
    request: bytes  # JSON


class FileRequest(SandboxMessage):
    """One step in reading a file, or in storing one. The answer is a `CallReply` that holds a `FileReply`."""

    id: int
    number: int
    transfer: int  # the same for all steps of one file
    action: Literal["open", "read", "create", "write", "commit"]
    name: str  # the id to open, or the name to create
    media_type: str
    data: bytes


class FileReply(Struct, array_like=True):
    handle: Handle | None = None
    data: bytes = b""
    error: CallError | None = None


class NewSecret(SandboxMessage):
    """A secret that the sandbox obtained itself, such as an access token: mask it in its output too."""

    value: str


ToSandbox = Setup | RotateSecrets | Describe | Define | Job | Cancel | CallReply
ToWorker = (
    Ready
    | SetupFailed
    | Described
    | Done
    | Declined
    | ProgressUpdate
    | ChildCall
    | HostCall
    | FileRequest
    | NewSecret
)

# Room for the largest result, and for the description of a large API.
_MAX_FRAME = 4 * MAX_RESULT_BYTES
_encode = msgspec.msgpack.Encoder().encode


def define(operation: Operation) -> Define:
    return Define(msgspec.json.encode(operation))


class MessagePipe(asyncio.Protocol):
    """Length-prefixed messages. All that are sent in one loop turn leave in one write."""

    def __init__(
        self, incoming: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._on_message = on_message
        self._on_close = on_close
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def send(self, message: SandboxMessage) -> None:
        frame = _encode(message)
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent += (len(frame).to_bytes(4), frame)

    def flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        buffer, start = self._received, 0
        buffer += data
        while len(buffer) - start >= 4:
            size = int.from_bytes(buffer[start : start + 4])
            end = start + 4 + size
            if size > _MAX_FRAME:
                return self.close()
            if end > len(buffer):
                break
            try:
                with memoryview(buffer) as view:
                    message = self._decode(view[start + 4 : end])
            except (ValueError, RecursionError):
                # Tool code shares the process and can write anything here.
                return self.close()
            self._on_message(message)
            start = end
        del buffer[:start]
        return None
