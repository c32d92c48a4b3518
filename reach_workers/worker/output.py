"""What a sandbox prints, on its way to the worker's log and to the log of the call that printed it.

Output is masked only in whole lines, since a secret may come in several writes. A line belongs to the call
whose label it has (see `sandbox/output.py`). One without a label belongs to the call that was running alone.
"""

import asyncio
import os
import re
import select
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from reach_workers.logs import log, warn
from reach_workers.results.audit import SensitiveValues, Spellings
from reach_workers.results.masking import Scrubber, mask_tokens
from reach_workers.sandbox.output import FRAME_HEADER, FRAME_MARK, WANTS_INPUT
from reach_workers.worker.attempts import Attempt

# Far more of a line is kept than is shown, since masking would miss a secret that is cut in two.
_LONGEST_LINE = 64_000
_SHOWN_CHARS = 4000
# What a call's log keeps of its beginning and of its end. A line counts as at least `_LEAST_BYTES`.
_HEAD_BYTES, _TAIL_BYTES, _LEAST_BYTES = 8000, 24_000, 32
_LINES_PER_SECOND = 500  # in the worker's log
_MOST_IDS = 20
_MOST_NOTES = 100
# A thread or a program may go on printing after its call has ended.
_LINGER_SECONDS = 5
_PIPE_BYTES = 1 << 20  # all that a pipe can hold, so one read empties it and never ends inside a frame
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SHARED = "[Some output could be from any of the calls that ran at once. It is only in the worker's log.]"
_ANY_OF_THEM = " [This may be about another call that ran at the same time.]"


class Terminal(Protocol):
    """Where output goes under `reach run`."""

    keyboard: int  # the pipe that the sandbox reads as its standard input

    def show(self, line: str) -> None: ...

    def ask(self, prompt: str) -> None:
        """The sandbox waits for a line of input."""


