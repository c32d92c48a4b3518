"""A tool's environment variables, and what `reach check` says of them and of missing libraries."""

import json

import pytest

from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.upstream_mcp.support import ACCESS, data

TOOLS = """
    import os, subprocess
    from reach_workers import tool
    from settings import region

    @tool(name="env.secret", level="L1", secrets=["SALES_DSN"])
    def secret():
        return [os.environ["SALES_DSN"][-1], subprocess.getoutput("echo $SALES_DSN")[-1]]

    @tool(name="env.context", level="L1", secrets=["SALES_DSN"])
    async def context(ctx):
        return [ctx.secrets["SALES_DSN"][-1], os.getpid()]

    @tool(name="env.forgetful", level="L1")
    def forgetful():
        return [region(), os.environ["SALES_DSN"]]
"""
AT_THE_TOP = """
    import os
    from reach_workers import tool

    DSN, STAGE = os.environ["SALES_DSN"], os.environ["APP_ENV"]

    @tool(name="env.top", level="L1", secrets=["SALES_DSN"], env={"APP_ENV": "${APP_ENV}"}, group=STAGE)
    def top():
        return [DSN[-1], STAGE]
"""
NEEDS_A_LIBRARY = """
    import no_such_library
    from reach_workers import tool

    @tool(name="ml.predict", level="L1", secrets=["MODEL_TOKEN"])
    def predict(): ...
"""
ENV = "APP_ENV=production\nSALES_DSN=secret-of-the-sales-%s\n"
SETTINGS = "import os\ndef region():\n    return os.getenv('REGION', 'test')\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    files = {
        "tools.py": TOOLS,
        "top.py": AT_THE_TOP,
        "sales.py": manual.examples("how-to/python-tools.md", "python")[3],
    }
    with Fleet(tmp_path_factory.mktemp("environment"), ACCESS | files) as fleet:
        fleet.write({".env": ENV % 1, "settings.py": SETTINGS}, ".")
        fleet.worker()
        yield fleet


def check(fleet, *arguments):
    return json.loads(fleet.run("check", "--json", "--ignore", "vague-description", *arguments).stdout)


def test_a_tool_finds_its_env_and_only_its_own_secrets(fleet):
    reach = fleet.client()
    assert data(reach.call("sales.source")) == {"stage": "production", "dsn": "[masked]"}
    assert fleet.ledger("catalog").tools["env.top"].group == "production"
    assert 'secrets: ["SALES_DSN"]' in reach.call("env.forgetful").error.message


def test_a_rotated_secret_reaches_the_environment_even_if_it_was_read_on_import(fleet):
    reach = fleet.client()
    assert [data(reach.call(name)) for name in ("env.secret", "env.top")] == [["1", "1"], ["1", "production"]]
    _, process = data(reach.call("env.context"))
    fleet.write({".env": ENV % 2}, ".")
    eventually(lambda: data(reach.call("env.secret")) == ["2", "2"])
    eventually(lambda: data(reach.call("env.top")) == ["2", "production"])
    eventually(lambda: data(reach.call("env.context")) == ["2", process])


def test_check_warns_only_the_tool_that_reads_a_variable_without_getting_it(fleet):
    warnings = [each for each in check(fleet)["warnings"] if each.endswith("[unset-variable]")]
    assert len(warnings) == 2 and all("env.forgetful" in each for each in warnings)
    assert any("REGION at ../settings.py:3" in each and '"${REGION}"' in each for each in warnings)


def test_check_takes_a_workers_globs(fleet):
    server = "upstreams: {absent: {mcp: {command: [no-such-program]}}}"
    fleet.write({"ml.py": NEEDS_A_LIBRARY, "server.yaml": server, "top.py": AT_THE_TOP, **ACCESS}, "other")
    other = {"REACH_REGISTRY": "other"}

    def run(*arguments):
        return fleet.run("check", "--strict", "--ignore", "vague-description", *arguments, env=other)

    for globs in (["--tools", "env.*"], ["--exclude", "ml.*,absent.*"]):
        assert "1 tool" in (done := run(*globs)).stdout, done.stderr
    for globs in ([], ["--tools", "ml.*", "--tools", "env.*"]):
        assert "Error: ml.py:2: ModuleNotFoundError" in run(*globs).stderr
    assert "No tool matches" in run("--tools", "evn.*").stderr
