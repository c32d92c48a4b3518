"""What an installation declares, and what we tell people to install."""

import re
import shlex
import tomllib

import pytest
from packaging.requirements import Requirement

from reach_workers.errors import install_command
from tests.support.programs import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_advice_for_a_missing_extra_names_its_packages(extra):
    pip, install, *packages = shlex.split(install_command(extra))
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, packages)) == set(map(Requirement, EXTRAS[extra]))


def test_nothing_tells_people_to_install_this_project_from_an_index():
    by_name = re.compile(r"(reach-workers\[[^]]*\]|pip install ['\"]?reach-workers(?!\[))(?! @ )")
    files = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]
    files += REPOSITORY.glob("reach_workers/**/*.py")
    assert [str(path) for path in files if by_name.search(path.read_text())] == []
