"""The children's JSON log lines, made readable."""

import time
from contextlib import suppress

import msgspec

from reach_workers.cli.output import Styled, say

_STYLES = {"warning": "yellow", "error": "red", "critical": "bold red"}


class LogLine(msgspec.Struct):
    message: str = ""  # the keeper's audit lines, one per call, have none
    level: str = "info"
    action: str = ""


_decode = msgspec.json.Decoder(LogLine).decode


def parse_line(line: str) -> LogLine:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # a traceback, or the stack's own word about a child
        return LogLine(line, "warning")


def show_line(child: str, line: str) -> None:
    record = parse_line(line)
    if record.message:
        show(child, record.message, _STYLES.get(record.level, ""))


def show(source: str, message: str, style: str = "") -> None:
    # A closed terminal or pipe must not end the reading of a child. Rich exits on a broken pipe.
    with suppress(OSError, SystemExit):
        say(
            Styled(time.strftime("%H:%M:%S "), "dim"),
            Styled(f"{source:<9}", "cyan"),
            " ",
            Styled(message, style),
        )
