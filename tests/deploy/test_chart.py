"""The Helm chart, as far as it can be checked without a cluster."""

import json
import re

import kubernetes_validate
import pytest
import yaml

from reach_workers.ledger.status import WorkerStatus
from tests.deploy.support import CHART, REQUIRED, Rendered, helm_template, output, read_yaml, run
from tests.support.programs import REPOSITORY

EXAMPLE = CHART / "example-values.yaml"
CUSTOM_KINDS = {"ScaledObject", "ServiceMonitor", "PrometheusRule"}
KEDA = {"keda": {"prometheusUrl": "http://prometheus:9090"}}
BANK = {"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"port": 443}]}
POOLS = {
    "default": {"secrets": ["SHOP_TOKEN"]},
    "pay": {"tools": ["pay.*"], "secrets": ["PAY_TOKEN"], "egress": [BANK], "minReplicas": 0},
    "search": {"tools": ["*search_*", "web.get"], "files": True},
}


@pytest.fixture(scope="module")
def example():
    return Rendered(read_yaml(EXAMPLE))


@pytest.fixture(scope="module")
def pools():
    return Rendered({"pools": POOLS} | KEDA)


def test_helm_finds_no_fault():
    output(run("helm", "lint", "--strict", CHART, "-f", EXAMPLE))


@pytest.mark.parametrize("version", ["1.25", "1.36"])
def test_the_manifests_fit_the_schemas_of_kubernetes(example, version):
    assert {each["kind"] for each in example.all} > CUSTOM_KINDS | {"Ingress", "NetworkPolicy"}
    for manifest in example.all:
        if manifest["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(manifest, version, strict=True)


def test_a_teams_release_has_only_its_workers_and_scales_on_its_own_calls():
    manual = (REPOSITORY / "docs" / "how-to/teams.md").read_text()
    (values,) = re.findall(r"```yaml\n(team: billing\nmonitoring.*?)```", manual, re.DOTALL)
    team = Rendered(yaml.safe_load(values) | KEDA)
    assert {each["metadata"]["labels"]["app.kubernetes.io/component"] for each in team.all} == {
        "worker-default"
    }
    env = {each["name"]: each.get("value") for each in team.container("worker-default")["env"]}
    assert env["REACH_TEAM"] == "billing" and "REACH_DATABASE_URL" not in env
    [trigger] = team.spec("ScaledObject", "worker-default")["triggers"]
    assert 'job="platform/reach", team="billing"' in trigger["metadata"]["query"]


def test_the_manuals_values_render():
    manual = (REPOSITORY / "docs" / "how-to/deploy.md").read_text()
    (values,) = re.findall(r"```yaml\n(# values.yaml.*?)```", manual, re.DOTALL)
    assert "worker-refunds" in output(run("helm", "template", CHART, "-f", "-", input=values))


def test_without_operators_it_needs_no_custom_resource_and_no_pool_is_empty():
    plain = Rendered({"pools": POOLS})
    assert not CUSTOM_KINDS & {each["kind"] for each in plain.all}
    assert plain.spec("Deployment", "worker-pay")["replicas"] == 1


def test_keda_owns_the_size_of_each_pool(pools):
    scaled = {name: each["spec"] for name, each in pools.of_kind("ScaledObject").items()}
    assert {name: spec["minReplicaCount"] for name, spec in scaled.items()} == {
        "worker-default": 1,
        "worker-pay": 0,
        "worker-search": 1,
    }
    for name, spec in scaled.items():
        assert spec["scaleTargetRef"] == {"name": f"shop-{name}"}
        assert "replicas" not in pools.spec("Deployment", name)
        assert {type(value) for each in spec["triggers"] for value in each["metadata"].values()} == {str}


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        ("pay.refund", {"pay"}),
        ("payroll", {"default"}),
        ("memory.remember", {"default"}),
        ("web.get", {"search"}),
        ("reach.read_result", {"default", "search"}),
        ("reach.search_tools", {"search"}),
    ],
)
def test_every_tool_has_a_pool(pools, tool, expected):
    def serves(pool):
        options = [each.split("=") for each in pools.container(f"worker-{pool}")["args"][1:]]
        globs = {key: [glob for name, glob in options if name == f"--{key}"] for key in ("tools", "exclude")}
        return WorkerStatus(id="", name="", pid=0, confinement=[], **globs).serves(tool)

    assert set(filter(serves, POOLS)) == expected


