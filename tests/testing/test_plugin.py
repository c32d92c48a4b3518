import asyncio
import os
import shutil
import subprocess
import sys

from reach_workers.cli.demo.shop_api import ShopApi
from tests.support import manual
from tests.support.programs import REPOSITORY


def run_pytest(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:langsmith_plugin"]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


async def test_the_manuals_tests_pass_in_a_users_project(tmp_path):
    tests, conftest = manual.examples("how-to/testing.md", "python")
    shutil.copytree(REPOSITORY / "registry", tmp_path / "shop")
    (tmp_path / "pytest.ini").write_text("[pytest]\nreach_registry = shop")
    (tmp_path / "test_shop.py").write_text(tests)
    shop = ShopApi("demo-token")
    async with shop.serving():
        (tmp_path / "conftest.py").write_text(conftest.replace("http://127.0.0.1:8100", shop.url))
        output = await asyncio.to_thread(run_pytest, tmp_path)
    assert "3 passed" in output, output
    assert len(shop.requests_to("/refunds")) == 1


def test_the_plugin_loads_none_of_the_fleets_libraries():
    code = "import sys, reach_workers.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"redis", "celery", "pydantic", "aiohttp", "sqlalchemy", "reach_workers.client"} & set(loaded)
