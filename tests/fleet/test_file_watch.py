"""Which changes to a registry folder a worker notices."""

import os

import pytest

from reach_workers.worker.file_watch import files_in, stamp_of
from tests.support.fleet import eventually


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "registry").mkdir()
    return tmp_path / "registry"


def stamp(folder):
    return stamp_of(files_in(folder))


def test_an_edit_in_a_linked_folder_is_noticed_and_a_loop_of_links_ends(folder, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (folder / "team").symlink_to(shared)
    (shared / "back").symlink_to(folder)
    (shared / "access.yaml").write_text("agents: {bot: {scopes: ['*']}}")
    before = stamp(folder)
    (shared / "access.yaml").write_text("agents: {}")
    assert len(before) == 1
    assert stamp(folder) != before


def test_an_edit_that_keeps_the_size_and_the_time_of_modification_is_noticed(folder):
    def save(level):
        (folder / "tools.yaml").write_text(f"level: {level}")
        os.utime(folder / "tools.yaml", (1, 1))
        return stamp(folder)

    before = save("L1")
    eventually(lambda: save("L3") != before)  # a file system's clock moves in steps


def test_what_the_registry_does_not_read_is_not_watched(folder):
    for name in (".git", "__pycache__"):
        (folder / name).mkdir()
        (folder / name / "file").touch()
    assert stamp(folder) == []
