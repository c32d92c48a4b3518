"""A package that we know nothing of adds a connector and a secret store, and a real fleet uses both."""

import json
import site
import socket
import subprocess
import venv
from pathlib import Path

import jsonschema_rs
import pytest
import redis
import yaml

from reach_workers.devstack.redis_server import redis_program
from tests.support.fleet import Fleet, eventually
from tests.support.kernel import without_landlock
from tests.support.manual import examples

PACKAGE = Path(__file__).parent / "package"
PAGE = "how-to/add-a-connector.md"
PASSWORD = "k3Jx9-vQ72-mmPa"
[REGISTRY] = examples(PAGE, "yaml")
FROM_THE_STORE = "secrets: {CACHE_PASSWORD: {netrc: cache.example}}"
BROKEN = "[reach_workers.connectors]\nbroken = no_such_module:Connector\n"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment of its own, with our packages behind the new one and a broken one."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    python = str(folder / "bin" / "python")
    options = ("--quiet", "--no-index", "--no-build-isolation", "--no-deps")
    subprocess.run([python, "-m", "pip", "install", *options, PACKAGE], check=True)
    (broken := packages / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(BROKEN)
    return python


@pytest.fixture(scope="module")
def cache_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = ("--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", "")
    with subprocess.Popen([redis_program(), *options], stdout=subprocess.DEVNULL) as server:
        yield port
        server.kill()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, python, cache_port):
    netrc = tmp_path_factory.mktemp("home") / "netrc"
    netrc.write_text(f"machine cache.example login default password {PASSWORD}\n")
    files = {"cache.yaml": REGISTRY, "secrets.yaml": FROM_THE_STORE}
    env = {"CACHE_PORT": str(cache_port), "NETRC": str(netrc)}
    with Fleet(tmp_path_factory.mktemp("project"), files, env) as fleet:
        fleet.python = python
        fleet.worker()
        yield fleet


def reach(python, folder, *arguments):
    command = [python, "-m", "reach_workers", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_manual_shows_this_package():
    assert examples(PAGE, "python") == [(PACKAGE / "reach_cache.py").read_text()]
    [project] = examples(PAGE, "toml")
    assert (PACKAGE / "pyproject.toml").read_text().startswith(project)


def test_its_tools_run_with_a_secret_from_its_store(fleet, cache_port):
    bot = fleet.client("cache-bot")
    stored = bot.call("sessions.set", {"key": "greeting", "value": "hello"})
    assert stored.data == {"stored": True}, stored.error
    assert bot.call("sessions.get", {"key": "greeting"}).data == {"value": "hello"}
    with redis.Redis("127.0.0.1", cache_port, password=PASSWORD) as cache:
        assert cache.get("greeting") == b"hello"


def test_its_tools_are_checked_and_masked_like_any_others(fleet, cache_port):
    bot = fleet.client("cache-bot")
    assert bot.call("sessions.get", {}).error.type == "ValidationError"
    missing = bot.call("sessions.get", {"key": "gone"}).error
    assert (missing.type, missing.message) == ("ToolError", "Nothing is cached under 'gone'.")
    with redis.Redis("127.0.0.1", cache_port, password=PASSWORD) as cache:
        cache.set("leak", PASSWORD)
    assert bot.call("sessions.get", {"key": "leak"}).data == {"value": "[masked]"}


def test_an_error_of_its_library_is_reported_as_a_python_tool_s_would_be(fleet, cache_port):
    with redis.Redis("127.0.0.1", cache_port, password=PASSWORD) as cache:
        cache.rpush("a-list", "item")
    error = fleet.client("cache-bot").call("sessions.get", {"key": "a-list"}).error
    assert error.type == "ToolError" and error.message.startswith("ResponseError: WRONGTYPE")


def test_overrides_reach_its_tools(fleet):
    renamed = "    overrides: {get: {name: sessions.read}}\n    rate_limit"
    fleet.write({"cache.yaml": REGISTRY.replace("    rate_limit", renamed)})
    bot = fleet.client("cache-bot")
    eventually(lambda: bot.call("sessions.read", {"key": "gone"}).error.type == "ToolError", 60)
    fleet.write({"cache.yaml": REGISTRY})
    eventually(lambda: bot.call("sessions.get", {"key": "gone"}).error.type == "ToolError", 60)


def test_a_new_version_of_its_package_does_not_inherit_approvals(tmp_path, python):
    (tmp_path / "cache.yaml").write_text(REGISTRY)
    script = """if True:
        from reach_workers.registry.loading import read_registry
        print(read_registry(".", {}).parts["upstream:sessions"].resolve()[0].operation.tool.digest)
    """

    def digest():
        return subprocess.check_output([python, "-c", script], cwd=tmp_path)

    [metadata] = Path(python).parents[1].glob("lib/*/site-packages/reach_cache-*/METADATA")
    before, text = digest(), metadata.read_text()
    assert digest() == before
    metadata.write_text(text.replace("\nVersion: ", "\nVersion: 9"))
    try:
        assert digest() != before
    finally:
        metadata.write_text(text)


def test_mistakes_in_its_configuration_have_their_lines(tmp_path, python):
    (tmp_path / "registry").mkdir()
    text = "upstreams:\n  a:\n    cache:\n      hots: x\n      port: 0\n      password_secret: P\n"
    (tmp_path / "registry" / "a.yaml").write_text(text + "  b: {cahce: {}}\n  c: {broken: {}}\n")
    assert json.loads(reach(python, tmp_path, "check", "--json").stdout)["problems"] == [
        "a.yaml:3: `host` is missing",
        "a.yaml:4: unknown key 'hots'; did you mean 'host'?",
        "a.yaml:5: `port` must be at least 1",
        "a.yaml:7: unknown key 'cahce'; did you mean 'cache'?",
        "a.yaml:8: the connector 'broken' cannot be loaded: ModuleNotFoundError: "
        "No module named 'no_such_module'",
    ]


def test_the_schema_knows_its_connector_and_its_store(tmp_path, python):
    assert reach(python, tmp_path, "init").returncode == 0
    validator = jsonschema_rs.validator_for(json.loads((tmp_path / "registry.schema.json").read_text()))
    validator.validate(yaml.safe_load(REGISTRY) | yaml.safe_load(FROM_THE_STORE))
    assert not validator.is_valid(yaml.safe_load(REGISTRY.replace("port:", "prot:")))


def test_check_says_that_its_tools_need_confinement(tmp_path, python, monkeypatch):
    monkeypatch.delenv("REACH_UNCONFINED", raising=False)
    (tmp_path / "registry").mkdir()
    (tmp_path / "registry" / "cache.yaml").write_text(REGISTRY)
    warnings = json.loads(without_landlock(reach, python, tmp_path, "check", "--json").stdout)["warnings"]
    assert [each for each in warnings if each.startswith("sessions.get: ") and "REACH_UNCONFINED" in each]
