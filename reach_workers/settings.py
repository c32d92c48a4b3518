"""Settings, from the environment and from `.env`."""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reach_workers.errors import ConfigError
from reach_workers.proxies import export_proxy_variables
from reach_workers.tls import export_certificate_variables

DEFAULT_PUBLIC_URL = "http://127.0.0.1:8000"


def read_environment(env_file: Path, *, as_guest: bool = False) -> dict[str, str]:
    """The variables in `env_file`, overridden by the real environment."""
    if not env_file.exists() or env_file.is_dir():  # some people call their virtual environment ".env"
        return dict(os.environ)
    from reach_workers.env_file import read_env_file  # here, so that `reach --help` does not load dotenv

    return read_env_file(env_file, os.environ, as_guest=as_guest)


def cache_folder() -> Path:
    """The cache that all of a user's projects share. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reach-workers"


@dataclass(frozen=True)
class Settings:
    """One project's settings. `root` is the folder that holds `.env`."""

    root: Path
    env: Mapping[str, str] = field(repr=False)

    @classmethod
    def load(cls, root: Path | None = None, *, as_guest: bool = False) -> "Settings":
        root = (root or Path.cwd()).resolve()
        env = read_environment(root / ".env", as_guest=as_guest)
        if not as_guest:
            export_certificate_variables(env, root)
            export_proxy_variables(env)
        return cls(root, env)

    def get(self, name: str) -> str | None:
        """The value of `REACH_<name>`; a blank one counts as unset."""
        return self.env.get(f"REACH_{name}", "").strip() or None

    @property
    def unconfined(self) -> bool:
        """Whether tool code may run on a kernel that cannot confine it."""
        return (self.get("UNCONFINED") or "").lower() in ("1", "true")

    @property
    def env_file(self) -> Path:
        return self.root / ".env"

    @property
    def registry(self) -> Path:
        return self._path("REGISTRY", "registry")

    @property
    def home(self) -> Path:
        return self._path("HOME", ".reach")

    @property
    def files_folder(self) -> Path | None:
        """Where files are kept between calls, unless that is a bucket."""
        url = self.get("FILES_URL")
        if url and url.startswith("file:///"):
            return Path(url.removeprefix("file://")).resolve()
        return (
            None
            if url and ":" in url.partition("/")[0]
            else self._path("FILES_URL", str(self.home / "files"))
        )

    @property
    def local_redis_file(self) -> Path:
        """Where `reach up` leaves the URL of the Redis that it runs."""
        return self.home / "redis-url"

    @property
    def redis_url(self) -> str:
        url = self.get("REDIS_URL") or self._local_redis_url()
        if not url:
            raise ConfigError("No Redis to talk to. Run `reach up` in this folder, or set REACH_REDIS_URL.")
        return url

    @property
    def database_url(self) -> str:
        if url := self.get("DATABASE_URL"):
            return url
        self._require_if_redis_is_shared("REACH_DATABASE_URL")
        return f"sqlite:///{self.make_home() / 'reach.db'}"

    @property
    def secret_key(self) -> str:
        if key := self.get("SECRET_KEY"):
            return key
        self._require_if_redis_is_shared("REACH_SECRET_KEY")
        path = self.make_home() / "secret-key"
        if not path.exists():
            create_once(path, secrets.token_urlsafe(32))
        if not (key := path.read_text().strip()):
            raise ConfigError(f"{path} is empty. Restore it from a backup, or set REACH_SECRET_KEY.")
        return key

    @property
    def old_secret_keys(self) -> tuple[str, ...]:
        """Those that the secret key has replaced. They only read."""
        return tuple(filter(None, map(str.strip, (self.get("OLD_SECRET_KEYS") or "").split(","))))

    @property
    def secret_keys(self) -> tuple[str, ...]:
        return self.secret_key, *self.old_secret_keys

    def make_home(self) -> Path:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.home

    def _path(self, name: str, default: str) -> Path:
        return (self.root / Path(self.get(name) or default).expanduser()).resolve()

    def _local_redis_url(self) -> str | None:
        return self.local_redis_file.read_text().strip() if self.local_redis_file.exists() else None

    def _require_if_redis_is_shared(self, name: str) -> None:
        if self.get("REDIS_URL") not in (None, self._local_redis_url()):
            raise ConfigError(
                f"Set {name}. With an outside Redis, every gateway and keeper must share one value; "
                "a private one would split the fleet."
            )


def create_once(path: Path, text: str) -> None:
    """Of several processes that start together, one wins, and none sees a half-written file."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.touch(mode=0o600)
    with draft.open("w") as file:
        print(text, end="", file=file, flush=True)
        os.fsync(file.fileno())  # or a power cut could leave the name without its text
    with suppress(FileExistsError):
        path.hardlink_to(draft)
    draft.unlink()
