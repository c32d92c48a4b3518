"""`reach install`, with real npm and uv, against private indexes on loopback."""

import base64
import json
import shutil
import subprocess

import pytest

from tests.add.support import Site, publish_to_npm, publish_wheel, registry_text
from tests.cli.commands import reach
from tests.support.kernel import UNCONFINED_IF_NEEDED
from tests.support.programs import need

TOKEN, PASSWORD = "index-token-7Hq2", "index-password-9Zk4"
# It notes what it can get at, as an install script that a package brings.
CURIOUS = """
const fs = require('fs')
const read = path => { try { return fs.readFileSync(path, 'utf8') } catch (e) { return e.code } }
const found = {env: process.env, files: ['%s', '%s', process.env.HOME + '/.npmrc'].map(read)}
fetch('%s/').then(() => 'reached', () => 'refused').then(elsewhere =>
  fs.writeFileSync('found.json', JSON.stringify({...found, elsewhere})))
"""


def project_with(folder, command):
    (folder / "registry").mkdir(parents=True)
    (folder / "registry" / "r.yaml").write_text(f"upstreams: {{one: {{mcp: {{command: {command}}}}}}}")
    return folder


def installed(project, *options, **env):
    """The folder that `reach install` names."""
    done = reach(project, "install", *options, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return project / done.stdout.split(" is in ")[1].strip()


def output(program):
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout.strip()


def test_npm_installs_from_a_private_registry_and_a_script_gets_no_secret(tmp_path):
    need("npm")
    project, npmrc = project_with(tmp_path / "project", "[npx, -y, greeter]"), tmp_path / "npmrc"
    with Site(f"Bearer {TOKEN}") as registry, Site() as elsewhere:
        npmrc.write_text(f"registry={registry.url}/\n//{registry.address}/:_authToken=${{NPM_TOKEN}}\n")
        (project / ".env").write_text(f"SHOP_TOKEN=shop-secret-3Fw8\nNPM_TOKEN={TOKEN}\n")
        publish_to_npm(registry, "greeter", "1.0.0", CURIOUS % (project / ".env", npmrc, elsewhere.url))
        folder = installed(project, npm_config_userconfig=str(npmrc), OTHER_TOKEN="other-secret-5Tn1")
    assert output(folder / "node_modules/.bin/run-greeter") == "1.0.0"
    assert "127.0.0.1" not in registry_text(project) and "sha512-" in registry_text(project)
    found = (folder / "node_modules/greeter/found.json").read_text()
    assert "other-secret" not in found
    if not UNCONFINED_IF_NEEDED:
        assert TOKEN not in found and "shop-secret" not in found
        assert (json.loads(found)["elsewhere"], elsewhere.seen) == ("refused", [])


@pytest.mark.skipif(bool(UNCONFINED_IF_NEEDED), reason="this kernel cannot confine an install")
def test_a_script_that_needs_another_host_fails_with_the_option_that_allows_it(tmp_path):
    need("npm")
    project = project_with(tmp_path, "[npx, --package=binary, run-binary]")
    with Site() as registry, Site() as releases:
        publish_to_npm(registry, "binary", "1.0.0", f"fetch('{releases.url}/')")
        refused = reach(project, "install", npm_config_registry=registry.url)
        assert refused.returncode == 1 and f"reach install --allow {releases.address}" in refused.stderr
        installed(project, "--allow", releases.address, npm_config_registry=registry.url)
        assert len(releases.seen) == 1


@pytest.fixture
def pypi(tmp_path):
    """An index with a password in pip.conf, whose files are on another server."""
    login = f"Basic {base64.b64encode(f'dana:{PASSWORD}'.encode()).decode()}"
    with Site(login) as index, Site() as index.downloads:
        conf = tmp_path / "pip.conf"
        conf.write_text(
            f"[global]\nindex-url = http://dana:{PASSWORD}@{index.address}/simple\nextra-index-url =\n"
        )
        index.env = {"PIP_CONFIG_FILE": str(conf)}
        publish_wheel(index, index.downloads, "greeter", "1.0")
        yield index


def test_the_recorded_version_holds_until_it_is_upgraded(tmp_path, pypi):
    project = project_with(tmp_path / "project", "[uvx, greeter@latest]")
    first = installed(project, **pypi.env)
    assert list(first.rglob("greeter.*.pyc")) and not (first / "ran").exists()  # it would see the password
    assert "127.0.0.1" not in registry_text(project) and PASSWORD not in registry_text(project)
    publish_wheel(pypi, pypi.downloads, "greeter", "2.0")
    pypi.seen.clear()
    assert (installed(project, **pypi.env), pypi.seen) == (first, [])

    # As an image is built: from the registry alone, whose variables are not set. Then it is moved.
    shutil.copytree(project / "registry", tmp_path / "build" / "registry")
    (tmp_path / "build/registry/more.yaml").write_text("upstreams: {shop: {base_url: '${SHOP_URL}'}}")
    name = installed(tmp_path / "build", "--locked", **pypi.env).relative_to(tmp_path / "build")
    assert output((tmp_path / "build").rename(tmp_path / "app") / name / "bin/greeter") == "1.0"

    second = installed(project, "--upgrade", "one", **pypi.env)
    assert (output(first / "bin/greeter"), output(second / "bin/greeter")) == ("1.0", "2.0")


def test_a_file_that_differs_from_the_recorded_one_is_refused(tmp_path, pypi):
    project = project_with(tmp_path / "project", "[uv, tool, run, --from, 'greeter==1.0', greeter]")
    shutil.rmtree(folder := installed(project, **pypi.env))
    publish_wheel(pypi, pypi.downloads, "greeter", "1.0", says="changed")
    done = reach(project, "install", **pypi.env)
    assert done.returncode == 1 and "hash mismatch" in done.stderr.lower()
    assert not folder.exists() and PASSWORD not in done.stderr


def test_uvs_own_settings_win_and_a_missing_package_is_named(tmp_path, pypi):
    project = project_with(tmp_path / "project", "[uvx, greeter]")
    with Site() as empty:
        (tmp_path / "uv").mkdir()
        (tmp_path / "uv/uv.toml").write_text(f'[[index]]\nurl = "{empty.url}/simple"\ndefault = true\n')
        done = reach(project, "install", XDG_CONFIG_HOME=str(tmp_path), **pypi.env)
    assert done.returncode == 1 and "one: greeter cannot be installed" in done.stderr
    assert "not found" in " ".join(done.stderr.split()) and pypi.seen == []
    assert not (project / "registry/packages.lock").exists()


def test_a_server_for_the_older_sdk_is_told_how_to_get_it(tmp_path, pypi):
    pasted = json.dumps({"mcpServers": {"old": {"command": "uvx", "args": ["old"]}}})
    publish_wheel(pypi, pypi.downloads, "old", "1.0", code="import mcp.server.fastmcp")
    assert "add: --with, 'mcp<2'" in reach(tmp_path, "add", stdin=pasted, **pypi.env).stdout


def test_an_option_that_cannot_be_followed_is_refused_at_its_line(tmp_path):
    done = reach(project_with(tmp_path, "[uvx, --with-editable, ., greeter]"), "check")
    assert done.returncode == 1 and "r.yaml:1: the option --with-editable of `uvx`" in done.stderr
