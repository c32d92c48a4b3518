"""The console offers a file picker wherever a tool takes a handle. tests/console uses one in a browser."""

import re

import pytest

from tests.console.shop import Visitor


@pytest.mark.parametrize(
    ("tool", "pickers"),
    [("reports.total", ["table"]), ("notes.write", ["file"]), ("api.form", ["file"]), ("api.raw", ["body"])],
)
def test_every_kind_of_tool_that_takes_a_file_has_a_picker(fleet, tool, pickers):
    page = Visitor(fleet.gateway, "dana").get(f"/tools/{tool}").text
    assert re.findall(r'aria-label="Upload (\w+)"', page) == pickers
