import re

from tests.support.programs import REPOSITORY

PAGE = " ".join((REPOSITORY / "CONTRIBUTING.md").read_text().split())
SOURCE = REPOSITORY / "reach_workers"


def source_of(path):
    return (REPOSITORY if path.startswith(("tests/", "scripts/", "benchmarks/")) else SOURCE) / path


def test_the_files_that_it_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|lua))`", PAGE)
    assert len(paths) > 20
    assert [each for each in paths if not source_of(each).is_file()] == []


def test_each_name_is_defined_where_it_says():
    places = re.findall(r"`(\w+)` in `([\w/]+\.py)`", PAGE)
    assert len(places) > 10
    for name, path in places:
        assert re.search(rf"(?m)^(class |def |async def )?{name}\b", source_of(path).read_text()), (
            name,
            path,
        )
