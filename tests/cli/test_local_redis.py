import os
import socket
import time
from urllib.parse import urlsplit

import pytest
import rattler.exceptions
import redis

from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.errors import ConfigError, Unavailable


@pytest.fixture
def server(tmp_path):
    server = LocalRedis(tmp_path / "a folder with spaces")
    server.start()
    yield server
    server.stop()


def ask(url, *command):
    with redis.from_url(url, decode_responses=True) as client:
        return client.execute_command(*command)


def test_it_needs_a_password_that_others_cannot_see(server, tmp_path):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"DBSIZE\r\n")
        assert connection.recv(100).startswith(b"-NOAUTH")
    assert address.password not in str(server.process.args)
    holders = [
        path for path in tmp_path.glob("*/*") if path.is_file() and address.password in path.read_text()
    ]
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}


def test_it_listens_on_loopback_and_never_evicts(server):
    with redis.from_url(server.url, decode_responses=True) as client:
        config = client.config_get("*")
    assert (config["bind"], config["maxmemory-policy"]) == ("127.0.0.1", "noeviction")
    assert config["maxmemory"] == str(1 << 30)


def test_it_never_answers_before_it_has_written(server):
    with redis.from_url(server.url) as client:
        end = time.monotonic() + 1.5  # Redis would postpone writes during its first fsync, after a second
        while time.monotonic() < end:
            client.set("key", "x" * 2000)
            assert client.info("persistence")["aof_buffer_length"] == 0


def test_url_and_data_survive_a_kill(server):
    url = server.url
    ask(url, "SET", "kept", "yes")
    server.process.kill()
    server.process.wait()
    assert server.start() == url
    assert ask(url, "GET", "kept") == "yes"


def test_it_moves_when_its_port_is_taken(server):
    before = urlsplit(server.url)
    ask(server.url, "SET", "kept", "yes")
    server.stop()
    with socket.create_server((before.hostname, before.port)):
        assert urlsplit(server.start()).port != before.port
    assert ask(server.url, "GET", "kept") == "yes"


def test_two_servers_never_share_a_folder(server, tmp_path):
    with pytest.raises(Unavailable, match="Another Redis still runs"):
        LocalRedis(tmp_path / "a folder with spaces").start()
    assert ask(server.url, "PING")


def test_a_failed_start_quotes_the_log(tmp_path):
    with pytest.raises(Unavailable, match="maxmemory"):
        LocalRedis(tmp_path, "--maxmemory", "plenty").start()


async def test_valkey_is_fetched_when_the_redis_on_path_is_too_old(tmp_path, monkeypatch):
    """Async, because the demo and users' async tests start Redis from inside an event loop."""
    old = tmp_path / "redis-server"
    old.write_text("#!/bin/sh\necho Redis server v=6.0.16\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = LocalRedis(tmp_path / "data")
    try:
        assert ask(server.start(), "INFO", "server")["server_name"] == "valkey"
    except ConfigError as error:
        if os.environ.get("CI") or not isinstance(error.__cause__, rattler.exceptions.GatewayError):
            raise  # only a machine without a network is excused
        pytest.skip("conda-forge cannot be reached")
    finally:
        server.stop()
