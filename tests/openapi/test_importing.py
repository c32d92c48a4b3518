"""Which tools a document gives, and where they point."""

import json

import pytest
import yaml

from reach_workers.errors import RegistryError
from reach_workers.settings import Settings
from reach_workers.worker.discovery import check_registry
from tests.openapi.support import BEARER, TEXT, Api, body, document, operation, parameter, record, ref

PETS = document(
    {
        "/pets": {
            "get": operation("listPets", tags=["pets"], summary="List pets", description="Newest\nfirst."),
            "post": operation("addPet", tags=["pets"], requestBody=body(record(owner=TEXT, pin=TEXT))),
        },
        "/lists/{id}": {"delete": operation("drop"), "get": {}},
    }
)
BY_HAND = """\
swagger: 2.0
paths:
  /lamps/{id}:
    parameters:
      - &id {name: id, in: path, type: string, required: true}
    get:
      summary: Costs ${PRICE} 元
      parameters:
        - {name: on, in: query, type: string, enum: [on, no, 1.10, true, 2024-01-02], required: yes}
      responses:
        200: {description: fine}
"""


def test_each_operation_is_a_tool_with_the_level_of_its_method(tmp_path):
    api = Api(tmp_path, PETS)
    assert {name: (tool.level, tool.group) for name, tool in api.tools.items()} == {
        "listPets": ("L1", "pets"),
        "addPet": ("L2", "pets"),
        "drop": ("L3", "api"),
        "get_lists_id": ("L1", "api"),
    }
    assert api.tools["listPets"].description == "List pets. Newest first."
    assert not api.warnings


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"include": "*Pet*"}, {"listPets", "addPet"}),
        ({"include": ["tag:pets"], "exclude": ["api.add*"]}, {"listPets"}),
        ({"exclude": ["DELETE /*", "GET /lists/{id}"]}, {"listPets", "addPet"}),
        ({"include": ["*list*"]}, {"listPets", "get_lists_id"}),
        ({"include": ["a*"]}, {"addPet"}),
    ],
)
def test_globs_choose_by_name_tag_or_path(tmp_path, choice, names):
    assert Api(tmp_path, PETS, **choice).tools.keys() == names


def test_an_exact_override_beats_a_pattern(tmp_path):
    overrides = {"drop": {"level": "L2", "name": "lists.drop"}, "*": {"level": "L1", "timeout_seconds": 3}}
    tool = Api(tmp_path, PETS, overrides=overrides).tools["lists.drop"]
    assert (tool.level, tool.timeout_seconds, tool.upstream) == ("L2", 3, "api")


def test_an_override_for_many_tools_binds_only_those_with_the_argument(tmp_path):
    api = Api(tmp_path, PETS, overrides={"*": {"bind": {"owner": "user_id"}, "sensitive": ["pin"]}})
    assert [name for name, tool in api.tools.items() if tool.bind or tool.sensitive] == ["addPet"]
    assert list(api.arguments("addPet")) == ["pin"]


@pytest.mark.parametrize(
    ("upstream", "message"),
    [
        ({"exclude": ["adPet"]}, "did you mean 'addPet'"),
        ({"overrides": {"addpet": {"level": "L3"}}}, "matches no tool"),
        ({"overrides": {"*": {"bind": {"ownr": "user_id"}}}}, "did you mean 'owner'"),
        ({"overrides": {"addPet": {"input_schema": {"onwer": "string"}}}}, "does not take"),
        ({"overrides": {"addPet": {"content_type": "text/csv"}}}, "none of its operations takes"),
        ({"overrides": {"addPet": {"levl": "L3"}}}, "unknown key 'levl'"),
        ({"openapi": "https://api.example/openapi.json"}, "must be a file"),
        ({"openapi": "specs/other.json"}, "has no file"),
        ({"base_url": None}, "set `base_url`"),
    ],
)
def test_a_slip_in_the_upstream_is_an_error(tmp_path, upstream, message):
    with pytest.raises(RegistryError, match=message):
        Api(tmp_path, PETS, **upstream)


def test_namesakes_keep_their_names_in_any_order(tmp_path):
    paths = {
        path: {"get": operation(name)}
        for path, name in (("/a", "x"), ("/b", "x"), ("/c", "pets/get one"), ("/d", "y" * 300))
    }
    urls = Api(tmp_path, document(paths)).urls
    assert len(urls) == 4
    assert "pets_get_one" in urls
    assert Api(tmp_path, document(dict(reversed(paths.items())))).urls == urls


def test_check_names_what_is_not_imported_and_the_rest_loads(tmp_path):
    (tmp_path / "outside.json").write_text("{}")
    references = {
        "lost": "#/nowhere",
        "remote": "https://api.example/a.json",
        "outside": "../../outside.json",
    }
    paths = {
        f"/{name}": {"post": operation(name, requestBody=body({"$ref": to}))}
        for name, to in references.items()
    }
    paths |= {
        "/fine": {"get": operation("fine"), "trace": operation("echo")},
        "/nameless": {"get": operation("nameless", {"in": "query"})},
        "/circle": {"get": operation("circle", ref("Circle"))},
        "/../up": {"get": operation("up")},
        "/half": {"get": operation("half", summary="\ud83d")},
    }
    Api(tmp_path, document(paths, {"Circle": ref("Circle")}), overrides={"zzz*": {"level": "L1"}})
    report = check_registry(Settings(tmp_path, {}))
    assert list(report.catalog.tools) == ["api.fine", "api.half"]
    assert report.catalog.tools["api.half"].description == "\ufffd"
    reasons = {
        "api.lost (POST /lost)": "points at nothing",
        "api.remote": "is not fetched",
        "api.outside": "leaves the folder",
        "api.echo": "never sent",
        "api.nameless": "needs a `name`",
        "api.circle": "in a circle",
        "api.up": "dot segment",
        "zzz*": "matches no tool",
    }
    for name, reason in reasons.items():
        assert any(name in each and reason in each for each in report.warnings), name


