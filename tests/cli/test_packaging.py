"""What an installation declares, and what we tell people to install."""

import os
import re
import shlex
import subprocess
import sys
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


@pytest.mark.parametrize("in_ci", [False, True])
def test_a_run_without_some_programs_says_what_to_install_and_fails_in_ci(tmp_path, in_ci):
    (tmp_path / "test_needs.py").write_text(
        "import pytest\n"
        "from tests.support.programs import missing\n"
        "@pytest.mark.parametrize('name', ['initdb', 'chromium', 'vault', 'abacus'])\n"
        "def test_it(name): missing(name)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--numprocesses", "1"]
    env = os.environ | {"CI": "1" if in_ci else "", "PYTHONPATH": str(REPOSITORY)}
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    if in_ci:
        assert "4 failed" in output
    else:
        assert "  apt install chromium postgresql\n  micromamba install -c conda-forge vault\n" in output
        assert "1 skipped: abacus is not installed" in output
