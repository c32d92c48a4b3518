"""Masking and decoding as a caller and an auditor see them, through a real fleet."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.fleet import Fleet, eventually

JWT = "eyJ" + "a1B2" * 5 + ".eyJ" + "c3D4" * 5 + "." + "e5F6" * 5
LINK = "https://files.example.com/a.pdf?X-Amz-Credential=AKIA" + "A1B2" * 4 + "%2Feu&X-Amz-Signature=ab12"
CONFIG = "db: postgresql://app:made-up-pass1@db.example.com/app\nretries: 3\n"
BODIES = {
    "/cut": rb'{"snippet": "cut \ud83d", "whole": "\ud83d\ude42", "path": "C:\\ud83d"}',
    "/page": json.dumps({"next_page_token": JWT, "download": LINK, "access_token": JWT}).encode(),
}
REGISTRY = """
agents:
  bot: {scopes: ["*"], acts_for: ["*"]}
  stranger: {}
upstreams:
  fs: {files: data, overrides: {write: {level: L1}}}
tools:
  - {name: cut, endpoint: "URL/cut"}
  - {name: page, endpoint: "URL/page"}
  - {name: put, endpoint: "URL/cut", method: PUT, level: L1, input_schema: {value: {}}}
  - {name: post, endpoint: "URL/cut", method: POST, input_schema: {value: {}}}
  - {name: patch, endpoint: "URL/cut", method: PATCH, input_schema: {owner: {type: string}}}
  - {name: create, endpoint: "URL/cut", method: POST, input_schema: {owner: {type: string}}}
  - name: login
    endpoint: URL/cut
    input_schema: {user: string, password: string, card: {type: object, additionalProperties: false}}
    sensitive: [password, card.number]
"""
TOOLS = """
from reach_workers import tool

@tool(level="L1")
def halves() -> dict:
    return {"cut \\ud83d": ["\\ude42 cut", "\\ud83d" + "\\ude42"]}

@tool(level="L1", sensitive=["api_key"])
def connect(options: dict, api_key: str = "") -> str:
    print("connecting with", options)
    raise ValueError(f"rejected {options}")
"""


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(BODIES[self.path])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    (root / "data").mkdir()
    (root / "data" / "app.yaml").write_text(CONFIG)
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        registry = REGISTRY.replace("URL", f"http://127.0.0.1:{api.server_port}")
        with Fleet(root, {"tools.yaml": registry, "tools.py": TOOLS}) as fleet:
            fleet.keeper()
            fleet.worker()
            yield fleet
        api.shutdown()


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def test_half_an_emoji_costs_one_character(reach):
    assert reach.call("cut", {}).data == {"snippet": "cut \ufffd", "whole": "🙂", "path": "C:\\ud83d"}
    assert reach.call("halves", {}).data == {"cut \ufffd": ["\ufffd cut", "🙂"]}


def test_a_null_that_would_clear_a_field_is_not_dropped(reach):
    assert "owner: must be of type string" in reach.call("patch", {"owner": None}, user="dana").error.message
    assert reach.call("create", {"owner": None}, user="dana").status == "need_approval"


def test_a_page_token_and_a_signed_link_stay_usable(reach):
    assert reach.call("page", {}).data == {
        "next_page_token": JWT,
        "download": LINK,
        "access_token": "[masked]",
    }


def test_a_mask_is_not_written_over_the_real_password(fleet, reach):
    seen = CONFIG.replace("made-up-pass1", "[masked]")
    assert json.dumps(seen)[1:-1] in json.dumps(reach.call("fs.read", {"path": "app.yaml"}).data)
    result = reach.call("fs.write", {"path": "app.yaml", "content": seen.replace("3", "5")})
    assert (result.error.type, result.executed) == ("ValidationError", "no")
    assert "'content' holds [masked]" in result.error.message
    assert (fleet.root / "data" / "app.yaml").read_text() == CONFIG
    assert reach.call("fs.search", {"query": "[masked]"}).status == "success"


@pytest.mark.parametrize("tool", ["put", "post"])
@pytest.mark.parametrize(
    "value",
    [
        {"db": [{"password": "[masked]"}]},
        {"[masked]#2": 1},
        "redis://:%5Bmasked%5D@cache",
        *(base64.b64encode(b"x" * shift + b"[masked]!").decode() for shift in range(3)),
        "It began…(9000 characters in all)…and ended.",
        [1, "… 128 items, showing 2 …", 128],
        {"a": 1, "…": "300 keys, showing 1"},
    ],
)
def test_no_write_may_hold_a_placeholder_in_any_form(reach, tool, value):
    assert "would overwrite the real data" in reach.call(tool, {"value": value}, user="dana").error.message


@pytest.mark.parametrize(
    ("agent", "tool", "arguments"),
    [
        *(("bot", "login", {name: "tulip-99"}) for name in ("Password", "pass_word", "pwd", "user.pass")),
        ("bot", "login", {"card": {"no": "tulip-99"}}),
        ("bot", "logn", {"PASSWD": "tulip-99"}),
        ("stranger", "login", {"Password": "tulip-99"}),
        ("bot", "connect", {"options": {"API-Key": "tulip-99"}}),
    ],
)
def test_a_sensitive_value_under_another_name_stays_out_of_the_audit_and_logs(fleet, agent, tool, arguments):
    client = fleet.client(agent)
    result = client.call(tool, arguments)
    assert result.error
    rows = eventually(lambda: fleet.audit("call_id = ? AND error_type IS NOT NULL", result.call_id))
    assert "[masked]" in rows[0]["arguments"]
    assert "tulip" not in str(rows) + "".join(process.log.read_text() for process in fleet.processes)
