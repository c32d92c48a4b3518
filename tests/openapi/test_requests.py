"""What a loopback API receives when a real fleet runs OpenAPI tools."""

import base64
import io
import json

import pytest
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from tests.openapi.support import NUMBER, TEXT, body, document, operation, parameter, record, registry_files
from tests.sandbox.upstream import Upstream, reply
from tests.support.fleet import Fleet
from tests.support.processes import sandboxes_of

KEY = "key-of-the-tests-1234"
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
FILE = {"type": "string", "format": "binary"}
LIST, MAP = {"type": "array", "items": TEXT}, {"type": "object"}
VALUES = ("blue", ["blue", "a,b"], {"R": 100, "G": 200})
# place, style, explode -> how each of VALUES is written
STYLES = {
    ("path", "simple", False): ("blue", "blue,a%2Cb", "R,100,G,200"),
    ("path", "simple", True): ("blue", "blue,a%2Cb", "R=100,G=200"),
    ("path", "label", False): (".blue", ".blue,a%2Cb", ".R,100,G,200"),
    ("path", "label", True): (".blue", ".blue.a%2Cb", ".R=100.G=200"),
    ("path", "matrix", False): (";c=blue", ";c=blue,a%2Cb", ";c=R,100,G,200"),
    ("path", "matrix", True): (";c=blue", ";c=blue;c=a%2Cb", ";R=100;G=200"),
    ("query", "form", False): ("c=blue", "c=blue,a%2Cb", "c=R,100,G,200"),
    ("query", "form", True): ("c=blue", "c=blue&c=a%2Cb", "R=100&G=200"),
    ("query", "spaceDelimited", False): ("c=blue", "c=blue%20a%2Cb", "c=R%20100%20G%20200"),
    ("query", "pipeDelimited", False): ("c=blue", "c=blue%7Ca%2Cb", "c=R%7C100%7CG%7C200"),
    ("query", "deepObject", True): ("c=blue", "c%5B0%5D=blue&c%5B1%5D=a%2Cb", "c%5BR%5D=100&c%5BG%5D=200"),
    ("header", "simple", False): ("blue", "blue,a,b", "R,100,G,200"),
    ("header", "simple", True): ("blue", "blue,a,b", "R=100,G=200"),
    ("cookie", "form", False): ("c=blue", "c=blue,a%2Cb", "c=R,100,G,200"),
    ("cookie", "cookie", True): ("c=blue", "c=blue; c=a%2Cb", "R=100; G=200"),
}


def post(name, *parameters, **content):
    return {"post": operation(name, *parameters, requestBody=body(**content))}