def test_references_reach_other_files_of_the_registry(tmp_path):
    files = {
        "specs/paths/pets.yaml": "post: {operationId: t, parameters: [$ref: '../my parts.json#/limit'],"
        " requestBody: {content: {application/json: {schema: {$ref: '../my%20parts.json#/Pet'}}}}}",
        "specs/my parts.json": json.dumps(
            {
                "limit": parameter("limit", "header"),
                "Pet": record(tag={"$ref": "#/Tag"}),
                "Tag": {"$ref": "api.json#/components/schemas/Tag"},
            }
        ),
    }
    api = Api(tmp_path, document({"/pets": {"$ref": "paths/pets.yaml"}}, {"Tag": TEXT}), files)
    assert api.arguments("t") == {"limit": TEXT, "tag": TEXT}


def test_a_link_cannot_take_a_reference_out_of_the_registry(tmp_path):
    (tmp_path / "outside.json").write_text("{}")
    (tmp_path / "registry/specs").mkdir(parents=True)
    (tmp_path / "registry/specs/in.json").symlink_to(tmp_path / "outside.json")
    assert "leaves the folder" in Api(tmp_path, document({"/a": {"$ref": "in.json"}})).warnings[0]


@pytest.mark.parametrize(
    "content",
    [BY_HAND.encode(), BY_HAND.replace("\n", "\r\n").encode("utf-8-sig"), BY_HAND.encode("utf-16")],
    ids=len,
)
def test_yaml_is_read_as_it_was_meant(tmp_path, content):
    tool = Api(tmp_path, content).tools["get_lamps_id"]
    assert tool.description == "Costs ${PRICE} 元"
    assert tool.input_schema["required"] == ["id", "on"]
    assert tool.input_schema["properties"]["on"]["enum"] == ["on", "no", "1.10", "true", "2024-01-02"]


def test_json_and_yaml_give_the_same_tools(tmp_path):
    marked = {"specs/marked.json": json.dumps(PETS).encode("utf-8-sig")}
    expected = Api(tmp_path, yaml.safe_dump(PETS, sort_keys=False)).tools
    assert Api(tmp_path, PETS, marked, openapi="specs/marked.json").tools == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.json", '{\n"openapi": }', "specs/a.json:2: not valid JSON"),
        ("a.json", '{"openapi": "3.0.0", "paths": {"/a": {"get": {}}, "/a": {}}}', "'/a' is repeated"),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.yaml", "openapi: 3.0.0\npaths:\n  /a: {}\n  /a: {}", "specs/a.yaml:4: the key '/a' is repeated"),
        ("a.yaml", "", "not an OpenAPI document"),
        ("a.yaml", "<html></html>", "not an OpenAPI document"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_document_is_an_error_that_says_where(tmp_path, file, content, message):
    with pytest.raises(RegistryError, match=message):
        Api(tmp_path, "", {f"specs/{file}": content}, openapi=f"specs/{file}")


SERVED = document(
    {
        "/a": {"get": operation("a")},
        "/b": {"servers": [{"url": "/beta"}], "get": operation("b")},
        "/c": {"get": operation("c", servers=[{"url": "https://other.example"}])},
        "@other.example/d": {"get": operation("d")},
    },
    servers=[
        {
            "url": "https://{region}.example/{v}",
            "variables": {"region": {"default": "eu"}, "v": {"default": 2}},
        }
    ],
)


def test_without_base_url_the_documents_servers_count(tmp_path):
    assert Api(tmp_path, SERVED, base_url=None).urls == {
        "a": "https://eu.example/2/a",
        "b": "https://eu.example/beta/b",
        "c": "https://other.example/c",
        "d": "https://eu.example/2/@other.example/d",
    }


def test_credentials_never_go_to_a_host_that_only_an_operation_names(tmp_path):
    api = Api(tmp_path, SERVED, base_url=None, auth=BEARER)
    assert api.tools.keys() == {"a", "b", "d"}
    assert "other.example" in api.warnings[0]
    assert api.bindings["a"].sandbox.network == ("eu.example:443",)


def test_base_url_wins_over_every_server(tmp_path):
    api = Api(tmp_path, SERVED, auth=BEARER)
    assert [api.urls[name] for name in "abc"] == [f"https://api.example/v1/{name}" for name in "abc"]


def test_credentials_and_managed_headers_are_not_arguments(tmp_path):
    headers = (
        "authorization",
        "Content-Type",
        "X-Pet-Key",
        "X-Api-Key",
        "X-Team",
        "Idempotency-Key",
        "X-Shown",
    )
    tokens = [
        parameter("access_token", description="Authentication token."),
        parameter("token", description="Of the invitation."),
    ]
    paths = {"/a": {"post": operation("a", *(parameter(name, "header") for name in headers), *tokens)}}
    schemes = {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "x-pet-key"}}}
    api = Api(tmp_path, document(paths, components=schemes), auth=BEARER, headers={"x-team": "7"})
    assert api.arguments("a").keys() == {"X-Shown", "token"}


def test_the_path_decides_its_parameters_and_an_operation_overrides_shared_ones(tmp_path):
    own = operation("a", parameter("n", schema={"type": "integer"}), parameter("gone", "path"))
    api = Api(tmp_path, document({"/a/{id}": {"parameters": [parameter("n")], "get": own}}))
    assert api.arguments("a") == {"id": TEXT, "n": {"type": "integer"}}
    assert api.tools["a"].input_schema["required"] == ["id"]
