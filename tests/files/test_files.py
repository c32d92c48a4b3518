import base64
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_workers.connectors.files.folder import Folder
from reach_workers.errors import RegistryError, ToolError
from reach_workers.registry.loading import read_registry
from tests.support import manual
from tests.support.fleet import Fleet, eventually

MORE = """
upstreams:
  project: {files: ., exclude: [write]}
  later: {files: later.d}
agents:
  bot: {scopes: ["*"], auto_approve: ["*"]}
  careful: {scopes: ["*"]}
"""
FILES = {
    ".env": "KEY=needle-of-the-project",
    "outside.txt": "needle outside",
    "data/manuals/guide.md": "Read me",
    "data/notes/plan.md": "one\ntwo Needle\nthree\n",
    "data/notes/app/.env": "KEY=needle-of-an-app",
    "data/notes/deep/er/list.txt": "a needle",
}
PNG = b"\x89PNG\r\n\x1a\n\0needle"
HUGE = 5 << 30


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    example = manual.examples("how-to/files.md", "yaml")[0]
    with Fleet(root, {"example.yaml": example, "more.yaml": MORE}) as fleet:
        fleet.write(FILES, ".")
        notes = root / "data/notes"
        links = {"out": root, "out.txt": root / "outside.txt", "in.md": "plan.md", "key": "app/.env"}
        for name, target in (links | {"loop": "loop", "dangling": root / "new.txt"}).items():
            (notes / name).symlink_to(target)
        (notes / "hard").hardlink_to(root / ".env")
        os.mkfifo(notes / "pipe")
        (notes / "dot.png").write_bytes(PNG)
        with (notes / "huge.bin").open("wb") as file:
            file.truncate(HUGE)
        fleet.worker()
        yield fleet


@pytest.fixture(scope="module")
def call(fleet):
    reach = fleet.client()
    return lambda tool, **arguments: reach.call(tool if "." in tool else f"notes.{tool}", arguments)


@pytest.fixture
def scratch(fleet):
    folder = fleet.root / "data/notes/scratch"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


def test_a_listing_leaves_out_what_is_out_of_bounds_and_comes_in_pages(call):
    kinds = {each["name"]: each["type"] for each in call("list").data["entries"]}
    assert kinds.keys().isdisjoint({"out", "out.txt", "key", "dangling", "loop"})
    assert (kinds["in.md"], kinds["deep"], kinds["pipe"]) == ("file", "folder", "other")
    assert call("list", path="app").data["entries"] == []
    first = call("list", glob="*.MD", max_entries=1).data
    second = call("list", glob="*.MD", after=first["entries"][0]["name"]).data
    assert [(page["entries"][0]["name"], page["has_more"]) for page in (first, second)] == [
        ("in.md", True),
        ("plan.md", False),
    ]


def test_lines_are_read_by_range(call):
    part = call("read", path="in.md", start_line=2, max_lines=1).data
    assert (part["text"], part["has_more"]) == ("two Needle\n", True)
    assert call("read", path="plan.md", offset=part["next_offset"]).data["text"] == "three\n"
    assert call("read", path="plan.md", start_line=99).data["text"] == ""


@pytest.mark.parametrize("max_bytes", [1, 7, 30])
def test_ranges_add_up_to_the_file_and_split_no_character(call, scratch, max_bytes):
    text, pieces, offset = "物流 é\r\n\n😀😀😀 a long line without an end", [], 0
    (scratch / "mixed.txt").write_bytes(text.encode("utf-8-sig"))
    while offset is not None:
        part = call("read", path="scratch/mixed.txt", offset=offset, max_bytes=max_bytes).data
        pieces.append(part["text"])
        offset = part["next_offset"]
    assert "".join(pieces) == text


def test_binary_files_come_as_blobs_and_huge_ones_in_ranges(call):
    image = call("read", path="dot.png").data
    assert (image["mimeType"], base64.b64decode(image["data"])) == ("image/png", PNG)
    assert call("read", path="huge.bin").data["next_offset"] == 16_000
    end = call("read", path="huge.bin", offset=HUGE - 3).data
    assert (base64.b64decode(end["binary"]["resource"]["blob"]), end["has_more"]) == (b"\0\0\0", False)


