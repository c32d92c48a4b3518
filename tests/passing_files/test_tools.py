"""Files from one tool to another: Python, OpenAPI, HTTP and a folder."""

import base64
import hashlib
import io
import json
import os

import pytest

from reach_workers.errors import RegistryError
from reach_workers.file import CHUNK_BYTES
from reach_workers.testing.model import use
from tests.openapi.support import Api, document, operation
from tests.passing_files.conftest import PNG, TOKEN
from tests.support.fleet import eventually
from tests.support.kernel import needs_landlock


def content(client, handle, **options):
    client.download(handle, out := io.BytesIO(), **options)
    return out.getvalue()


def refusal(result):
    return result.error.type, result.executed


def test_files_anywhere_in_a_result_become_handles_that_another_worker_reads(bot):
    result = bot.call("make.many")
    data = result.data
    handles = [*data["list"], *data["letter"]["enclosures"], data["box"]["item"]]
    expected = {
        "path.txt": b"path",
        "open.txt": b"path",
        "chunks.txt": b"chunks",
        "model.txt": b"model",
        "empty.txt": b"",
    }
    assert [bot.call("take.one", {"file": each["file"]}).data for each in handles] == [
        [name, "text/plain", len(each), hashlib.sha256(each).hexdigest()] for name, each in expected.items()
    ]
    assert json.loads(result.for_model())["list"][0].keys() == {"file", "name", "type", "size"}


def test_a_call_holds_only_its_own_files_and_passes_them_on_without_a_copy(bot):
    first, second, third = (bot.upload(b"x", name=f"{name}.txt") for name in "abc")
    stale = f"file_{'0' * 8}_{'0' * 24}"
    data = bot.call("take.letter", {"letter": {"enclosures": [first]}, "extra": second, "note": stale}).data
    assert data == {"files": [first], "extra": second, "held": ["a.txt", "b.txt"]}
    assert bot.call("take.letter", {"letter": {"enclosures": [third]}}).data["held"] == ["c.txt"]
    assert (
        "only the files in its arguments"
        in bot.call("take.guess", {"backwards": first["file"][::-1]}).error.message
    )


def test_a_file_is_for_its_own_agent_and_user(fleet, bot):
    file = {"file": bot.upload(b"x", name="x.txt", user="dana")}
    assert bot.call("take.one", file, user="dana").status == "success"
    for client, user in ((bot, "lee"), (bot, None), (fleet.gateway.client("other"), "dana")):
        result = client.call("take.one", file, user=user)
        assert (
            refusal(result) == ("ValidationError", "no") and "for this agent and user" in result.error.message
        )


@pytest.mark.parametrize("given", ["report.csv", "../../secret-key", {"name": "x"}, 7])
def test_what_is_no_handle_is_refused_at_once(bot, given):
    result = bot.call("take.one", {"file": given})
    assert (refusal(result), result.attempts) == (("ValidationError", "no"), 0)
    assert not isinstance(given, str) or "must be a file's handle" in result.error.message


def test_a_new_file_can_be_an_argument_of_a_nested_call(bot):
    assert bot.call("take.nested").data[:3] == ["new.txt", "text/plain", 3]


def test_files_pass_both_ways_through_a_hand_off(fleet, bot):
    given = bot.upload(b"order,amount\nA,5\n", name="a.csv", user="dana")
    calls = [use("reports.total", table=given["file"]), use("orders.export", month="May")]
    fleet.model.play(*calls, "Done.")
    result = bot.call("agent.clerk", {"message": f"Add up {given['file']}"}, user="dana")
    assert result.status == "success", result
    total, made = (json.loads(each) for each in tool_results(fleet.model))
    assert total == 5 and content(bot, made, user="dana").startswith(b"order,amount")


def tool_results(model):
    return [each["content"] for each in model.asked[-1].body["messages"] if each["role"] == "tool"]


@pytest.mark.parametrize(
    "where",
    [{"at": 0}, {"at": CHUNK_BYTES - 7}, {"at": 5, "spelling": "base64"}, {"at": 0, "spelling": "utf-16"}],
)
def test_a_file_that_holds_a_secret_is_not_stored(fleet, bot, where):
    stored = fleet.root / ".reach" / "files"
    before = set(stored.iterdir())
    result = bot.call("make.leak", where)
    assert refusal(result) == ("Forbidden", "yes") and "[masked].txt holds one of" in result.error.message
    eventually(lambda: set(stored.iterdir()) == before)


def test_a_secret_in_a_name_is_masked_in_the_store_too(fleet, bot):
    handle = bot.call("make.leak").data
    reply = fleet.gateway.http.get(f"/v1/files/{handle['file']}", headers=fleet.gateway.headers())
    assert handle["name"] == "[masked].txt" and reply.headers["content-disposition"].endswith(
        "%5Bmasked%5D.txt"
    )


def test_a_tool_cannot_store_more_than_the_limit(bot):
    assert refusal(bot.call("make.huge")) == ("TooLarge", "yes")


