import re

from tests.support.programs import REPOSITORY

# Settings are read by their name without the prefix. Vault's variables are its own, and have none.
READ = re.compile(
    r'\b(?:\w*settings|Settings\.load\(\w*\)|self)\.(?:get|_path)\(\s*"(?!VAULT_)([A-Z][A-Z_]+)"'
)
NAMED = re.compile(r"\bREACH_([A-Z][A-Z_]+)")
LISTED = re.compile(r"^\| `REACH_([A-Z_]+)` \|", re.MULTILINE)


def found(pattern, files):
    return {name for path in REPOSITORY.glob(files) for name in pattern.findall(path.read_text())}


def test_the_page_lists_exactly_the_settings_that_the_source_reads():
    assert found(LISTED, "docs/reference/settings.md") == found(READ, "reach_workers/**/*.py")


def test_nothing_names_a_setting_that_the_page_lacks():
    places = ["reach_workers/**/*.py", "docs/**/*.md", "README.md", "Procfile", "deploy/**/*.yaml"]
    assert set().union(*(found(NAMED, files) for files in places)) <= found(
        LISTED, "docs/reference/settings.md"
    )
