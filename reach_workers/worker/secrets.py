"""The values behind secret aliases: environment variables, `.env`, files and Vault."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from reach_workers.catalog.definitions import SecretSource
from reach_workers.errors import ConfigError, ReachError
from reach_workers.results.secrets import Scrubber
from reach_workers.settings import Settings, read_environment
from reach_workers.worker.stamps import Stamp, stamp_of
from reach_workers.worker.vault import Vault


class MissingSecret(ReachError):
    """The message names the alias and where its value belongs."""


class Secrets:
    """Reads each value afresh when asked, so that rotation needs no restart."""

    def __init__(self, settings: Settings) -> None:
        self.sources: Mapping[str, SecretSource] = {}
        self._settings = settings
        self._env = settings.env
        self._env_stamp: Stamp | None = None  # `.env` may have changed since `settings` read it
        self._vault = Vault()

    @property
    def files(self) -> list[str]:
        return [source.file for source in self.sources.values() if source.file]

    async def values(self, aliases: Iterable[str], scrubber: Scrubber) -> dict[str, str]:
        """The scrubber learns each value before anyone can use it."""
        values = {alias: await self._value(alias) for alias in aliases}
        scrubber.add(*values.values())
        return values

    async def _value(self, alias: str) -> str:
        source = self.sources.get(alias) or SecretSource(env=alias)
        try:
            if source.vault:
                place, value = (
                    f"Vault at {source.vault}",
                    await self._vault.read(source.vault, self._environment()),
                )
            elif source.file:
                place, value = "its file", await asyncio.to_thread(Path(source.file).read_text, "utf-8-sig")
            else:
                place = f"the variable {source.env}, or in .env"
                value = self._environment().get(source.env or alias, "")
        except OSError as error:
            raise MissingSecret(f"The file of the secret {alias} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise MissingSecret(f"The file of the secret {alias} is not UTF-8 text.") from None
        except ConfigError as error:
            raise MissingSecret(f"The secret {alias} cannot be read. {error}") from None
        if not value.strip():
            raise MissingSecret(f"The secret {alias} is not set on the worker: put it in {place}.")
        return value.strip()

    def _environment(self) -> Mapping[str, str]:
        if (stamp := stamp_of([self._settings.env_file])) != self._env_stamp:
            # One faulty line must not take every secret away. The registry's reload reports it.
            with suppress(ConfigError):
                self._env = read_environment(self._settings.env_file)
            self._env_stamp = stamp
        return self._env
