"""A caller's own token, on its way through Redis from the gateway to the worker that exchanges it."""

from base64 import b64decode, b64encode
from contextlib import suppress
from urllib.parse import urlsplit

import jwt

from reach_workers.calls import Call
from reach_workers.store.keyring import Keyring


def seal_subject_token(keyring: Keyring, token: str, agent: str, user: str) -> str:
    return b64encode(keyring.encrypt(token.encode(), "subject token", agent, user)).decode()


def is_issuers_own(token: str, url: str) -> bool:
    """Whether the URL has the origin of the token's issuer. The gateway has verified the token."""
    issuer: str = jwt.decode(token, options={"verify_signature": False})["iss"]
    return urlsplit(url)[:2] == urlsplit(issuer)[:2]


def open_subject_token(keyring: Keyring, call: Call) -> str | None:
    """None unless it was sealed for the call's user, and for the agent that the work began with."""
    first_agent = call.chain[0] if call.chain else call.agent_id
    with suppress(ValueError):
        sealed = b64decode(call.subject_token or "")
        if plain := keyring.decrypt(sealed, "subject token", first_agent or "", call.user_id or ""):
            return plain.decode()
    return None
