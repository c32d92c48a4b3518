"""Fuzzes the parsers of outside input that are ours, in this process.

    python benchmarks/fuzz.py [--seconds 120] [GROUP ...]

Hypothesis damages a valid example: it cuts text, inserts awkward pieces, repeats a piece thousands of times,
or swaps a part of a JSON value. A group fails on an exception that its callers do not expect, on a broken
property, or on an input that takes more than two seconds of CPU, which is how quadratic work shows.

No input is acted on. The network rules allow no host, and files are written only in a temporary folder.
"""

import argparse
import asyncio
import base64
import json
import logging
import re
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import dns.message
import h11
import msgspec
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from reach_workers import file
from reach_workers.admission import values
from reach_workers.admission.arguments import ArgumentCheck
from reach_workers.admission.errors import Refusal
from reach_workers.admission.known_targets import KnownTargets, checked_pattern
from reach_workers.calls import Call
from reach_workers.catalog.budgets import fixed_point
from reach_workers.catalog.cron import fires_in, read_cron
from reach_workers.catalog.definitions import Tool, parse_rate, rate_text
from reach_workers.catalog.json_text import InvalidJson, read_json
from reach_workers.catalog.schemas import compile_schema
from reach_workers.cli.add.mcp_clients import ClientConfig
from reach_workers.cli.add.sources import Source
from reach_workers.connectors.sql.database import Column, QueryRefused, Table
from reach_workers.connectors.sql.guard import check
from reach_workers.connectors.sql.schema import DatabaseSchema
from reach_workers.env_file import read_env_file
from reach_workers.errors import ReachError, RegistryError, ToolError
from reach_workers.gateway import http_io
from reach_workers.gateway.api.calls import CallRequest
from reach_workers.gateway.mcp.endpoint import read_plain_call
from reach_workers.ledger.celery_messages import read_task
from reach_workers.registry.budgets import BudgetEntry
from reach_workers.registry.documents import Place, as_written
from reach_workers.registry.fields import read_entry
from reach_workers.registry.loading import read_registry
from reach_workers.results import masking
from reach_workers.results.pages import read_page
from reach_workers.sandbox.network.hosts import Hosts
from reach_workers.sandbox.network.proxy import ProxyRelay
from reach_workers.sandbox.network.rules import NetworkRules

CPU_SECONDS = 2
LONG = 60_000  # characters that a repeated piece grows to
SECRET = 'pl4nted/S3cret+"Zq9'
FOLDER = tempfile.TemporaryDirectory()
HOME = Path(FOLDER.name)
GROUPS = {}

# Inputs

MARKS = "{}[]()\"'`\\/:,.-_=#$&*!?@%|<>;+ \t\r\n09aA\0\x85\u2028\ufeff\u200b²٣İß中😀"
WORDS = r"${A:- ${A} \u \ud800 \u0000 1e999 1e-999 1e30 NaN null -- /* */ // a. :// a@ <<: &a *a !! eyJ sk-"
PIECES = st.sampled_from([*MARKS, *WORDS.split()]) | st.text(max_size=3)
NUMBERS = (
    st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([10**30, 10**400])
)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | PIECES | NUMBERS.map(str),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(PIECES, inner, max_size=4),
    max_leaves=8,
)
EDITS = st.tuples(
    st.sampled_from(["insert"] * 8 + ["cut"] * 4 + ["repeat", "stretch"]),
    st.randoms(use_true_random=True),
    st.lists(PIECES, min_size=1, max_size=2).map("".join),
)