class KeptLines:
    """The beginning and the end of what one attempt has printed, not masked yet."""

    def __init__(self) -> None:
        self.notes: set[str] = set()
        self._head: list[bytes] = []
        self._tail: deque[bytes] = deque()
        self._head_room, self._tail_room = _HEAD_BYTES, _TAIL_BYTES
        self._left_out = 0

    def add(self, lines: list[bytes]) -> None:
        taken = 0
        while taken < len(lines) and not self._tail and _weight(lines[taken]) <= self._head_room:
            self._head.append(lines[taken][:_LONGEST_LINE])
            self._head_room -= _weight(lines[taken])
            taken += 1
        first = max(taken, len(lines) - _TAIL_BYTES // _LEAST_BYTES)  # a flood is not read line by line
        self._left_out += first - taken
        for line in lines[first:]:
            self._tail.append(line[:_LONGEST_LINE])
            self._tail_room -= _weight(line)
        while self._tail_room < 0:
            self._tail_room += _weight(self._tail.popleft())
            self._left_out += 1

    def text(self) -> bytes:
        gap = [f"[Lines left out: {self._left_out:,}]".encode()] if self._left_out else []
        return b"\n".join([*self._head, *gap, *self._tail])


def _weight(line: bytes) -> int:
    return max(_LEAST_BYTES, min(len(line) + 1, _SHOWN_CHARS))


@dataclass
class _Stream:
    """One source of output, and its unfinished line."""

    owner: Attempt | None = None
    call_id: str | None = None  # of an owner that has ended
    partial: bytes = b""


class OutputLog:
    """Reads one sandbox's output, and passes it on without secrets or sensitive arguments."""

    def __init__(self, sandbox: str, scrubber: Scrubber) -> None:
        self.running: Mapping[int, Attempt] = {}  # by id; whoever runs attempts here sets this
        self.terminal: Terminal | None = None
        self.sensitive = SensitiveValues()
        self._sandbox = sandbox
        self._scrubber = scrubber
        self._descriptor: int | None = None
        self._readable = select.poll()
        self._unlabelled, self._late = _Stream(), _Stream()
        self._labelled: dict[int, _Stream] = {}
        self._kept: dict[int, KeptLines] = {}
        self._notes: deque[str] = deque(maxlen=_MOST_NOTES)
        self._loop = asyncio.get_running_loop()
        self._second = self._count = 0
        self._tokens: dict[str, float] = {}  # of users, each with the time until which it may be printed
        self._token_scrubber = Scrubber()

    def read_from(self, descriptor: int) -> None:
        """Takes over the reading end of the sandbox's pipe."""
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._readable.register(descriptor, select.POLLIN)
        self._loop.add_reader(descriptor, self.catch_up)

    def catch_up(self) -> None:
        """Reads all that has been printed so far."""
        if self._descriptor is not None and self._readable.poll(0):
            if data := os.read(self._descriptor, _PIPE_BYTES):
                self._receive(data)
            else:
                self._stop_reading()
        while self._notes:
            text = self._notes.popleft() + (_ANY_OF_THEM if len(self.running) > 1 else "")
            if self._keep_note(text):
                self._show(text.encode(errors="replace"), self._running_ids())

    def close(self) -> None:
        """The sandbox has ended."""
        self.catch_up()
        self._stop_reading()
        for stream in (*self._labelled.values(), self._unlabelled, self._late):
            self._finish_line(stream)

    def end(self, attempt: Attempt) -> None:
        """Gives the attempt its log, if it has printed anything."""
        if attempt.id in self._labelled:
            self._finish_line(self._labelled.pop(attempt.id))
        if self._unlabelled.owner is attempt:
            self._finish_line(self._unlabelled)
            self._unlabelled.owner = None
        if attempt.id in self._kept:
            attempt.log = self._masked(self._kept.pop(attempt.id).text()) + "\n"

    def note(self, text: str) -> None:
        """Adds a line of ours, such as a refusal, to each running call's log, once. For any thread."""
        self._notes.append(text)
        self._loop.call_soon_threadsafe(self.catch_up)

    # Secrets that belong to one call

    def hide_token(self, token: str, until: float) -> None:
        self._tokens[token] = max(until + _LINGER_SECONDS, self._tokens.get(token, 0))

    def forget_tokens(self, now: float) -> None:
        if not (self.terminal or self._unlabelled.partial or self._late.partial):
            self._tokens = {token: until for token, until in self._tokens.items() if until > now}

    def release(self, forms: Spellings) -> None:
        """The call with these sensitive values has ended."""
        self._loop.call_later(_LINGER_SECONDS, self._forget, forms)

    def _forget(self, forms: Spellings) -> None:
        for stream in (self._unlabelled, self._late):
            if stream.partial:
                stream.partial = self._masked(stream.partial).encode()
        self.sensitive.remove(forms)

    def _masked(self, raw: bytes) -> str:
        text = _COLOUR.sub("", raw.decode(errors="replace"))
        self._token_scrubber.add(*self._tokens)  # only now, since most sandboxes print nothing
        text = mask_tokens(self._scrubber.text(self._token_scrubber.text(text)))
        lines = (line.removesuffix("\r") for line in text.split("\n"))
        cut = (line if len(line) <= _SHOWN_CHARS else f"{line[: _SHOWN_CHARS - 1]}…" for line in lines)
        return self.sensitive.hidden_in("\n".join(cut))

    # From bytes to lines

    def _stop_reading(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    def _receive(self, data: bytes) -> None:
        done = 0
        while 0 <= (mark := data.find(FRAME_MARK, done)) <= len(data) - len(FRAME_MARK) - FRAME_HEADER.size:
            self._add_unlabelled(data[done:mark])
            job, id_size, size = FRAME_HEADER.unpack_from(data, mark + len(FRAME_MARK))
            start = mark + len(FRAME_MARK) + FRAME_HEADER.size + id_size
            done = start + size
            if job == WANTS_INPUT:
                self._ask()
            elif attempt := self.running.get(job):
                self._add(self._labelled.setdefault(job, _Stream(attempt)), data[start:done])
            else:
                self._late.call_id = self._masked(data[start - id_size : start][:256])
                self._add(self._late, data[start:done])
        self._add_unlabelled(data[done:])

    def _add_unlabelled(self, data: bytes) -> None:
        if not data:
            return
        stream = self._unlabelled
        alone = next(iter(self.running.values())) if len(self.running) == 1 else None
        if stream.partial and stream.owner is not alone:  # the line began in other company
            end, newline, data = data.partition(b"\n")
            stream.owner = None
            self._add(stream, end + newline)
            if not newline:
                return
        stream.owner = alone
        self._add(stream, data)
        if len(self.running) > 1:
            self._keep_note(_SHARED)

    def _add(self, stream: _Stream, data: bytes) -> None:
        *lines, partial = (stream.partial + data).split(b"\n")
        stream.partial = partial[:_LONGEST_LINE]
        if lines:
            self._pass_on(stream, lines)

    def _finish_line(self, stream: _Stream) -> None:
        if stream.partial:
            self._pass_on(stream, [self._take_partial(stream)])

    def _take_partial(self, stream: _Stream) -> bytes:
        """The sandbox may have been stopped in the middle of a secret."""
        text, stream.partial = stream.partial.decode(errors="replace"), b""
        self._token_scrubber.add(*self._tokens)
        return self._scrubber.unfinished(self._token_scrubber.unfinished(text)).encode()

    def _ask(self) -> None:
        if self.terminal:
            prompt = b"".join(map(self._take_partial, (self._unlabelled, *self._labelled.values())))
            self.terminal.ask(self._masked(prompt))

    # Where lines go

    def _pass_on(self, stream: _Stream, lines: list[bytes]) -> None:
        if stream.owner:
            self._kept_of(stream.owner).add(lines)
            call_ids = [stream.owner.call.call_id]
        else:
            shared = self._running_ids() if len(self.running) > 1 else []
            call_ids = [stream.call_id] if stream.call_id else shared
        for line in lines:
            if not self._show(line[:_LONGEST_LINE], call_ids):
                break

    def _running_ids(self) -> list[str]:
        return [each.call.call_id for each in self.running.values()]

    def _kept_of(self, attempt: Attempt) -> KeptLines:
        if attempt.id not in self._kept:
            self._kept[attempt.id] = KeptLines()
        return self._kept[attempt.id]

    def _keep_note(self, text: str) -> bool:
        """False if every running call has it already."""
        is_new = not self.running
        for kept in map(self._kept_of, self.running.values()):
            if text not in kept.notes and len(kept.notes) < _MOST_NOTES:
                kept.notes.add(text)
                kept.add([text.encode(errors="replace")])
                is_new = True
        return is_new

    def _show(self, line: bytes, call_ids: list[str]) -> bool:
        """False while the tool prints so much that logging it would starve the worker's other calls."""
        if self.terminal:
            self.terminal.show(self._masked(line))
            return True
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        fields = {"sandbox": self._sandbox, **id_fields(call_ids)}
        if self._count <= _LINES_PER_SECOND:
            log("tool_output", f"[{self._sandbox}] {self._masked(line)}", **fields)
        elif self._count == _LINES_PER_SECOND + 1:
            warn("tool_output_dropped", f"[{self._sandbox}] prints too much; lines are left out", **fields)
        return self._count <= _LINES_PER_SECOND + 1


def id_fields(call_ids: list[str]) -> dict[str, Any]:
    """The fields of a log record that is about these calls."""
    if len(call_ids) == 1:
        return {"call_id": call_ids[0]}
    return {"call_ids": call_ids[:_MOST_IDS]} if call_ids else {}
