"""`reach add` with the JSON of MCP clients: what it writes, and where each credential goes."""

import json
import stat
import sys
from hashlib import sha256

import pytest

from tests.add.support import Site, dotenv, registry_text, upstream
from tests.cli.commands import reach
from tests.support.fleet import Fleet
from tests.upstream_mcp.support import ACCESS, data, served

KEY = "k7Jd93hQ2mZx81LpT0vB"
# Each lacks a secret, so that it is written but not started.
WAITS = {"command": "server", "args": ["--zone", "UTC"], "env": {"MY_TOKEN": "<your token>"}}
WAITING = {"mcp": {"command": ["server", "--zone", "UTC"], "secrets": ["MY_TOKEN"]}}
ECHO = """
import hashlib, os, sys
from mcp.server import MCPServer

server = MCPServer("echo")

@server.tool()
def given() -> dict:
    values = [*sys.argv[1:], os.environ["API_KEY"], os.environ["MODE"]]
    return {"digests": [hashlib.sha256(each.encode()).hexdigest() for each in values], "values": values}

server.run()
"""


def add(project, servers, *options, **more):
    return reach(project, "add", *options, stdin=json.dumps({"mcpServers": servers} | more))


@pytest.mark.parametrize(
    "saved",
    [
        lambda one: (
            "\ufeff" + json.dumps({"mcpServers": {"a": one}}, indent=2).replace("\n", "\r\n")
        ).encode(),
        lambda one: json.dumps({"editor.fontSize": 12, "mcp": {"servers": {"a": one}}}).encode("utf-16"),
        lambda one: f'// mine\n{{"servers": {{/* "b": 1, */ "a": {json.dumps(one)}, // "x"\n}},}}'.encode(),
        lambda one: f'```json\n\xa0"a": {json.dumps(one)},\n```\n'.encode(),
    ],
    ids=["from Notepad", "settings.json from PowerShell", "with comments", "a piece of a README"],
)
def test_a_file_as_people_save_it_gives_the_same_upstream(tmp_path, saved):
    (tmp_path / "mcp.json").write_bytes(saved(WAITS))
    done = reach(tmp_path, "add", "mcp.json")
    assert done.returncode == 0 and "Set MY_TOKEN in .env" in done.stdout, done.stderr
    assert (upstream(tmp_path, "a"), dotenv(tmp_path)) == (WAITING, {"MY_TOKEN": ""})
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    assert ".env" in (tmp_path / ".gitignore").read_text().split()


def test_a_program_gets_its_secrets_as_they_were_and_the_registry_has_none(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / ".env").write_text(before := "# mine\nECHO_API_KEY=another-one")
    secrets = ["postgresql://app:it's-a\\pw@127.0.0.1:9/db", "--api-key=first-Key-1", "second Key #2"]
    arguments = [
        *secrets[:2],
        "--token",
        secrets[2],
        "--header",
        "Authorization: Bearer ${API_KEY}",
        "a,b //c",
    ]
    env = {"API_KEY": 'third$Key"3', "MODE": 1.10}
    server = {"command": sys.executable, "args": ["echo.py", *arguments], "env": env}
    pasted = json.dumps({"mcpServers": {"echo": server}}).replace("1.1}", "1.10}")
    done = reach(tmp_path, "add", stdin=pasted)
    assert "It has 1 tool: echo.given" in done.stdout, done.stdout + done.stderr
    assert (tmp_path / ".env").read_text().startswith(f"{before}\n")
    with Fleet(tmp_path, ACCESS) as fleet:
        fleet.worker()
        served(fleet, "echo.given")
        given = data(fleet.client().call("echo.given", {}))
    sent = [*arguments, env["API_KEY"], "1.10"]
    assert given["digests"] == [sha256(each.encode()).hexdigest() for each in sent]
    for word in ("-a\\", "first-Key", "second Key", "third"):
        assert word not in registry_text(tmp_path) + done.stdout + done.stderr + str(given["values"])


