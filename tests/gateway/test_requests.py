"""Requests as people send them, and as they should not."""

import codecs
import gzip
import json
import os
import socket
import subprocess

import pytest

from tests.gateway.bank import error_type, new_tag, park
from tests.support.gateway import bearer
from tests.support.programs import need

CALL = json.dumps({"tool_name": "py.echo", "arguments": {"value": "物流"}}, ensure_ascii=False, indent=2)


def post(bank, content, **headers):
    return bank.http.post("/v1/reach", content=content, headers=bank.headers() | headers)


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (CALL.encode(), None),
        (codecs.BOM_UTF8 + CALL.encode(), "application/json; charset=utf-8"),
        (f"\r\n{CALL}\n".replace("\n", "\r\n").encode(), "application/x-www-form-urlencoded"),
        (CALL.replace("{", '{"tool_name": "py.echo",', 1).encode(), None),
        (iter([CALL.encode()[:9], CALL.encode()[9:]]), "text/plain"),
        (json.dumps({"tool_name": "py.echo", "arguments": '{"value": "物流"}', "user_id": None}), None),
    ],
)
def test_a_body_works_however_it_was_saved_or_labelled(bank, content, content_type):
    response = post(bank, content, **({"Content-Type": content_type} if content_type else {}))
    assert response.json()["data"] == "物流"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"tool_name=py.echo", "JSON object"),
        (CALL.encode("utf-16"), "UTF-8"),
        (CALL.encode("gbk"), "UTF-8"),
        (b"[]", "Expected `object`"),
        (b"{}", "tool_name"),
        (b'{"tool_name": "py.echo", "args": {}}', "unknown field `args`"),
        (b'{"tool_name": "py.echo", "wait": -1}', "wait"),
        (b'{"tool_name": "py.echo", "arguments": {"value": NaN}}', "JSON has no NaN"),
        (b'{"tool_name":\n"py.echo",}', "line 2"),
        (b'{"tool_name": "py.echo", "tool_name": "bank.note"}', "'tool_name' twice"),
        (b'{"tool_name": "py.echo", "arguments": {"value": [{"n": 1, "n": true}]}}', "'n' twice"),
        (b'{"tool_name": "py.echo", "arguments": {"value": 1, "value": "\\u003a"}}', "'value' twice"),
        (b'{"tool_name": "\\ud800"}', "JSON"),
    ],
)
def test_a_malformed_body_gets_an_envelope_that_names_the_cause_and_is_audited(bank, content, cause):
    response = post(bank, content)
    envelope = response.json()
    assert (response.status_code, error_type(response), envelope["executed"]) == (
        400,
        "ValidationError",
        "no",
    )
    assert cause in envelope["error"]["message"]
    assert [row["agent_id"] for row in bank.fleet.audit("call_id = ?", envelope["call_id"])] == ["bot"]


@pytest.mark.parametrize(
    "value",
    ["[" * 65 + "]" * 65, "[" * 500_000 + "]" * 500_000, '{"a":' * 200_000, f'"{"x" * (1 << 20)}"'],
    ids=["deep", "very deep", "never closed", "long"],
)
def test_arguments_beyond_the_limits_get_413(bank, value):
    response = post(bank, f'{{"tool_name": "py.echo", "arguments": {{"value": {value}}}}}')
    assert (response.status_code, error_type(response)) == (413, "TooLarge")


def test_arguments_within_the_limit_pass_even_when_escaped(bank):
    text = "é" * 500_000
    body = json.dumps({"tool_name": "py.echo", "arguments": {"value": text}, "full": True})
    assert post(bank, body).json()["data"] == text


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: 9999999999\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n7fffffff\r\n" + b" " * (4 << 20),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversized_body_is_refused_before_it_has_all_been_sent(bank, start):
    with socket.create_connection(("127.0.0.1", bank.port), timeout=20) as connection:
        head = f"POST /v1/reach HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {bank.key()}\r\n"
        connection.sendall(head.encode() + start)
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_packed_body_is_unpacked_within_the_limit(bank):
    def packed(content):
        return post(bank, content, **{"Content-Encoding": "gzip"})

    assert packed(gzip.compress(CALL.encode())).json()["data"] == "物流"
    assert "one whole gzip" in packed(gzip.compress(CALL.encode())[:-4]).text
    assert packed(gzip.compress(b" " * (4 << 20))).status_code == 413


def test_stray_slashes_and_the_spelling_of_the_credential_change_nothing(bank):
    headers = {"AUTHORIZATION": f"bearer  \t{bank.key()}"}
    for path in ("/v1/reach/", "//v1/reach"):
        assert bank.http.post(bank.url + path, content=CALL, headers=headers).json()["data"] == "物流"
    assert bank.http.get("/v1/tools/", headers=headers).json()["tools"]
    assert bank.http.get("/v1/none/", headers=headers).status_code == 404
    assert bank.http.get("/v1/reach", headers=headers).headers["allow"] == "POST"


def test_a_request_that_names_two_callers_is_refused(bank):
    both = [*bank.headers().items(), *bank.headers("reader").items()]
    answers = [
        bank.http.post("/v1/reach", content=CALL, headers=both),
        bank.http.get("/v1/tools", headers=both),
        bank.http.get("/v1/tools?user=dana&user=vic", headers=bank.headers()),
    ]
    assert all(each.status_code == 400 and "twice" in each.text for each in answers)


