import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from reach_workers.errors import Denied
from reach_workers.gateway.auth.tokens import ClaimReader
from tests.gateway.bank import error_type, open_bank, park
from tests.gateway.issuer import AUDIENCE, Issuer
from tests.support import manual
from tests.support.fleet import eventually
from tests.support.gateway import Gateway
from tests.support.programs import need

FOR_DANA = {"azp": "bot", "sub": "dana"}
DANA_HERSELF = {"azp": "portal", "sub": "dana"}


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as server:
        yield server


@pytest.fixture(scope="module")
def bank(tmp_path_factory, issuer):
    env = {"REACH_OIDC_ISSUER": issuer.url, "REACH_OIDC_AUDIENCE": AUDIENCE}
    with open_bank(
        tmp_path_factory.mktemp("bank"), env | {"REACH_OIDC_PERSON_CLIENTS": "portal, other"}
    ) as gateway:
        yield gateway


def status(bank, token):
    return bank.post_call("py.echo", key=token).status_code


def test_a_token_fixes_the_agent_and_the_user_and_brings_roles(bank, issuer):
    token = issuer.token(FOR_DANA | {"realm_access": {"roles": ["manager"]}})
    result = bank.client(key=token).call("bank.review")
    [row] = bank.fleet.audit("call_id = ?", result.call_id)
    assert (result.status, row["agent_id"], row["user_id"]) == ("success", "bot", "dana")
    assert "manager" in row["roles"]
    assert "bank.review" in [tool.name for tool in bank.client(key=token).tools()]
    assert bank.client(key=issuer.token(FOR_DANA)).call("bank.review").error.type == "Forbidden"

    for claim in ({"user_id": "erin"}, {"agent_id": "other"}):
        refused = bank.post_call("py.echo", key=token, **claim)
        [row] = bank.fleet.audit("call_id = ?", refused.json()["call_id"])
        assert (error_type(refused), row["agent_id"], row["user_id"]) == ("Forbidden", "bot", "dana")
    assert bank.client(key=token).wait(park(bank, user="erin")[0], 0).error.type == "NotFound"
    with pytest.raises(Denied):
        bank.client(key=token).tools(user="erin")


def test_an_agents_own_roles_do_not_pass_to_a_user_that_it_names(bank, issuer):
    client = bank.client(key=issuer.token({"azp": "bot", "sub": "bot", "roles": ["manager"]}))
    assert client.call("bank.balance", user="dana").status == "success"
    assert client.call("bank.review", user="dana").error.type == "Forbidden"


@pytest.mark.parametrize(
    "claims",
    [
        FOR_DANA,
        {"azp": "bot", "sub": "ada"},
        {"azp": "a-client-that-registered-itself", "sub": "dana"},
        {"azp": "other", "sub": "dana"},  # listed for people, but an agent in the registry
        DANA_HERSELF | {"reach_agent": "bot"},
        DANA_HERSELF | {"act": {"sub": "bot"}},
        DANA_HERSELF | {"gty": "client-credentials"},
    ],
)
def test_a_token_that_an_agent_may_hold_cannot_approve(bank, issuer, claims):
    with pytest.raises(Denied):
        bank.client(key=issuer.token(claims)).approve(park(bank)[0])


def test_a_persons_token_confirms_their_own_calls_and_makes_none(bank, issuer):
    dana = bank.client(key=issuer.token(DANA_HERSELF))
    own, _ = park(bank)
    assert dana.approve(own).error is None
    assert bank.client().wait(own, 20).status == "success"
    with pytest.raises(Denied):
        dana.approve(park(bank, user="erin")[0])
    assert dana.call("py.echo").error.type == "Forbidden"
    manager = bank.client(key=issuer.token({"azp": "portal", "sub": "unlisted", "roles": ["manager"]}))
    assert manager.approve(park(bank, "bank.lend")[0]).error is None


