"""`reach up`."""

import signal
import time
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from reach_workers.cli.check import checked_registry, contents
from reach_workers.cli.console import sign_in_link
from reach_workers.cli.demo import is_shop
from reach_workers.cli.gateway import GATEWAY_PORT
from reach_workers.cli.output import Styled, counted, say
from reach_workers.cli.serve import METRICS_PORT, MetricsPort
from reach_workers.devstack.log_lines import show, show_line
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.devstack.local_stack import LocalStack
    from reach_workers.worker.discovery import Report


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
        settings, workers=workers, gateway_port=port, metrics_port=metrics_port, on_line=show_line
    )
    try:
        _interrupt_on_signals(stack)
        with stack:
            _welcome(stack, report, metrics_port)
            _wait_for_interrupt()
    except KeyboardInterrupt:
        show("up", "Stopped.")


def _interrupt_on_signals(stack: "LocalStack") -> None:
    """Only the first signal interrupts, so that the stop itself runs to its end."""
    stopping = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            stack.hurry()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        signal.signal(signal.SIGHUP, handle)


def _wait_for_interrupt() -> None:
    try:
        while True:
            time.sleep(0.5)  # short, since a signal that another thread receives does not end a sleep
    finally:
        show("up", "Letting running calls finish. Ctrl-C stops them now.")


def _welcome(stack: "LocalStack", report: "Report", wanted_port: int) -> None:
    from reach_workers.cli.suggestion import first_call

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
    lines += ["  Try      ", Styled(first_call(catalog), "bold"), "\n"]
    say(*lines, "Saved changes to the registry apply at once. Ctrl-C stops everything.\n")