STYLED = {
    f"/s{n}" + ("/{c}" if place == "path" else ""): {
        "get": operation(f"s{n}", parameter("c", place, {}, style=style, explode=explode))
    }
    for n, (place, style, explode) in enumerate(STYLES)
}
AS_JSON = {"name": "where", "in": "query", "content": {"application/json": {"schema": MAP}}}
WHOLE_QUERY = {"name": "q", "in": "querystring", "content": {FORM: {"schema": MAP}}}
OFFERS = {"200": {"content": {"application/xml": {}, "application/json": {"schema": record(name=TEXT)}}}}
PATHS = {
    "/items/{id}": {
        "parameters": [parameter("id", "path")],
        "get": operation("get", responses=OFFERS),
        "put": operation("put", parameter("id"), requestBody=body(record(id=NUMBER))),
        "patch": operation(
            "patch", requestBody=body(record(a=TEXT, b=TEXT | {"default": "x"}, c=TEXT | {"nullable": True}))
        ),
        "query": operation("query", requestBody=body(record(a=TEXT))),
        "additionalOperations": {"COPY": operation("copy")},
    },
    "/find?fixed=1": {
        "get": operation(
            "find",
            parameter("filter[name]"),
            parameter("on", schema={"type": "boolean"}),
            parameter("path", allowReserved=True),
            parameter("extra", schema=MAP),
            parameter("X-Note", "header"),
            AS_JSON,
        )
    },
    "/reserved/{path}": {"get": operation("reserved", parameter("path", "path", allowReserved=True))},
    "/plus/{+path}": {"get": operation("plus", parameter("path", "path"))},
    "/overridden/{path}": {"get": operation("overridden", parameter("path", "path"))},
    "/versioned": {
        "get": operation(
            "versioned",
            parameter("version", schema=TEXT | {"default": "1"}, required=True),
            parameter("sort", schema=TEXT | {"default": "name"}),
        )
    },
    "/whole": {"get": operation("whole", WHOLE_QUERY)},
    "/array": post("array", schema=LIST),
    "/optional": post("optional", schema=record("a", a=TEXT, b=TEXT), required=False),
    "/open": post("open", parameter("q"), schema=record(a=TEXT) | {"additionalProperties": NUMBER}),
    "/clear": post("clear", schema=record(note=TEXT | {"nullable": True}), kind=FORM),
    "/form": post(
        "form",
        schema=record(a=TEXT, b=LIST, c=MAP, d=MAP),
        kind=FORM,
        encoding={"d": {"style": "deepObject"}},
    ),
    "/upload": post(
        "upload", schema=record(note=TEXT, meta=MAP, file=FILE, more=LIST | {"items": FILE}), kind=MULTIPART
    ),
    "/raw": post("raw", schema=FILE, kind="application/octet-stream"),
    "/xml": post("xml", schema=record(a=TEXT), kind="application/xml"),
    "/users/{user}": post("mine", parameter("user", "path"), schema=record(user=TEXT, a=TEXT)),
    "/either": post("mine_too", schema={"oneOf": [record(user=TEXT), record(a=TEXT)]}),
}
OLD_LIST = {"type": "array", "items": TEXT}
SWAGGER = {
    "swagger": "2.0",
    "paths": {
        "/old": {
            "get": operation(
                "get",
                {"name": "a", "in": "query", **OLD_LIST},
                *(
                    {"name": how, "in": "query", "collectionFormat": how, **OLD_LIST}
                    for how in ("multi", "tsv", "pipes")
                ),
            ),
            "put": operation(
                "put", {"name": "pet", "in": "body", "required": True, "schema": record(a=TEXT)}
            ),
            "post": operation("post", {"name": "a", "in": "formData", **OLD_LIST}),
            "patch": operation("patch", {"name": "f", "in": "formData", "type": "file"}),
        }
    },
}


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, server):
    upstreams = {
        "api": {
            "openapi": "specs/api.json",
            "base_url": server.url,
            "auth": {"type": "query", "name": "key", "credential_env": "API_KEY"},
            "overrides": {"mine*": {"bind": {"user": "user_id"}}, "overridden": {"allow_slashes": ["path"]}},
        },
        "old": {"openapi": "specs/old.json"},
    }
    old = SWAGGER | {"host": server.address, "basePath": "/v2", "schemes": ["http"]}
    files = registry_files({"api": document(PATHS | STYLED, openapi="3.2.0"), "old": old}, upstreams)
    with Fleet(tmp_path_factory.mktemp("requests"), files, {"API_KEY": KEY}) as running:
        running.worker()
        yield running


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


@pytest.fixture
def sent(reach, server):
    def sent(tool, /, **arguments):
        result = reach.call(tool if "." in tool else f"api.{tool}", arguments, user="dana")
        assert result.status == "success", result.error
        seen = server.seen[-1]
        return seen._replace(target=seen.target.removesuffix(f"key={KEY}").rstrip("?&"))

    return sent


@pytest.fixture
def refused(reach, server):
    def refused(tool, /, **arguments):
        before = len(server.seen)
        result = reach.call(f"api.{tool}", arguments, user="dana")
        assert (result.error.type, result.executed, len(server.seen)) == ("ValidationError", "no", before)
        return result.error.message

    return refused


def multipart(seen):
    kind, options = parse_options_header(seen.headers["Content-Type"])
    return FormDataParser().parse(io.BytesIO(seen.body), kind, len(seen.body), options)[1:]