def test_search_finds_only_text_within_bounds(call):
    found = call("search", query="NEEDLE").data
    assert found["matches"] == [
        {"path": "plan.md", "line": 2, "text": "two Needle"},
        {"path": "deep/er/list.txt", "line": 1, "text": "a needle"},
    ]
    assert (found["has_more"], found["skipped"]) == (False, 4)
    assert call("search", query="needle", max_results=1).data["has_more"]
    for glob in ("*.txt", "**/list.txt", "deep/**/*.txt"):
        assert len(call("search", query="needle", glob=glob).data["matches"]) == 1


def test_search_finds_text_that_straddles_two_chunks_of_a_long_line(call, scratch):
    (scratch / "long.txt").write_text("\n" + "x" * ((1 << 20) - 4) + "haystack" + "y" * 9000 + "\nhaystack")
    matches = call("search", query="haystack", path="scratch/long.txt").data["matches"]
    assert [each["line"] for each in matches] == [2, 3]
    assert "haystack" in matches[0]["text"] and len(matches[0]["text"]) < 250


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_with_a_byte_order_mark_is_read_searched_and_written_back_as_it_was(call, scratch, encoding):
    saved = "\ufeffname\r\nZoë 物流\r\n".encode(encoding)
    (scratch / "a.csv").write_bytes(saved)
    assert (text := call("read", path="scratch/a.csv").data["text"]) == "name\r\nZoë 物流\r\n"
    assert call("read", path="scratch/a.csv", start_line=2).data["text"] == "Zoë 物流\r\n"
    found = call("search", query="ZOE\u0308", path="scratch").data  # the accent is typed apart
    assert (found["matches"], found["skipped"]) == (
        [{"path": "scratch/a.csv", "line": 2, "text": "Zoë 物流"}],
        0,
    )
    assert call("write", path="scratch/a.csv", content=text).status == "success"
    assert (scratch / "a.csv").read_bytes() == saved


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_alike_however_they_end(call, scratch, end):
    (scratch / "a.csv").write_bytes(end.join(["name", "Ada", "Zoe", ""]).encode())
    assert call("read", path="scratch/a.csv", start_line=2, max_lines=1).data["text"] == f"Ada{end}"
    assert call("read", path="scratch/a.csv", max_bytes=7).data["text"] == f"name{end}"
    found = call("search", query="zoe", path="scratch").data["matches"]
    assert found == [{"path": "scratch/a.csv", "line": 3, "text": "Zoe"}]


def test_text_in_another_encoding_loses_no_byte_and_a_search_admits_to_it(call, scratch):
    (scratch / "old.txt").write_bytes("price\n£5 net\n".encode("latin-1"))
    part = call("read", path="scratch/old.txt", start_line=2).data
    assert base64.b64decode(part["binary"]["resource"]["blob"]) == b"\xa35 net\n"
    found = call("search", query="net", path="scratch").data
    assert ([each["text"] for each in found["matches"]], found["skipped"]) == (["\\xa35 net"], 1)


def test_an_offset_inside_a_character_starts_at_the_next(call, scratch):
    (scratch / "a.txt").write_text("😀😀é")
    texts = [call("read", path="scratch/a.txt", offset=at).data["text"] for at in range(1, 10)]
    assert texts == ["😀é"] * 4 + ["é"] * 4 + [""]


def test_an_excerpt_holds_the_match(call, scratch):
    (scratch / "a.txt").write_text("ß" * 1000 + "needle" + "." * 1000)
    assert "ßneedle." in call("search", query="needle", path="scratch").data["matches"][0]["text"]


