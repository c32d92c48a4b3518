"""What the ledger needs of a Redis, and the check that tries all of it."""

import re
from contextlib import suppress
from typing import NamedTuple

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.ledger.connection import RedisConnection, lua_library, run_script

# Those that no script uses. Each is given so that it has no effect, or fails at once for its arguments.
_DIRECT_COMMANDS = (
    "BLMOVE reach:check reach:check - - -",
    "BLMPOP - 1 reach:check RIGHT",
    "BLPOP reach:check -",
    "BRPOP reach:check -",
    "EVAL return 0",
    "MGET reach:check",
    "SCARD reach:check",
    "SETRANGE reach:check - -",
    "XLEN reach:check",
)
_SCRIPT_COMMAND = re.compile(r"\b(?:command|bulk)\('([A-Z]+)'(?:, '([A-Z]+)')?")
_FORBIDDEN = re.compile(
    r"NOPERM|no permission|unknown (redis |sub)?command|(?<!OOM command )not (allowed|supported)"
    r"|can't (run|access|publish)",
    re.IGNORECASE,
)
_RIGHTS = "If the user in REACH_REDIS_URL has an ACL, it needs `&* +info` and the other rights in the manual."
_UNTRUSTED = (
    "Name its authority in SSL_CERT_FILE. For a service that only has self-signed certificates, such as "
    "Heroku's, add ?ssl_cert_reqs=none to the URL."
)


class RedisReport(NamedTuple):
    is_full: bool  # new calls are refused
    warnings: dict[str, str]  # by their name in the log


async def check_redis(url: str) -> RedisReport:
    """Raises `ConfigError` for a Redis on which the guarantees cannot hold, or else `Unavailable`."""
    redis = RedisConnection(url)
    try:
        lines = (await redis.execute("INFO")).decode().splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        _check_settings(info)
        headroom = await _try_commands(redis)
        warnings = await _warnings(redis, info)
        await redis.subscribe("reach:check", lambda _: None)
    except Unavailable as error:
        if "certificate verify failed" in str(error):
            raise ConfigError(f"{error} {_UNTRUSTED}") from None
        if _FORBIDDEN.search(str(error)):
            cause = str(error).partition("unavailable: ")[2].partition(", with args")[0]
            raise ConfigError(f"This Redis forbids a command that Reach needs: {cause}. {_RIGHTS}") from None
        raise
    finally:
        await redis.close()
    return RedisReport(headroom <= 0, warnings)


def _check_settings(info: dict[str, str]) -> None:
    if int(info["redis_version"].split(".")[0]) < 7:
        raise ConfigError(f"Redis {info['redis_version']} is too old. Use Redis 7 or later, or Valkey.")
    if info.get("cluster_enabled") == "1":
        raise ConfigError(
            "This Redis is a Cluster, on which a script cannot change many keys. Use one server."
        )
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        raise ConfigError(
            f"Redis has maxmemory-policy {policy}, which could drop calls and audit events. "
            "Set it to noeviction."
        )


async def _try_commands(redis: RedisConnection) -> int:
    """A script that met a forbidden command would stop half done. Returns the bytes left for new calls."""
    problems = {}
    for line in _DIRECT_COMMANDS:
        try:
            await redis.execute(*line.split())
        except Unavailable as error:
            problems[line.split()[0]] = str(error)
    used = sorted({" ".join(words).strip() for words in _SCRIPT_COMMAND.findall(lua_library()[1])})
    errors, headroom = await run_script(
        redis, "check", {"commands": [each.split() for each in used]}, replicated=False
    )
    problems |= {f"{name} in a script": error.decode() for name, error in zip(used, errors, strict=True)}
    if missing := [name for name, problem in problems.items() if _FORBIDDEN.search(problem)]:
        raise ConfigError(f"This Redis forbids what Reach needs: {', '.join(missing)}. {_RIGHTS}")
    return int(headroom)


async def _warnings(redis: RedisConnection, info: dict[str, str]) -> dict[str, str]:
    warnings, forgetful = {}, info.get("aof_enabled") == "0"
    with suppress(Unavailable):  # hosted services forbid CONFIG
        forgetful |= b"everysec" in await redis.execute("CONFIG", "GET", "appendfsync")
    if forgetful:
        advice = "Set `appendonly yes` and `appendfsync always`."
        warnings["redis_forgetful"] = f"If this Redis is killed, calls can be lost or run twice. {advice}"
    if not any(int(info.get(name, 0)) for name in ("maxmemory", "total_system_memory")):
        warnings["redis_size_unknown"] = "This Redis does not tell its size, so it is taken to have 1 GB."
    return warnings
