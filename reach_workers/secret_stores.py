"""Where the values of secrets are kept: the interface of a store, and the three that are built in.

The registry entry `SHOP_TOKEN: {vault: "kv/shop#token"}` names a store and a reference. The store is the
class that the entry point group `reach_workers.secret_stores` has under that name.
"""

import asyncio
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from reach_workers.catalog.definitions import SecretSource
from reach_workers.errors import ConfigError
from reach_workers.logs import warn

if TYPE_CHECKING:
    import httpx

ENTRY_POINT_GROUP = "reach_workers.secret_stores"


class SecretStore(ABC):
    """One kind of place for secrets. A worker makes an instance with no arguments, and keeps it."""

    @staticmethod
    def parse(reference: str, folder: Path) -> str:
        """Checks a reference as the registry is read, and returns the form that the other methods get.

        Relative paths start in `folder`. Raise `ValueError` with words that follow the store's name, such as
        "must be a number". They should not quote the reference, in case someone pasted a secret there.
        """
        return reference

    @abstractmethod
    async def read(self, reference: str, env: Mapping[str, str]) -> str:
        """The current value, or "" if there is none. `env` is the worker's environment with its `.env`.

        This is asked twice a second while the secret is in use, so a remote store should cache. If the value
        cannot be read, raise `ConfigError`. Callers see its message.
        """

    @staticmethod
    def location(reference: str) -> str:
        """Completes "put it in ...", for a value that is missing."""
        return f"its store, under {reference}"

    @staticmethod
    def files(reference: str) -> Iterable[str]:
        """The absolute paths of files that hold the value. No tool may read them."""
        return ()

    @staticmethod
    def variables(reference: str) -> Iterable[str]:
        """The environment variables that hold the value. The registry may not expand them."""
        return ()


def store_names() -> list[str]:
    return sorted(_installed().names)


@cache
def store_class(name: str) -> type[SecretStore]:
    """Only a store that the registry names is imported, so a broken package harms nobody else."""
    if name not in _installed().names:
        raise ConfigError(f"The secret store {name} is not installed. There are: {', '.join(store_names())}.")
    try:
        found = _installed()[name].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The secret store {name} cannot be loaded: {error}") from error
    if not (isinstance(found, type) and issubclass(found, SecretStore)):
        raise ConfigError(f"The secret store {name} is not a subclass of {__name__}.SecretStore.")
    return found


def secret_source(store: str, reference: str, folder: Path) -> SecretSource:
    """One entry of the registry's `secrets`. Raises `ValueError` with words for its author."""
    try:
        return SecretSource(store=store, reference=store_class(store).parse(reference, folder))
    except ConfigError as error:
        raise ValueError(str(error)) from error
    except ValueError as error:
        raise ValueError(f"`{store}` {error}") from error


def secret_files(sources: Iterable[SecretSource]) -> list[str]:
    return [file for source in sources for file in store_class(source.store).files(source.reference)]


def secret_variables(sources: Iterable[SecretSource]) -> set[str]:
    return {name for source in sources for name in store_class(source.store).variables(source.reference)}


@cache
def _installed() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


class EnvStore(SecretStore):
    """A variable of the worker's environment, or a line of its `.env`."""

    @staticmethod
    def parse(reference: str, folder: Path) -> str:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", reference):
            raise ValueError("must be the name of a secret, such as SHOP_TOKEN, not its value")
        return reference

    async def read(self, reference: str, env: Mapping[str, str]) -> str:
        return env.get(reference, "")

    @staticmethod
    def location(reference: str) -> str:
        return f"the variable {reference}, or in .env"

    @staticmethod
    def variables(reference: str) -> Iterable[str]:
        return [reference]


