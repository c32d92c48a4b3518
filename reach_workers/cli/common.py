"""What several commands need: the project's folder, a connection to the ledger, and time options."""

import getpass
import os
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from reach_workers.errors import ConfigError, ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.ledger import Ledger

T = TypeVar("T")
TIME_FORMS = "2026-03-01, 2026-03-01T09:30 (UTC unless it names a zone), or a span such as 15m, 2h or 7d"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def project_settings() -> Settings:
    """The settings, for a command that writes to the database."""
    settings = Settings.load()
    # In the wrong folder, a command would write to a new database that nothing reads.
    if not (settings.get("DATABASE_URL") or settings.home.exists() or settings.registry.exists()):
        raise ConfigError(
            "There is no project here. Go to the folder of `reach up`, or set REACH_DATABASE_URL."
        )
    return settings


def append_lines(path: Path, lines: list[str], mode: int = 0o666) -> None:
    """What the file holds stays byte for byte. `mode` is for a new file."""
    if not path.exists():
        path.touch(mode)
    held = path.read_bytes()
    gap = "\n" if held and not held.endswith(b"\n") else ""
    with path.open("a", encoding="utf-8") as file:
        print(gap + "\n".join(lines), file=file)


def keep_out_of_git(settings: Settings) -> list[str]:
    """Name the files that hold secrets in .gitignore. Returns the lines that were added."""
    path = settings.root / ".gitignore"
    lines = path.read_text("utf-8-sig", errors="replace").splitlines() if path.exists() else []
    ignored = {line.strip().strip("/") for line in lines}
    wanted = [".env"]
    if settings.root in settings.home.parents:
        wanted.append(f"{settings.home.relative_to(settings.root)}/")
    if missing := [line for line in wanted if line.strip("/") not in ignored]:
        append_lines(path, missing)
    return missing


def short_path(path: Path, settings: Settings) -> Path:
    return path.relative_to(settings.root) if settings.root in path.parents else path


def with_ledger(url: str, work: Callable[["Ledger"], Awaitable[T]]) -> T:
    """Connects to Redis, runs `work` and disconnects."""
    import asyncio

    from reach_workers.ledger import Ledger

    async def connected() -> T:
        ledger = Ledger(url)
        try:
            return await work(ledger)
        finally:
            await ledger.close()

    return asyncio.run(connected())


def operator() -> str:
    """For the audit. The prefix keeps a login name apart from a person who proved theirs with a key."""
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return f"cli:{os.getuid()}"


def read_globs(options: list[str] | None) -> list[str]:
    return [glob for option in options or () for glob in option.replace(",", " ").split()]


def read_time(text: str, ahead: bool = False) -> datetime:
    """A span counts back from now, or forward if `ahead`."""
    text = text.strip()
    try:
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text):
            return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: float(span[1])}) * (1 if ahead else -1)
        return datetime.fromisoformat(text.upper())
    except (ValueError, OverflowError):
        raise ReachError(f"{text!r} is not a time. Write {TIME_FORMS}.") from None