def test_a_long_result_comes_as_a_summary_unless_asked_for_in_full(bank):
    rows = [{"number": number} for number in range(200)]
    short = bank.post_call("py.echo", {"value": rows}).json()
    assert (short["truncated"], short["data"]) == (True, None) and "200" in short["summary"]
    whole = bank.http.get(f"/v1/calls/{short['call_id']}?full=true", headers=bank.headers()).json()
    assert whole["data"] == rows and "truncated" not in whole


def test_a_nonce_makes_a_repeat_the_same_call_but_opens_no_one_elses(bank):
    tag, nonce = new_tag(), {"Reach-Nonce": "ab" * 16}
    body = {"tool_name": "bank.balance", "arguments": {"tag": tag}}

    def call_id(agent, body):
        return bank.http.post("/v1/reach", json=body, headers=bank.headers(agent) | nonce).json()["call_id"]

    assert call_id("bot", body) == call_id("bot", body)
    assert len(bank.upstream.seen(tag)) == 1
    assert len({call_id("bot", body), call_id("other", body), call_id("bot", body | {"step": 1})}) == 3


def test_nothing_but_the_probes_and_the_sign_in_page_is_open(bank):
    call_id, _ = park(bank)
    described = bank.http.get("/openapi.json", headers=bank.headers()).json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [
        ("get", path) for path in ("/", "/docs", "/openapi.json", "/approvals", "/approvals/{call_id}")
    ]
    for headers in ({}, bearer("reach_wrong"), bearer("a.b.c"), {"Authorization": f"Basic {bank.key()}"}):
        for method, path in routes:
            address = path.format(
                call_id=call_id, file="f", trace_id="t", upstream="u", user="dana", user_id="dana"
            )
            response = bank.http.request(method, address, headers=headers)
            is_page = path == "/" or path.startswith("/approvals")
            assert response.status_code == (200 if path.endswith("z") else 303 if is_page else 401), path
            assert "bank.pay" not in response.text
    assert bank.http.get("/sign-in").status_code == bank.http.get("/static/style.css").status_code == 200


def test_admins_search_the_audit_in_pages_and_read_a_trace(bank):
    trace = f"job/{new_tag()}"
    ids = [bank.post_call("py.echo", trace_id=trace).json()["call_id"] for _ in range(3)]
    bank.fleet.audit()

    def get(path, person="ada", **query):
        return bank.http.get(path, params=query, headers=bank.headers(person=person))

    first = get("/v1/audit", trace_id=trace, limit=2, since="2020-01-01T00:00:00Z").json()
    rest = get("/v1/audit", trace_id=trace, limit=2, before=first["next_before"]).json()
    assert [event["call_id"] for event in first["events"] + rest["events"]] == ids[::-1]
    assert rest["next_before"] is None
    assert [event["call_id"] for event in get(f"/v1/traces/{trace}").json()["events"]] == ids
    assert get("/v1/traces/none").status_code == 404
    assert get("/v1/audit", tool="a misspelt filter").status_code == 400
    assert get("/v1/audit", "dana").status_code == get(f"/v1/traces/{trace}", "dana").status_code == 403


def test_tools_come_in_a_providers_format(bank):
    def get(**query):
        return bank.http.get("/v1/tools", params=query, headers=bank.headers("reader"))

    assert get(format="openai").json()["tools"] == bank.fleet.client("reader").tools(format="openai")
    assert get(query="", k="", group="").json() == get().json()
    assert "anthropic" in get(format="claude").json()["error"]["message"]


@pytest.mark.parametrize("holder", [{"agent": "bot"}, {"person": "root"}], ids=["agent", "admin"])
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_document(bank, tmp_path, holder):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = (
        f"--checks {checks},ignored_auth --max-examples 15 --seed 1 --phases coverage,fuzzing --no-color"
    )
    header = f"Authorization: Bearer {bank.key(**holder)}"
    command = [need("schemathesis"), "run", f"{bank.url}/openapi.json", "-H", header, *options.split()]
    env = os.environ | {"NO_PROXY": "127.0.0.1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in bank.process.log.read_text()


def test_a_user_who_is_named_in_the_header_limits_the_request(bank):
    headers = bank.headers() | {"Reach-User": "vic"}
    assert (
        error_type(bank.http.post("/v1/reach", json={"tool_name": "py.echo"}, headers=headers)) == "Forbidden"
    )
    assert "py.echo" not in bank.http.get("/v1/tools", headers=headers).text
    two_users = bank.http.post("/v1/reach", json={"tool_name": "py.echo", "user_id": "dana"}, headers=headers)
    assert two_users.status_code == 400 and "the same user" in two_users.text


@pytest.mark.parametrize(("path", "body"), [("reach", {"tool_name": "py.echo"}), ("chat", {"message": "Hi"})])
def test_a_field_in_the_query_string_of_a_post_is_refused_and_not_ignored(bank, path, body):
    answer = bank.http.post(f"/v1/{path}?user_id=vic", json=body, headers=bank.headers())
    assert answer.status_code == 400 and "JSON body" in answer.text
