"""Starting a worker: the checks that fail early, then Celery."""

import asyncio
import os
import secrets
import socket
from fnmatch import fnmatchcase

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.ledger import Ledger
from reach_workers.ledger.status import WorkerStatus
from reach_workers.logs import log_to_stdout, warn
from reach_workers.sandbox.confinement import confines_files, in_force
from reach_workers.settings import Settings
from reach_workers.worker.discovery import Discovery, Loaded
from reach_workers.worker.pool import run_celery
from reach_workers.worker.runner import Runner


def start(settings: Settings, tools: list[str], exclude: list[str], name: str | None) -> int:
    log_to_stdout("worker")
    name = name or f"reach-{os.getpid()}"
    me = WorkerStatus(
        id=secrets.token_hex(6),
        name=name if "@" in name else f"{name}@{socket.gethostname()}",
        pid=os.getpid(),
        tools=tools,
        exclude=exclude,
        confinement=in_force(),
        unconfined=settings.unconfined and not confines_files(),
    )
    for warning in me.warnings():
        warn("unconfined", warning)
    url = settings.redis_url
    discovery = Discovery(settings, me)
    loaded = asyncio.run(_prepare(url, discovery))
    _require_matches(me, loaded)
    return run_celery(url, me.name, lambda: Runner(url, settings, me, discovery, loaded))


async def _prepare(url: str, discovery: Discovery) -> Loaded:
    loaded = await discovery.load()
    await _check_redis(url)
    return loaded


async def _check_redis(url: str) -> None:
    ledger, warned = Ledger(url), False
    try:
        while True:
            try:
                return await ledger.check()
            except Unavailable as error:
                if not warned:
                    warn("redis_away", f"{error} Waiting for it.")
                warned = True
                await asyncio.sleep(0.2)
    finally:
        await ledger.close()


def _require_matches(me: WorkerStatus, loaded: Loaded) -> None:
    """A mistyped glob would give a worker that looks healthy and serves nothing."""
    names = [tool.name for source in loaded.sources.values() for tool in source.tools]
    matches = any(fnmatchcase(name, glob) for glob in me.tools for name in names)
    if me.tools and not loaded.missing and not matches:
        raise ConfigError(f"--tools {' '.join(me.tools)} matches no tool in the registry.")
