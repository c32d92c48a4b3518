"""A loopback OIDC issuer."""

import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "reach"


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/realms/bank"
        self.fetches, self.away, self.metadata = 0, False, {}
        self.rotate()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def rotate(self, algorithm="RS256", bits=2048):
        is_rsa = algorithm == "RS256"
        self.key = (
            rsa.generate_private_key(65537, bits) if is_rsa else ec.generate_private_key(ec.SECP256R1())
        )
        self.algorithm, self.key_id = algorithm, secrets.token_hex(4)

    def token(self, claims, *, key=None, algorithm=None, key_id=None):
        """A claim given as None is left out."""
        usual = {"iss": self.url, "aud": AUDIENCE, "exp": int(time.time()) + 600, "jti": secrets.token_hex(4)}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm or self.algorithm, {"kid": key_id or self.key_id})

    def published(self):
        public = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        return {"keys": [{"kty": "unheard of", "kid": "odd"}, public | {"kid": self.key_id, "use": "sig"}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        if self.path == "/realms/bank/.well-known/openid-configuration":
            answer = {"issuer": issuer.url, "jwks_uri": f"{issuer.url}/certs"} | issuer.metadata
        else:
            issuer.fetches += 1
            answer = issuer.published()
        self.send_response(503 if issuer.away else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