@st.composite
def damaged(draw, *examples):
    text = draw(st.sampled_from(examples))
    for edit, random, piece in draw(st.lists(EDITS, min_size=1, max_size=3)):
        start = random.randint(0, len(text))
        end = start + (0 if edit in ("insert", "repeat") else random.randint(1, 8))
        piece = {"cut": "", "stretch": text[start:end]}.get(edit, piece)
        if piece and edit in ("repeat", "stretch") and len(text) < LONG // 2:
            piece *= random.choice([30, 400, LONG // len(piece)])
        text = text[:start] + piece + text[end:]
    return text


def places(value):
    """Each container in a JSON value with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@st.composite
def reshaped(draw, example):
    value, random = json.loads(json.dumps(example)), draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 2)):
        holder, key = random.choice(places(value))
        other, other_key = random.choice(places(value))
        if isinstance(holder[key], str) and random.random() < 0.4:
            holder[key] = draw(damaged(holder[key]))
        else:
            holder[key] = json.loads(json.dumps(other[other_key])) if random.random() < 0.3 else draw(JSON)
    return value


def json_texts(example):
    return reshaped(example).map(json.dumps) | damaged(json.dumps(example))


def group(inputs):
    def add(function):
        GROUPS[function.__name__] = inputs, function
        return function

    return add


# Groups

CALL = {
    "tool_name": "a.b",
    "arguments": {"a": [1.5]},
    "user_id": "u",
    "req_id": "r",
    "max_wait": 1,
    "wait": 2,
}
MCP_CALL = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/call",
    "params": {"name": "a", "arguments": {"a": 1}, "_meta": {"progressToken": 1}},
}


@group(json_texts(CALL) | json_texts(MCP_CALL) | damaged("wait=1&full=true&user=d%C3%A4na"))
def gateway(text):
    """A request is read as the standard library reads it, or refused."""
    with suppress(http_io.HttpProblem):
        http_io.read_form(text.encode())
    with suppress(http_io.HttpProblem):
        message = http_io.read_object(text.encode())
        assert list(message) == list(json.loads(text.encode()))
        for version in (b"2025-11-25", b"2026-07-28"):
            accept = b"application/json, text/event-stream"
            read_plain_call({b"mcp-protocol-version": version, b"accept": accept}, message)
        http_io.read_as(message, CallRequest)


SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0},
        "amount": {"type": "number", "multipleOf": 0.01},
        "name": {"type": "string"},
        "flag": {"anyOf": [{"type": "boolean"}, {"enum": [1, "a"]}]},
        "rows": {"type": "array", "items": {"$ref": "#"}},
    },
}
ARGUMENTS = {
    "count": "5",
    "amount": "19.90",
    "name": 7,
    "flag": "true",
    "rows": ['{"count": "1"}', {"name": 1}],
}
ARGUMENT_CHECK = ArgumentCheck(Tool(name="a", input_schema=SCHEMA, level="L2", scope="a"))


@group(reshaped(ARGUMENTS))
def coercion(arguments):
    """What is let through fits the schema, and the worker's second check changes nothing."""
    call = Call(call_id="c", tool_name="a", arguments=arguments)
    try:
        ARGUMENT_CHECK.apply(call)
    except Refusal:
        return
    assert compile_schema(SCHEMA).is_valid(call.arguments)
    admitted = json.dumps(call.arguments, allow_nan=False)
    ARGUMENT_CHECK.apply(call)
    assert json.dumps(call.arguments) == admitted


def load(files):
    with tempfile.TemporaryDirectory(dir=HOME) as project:
        for name, text in files.items():
            path = Path(project, "registry", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        with suppress(RegistryError):
            read_registry(Path(project, "registry"), {})


REGISTRY = {
    "upstreams": {
        "u": {"base_url": "https://shop.invalid:8/v1", "rate_limit": ["5/10s"], "headers": {"A": "b"}}
    },
    "tools": [
        {
            "name": "a.get",
            "upstream": "u",
            "endpoint": "/a/{id}",
            "timeout_seconds": 1.5,
            "cost": 0.5,
            "mask": "a.b, c",
            "result_path": "data[0]",
            "retry_policy": {"max_retries": 1},
            "input_schema": {"id": "string", "n": {"type": "integer", "default": 1, "maximum": 5}},
        }
    ],
    "agents": {"bot": {"scopes": ["a.*"], "budgets": [{"of": "cost", "max": 5, "per": "day"}]}},
}
YAML = """\
tools:
  - &a {name: a, endpoint: 'https://${HOST:-shop.invalid}/a', rate_limit: 10/s}
  - <<: *a
    name: "b"  # another
    description: |
      Finds an order.
"""


@group(st.tuples(st.just("a.yaml"), damaged(YAML)) | st.tuples(st.just("a.json"), json_texts(REGISTRY)))
def registry(named):
    """A file loads, or its problems are reported."""
    load(dict([named]))
    with suppress(InvalidJson):
        read_json(named[1])


PET = {"$ref": "#/components/schemas/Pet"}
OPERATION = {
    "operationId": "addPet",
    "tags": ["pets"],
    "summary": "Adds a <b>pet</b>.",
    "parameters": [
        {"name": "id", "in": "path", "required": True, "style": "simple", "schema": {"type": "string"}}
    ],
    "requestBody": {"content": {"application/json": {"schema": PET}}},
    "responses": {"200": {"content": {"application/json": {"schema": {"type": "array", "items": PET}}}}},
}
FIELDS = {"id": {"type": "integer", "minimum": 1, "enum": [1]}, "kin": {"allOf": [PET], "nullable": True}}
API = {
    "openapi": "3.0.0",
    "servers": [{"url": "https://{host}/v1", "variables": {"host": {"default": "pets.invalid"}}}],
    "paths": {"/pets/{id}": {"post": OPERATION, "get": {"responses": OPERATION["responses"]}}},
    "components": {
        "schemas": {"Pet": {"type": "object", "required": ["id"], "properties": FIELDS}},
        "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}},
    },
}


@group(reshaped(API).map(json.dumps).filter(lambda text: not re.search(r'"\$ref": (?!"#)', text)))
def openapi(text):
    """A document gives tools, or its problems are reported. No `$ref` names another file."""
    load({"a.yaml": "upstreams: {pets: {openapi: specs/pets.json}}", "specs/pets.json": text})


@group(damaged("10/s", "1.5/10m", "60", "*/5 1-3 * jan mon-fri", "0 9 1,15 * *", "@daily"))
def rates_and_cron(text):
    """A rate survives being printed, and a schedule that was accepted can be asked about."""
    try:
        rate = parse_rate(text)
    except ValueError:
        pass
    else:
        again = parse_rate(rate_text(rate))
        assert again.count == rate.count and abs(again.seconds / rate.seconds - 1) < 0.01
    try:
        read_cron(text)
    except ValueError:
        return
    fires_in(text, "UTC", 30_000_000)


@group(damaged("A=1\nexport B=\"x\\\\${A}\" # note\nC='two\nlines'\nD=${E:-f}\n", "pa$$ #word"))
def env_file(text):
    """A file is read or refused, and a value in single quotes is read as it was typed."""
    path = HOME / "variables"
    path.write_text(text)
    with suppress(ReachError):
        read_env_file(path, {})
    if not re.search("['\r\0]", text) and text.strip():
        path.write_text(f"A='{text}'\n")
        assert read_env_file(path, {})["A"] == text


QUERIES = (
    "SELECT s.id, pay AS p FROM staff s WHERE id IN (SELECT 1) /* a */ ORDER BY 1 LIMIT 5",
    "WITH w(a, b) AS (SELECT id, pay FROM main.staff) SELECT b FROM w UNION ALL SELECT 'x' -- b",
    "SELECT count(*), max(\"id\") OVER (), CAST(id AS text) FROM staff JOIN json_each('[1]') ON 1 = 1",
)


@group(st.tuples(st.sampled_from(["sqlite", "postgres", "mysql"]), damaged(*QUERIES)))
def sql_guard(case):
    """What passes for SQLite is run in memory, and never shows the masked column."""
    dialect, query = case
    staff = Table("main", "staff", True, columns=[Column("id", "int"), Column("pay", "text")])
    try:
        checked = check(
            query, DatabaseSchema(dialect, [staff], SimpleNamespace(tables=[], mask=["staff.pay"])), 9
        )
    except QueryRefused:
        return
    if dialect == "sqlite":
        with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.Error):
            database.execute("CREATE TABLE staff AS SELECT 1 AS id, ? AS pay", [SECRET])
            assert "S3cret" not in str(database.execute(checked.statement).fetchall())


SPELLINGS = [
    SECRET,
    quote(SECRET, safe=""),
    json.dumps(SECRET)[1:-1],
    base64.b64encode(SECRET.encode()).decode(),
]
PROSE = (
    "Bearer eyJhbGciOi.eyJzdWIi.c2ln at https://app:pw@a.example/x?token=sk-abc123, +1 555-010-0199 o'b@x.co"
)
SCRUBBER = masking.Scrubber([SECRET])


@group(st.tuples(damaged(PROSE), st.sampled_from(SPELLINGS), PIECES, JSON))
def masks(case):
    """A planted secret never survives, and JSON stays JSON."""
    before, secret, after, value = case
    text = before + secret + after
    assert secret not in SCRUBBER.text(text)
    assert secret.encode() not in SCRUBBER.binary(text.encode())
    data = msgspec.json.encode([text, {text: value}])
    masked, keyed = json.loads(SCRUBBER.json(data))
    assert secret not in masked + "".join(keyed)
    masking.mask_tokens(text)
    json.loads(masking.mask_tokens_json(data))
    json.loads(masking.mask_result_json(data))


ROWS = {"rows": [{"id": 1, "note": 'a "b" \\ \n é😀' * 9}, {"id": 2.5}], "text": "\\\0" * 40}
PATHS = damaged("rows[?id > `1`].note | [0:2]", "sort_by(rows, &id)[*].{a: id, b: to_string(@)}")


@group(st.tuples(reshaped(ROWS), st.integers(80, 400), PATHS))
def pages(case):
    """Each page fits, and the pages add up to the value."""
    value, room, path = case
    data = msgspec.json.encode(value)
    with suppress(ToolError):
        read_page(data, path, 1, room)
    room += len(data) // 10
    every = [read_page(data, None, n + 1, room) for n in range(read_page(data, None, 1, room)["pages"])]
    assert all(len(msgspec.json.encode(page).decode()) <= room for page in every)
    if "json_text" in every[0]:
        assert json.loads("".join(page["json_text"] for page in every)) == value
    else:
        assert {key: each for page in every for key, each in page["data"].items()} == value


LINK = {
    "task": "a",
    "options": {},
    "subtask_type": None,
    "kwargs": {"a": {"__type__": "decimal", "__value__": "1"}},
}
ENVELOPE = {
    "content-type": "application/json",
    "headers": {"id": "t", "task": "reach.call", "eta": "2030-01-01T00:00:00+00:00", "expires": None},
    "properties": {"correlation_id": "t"},
}


@group(st.tuples(st.just(ENVELOPE) | reshaped(ENVELOPE), json_texts([[], CALL, {"callbacks": [LINK]}])))
def celery(case):
    """No message raises, since that would stop the worker's loop."""
    envelope, body = case
    read_task(body.encode())
    task = read_task(json.dumps(envelope | {"body": base64.b64encode(body.encode()).decode()}).encode())
    assert task is None or task.id


CLIENT = {"mcpServers": {"a": {"command": "x", "args": ["//", ",]"]}}, "inputs": [{"id": "k"}]}


@group(json_texts(CLIENT) | damaged('```json\n"a": {"url": "x", /* b */ "args": [1,],} // c\n```'))
def reach_add(text):
    """Allowing comments and last commas changes nothing in strict JSON."""
    source = Source(text, "It")
    with suppress(ReachError):
        assert source.is_api in (True, False)
        ClientConfig(source, HOME)
    with suppress(InvalidJson):
        if isinstance(strict := read_json(text, decimals=str), dict):
            assert source.settings() == strict


@group(damaged(PROSE, "Send files 12 and #13 to [me](//a.example/b), www.b。com or mailto:c@d.example."))
def targets(text):
    """A link is found whatever stands before it."""
    assert any("planted.example" in link for link in values.links_in(f"{text} https://planted.example/a"))
    list(values.identifiers_in(text))
    values.digest_of_request(text)
    values.digests_of_value(text, text)
    values.digests_of_target(text, text)
    with suppress(ValueError):
        assert "https://planted.example/a" not in KnownTargets([checked_pattern(text)])
    assert f"{text}@planted.example" not in KnownTargets(["*@*.c.example", "*.c.example/*"])


NO_HOSTS = NetworkRules(())
QUERY = dns.message.make_query("a.invalid", "A", use_edns=True, id=1).to_wire().decode("latin-1")
REQUESTS = [
    f"{line} HTTP/1.1\r\nHost: a\r\n\r\n" for line in ("CONNECT a.invalid:443", "GET http://a.invalid:8/b")
]


@group(damaged(QUERY, *REQUESTS))
def proxy_and_dns(text):
    """With no host allowed, no name is resolved and no request is passed on."""

    async def ask(wire):
        if reply := await Hosts(NO_HOSTS, (), lambda _: None).answer(wire):
            assert reply[6:8] == b"\0\0"  # the number of answers
        reader, written = asyncio.StreamReader(), []
        reader.feed_data(wire)
        reader.feed_eof()
        relay = ProxyRelay(urlsplit("http://proxy.invalid"), NO_HOSTS, lambda _: None)
        with suppress(ValueError, h11.ProtocolError):  # the supervisor then closes the connection
            await relay.serve_stream(reader, SimpleNamespace(write=written.append))
        assert all(each.startswith((b"HTTP/1.1 400", b"HTTP/1.1 403")) for each in written)

    asyncio.run(ask(text.encode("latin-1", "replace")))


@group(st.tuples(damaged("../a b.tar.gz", "C:\\a\\中.txt", "text/csv; charset=utf-8"), JSON))
def file_handles(case):
    """A name is one short, visible part of a path."""
    text, value = case
    name = file.clean_name(text)
    assert name.strip(".") and name.isprintable() and not re.search(r"[/\\]", name)
    assert len(name.encode()) <= 255
    assert re.fullmatch(r"[!-~]+/[!-~]+", file.clean_type(text, name))
    file.id_in(value), file.id_in({"file": value}), file.ids_in(msgspec.json.encode(case))


@group(damaged("19.90", "5", "1e3") | NUMBERS.map(str))
def budgets(text):
    """A `max` that is accepted is counted exactly."""
    place = Place("a.yaml", 1)
    with suppress(RegistryError):
        most = read_entry(
            BudgetEntry, as_written({"of": "cost", "max": text, "per": "day"}, place), place
        ).max
        assert Decimal("{}.{:012}".format(*fixed_point(most))) == most


# Running them


class TooSlow(BaseException):
    """Not an `Exception`, so that no parser catches it."""


def interrupt(*_):
    raise TooSlow


def fuzz(name, seconds):
    """Prints the shortest input for each place that failed, and returns how many places did."""
    inputs, function = GROUPS[name]
    failures, count, started, cpu = {}, 0, time.monotonic(), time.process_time()

    @settings(
        max_examples=200,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=HealthCheck,
    )
    @given(inputs)
    def batch(case):
        nonlocal count
        if time.monotonic() - started > seconds:
            return
        count += 1
        shown = ascii(case)
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            function(case)
        except (Exception, TooSlow) as error:  # noqa: BLE001
            frames = traceback.extract_tb(error.__traceback__)
            last = ([each for each in frames if "/reach_workers/" in each.filename] or frames)[-1]
            failure = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
            shown = re.sub(
                r"(.{1,24}?)\1{20,}", lambda run: f"<{run[1]} x{len(run[0]) // len(run[1])}>", shown
            )
            failures.setdefault(failure, []).append(f"{str(error)[:100]!r} for {shown[:1500]}")
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    while time.monotonic() - started < seconds:
        batch()
    spent = f"{time.monotonic() - started:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    print(f"{name}: {spent}, {count:,} inputs, {len(failures)} failures")
    for failure, cases in failures.items():
        print(f"  {failure}, {len(cases)} times: {min(cases, key=len)}")
    sys.stdout.flush()
    return len(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--seconds", type=float, default=120, help="for each group")
    options = parser.parse_args()
    logging.getLogger("sqlglot").disabled = True  # it warns of each query that it cannot parse
    signal.signal(signal.SIGVTALRM, interrupt)
    with FOLDER:
        sys.exit(sum(fuzz(name, options.seconds) for name in options.groups or GROUPS) > 0)
