"""What a sandbox prints goes to the worker's log, line by line, without secrets or sensitive arguments."""

import asyncio
import time

from reach_workers.logs import log, warn
from reach_workers.results.audit import SensitiveValues, Spellings
from reach_workers.results.masking import Scrubber, mask_tokens

_LONGEST_LINE = 64_000
_SHOWN_CHARS = 4000
_LINES_PER_SECOND = 500
# Output comes through a pipe of its own, so it can arrive after its call's outcome.
_LINGER_SECONDS = 5


class Output(asyncio.Protocol):
    def __init__(self, sandbox: str, scrubber: Scrubber) -> None:
        self._sandbox = sandbox
        self._scrubber = scrubber
        self._partial = b""
        self._second = 0
        self._count = 0
        self.sensitive = SensitiveValues()

    def release(self, forms: Spellings) -> None:
        """The call with these sensitive values has ended."""
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._forget, forms)

    def _forget(self, forms: Spellings) -> None:
        if self._partial:
            self._partial = self._masked(self._partial).encode()
        self.sensitive.remove(forms)

    def _masked(self, line: bytes) -> str:
        text = mask_tokens(self._scrubber.text(line.decode(errors="replace")))
        return self.sensitive.hidden_in(text[:_SHOWN_CHARS])

    def data_received(self, data: bytes) -> None:
        # A line is cut long after the part that is shown, so that no secret is shown in half.
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:_LONGEST_LINE]
        for line in lines:
            if not self._show(line[:_LONGEST_LINE]):
                break

    def connection_lost(self, exc: Exception | None) -> None:
        if self._partial:
            self._show(self._partial)

    def _show(self, line: bytes) -> bool:
        """False while the tool prints so much that logging it would starve the worker's other calls."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        if self._count <= _LINES_PER_SECOND:
            text = self._masked(line)[:_SHOWN_CHARS]
            log("tool_output", f"[{self._sandbox}] {text}", sandbox=self._sandbox)
        elif self._count == _LINES_PER_SECOND + 1:
            warn("tool_output_dropped", f"[{self._sandbox}] prints too much; lines are left out")
        return self._count <= _LINES_PER_SECOND + 1
