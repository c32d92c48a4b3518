import msgspec
import pytest

from reach_workers.catalog.definitions import Breaker, Limits, Rate, RetryPolicy, SandboxSpec, Shaping, Tool
from reach_workers.connectors.http.spec import HttpEndpoint, Placement
from tests.registry.registries import SHOP, load, one_tool, problems

STRING = {"type": "string"}


def operation(tmp_path, *lines, **more):
    return load(tmp_path, {"tools.yaml": one_tool(*lines, **more), "shop.yaml": SHOP})["t"].operation


def test_every_field_reaches_the_definition(tmp_path):
    read = operation(
        tmp_path,
        *("description: D", "when_to_use: W", "keywords: [k]", "examples: Where, please?", "group: g"),
        *("level: L3", "scope: s", "approvers: [a]", "approval_timeout_seconds: 60", "allowed_roles: [r]"),
        *("bind: {owner: user_id}", "calls: [c.*]", "hidden: true", "idempotent: true", "upstream: shop"),
        *("timeout_seconds: 2.5", "concurrency: 3", "rate_limit: [10/s, 1000/h]", "user_rate_limit: 5"),
        *("per_worker: 2", "max_waiting: 1_000", "max_chars: 99", "sensitive: [pin]", "cost: 0.01"),
        "retry_policy: {max_retries: 1, retrable_codes: [503], retry_on_timeout: true, backoff_seconds: 1}",
        "circuit_breaker: false",
        "parameters: {pin: string, owner: string}",
        *("success_when: {code: 0}", "result_path: data", "mask: [phone]", "output_format: [a.b]"),
        "summary: '{{ a.b }} left'",
        endpoint="/a",
    )
    schema = {
        "type": "object",
        "properties": {"pin": STRING},
        "required": ["pin"],
        "additionalProperties": False,
    }
    rates = (Rate(count=10, seconds=1), Rate(count=1000, seconds=3600))
    retries = RetryPolicy(max_retries=1, retryable_codes=(503,), retry_on_timeout=True, backoff_seconds=1)
    assert read.tool == Tool(
        name="t", description="D", when_to_use="W", keywords=("k",), examples=("Where, please?",), group="g",
        level="L3", scope="s", approvers=("a",), approval_timeout_seconds=60, allowed_roles=("r",),
        bind={"owner": "user_id"}, calls=("c.*",), hidden=True, idempotent=True, upstream="shop",
        timeout_seconds=2.5, per_worker=2, max_waiting=1000, max_chars=99, sensitive=("pin",), cost=0.01,
        limits=Limits(concurrency=3, rate_limit=rates, user_rate_limit=(Rate(count=5, seconds=60),)),
        retry_policy=retries, circuit_breaker=Breaker(failures=0),
        input_schema=schema, digest=read.tool.digest,
    )  # fmt: skip
    assert read.shaping == Shaping(
        success_when={"code": 0},
        result_path="data",
        mask=("phone",),
        output_format=("a.b",),
        summary_template="{{ a.b }} left",
    )


@pytest.mark.parametrize(
    ("method", "level"), [("GET", "L1"), ("HEAD", "L1"), ("POST", "L2"), ("PUT", "L2"), ("DELETE", "L3")]
)
def test_the_method_sets_the_level_and_the_level_idempotence(tmp_path, method, level):
    tool = operation(tmp_path, f"method: {method}").tool
    assert (tool.level, tool.idempotent, tool.scope, tool.limits.concurrency) == (
        level,
        level == "L1",
        "t",
        10,
    )


@pytest.mark.parametrize(
    ("written", "count", "seconds"),
    [("5/10s", 5, 10), ("2 per Minute", 2, 60), ("0.5/s", 1, 2), ("9/d", 9, 86400)],
)
def test_rates(tmp_path, written, count, seconds):
    limits = operation(tmp_path, f"rate_limit: {written}").tool.limits
    assert limits.rate_limit == (Rate(count=count, seconds=seconds),)


