"""A loopback OIDC provider that signs in whoever `claims` names, given PKCE and the client secret."""

import hashlib
import json
import secrets
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.gateway.issuer import AUDIENCE, Issuer, _Handler

CLIENT, SECRET = "console", "s3cret"


class Provider(Issuer):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _Endpoints
        self.claims, self.signing, self.codes = {"sub": "dana"}, {}, {}
        self.granted = {"access_token": "opaque", "token_type": "Bearer"}
        settings = {"ISSUER": self.url, "AUDIENCE": AUDIENCE, "CLIENT_ID": CLIENT, "CLIENT_SECRET": SECRET}
        self.env = {f"REACH_OIDC_{name}": value for name, value in settings.items()}


class _Endpoints(_Handler):
    def do_GET(self):
        url, address = self.server.url, urlsplit(self.path)
        if address.path.endswith("/openid-configuration"):
            places = {"jwks_uri": "certs", "authorization_endpoint": "authorize", "token_endpoint": "token"}
            self._answer(200, {"issuer": url} | {name: f"{url}/{path}" for name, path in places.items()})
        elif address.path.endswith("/authorize"):
            code = secrets.token_hex(8)
            asked = self.server.codes[code] = dict(parse_qsl(address.query))
            back = urlencode({"code": code, "state": asked["state"]})
            self._answer(302, {}, Location=f"{asked['redirect_uri']}?{back}")
        else:
            super().do_GET()

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        asked = self.server.codes.pop(form["code"], {})
        proof = (
            urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
        )
        expected = {"code_challenge": proof, "code_challenge_method": "S256", "client_id": CLIENT}
        known = self.headers["Authorization"] == f"Basic {b64encode(f'{CLIENT}:{SECRET}'.encode()).decode()}"
        if not (known and (expected | {"redirect_uri": form["redirect_uri"]}).items() <= asked.items()):
            self._answer(400, {"error": "invalid_grant"})
            return
        claims = {"aud": CLIENT, "nonce": asked["nonce"]} | self.server.claims
        self._answer(
            200, {"id_token": self.server.token(claims, **self.server.signing), **self.server.granted}
        )

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