def test_a_pool_gets_only_its_own_secrets(pools):
    for name, pool in POOLS.items():
        container = pools.container(f"worker-{name}")
        keys = [each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"] if "valueFrom" in each]
        database = ["REACH_DATABASE_URL"] if name == "default" else []
        files = ["REACH_FILES_URL"] if pool.get("files") else []
        assert keys == ["REACH_REDIS_URL", *database, *files, *pool.get("secrets", [])]
        assert "envFrom" not in container
    assert "reach-tools" not in json.dumps([pools.container("gateway"), pools.container("keeper")])


def test_a_pool_reaches_only_dns_redis_and_its_own_systems(pools):
    dns, redis, database = read_yaml(CHART / "values.yaml")["networkPolicy"].values()
    for name, pool in POOLS.items():
        common = [dns, redis, database] if name == "default" else [dns, redis]
        policy = pools.spec("NetworkPolicy", f"worker-{name}")
        labels = pools.spec("Deployment", f"worker-{name}")["template"]["metadata"]["labels"]
        assert policy == {
            "podSelector": {"matchLabels": labels},
            "policyTypes": ["Ingress", "Egress"],
            "egress": common + pool.get("egress", []),
        }


def test_every_pod_is_confined_and_has_time_to_drain(example):
    for name, deployment in example.of_kind("Deployment").items():
        pod = deployment["spec"]["template"]["spec"]
        drains = "--drain-seconds=3600" in example.container(name)["args"]
        assert drains == ("worker" in name)
        assert pod["terminationGracePeriodSeconds"] == (3610 if drains else 35)
        assert pod["securityContext"]["runAsNonRoot"]
        assert not pod["automountServiceAccountToken"]
        assert example.container(name)["securityContext"]["readOnlyRootFilesystem"]
        assert [each["mountPath"] for each in example.container(name)["volumeMounts"]] == ["/tmp"]


def test_rules_and_dashboard_are_the_shared_files(example):
    rules = json.dumps(example.spec("PrometheusRule", "monitoring"))
    (endpoint,) = example.spec("ServiceMonitor", "monitoring")["endpoints"]
    assert endpoint["relabelings"][0]["replacement"] == "agents/shop"
    assert set(re.findall(r'job=\\"(.*?)\\"', rules)) == {"agents/shop"}
    assert json.loads(rules.replace("agents/shop", "reach")) == read_yaml(CHART / "files" / "rules.yaml")
    (dashboard,) = example.of_kind("ConfigMap")["dashboard"]["data"].values()
    assert dashboard == (CHART / "files" / "dashboard.json").read_text()


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": ""}, "Set `image`"),
        ({"publicUrl": ""}, "Set `publicUrl`"),
        ({"pools": {"default": {"minReplicas": 0}}}, "publishes the catalog"),
        ({"pools": {"default": {"tools": ["a"]}}}, "takes no `tools`"),
        ({"pools": {"pay": {"secrets": ["A"]}}}, "pools.pay needs `tools`"),
        ({"pools": {"pay": {"tools": ["a"], "minReplica": 0}}}, "minReplica"),
        ({"pools": {"pay": {"tools": ['a"}']}}}, "does not match pattern"),
        ({"pools": {"pay": {"tools": ["a"], "minReplicas": 11}}} | KEDA, "more minReplicas"),
    ],
)
def test_wrong_values_are_refused(values, complaint):
    done = helm_template(REQUIRED | values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_a_pod_has_an_identity_only_where_one_is_named():
    identity = {
        "serviceAccountName": "pay",
        "podAnnotations": {"a/role": "pay"},
        "podLabels": {"b/use": "true"},
    }
    values = {"podAnnotations": {"a/inject": "true"}, "pools": {"pay": {"tools": ["pay.*"]} | identity}}
    rendered = Rendered(values)
    pay, gateway = (rendered.spec("Deployment", name)["template"] for name in ("worker-pay", "gateway"))
    assert (pay["spec"]["serviceAccountName"], pay["spec"]["automountServiceAccountToken"]) == ("pay", True)
    assert pay["metadata"]["annotations"] == {"a/inject": "true", "a/role": "pay"}
    assert pay["metadata"]["labels"]["b/use"] == "true"
    assert gateway["metadata"]["annotations"] == {"a/inject": "true"}
    assert (
        not gateway["spec"]["automountServiceAccountToken"] and "b/use" not in gateway["metadata"]["labels"]
    )
