import asyncio
import importlib
import sys
import threading
from contextlib import AsyncExitStack

import pytest

from reach_workers.cli.demo.shop_api import ShopApi
from reach_workers.testing.model import ScriptedModel
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.manual import examples
from tests.support.programs import REPOSITORY

NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
}
AWKWARD = '''
    from reach_workers import tool

    @tool(name="orders.configure", level="L1", scope="order.read")
    async def configure(config: str, callbacks: str, run_manager: str, size: int = 1):
        """Take arguments whose names a framework uses too."""
        return [config, callbacks, run_manager] * size

    @tool(name="orders.locate", level="L1", scope="order.read")
    async def locate(城市: str):
        """Take an argument whose name Anthropic refuses."""
        return 城市
'''


@pytest.fixture(scope="session")
def shop():
    """The shop's API, on a loop of its own, since some frameworks block."""
    api, stack, loop = ShopApi("the-shop-token"), AsyncExitStack(), asyncio.new_event_loop()
    loop.run_until_complete(stack.enter_async_context(api.serving()))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield api
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(stack.aclose())
    loop.close()


@pytest.fixture(scope="session")
def gateway(shop, tmp_path_factory):
    files = {path.name: path.read_text() for path in (REPOSITORY / "registry").glob("*.*")}
    env = {"SHOP_URL": shop.url, "SHOP_TOKEN": shop.token}
    with Fleet(tmp_path_factory.mktemp("frameworks"), files | {"awkward.py": AWKWARD}, env) as fleet:
        fleet.worker()
        yield Gateway(fleet)


@pytest.fixture(autouse=True)
def in_the_project(gateway, monkeypatch):
    monkeypatch.chdir(gateway.fleet.root)
    for name in ("REACH_URL", "REACH_REDIS_URL", "REACH_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Imports the manual's example that imports a framework's package."""

    def load(package):
        path = tmp_path / "manual_example.py"
        path.write_text(
            next(each for each in examples("how-to/frameworks.md", "python") if f"from {package}" in each)
        )
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(path.stem)

    yield load
    sys.modules.pop("manual_example", None)
