"""Files that ordinary code and programs expect to find, and those that must stay closed beside them."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from reach_workers.sandbox import system_files
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.kernel import needs_landlock
from tests.support.programs import need, node_program
from tests.upstream_mcp.support import ACCESS, data, served

pytestmark = needs_landlock()

TOOLS = """
    import importlib.resources, subprocess
    from pathlib import Path
    from reach_workers import tool

    HEADER = Path(__file__).with_name("rates.csv").read_text()

    @tool(level="L1")
    def header():
        return HEADER

    @tool(level="L1")
    def read(path: str):
        return Path(path).expanduser().read_bytes().decode("latin-1")

    @tool(level="L1")
    def cat(path: str):
        return subprocess.run(["cat", path], capture_output=True, text=True, check=True).stdout

    @tool(level="L1")
    def template():
        return importlib.resources.files("shop").joinpath("templates/mail.txt").read_text()

    @tool(level="L1", paths={"write": ["registry/cache"]})
    def remember():
        return Path("registry/cache/token.json").write_text("needle")

    @tool(level="L1", paths={"read": ["~/.aws"]}, timeout_seconds=60)
    def aws():
        import boto3
        session = boto3.Session(profile_name="reports")
        return [session.region_name, session.get_credentials().access_key]

    @tool(level="L1", paths={"write": ["repo"]})
    def git(arguments: list[str]):
        return subprocess.check_output(["git", "-C", "repo", *arguments], text=True)
"""
UPSTREAMS = """
    secrets: {CRM_TOKEN: {file: registry/crm-token.txt}}
    upstreams:
      hr: {files: registry/staff, exclude: [write]}
      stock: {sql: {credential_env: STOCK_URL, tables: [stock]}}
"""
OPEN = {
    "registry/rates.csv": "currency,rate",
    "registry/.env.example": "KEY=",
    "shop/__init__.py": "",
    "shop/templates/mail.txt": "Dear customer",
    "repo/.env.example": "KEY=",
    "home/.aws/config": "[profile reports]\nregion = eu-west-1\n",
    "home/.aws/credentials": "[reports]\naws_access_key_id = made-up\naws_secret_access_key = made-up\n",
}
CLOSED = [
    "registry/crm-token.txt",
    "registry/.env",
    "registry/deep/.env.production",
    "registry/.git/config",
    "registry/staff/salaries.csv",
    "registry/stock.data-wal",
    "registry/production.env",
    "shop/client.key",
    "shop/.env",
    "shop/.netrc",
    "shop/state/secret-key",
    "exports/orders.csv",
    "home/.ssh/config",
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    env = {
        "HOME": str(root / "home"),
        "STOCK_URL": "sqlite:///registry/stock.data",
        "REACH_HOME": "shop/state",
    }
    with Fleet(root, {**ACCESS, "tools.py": TOOLS, "upstreams.yaml": UPSTREAMS}, env) as fleet:
        with closing(sqlite3.connect(root / "registry/stock.data")) as database:
            database.execute("CREATE TABLE stock (needle)")
        fleet.write(OPEN | dict.fromkeys(CLOSED, "needle") | {"shop/state/redis-url": fleet.url}, ".")
        (root / "registry/shortcut.csv").symlink_to("../exports/orders.csv")
        fleet.write({"prices.py": manual.examples("how-to/python-tools.md", "python")[2]})
        fleet.write({"prices.csv": "sku,price\nA-1,12.50\n"})
        fleet.worker()
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def test_data_beside_a_tool_and_in_a_package_is_readable(reach):
    assert data(reach.call("prices.get", {"sku": "A-1"})) == "12.50"
    assert data(reach.call("template")) == "Dear customer"
    assert data(reach.call("read", {"path": "registry/.env.example"})) == "KEY="


@pytest.mark.parametrize(
    "path", [*CLOSED, "registry/stock.data", "registry/shortcut.csv", "registry/cache/token.json"]
)
def test_what_is_private_or_someone_elses_stays_closed(reach, path):
    data(reach.call("remember"))
    assert "PermissionError" in reach.call("read", {"path": path}).error.message


def test_a_file_that_is_being_imported_cannot_read_an_upstreams_folder(tmp_path):
    files = {"staff/salaries.csv": "needle", "a.yaml": UPSTREAMS}
    for name, text in (files | {"a.py": "open('registry/staff/salaries.csv')"}).items():
        (tmp_path / "registry" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "registry" / name).write_text(text)
    command = [sys.executable, "-m", "reach_workers", "check"]
    assert (
        "a.py:1: PermissionError"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("tool", ["read", "cat"])
def test_a_hint_names_the_path_as_a_registry_would(reach, tool):
    message = reach.call(tool, {"path": "exports/orders.csv"}).error.message
    assert 'paths: {read: ["exports/orders.csv"]}' in message


def test_what_is_granted_under_the_home_folder_is_found_there(reach):
    assert data(reach.call("aws")) == ["eu-west-1", "made-up"]
    assert 'paths: {read: ["~/.aws/config"]}' in reach.call("read", {"path": "~/.aws/config"}).error.message


def test_git_works_in_a_repository_that_tracks_an_example_file(fleet, reach):
    need("git")

    def git(*arguments):
        return data(reach.call("git", {"arguments": arguments}))

    git("init")
    git("add", "-A")
    git("-c", "user.name=Dana", "-c", "user.email=dana@example.com", "commit", "-m", "Begin")
    (fleet.root / "repo/.env.example").touch()
    assert git("status", "--short") == git("diff") == ""


def test_a_data_file_that_is_saved_again_reaches_a_warm_tool(fleet, reach):
    assert data(reach.call("header")) == "currency,rate"
    fleet.write({"draft": "currency,rate,date"}, ".")
    (fleet.root / "draft").replace(fleet.root / "registry/rates.csv")
    eventually(lambda: reach.call("header").data == "currency,rate,date")


def test_a_servers_blocked_write_names_the_line_that_allows_it(fleet, reach):
    program = node_program("mcp-server-filesystem")
    (fleet.root / "notes").mkdir()
    entry = "upstreams: {notes: {mcp: {command: [%s, notes], %s}, include: [write_file]}}"
    fleet.write({"notes.yaml": entry % (program, "paths: {read: [notes]}")})
    served(fleet, "notes.write_file")
    arguments = {"path": str(fleet.root / "notes/a.txt"), "content": "Hello"}
    message = reach.call("notes.write_file", arguments).error.message
    assert "EACCES" in message and "may not create notes/a.txt" in message
    fleet.write({"notes.yaml": entry % (program, re.search(r"paths: \{.*\}", message)[0])})
    eventually(lambda: reach.call("notes.write_file", arguments).error is None, 60)


@pytest.mark.parametrize(
    ("text", "is_open"),
    [
        ("[safe]\n\tdirectory = *\n[credential]\n\thelper = store\n", True),
        ('[url "https://made-up@example.com/"]\n\tinsteadOf = https://example.com/\n', False),
        ("[http]\n\textraHeader = Authorization: Basic made-up\n", False),
        ("[include]\n\tpath = /etc/company.gitconfig\n", False),
    ],
)
def test_gits_system_settings_are_open_unless_they_may_hold_a_secret(tmp_path, monkeypatch, text, is_open):
    (config := tmp_path / "gitconfig").write_text(text)
    monkeypatch.setattr(system_files, "GIT_CONFIG", str(config))
    assert (str(config) in system_files.system_paths()) == is_open