@needs_landlock()
def test_a_tool_cannot_have_a_file_stored_that_it_cannot_read(fleet, bot):
    others = fleet.root / ".reach" / "files" / bot.upload(b"private", name="x", user="lee")["file"]
    for path in (others, fleet.root / ".reach" / "redis-url"):
        assert "closed to every tool" in bot.call("make.copy", {"path": str(path)}).error.message


def test_an_api_takes_a_handle_where_it_takes_a_file(bot, api):
    data = os.urandom(3 * CHUNK_BYTES)
    handle = bot.upload(data, name='a "b".png')
    assert bot.call("api.form", {"file": handle, "note": "hello"}).status == "success"
    assert bot.call("api.raw", {"body": handle["file"]}).status == "success"
    assert api.received[-2:] == [
        ('a "b".png', "image/png", data, {"note": "hello"}),
        (None, "application/octet-stream", data, {}),
    ]
    schema = next(each.input_schema for each in bot.tools() if each.name == "api.form")
    assert "handle" in schema["properties"]["file"]["description"]
    for wrong, user in ((handle["file"], "lee"), (handle["file"][:-1], None)):
        assert refusal(bot.call("api.form", {"file": wrong}, user=user)) == ("NotFound", "no")


def test_reach_run_uploads_the_file_at_a_path_and_never_the_path(fleet, api):
    (fleet.root / "logo.png").write_bytes(PNG)
    for tool, arguments in (
        ("form", {"file": "logo.png", "note": "logo.png"}),
        ("raw", {"body": "logo.png"}),
    ):
        assert fleet.run("run", f"api.{tool}", json.dumps(arguments)).returncode == 0
    assert "Cannot read the file" in fleet.run("run", "api.form", '{"file": "lgoo.png"}').stderr
    assert api.received[-2:] == [
        ("logo.png", "image/png", PNG, {"note": "logo.png"}),
        (None, "application/octet-stream", PNG, {}),
    ]


@pytest.mark.parametrize("what", ["logo", "moved"])
def test_a_small_download_is_still_a_blob_and_the_model_sees_its_handle(bot, what):
    result = bot.call("api.get", {"what": what})
    assert (base64.b64decode(result.data["data"]), result.data["mimeType"]) == (PNG, "image/png")
    seen = json.loads(result.for_model())
    assert (seen["name"], seen["size"]) == (f"{what}.png", len(PNG))
    assert content(bot, seen) == content(bot, result.data) == PNG
    assert bot.call("take.one", {"file": result.data}).data[0] == f"{what}.png"


def test_an_mcp_client_gets_the_image_and_its_model_the_handle(fleet, bot):
    params = {"name": "api__get", "arguments": {"what": "logo"}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = fleet.gateway.headers() | {"Accept": "application/json, text/event-stream"}
    image, text = fleet.gateway.http.post("/mcp", json=request, headers=headers).json()["result"]["content"]
    assert base64.b64decode(image["data"]) == content(bot, json.loads(text["text"])) == PNG


@pytest.mark.parametrize("what", ["large.zip", "packed"])
def test_a_download_that_no_result_could_hold_is_a_handle(bot, what):
    assert content(bot, bot.call("api.get", {"what": what}).data) == PNG * 50_000


def test_a_download_that_is_cut_short_or_holds_a_secret_is_no_file(bot):
    assert "damaged" in bot.call("api.export", {"what": "cut"}).error.message
    assert refusal(bot.call("api.export", {"what": "echo"})) == ("Forbidden", "yes")
    blob = bot.call("api.get", {"what": "echo"}).data
    assert "_meta" not in blob and TOKEN.encode() not in base64.b64decode(blob["resource"]["blob"])


@pytest.mark.parametrize("call", [("api.export", {"what": "table"}), ("table", {})])
def test_as_file_stores_text_byte_for_byte(bot, call):
    handle = bot.call(*call).data
    assert (handle["name"], handle["type"], content(bot, handle)) == (
        "订单.csv",
        "text/csv",
        b"a,b\r\n\xa3,2\r\n",
    )


def test_as_file_is_no_way_around_a_mask(tmp_path):
    paths = {"/t": {"get": operation("t")}}
    with pytest.raises(RegistryError, match="`mask` cannot look into a file"):
        Api(tmp_path, document(paths), overrides={"t": {"as_file": True}, "*": {"mask": ["card"]}})


def test_a_folder_gives_and_takes_handles(fleet, bot):
    data = "é\r\n".encode("utf-16") * 200_000
    (fleet.root / "notes" / "a.txt").write_bytes(data)
    handle = bot.call("notes.read", {"path": "a.txt", "as_file": True}).data
    assert bot.call("notes.write", {"path": "old/b.txt", "file": handle}).data["size"] == len(data)
    assert (fleet.root / "notes" / "old" / "b.txt").read_bytes() == data
    (fleet.root / "notes" / ".env").write_text("A=1")
    wrong = [
        ("notes.read", {"path": ".env", "as_file": True}),
        ("notes.read", {"path": "a.txt", "as_file": True, "max_lines": 1}),
        ("notes.write", {"path": "a.txt"}),
        ("notes.write", {"path": "a.txt", "content": "", "file": handle}),
    ]
    assert [bot.call(*each).executed for each in wrong] == ["no"] * 4
    assert (fleet.root / "notes" / "a.txt").read_bytes() == data