class FileStore(SecretStore):
    """A file that holds only the value, such as one that Docker or Kubernetes mounts."""

    @staticmethod
    def parse(reference: str, folder: Path) -> str:
        if not reference.strip() or "\0" in reference:
            raise ValueError("must be the path of a file")
        # Links stay unresolved, since Kubernetes rotates a secret by pointing one elsewhere.
        return os.path.normpath(folder / os.path.expanduser(reference))  # noqa: PTH111

    async def read(self, reference: str, env: Mapping[str, str]) -> str:
        try:
            value = await asyncio.to_thread(Path(reference).read_text, "utf-8-sig")
        except OSError as error:
            raise ConfigError(f"Its file cannot be opened: {error.strerror}.") from None
        except UnicodeError:
            raise ConfigError("Its file is not UTF-8 text.") from None
        if "\0" in value:  # UTF-16 without a byte-order mark passes for UTF-8
            raise ConfigError("Its file is not UTF-8 text.")
        return value

    @staticmethod
    def location(reference: str) -> str:
        return "its file"

    @staticmethod
    def files(reference: str) -> Iterable[str]:
        return [reference]


class VaultStore(SecretStore):
    """A key in HashiCorp Vault's KV version 2 engine. It reads the same variables as Vault's own command."""

    _CACHE_SECONDS = 3
    _TRANSIENT_STATUSES = (408, 412, 429)  # 412 comes from a standby that is behind

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, dict[str, Any]]] = {}  # path -> when it was read, and its keys
        self._client: httpx.AsyncClient | None = None

    @staticmethod
    def parse(reference: str, folder: Path) -> str:
        if not re.fullmatch(r"[^/#\s]+/[^#\s]+#\S+", reference):
            raise ValueError("must be of the form mount/path#key")
        return reference

    async def read(self, reference: str, env: Mapping[str, str]) -> str:
        path, _, key = reference.partition("#")
        read_at, entry = self._entries.get(path, (None, {}))
        if read_at is None or time.monotonic() - read_at > self._CACHE_SECONDS:
            try:
                entry = await self._fetch(path, env)
            except ConnectionError as error:
                if not entry:
                    raise ConfigError(str(error)) from None
                # An outage of Vault should not become an outage of every tool.
                warn("vault_away", f"{error} Keeping the last values of {path}.")
            self._entries[path] = time.monotonic(), entry
        if (value := entry.get(key)) is None:
            return ""
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    @staticmethod
    def location(reference: str) -> str:
        return f"Vault at {reference}"

    async def _fetch(self, path: str, env: Mapping[str, str]) -> dict[str, Any]:
        """Raises `ConnectionError` for an outage, and `ConfigError` for a refusal."""
        import httpx

        if not env.get("VAULT_ADDR") or not env.get("VAULT_TOKEN"):
            raise ConfigError("Set VAULT_ADDR and VAULT_TOKEN on the worker.")
        mount, _, rest = path.strip("/").partition("/")
        url = f"{env['VAULT_ADDR'].strip().rstrip('/')}/v1/{quote(mount)}/data/{quote(rest)}"
        headers = {
            "X-Vault-Token": env["VAULT_TOKEN"].strip(),
            "X-Vault-Namespace": env.get("VAULT_NAMESPACE", "").strip(),
        }
        try:
            response = await self._http(env).get(url, headers=headers)
            if response.status_code == 404:
                return {}
            if response.is_client_error and response.status_code not in self._TRANSIENT_STATUSES:
                raise ConfigError(f"Vault refused to read {path} (HTTP {response.status_code}).")
            return dict(response.raise_for_status().json()["data"]["data"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
            # The error's own text can quote the token's header.
            raise ConnectionError(f"Vault did not answer ({type(error).__name__}).") from None

    def _http(self, env: Mapping[str, str]) -> "httpx.AsyncClient":
        import ssl

        import httpx

        if not self._client:
            try:
                trusted = ssl.create_default_context(cafile=env.get("VAULT_CACERT", "").strip() or None)
            except OSError as error:
                raise ConfigError(f"VAULT_CACERT is not a file of certificates: {error.strerror}.") from None
            self._client = httpx.AsyncClient(verify=trusted, timeout=3)
        return self._client
