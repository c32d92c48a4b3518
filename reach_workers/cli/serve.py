"""The commands that keep running: `reach worker`, `keeper`, `gateway`, `mcp` and `up`."""

import shlex
import signal
import time
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

import typer

from reach_workers.cli.access import sign_in_link
from reach_workers.cli.check import checked_registry, contents
from reach_workers.cli.common import read_globs
from reach_workers.cli.demo import is_shop
from reach_workers.cli.output import Styled, counted, json_text, log_line, say
from reach_workers.errors import ConfigError
from reach_workers.logs import about_calls
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.catalog.definitions import Catalog, Tool
    from reach_workers.devstack.local_stack import LocalStack
    from reach_workers.worker.discovery import CheckReport

METRICS_PORT = 9464
GATEWAY_PORT = 8000

Port = Annotated[int, typer.Option(min=0, max=65535, help="The gateway's port; 0 takes a free one.")]
MetricsPort = Annotated[int, typer.Option(min=0, max=65535, help="The port of /metrics; 0 serves none.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]


def worker(
    tools: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Run only these tools. May be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Do not run these tools. May be repeated.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Its name in `reach status` and the audit.")] = None,
    drain_seconds: Annotated[
        int | None,
        typer.Option(
            min=0, help="When told to stop, cut running calls off after this long. By default they finish."
        ),
    ] = None,
) -> None:
    """Run tool calls from the queues."""
    from reach_workers.worker import run_worker

    raise typer.Exit(run_worker(Settings.load(), read_globs(tools), read_globs(exclude), name, drain_seconds))


def keeper(
    metrics_port: MetricsPort = METRICS_PORT,
    host: Host = "127.0.0.1",
) -> None:
    """Store audit events and serve metrics."""
    from reach_workers.keeper.process import run_keeper

    run_keeper(Settings.load(), metrics_port or None, host)


def gateway(
    port: Port = GATEWAY_PORT,
    host: Host = "127.0.0.1",
    processes: Annotated[int, typer.Option(min=1, max=64, help="How many processes share the port.")] = 1,
) -> None:
    """Serve the HTTP API, MCP and the console."""
    from reach_workers.console.site import routes
    from reach_workers.gateway.server import run_gateway

    run_gateway(Settings.load(), routes, host, port, processes)


def mcp(
    url: Annotated[
        str | None, typer.Option(help="The gateway. By default REACH_URL, else this folder's `reach up`.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="The user that the agent acts for.")] = None,
    search: Annotated[
        bool, typer.Option("--search", help="List only a search tool and a call tool.")
    ] = False,
    portable_names: Annotated[
        bool, typer.Option("--portable-names", help="List tools by their aliases, which have no dots.")
    ] = False,
) -> None:
    """Serve MCP on standard input and output, through the gateway.

    The agent's key is read from REACH_KEY.
    """
    import asyncio

    from reach_workers.client.reach import gateway_url, transport_factory
    from reach_workers.gateway.mcp.protocol import PATH, USER_HEADER

    settings = Settings.load()
    gateway, key = (url or gateway_url(settings)).strip(), settings.get("KEY") or ""
    transport_factory(gateway, None, key)  # refuses a URL or key that cannot be one
    headers = {"Authorization": f"Bearer {key}"}
    if user is not None:
        if not (user and user.isprintable()):
            raise ConfigError("--user must be a name.")
        headers[USER_HEADER] = user
    view = ({"mode": "search"} if search else {}) | ({"names": "portable"} if portable_names else {})
    endpoint = gateway.rstrip("/").removesuffix(PATH) + PATH

    from reach_workers.gateway.mcp.bridge import run_bridge  # last, since it loads the SDK

    asyncio.run(run_bridge(f"{endpoint}?{urlencode(view)}" if view else endpoint, headers))


def up(
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help=f"The gateway's port: {GATEWAY_PORT}, or a free one if that is taken."
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=64, help="How many worker processes to run.")] = 1,
    metrics_port: MetricsPort = METRICS_PORT,
) -> None:
    """Run Redis, workers, the keeper and the gateway on this machine."""
    from reach_workers.devstack.local_stack import LocalStack
    from reach_workers.devstack.system import free_port

    settings = Settings.load()
    report = checked_registry(settings)
    port = free_port(GATEWAY_PORT) if port is None else port
    stack = LocalStack(
        settings,
        workers=workers,
        gateway_port=port,
        metrics_port=metrics_port,
        on_line=_show_line,
        grace_seconds=inf,
    )
    try:
        _interrupt_on_signals(stack)
        with stack:
            _welcome(stack, report, metrics_port)
            _wait_for_interrupt()
    except KeyboardInterrupt:
        log_line("up", "Stopped.")


def _show_line(child: str, line: str) -> None:
    from reach_workers.devstack.local_stack import parse_line

    record = parse_line(line)
    if record.message:
        styles = {"warning": "yellow", "error": "red", "critical": "bold red"}
        log_line(
            child, about_calls(record.call_id, record.call_ids) + record.message, styles.get(record.level, "")
        )


def _interrupt_on_signals(stack: "LocalStack") -> None:
    """Only the first signal interrupts, so that the stop itself runs to its end."""
    stopping = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            stack.kill_children()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        signal.signal(signal.SIGHUP, handle)


def _wait_for_interrupt() -> None:
    try:
        while True:
            time.sleep(0.5)  # short, since a signal that another thread receives does not end a sleep
    finally:
        log_line("up", "Letting running calls finish. Ctrl-C stops them now.")


def _welcome(stack: "LocalStack", report: "CheckReport", wanted_port: int) -> None:
    catalog = report.catalog
    served = sum(len(source.tools) for source in report.loaded.sources.values())  # as a worker counts
    fleet = f"{contents(catalog, served - len(catalog.tools))} on {counted(len(stack.workers), 'worker')}"
    lines: list[object] = ["\n", Styled("Reach is ready", "bold green"), f": {fleet}.\n"]
    lines += [f"  Console  {sign_in_link(stack.settings)}\n", " " * 11]
    lines += ["(works once, for 10 minutes; ", Styled("reach console", "bold"), " prints another)\n"]
    keys = Styled("reach keys create", "bold")
    lines += [f"  Gateway  {stack.gateway_url} (", keys, " makes a key for it)\n"]
    if stack.metrics_port:
        moved = f" (port {wanted_port} is taken)" if stack.metrics_port != wanted_port else ""
        lines.append(f"  Metrics  http://127.0.0.1:{stack.metrics_port}/metrics{moved}\n")
    if is_shop(stack.settings.registry):
        lines += ["  Shop API ", Styled("reach demo --serve", "bold"), " runs it, in another terminal\n"]
    lines += ["  Try      ", Styled(_first_call(catalog), "bold"), "\n"]
    say(*lines, "Saved changes to the registry apply at once. Ctrl-C stops everything.\n")


def _first_call(catalog: "Catalog") -> str:
    """A command to try first: a call that only reads and has example arguments, else `reach tools`."""
    from reach_workers.admission import Admission

    admission = Admission(catalog)
    for agent in list(catalog.agents)[:20]:
        for tool in admission.visible(agent):
            if tool.level == "L1" and (arguments := _example(tool)):
                return shlex.join(["reach", "call", tool.name, json_text(arguments), "--agent", agent])
    return "reach tools"


def _example(tool: "Tool") -> dict[str, Any] | None:
    from reach_workers.catalog.schemas import properties, required

    schemas = properties(tool.input_schema)
    try:
        return {name: schemas[name]["examples"][0] for name in required(tool.input_schema)}
    except (LookupError, TypeError):
        return None