@pytest.mark.parametrize(("number", "how"), list(enumerate(STYLES)), ids=str)
def test_each_style_is_written_as_the_specification_says(sent, number, how):
    def written(value):
        seen = sent(f"s{number}", c=value)
        in_url = seen.target.removeprefix(f"/s{number}")[1:]
        return {"header": seen.headers["c"], "cookie": seen.headers["Cookie"]}.get(how[0], in_url)

    # A header has no way to encode the comma within an item.
    values = (VALUES[0], ["blue", "a", "b"], VALUES[2]) if how[0] == "header" else VALUES
    assert tuple(map(written, values)) == STYLES[how]


def test_a_list_that_would_arrive_as_another_is_refused(refused):
    for number in range(len(STYLES)):
        assert "empty" in refused(f"s{number}", c=[])
        assert "holds null" in refused(f"s{number}", c=["a", None])
    for how, item in (("header", "simple", False), "a,b"), (("query", "pipeDelimited", False), "a|b"):
        assert "would be split" in refused(f"s{list(STYLES).index(how)}", c=[item, "c"])
    assert "empty list" in refused("form", b=[])


@pytest.mark.parametrize("tool", ["reserved", "plus", "overridden"])
def test_a_path_value_keeps_its_slashes_where_that_is_declared(sent, refused, tool):
    assert sent(tool, path="docs/a b?.txt").target == f"/{tool}/docs/a%20b%3F.txt"
    for value in ("docs/../a", "/a", "a//b"):
        assert "part of the address" in refused(tool, path=value)


def test_a_default_of_the_document_is_never_filled_in(sent, refused):
    assert sent("versioned", version="2").target == "/versioned?version=2"
    assert "version" in refused("versioned")


def test_a_path_value_stays_one_segment(sent, refused):
    assert sent("get", id="a/b %?#中").target == "/items/a%2Fb%20%25%3F%23%E4%B8%AD"
    for value in ("..", "a/../b", ""):
        assert "part of the address" in refused("get", id=value)


def test_a_fixed_query_stays_beside_the_arguments(sent):
    seen = sent("find", filter_name="a&b", on=True, path="/a:b&c", where={"n": 1})
    assert seen.target == "/find?fixed=1&filter%5Bname%5D=a%26b&on=true&path=/a:b%26c&where=%7B%22n%22%3A1%7D"
    assert sent("whole", q={"a": 1, "b": ["x", "y"]}).target == "/whole?a=1&b=x&b=y"


@pytest.mark.parametrize("name", ["key", "fixed", "on", "_method"])
def test_an_exploded_object_cannot_pose_as_another_parameter(refused, name):
    assert name in refused("find", extra={name: "x"})


def test_a_header_cannot_hold_a_line_break(refused):
    assert "line break" in refused("find", **{"X-Note": "a\r\nX-Other: b"})


def test_namesakes_in_path_query_and_body_are_all_reachable(sent):
    seen = sent("put", id="p", query_id="q", body_id=3)
    assert (seen.method, seen.target, seen.body) == ("PUT", "/items/p?id=q", b'{"id":3}')
    assert seen.headers["Idempotency-Key"]


def test_a_patch_sends_null_but_no_default(sent, refused):
    assert json.loads(sent("patch", id="1", c=None).body) == {"c": None}
    assert "a: cannot be null" in refused("patch", id="1", a=None)


def test_the_methods_of_openapi_3_2_are_sent(sent, server, monkeypatch):
    for method in ("QUERY", "COPY"):
        handler = server.RequestHandlerClass
        monkeypatch.setattr(handler, f"do_{method}", handler.respond, raising=False)
        assert sent(method.lower(), id="1").method == method


def test_an_array_or_a_map_can_be_the_body(sent):
    assert sent("array", body=["a", "中"]).body.decode() == '["a","中"]'
    seen = sent("open", q="1", a="x", other=2)
    assert (seen.target, json.loads(seen.body)) == ("/open?q=1", {"a": "x", "other": 2})


