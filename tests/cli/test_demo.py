import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from reach_workers.devstack.system import free_port
from tests.cli.commands import environment, reach, reported, running
from tests.support import manual
from tests.support.programs import REPOSITORY


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, in a new environment that has our dependencies but cannot see the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    ours = sysconfig.get_path("purelib")
    copy = os.link if Path(ours).stat().st_dev == folder.stat().st_dev else shutil.copy2
    project = shutil.ignore_patterns("*reach_workers*", "mypy*")
    shutil.copytree(ours, packages, ignore=project, copy_function=copy, dirs_exist_ok=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(packages)
    return folder


def run_demo(installed, folder, **env):
    command = [installed / "bin" / "python", "-m", "reach_workers", "demo"]
    return subprocess.run(command, cwd=folder, env=environment(**env), capture_output=True, text=True)


def test_the_demo_runs_from_a_wheel_whatever_the_users_settings(installed, tmp_path_factory, nowhere):
    home, scratch = map(tmp_path_factory.mktemp, ["home", "scratch"])
    (home / ".env").write_text("A=an unreadable file", encoding="utf-16")
    env = {"REACH_HOME": str(home / "state"), "SHOP_URL": f"http://{nowhere}", "TMPDIR": str(scratch)}
    env |= {"REACH_REDIS_URL": f"redis://{nowhere}"}
    done = run_demo(installed, home, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"All \d+ steps held", done.stdout)
    assert [path.name for path in home.iterdir()] == [".env"]
    assert not list(scratch.iterdir())


def test_the_demo_fails_when_a_claim_is_untrue(installed, tmp_path):
    shop = next(installed.glob("lib/*/site-packages/reach_workers/cli/demo/registry/shop.yaml"))
    sound = shop.read_text()
    shop.write_text(re.sub(r" *output_format:.*\n", "", sound))
    done = run_demo(installed, tmp_path)
    shop.write_text(sound)
    assert done.returncode == 1
    assert "it is not so: The customer's address" in done.stderr


def documented(page, heading):
    """The `reach` commands under one heading of a page, as argument lists."""
    section = (REPOSITORY / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n##")[0]
    commands = [shlex.split(line, comments=True)[1:] for line in re.findall(r"^reach .*", section, re.M)]
    assert commands
    return commands


def test_the_readmes_example_works(tmp_path):
    assert reach(tmp_path, "init").returncode == 0
    readme_tool, readme_call = manual.examples("../README.md", "python")
    (tmp_path / "registry" / "refund.py").write_text(readme_tool)
    with running(tmp_path, "up", "--metrics-port", "0", "--port", "0"):
        assert python(tmp_path, readme_call).startswith("need_approval http://127.0.0.1:")


def test_the_documented_shop_commands_work_with_the_api_started_late(tmp_path):
    shutil.copytree(REPOSITORY / "registry", tmp_path / "registry")
    (tmp_path / ".env").write_text(f"SHOP_URL=http://127.0.0.1:{free_port()}")
    serve, up, lookup, *others = documented("tutorial/quickstart.md", "The shop")
    with (
        running(tmp_path, *up, "--metrics-port", "0", "--port", "0") as fleet,
        running(tmp_path, *serve) as api,
    ):
        assert "reach demo --serve" in fleet.output
        assert reported(tmp_path, *lookup)["data"]["status"] == "shipped"
        for command in others + documented("reference/commands.md", "Examples"):
            assert reach(tmp_path, *command).returncode == 0, command
        assert "POST /refunds" in api.output
        url = (tmp_path / ".reach" / "redis-url").read_text().strip()
        from_celery = "\n".join(manual.examples("how-to/celery.md", "python"))
        said = python(tmp_path, f"url = {url!r}\n{from_celery}\nprint([e['status'] for e in envelopes])")
        assert said.strip() == "['success', 'success']"
    assert ".env" in (tmp_path / ".gitignore").read_text()


def python(folder, code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment(), text=True)
