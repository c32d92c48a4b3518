"""The Compose file, as far as it can be checked without a container engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from dotenv import dotenv_values

from tests.deploy.support import DEPLOY, output, run
from tests.support.fleet import Fleet


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("*.env"))
    return tmp_path / "deploy" / "compose"


@pytest.fixture
def services(folder):
    make_passwords(folder)
    (folder / "tools.env").write_text("SHOP_TOKEN='a$b'\n")
    return json.loads(output(config(folder)))["services"]


def make_passwords(folder):
    subprocess.run([folder / "make-passwords"], check=True, capture_output=True)
    return dotenv_values(folder / ".env")


def config(folder):
    return run("docker-compose", "config", "--format", "json", cwd=folder, env={"PATH": os.defpath})


def test_no_password_has_a_default(folder):
    passwords = make_passwords(folder)
    for missing in passwords:
        lines = (f"{name}={value}\n" for name, value in passwords.items() if name != missing)
        (folder / ".env").write_text("".join(lines))
        assert f"{missing} is missing a value: run ./make-passwords" in config(folder).stderr


def test_passwords_are_private_and_never_replaced(folder):
    passwords = make_passwords(folder)
    assert len(set(passwords.values())) == 4
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    assert make_passwords(folder) == passwords


def test_ports_are_on_loopback_and_mounted_files_exist(services):
    ports = {name: port["host_ip"] for name, each in services.items() for port in each.get("ports", [])}
    assert ports == dict.fromkeys(["gateway", "prometheus", "grafana"], "127.0.0.1")
    mounts = [mount for each in services.values() for mount in each.get("volumes", [])]
    files = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert files and all(path.is_file() for path in files)


def test_workers_alone_hold_the_tools_secrets_and_not_the_secret_key(services):
    assert [name for name in services if "SHOP_TOKEN" in services[name].get("environment", {})] == ["worker"]
    assert "REACH_SECRET_KEY" not in services["worker"]["environment"]
    assert not services["worker"]["networks"].keys() & services["prometheus"]["networks"].keys()


def test_the_gateway_and_the_workers_share_a_folder_for_files(services):
    for name in ("gateway", "worker"):
        [mount] = services[name]["volumes"]
        assert (mount["source"], mount["target"]) == (
            "files",
            services[name]["environment"]["REACH_FILES_URL"],
        )


def test_redis_takes_its_options_and_keeps_every_write(services, tmp_path):
    _, flag, password, *options = services["redis"]["command"]
    assert flag == "--requirepass"
    assert f":{password}@redis:" in services["worker"]["environment"]["REACH_REDIS_URL"]
    unsafe = ("--appendonly", "no", "--maxmemory-policy", "allkeys-lru")
    with Fleet(tmp_path / "fleet", {}, redis_args=(*unsafe, *options)) as fleet:
        assert fleet.redis.config_get("appendonly", "appendfsync", "maxmemory-policy") == {
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
        }