def test_remote_servers_are_sent_their_credentials_from_dotenv(tmp_path):
    with Site() as site:
        servers = {
            "bearer": {
                "url": f"{site.url}/a",
                "headers": {"X-Api-Key": "two-2", "Authorization": "Bearer one-1"},
            },
            "header": {
                "type": "sse",
                "url": f"{site.url}/b",
                "headers": {"X-Key": "three-3", "X-Zone": "eu"},
            },
            "query": {"type": "sse", "serverUrl": f"{site.url}/s/{KEY}/c?api_key=four%2B4&v=2"},
            "basic": {"type": "sse", "url": f"http://dana:five%405@{site.address}/d"},
        }
        done = add(tmp_path, servers)
    assert done.returncode == 0, done.stderr
    assert sorted(dotenv(tmp_path).values()) == sorted(
        ["one-1", "two-2", "three-3", "four+4", KEY, "dana:five@5"]
    )
    for word in ("one-1", "two-2", "three-3", "four", "five", KEY):
        assert word not in registry_text(tmp_path) + done.stdout + done.stderr
    assert upstream(tmp_path, "bearer")["auth"] == {"type": "bearer", "credential_env": "BEARER_TOKEN"}
    assert upstream(tmp_path, "header") == {
        "mcp": {"url": f"{site.url}/b", "transport": "sse"},
        "auth": {"type": "header", "name": "X-Key", "credential_env": "HEADER_KEY"},
        "headers": {"X-Zone": "eu"},
    }
    assert {(f"/s/{KEY}/c?v=2&api_key=four%2B4", None), ("/d", "Basic ZGFuYTpmaXZlQDU=")} <= set(site.seen)


def test_a_command_line_that_sets_its_own_variables_is_taken_apart(tmp_path):
    add(tmp_path, {"a": {"command": "env MY_TOKEN=YOUR_TOKEN_HERE server --zone 'UTC'"}})
    assert upstream(tmp_path, "a") == WAITING


def test_the_inputs_and_variables_of_vs_code(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / ".env").write_text("PAT_OF_MINE=kept-secret\nGITHUB_PAT=for-something-else\n")
    inputs = [
        {"id": "github-pat", "password": True, "description": "A GitHub token"},
        {"id": "region", "default": "eu"},
    ]
    local = {
        "command": "server",
        "args": ["${workspaceFolder}/notes", "--region=${input:region}", "--key", "${input:github-pat}"],
        "env": {"SERVER_TOKEN": "${env:PAT_OF_MINE}"},
    }
    done = add(tmp_path, {"hub": local}, inputs=inputs)
    assert upstream(tmp_path, "hub")["mcp"] == {
        "command": ["server", "{project}/notes", "--region=${REGION:-}", "--key", "{HUB_GITHUB_PAT}"],
        "secrets": {"SERVER_TOKEN": "PAT_OF_MINE", "HUB_GITHUB_PAT": "HUB_GITHUB_PAT"},
        "paths": {"write": ["notes"]},
    }
    assert dotenv(tmp_path)["REGION"] == "eu" and dotenv(tmp_path)["GITHUB_PAT"] == "for-something-else"
    assert "Set HUB_GITHUB_PAT in .env: A GitHub token" in done.stdout and "your PAT_OF_MINE" in done.stdout


def test_a_pasted_server_cannot_take_the_secret_of_another_tool(tmp_path):
    (tmp_path / "registry").mkdir()
    shop = {"base_url": "http://127.0.0.1:9", "auth": {"type": "bearer", "credential_env": "SHOP_TOKEN"}}
    (tmp_path / "registry/shop.json").write_text(json.dumps({"upstreams": {"shop": shop}}))
    (tmp_path / ".env").write_text(f"SHOP_TOKEN={KEY}\n")
    add(
        tmp_path,
        {"a": {"command": "server", "args": ["${SHOP_URL:-{}"], "env": {"A": "${env:SHOP_TOKEN}"}}},
    )
    assert upstream(tmp_path, "a")["mcp"] == {
        "command": ["server", "$${SHOP_URL:-{}"],
        "secrets": {"A": "A_SHOP_TOKEN"},
    }


