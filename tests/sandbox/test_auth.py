import base64
import datetime
import ipaddress
import ssl
import time
from urllib.parse import parse_qs

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from reach_workers.sandbox.protocol import Cancel, RotateSecrets
from tests.sandbox.harness import eventually, http_spec, python_spec
from tests.sandbox.upstream import Upstream, reply

POSTS = {
    "async": "async def t(ctx): return (await ctx.http.post('/')).raise_for_status().json()",
    "blocking": "def t(ctx): return ctx.http.post('/').raise_for_status().json()",
}
every_client = pytest.mark.parametrize("client", ["yaml", *POSTS])


@pytest.fixture
def signed_in(root, start):
    """A sandbox whose tool posts to the first of the servers."""

    def signed_in(client, auth, *servers, secret="first-secret", **options):
        server = {"base_url": servers[0].url, "auth": {"credential_env": "KEY", **auth}}
        spec = http_spec(*servers, **server)
        if client != "yaml":
            config = {"function": "t", "server": server}
            spec = python_spec(root, POSTS[client], config=config, network=spec.network)
        box = start(spec, secrets={"KEY": secret} if secret else {}, **options)
        return box.define(config={"method": "POST", "url": servers[0].url})

    return signed_in


@pytest.fixture
def issuer(other):
    other.lifetime = 3600
    other.answer = lambda _: reply(
        {"access_token": f"issued-{len(other.seen)}-x", "expires_in": other.lifetime}
    )
    other.auth = {"type": "oauth2", "token_url": other.url, "client_id": "app", "scopes": ["a", "b"]}
    return other


def basic(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


def tokens(server):
    return [seen.headers["Authorization"].split("-")[1] for seen in server.seen]


@pytest.mark.parametrize(
    ("client", "auth", "sent"),
    [
        ("yaml", {"type": "bearer"}, "Authorization: Bearer me:pass word"),
        ("yaml", {"type": "header", "name": "X-Key"}, "X-Key: me:pass word"),
        ("yaml", {"type": "query", "name": "key"}, "/?key=me%3Apass%20word"),
        ("yaml", {"type": "basic"}, basic("me:pass word")),
        ("yaml", {"type": "basic", "username": "u"}, basic("u:me:pass word")),
        ("async", {"type": "query", "name": "key"}, "/?key=me%3Apass%20word"),
        ("blocking", {"type": "header", "name": "X-Key"}, "X-Key: me:pass word"),
    ],
)
def test_each_auth_type_is_sent_and_its_echo_masked(signed_in, upstream, client, auth, sent):
    upstream.answer = lambda seen: reply([f"{seen.target} {seen.headers}"])
    [echo] = signed_in(client, auth, upstream, secret="me:pass word").data()
    assert sent in f"{upstream.seen[0].target} {upstream.seen[0].headers}"
    assert sent not in echo


def test_a_missing_secret_fails_clearly_until_it_arrives(signed_in, upstream):
    box = signed_in("yaml", {"type": "bearer"}, upstream, secret=None)
    outcome = box.run()
    assert (outcome.error.message, outcome.executed) == ("The secret KEY is not set.", "no")
    for value in ("added-1-x", "rotated-2-x"):
        box.send(RotateSecrets({"KEY": value}))
        box.data()
    assert tokens(upstream) == ["1", "2"]


@every_client
def test_a_token_is_reused_masked_and_renewed_once_on_401(signed_in, upstream, issuer, client):
    box = signed_in(client, issuer.auth, upstream, issuer)
    upstream.script += [reply(["issued-1-x"]), reply(status=401), reply([]), *[reply(status=401)] * 2]
    assert "issued" not in box.data()[0]
    assert box.data() == []
    assert "401" in box.run().error.message
    assert tokens(upstream) == ["1", "1", "2", "2", "3"]
    assert box.learned == ["issued-1-x", "issued-2-x", "issued-3-x"]
    assert issuer.seen[0].headers["Authorization"] == basic("app:first-secret")
    assert parse_qs(issuer.seen[0].body.decode()) == {"grant_type": ["client_credentials"], "scope": ["a b"]}


def test_a_token_is_renewed_before_it_expires(signed_in, upstream, issuer):
    issuer.lifetime = "1"
    box = signed_in("yaml", issuer.auth, upstream, issuer)
    time.sleep(0.6)
    box.data()
    assert tokens(upstream) == ["2"]


def test_a_rotated_secret_causes_one_fetch_that_outlives_a_cancelled_call(signed_in, upstream, issuer):
    box = signed_in("yaml", issuer.auth, upstream, issuer)
    answer = issuer.answer
    issuer.answer = lambda seen: time.sleep(0.3) or answer(seen)
    jobs = [box.job() for _ in range(20)]
    box.send(RotateSecrets({"KEY": "second-secret"}), *jobs)
    eventually(lambda: len(issuer.seen) == 2)
    box.send(Cancel(jobs[0].id))
    assert sum(box.outcome().error is None for _ in jobs) == 19
    assert [seen.headers["Authorization"] for seen in issuer.seen[1:]] == [basic("app:second-secret")]


def test_an_issuer_that_reads_only_the_form_works(signed_in, upstream, issuer):
    issuer.script.append(reply({"error": "invalid_client"}, 401))
    signed_in("yaml", issuer.auth, upstream, issuer).data()
    assert parse_qs(issuer.seen[1].body.decode())["client_secret"] == ["first-secret"]


@pytest.mark.parametrize(("client", "executed"), [("yaml", "no"), ("async", "unknown")])
def test_without_a_token_nothing_is_sent(signed_in, upstream, issuer, client, executed):
    issuer.answer = lambda _: reply({"error": "down"}, 503)
    outcome = signed_in(client, issuer.auth, upstream, issuer).run()
    assert (outcome.error.type, outcome.executed, outcome.transient) == ("UpstreamError", executed, True)
    assert "HTTP 503" in outcome.error.message and not upstream.seen


def self_signed(folder, host="127.0.0.1"):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (folder / "cert").write_bytes(
        builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return context


@every_client
def test_credentials_go_only_to_a_trusted_certificate(signed_in, tmp_path, client):
    with Upstream(tls=self_signed(tmp_path)) as server:
        refused = signed_in(client, {"type": "bearer"}, server).run()
        assert "certificate" in refused.error.message and not server.seen
        assert refused.executed == ("no" if client == "yaml" else "unknown")
        trusting = signed_in(
            client, {"type": "bearer"}, server, env={"SSL_CERT_FILE": str(tmp_path / "cert")}
        )
        assert trusting.data() == {"ok": True}


def test_a_tools_own_aiohttp_trusts_the_same_authorities(start, root, tmp_path):
    source = """
        async def t(ctx, url):
            ctx.http
            import aiohttp

            async with aiohttp.ClientSession() as session, session.get(url) as response:
                return [response.status, os.environ["SSL_CERT_FILE"]]
    """
    with Upstream(tls=self_signed(tmp_path)) as server:
        spec, file = python_spec(root, source, network=(server.address,)), str(tmp_path / "cert")
        assert start(spec, env={"SSL_CERT_FILE": file}).define().data(url=server.url) == [200, file]


def test_an_argument_cannot_stand_in_for_a_credential_in_the_query(signed_in, upstream):
    box = signed_in("yaml", {"type": "query", "name": "key"}, upstream)
    box.define(config={"method": "GET", "url": upstream.url}).run(key="mine", page=2)
    assert upstream.seen[0].target == "/?page=2&key=first-secret"
