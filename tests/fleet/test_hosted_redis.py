"""A Redis that forbids commands, as hosted services do."""

import asyncio
import json
import re
from urllib.parse import urlsplit

import pytest

from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.errors import ConfigError
from reach_workers.ledger.requirements import check_redis
from tests.fleet.support import read, registry

REGISTRY = registry(read("look"))


def without(fleet, *rights):
    fleet.redis.execute_command("ACL", "SETUSER", "app", "reset", "on", ">pw", "~*", "&*", "+@all", *rights)
    return f"redis://app:pw@127.0.0.1:{urlsplit(fleet.url).port}"


def health(fleet, *options, env=None):
    return json.loads(fleet.run("health", "--json", *options, env=env).stdout)


def test_no_script_uses_a_command_that_hosted_services_keep_from_scripts(fleet):
    [library] = fleet.redis.execute_command("FUNCTION", "LIST", "WITHCODE")
    used = set(re.findall(r"'([A-Z]{3,})\\?'", str(library)))
    assert "LPUSH" in used
    assert not used & {"ACL", "CLIENT", "CLUSTER", "COMMAND", "CONFIG", "INFO", "MEMORY", "ROLE", "SLOWLOG"}


@pytest.mark.parametrize(
    ("rights", "named"),
    [
        (["-fcall"], "fcall"),
        (["-info"], "info"),
        (["-subscribe"], "subscribe"),
        (["resetchannels"], "PUBLISH in a script"),
        (
            ["-blmove", "-lpos", "-pubsub", "-xadd"],
            "BLMOVE, LPOS in a script, PUBSUB NUMSUB in a script, XADD in",
        ),
    ],
)
def test_the_start_check_names_what_is_forbidden(fleet, rights, named):
    with pytest.raises(ConfigError, match=named):
        asyncio.run(check_redis(without(fleet, *rights)))


def test_it_asks_for_no_administrative_command(fleet):
    assert not asyncio.run(check_redis(without(fleet, "-@admin", "-client", "-command"))).is_full


def test_a_redis_without_functions_is_refused(tmp_path):
    server = LocalRedis(tmp_path, "--rename-command", "FUNCTION", "")
    try:
        with pytest.raises(ConfigError, match="unknown command 'FUNCTION'"):
            asyncio.run(check_redis(server.start()))
    finally:
        server.stop()


def test_health_is_not_green_while_calls_cannot_run(fleet, bot):
    assert health(fleet)["ok"]
    assert "XADD" in health(fleet, env={"REACH_REDIS_URL": without(fleet, "-xadd")})["problem"]
    fleet.redis.config_set("maxmemory", fleet.redis.info("memory")["used_memory"] // 2)
    try:
        assert "short of memory" in health(fleet)["problem"]
        assert bot.call("look").error.type == "Overloaded"
        assert health(fleet, "--worker-only")["ok"]
    finally:
        fleet.redis.config_set("maxmemory", "1gb")
