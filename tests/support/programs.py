"""Outside programs and data that tests depend on."""

import os
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
NODE_MODULES = REPOSITORY / "tests" / "node" / "node_modules"


# Where each program comes from: an install command, and the package to give it.
_APT, _CONDA = "apt install", "micromamba install -c conda-forge"
_SOURCES = {
    **{name: (_APT, name) for name in ("chromium", "curl", "git", "openssl", "prometheus", "redis-server")},
    **dict.fromkeys(("node", "npm", "npx"), (_APT, "nodejs npm")),
    "faketime": (_APT, "faketime"),
    "initdb": (_APT, "postgresql"),
    "mariadb-install-db": (_APT, "mariadb-server"),
    "mariadbd": (_APT, "mariadb-server"),
    "mount": (_APT, "mount"),
    "tinyproxy": (_APT, "tinyproxy-bin"),
    "promtool": (_APT, "prometheus"),
    "docker-compose": (_CONDA, "docker-compose"),
    "gitea": (_CONDA, "gitea"),
    "helm": (_CONDA, "kubernetes-helm"),
    "llama-server": (_CONDA, "llama.cpp"),
    "temporal": (_CONDA, "temporalio-cli"),
    "vault": (_CONDA, "vault"),
    "weed": (_CONDA, "seaweedfs"),
    "schemathesis": ("pipx install", "schemathesis"),
    "tests/node": ("npm install --prefix", "tests/node"),
}


def need(program):
    """The program's path, from PATH or from `.tools/bin`."""
    path = shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}{REPOSITORY / '.tools' / 'bin'}")
    return path or missing(program)


def missing(what):
    """Skips the test. CI installs everything, so there it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def node_program(name):
    """The path of a program from npm. tests/node/package.json pins them."""
    need("node")
    path = NODE_MODULES / ".bin" / name
    return str(path) if path.exists() else missing("tests/node")


def advice_on_skips(reasons):
    """A few lines on how to run the tests that were skipped, given the reason for each."""
    packages, others = defaultdict(set), []
    for reason, count in sorted(Counter(reasons).items()):
        if source := _SOURCES.get(reason.removesuffix(" is not installed")):
            packages[source[0]].add(source[1])
        else:
            others.append(f"{count} skipped: {reason}")
    commands = [f"  {command} {' '.join(sorted(names))}" for command, names in sorted(packages.items())]
    lines = ["To run more of them, install:", *commands] if commands else []
    return [*lines, *others, "On Debian, .ci/run installs every program that the tests use."]


def shared_data(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the public test data is not in ../shared/data")
    return path
