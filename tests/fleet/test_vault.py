"""Logging in to a real Vault, and staying logged in."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from reach_workers.devstack.system import free_port
from reach_workers.errors import ConfigError
from reach_workers.secret_stores import VaultStore
from tests.fleet.support import PATIENCE, let_time_pass, read, registry
from tests.sandbox.test_auth import self_signed
from tests.sandbox.upstream import Upstream, reply
from tests.support.fleet import eventually
from tests.support.programs import need

REGISTRY = registry(
    read("look", auth={"type": "bearer", "credential_env": "TOKEN"}),
    secrets={"TOKEN": {"vault": "team/kv/shop/live#token"}},
)


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    """Posts to Vault as root. In the mount team/kv, the policy `shop` may read the entries under shop/."""
    address = f"127.0.0.1:{free_port()}"
    options = ["-dev", "-dev-no-store-token", "-dev-root-token-id=root", f"-dev-listen-address={address}"]
    env = {"HOME": str(tmp_path_factory.mktemp("vault")), "PATH": os.environ["PATH"]}
    server = subprocess.Popen([need("vault"), "server", *options], env=env, stdout=subprocess.DEVNULL)
    client = httpx.Client(
        base_url=f"http://{address}/v1", headers={"X-Vault-Token": "root"}, timeout=PATIENCE
    )

    def post(path, **body):
        response = client.post(path, json=body).raise_for_status()
        return response.json() if response.content else True

    def when_ready(path, **body):
        with suppress(httpx.HTTPError):
            return post(path, **body)

    try:
        eventually(lambda: when_ready("sys/mounts/team/kv", type="kv", options={"version": "2"}), PATIENCE)
        for path in ("shop/live", "shop/test", "shop/old", "hr"):
            eventually(lambda path=path: when_ready(f"team/kv/data/{path}", data={"token": f"key-of-{path}"}))
        post("sys/policy/shop", policy='path "team/kv/data/shop/*" { capabilities = ["read"] }')
        post.env, post.client = {"VAULT_ADDR": f"http://{address}"}, client
        yield post
    finally:
        client.close()
        server.kill()
        server.wait()


def value(store, path, env):
    return asyncio.run(store.read(f"team/kv/{path}#token", env))


def test_an_idle_worker_renews_its_token_and_reads_a_nested_mount(vault, own_fleet, api):
    own_fleet.worker()
    token = vault("auth/token/create", policies=["shop"], period="5s")["auth"]["client_token"]
    (own_fleet.root / ".env").write_text(f"VAULT_ADDR={vault.env['VAULT_ADDR']}\nVAULT_TOKEN={token}\n")
    let_time_pass(6)
    assert own_fleet.client().call("look").status == "success"
    assert api.log[-1].headers["Authorization"] == "Bearer key-of-shop/live"


def test_a_token_that_has_ended_is_told_from_a_path_that_is_not_allowed(vault):
    token = vault("auth/token/create", policies=["shop"])["auth"]["client_token"]
    env = vault.env | {"VAULT_TOKEN": token}
    with pytest.raises(ConfigError, match="refused to read team/kv/hr"):
        value(VaultStore(), "hr", env)
    assert value(VaultStore(), "shop/absent", env) == ""
    vault("auth/token/revoke", token=token)
    with pytest.raises(ConfigError, match="has expired"):
        value(VaultStore(), "shop/live", env)


def test_approle_logs_in_again_when_its_token_ends(vault):
    vault("sys/auth/apps", type="approle")
    vault("auth/apps/role/reach", token_policies=["shop"])
    env = vault.env | {
        "VAULT_AUTH_MOUNT": "apps",
        "VAULT_ROLE_ID": vault.client.get("auth/apps/role/reach/role-id").json()["data"]["role_id"],
        "VAULT_SECRET_ID": vault("auth/apps/role/reach/secret-id")["data"]["secret_id"],
    }
    store = VaultStore()
    assert value(store, "shop/live", env) == "key-of-shop/live"
    vault("sys/leases/revoke-prefix/auth/apps", sync=True)
    assert value(store, "shop/test", env) == "key-of-shop/test"
    with pytest.raises(ConfigError, match="refused to log this worker in"):
        value(store, "shop/old", env | {"VAULT_SECRET_ID": "wrong"})


def test_kubernetes_login_presents_the_service_accounts_token(vault, tmp_path):
    name, now = "system:serviceaccount:shop:reach", int(time.time())
    account = {"namespace": "shop", "serviceaccount": {"name": "reach", "uid": "1"}}
    claims = {"sub": name, "aud": ["vault"], "iat": now, "exp": now + 600, "kubernetes.io": account}
    token = jwt.encode(claims, rsa.generate_private_key(65537, 2048), "RS256")
    env = vault.env | {
        "VAULT_KUBERNETES_ROLE": "reach",
        "VAULT_KUBERNETES_TOKEN_FILE": str(tmp_path / "token"),
    }
    with Upstream() as cluster:  # stands in for the API server, which Vault asks to review the token
        status = {"authenticated": True, "user": {"username": name, "uid": "1"}, "audiences": ["vault"]}
        cluster.answer = lambda _: reply({"status": status})
        self_signed(tmp_path)
        outside_a_pod = {"disable_local_ca_jwt": True, "kubernetes_ca_cert": (tmp_path / "cert").read_text()}
        vault("sys/auth/kubernetes", type="kubernetes")
        vault("auth/kubernetes/config", kubernetes_host=cluster.url, **outside_a_pod)
        bound = {"bound_service_account_names": "reach", "bound_service_account_namespaces": "shop"}
        vault("auth/kubernetes/role/reach", token_policies=["shop"], audience="vault", **bound)
        with pytest.raises(ConfigError, match="service account's token"):
            value(VaultStore(), "shop/live", env)
        (tmp_path / "token").write_text(f"{token}\n")
        assert value(VaultStore(), "shop/live", env) == "key-of-shop/live"
        assert token.encode() in cluster.seen[-1].body
