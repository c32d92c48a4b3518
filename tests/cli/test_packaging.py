"""What an installation declares, and what we tell people to install."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from reach_workers.errors import install_command
from tests.support.programs import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [Requirement(each) for group in (PROJECT["dependencies"], *EXTRAS.values()) for each in group]


def imported_modules():
    for path in REPOSITORY.glob("reach_workers/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_package_that_the_source_imports_is_declared():
    declared, providers = {canonicalize_name(each.name) for each in DECLARED}, packages_distributions()
    # Only pytest itself loads our pytest plugin.
    given = {*sys.stdlib_module_names, "reach_workers", "pytest"}
    modules = {each.partition(".")[0] for each in imported_modules()} - given
    assert {name for name in modules if declared.isdisjoint(map(canonicalize_name, providers[name]))} == set()


def test_the_lock_pins_every_declared_package_within_its_range():
    pins = re.findall(r"^([\w.-]+)==(\S+)", (REPOSITORY / "requirements.lock").read_text(), re.MULTILINE)
    for each in DECLARED:
        versions = [version for name, version in pins if name == canonicalize_name(each.name)]
        assert versions and all(version in each.specifier for version in versions), each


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
