"""Redis over TLS, on a Unix socket and behind Sentinel."""

import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from celery import Celery

from reach_workers import Reach
from reach_workers.devstack.system import free_port
from reach_workers.errors import ConfigError
from reach_workers.ledger.connection import RedisAddress
from reach_workers.tls import CERTIFICATE_VARIABLES
from tests.support.fleet import Fleet, eventually
from tests.support.programs import need
from tests.support.replicated import Replicated

REGISTRY = {
    "access.yaml": "agents: {bot: {scopes: ['*']}}",
    "tools.py": '''
        from reach_workers import tool

        @tool(level="L1")
        async def echo(text: str) -> str:
            """Return the text."""
            return text
    ''',
}


def assert_serves(url):
    with Reach(url, agent="bot") as reach:
        eventually(lambda: reach.call("echo", {"text": "hi"}).data == "hi", 60)
    with Celery(set_as_current=False) as app:
        app.conf.update(RedisAddress(url).for_celery())
        eventually(lambda: app.control.ping(timeout=2, limit=1), 60)
        # What is linked to a task is sent, and its result stored, through connections of Celery's own.
        request = {"tool_name": "echo", "arguments": {"text": "hi"}, "agent_id": "bot"}
        first, second = (app.signature("reach.call", kwargs=request, queue="reach.echo") for _ in range(2))
        sent = first.apply_async(link=second)
        with app.connection() as broker:
            eventually(lambda: broker.default_channel.client.exists(f"celery-task-meta-{sent.id}"), 60)


def test_tls_checks_the_certificate(tmp_path, monkeypatch):
    certificate, key, port = tmp_path / "redis.crt", tmp_path / "redis.key", free_port(0)
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"port": port, "cert-file": certificate, "key-file": key, "auth-clients": "no"}
    arguments = [word for name, value in tls.items() for word in (f"--tls-{name}", str(value))]
    with Fleet(tmp_path, REGISTRY, redis_args=arguments) as fleet:
        untrusted = f"rediss://:{urlsplit(fleet.url).password}@127.0.0.1:{port}/0"
        url = f"{untrusted}?ssl_ca_certs={certificate}"
        fleet.worker(env={"REACH_REDIS_URL": url})
        assert_serves(url)
        with Reach(untrusted, agent="bot") as reach:
            refused = reach.call("echo", {"text": "hi"})
        assert (refused.error.type, refused.executed) == ("Unavailable", "no")
        assert "certificate" in refused.error.message

        assert (
            "ssl_cert_reqs=none" in fleet.run("worker", env={"REACH_REDIS_URL": untrusted}, timeout=60).stderr
        )
        assert_serves(f"{untrusted}?ssl_cert_reqs=none")

        for name in CERTIFICATE_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(tmp_path)
        (tmp_path / ".env").write_text("SSL_CERT_FILE=redis.crt")
        with Reach(untrusted, agent="bot") as reach:
            assert reach.call("echo", {"text": "hi"}).data == "hi"


def test_unix_socket(tmp_path_factory):
    root = tmp_path_factory.mktemp("u")
    with Fleet(root, REGISTRY, redis_args=["--unixsocket", str(root / "s")]) as fleet:
        url = f"unix://:{urlsplit(fleet.url).password}@{root / 's'}"
        fleet.worker(env={"REACH_REDIS_URL": url})
        assert_serves(url)


def test_celerys_remote_control_follows_a_failover_through_sentinel(tmp_path):
    with Fleet(tmp_path, REGISTRY) as fleet:
        redis = Replicated(fleet)
        fleet.worker()
        fleet.kill_redis()
        redis.await_switch()
        # Celery's own client finds no master until the Sentinel has wound the failover up.
        eventually(lambda: not redis.sentinel.sentinel_masters()["main"]["is_sdown"])
        assert_serves(fleet.url)


def test_a_user_with_the_documented_rights_works_in_its_own_database_and_one_with_fewer_is_told(tmp_path):
    (rights,) = re.findall(
        "ACL user, `(.*?)`", Path(__file__).parents[2].joinpath("docs/how-to/deploy.md").read_text()
    )
    with Fleet(tmp_path, REGISTRY) as fleet:
        url = f"valkey://app:a%3Bb@127.0.0.1:{urlsplit(fleet.url).port}?db=2&socket_timeout=5&protocol=3"
        fleet.redis.execute_command("ACL", "SETUSER", "app", "on", ">a;b", "~*", "+@all")
        refused = fleet.run("worker", env={"REACH_REDIS_URL": url}, timeout=60)
        assert "needs `&* +info`" in refused.stderr

        fleet.redis.execute_command("ACL", "SETUSER", "app", "reset", "on", ">a;b", *rights.split())
        fleet.spawn("worker", env={"REACH_REDIS_URL": url})
        assert_serves(url)
        assert fleet.redis.dbsize() == 0


@pytest.mark.parametrize(
    "url", ["localhost:6379", "redis://host:port", "redis://host/x", "redis+sentinel://:hunter2@host"]
)
def test_a_bad_url_is_named_without_its_password(url):
    with pytest.raises(ConfigError, match="REACH_REDIS_URL") as refusal:
        RedisAddress(url)
    assert "hunter2" not in str(refusal.value)
