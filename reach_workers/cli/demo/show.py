"""Sets the demo's scene in a temporary folder, and runs its steps."""

import asyncio
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections import deque
from contextlib import AsyncExitStack, chdir
from pathlib import Path

from reach_workers.cli.demo import shop_registry, steps
from reach_workers.cli.demo.scene import Scene, StepFailed
from reach_workers.cli.demo.shop_api import ShopApi
from reach_workers.cli.demo.trail import audit_trail
from reach_workers.cli.output import Styled, say
from reach_workers.client import AsyncReach
from reach_workers.devstack.local_stack import LocalStack, parse_line
from reach_workers.sandbox.confinement import confines_files
from reach_workers.settings import Settings

AGENTS = ("support-bot", "faq-bot")
STEPS = (
    steps.success,
    steps.corrected_argument,
    steps.refusal,
    steps.repeated_refund,
    steps.approval,
    steps.rate_limit,
    steps.killed_worker,
    audit_trail,
)


def run_demo() -> None:
    say(Styled("Reach Workers demo", "bold"))
    say(Styled("Starting Redis, two workers, the gateway, the audit keeper and a small shop's API…", "dim"))
    if not confines_files():
        note = (
            "This kernel cannot confine tools. The demo holds no real secrets, so it sets REACH_UNCONFINED=1."
        )
        say(Styled(note, "yellow"))
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="reach-demo-") as folder, chdir(folder):
        asyncio.run(_perform(Path.cwd()))
    say(
        "\n",
        Styled(f"All {len(STEPS)} steps held", "bold green"),
        f", in {time.monotonic() - started:.0f} s.",
    )
    say("Now try your own, in a new folder: ", Styled("reach init && reach up", "bold"))


async def _perform(folder: Path) -> None:
    log: deque[tuple[str, str]] = deque(maxlen=40)
    api = ShopApi(token=secrets.token_urlsafe(24))
    async with AsyncExitStack() as undo:
        await undo.enter_async_context(api.serving())
        stack = LocalStack(
            _project(folder, api), workers=2, gateway_port=0, on_line=lambda *line: log.append(line)
        )
        stack.start()
        # In a thread: a draining worker may still need an answer from the API on this loop.
        undo.push_async_callback(asyncio.to_thread, stack.stop)
        agents = {name: await undo.enter_async_context(AsyncReach(stack.url, agent=name)) for name in AGENTS}
        try:
            await _run_steps(Scene(stack, api, agents))
        except StepFailed:
            _show_log(list(log))
            raise


async def _run_steps(scene: Scene) -> None:
    for number, step in enumerate(STEPS, 1):
        say("\n", Styled(f"{number}. {step.__doc__}", "bold"))
        await step(scene)


def _project(folder: Path, api: ShopApi) -> Settings:
    """None of the user's own settings may point the demo at a real Redis, database or shop."""
    shutil.copytree(shop_registry(), folder / "shop" / "registry")
    for name in [name for name in os.environ if name.startswith(("REACH_", "CELERY_"))]:
        del os.environ[name]
    # TMPDIR: the killed worker cannot remove its sandboxes' temporary folders.
    own = {"SHOP_URL": api.url, "SHOP_TOKEN": api.token, "TMPDIR": str(folder), "REACH_UNCONFINED": "1"}
    return Settings(folder / "shop", {**os.environ, **own})


def _show_log(log: list[tuple[str, str]]) -> None:
    for child, line in log:
        if message := parse_line(line).message:
            say(Styled(f"{child}: {message}", "dim"), stderr=True)