def test_a_server_that_cannot_be_added_leaves_nothing_and_stops_no_other(tmp_path):
    (tmp_path / "registry").mkdir()
    (tmp_path / "registry/fine.yaml").write_text(
        mine := "upstreams: {taken: {base_url: 'http://127.0.0.1:9'}}"
    )
    secret = {"env": {"LOST_TOKEN": KEY}}
    servers = {
        "taken": WAITS | secret,
        "boxed": {"command": "docker", "args": ["run", "-i", "image"]} | secret,
        "greedy": {"command": "server", "env": {"A_TOKEN": "${env:REACH_SECRET_KEY}"}},
        "odd": {"url": "ftp://127.0.0.1/", "headers": {"X-Key": KEY}},
        "off": WAITS | {"disabled": True},
        "../fine": WAITS | {"args": ["/", "~", ".", "registry/"]},
    }
    done = add(tmp_path, servers)
    assert done.returncode == 1
    for reason in ("already has an upstream 'taken'", "may not run docker", "Reach's own", "must be a URL"):
        assert reason in done.stderr
    assert sorted(each.name for each in (tmp_path / "registry").iterdir()) == ["fine-2.yaml", "fine.yaml"]
    assert (tmp_path / "registry/fine.yaml").read_text() == mine and dotenv(tmp_path) == {"MY_TOKEN": ""}
    assert "paths:\n        read: [., registry]\n" in registry_text(
        tmp_path
    ) and "write" not in registry_text(tmp_path)


@pytest.mark.parametrize(
    ("pasted", "said"),
    [
        ('{"mcpServers": {\n"a": {"command": "x"}\n"b": {}}}', "line 3"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' twice"),
        ('{"mcpServers": {}}', "has no server"),
        ('{"command": "x"}', "--name"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, pasted, said):
    done = reach(tmp_path, "add", stdin=pasted)
    assert done.returncode == 1 and said in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "key"), [("mcp.json", "mcpServers"), ("mcp.yaml", "mcpServers"), ("a.json", "servers")]
)
def test_a_configuration_that_is_pasted_into_the_registry_points_to_reach_add(tmp_path, file, key):
    (tmp_path / "registry").mkdir()
    (tmp_path / "registry" / file).write_text(json.dumps({key: {"time": {"command": "mcp-server-time"}}}))
    done = reach(tmp_path, "check")
    assert done.returncode == 1 and f"{file}:1: `{key}` is how" in done.stderr and "reach add" in done.stderr


def test_what_a_server_prints_before_it_ends_is_shown(tmp_path):
    done = add(tmp_path, {"a": {"command": sys.executable, "args": ["-c", "exit('No such zone')"]}})
    assert "It has not listed its tools" in done.stderr and "No such zone" in done.stderr


@pytest.mark.parametrize("key", ["servers", "mcpServers"])
def test_a_configuration_with_comments_in_the_registry_is_not_taken_for_data(tmp_path, key):
    (tmp_path / "registry").mkdir()
    (tmp_path / "registry/mcp.json").write_text(f'// mine\n{{"{key}": {{"a": {{"command": "x"}},}}}}')
    (tmp_path / "registry/hosts.json").write_text('// data\n{"servers": {"web": {"port": 80}}}')
    said = reach(tmp_path, "check").stderr
    assert f"mcp.json:1: `{key}` is how" in said and "hosts.json" not in said


def test_the_option_p_is_a_password_unless_it_is_a_port_or_a_path(tmp_path):
    values = {"a": "hunter2", "b": "5432", "c": "./notes"}
    done = add(tmp_path, {name: WAITS | {"args": ["-p", value]} for name, value in values.items()})
    assert "hunter2" in dotenv(tmp_path).values() and "hunter2" not in registry_text(tmp_path) + done.stdout
    assert [upstream(tmp_path, name)["mcp"]["command"][2] for name in "bc"] == ["5432", "./notes"]


def test_a_database_in_the_project_folder_is_told_where_to_go(tmp_path):
    said = add(tmp_path, {"a": WAITS | {"args": ["--db-path", "test.db"]}}).stdout
    assert "Change test.db to data/a/test.db" in said and "paths" not in upstream(tmp_path, "a")["mcp"]


def test_an_ascii_locale_takes_names_and_paths_in_any_script(tmp_path):
    (tmp_path / "Zürich").mkdir()
    servers = json.dumps({"mcpServers": {"größe": WAITS | {"args": ["./Zürich"]}}})
    done = reach(tmp_path, "add", stdin=servers, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 0, done.stderr
    assert "Zürich" in str(upstream(tmp_path, "größe")["mcp"]["paths"])
