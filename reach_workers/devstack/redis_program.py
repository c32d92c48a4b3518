"""Finding a Redis server program, or fetching one."""

import asyncio
import fcntl
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reach_workers.cli.output import say
from reach_workers.errors import ConfigError
from reach_workers.settings import cache_folder

OLDEST_VERSION = 7


def redis_program() -> str:
    """Redis 7+ or Valkey from PATH, else conda-forge's Valkey in the user's cache."""
    for name in ("redis-server", "valkey-server"):
        if (path := shutil.which(name)) and _major_version(path) >= OLDEST_VERSION:
            return path
    return str(_cached_valkey())


def _major_version(program: str) -> int:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\bv=(\d+)", banner)
    return int(found[1]) if found else 0


def _cached_valkey() -> Path:
    cache = cache_folder()
    prefix = cache / "valkey"
    complete = prefix / "installed"  # written last, so that an interrupted download is started again
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / "valkey.lock").open("w")
    except OSError as error:
        raise _cannot_fetch(error) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            say(f"No Redis {OLDEST_VERSION} or newer here: fetching Valkey into {prefix}", stderr=True)
            shutil.rmtree(prefix, ignore_errors=True)
            # The download gets its own thread because the caller's may already run an event loop.
            with tempfile.TemporaryDirectory(dir=cache) as downloads, ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _install(prefix, Path(downloads))).result()
            complete.touch()
    return prefix / "bin" / "valkey-server"


async def _install(prefix: Path, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, exceptions, install, solve

    try:
        records = await solve(
            ["conda-forge"],
            ["valkey-server"],
            gateway=Gateway(cache_dir=downloads / "index"),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    except (exceptions.GatewayError, exceptions.SolverError, exceptions.InstallerError) as error:
        raise _cannot_fetch(error) from error


def _cannot_fetch(error: Exception) -> ConfigError:
    return ConfigError(
        f"Could not fetch Valkey from conda-forge: {str(error).strip()}\n"
        f"Install redis-server ({OLDEST_VERSION} or newer) or valkey-server, or set REACH_REDIS_URL."
    )
