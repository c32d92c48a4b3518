"""The manual's example, in Chromium, against a real Gitea."""

import os
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from playwright.sync_api import expect

from reach_workers.devstack.system import free_port
from tests.connections.support import wait_until_set_up
from tests.console.shop import Visitor
from tests.console.test_every_page import axe, faults_of, keyboard_faults  # noqa: F401
from tests.support.browser import chromium, sign_in, tab
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples
from tests.support.programs import need

PEOPLE = ("dana", "erin")
PASSWORD = "correct-horse-9"
CONFIGURATION = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[oauth2]
JWT_SIGNING_ALGORITHM = HS256
[cron.update_checker]
ENABLED = false
"""


@contextmanager
def gitea_with_private_repositories(folder):
    port = free_port(0)
    (folder / "app.ini").write_text(CONFIGURATION.format(port=port))
    command = [need("gitea"), "--work-path", folder, "--config", folder / "app.ini"]
    options = {"env": os.environ | {"HOME": str(folder)}, "stdout": subprocess.DEVNULL}
    with (
        subprocess.Popen([*command, "web"], **options) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):

        def answers():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/api/healthz").is_success

        try:
            eventually(answers, 90)
            for name in PEOPLE:
                account = ["--username", name, "--password", PASSWORD, "--email", f"{name}@example.com"]
                create = ["admin", "user", "create", "--must-change-password=false", *account]
                subprocess.run([*command, *create], check=True, **options)
                diary = {"name": "diary", "private": True}
                http.post("/api/v1/user/repos", json=diary, auth=(name, PASSWORD)).raise_for_status()
            yield http
        finally:
            server.kill()


@pytest.fixture
def gateway(tmp_path_factory):
    port = free_port(0)
    with gitea_with_private_repositories(tmp_path_factory.mktemp("gitea")) as gitea:
        about = {"name": "Reach", "redirect_uris": [f"http://127.0.0.1:{port}/connect/gitea/callback"]}
        about["confidential_client"] = True
        app = gitea.post("/api/v1/user/applications/oauth2", json=about, auth=("dana", PASSWORD)).json()
        registry = examples("how-to/connections.md", "yaml")[0].replace("THE-CLIENT-ID", app["client_id"])
        files = {"registry.yaml": registry.replace("https://git.example.com", str(gitea.base_url))}
        files["specs/gitea.json"] = gitea.get("/swagger.v1.json").text
        with Fleet(
            tmp_path_factory.mktemp("fleet"), files, {"GITEA_CLIENT_SECRET": app["client_secret"]}
        ) as fleet:
            fleet.worker()
            gateway = Gateway(fleet, "--port", str(port))
            wait_until_set_up(Visitor(gateway, "dana"), "/connect/gitea?user=dana&agent=assistant")
            yield gateway


def test_two_people_connect_and_each_reaches_only_their_own_private_repository(gateway, axe):  # noqa: F811
    agent = gateway.client("assistant")

    def diary(owner, user):
        return agent.call("gitea.repoGet", {"owner": owner, "repo": "diary"}, user=user)

    def check_page(page, name):
        if page.is_first:
            assert faults_of(page, axe, name) + keyboard_faults(page) == []

    with chromium() as browser:
        for name in PEOPLE:
            waiting = diary(name, name)
            with tab(browser) as page:
                page.is_first = name == PEOPLE[0]
                page.goto(waiting.approval_url)
                sign_in(page, gateway.key(person=name))
                expect(page.get_by_text("asks to act as you")).to_contain_text("assistant", timeout=60_000)
                check_page(page, "connect")
                page.get_by_role("button", name="Connect").click()
                page.get_by_label("Username or Email Address").fill(name)
                page.get_by_label("Password").fill(PASSWORD)
                page.get_by_role("button", name="Sign In", exact=True).click()
                page.get_by_role("button", name="Authorize Application").click()
                page.get_by_role("heading", name="Connected").wait_for()
                check_page(page, "connected")
                page.get_by_role("link", name="See your connections").click()
                page.get_by_role("button", name="Revoke").wait_for()
                check_page(page, "connections")
                assert not page.violations
            found = agent.wait(waiting.call_id, 30).data
            assert (found["full_name"], found["private"]) == (f"{name}/diary", True)

    assert [agent.call("gitea.userGetCurrent", user=name).data["login"] for name in PEOPLE] == list(PEOPLE)
    assert [diary(*pair).error.upstream_status for pair in (PEOPLE, PEOPLE[::-1])] == [404, 404]