def test_an_optional_body_is_whole_or_absent(sent, refused):
    seen = sent("optional")
    assert (seen.body, seen.headers["Content-Type"]) == (b"", None)
    assert sent("optional", a="1").body == b'{"a":"1"}'
    assert '"a"' in refused("optional", b="1").replace("'", '"')


def test_an_invented_argument_is_refused(refused):
    assert "colour" in refused("put", id="1", colour="red")


def test_a_null_is_not_dropped_from_a_form(refused):
    assert "note is null" in refused("clear", note=None)


def test_a_form_follows_its_encodings(sent):
    seen = sent("form", a="x y&", b=["1", "2"], c={"k": 1}, d={"k": {"m": 2}})
    assert seen.headers["Content-Type"] == FORM
    assert seen.body == b"a=x%20y%26&b=1&b=2&c=%7B%22k%22%3A1%7D&d%5Bk%5D%5Bm%5D=2"


def test_files_arrive_byte_for_byte(sent):
    content = bytes(range(256))
    file = {"base64": base64.b64encode(content).decode(), "filename": 'a"\r\n.png'}
    fields, files = multipart(
        sent("upload", note="中", meta={"a": 1}, file=file, more=["one", {"text": "two"}])
    )
    assert fields.to_dict() == {"note": "中", "meta": '{"a":1}'}
    assert (files["file"].read(), files["file"].content_type) == (content, "image/png")
    assert [each.read() for each in files.getlist("more")] == [b"one", b"two"]
    assert sent("raw", body=file).body == content


def test_a_faulty_file_is_refused(refused):
    assert "not valid base64" in refused("upload", file={"base64": "no!"})
    assert "either" in refused("raw", body={"filename": "a"})


def test_xml_is_given_as_text(sent):
    seen = sent("xml", body="<a>1</a>")
    assert (seen.headers["Content-Type"], seen.body) == ("application/xml", b"<a>1</a>")


def test_a_bound_argument_fills_every_input_of_its_name(sent):
    seen = sent("mine", a="1")
    assert (seen.target, json.loads(seen.body)) == ("/users/dana", {"user": "dana", "a": "1"})
    assert json.loads(sent("mine_too", body={"user": "eve"}).body) == {"user": "dana"}


def test_swagger_collections_bodies_and_base_path(sent):
    two = ["1", "2"]
    seen = sent("old.get", a=two, multi=two, tsv=two, pipes=two)
    assert seen.target == "/v2/old?a=1,2&multi=1&multi=2&tsv=1%092&pipes=1%7C2"
    assert sent("old.put", a="1").body == b'{"a":"1"}'
    assert sent("old.post", a=two).body == b"a=1,2"
    assert multipart(sent("old.patch", f="text"))[1]["f"].read() == b"text"


def test_json_is_asked_for_and_the_answer_is_not_held_to_the_document(reach, server):
    server.script += [reply({"name": None}), reply(status=204), reply({"name": "中文"})]
    results = [reach.call("api.get", {"id": "1"}) for _ in range(3)]
    assert [(each.status, each.data) for each in results[:2]] == [
        ("success", {"name": None}),
        ("success", None),
    ]
    assert "中文" in results[2].for_model()
    assert server.seen[-1].headers["Accept"].startswith("application/json")


def test_a_redirect_takes_the_credential_nowhere_and_cookies_are_not_kept(reach, server):
    with Upstream() as other:
        server.script.append(reply(status=302, Location=other.url, Set_Cookie="a=1"))
        assert reach.call("api.get", {"id": "1"}).error.type == "UpstreamError"
        assert not other.seen
    reach.call("api.get", {"id": "1"})
    assert "Cookie" not in server.seen[-1].headers


def test_an_upstream_needs_one_sandbox(fleet, sent):
    for number in range(len(STYLES)):
        sent(f"s{number}", c="x")
    sent("old.get")
    assert len(sandboxes_of(fleet.processes[0])) == 2
