"""HashiCorp Vault, through hvac: logging in, keeping the token alive, and reading a KV version 2 engine."""

import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hvac
import requests
from hvac.exceptions import Forbidden, InvalidPath, InvalidRequest, Unauthorized, VaultError

from reach_workers.errors import ConfigError
from reach_workers.proxies import Proxies

_KUBERNETES_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_TIMEOUT_SECONDS = 3
_REFUSALS = {InvalidRequest: 400, Unauthorized: 401, Forbidden: 403, InvalidPath: 404}


class Vault:
    """Its methods block. They raise `ConnectionError` for an outage, and `ConfigError` for a refusal."""

    def __init__(self, settings: Mapping[str, str], proxies: Proxies) -> None:
        """`settings` are the VAULT_* variables that have a value."""
        self.settings = settings
        self.renew_at = 0.0
        self._logs_in = bool(settings.keys() & {"VAULT_ROLE_ID", "VAULT_KUBERNETES_ROLE"})
        if "VAULT_ADDR" not in settings or not (self._logs_in or "VAULT_TOKEN" in settings):
            raise ConfigError(
                "Set VAULT_ADDR on the worker, and VAULT_TOKEN, VAULT_ROLE_ID or VAULT_KUBERNETES_ROLE."
            )
        self._client = hvac.Client(
            url=settings["VAULT_ADDR"],
            token="" if self._logs_in else settings["VAULT_TOKEN"],
            namespace=settings.get("VAULT_NAMESPACE"),
            timeout=_TIMEOUT_SECONDS,
            session=_session(settings, proxies),
        )
        self._mounts: dict[str, str] = {}  # by path
        self._logging_in = threading.Lock()

    def read(self, path: str) -> dict[str, Any]:
        """The keys at `mount/path`, or none if there is no such entry."""
        with _translated(f"read {path}"):
            if not self._client.token:
                self._log_in("")
            token = self._client.token
            try:
                return self._read(path)
            except Forbidden:
                # Vault says the same of a token that has ended and of one that its policies do not allow.
                if self._client.token == token and self._client.is_authenticated():
                    raise
                if not self._logs_in:
                    raise ConfigError("VAULT_TOKEN is wrong, or has expired (HTTP 403).") from None
                self._log_in(token)
                return self._read(path)

    def renew(self) -> None:
        """Call it from `renew_at` on."""
        self.renew_at = time.monotonic() + _TIMEOUT_SECONDS  # should Vault be away
        with _translated("renew its token"):
            try:
                if self._client.token:
                    self._note_lease(self._client.auth.token.renew_self())
            except (InvalidRequest, Forbidden):
                self.renew_at = inf  # it has ended, or never does

    def _read(self, path: str) -> dict[str, Any]:
        if path not in self._mounts:
            # A mount may have slashes in its name. Vault's own command finds it in this way too.
            engine = self._client.read(f"sys/internal/ui/mounts/{path}")["data"]
            if (engine.get("options") or {}).get("version") != "2":
                raise ConfigError(f"Vault's {engine['path']} is not a KV version 2 engine.")
            self._mounts[path] = engine["path"]
        mount = self._mounts[path]
        try:
            entry = self._client.secrets.kv.v2.read_secret_version(
                path.removeprefix(mount), mount_point=mount.strip("/"), raise_on_deleted_version=True
            )
        except InvalidPath:
            return {}
        return dict(entry["data"]["data"])

    def _log_in(self, ended_token: str) -> None:
        settings, auth = self.settings, self._client.auth
        mount = {"mount_point": settings["VAULT_AUTH_MOUNT"]} if "VAULT_AUTH_MOUNT" in settings else {}
        with self._logging_in, _translated("log this worker in"):
            if self._client.token != ended_token:
                return  # another thread has done it
            if role := settings.get("VAULT_KUBERNETES_ROLE"):
                self._note_lease(auth.kubernetes.login(role, _kubernetes_token(settings), **mount))
            else:
                role_id, secret_id = settings["VAULT_ROLE_ID"], settings.get("VAULT_SECRET_ID")
                self._note_lease(auth.approle.login(role_id, secret_id, **mount))

    def _note_lease(self, answer: dict[str, Any]) -> None:
        self.renew_at = time.monotonic() + (answer["auth"]["lease_duration"] / 3 or inf)


def _kubernetes_token(settings: Mapping[str, str]) -> str:
    """Read for each login, since Kubernetes replaces it."""
    path = Path(settings.get("VAULT_KUBERNETES_TOKEN_FILE", _KUBERNETES_TOKEN))
    try:
        return path.read_text("utf-8").strip()
    except OSError as error:
        raise ConfigError(f"The service account's token, {path}, cannot be read: {error.strerror}.") from None


def _session(settings: Mapping[str, str], proxies: Proxies) -> requests.Session:
    for name in ("VAULT_CACERT", "VAULT_CLIENT_CERT", "VAULT_CLIENT_KEY"):
        if name in settings and not Path(settings[name]).is_file():
            raise ConfigError(f"{name} does not name a file.")
    session, address = requests.Session(), urlsplit(settings["VAULT_ADDR"])
    session.trust_env = False  # or REQUESTS_CA_BUNDLE would win over VAULT_CACERT
    system = ssl.get_default_verify_paths()
    session.verify = settings.get("VAULT_CACERT") or system.cafile or system.capath or True
    if certificate := settings.get("VAULT_CLIENT_CERT"):
        session.cert = certificate, settings.get("VAULT_CLIENT_KEY", certificate)
    if proxy := proxies.url_for(address.scheme, address.hostname or "", address.port):
        session.proxies = {address.scheme: proxy}
    return session


@contextmanager
def _translated(action: str) -> Iterator[None]:
    """An error's own text is left out, since it can quote the token's header."""
    try:
        yield
    except (VaultError, OSError, ValueError, KeyError, TypeError) as error:
        if status := _REFUSALS.get(type(error)):
            raise ConfigError(f"Vault refused to {action} (HTTP {status}).") from None
        if type(error) is ConnectionError:  # translated already
            raise
        raise ConnectionError(f"Vault did not answer ({type(error).__name__}).") from None
