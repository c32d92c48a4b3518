"""`reach status --watch`: the console's overview in a terminal."""

import asyncio
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from reach_workers.catalog.definitions import Catalog
from reach_workers.catalog.names import matches
from reach_workers.cli.common import with_ledger
from reach_workers.cli.output import counted, json_text
from reach_workers.errors import Unavailable
from reach_workers.keeper.overview import Overview, ToolView, latency, overview, share, throughput
from reach_workers.ledger import Ledger
from reach_workers.logs import escape_controls
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.activity import ActivityHistory

EVERY_SECONDS = 2
_FRAME_LINES = 5
_WIDEST_NAME = 48
_LONGEST_REASON = 200
_FIGURES = ("RATE", "LATENCY", "FAILED", "QUEUED", "WORKERS")
_PIPE_WIDTH = 200
_BARS = " ▁▂▃▄▅▆▇█"
_STYLES = {
    "failing": "bold red",
    "held": "yellow",
    "stopped": "red",
    "slow": "yellow",
    "ok": "green",
    "idle": "dim",
}


def watch(settings: Settings, pattern: str, as_json: bool, show_all: bool) -> None:
    """Until Ctrl-C. Into a pipe, each overview follows the last."""
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    url, database = settings.redis_url, (settings.database_url, *settings.secret_keys)
    store = cache(lambda: AuditStore(*database))
    live = Live(console=console, screen=True, auto_refresh=False) if sys.stdout.isatty() else None

    def show(seen: Overview | Unavailable) -> None:
        if as_json:
            print(json_text(_as_data(seen)), flush=True)
        elif live:
            live.update(_frame(seen), refresh=True)
        else:
            console.print(_frame(seen), "")

    with suppress(KeyboardInterrupt), live if live and not as_json else nullcontext():
        with_ledger(url, lambda ledger: _follow(ledger, store, pattern, show_all, show))


async def _follow(
    ledger: Ledger, store: Callable[[], AuditStore], pattern: str, show_all: bool, show: Callable[[Any], None]
) -> None:
    while True:
        rows = slice(None if show_all else max(1, shutil.get_terminal_size((80, 40)).lines - _FRAME_LINES))
        try:
            fleet, catalog = await ledger.status(), await ledger.catalog() or Catalog([])
            show(overview(fleet, catalog, store, lambda name: matches((pattern,), name), rows))
        except Unavailable as outage:
            show(outage)
        await asyncio.sleep(EVERY_SECONDS)


def _frame(seen: Overview | Unavailable) -> Group:
    clock = Text(f"Reach, {datetime.now(UTC):%H:%M:%S} UTC. Ctrl-C stops watching.", "dim")
    if isinstance(seen, Unavailable):
        return Group(clock, _cell(str(seen), "red"))
    count = Text(f"{seen.troubled:,} of {counted(seen.matching, 'tool')} in trouble.")
    warnings = (_cell(each, "red") for each in seen.warnings[:3])
    return Group(clock, _headline(seen.fleet), count, *warnings, "", *_rows(seen.tools))


def _headline(fleet: ActivityHistory) -> Text:
    total = fleet.total
    if not total.calls:
        return Text("No calls in the last 5 minutes.")
    success = (f"{share(total.succeeded, total.calls)} of {counted(total.calls, 'call')} succeeded", "bold")
    return Text.assemble(success, f" in 5 minutes; {throughput(fleet.rate)} ", (_bars(fleet), "blue"))


def _rows(tools: list[ToolView]) -> Iterator[Text]:
    """A reason has a line of its own: beside the figures, 80 columns would leave it no room."""
    width = min(max(map(cell_len, ["TOOL", *(each.status.name for each in tools)])), _WIDEST_NAME) + 4
    yield _cell_row(width, "TOOL", Text("STATE"), _FIGURES, "bold")
    for status, state, reasons, history in tools:
        total = history.total
        figures = [throughput(history.rate), latency(total), share(total.failed, total.calls)]
        depths = [f"{status.waiting + status.released:,}", str(status.workers)]
        cells = (*(figures if total.calls else "---"), *depths)
        yield _cell_row(width, status.name, Text(state, _STYLES[state]), cells)
        if reasons:
            yield Text.assemble("  ", _cell("; ".join(reasons)[:_LONGEST_REASON], "dim"))


def _cell_row(width: int, name: str, state: Text, figures: Iterable[str], style: str = "") -> Text:
    numbers = "".join(f"{each:>9}" for each in figures)
    padded = f"{set_cell_size(name, width - 2)}  "
    return Text.assemble(padded, state, " " * (7 - len(state)), numbers, style=style, no_wrap=True)


def _bars(history: ActivityHistory) -> str:
    most = max(each.calls for each in history.steps) or 1
    return "".join(_BARS[-(-each.calls * 8 // most)] for each in history.steps)


def _cell(text: str, style: str = "") -> Text:
    return Text(" ".join(escape_controls(text).split()), style)


def _as_data(seen: Overview | Unavailable) -> dict[str, Any]:
    if isinstance(seen, Unavailable):
        return {"fleet": None, "tools": [], "warnings": [str(seen)]}
    tools = [
        {"name": status.name, "state": state, "reasons": reasons, "status": status, **_figures(history)}
        for status, state, reasons, history in seen.tools
    ]
    return {"fleet": _figures(seen.fleet), "tools": tools, "warnings": seen.warnings}


def _figures(history: ActivityHistory) -> dict[str, Any]:
    return {"rate": round(history.rate, 3), "total": history.total, "errors": history.errors}
