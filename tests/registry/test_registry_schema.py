"""The JSON Schema that `reach init` gives to editors, and who pays for the models behind it."""

import json
import subprocess
import sys

import jsonschema_rs
import pytest
import yaml

from tests.cli.commands import reach
from tests.support.manual import examples
from tests.support.programs import REPOSITORY

SECTIONS = {"tools", "upstreams", "roles", "agents", "people", "secrets", "schedules", "triggers"}
TOOL = "- name: t\n  endpoint: https://a.example\n  "


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    assert reach(folder, "init").returncode == 0
    return folder


@pytest.fixture(scope="module")
def schema(project):
    """The one that the starter's first line names."""
    modeline = (project / "registry" / "registry.yaml").read_text().partition("\n")[0]
    path = modeline.removeprefix("# yaml-language-server: $schema=")
    return json.loads((project / "registry" / path).read_text())


@pytest.fixture(scope="module")
def validator(schema):
    return jsonschema_rs.validator_for(schema)


def is_registry(document):
    return "name" in document[0] if isinstance(document, list) else bool(document.keys() & SECTIONS)


def test_the_manuals_examples_the_shop_and_the_starter_fit(project, validator):
    docs = REPOSITORY / "docs"
    # The examples of a connector and of a secret store need their packages, and are checked with them.
    pages = [page for page in docs.rglob("*.md") if page.name not in ("add-a-connector.md", "deploy.md")]
    texts = [text for page in pages for text in examples(page.relative_to(docs), "yaml")]
    texts = [text for text in texts if "{json:" not in text]
    texts += [file.read_text() for top in (REPOSITORY, project) for file in top.glob("registry/*.yaml")]
    parsed = [yaml.load(text, yaml.CSafeLoader) for text in texts]
    documents = [each for each in parsed if is_registry(each)]
    assert len(documents) > 20
    assert [str(error) for each in documents for error in validator.iter_errors(each)] == []


@pytest.mark.parametrize(
    "text",
    [
        TOOL + "concurrency: ${SLOTS:-3}\n  method: get\n  hidden: 'no'\n  keywords: a, b\n  scope:",
        TOOL + "timeout_ms: 500\n  parameters: {a: string}\n  circuit_breaker: false\n  rate_limit: 5",
        "name: t\nhandler: a.py:f\nnetwork: a.example",
        "agents: {idle: }\nroles: {support: [a, b]}",
        "",
    ],
)
def test_loose_forms_that_load_fit(validator, text):
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        TOOL + "levle: L1",
        TOOL + "level: L4",
        TOOL + "concurrency: 0",
        TOOL + "timeout_seconds: soon",
        TOOL + "retry_policy: {max_retry: 1}",
        TOOL + "network: [a.example]",
        "- name: t",
        "agent: {bot: {}}",
        "agents: {bot: {scops: [a]}}",
        "upstreams: {db: {sql: {credential_env: A}}}",
        "upstreams: {api: {openapi: a.json, overrides: {a: {hiden: true}}}}",
        "secrets: {A: {valt: x}}",
    ],
)
def test_a_typo_does_not_fit(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


def test_every_field_has_a_description(schema):
    fields = [
        (f"{model}.{key}", each)
        for model, definition in schema["$defs"].items()
        for key, each in definition.get("properties", {}).items()
    ]
    assert len(fields) > 100
    assert [name for name, each in fields if not each.get("description")] == []


def test_sandboxes_clients_and_the_command_do_not_load_the_models():
    runtimes = (f"reach_workers.connectors.{kind}.runtime" for kind in ("http", "openapi", "sql", "files"))
    modules = ", ".join(["reach_workers.client", "reach_workers.cli.app", *runtimes])
    program = f"import sys, {modules}; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
