"""Masking and decoding as a caller and an auditor see them, through a real fleet."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.mcp_server import support as mcp
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway

JWT = "eyJ" + "a1B2" * 5 + ".eyJ" + "c3D4" * 5 + "." + "e5F6" * 5
LINK = "https://files.example.com/a.pdf?X-Amz-Credential=AKIA" + "A1B2" * 4 + "%2Feu&X-Amz-Signature=ab12"
CONFIG = "db: postgresql://app:made-up-pass1@db.example.com/app\nretries: 3\n"
KEY_ID = "made-up-key-id-7"
LONG = "1234567890123456.78"
# As an upstream writes each number, and as the caller gets it.
NUMBERS = {
    **{each: each for each in (LONG, "-1.000000000000000001", "99999999999999.99")},
    "19.989999999999998": 19.99,
    "0.30000000000000007": 0.30000000000000004,
    "3.0000000000000007e-05": 3.0000000000000007e-05,
    "19.900000000000000000": 19.9,
    "0.1000000000000000055511151231257827": 0.1,
    str(2**80 + 1): 2**80 + 1,
}
BODIES = {
    "/numbers?rows=1": f"[{','.join(NUMBERS)}]".encode(),
    "/numbers?rows=10000": f"[{'1234567,' * 9999}{','.join(NUMBERS)}]".encode(),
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
  - {name: numbers, endpoint: "URL/numbers", input_schema: {rows: integer}, max_chars: 100000}
  - {name: put, endpoint: "URL/cut", method: PUT, level: L1, input_schema: {value: {}}}
  - {name: post, endpoint: "URL/cut", method: POST, input_schema: {value: {}}}
  - {name: patch, endpoint: "URL/cut", method: PATCH, level: L1, input_schema: {owner: {type: string}}}
  - {name: create, endpoint: "URL/cut", method: POST, input_schema: {owner: {type: string}}}
  - {name: find, endpoint: "URL/cut", method: POST, level: L1, input_schema: {owner: {type: string}}}
  - name: login
    endpoint: URL/cut
    input_schema: {user: string, password: string, card: {type: object, additionalProperties: false}}
    sensitive: [password, card.number]
"""
TOOLS = """
from decimal import Decimal

from reach_workers import Context, tool

@tool(level="L1")
async def pay(exact: Decimal = Decimal(0), rough: float = 0, note: str = "") -> list:
    return [exact, rough, note]

@tool(level="L1", paths={"write": ["data"]})
def save(value: str) -> None:
    pass

@tool(level="L1", network=["127.0.0.1:9"])
def send(value: str) -> None:
    pass

@tool(level="L1", secrets=["KEY_ID"])
async def sign(ctx: Context, text: str) -> str:
    return text + ctx.secrets["KEY_ID"]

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
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(BODIES[self.path])

    do_POST = do_GET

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
        with Fleet(root, {"tools.yaml": registry, "tools.py": TOOLS}, {"KEY_ID": KEY_ID}) as fleet:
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
    for tool in ("patch", "create"):
        assert "owner: cannot be null" in reach.call(tool, {"owner": None}, user="dana").error.message
    assert reach.call("find", {"owner": None}).status == "success"


@pytest.mark.parametrize("rows", [1, 10_000])
def test_no_number_of_an_upstream_loses_a_digit(reach, rows):
    assert reach.call("numbers", {"rows": rows}).data[rows - 1 :] == list(NUMBERS.values())


def test_a_long_decimal_in_the_arguments_arrives_whole_or_is_refused(fleet, reach):
    gateway = Gateway(fleet)

    def post(path, body, arguments, headers=None):
        text = json.dumps(body).replace('"ARGUMENTS"', arguments)
        return gateway.http.post(path, content=text, headers=gateway.headers() | (headers or {})).text

    def answers(arguments):
        message, headers = mcp.request("tools/call", {"name": "pay", "arguments": "ARGUMENTS"})
        headers["Content-Type"] = "application/json"
        return [
            reach.call("pay", arguments).for_model(),
            gateway.client().call("pay", arguments).for_model(),
            fleet.run("call", "pay", arguments, "--agent", "bot").stdout,
            post("/v1/reach", {"tool_name": "pay", "arguments": "ARGUMENTS"}, arguments),
            post("/mcp", message, arguments, headers),
            post("/mcp", message, arguments, headers | mcp.BY_SDK),
        ]

    for answer in answers(f'{{"exact": {LONG}}}'):
        assert LONG in answer
    for answer in answers(f'{{"rough": {LONG}}}'):
        assert "rough: has more digits than a number can carry" in answer


def test_the_id_of_our_own_key_stays_in_a_signed_link_and_nowhere_else(reach):
    link = "https://files.example.com/a.pdf?X-Amz-Credential="
    assert reach.call("sign", {"text": link}).data == link + KEY_ID
    assert reach.call("sign", {"text": "https://a.example.com/?key="}).data.endswith("key=[masked]")


def test_only_a_function_that_can_change_nothing_may_be_given_a_mask(reach):
    for tool in ("save", "send"):
        assert "would overwrite the real data" in reach.call(tool, {"value": "[masked]"}).error.message
    assert reach.call("pay", {"note": "[masked]"}).data[2] == "[masked]"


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
