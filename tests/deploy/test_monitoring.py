"""A real Prometheus scrapes a loaded fleet, whose workers are started as the chart's pods would be."""

import json
import math
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from reach_workers.devstack.system import free_port
from tests.deploy.support import CHART, DEPLOY, RULES, Load, Rendered, output, read_yaml
from tests.fleet.support import AGENT, PATIENCE, pointed_at, read, registry, write
from tests.support.fleet import Fleet, eventually
from tests.support.programs import REPOSITORY, need

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
SERVER = REPOSITORY / "tests" / "upstream_mcp" / "new_server.py"
REGISTRY = registry(
    read("steady", cost=0.01),
    read("flaky", circuit_breaker=False, retry_policy={"max_retries": 1, "backoff_seconds": 0.01}),
    read("broken", circuit_breaker={"failures": 1, "reset_seconds": 600}),
    read("limited", concurrency=1),
    read("crowded", per_worker=1),
    read("report.build"),
    read("report_card", per_worker=1),
    write("refund"),
    python="""
    @tool(level="L1")
    def scratch() -> str:
        "Writes a temporary file."
        with open(os.path.expanduser("~/note"), "w") as file:
            return file.name
    """,
    upstreams={"remote": {"mcp": {"command": [sys.executable, str(SERVER)]}}},
    agents={"careful": AGENT | {"auto_approve": [], "budgets": [{"of": "calls", "max": 1000, "per": "day"}]}},
)
VALUES = {
    "keda": {"prometheusUrl": "http://prometheus:9090"},
    "monitoring": {"job": "reach"},
    "pools": {
        "reports": {"tools": ["report.*"], "minReplicas": 0},
        "remote": {"tools": ["remote.*"], "minReplicas": 0},
    },
}


@contextmanager
def prometheus(folder, target):
    """With Compose's configuration, but for the keeper's address and the pace."""
    config = read_yaml(DEPLOY / "compose" / "prometheus.yaml")
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(RULES)]
    del config["scrape_configs"][0]["dns_sd_configs"]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen([need("prometheus"), *options], cwd=folder)
    try:
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as http:
            eventually(lambda: is_ready(http), PATIENCE)
            yield lambda query: numbers(http, query)
    finally:
        process.kill()
        process.wait()


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/-/ready").is_success


def numbers(http, query):
    answer = http.post("/api/v1/query", data={"query": query}).json()
    assert answer["status"] == "success", (query, answer)
    values = (float(each["value"][1]) for each in answer["data"]["result"])
    return [value for value in values if math.isfinite(value)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, shared_api):
    chart, port = Rendered(VALUES), free_port()
    root, temporary = tmp_path_factory.mktemp("app"), tmp_path_factory.mktemp("tmp")
    with (
        prometheus(tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{port}") as ask,
        Fleet(root, pointed_at(shared_api, REGISTRY)) as fleet,
    ):
        image = {"HOME": temporary, "TMPDIR": temporary, "REACH_HOME": temporary / "reach"}

        def start(pool):
            arguments = chart.container(f"worker-{pool}")["args"][1:]
            return fleet.worker(*arguments, env=image | {"REACH_REDIS_URL": fleet.url})

        def asked_by_keda(pool):
            triggers = chart.spec("ScaledObject", f"worker-{pool}")["triggers"]
            return {each["name"]: ask(each["metadata"]["query"]) for each in triggers}

        before_metrics = asked_by_keda("reports")
        fleet.spawn("keeper", "--metrics-port", str(port))
        start("default")
        yield SimpleNamespace(
            fleet=fleet,
            chart=chart,
            ask=ask,
            start=start,
            temporary=temporary,
            before_metrics=before_metrics,
            keda_sees=lambda pool, **want: eventually(lambda: asked_by_keda(pool) == want, PATIENCE),
        )


def dashboard_queries():
    variables = {"$job": "reach", "$team": ".*", "$tool": ".+", "$__rate_interval": "1m"}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"]
            for name, value in variables.items():
                query = query.replace(name, value)
            yield query
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, _, label = variable["query"].removeprefix("label_values(")[:-1].rpartition(", ")
            yield f"count by ({label}) ({series.replace('$job', 'reach').replace('$team', '.*')})"


def test_without_metrics_keda_gets_no_answer_and_so_falls_back(site):
    assert site.before_metrics["calls"] == []


def test_a_pool_wakes_for_a_call_and_stays_up_while_it_is_used(site, api):
    site.keda_sees("reports", calls=[0], needed=[0])
    bot = site.fleet.client()
    calls = [bot.submit(tool, {"hold": True}, max_wait=PATIENCE) for tool in ("report.build", "report_card")]
    site.keda_sees("reports", calls=[1], needed=[0])
    site.keda_sees("default", calls=[1])

    pod = site.start("reports")
    probe = site.chart.container("worker-reports")["startupProbe"]["exec"]["command"]
    output(site.fleet.run(*probe[1:], "--worker", "reports"))
    api.wait_for(count=2)
    eventually(lambda: site.ask('reach_queue_depth{tool="report.build", state="running"}') == [1])
    site.keda_sees("reports", calls=[1], needed=[0])

    api.release()
    assert [bot.wait(each, PATIENCE).status for each in calls] == ["success"] * 2
    with Load(bot, [("report.build", {})]):
        site.keda_sees("reports", calls=[0], needed=[1])
    assert site.fleet.stop(pod) == 0


def test_a_pool_wakes_once_to_publish_the_tools_of_its_mcp_server(site):
    site.keda_sees("remote", calls=[0], needed=[1])
    pod = site.start("remote")
    site.keda_sees("remote", calls=[0], needed=[0])
    assert site.fleet.stop(pod) == 0
    assert site.fleet.tool_status("remote.prefix").workers == 0


def test_a_sandbox_writes_under_the_temporary_folder(site):
    assert site.fleet.client().call("scratch").data.startswith(str(site.temporary))
    assert [path.name for path in (site.fleet.root / "registry").iterdir() if path.is_dir()] == []


def test_every_query_of_the_dashboard_and_every_record_has_data(site, api):
    rules = (rule for group in read_yaml(RULES)["groups"] for rule in group["rules"])
    empty = {*dashboard_queries(), *(rule["record"] for rule in rules if "record" in rule)}
    assert len(empty) > 25
    api.script["down"] += [(503, {})] * 100_000
    bot, careful = site.fleet.client(), site.fleet.client("careful")
    calls = [("steady", {}), ("flaky", {"tag": "down"}), ("broken", {"tag": "down"})]
    calls += [("limited", {"sleep": 0.1}), ("crowded", {"sleep": 0.1})] * 4

    def all_answered():
        careful.call("refund", {"tag": str(len(load.results))}, user="dana")
        bot.call("limited", max_wait=0)  # turned away
        empty.difference_update([query for query in empty if site.ask(query)])
        return not empty

    with Load(bot, calls) as load, suppress(AssertionError):
        eventually(all_answered, 60)
    assert empty == set()