@pytest.mark.parametrize(
    ("written", "properties", "required"),
    [
        ("{type: string, n: int}", {"type": STRING, "n": {"type": "integer"}}, ["type", "n"]),
        ("{a: {type: string, max_length: 5}}", {"a": STRING | {"maxLength": 5}}, None),
        ("{a: {required: true, default: 1}}", {"a": {"default": 1}}, None),
        (
            "{a: {type: array, items: string, required: yes}}",
            {"a": {"type": "array", "items": STRING}},
            ["a"],
        ),
        ("{a: {type: string, nullable: true}}", {"a": {"type": ["string", "null"]}}, None),
        ("{a: null, b: {type: null}}", {"a": {"type": "null"}, "b": {"type": "null"}}, ["a"]),
        ("{properties: {type: object}}", {"properties": {"type": "object"}}, None),
        (
            "{a: {required: true, properties: {max_length: string}}}",
            {"a": {"properties": {"max_length": STRING}, "required": ["max_length"]}},
            ["a"],
        ),
    ],
)
def test_shorthand_becomes_a_closed_json_schema(tmp_path, written, properties, required):
    schema = operation(tmp_path, f"input_schema: {written}").tool.input_schema
    assert schema.pop("required", None) == required
    assert schema == {"type": "object", "properties": properties, "additionalProperties": False}


def test_a_json_schema_is_kept_as_written(tmp_path):
    schema = {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}], "default": None}},
        "$defs": {"link": {"properties": {"next": {"$ref": "#/$defs/link"}}, "discriminator": {"a": 1}}},
        "additionalProperties": True,
        "required": ["next"],
    }
    assert (
        operation(tmp_path, f"input_schema: {msgspec.json.encode(schema).decode()}").tool.input_schema
        == schema
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("input_schema: {a: {$ref: 'https://schemas.invalid/a'}}", "nothing is ever fetched"),
        ("input_schema: {a: {$ref: 'file:///a.json'}}", "nothing is ever fetched"),
        ("input_schema: {a: {$ref: '#/$defs/gone'}}", "/$defs/gone"),
        ("input_schema: {a: strng}", "one of string"),
        ("input_schema: {a: {requried: true}}", "did you mean 'required'"),
        ("input_schema: {type: object, propertes: {}}", "did you mean 'properties'"),
        ("input_schema: {a: {pattern: '('}}", "properties.a.pattern"),
        ("input_schema: {a: {type: integer, default: many}}", "does not fit"),
        ("input_schema: [a]", "a mapping"),
        ("rate_limit: 1,000/h", "a rate"),
        ("rate_limit: 0", "above zero"),
        ("rate_limit: 5/month", "a rate"),
        ("concurrency: 0", "at least 1"),
        ("concurrency: true", "whole number"),
        ("timeout_seconds: .inf", "a number"),
        ("bind: {a: user}", "user_id, agent_id"),
        ("sensitive: [pasword]", "no argument"),
        ("summary: '{{ a '", "template"),
        ("summary: gone.py:brief", "no file 'gone.py'"),
        ("result_path: data..items", "JMESPath"),
        ("success_when: {error-code: 0}", "JMESPath"),
        ("request: {a: b}", "no argument"),
        ("auth: {type: header, credential_env: A}", "needs `name`"),
        ("auth: {type: bearer}", "`credential_env` is missing"),
        ('headers: {X-A: "a\\nb"}', "one line"),
        ("network: [a.example:443]", "unknown key 'network'"),
    ],
)
def test_a_faulty_field_is_named_with_its_line(tmp_path, line, words):
    (problem,) = problems(tmp_path, one_tool(line))
    assert problem.startswith("tools.yaml:3: ")
    assert words in problem


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("- {name: reach.mine, endpoint: 'https://a.example'}", "built-in"),
        ("- {name: my tool, endpoint: 'https://a.example'}", "letters, digits"),
        ("- {name: t}", "needs an `endpoint`"),
        (one_tool(endpoint="/a"), "full URL"),
        (one_tool(endpoint="ftp://a.example/a"), "http://"),
        (one_tool(endpoint="https://a.example/{id"), "stray brace"),
        (one_tool("input_schema: {h: string}", endpoint="https://{h}.example/a"), "in the host"),
        (one_tool("input_schema: {h: string}", endpoint="https://a.example{h}"), "in the host"),
        (one_tool("input_schema: {ids: string}", endpoint="https://a.example/{id}"), "did you mean 'ids'"),
        (
            one_tool("input_schema: {id: {type: string}}", endpoint="https://a.example/{id}"),
            "make it required",
        ),
        (one_tool("upstream: shop", endpoint="https://other.example/a"), "credential"),
        (one_tool("upstream: shop", endpoint="http://shop.example:443/a"), "credential"),
        (one_tool("upstream: shop", "auth: {type: bearer, credential_env: B}", endpoint="/a"), "move `auth`"),
        (one_tool("input_schema: {owner_id: string}", "bind: {ownerid: user_id}"), "did you mean 'owner_id'"),
        (one_tool("input_schema: {a: string}", "bind: {b: user_id}", "request: {a: b}"), "both be sent"),
    ],
)
def test_an_unsafe_or_unusable_tool_is_refused(tmp_path, content, words):
    (problem,) = problems(tmp_path, {"tools.yaml": content, "shop.yaml": SHOP})
    assert words in problem