def test_a_question_that_could_match_nothing_is_answered_or_refused(call):
    assert [each["name"] for each in call("list", glob="p*.{md,txt}").data["entries"]] == ["plan.md"]
    for glob, count in {"*.{md,txt}": 2, "./deep/*": 1, "**/ist.txt": 0}.items():
        assert len(call("search", query="needle", glob=glob).data["matches"]) == count
    assert "one folder" in call("list", glob="**/*.md").error.message
    assert "one line" in call("search", query="one\ntwo").error.message


@pytest.mark.parametrize("tool", ["read", "write"])
@pytest.mark.parametrize(
    ("path", "words"),
    [
        *[
            (path, "leads outside")
            for path in ("../../outside.txt", "out.txt", "out/outside.txt", "dangling")
        ],
        *[(path, "secrets") for path in ("app/.env", "key", ".env.local", "hard")],
        *[(path, "not a file") for path in ("pipe", "deep", ".", "loop")],
        ("plan.md/below", "not a folder"),
        ("a\0b", "NUL"),
    ],
)
def test_a_path_that_is_out_of_bounds_or_no_file_is_refused(fleet, call, tool, path, words):
    result = call(tool, path=path, **({"content": "changed"} if tool == "write" else {}))
    assert (result.error.type, result.executed) == ("ToolError", "no")
    assert words in result.error.message
    assert all((fleet.root / name).read_text() == text for name, text in FILES.items())


def test_a_folder_that_holds_the_project_keeps_its_secrets_and_state_closed(call):
    names = {each["name"] for each in call("project.list").data["entries"]}
    assert "outside.txt" in names and names.isdisjoint({".env", ".reach"})
    for path in (".env", ".reach/redis-url", "data/notes/app/.env"):
        assert "closed to every tool" in call("project.read", path=path).error.message
    assert call("project.search", query="needle-of").data["matches"] == []


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path):
    for name in ("top/inner", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "elsewhere/a.txt").write_text("outside")
    folder = Folder(str(tmp_path / "top"), set())
    located = folder.locate("inner/a.txt")
    (tmp_path / "top/inner").rmdir()
    (tmp_path / "top/inner").symlink_to(tmp_path / "elsewhere")
    with pytest.raises((OSError, ToolError)):
        folder.open(located)


def test_a_write_makes_folders_keeps_permissions_and_needs_approval(fleet, call, scratch):
    path = scratch / "new" / "a.sh"
    assert call("write", path="scratch/new/a.sh", content="é").data["created"]
    path.chmod(0o750)
    assert not call("write", path="scratch/new/a.sh", content="二\r\n").data["created"]
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == ("二\r\n".encode(), 0o750)
    assert list(path.parent.iterdir()) == [path]
    path.chmod(0o444)
    assert "read-only" in call("write", path="scratch/new/a.sh", content="").error.message
    assert fleet.client("careful").call("notes.write", {"path": "a", "content": ""}).status == "need_approval"
    assert call("manuals.write", path="a", content="").error.type == "NotFound"


def test_a_reader_never_sees_half_a_write(call, scratch):
    versions = [letter * 500_000 for letter in "abcdef"]
    (scratch / "busy.txt").write_text(versions[0])
    with ThreadPoolExecutor(3) as pool:
        writes = [pool.submit(call, "write", path="scratch/busy.txt", content=each) for each in versions]
        while not all(each.done() for each in writes):
            assert (scratch / "busy.txt").read_text() in versions
    assert {each.result().status for each in writes} == {"success"}


def test_a_missing_folder_is_reported_and_served_once_it_exists(fleet, call):
    assert "There is no folder" in call("later.list").error.message
    (fleet.root / "later.d").mkdir()
    eventually(lambda: call("later.write", path="a", content="b").status == "success")


@pytest.mark.parametrize("folder", [".", "registry/specs"])
def test_no_agent_may_write_into_the_registry(tmp_path, folder):
    (tmp_path / "registry").mkdir()
    (tmp_path / "registry/a.yaml").write_text(f"upstreams: {{a: {{files: {folder}}}}}")
    with pytest.raises(RegistryError, match="overlaps the registry"):
        read_registry(tmp_path / "registry", {})
