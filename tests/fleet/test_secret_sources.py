"""Secrets come from `.env`, files and Vault, and change without a restart."""

import asyncio
import os
import subprocess
import threading
import tomllib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from reach_workers.devstack.system import free_port
from reach_workers.errors import ConfigError
from reach_workers.secret_stores import VaultStore
from tests.fleet.support import PATIENCE, outcome, pointed_at, read, registry
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.programs import need

REGISTRY = registry(
    read("open"),
    *(
        read(name, auth={"type": "bearer", "credential_env": name.upper()})
        for name in ("in_env", "in_file", "in_vault", "stuck")
    ),
    secrets={
        "IN_FILE": {"file": "token"},
        "IN_VAULT": {"vault": "secret/shop/live#token"},
        "STUCK": {"vault": "secret/stuck#token"},
    },
)


def sends(bot, api, tool, token):
    return bot.call(tool).status == "success" and api.log[-1].headers["Authorization"] == f"Bearer {token}"


def assert_missing(bot, tool):
    result = eventually(lambda: (result := bot.call(tool)).error and result)
    assert outcome(result) == ("Unavailable", "no")
    assert tool.upper() in result.error.message
    assert bot.call("open").status == "success"


@pytest.mark.parametrize(
    ("tool", "file", "form"), [("in_env", ".env", "IN_ENV={}\r\n"), ("in_file", "token", "{}\n")]
)
def test_a_secret_is_added_rotated_and_withdrawn(fleet, bot, api, tool, file, form):
    assert_missing(bot, tool)
    for token in ("first-value-1", "second-value-2"):
        (fleet.root / file).write_text(form.format(token))
        eventually(lambda token=token: sends(bot, api, tool, token))
    assert "value" not in repr(bot.call(tool, {"tag": "first-value-1", "echo": True}).data)
    (fleet.root / file).unlink()
    assert_missing(bot, tool)


def test_a_faulty_line_in_the_env_file_is_reported_and_withdraws_nothing(fleet, bot, api):
    file = fleet.root / ".env"
    file.write_text("IN_ENV=kept-value")
    eventually(lambda: sends(bot, api, "in_env", "kept-value"))
    try:
        file.write_text('IN_ENV="other-value')
        [problem] = eventually(lambda: fleet.ledger("status").workers[0].problems)
        assert ".env:1: " in problem
        assert sends(bot, api, "in_env", "kept-value")
    finally:
        file.unlink()


def test_the_manuals_store_is_found_through_its_entry_point(tmp_path, api):
    package = tmp_path / "packages"
    (package / "my_stores-1.dist-info").mkdir(parents=True)
    (package / "my_stores.py").write_text(manual.examples("how-to/secrets.md", "python")[0])
    project = tomllib.loads(manual.examples("how-to/secrets.md", "toml")[0])["project"]
    [(group, stores)] = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in stores.items())]
    (package / "my_stores-1.dist-info/entry_points.txt").write_text("\n".join(lines))
    (tmp_path / "keys.json").write_text('{"shop": "value-from-json"}')
    files = registry(read("shop", auth={"type": "bearer", "credential_env": "SHOP_TOKEN"}))
    files["secrets.yaml"] = manual.examples("how-to/secrets.md", "yaml")[-1]
    with Fleet(tmp_path, pointed_at(api, files), {"PYTHONPATH": str(package)}) as fleet:
        fleet.worker()
        bot = fleet.client()
        assert sends(bot, api, "shop", "value-from-json")
        (tmp_path / "keys.json").write_text('{"shop": "value-from-json')
        message = eventually(lambda: bot.call("shop").error).message
        assert "json, raised JSONDecodeError" in message and "value-from" not in message


@pytest.fixture
def hanging_vault():
    """Its address, and the paths that it was asked for. It never ends an answer, nor falls silent."""
    asked, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(400)  # its token cannot be renewed

        def do_GET(self):
            asked.append(self.path)
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while not over.wait(0.2):
                    self.wfile.write(b" ")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        over.set()
        server.shutdown()


def test_a_vault_that_hangs_delays_no_other_secret(fleet, bot, api, hanging_vault):
    address, asked = hanging_vault
    file, vault_lines = fleet.root / ".env", f"VAULT_ADDR={address}\nVAULT_TOKEN=test-token\n"
    file.write_text(f"{vault_lines}IN_ENV=first-value-1")
    eventually(lambda: sends(bot, api, "in_env", "first-value-1"))
    waiting = bot.call("stuck", wait=0)
    eventually(lambda: len(asked) >= 2)  # to start the sandbox, and to rotate
    file.write_text(f"{vault_lines}IN_ENV=second-value-2")
    eventually(lambda: sends(bot, api, "in_env", "second-value-2"))
    bot.cancel(waiting.call_id)
    file.unlink()


@pytest.fixture
def vault(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    options = [
        "-dev",
        "-dev-no-store-token",
        "-dev-root-token-id=test-token",
        f"-dev-listen-address={address}",
    ]
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    server = subprocess.Popen([need("vault"), "server", *options], env=env, stdout=subprocess.DEVNULL)
    with httpx.Client(base_url=f"http://{address}", headers={"X-Vault-Token": "test-token"}) as client:

        def ready():
            with suppress(httpx.TransportError):
                return client.get("/v1/secret/config").is_success

        try:
            eventually(ready, PATIENCE)
            yield server, client
        finally:
            server.kill()
            server.wait()


def test_a_secret_in_vault_is_rotated_and_outlasts_an_outage(fleet, bot, api, vault):
    server, client = vault
    (fleet.root / ".env").write_text(f"VAULT_ADDR={client.base_url}\nVAULT_TOKEN=wrong-token\n")
    assert "HTTP 403" in bot.call("in_vault").error.message
    (fleet.root / ".env").write_text(f"VAULT_ADDR={client.base_url}\nVAULT_TOKEN=test-token\n")
    assert_missing(bot, "in_vault")
    client.post("/v1/secret/data/shop/live", json={"data": {"token": {"on": True}}}).raise_for_status()
    env = {"VAULT_ADDR": str(client.base_url), "VAULT_TOKEN": "test-token"}
    assert asyncio.run(VaultStore().read("secret/shop/live#token", env)) == '{"on":true}'
    with pytest.raises(ConfigError, match="VAULT_CACERT"):
        asyncio.run(VaultStore().read("secret/shop/live#token", env | {"VAULT_CACERT": "absent.pem"}))
    for token in ("first-value-1", "second-value-2"):
        client.post("/v1/secret/data/shop/live", json={"data": {"token": token}}).raise_for_status()
        eventually(lambda token=token: sends(bot, api, "in_vault", token))
    server.kill()
    log = fleet.processes[0].log
    eventually(lambda: "vault_away" in log.read_text())
    assert sends(bot, api, "in_vault", "second-value-2")
    assert "-token" not in log.read_text()
