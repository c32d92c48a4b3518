"""Log records: a stable action name and fields, as JSON lines or, on a terminal, as text."""

import logging
import re
import sys
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from reach_workers.errors import Unavailable

_logger = logging.getLogger("reach")
# Control characters other than tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """`text` with whatever a terminal would act on written as an escape that JSON also reads."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def log(action: str, message: str, level: int = logging.INFO, **fields: Any) -> None:
    _logger.log(level, message, extra={"action": action, "fields": fields})


def warn(action: str, message: str, **fields: Any) -> None:
    log(action, message, logging.WARNING, **fields)


def log_bug(message: str, *, hide_text: bool = False, **fields: Any) -> None:
    """Logs the exception being handled as a fault of ours. Hide its text if it may quote an argument."""
    if hide_text:
        kind, _, frames = sys.exc_info()
        message = f"{message}\n{''.join(traceback.format_tb(frames))}{kind and kind.__name__}"
    _logger.error(message, exc_info=not hide_text, extra={"action": "internal_error", "fields": fields})


def about_calls(call_id: str | None, call_ids: Sequence[str]) -> str:
    """What a line of text starts with, where a JSON line has these two fields."""
    return "".join(f"{each} " for each in ([call_id] if call_id else call_ids))


def log_to_stdout(process: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    text = _Text(f"%(asctime)s {process} %(about)s%(message)s", "%H:%M:%S")
    handler.setFormatter(text if sys.stdout.isatty() else _JsonLines(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(logging.INFO)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        record.about = about_calls(fields.get("call_id"), fields.get("call_ids", ()))
        return escape_controls(super().format(record))


class _JsonLines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "process": self._process,
            "action": getattr(record, "action", record.name),
            "message": super().format(record),
        }
        return msgspec.json.encode(getattr(record, "fields", {}) | line, enc_hook=str).decode()


class OutageLog:
    """Swallows `Unavailable`, and logs only when an outage starts and ends, not at each try in between."""

    def __init__(self, work: str) -> None:
        self._work = work
        self.ongoing = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        away = isinstance(error, Unavailable)
        if away and not self.ongoing:
            warn("keeper_waiting", f"{self._work} has to wait. {error}")
        elif error is None and self.ongoing:
            log("keeper_resumed", f"{self._work} has resumed.")
        self.ongoing = away
        return away
