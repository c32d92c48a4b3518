import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.memory.documents import PASSAGE_CHARS, passages


@pytest.fixture
def reach(tmp_path):
    (tmp_path / "registry").mkdir()
    (tmp_path / "kb").mkdir()

    def reach(*arguments, **env):
        env |= {"PATH": os.environ["PATH"], "REACH_EMBEDDINGS": "off"}
        command = [sys.executable, "-m", "reach_workers", "memory", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return reach


def held(reach):
    return {each["source"]: each["text"] for each in json.loads(reach("list", "--json").stdout)}


def test_adding_a_folder_again_replaces_what_it_held(reach, tmp_path):
    kb = tmp_path / "kb"
    for name in ("a.md", "b.TXT", ".secret.md", "c.pdf", "../outside.md"):
        (kb / name).write_text("Old.")
    (kb / "blank.md").touch()
    (kb / "link.md").symlink_to(tmp_path / "outside.md")
    added = reach("add", "kb", FORCE_COLOR="1")
    assert "2/2" in added.stderr and "kb/c.pdf" in added.stdout and "kb/blank.md" in added.stdout
    assert held(reach) == {"kb/a.md": "Old.", "kb/b.TXT": "Old."}

    (kb / "a.md").write_bytes("\ufeff# Café\r\n\r\nNew.  \r\n".encode())
    (kb / "b.TXT").unlink()
    assert json.loads(reach("add", str(kb), "--json").stdout)["removed"] == ["kb/b.TXT"]
    assert held(reach) == {"kb/a.md": "Café\n\nNew."}
    assert json.loads(reach("forget", "kb", "--json").stdout) == {"forgotten": 1}


@pytest.mark.parametrize(
    ("content", "said"),
    [("Café".encode("cp1252"), "not UTF-8"), (b"x" * (2**21 + 1), "larger than 2 MiB")],
    ids=["encoding", "size"],
)
def test_one_unreadable_file_is_named_and_nothing_is_added(reach, tmp_path, content, said):
    (tmp_path / "kb" / "a.md").write_text("Fine.")
    (tmp_path / "kb" / "b.md").write_bytes(content)
    refused = reach("add", "kb")
    assert refused.returncode == 1 and f"kb/b.md is {said}" in refused.stderr
    assert held(reach) == {}


def test_a_passage_carries_its_headings_and_code_has_none():
    document = "# Ops\n## Restart\n```sh\n# not a heading\n```\n## Never on Fridays\n# Other\nText."
    assert passages(document, markdown=True) == [
        "Ops > Restart\n\n```sh\n# not a heading\n```",
        "Ops > Never on Fridays",
        "Other\n\nText.",
    ]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.text("ab 。.\n", max_size=8), st.integers(1, 400)), max_size=10))
def test_passages_are_short_and_lose_no_text(runs):
    document = "".join(text * times for text, times in runs)
    found = passages(document, markdown=False)
    assert "".join("".join(found).split()) == "".join(document.split())
    assert all(len(each) <= PASSAGE_CHARS for each in found)
