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
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from reach_workers.catalog.definitions import SecretSource
from reach_workers.errors import ConfigError
from reach_workers.logs import warn
from reach_workers.proxies import Proxies

if TYPE_CHECKING:
    from reach_workers.vault import Vault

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

    async def maintain(self, env: Mapping[str, str]) -> None:  # noqa: B027 - optional
        """Called every second, even while no secret is in use, so that a login can be kept alive."""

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
    """A key in HashiCorp Vault's KV version 2 engine."""

    _CACHE_SECONDS = 3

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, dict[str, Any]]] = {}  # path -> when it was read, and its keys
        self._vault: Vault | None = None
        # Its own, so that a Vault that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(32, "reach-vault")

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
                read = self._threads.submit(self._client(env).read, path.strip("/"))
                entry = await asyncio.wrap_future(read)
            except ConnectionError as error:
                if not entry:
                    raise ConfigError(str(error)) from None
                # An outage of Vault should not become an outage of every tool.
                warn("vault_away", f"{error} Keeping the last values of {path}.")
            self._entries[path] = time.monotonic(), entry
        if (value := entry.get(key)) is None:
            return ""
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    async def maintain(self, env: Mapping[str, str]) -> None:
        if time.monotonic() >= (vault := self._client(env)).renew_at:
            await asyncio.wrap_future(self._threads.submit(vault.renew))

    @staticmethod
    def location(reference: str) -> str:
        return f"Vault at {reference}"

    @staticmethod
    def variables(reference: str) -> Iterable[str]:
        return ["VAULT_TOKEN", "VAULT_SECRET_ID"]

    def _client(self, env: Mapping[str, str]) -> "Vault":
        from reach_workers.vault import Vault  # hvac is slow to import

        given = {name: env[name].strip() for name in env if name.startswith("VAULT_") and env[name].strip()}
        if not self._vault or self._vault.settings != given:
            self._vault = Vault(given, Proxies(env))
        return self._vault
