"""A team's registry, and the manual's two teams in a fleet that has no platform."""

import pytest

from reach_workers.errors import RegistryError
from reach_workers.registry.loading import read_registry
from tests.registry.registries import load, write
from tests.support.fleet import Fleet
from tests.support.manual import examples

TOOL = "tools: [{name: %s, description: A tool., method: GET, endpoint: 'https://shop.example/x'%s}]\n"


@pytest.mark.parametrize(
    "files",
    [
        {"a.yaml": "\ufeffteam: billing \r\n"},
        {"a.yaml": "team: ${TEAM}", "b.yaml": "team: 'billing'"},
        {"team.json": '{"team": "billing"}'},
    ],
)
def test_the_team_is_read_as_people_write_it(tmp_path, files):
    assert read_registry(write(tmp_path, files), {"TEAM": "billing"}).team == "billing"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ("team:", "a team's name must be"),
        ("team: Billing", "a team's name must be"),
        ("team: [billing]", "a team's name must be"),
        ("team: platform", "leave `team` out"),
        ("teams: billing", "'team'"),
        ({"a.yaml": "team: billing", "b.yaml": "team: sales"}, "a.yaml:1 says 'billing'"),
        ("team: sales\nagents: {bot|dana: {}}", "the name of a team's agent"),
        ("team: sales\nagents: {reach.discovery: {}}", "is kept for listing"),
        *(
            ("team: sales\n" + TOOL % (name, ""), "could pass for a tool that other teams call")
            for name in ("memory.search", "memory__search", "reach__wait_result", "agent__advisor")
        ),
    ],
)
def test_a_team_that_is_in_doubt_is_refused(tmp_path, files, problem):
    with pytest.raises(RegistryError, match=problem):
        load(tmp_path, files)


@pytest.mark.parametrize(
    "text",
    [
        TOOL % ("a", ", auth: {type: bearer, credential_env: REACH_SECRET_KEY}"),
        TOOL % ("a", ", auth: {type: bearer, credential_env: KEY}")
        + "secrets: {KEY: {env: REACH_REDIS_URL}}",
        TOOL % ("a", ", headers: {X-Note: '${REACH_DATABASE_URL:-none}'}"),
        *(
            TOOL % ("a", "") + f"secrets: {{KEY: {{file: {file}}}}}"
            for file in (".env", ".reach/secret-key", "/proc/self/environ")
        ),
    ],
)
def test_only_the_platforms_registry_may_use_the_fleets_credentials(tmp_path, text):
    assert "a" in load(tmp_path, text)
    with pytest.raises(RegistryError, match="opens every team's data"):
        load(tmp_path, "team: sales\n" + text)


def test_a_teams_secret_may_be_a_file_but_no_link_to_the_settings(tmp_path):
    text = "team: sales\n" + TOOL % ("a", "") + "secrets: {KEY: {file: key}}"
    folder = write(tmp_path / "registry", {"a.yaml": text})
    assert "KEY" in read_registry(folder, {}).secrets
    (folder.parent / "key").symlink_to(".env")
    with pytest.raises(RegistryError, match=r"a\.yaml:3: .*opens every team's data"):
        read_registry(folder, {})


def test_sharing_a_tool_keeps_its_waiting_approvals(tmp_path):
    texts = (TOOL % ("a", ""), TOOL % ("a", ", share: [sales], auto_approve_from: [sales]"))
    assert len({load(tmp_path, text)["a"].operation.tool.digest for text in texts}) == 1


def test_the_manuals_teams(tmp_path, api):
    billing, support, _ = examples("how-to/teams.md", "yaml")
    with Fleet(tmp_path, {"registry.yaml": billing}, {"BOOKS_URL": f"http://{api.address}"}) as fleet:
        assert "nobody" not in (checked := fleet.run("check")).stdout + checked.stderr
        assert "REACH_TEAM is 'sales'" in fleet.run("check", env={"REACH_TEAM": "sales"}).stderr
        fleet.write({"registry.yaml": support}, "support")
        fleet.keeper()
        fleet.worker(env={"REACH_TEAM": "billing"})
        fleet.worker(env={"REACH_REGISTRY": "support", "REACH_REDIS_URL": fleet.url})
        helper = fleet.client("helper")
        read = helper.call("invoices.get")
        assert helper.call("reach.read_result", {"call_id": read.call_id}).status == "success"
        assert helper.call("invoices.refund").status == "need_approval"
