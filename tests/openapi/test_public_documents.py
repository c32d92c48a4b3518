"""Generated arguments go through a real fleet, and other people's parsers judge what arrives."""

import io
import json
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from openapi_core import Config, OpenAPI
from openapi_core.contrib.werkzeug import WerkzeugOpenAPIRequest
from werkzeug.test import EnvironBuilder

from benchmarks.openapi import count_operations
from reach_workers.catalog.schemas import compile_schema
from reach_workers.client.formats.provider_schemas import rewrite
from tests.openapi.support import BEARER, PUBLIC, Api, needs_public_data, registry_files
from tests.sandbox.upstream import Upstream
from tests.support.fleet import Fleet

pytestmark = needs_public_data

DOCUMENTS = {
    "petstore": PUBLIC / "petstore/openapi.yaml",
    "twilio": PUBLIC / "twilio/twilio_messaging_v1.json",
    "discord": PUBLIC / "discord/openapi.json",
    "slack": PUBLIC / "slack/slack_web_openapi_v2_without_examples.json",
}
SAMPLE = 12
FORMATS = {
    "date-time": {"enum": ["2026-01-02T03:04:05Z"]},
    "date": {"enum": ["2026-01-02"]},
    "uri": {"enum": ["https://example.com/a?b=c&d=%20"]},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -(2**63), "maximum": 2**63 - 1},
}


@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*/*.[jy][sa][om][nl]")), ids=lambda path: path.name)
def test_every_operation_imports_with_a_schema_of_bounded_size(tmp_path, path):
    api = Api(tmp_path, "", openapi=str(path))
    assert len(api.tools) == count_operations(path), api.warnings
    for tool in api.tools.values():
        compile_schema(tool.input_schema)
        assert len(json.dumps(tool.input_schema)) < 25_000


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def reach(tmp_path_factory, server):
    common = {"base_url": server.url, "auth": BEARER, "overrides": {"*": {"level": "L1"}}}
    upstreams = {name: {"openapi": str(path), **common} for name, path in DOCUMENTS.items()}
    with Fleet(
        tmp_path_factory.mktemp("public"), registry_files({}, upstreams), {"API_TOKEN": "t0k3n-of-tests"}
    ) as fleet:
        fleet.worker()
        yield fleet.client()


def generatable(schema):
    """The same arguments, within what `format` asks and what the generator understands."""

    def plain(part):
        if "$ref" in part:
            part = schema["$defs"][part["$ref"].rpartition("/")[2]]
        if "base64" in part.get("properties", ()):
            return {"type": "string", "minLength": 1}
        part = FORMATS.get(part.get("format"), {}) | {
            key: each for key, each in part.items() if key != "$defs"
        }
        part.pop("format", None)
        if "dependentRequired" in part:
            part["dependencies"] = part.pop("dependentRequired")
        return part | {"additionalProperties": False} if "properties" in part else part

    return rewrite(schema, plain)


def sample_of(reach, upstream):
    tools = sorted(
        (tool for tool in reach.tools() if tool.name.startswith(upstream)), key=lambda tool: tool.name
    )
    return tools[:: max(len(tools) // SAMPLE, 1)]


def requests_of(reach, server, tool):
    """Pairs of generated arguments and the request that arrived for them."""
    found = []

    @settings(
        max_examples=4,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def call(data):
        arguments = data.draw(strategy)
        result = reach.call(tool.name, arguments)
        if result.error:
            unsendable = ("part of the address", "sent as a header", "cannot express", "would be split")
            assert any(words in result.error.message for words in unsendable)
        else:
            found.append((arguments, parsed(server, server.seen[-1])))

    strategy = from_schema(generatable(tool.input_schema))
    call()
    assert found, tool.name
    return found


def parsed(server, seen):
    target = urlsplit(seen.target)
    request = EnvironBuilder(
        base_url=server.url,
        method=seen.method,
        query_string=target.query,
        headers=[(name, value) for name, value in seen.headers.items() if name != "Content-Length"],
        input_stream=io.BytesIO(seen.body),
    ).get_request()
    request.path = target.path  # still encoded, or a slash in a value would pass for a separator
    request.get_data()
    return request


def validator_of(name, server):
    # Discord has a few empty `enum`s, which nothing could satisfy, on fields that its API does take.
    text = DOCUMENTS[name].read_text().replace('"enum": [],', "")
    spec = json.loads(text) if text.startswith("{") else yaml.load(text, yaml.CSafeLoader)
    spec |= {"servers": [{"url": server.url}], "security": []}
    for item in spec["paths"].values():
        item.pop("servers", None)
        for each in item.values():
            if isinstance(each, dict):
                each.pop("security", None)
    return OpenAPI.from_dict(spec, config=Config(spec_validator_cls=None))


@pytest.mark.parametrize("name", ["petstore", "twilio", "discord"])
def test_an_independent_validator_accepts_the_requests(reach, server, name):
    validator, faults = validator_of(name, server), []
    for tool in sample_of(reach, name):
        for arguments, request in requests_of(reach, server, tool):
            errors = validator.request_validator.iter_errors(WerkzeugOpenAPIRequest(request))
            faults += [f"{tool.name} {arguments}: {error}: {error.__cause__}" for error in errors]
    assert not faults, "\n".join(faults)


def test_swagger_requests_carry_each_argument_where_the_document_says(reach, server):
    """openapi-core does not read Swagger 2.0, so Werkzeug parses and the document is looked up here."""
    paths = json.loads(DOCUMENTS["slack"].read_bytes())["paths"]
    for tool in sample_of(reach, "slack"):
        assert "token" not in tool.input_schema["properties"]
        for arguments, request in requests_of(reach, server, tool):
            declared = paths[unquote(request.path)][request.method.lower()]["parameters"]
            places = {"query": request.args, "formData": request.form, "header": request.headers}
            arrived = {
                each["name"]: text if each["type"] == "string" else json.loads(text)
                for each in declared
                if (text := places[each["in"]].get(each["name"])) is not None
            }
            assert arrived == arguments
            assert {each["name"] for each in declared if each.get("required")} <= {"token", *arrived}