def test_a_bad_token_is_refused(bank, issuer):
    changes = [
        {"iss": "https://elsewhere.example"},
        {"iss": issuer.url[:-1]},
        {"aud": "another"},
        {"aud": None},
        {"exp": int(time.time()) - 1},
        {"exp": None},
        {"exp": "soon"},
        {"nbf": int(time.time()) + 600},
        {"azp": None},
        {"azp": ["bot"]},
        {"sub": "\ud800"},
        {"sub": None},
        {"sub": ""},
        {"sub": None, "tid": "a-tenant"},
        {"act": "bot"},
        {"act": {}},
        {"roles": [7]},
        {"roles": [["visitor"]]},
        {"roles": {"visitor": {}}},
        {"realm_access": ["visitor"]},
        {"resource_access": {AUDIENCE: ["visitor"]}},
        {"_claim_names": {"roles": "src1"}},
        {"_claim_names": "groups"},
    ]
    tokens = [issuer.token(FOR_DANA | change) for change in changes] + [
        issuer.token(FOR_DANA, algorithm="none"),
        issuer.token(FOR_DANA, algorithm="HS256", key=issuer.published()["keys"][1]["n"]),
        issuer.token(FOR_DANA, key=rsa.generate_private_key(65537, 2048)),
        issuer.token(FOR_DANA, key_id="odd"),
        issuer.token(FOR_DANA)[:-9],
        "..",
    ]
    assert [status(bank, token) for token in tokens] == [401] * len(tokens)


@pytest.fixture(scope="module")
def by_username(bank):
    claims = "user=preferred_username,roles=groups"
    return Gateway(bank.fleet, env={"REACH_OIDC_CLAIMS": claims, "REACH_OIDC_SCOPES": "openid, reach:call"})


@pytest.mark.parametrize("subject", [None, "bot"])
def test_a_users_token_stands_for_that_user_whatever_its_sub(by_username, issuer, subject):
    claims = {"azp": "bot", "sub": subject, "preferred_username": "nia", "groups": ["visitor"]}
    client = by_username.client(key=issuer.token(claims))
    [row] = by_username.fleet.audit("call_id = ?", client.call("bank.balance").call_id)
    assert (row["status"], row["user_id"]) == ("success", "nia")
    assert client.call("py.echo").error.type == "Forbidden"
    assert client.call("bank.balance", user="dana").error.type == "Forbidden"


@pytest.mark.parametrize("mark", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}], ids=str)
def test_a_token_whose_groups_entra_left_out_is_refused_with_the_cause(bank, by_username, issuer, mark):
    claims = {"azp": "bot", "sub": "f1", "preferred_username": "nia", "roles": ["teller"]} | mark
    refused = by_username.post_call("py.echo", key=issuer.token(claims))
    assert refused.status_code == 401 and "left out its groups" in refused.text
    # Where roles come from app roles, the groups do not matter.
    assert bank.client(key=issuer.token(claims)).call("py.echo").status == "success"


@pytest.mark.parametrize("role", ["offline_access_only", "cn=" + "x" * 300])
def test_an_unusual_role_still_holds_a_user_to_the_scopes_of_their_roles(bank, issuer, role):
    client = bank.client(key=issuer.token({"azp": "bot", "sub": "nia", "roles": [role]}))
    assert client.call("py.echo").error.type == "Forbidden"


def test_cognitos_access_tokens_name_the_audience_as_their_client_or_in_a_scope(bank, issuer):
    cognito = {"aud": None, "token_use": "access", "client_id": "bot", "sub": "bot"}
    accepted = [{"scope": f"openid {AUDIENCE}/call"}, {"client_id": AUDIENCE, "reach_agent": "bot"}]
    for change in accepted:
        assert bank.client(key=issuer.token(cognito | change)).call("py.echo").status == "success"
    refused = [{}, {"scope": "other/call"}, accepted[0] | {"token_use": "id"}, accepted[0] | {"aud": "other"}]
    assert [status(bank, issuer.token(cognito | change)) for change in refused] == [401] * 4


def test_mcp_clients_are_told_the_issuers_own_spelling_and_which_scopes_to_ask_for(bank, by_username):
    path = "/.well-known/oauth-protected-resource/mcp"
    assert "scopes_supported" not in bank.http.get(path).json()
    assert by_username.http.get(path).json()["scopes_supported"] == ["openid", "reach:call"]
    with Issuer() as entra:
        entra.metadata = {"issuer": f"{entra.url}/", "cloud_instance_name": "microsoftonline.com"}
        told = Gateway(bank.fleet, env={"REACH_OIDC_ISSUER": entra.url}).http.get(path).json()
    assert told["authorization_servers"] == [f"{entra.url}/"]
    assert told["scopes_supported"] == [f"{AUDIENCE}/.default"]


def test_a_token_that_was_accepted_still_expires(bank, issuer):
    def accepted():
        token = issuer.token(FOR_DANA | {"exp": int(time.time()) + 2})
        return status(bank, token) == 200 and token

    token = eventually(accepted)
    eventually(lambda: status(bank, token) == 401)