def test_the_endpoint_is_whole_and_arguments_are_placed(tmp_path):
    read = operation(
        tmp_path,
        *("upstream: shop", "method: post", "headers: {X-Version: 1.10}", "idempotency_header: false"),
        "input_schema: {order: string, lang: string, text: string, v: {default: 1}}",
        "bind: {me: user_id}",
        "request: {order: id, lang: {in: header, name: Accept-Language}, text: note.text}",
        endpoint="/{v}/{me}/orders/{id}?a=1",
    )
    assert msgspec.convert(read.config, HttpEndpoint) == HttpEndpoint(
        method="POST",
        url="https://shop.example/api/{v}/{me}/orders/{id}?a=1",
        headers={"X-Version": "1.10"},
        idempotency_header=None,
        request={
            "order": Placement(name="id", place="path"),
            "lang": Placement(name="Accept-Language", place="header"),
            "text": Placement(name="note.text", place="body"),
        },
    )


def test_the_tools_of_an_upstream_share_one_sandbox_across_files(tmp_path):
    files = {
        "a.yaml": SHOP + "tools: [{name: a, upstream: shop, endpoint: /a}]",
        "b.yaml": "- {name: b, upstream: shop, endpoint: 'https://SHOP.example', summary: '_text.py:brief'}",
        "_text.py": "def brief(data): ...",
    }
    a, b = load(tmp_path, files).values()
    assert a.sandbox == b.sandbox
    assert (a.sandbox.name, a.sandbox.secrets, a.sandbox.network) == (
        "shop",
        ("SHOP_TOKEN",),
        ("shop.example:443",),
    )
    assert (list(a.sandbox.code.files), b.operation.shaping.summary_function) == (
        ["_text.py"],
        "_text.py:brief",
    )


def test_a_tool_without_an_upstream_has_its_own_sandbox(tmp_path):
    auth = {
        "type": "oauth2",
        "credential_env": "S",
        "token_url": "https://id.example:8443/t",
        "client_id": "7",
    }
    content = one_tool(f"auth: {auth}", endpoint="http://[::1]/a")
    assert load(tmp_path, content)["t"].sandbox == SandboxSpec(
        name="t", kind="http", config={"auth": auth}, secrets=("S",), network=("[::1]:80", "id.example:8443")
    )


def test_a_service_account_is_a_bearer_token(tmp_path):
    sandbox = load(tmp_path, one_tool("auth: {type: service_account, credential_env: S}"))["t"].sandbox
    assert sandbox.config["auth"]["type"] == "bearer"


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("/a", "/other", True),
        ("shop.example", "evil.example", True),
        ("SHOP_TOKEN", "ADMIN_TOKEN", True),
        ("cost: 1", "cost: 1, mask: [x]", True),
        ("cost: 1", "cost: 2", True),
        ("tools:", "# a comment\ntools:", False),
        ("/b", "/other, summary: 'x.py:f'", False),
    ],
)
def test_the_digest_follows_what_the_tool_itself_does(tmp_path, old, new, changes):
    tools = (
        "tools: [{name: a, upstream: shop, endpoint: /a, cost: 1}, {name: b, upstream: shop, endpoint: /b}]"
    )
    before, after = (
        load(tmp_path, {"a.yaml": content, "x.py": "def f(data): ..."})["a"].operation.tool.digest
        for content in (SHOP + tools, (SHOP + tools).replace(old, new))
    )
    assert (before != after) == changes
