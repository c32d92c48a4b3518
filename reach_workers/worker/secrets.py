"""The values behind secret aliases, each read from its store."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from reach_workers.catalog.definitions import SecretSource
from reach_workers.errors import ConfigError, ReachError
from reach_workers.results.masking import Scrubber
from reach_workers.secret_stores import SecretStore, secret_files, store_class
from reach_workers.settings import Settings, read_environment
from reach_workers.worker.file_watch import Stamp, stamp_of


class MissingSecret(ReachError):
    """The message names the alias and where its value belongs."""


class SecretReader:
    """Reads each value afresh when asked, so that rotation needs no restart."""

    def __init__(self, settings: Settings) -> None:
        self.sources: Mapping[str, SecretSource] = {}
        self._settings = settings
        self._env = settings.env
        self._env_stamp: Stamp | None = None  # `.env` may have changed since `settings` read it
        self._stores: dict[str, SecretStore] = {}

    @property
    def files(self) -> list[str]:
        return secret_files(self.sources.values())

    async def values(self, aliases: Iterable[str], scrubber: Scrubber) -> dict[str, str]:
        """The scrubber learns each value before anyone can use it."""
        values = {alias: await self.value(alias) for alias in aliases}
        scrubber.add(*values.values())
        return values

    async def maintain(self) -> None:
        while True:
            for name in {source.store for source in self.sources.values()}:
                with suppress(Exception):  # the next read reports whatever is wrong
                    await self._store(name).maintain(self._environment())
            await asyncio.sleep(1)

    def _store(self, name: str) -> SecretStore:
        if name not in self._stores:
            self._stores[name] = store_class(name)()
        return self._stores[name]

    async def value(self, alias: str) -> str:
        source = self.sources.get(alias) or SecretSource(store="env", reference=alias)
        try:
            store = self._store(source.store)
            value = (await store.read(source.reference, self._environment())).strip()
        except ConfigError as error:
            raise MissingSecret(f"The secret {alias} cannot be read. {error}") from None
        except Exception as error:  # noqa: BLE001 - reported as a missing secret
            # A store may come from any package, and its error's text could quote a credential.
            problem = f"Its store, {source.store}, raised {type(error).__name__}."
            raise MissingSecret(f"The secret {alias} cannot be read. {problem}") from None
        if not value:
            place = store.location(source.reference)
            raise MissingSecret(f"The secret {alias} is not set on the worker: put it in {place}.")
        return value

    def _environment(self) -> Mapping[str, str]:
        if (stamp := stamp_of([self._settings.env_file])) != self._env_stamp:
            # One faulty line must not take every secret away. The registry's reload reports it.
            with suppress(ConfigError):
                self._env = read_environment(self._settings.env_file)
            self._env_stamp = stamp
        return self._env