def test_keys_rotate_and_unknown_ones_cannot_flood_the_issuer(bank, issuer):
    old = issuer.token(FOR_DANA)
    issuer.rotate("ES256")
    assert (status(bank, issuer.token(FOR_DANA)), status(bank, old)) == (200, 401)
    before, began = issuer.fetches, time.monotonic()
    invented = [issuer.token(FOR_DANA, key_id=str(number)) for number in range(60)]
    with ThreadPoolExecutor(60) as threads:
        assert set(threads.map(lambda token: status(bank, token), invented)) == {401}
    assert issuer.fetches - before <= 1 + (time.monotonic() - began) / 2
    issuer.away = True
    assert (status(bank, invented[0]), status(bank, issuer.token(FOR_DANA))) == (401, 200)
    issuer.away = False


@pytest.mark.filterwarnings("ignore:The RSA key is")
def test_a_key_that_is_short_enough_to_break_signs_nothing(bank, issuer):
    issuer.rotate(bits=1024)
    refused = bank.post_call("py.echo", key=issuer.token(FOR_DANA))
    issuer.rotate()
    assert refused.status_code == 401 and "2048" in refused.text


@pytest.mark.parametrize(
    ("claims", "options", "expected"),
    [
        (
            {"azp": "bot", "sub": "f3", "preferred_username": "dana"}
            | {"realm_access": {"roles": ["offline_access", "default-roles-bank", "teller"]}}
            | {"resource_access": {"reach": {"roles": ["manager"]}, "account": {"roles": ["view-profile"]}}},
            {"user": "preferred_username"},
            ("bot", "dana", ("teller", "manager")),
        ),
        (
            {"azp": "bot", "sub": "f4", "preferred_username": "service-account-bot", "client_id": "bot"},
            {},
            ("bot", None, ()),
        ),
        ({"azp": "bot", "sub": "f5", "preferred_username": "service-account-bot"}, {}, ("bot", "f5", ())),
        (
            {
                "azp": "Xy1",
                "sub": "auth0|7",
                "https://a.example/agent": "bot",
                "https://a.example/roles": ["teller"],
            },
            {"agent": "https://a.example/agent", "roles": "https://a.example/roles"},
            ("bot", "auth0|7", ("teller",)),
        ),
        ({"azp": "Xy1", "sub": "Xy1@clients", "gty": "client-credentials"}, {}, ("Xy1", None, ())),
        ({"client_id": "Xy1", "sub": "Xy1@clients"}, {}, ("Xy1", None, ())),
        (
            {"appid": "9a", "tid": "t", "sub": "pairwise", "oid": "0b", "scp": "call", "roles": ["teller"]},
            {"user": "oid"},
            ("9a", "0b", ("teller",)),
        ),
        ({"azp": "9a", "tid": "t", "sub": "0c", "oid": "0c", "roles": ["app"]}, {}, ("9a", None, ())),
    ],
    ids=[
        "Keycloak",
        "Keycloak app",
        "look-alike",
        "Auth0",
        "Auth0 app",
        "Auth0 RFC 9068",
        "Entra",
        "Entra app",
    ],
)
def test_the_usual_issuers_claims_are_understood(claims, options, expected):
    identity = ClaimReader(AUDIENCE, **options).identity(claims | {"exp": 1})
    assert (identity.agent, identity.user, identity.roles) == expected


def test_an_email_address_names_a_user_only_once_it_is_verified():
    reader, claims = ClaimReader(AUDIENCE, user="email"), FOR_DANA | {"exp": 1, "email": "ada@bank.example"}
    assert reader.identity(claims | {"email_verified": True}).user == "ada@bank.example"
    with pytest.raises(Denied, match="not verified"):
        reader.identity(claims)


def test_the_guide_to_single_sign_on_works(bank, issuer):
    need("curl")
    settings = "".join(manual.examples("how-to/single-sign-on.md", "ini"))
    settings = settings.replace("https://login.example.com/realms/shop", issuer.url)
    gateway = Gateway(bank.fleet, env=dict(line.split("=") for line in settings.split()))
    [command] = manual.examples("how-to/single-sign-on.md", "sh")
    env = os.environ | {"TOKEN": issuer.token(FOR_DANA), "NO_PROXY": "127.0.0.1"}
    script = command.replace("http://127.0.0.1:8000", gateway.url)
    assert b"bank.balance" in subprocess.check_output(["sh", "-c", script], env=env)
    assert "Use single sign-on" in gateway.http.get("/sign-in").text
    gateway.kill()
