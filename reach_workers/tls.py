"""The variables that name certificate authorities. Libraries read them from the environment, not `.env`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from reach_workers.errors import ConfigError

if TYPE_CHECKING:
    import ssl

# Each library has its own name for one file of authorities. The first that is set stands in for the others.
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_ALSO_GIVEN_THE_BUNDLE = ("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE")
CERTIFICATE_VARIABLES = (*_BUNDLES, *_ALSO_GIVEN_THE_BUNDLE, "SSL_CERT_DIR", "PGSSLROOTCERT")


def certificate_variables(env: Mapping[str, str], root: Path) -> dict[str, str]:
    """What a process needs in order to trust the authorities that `env` names. Paths start at `root`."""
    named = {name: _absolute(env[name], root) for name in CERTIFICATE_VARIABLES if env.get(name, "").strip()}
    bundle = next((named[name] for name in _BUNDLES if name in named), None)
    return dict.fromkeys((*_BUNDLES, *_ALSO_GIVEN_THE_BUNDLE), bundle) | named if bundle else named


def export_certificate_variables(env: Mapping[str, str], root: Path) -> None:
    """Puts those that `.env` sets into this process's environment. Call it before connecting."""
    for name, value in _from_env_file(env, root).items():
        os.environ.setdefault(name, value)


def guest_tls_context(env: Mapping[str, str], root: Path) -> "ssl.SSLContext":
    """For a client inside someone's program, whose environment is not ours to change."""
    import ssl  # every command imports this module

    context, variables = ssl.create_default_context(), _from_env_file(env, root)
    if variables.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        context.load_verify_locations(variables.get("SSL_CERT_FILE"), variables.get("SSL_CERT_DIR"))
    return context


def guest_redis_url(url: str, env: Mapping[str, str], root: Path) -> str:
    """The same for a client of Redis, which takes its authorities from its URL."""
    variables = _from_env_file(env, root) if re.match("(redis|valkey)s[+:]", url) else {}
    for name, option in (("SSL_CERT_FILE", "ssl_ca_certs"), ("SSL_CERT_DIR", "ssl_ca_path")):
        if name in variables and f"{option}=" not in url:
            url += f"{'&' if '?' in url else '?'}{option}={quote(variables[name])}"
    return url


def _from_env_file(env: Mapping[str, str], root: Path) -> dict[str, str]:
    names = [name for name in CERTIFICATE_VARIABLES if env.get(name, "").strip() and name not in os.environ]
    variables = certificate_variables(env, root) if names else {}
    for name in names:
        # OpenSSL would pass over a missing file, and every connection would then blame the server.
        if variables[name] != "system" and not any(map(os.path.exists, variables[name].split(":"))):
            raise ConfigError(f"{name} in .env names {variables[name]}, which does not exist.")
    return variables


def _absolute(paths: str, root: Path) -> str:
    if paths == "system":  # PostgreSQL's word for the system's authorities
        return paths
    return ":".join(str(root / Path(each).expanduser()) for each in paths.strip().split(":") if each)
